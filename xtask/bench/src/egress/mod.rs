//! HTTPS to a server on the loopback interface: direct, through mitmproxy, and through VAREK's proxy.

pub mod client;
mod origin;

use std::collections::BTreeMap;
use std::fs;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use self::client::Traffic;
use self::origin::Origin;
use crate::figures::{amount, describe, median, print_table};
use crate::site::Site;
use crate::workload::Place;

const NAME: &str = "origin.test";

#[derive(clap::Args)]
pub struct Args {
    #[arg(long)]
    quick: bool,
    /// Only the benchmarks whose names contain one of these
    #[arg(long, value_delimiter = ',', default_value = "")]
    only: Vec<String>,
    #[arg(long, default_value = "varek")]
    varek: PathBuf,
    /// A Python environment in which mitmproxy is installed
    #[arg(long)]
    mitmproxy: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Route {
    Direct,
    Mitmproxy,
    ByName,
    Inspected,
}

const ROUTES: [(Route, &str); 4] = [
    (Route::Direct, "direct"),
    (Route::Mitmproxy, "mitmproxy"),
    (Route::ByName, "proxy on"),
    (Route::Inspected, "proxy inspect"),
];

type Samples = BTreeMap<(Traffic, Route), Vec<f64>>;

pub fn main(args: &Args) -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let scratch = tempfile::Builder::new().prefix("varek-bench-").tempdir_in("/var/tmp")?;
    let site = Site { root: scratch.path().to_owned(), quick: args.quick };
    site.prepare(&[])?;
    let origin = Origin::start(site.root.join("bin/authority.pem"))?;
    let mitmproxy = Mitmproxy::start(args, &site, &origin)?;

    let chosen: Vec<_> =
        Traffic::all().filter(|it| args.only.iter().any(|part| it.name().contains(part))).collect();
    let mut samples = Samples::new();
    // Round by round, so that a slow spell of the machine's falls on every route alike.
    for _ in 0..site.size(7, 3) {
        for &traffic in &chosen {
            for (route, name) in ROUTES {
                let mut command = client(args, &site, route, &origin, &mitmproxy)?;
                let output = command.arg(traffic.to_string()).stderr(Stdio::inherit()).output()?;
                ensure!(output.status.success(), "{name} failed at {traffic} ({})", output.status);
                samples
                    .entry((traffic, route))
                    .or_default()
                    .push(str::from_utf8(&output.stdout)?.trim().parse()?);
            }
        }
    }
    let sizes = if args.quick { ", small inputs" } else { "" };
    println!("== egress on this host: wall-clock time, HTTPS on the loopback interface{sizes}\n");
    print(&samples, &chosen);
    Ok(())
}

fn client(args: &Args, site: &Site, route: Route, origin: &Origin, mitmproxy: &Mitmproxy) -> Result<Command> {
    let (port, root) = (origin.port, site.root.display());
    let mut command = site.command(site.program());
    if let Route::ByName | Route::Inspected = route {
        let proxy = match route {
            Route::ByName => "proxy on".to_owned(),
            _ => format!("proxy inspect\nallow request GET https://{NAME}:{port}/*"),
        };
        let policy = format!(
            "require warden 1.35\n{proxy}\nproxy ports {port}\nallow host {NAME}:{port}\nallow host 127.0.0.1:{port}\n\
             allow path {root}/work\nallow path {root}/bin/ readonly\nallow path /usr/ readonly\n\
             allow path /etc/ readonly\nallow path /dev/null\nallow exec prefix /usr/\n"
        );
        fs::write(site.policy(false), policy)?;
        command = site.command(&args.varek);
        command.args(["run", "--quiet", "--backend", "notify", "--policy"]).arg(site.policy(false));
        command.arg("--trust-bundle").arg(&origin.authority).arg("--dns-server").arg(origin.dns.to_string());
        command.env("VAREK_STATE_DIR", site.root.join("state")).arg("--").arg(site.program());
    }
    let (host, port, authority) = match route {
        Route::Direct => ("127.0.0.1", port, Some(&origin.authority)),
        Route::Mitmproxy => ("127.0.0.1", mitmproxy.port, Some(&mitmproxy.authority)),
        Route::ByName => (NAME, port, Some(&origin.authority)),
        // The run names its own in `SSL_CERT_FILE`.
        Route::Inspected => (NAME, port, None),
    };
    command
        .args(["fetch", "--host", host, "--port", &port.to_string()])
        .args(args.quick.then_some("--quick"));
    command.args(authority.iter().flat_map(|path| ["--authority".as_ref(), path.as_os_str()]));
    Ok(command)
}

