//! One peer's turn at some workloads.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::time::ClockId;
use nix::unistd::{Pid, syncfs};

use super::Bench;
use crate::figures::{Cost, median};
use crate::inside::RENAME_REQUEST;
use crate::peers::Peer;
use crate::workload::{Place, Workload};

pub const TRUE: &str = "/usr/bin/true";

#[derive(Default)]
pub struct Report {
    /// One for each workload.
    pub costs: Vec<f64>,
    pub calls: f64,
    /// Of the process that we started, without its children: for VAREK, the warden.
    pub supervisor_cpu: f64,
    /// From before the sandbox's start until after its end.
    pub overall: f64,
}

impl Bench {
    pub(super) fn calls(&mut self, peer: Peer, workloads: &[Workload]) -> Result<()> {
        for (&workload, cost) in workloads.iter().zip(self.inside(peer, workloads)?.costs) {
            self.figures.add(workload, Cost::Own, peer, cost);
        }
        Ok(())
    }

    pub(super) fn job(&mut self, peer: Peer, job: &[Workload]) -> Result<()> {
        let report = self.inside(peer, job)?;
        self.figures.add(job[0], Cost::Own, peer, report.costs[0]);
        if self.args.place == Place::Guest {
            self.figures.add(job[0], Cost::Machine, peer, report.overall);
        }
        Ok(())
    }

    pub(super) fn starts(&mut self, peer: Peer, workloads: &[Workload]) -> Result<()> {
        for &workload in workloads {
            // The first start of several fills caches, and the median leaves it out.
            let count = if workload >= Workload::CompileBaseline { 1 } else { 5 };
            let costs = (0..count).map(|_| self.start(peer, workload)).collect::<Result<Vec<_>>>()?;
            self.figures.add(workload, Cost::Own, peer, median(&costs));
        }
        Ok(())
    }

    fn start(&self, peer: Peer, workload: Workload) -> Result<f64> {
        let fresh = tempfile::tempdir_in(&self.site.root)?;
        let mut command = match (peer, workload) {
            (_, Workload::CompileManyRules) => Peer::VarekManyRules.command(self, Path::new(TRUE)),
            (Peer::Varek, _) => {
                let mut under_baseline = self.varek_run();
                if matches!(workload, Workload::StartPlan | Workload::StartHeldPlan) {
                    under_baseline.arg("--plan").arg(self.site.plan());
                    under_baseline.args((workload == Workload::StartHeldPlan).then_some("--hold-to-plan"));
                }
                under_baseline.args((workload == Workload::StartDisposable).then_some("--disposable"));
                under_baseline.args(["--", TRUE]);
                under_baseline
            }
            _ => peer.command(self, Path::new(TRUE)),
        };
        match workload {
            Workload::StartNewWorkspace => command.current_dir(&fresh),
            Workload::CompileBaseline | Workload::CompileManyRules => {
                command.env("VAREK_STATE_DIR", fresh.path())
            }
            _ => &mut command,
        };
        self.overall(|| succeed(&mut command))
    }

    /// Runs workloads in one process under `peer`.
    pub(super) fn inside(&self, peer: Peer, workloads: &[Workload]) -> Result<Report> {
        let output = self.site.workspace().join("out");
        if output.exists() {
            fs::remove_dir_all(&output)?;
        }
        fs::create_dir(&output)?;
        if self.args.place == Place::Guest {
            // Or one peer's writes would be flushed in another's count.
            syncfs(fs::File::open(&output)?)?;
        }
        let place = if self.args.place == Place::Host { "host" } else { "guest" };
        let mut command = peer.command(self, &self.site.program());
        command.args(["inside", "--place", place, "--port", &self.port.to_string()]);
        command
            .args(self.args.quick.then_some("--quick"))
            .args(peer.refuses_secrets().then_some("--confined"));
        command.args(workloads.iter().map(Workload::to_string));
        let mut report = Report::default();
        report.overall = self.overall(|| self.converse(command, &mut report))?;
        while self.listener.accept().is_ok() {}
        ensure!(report.costs.len() == workloads.len(), "some workloads gave no figure");
        Ok(report)
    }

    fn converse(&self, mut command: Command, report: &mut Report) -> Result<()> {
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot start it")?;
        let (mut answers, lines) = child.stdin.take().zip(child.stdout.take()).expect("both are piped");
        for line in BufReader::new(lines).lines() {
            let line = line?;
            if line == RENAME_REQUEST {
                let [one, other] = ["elsewhere/a", "elsewhere/b"].map(|name| self.site.root.join(name));
                fs::rename(&one, &other).and_then(|()| fs::rename(&other, &one))?;
                writeln!(answers)?;
            } else if let [_, cost, calls] = line.split(' ').collect::<Vec<_>>()[..] {
                report.costs.push(cost.parse()?);
                report.calls += calls.parse::<f64>()?;
            }
        }
        // Its clock can be read once it has ended, until it is reaped.
        let pid = Pid::from_raw(child.id().cast_signed());
        waitid(Id::Pid(pid), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT)?;
        report.supervisor_cpu = Duration::from(ClockId::pid_cpu_clock_id(pid)?.now()?).as_nanos() as f64;
        let status = child.wait()?;
        ensure!(status.success(), "{status}");
        Ok(())
    }

    /// Wall-clock time on the host; in a guest, every instruction of every task.
    fn overall(&self, work: impl FnOnce() -> Result<()>) -> Result<f64> {
        if self.args.place == Place::Host {
            let started = Instant::now();
            work()?;
            return Ok(started.elapsed().as_nanos() as f64);
        }
        let before = busy_time()?;
        work()?;
        Ok(busy_time()? - before)
    }
}

/// How long the guest's one CPU has run tasks: the seventh figure of its line.
fn busy_time() -> Result<f64> {
    // A task's time is added when it leaves the CPU.
    thread::sleep(Duration::from_millis(1));
    let statistics = fs::read_to_string("/proc/schedstat")?;
    let figure = statistics.lines().find_map(|line| line.strip_prefix("cpu0 ")?.split(' ').nth(6));
    Ok(figure.context("/proc/schedstat has no time for cpu0")?.parse()?)
}

pub fn succeed(command: &mut Command) -> Result<()> {
    let status = command.stdin(Stdio::null()).status().context("cannot start it")?;
    ensure!(status.success(), "{status}");
    Ok(())
}
