//! `cargo xtask bench`: builds the measuring programs, and runs them here and in both kernels.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::tools::{self, Run};
use crate::vm::{self, Job, Machine, Series, System};
use crate::{cache, workspace};

const EVIDENCE: &str = "evidence";
const EVIDENCE_TARGETS: &str = "Targets: a write takes at most 1000 ns, or 3x SHA-256. An audit takes at most \
    5x sha256sum, in under 50 MB however long the stream.";
/// The last that runs on Debian 12's Python.
const MITMPROXY_VERSION: &str = "11.0.2";
const SANDLOCK_VERSION: &str = "0.9";

#[derive(clap::Args)]
pub struct Args {
    /// Use small inputs and few rounds
    #[arg(long)]
    quick: bool,
    /// Only the benchmarks whose names contain one of these, such as `notify`, `bpf/open-hot` or `evidence`
    #[arg(long, value_name = "NAME", value_delimiter = ',', default_value = "", hide_default_value = true)]
    only: Vec<String>,
    /// Boot this kernel only
    #[arg(long)]
    kernel: Option<Series>,
}

pub fn main(args: &Args) -> Result<u8> {
    // On its own, so that the features it needs stay out of the `varek` that is measured.
    workspace::cargo().args(["build", "--quiet", "--release", "--package", "varek-bench"]).run()?;
    let bench = workspace::target().join("release/varek-bench");
    let names = Command::new(&bench).arg("list").read()? + EVIDENCE;
    for part in &args.only {
        ensure!(names.contains(part), "no benchmark's name contains `{part}`. They are:\n{names}");
    }
    let wanted = |group: &str| {
        names.lines().any(|name| name.starts_with(group) && args.only.iter().any(|part| name.contains(part)))
    };
    tools::require("bwrap", "bubblewrap")?;
    let varek = workspace::build_release_varek()?;

    let mut succeeded = true;
    // The wall-clock figures first, while nothing else of ours runs.
    if wanted("notify") {
        let mut host = Command::new(&bench);
        host.args(args.measure("host", &varek)).arg("--sandlock").arg(sandlock()?);
        succeeded &= host.status()?.success();
    }
    if wanted("egress") {
        tools::require("curl", "curl")?;
        let mut egress = Command::new(&bench);
        egress.args(["egress", "--only", &args.only.join(","), "--varek"]).arg(&varek);
        egress.arg("--mitmproxy").arg(mitmproxy()?).args(args.quick.then_some("--quick"));
        succeeded &= egress.status()?.success();
    }
    if wanted(EVIDENCE) {
        let mut cargo = workspace::cargo();
        cargo.args(["run", "--quiet", "--release", "--package", "varek-evidence", "--example", "throughput"]);
        println!("== evidence on this host\n\n{EVIDENCE_TARGETS}\n");
        succeeded &= cargo.status()?.success();
        println!();
    }
    if wanted("bpf") {
        let command = [vec![bench.into()], args.measure("guest", Path::new(vm::GUEST_VAREK))].concat();
        let job = Job::new(command, workspace::root().to_owned());
        let results = vm::in_parallel(&Series::chosen(args.kernel), |&series| {
            let machine = Machine { icount: true, timeout: 2 * 3600, ..Machine::new(System::Kernel(series)) };
            let mut tables = Vec::new();
            let status = machine.run(&job, &mut tables, &mut io::stderr())?;
            io::stdout().write_all(&tables)?;
            anyhow::Ok(status)
        });
        for status in results {
            succeeded &= status? == 0;
        }
    }
    Ok(u8::from(!succeeded))
}

impl Args {
    fn measure(&self, place: &str, varek: &Path) -> Vec<OsString> {
        let mut words =
            ["measure", place, "--only", &self.only.join(","), "--varek"].map(OsString::from).to_vec();
        words.push(varek.into());
        words.extend(self.quick.then(|| "--quick".into()));
        words
    }
}

/// A Python environment. It is moved once it is made, so its scripts are run through its interpreter.
fn mitmproxy() -> Result<PathBuf> {
    cache::entry(&format!("mitmproxy-{MITMPROXY_VERSION}"), |folder| {
        tools::require("python3", "python3-venv")?.args(["-m", "venv"]).arg(folder).run()?;
        let mut pip = Command::new(folder.join("bin/pip"));
        pip.args(["install", "--quiet", &format!("mitmproxy=={MITMPROXY_VERSION}")]).run()
    })
}

fn sandlock() -> Result<PathBuf> {
    let folder = cache::entry(&format!("sandlock-{SANDLOCK_VERSION}"), |folder| {
        let mut cargo = tools::require("nice", "coreutils")?;
        cargo.arg(workspace::cargo().get_program()).args(["install", "--quiet", "--locked", "sandlock-cli"]);
        cargo.args(["--version", &format!("^{SANDLOCK_VERSION}"), "--root"]).arg(folder).run()
    })?;
    Ok(folder.join("bin/sandlock"))
}
