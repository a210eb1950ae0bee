//! Noticing that a run has met one of its limits, and saying so once.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use nix::sys::statvfs::fstatvfs;
use nix::unistd::Pid;
use serde_json::json;
use varek_policy::Limits;

use crate::scribe::Scribe;
use crate::{lock, processes};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Limit {
    Memory,
    Cpu,
    Pids,
    Time,
    Output,
    Tmp,
    Files,
}

impl Limit {
    /// Its word in a `limit` line, its value, and what meeting it did.
    fn describe(self, limits: &Limits) -> (&'static str, Option<u64>, fn(u64) -> String) {
        match self {
            Self::Memory => {
                ("memory", limits.memory, |it| format!("a process was killed at {} of memory", size(it)))
            }
            Self::Cpu => {
                ("cpu", limits.cpu, |it| format!("the run was slowed to {} cores", it as f64 / 1000.0))
            }
            Self::Pids => {
                ("pids", limits.pids, |it| format!("no more than {it} processes and threads could start"))
            }
            Self::Time => {
                ("time", limits.time, |it| format!("the run was ended after {:?}", Duration::from_millis(it)))
            }
            Self::Output => {
                ("output", limits.output, |it| format!("the run was ended after printing {}", size(it)))
            }
            Self::Files => ("files", limits.files, |it| format!("a process had all of its {it} files open")),
            Self::Tmp => ("tmp", limits.tmp, |it| format!("/tmp was full at {}", size(it))),
        }
    }
}

fn size(bytes: u64) -> String {
    if bytes < 1 << 20 { format!("{bytes} bytes") } else { format!("{} MiB", bytes >> 20) }
}

pub struct Monitor {
    limits: Limits,
    began: Instant,
    cgroup: Option<OwnedFd>,
    tmp: Option<OwnedFd>,
    init: Pid,
    met: Mutex<Vec<Limit>>,
}

impl Monitor {
    pub fn new(limits: Limits, cgroup: Option<OwnedFd>, root: &OwnedFd, init: Pid) -> Self {
        let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        let tmp = limits.tmp.and_then(|_| openat(root, "tmp", flags, Mode::empty()).ok());
        Self { limits, began: Instant::now(), cgroup, tmp, init, met: Mutex::default() }
    }

    /// Ends a run whose time is up.
    pub fn check_time(&self, scribe: &Scribe) {
        if self.limits.time.is_some_and(|most| self.began.elapsed() >= Duration::from_millis(most)) {
            self.end_run(Limit::Time, scribe);
        }
    }

    /// Looks for the limits that the kernel enforces.
    pub fn check_kernel(&self, scribe: &Scribe) {
        let counters = [
            (Limit::Memory, self.limits.memory, "memory.events", "oom_kill "),
            (Limit::Pids, self.limits.pids, "pids.events", "max "),
            (Limit::Cpu, self.limits.cpu, "cpu.stat", "nr_throttled "),
        ];
        for (limit, value, file, key) in counters {
            if value.is_some() && self.counter(file, key).is_some_and(|count| count > 0) {
                self.note(limit, scribe);
            }
        }
        if self.tmp.as_ref().and_then(|tmp| fstatvfs(tmp).ok()).is_some_and(|space| space.blocks_free() == 0)
        {
            self.note(Limit::Tmp, scribe);
        }
        let is_full = |most, pid| {
            processes::descriptors(pid).filter(|&number| (number as u64) < most).count() as u64 == most
        };
        if self
            .limits
            .files
            .is_some_and(|most| processes::beneath(self.init).into_iter().any(|pid| is_full(most, pid)))
        {
            self.note(Limit::Files, scribe);
        }
    }

    pub fn end_run(&self, limit: Limit, scribe: &Scribe) {
        scribe.killer.kill();
        self.note(limit, scribe);
    }

    /// A sentence for each limit that was met.
    pub fn notes(&self) -> Vec<String> {
        let sentence = |limit: &Limit| {
            let (name, value, effect) = limit.describe(&self.limits);
            Some(format!("{}; `limit {name}` in the policy sets that", effect(value?)))
        };
        lock(&self.met).iter().filter_map(sentence).collect()
    }

    fn note(&self, limit: Limit, scribe: &Scribe) {
        let mut met = lock(&self.met);
        if !met.contains(&limit) {
            met.push(limit);
            let (name, value, _) = limit.describe(&self.limits);
            scribe.write(|desk| {
                desk.meter.report.limits_hit.push(name.into());
                desk.stream.event("limit_hit", json!({ "limit": name, "value": value }))
            });
        }
    }

    fn counter(&self, file: &str, key: &str) -> Option<u64> {
        let file =
            openat(self.cgroup.as_ref()?, file, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty()).ok()?;
        let mut text = String::new();
        File::from(file).read_to_string(&mut text).ok()?;
        text.lines().find_map(|line| line.strip_prefix(key)?.parse().ok())
    }
}