/// In front of the origin as a reverse proxy, which spares it the `CONNECT` that VAREK's clients do not send.
struct Mitmproxy {
    process: Child,
    port: u16,
    authority: PathBuf,
}

impl Mitmproxy {
    fn start(args: &Args, site: &Site, origin: &Origin) -> Result<Self> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let folder = site.root.join("mitmproxy");
        let mut command = Command::new(args.mitmproxy.join("bin/python"));
        command.arg(args.mitmproxy.join("bin/mitmdump"));
        command.args([
            "--quiet",
            "--mode",
            &format!("reverse:https://127.0.0.1:{}@127.0.0.1:{port}", origin.port),
        ]);
        for setting in [
            format!("confdir={}", folder.display()),
            format!("ssl_verify_upstream_trusted_ca={}", origin.authority.display()),
            "stream_large_bodies=1m".into(),
        ] {
            command.args(["--set", &setting]);
        }
        let process = command.env_clear().spawn();
        let process =
            process.with_context(|| format!("cannot start mitmproxy in {}", args.mitmproxy.display()))?;
        let (mitmproxy, started) =
            (Self { process, port, authority: folder.join("mitmproxy-ca-cert.pem") }, Instant::now());
        while TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_err() {
            ensure!(started.elapsed() < Duration::from_secs(120), "mitmproxy did not start to listen");
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(mitmproxy)
    }
}

impl Drop for Mitmproxy {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn print(samples: &Samples, chosen: &[Traffic]) {
    let mut rows = vec![[""].into_iter().chain(ROUTES.map(|(_, name)| name)).map(String::from).collect()];
    for &traffic in chosen {
        let cells = ROUTES.map(|(route, _)| describe(Place::Host, &samples[&(traffic, route)]));
        rows.push([traffic.to_string()].into_iter().chain(cells).collect());
    }
    print_table(&rows, 1);

    let mut rows = vec![["", "", "ours", "theirs", "ratio", "target", ""].map(String::from).to_vec()];
    for &traffic in chosen {
        let [direct, mitmproxy, by_name, inspected] =
            ROUTES.map(|(route, _)| median(&samples[&(traffic, route)]));
        let mut row = |what: &str, ours: f64, theirs: f64, at_most: f64| {
            let (ratio, [ours, theirs]) =
                (ours / theirs, [ours, theirs].map(|time| amount(Place::Host, time)));
            let verdict = if ratio <= at_most { "met" } else { "MISSED" };
            let (ratio, at_most) = (format!("{ratio:.3}"), format!("{at_most:.2}"));
            rows.push(vec![traffic.to_string(), what.into(), ours, theirs, ratio, at_most, verdict.into()]);
        };
        match traffic {
            // 0.7 of the direct rate.
            Traffic::Bulk => row("proxy on / direct", by_name, direct, 1.0 / 0.7),
            _ => row("proxy inspect / mitmproxy, added", inspected - direct, mitmproxy - direct, 0.25),
        }
        if let Traffic::KeptAlive | Traffic::KeptAliveCurl = traffic {
            row("proxy inspect / direct", inspected, direct, 2.0);
        }
    }
    print_table(&rows, 2);
}
