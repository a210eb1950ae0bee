//! Finding a run's processes from outside.

use std::collections::HashSet;
use std::fs;
use std::os::fd::RawFd;

use nix::unistd::Pid;

/// Everything beneath the run's init, which takes in every orphan.
pub fn beneath(init: Pid) -> HashSet<Pid> {
    let (mut found, mut waiting) = (HashSet::new(), vec![init]);
    while let Some(pid) = waiting.pop() {
        for thread in fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten() {
            let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            let children = children.split_whitespace().flat_map(str::parse).map(Pid::from_raw);
            waiting.extend(children.filter(|&child| found.insert(child)));
        }
    }
    found
}

pub fn descriptors(pid: Pid) -> impl Iterator<Item = RawFd> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}
