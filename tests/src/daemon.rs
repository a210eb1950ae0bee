//! A daemon of a test's own, and what it tells Prometheus.

use std::collections::BTreeMap;
use std::fs::File;
use std::net::SocketAddr;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::launch::Process;
use crate::{Site, must_succeed, wait_until};

/// Each series, as `name{labels}`, with its value.
pub type Samples = BTreeMap<String, f64>;

/// Stopped, as a service manager would, when it is dropped.
pub struct Daemon {
    process: Process,
    pub metrics: SocketAddr,
}

impl Daemon {
    /// The site must have its own state folder.
    pub fn start(site: &Site) -> Self {
        let log = site.numbered("", "daemon");
        let mut command = site.command(&["$VAREK", "daemon", "--metrics", "127.0.0.1:0"]);
        let mut process = Process::start(command.stderr(File::create(&log).unwrap()));
        let said = || std::fs::read_to_string(&log).unwrap();
        wait_until("the daemon is ready", || {
            said().contains("/metrics\n") || process.0.try_wait().unwrap().is_some()
        });
        let address = || said().split("http://").nth(1)?.split('/').next()?.parse().ok();
        Self { process, metrics: address().unwrap_or_else(|| panic!("the daemon did not start: {}", said())) }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.process.0.id() as i32)
    }

    pub fn get(&self, path: &str) -> String {
        must_succeed(
            std::process::Command::new("curl").args(["-fsS", &format!("http://{}{path}", self.metrics)]),
        )
    }

    pub fn samples(&self) -> Samples {
        let sample =
            |line: &str| line.rsplit_once(' ').map(|(series, value)| (series.into(), value.parse().unwrap()));
        self.get("/metrics").lines().filter(|line| !line.starts_with('#')).filter_map(sample).collect()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = kill(self.pid(), Signal::SIGTERM);
        self.process.wait();
    }
}

/// A number from a process's `/proc` file of `Name: value` lines.
pub fn proc_field(pid: Pid, file: &str, name: &str) -> u64 {
    let text = std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let value =
        text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.split_whitespace().next());
    value.unwrap_or_else(|| panic!("no {name} in {file}")).parse().unwrap()
}
