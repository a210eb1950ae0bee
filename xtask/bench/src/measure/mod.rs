//! The director: gives the peers their turns, and collects the figures.

mod turn;

use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};
use nix::sys::socket::{Backlog, listen};

use crate::figures::{Cost, Figures};
use crate::peers::Peer::{self, *};
use crate::site::{self, Site};
use crate::targets;
use crate::workload::{Kind, Place, Workload};

#[derive(clap::Args)]
pub struct Args {
    place: Place,
    #[arg(long)]
    quick: bool,
    /// Only the benchmarks whose names contain one of these
    #[arg(long, value_delimiter = ',', default_value = "")]
    only: Vec<String>,
    #[arg(long, default_value = "varek")]
    varek: PathBuf,
    #[arg(long, default_value = "sandlock")]
    pub sandlock: PathBuf,
}

pub struct Bench {
    pub args: Args,
    pub site: Site,
    pub port: u16,
    /// Emptied between turns: accepting meanwhile would shift work to and from the caller.
    listener: TcpListener,
    workloads: Vec<Workload>,
    figures: Figures,
    /// Turns that failed, and are not tried again.
    failed: Vec<(Peer, Vec<Workload>)>,
}

pub fn main(args: Args) -> Result<()> {
    let place = args.place;
    let scratch = tempfile::Builder::new().prefix("varek-bench-").tempdir_in("/var/tmp")?;
    let site = Site { root: scratch.path().to_owned(), quick: args.quick };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let port = listener.local_addr()?.port();
    listen(&listener, Backlog::MAXCONN)?;
    listener.set_nonblocking(true)?;

    let workloads = args.workloads();
    site.prepare(&workloads)?;
    site.write_policies(if place == Place::Guest { "network shared" } else { "" }, port)?;
    let mut bench =
        Bench { args, site, port, listener, workloads, figures: Figures::default(), failed: Vec::new() };
    let unit = match place {
        Place::Host => {
            bench.compare(&[Unconfined, Landlock, Bubblewrap, Floor, Sandlock, Varek, VarekManyRules]);
            "wall-clock time"
        }
        Place::Guest => {
            join_cgroup()?;
            // Once loaded, the hooks stay, and every process pays for them.
            bench.compare(&[Unconfined, Landlock, Bubblewrap]);
            bench.compare(&[Varek, VarekManyRules, Outside]);
            bench.measure_draining();
            "instructions, counted under emulation"
        }
    };
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let sizes = if bench.args.quick { ", small inputs" } else { "" };
    println!("== {} on Linux {}: {unit}{sizes}\n", place.backend(), kernel.trim_end());
    bench.figures.print(place);
    targets::print(&bench.figures, place);
    ensure!(bench.failed.is_empty(), "{} measurements failed, as said above", bench.failed.len());
    Ok(())
}

/// As under systemd, every peer then pays for the accounting of memory, which the root cgroup is spared.
fn join_cgroup() -> std::io::Result<()> {
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+cpu +memory +pids")?;
    fs::create_dir_all("/sys/fs/cgroup/bench/session")?;
    fs::write("/sys/fs/cgroup/bench/cgroup.subtree_control", "+cpu +memory +pids")?;
    fs::write("/sys/fs/cgroup/bench/session/cgroup.procs", "0")
}

impl Args {
    fn workloads(&self) -> Vec<Workload> {
        let wanted = |workload| self.only.iter().any(|part| self.place.name(workload).contains(part));
        // Every start is compared with bubblewrap's.
        let any_start = Workload::at(self.place).any(|it| it.kind() == Kind::Start && wanted(it));
        let runnable = |workload: &Workload| {
            let Some(program) = workload.job().first() else { return true };
            let found = env::split_paths(site::PATH).any(|folder| folder.join(program).exists());
            if !found {
                println!("SKIP {}: {program} is not in {}", self.place.name(*workload), site::PATH);
            }
            found
        };
        let chosen =
            Workload::at(self.place).filter(|&it| wanted(it) || (it == Workload::Start && any_start));
        chosen.filter(runnable).collect()
    }
}

impl Bench {
    /// `varek run`, up to the policy and the command.
    pub fn varek_run(&self) -> Command {
        let mut command = self.site.command(&self.args.varek);
        command.args(["run", "--quiet", "--backend", self.args.place.backend()]);
        command.env("VAREK_STATE_DIR", self.site.root.join("state"));
        command
    }

    fn of_kind(&self, kind: Kind) -> Vec<Workload> {
        self.workloads.iter().copied().filter(|workload| workload.kind() == kind).collect()
    }

    /// Round by round, so that a slow spell of the machine's falls on every peer alike.
    fn compare(&mut self, peers: &[Peer]) {
        // Counts of single calls and starts repeat; those of whole programs vary a little.
        let (rounds, job_rounds) = match self.args.place {
            Place::Host => (self.site.size(7, 3), self.site.size(5, 3)),
            Place::Guest => (1, self.site.size(3, 1)),
        };
        if peers.contains(&Varek) {
            // Starts the daemon, makes the key and fills the table cache.
            self.attempt(Varek, &[], |bench| turn::succeed(&mut Varek.command(bench, Path::new(turn::TRUE))));
        }
        let calls = self.of_kind(Kind::Call);
        self.warm_up(peers, &calls);
        self.rounds(rounds, peers, &calls, Self::calls);
        for job in self.of_kind(Kind::Job) {
            self.warm_up(peers, &[job]);
            self.rounds(job_rounds, peers, &[job], Self::job);
        }
        self.rounds(rounds, peers, &self.of_kind(Kind::Start), Self::starts);
    }

    /// The first peer should not pay for filling the kernel's caches.
    fn warm_up(&mut self, peers: &[Peer], workloads: &[Workload]) {
        if peers.contains(&Unconfined) {
            self.attempt(Unconfined, workloads, |bench| bench.inside(Unconfined, workloads).map(drop));
        }
    }

    fn rounds(
        &mut self,
        rounds: usize,
        peers: &[Peer],
        workloads: &[Workload],
        turn: fn(&mut Self, Peer, &[Workload]) -> Result<()>,
    ) {
        for &peer in peers.iter().cycle().take(rounds * peers.len()) {
            let taken: Vec<_> = workloads.iter().copied().filter(|&workload| peer.takes(workload)).collect();
            if !taken.is_empty() {
                self.attempt(peer, &taken, |bench| turn(bench, peer, &taken));
            }
        }
    }

    /// One peer's failure should not cost the figures of all the others.
    fn attempt(&mut self, peer: Peer, workloads: &[Workload], turn: impl FnOnce(&mut Self) -> Result<()>) {
        let key = (peer, workloads.to_vec());
        if !self.failed.contains(&key)
            && let Err(error) = turn(self)
        {
            eprintln!("{peer} failed at {workloads:?}: {error:#}");
            self.failed.push(key);
        }
    }

    /// The warden's CPU time over a run of opens, less that over a run that does nothing.
    fn measure_draining(&mut self) {
        for workload in [Workload::OpenHot, Workload::OpenDistinct] {
            if self.workloads.contains(&workload) {
                self.attempt(Varek, &[workload], |bench| {
                    let (idle, busy) = (bench.inside(Varek, &[])?, bench.inside(Varek, &[workload])?);
                    let per_call = (busy.supervisor_cpu - idle.supervisor_cpu) / busy.calls;
                    bench.figures.add(workload, Cost::Warden, Varek, per_call);
                    Ok(())
                });
            }
        }
    }
}
