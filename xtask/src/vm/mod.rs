//! `cargo xtask vm`: one command in one fresh guest.

mod distro;
mod job;
mod kernel;
mod qemu;
mod seed;
mod system;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;

pub use self::kernel::Series;
pub use self::system::{Choice, System};
use crate::{cache, test, workspace};

pub const GUEST_VAREK: &str = "/run/vm/bin/varek";

const POLL: Duration = Duration::from_millis(20);
const MEMORY_MB: u32 = 2048;
const TIMEOUT_S: u64 = 1800;
const CONSOLE_LINES: usize = 100;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    machine: Machine,
    /// Use the release `varek` as it is, if there is one
    #[arg(long, requires = "command")]
    no_build: bool,
    /// Without one, the whole suite
    #[arg(last = true)]
    command: Vec<OsString>,
}

#[derive(clap::Args, Clone)]
pub struct Machine {
    #[arg(skip)]
    pub system: System,
    /// The guest has a network, and what it writes to its image stays.
    #[arg(skip)]
    pub provisions: bool,
    /// Make a guest nanosecond one instruction, so that timings repeat
    #[arg(long)]
    pub icount: bool,
    /// Number of CPUs
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub smp: u32,
    #[arg(long, value_name = "MB", default_value_t = MEMORY_MB)]
    pub memory: u32,
    /// More kernel arguments
    #[arg(long, value_name = "KERNEL_ARGS", default_value = "", hide_default_value = true)]
    #[arg(conflicts_with_all = ["distro", "image"])]
    pub append: String,
    /// Give up after this many of the host's seconds
    #[arg(long, value_name = "S", default_value_t = TIMEOUT_S)]
    pub timeout: u64,
}

/// What a guest runs.
pub struct Job {
    pub command: Vec<OsString>,
    pub folder: PathBuf,
    /// Beyond what every guest gets.
    pub env: Vec<(OsString, OsString)>,
    /// What it needs of the host's files, beyond the checkout and those that it names.
    pub files: Vec<PathBuf>,
}

pub fn main(args: Args) -> Result<u8> {
    let machine = Machine { system: args.choice.system()?.unwrap_or_default(), ..args.machine };
    if args.command.is_empty() {
        return test::whole_suite_in(machine);
    }
    if !args.no_build {
        workspace::build_release_varek()?;
    }
    machine.run(&Job::new(args.command, env::current_dir()?), &mut io::stdout(), &mut io::stderr())
}

impl Machine {
    pub fn new(system: System) -> Self {
        Self {
            system,
            provisions: false,
            icount: false,
            smp: 1,
            memory: MEMORY_MB,
            append: String::new(),
            timeout: TIMEOUT_S,
        }
    }

    /// Streams the job's output and returns its exit status.
    pub fn run(&self, job: &Job, stdout: &mut dyn Write, stderr: &mut dyn Write) -> Result<u8> {
        let share = new_share()?;
        let share = share.path();
        job.write(share, &self.system)?;
        let (mut guest_out, mut guest_err) = (follow(&share.join("stdout"))?, follow(&share.join("stderr"))?);
        let mut qemu = qemu::start(self, share)?;
        let started = Instant::now();
        loop {
            // In this order, so that nothing the guest wrote before it ended is missed.
            let ended = qemu.ended()?;
            let status = fs::read_to_string(share.join("status")).ok();
            io::copy(&mut guest_out, stdout).and_then(|_| stdout.flush())?;
            io::copy(&mut guest_err, stderr).and_then(|_| stderr.flush())?;
            if let Some(status) = status.as_deref().and_then(|status| status.strip_suffix('\n')) {
                return status.parse().with_context(|| format!("the guest's status is {status:?}"));
            }
            if ended {
                bail!("the guest stopped before the command did. Its console:\n{}", console(share));
            }
            if started.elapsed().as_secs() >= self.timeout {
                bail!("no result after {} s (see --timeout). The console:\n{}", self.timeout, console(share));
            }
            thread::sleep(POLL);
        }
    }
}

/// Gives each guest a thread, and returns their results in order.
pub fn in_parallel<G: Sync, R: Send>(guests: &[G], run: impl Fn(&G) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let threads: Vec<_> = guests.iter().map(|guest| scope.spawn(|| run(guest))).collect();
        threads.into_iter().map(|thread| thread.join().expect("running a guest does not panic")).collect()
    })
}

/// The one folder that a guest can write. Those that killed tasks left behind go after a day.
fn new_share() -> Result<TempDir> {
    let shares = cache::entry("jobs", |_| Ok(()))?;
    for share in fs::read_dir(&shares)?.flatten() {
        let age = share.metadata().and_then(|it| it.modified()).ok().and_then(|time| time.elapsed().ok());
        if age.is_some_and(|age| age > Duration::from_hours(24)) {
            // Another task may be removing it too.
            let _ = fs::remove_dir_all(share.path());
        }
    }
    Ok(tempfile::tempdir_in(shares)?)
}

fn follow(path: &Path) -> io::Result<File> {
    File::create(path)?;
    File::open(path)
}

fn console(share: &Path) -> String {
    let text = fs::read(share.join("console")).unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(CONSOLE_LINES)..].join("\n")
}
