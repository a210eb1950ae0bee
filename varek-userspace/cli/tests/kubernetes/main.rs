//! The chart and node mode, against a real API server on loopback.
//!
//! | Variable | Names a folder that holds | Without it |
//! |---|---|---|
//! | `VAREK_TEST_KUBERNETES` | `etcd`, `kube-apiserver`, `kubectl` and `helm` | every test is skipped |
//! | `VAREK_TEST_NRI_CONTAINERD` | containerd 1.7 or later, with `ctr` and its shim | the tests of containerd are |
//!
//! One test needs BPF-LSM, and minutes under emulation. Give it to `cargo xtask vm`, with those variables:
//! `env VAREK_TEST_FULL=1 THIS_PROGRAM a_pod_is_confined`, and `--memory 4096`.

mod chart;
mod cluster;
mod containerd;
mod cri;
mod node;
mod nri;
mod orders;
mod pods;
mod protobuf;
mod stand_in;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

/// A server that ends with the test. Its log is shown if the test fails.
struct Server {
    child: Child,
    log: PathBuf,
}

impl Server {
    fn start(command: &mut Command, log: &Path) -> Self {
        let file = File::create(log).unwrap();
        Self {
            child: command.stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap(),
            log: log.into(),
        }
    }

    fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap_or_default()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!("== {}\n{}", self.log.display(), lines[lines.len().saturating_sub(12)..].join("\n"));
        }
    }
}

fn programs(variable: &str) -> Option<PathBuf> {
    let folder = std::env::var_os(variable).filter(|folder| !folder.is_empty());
    if folder.is_none() {
        varek_tests::skip(&format!("{variable} is not set"));
    }
    folder.map(PathBuf::from)
}

#[track_caller]
fn assert_holds(text: &str, part: &str) {
    assert!(text.contains(part), "`{part}` is not in: {text}");
}
