//! `varek daemon`.

use std::fs::File;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use nix::sys::resource::Resource::{RLIMIT_AS, RLIMIT_CPU, RLIMIT_DATA, RLIMIT_FSIZE, RLIMIT_NPROC};
use nix::sys::resource::{RLIM_INFINITY, setrlimit};
use nix::unistd::{dup2_stderr, dup2_stdout};
use varek_daemon::{Home, Options, Server, start_notice};
use varek_policy::Places;

#[derive(clap::Args)]
pub struct Arguments {
    /// Where to serve /metrics and /healthz
    #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:9477")]
    metrics: SocketAddr,
    /// Serve no metrics
    #[arg(long, conflicts_with = "metrics")]
    no_metrics: bool,
    /// Load this build of the LSM programs, such as one from `cargo xtask build-ebpf --debug`
    #[arg(long, value_name = "FILE")]
    object: Option<PathBuf>,
    /// How a run starts the daemon: in the background, with this runtime folder
    #[arg(long, hide = true)]
    on_demand: Option<PathBuf>,
}

impl Arguments {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let on_demand = self.on_demand.is_some();
        let runtime_dir =
            self.on_demand.map_or_else(|| Places::discover().map(|places| places.runtime_dir), Ok)?;
        let metrics = (!self.no_metrics).then_some(self.metrics);
        let options = Options { home: Home::new(&runtime_dir), metrics, on_demand, object: self.object };
        let server = if on_demand { start_in_background(options)? } else { start(options)? };
        server.serve()?;
        Ok(ExitCode::SUCCESS)
    }
}

fn start(options: Options) -> anyhow::Result<Server> {
    let server = Server::start(options)?;
    if let Some(why) = server.bpf_trouble() {
        eprintln!("varek: serving `notify` runs only, since this host cannot run BPF-LSM programs: {why}");
    }
    match server.metrics_address() {
        Some(address) => eprintln!("varek: daemon ready; metrics at http://{address}/metrics"),
        None => eprintln!("varek: daemon ready"),
    }
    Ok(server)
}

/// The run that started us reads our output to its end, and must not find its own pipes held open.
fn start_in_background(options: Options) -> anyhow::Result<Server> {
    varek_sys::bpf::close_inherited();
    nix::unistd::daemon(false, true).context("cannot move to the background")?;
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    // The daemon serves every later run, so the limits of the shell that started the first must not bind it.
    for resource in [RLIMIT_AS, RLIMIT_CPU, RLIMIT_DATA, RLIMIT_FSIZE, RLIMIT_NPROC] {
        let _ = setrlimit(resource, RLIM_INFINITY, RLIM_INFINITY);
    }
    let log = options.home.runtime_dir().join("daemon.log");
    let started = Server::start(options);
    println!("{}", start_notice(started.as_ref().map(drop)));
    let (server, log) = (started?, File::create(log)?);
    dup2_stdout(&log).and(dup2_stderr(&log))?;
    Ok(server)
}
