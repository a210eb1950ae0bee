//! Sub-agents' cgroups. They lie side by side in their run's, whose limits and freezer cover them all.

use std::fs;

use crate::cgroup::{Cgroup, cgroup_of};
use crate::error::{Doing, Error};

/// The most sub-agents that one run may have alive.
pub const MAX_LIVE_SUBAGENTS: usize = 512;

/// Gives a process of a run a cgroup of its own, where no hook needs to know of it.
pub fn settle(run: &Cgroup, number: u32, pid: i32) -> Result<(), Error> {
    remove_empty(run);
    move_in(run, &make(run, number)?, pid)
}

/// Returns the cgroups that it removed.
pub fn remove_empty(run: &Cgroup) -> Vec<Cgroup> {
    run.nested().into_iter().filter(|cgroup| fs::remove_dir(&cgroup.path).is_ok()).collect()
}

pub fn make(run: &Cgroup, number: u32) -> Result<Cgroup, Error> {
    if run.nested().len() >= MAX_LIVE_SUBAGENTS {
        return Err(Error::Refused(format!("this run already has {MAX_LIVE_SUBAGENTS} sub-agents alive")));
    }
    let path = run.path.join(format!("subagent-{number}"));
    let made = if path.exists() { Ok(()) } else { fs::create_dir(&path) };
    made.and_then(|()| Cgroup::at(path)).doing("create the sub-agent's cgroup")
}

pub fn move_in(run: &Cgroup, cgroup: &Cgroup, pid: i32) -> Result<(), Error> {
    cgroup.take_in(pid, "in this run", |_| cgroup_of(pid).is_some_and(|path| path.starts_with(&run.path)))
}
