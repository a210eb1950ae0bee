//! Sub-agents. Each launch of one has a cgroup inside its run's, and a ticket of its own.

use aya_ebpf::helpers::generated::bpf_get_current_cgroup_id;
use varek_common::run::mode;

use crate::maps::SUBJECTS;
use crate::run::Run;

/// No cgroup of the run has this party, and no sub-agent this ticket.
pub const NONE: u64 = u64::MAX;

/// The caller's ticket, given its run's cgroup and ticket. Global, so that its key takes no room in the hooks' frames.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn subject_ticket(run: u64, ticket: u64) -> u64 {
    let cgroup = own_cgroup();
    if cgroup == run {
        return ticket;
    }
    // SAFETY: an entry is written once, and is freed only after every hook that could have found it.
    unsafe { SUBJECTS.get(cgroup) }
        .filter(|subject| subject.run == run)
        .map_or(NONE, |subject| subject.ticket)
}

/// Whether a cgroup is of the caller's run and party.
#[inline(always)]
pub fn is_kin(run: Run, cgroup: u64) -> bool {
    let own = run.cgroup().get();
    if !run.has(mode::SUBJECTS) {
        return cgroup == own;
    }
    let party = party_of(own, cgroup);
    party != NONE && party == party_of(own, own_cgroup())
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn party_of(run: u64, cgroup: u64) -> u64 {
    if cgroup == run {
        return 0;
    }
    // SAFETY: as in `subject_ticket`.
    unsafe { SUBJECTS.get(cgroup) }.filter(|subject| subject.run == run).map_or(NONE, |subject| subject.party)
}

#[inline(always)]
fn own_cgroup() -> u64 {
    // SAFETY: the helper takes nothing.
    unsafe { bpf_get_current_cgroup_id() }
}
