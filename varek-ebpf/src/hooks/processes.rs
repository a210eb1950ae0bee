//! Looking into another process.

use aya_ebpf::macros::lsm;
use aya_ebpf::programs::LsmContext;
use varek_common::kernel::Field;
use varek_common::run::mode;

use super::pointer;
use crate::kernel::Kernel;
use crate::run::{Answer, PASS, REFUSE, confine};
use crate::subjects::is_kin;

/// The run's `/proc` shows only the processes that pass this, so another party's are hidden with all their entries.
#[lsm(hook = "ptrace_access_check")]
fn ptrace_access_check(context: LsmContext) -> Answer {
    confine(|run| {
        if !run.has(mode::SUBJECTS) {
            return PASS;
        }
        let cgroup = pointer(&context, 0).raw().follow(Field::TaskCgroups).follow(Field::CgroupsUnified);
        if is_kin(run, cgroup.follow(Field::CgroupNode).get(Field::NodeId)) { PASS } else { REFUSE }
    })
}
