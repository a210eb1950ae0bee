//! Finding the caller's run, and recording its decisions.

use aya_ebpf::helpers::generated::{
    bpf_get_current_ancestor_cgroup_id, bpf_get_current_pid_tgid, bpf_ktime_get_ns,
};
use varek_common::Action;
use varek_common::address::Endpoint;
use varek_common::event::{DECISION, DecisionRecord, Outcome, PLACE_NUMBERS, PLACE_WINDOW, first_word};
use varek_common::run::{self, RUNS_CGROUP_LEVEL, Ticket, mode};

use crate::cache::Place;
use crate::containers::{EARLY, UNCONFINED, container_slot, levels_beneath};
use crate::machine::{Word, word};
use crate::maps::{RUNS, runs_cgroup};
use crate::object::Object;
use crate::ring::Room;
use crate::subjects::{self, subject_ticket};

/// A hook's answer: 0, or a negated errno.
pub type Answer = i32;

pub const PASS: Answer = 0;
pub const REFUSE: Answer = -Outcome::NotSatisfied.errno();
/// `ERESTARTNOINTR`: once the pending signal has been dealt with, the kernel makes the call again.
const RESTART: Answer = -513;

/// Runs `decide` if the caller belongs to a run. A process in a run's cgroup with no slot is refused everything.
#[inline(always)]
pub fn confine(decide: impl FnOnce(Run) -> Answer) -> Answer {
    confine_call(false, decide)
}

/// A launch is the one call of a container's runtime that may be the container's to decide.
#[inline(always)]
pub fn confine_call(is_launch: bool, decide: impl FnOnce(Run) -> Answer) -> Answer {
    // SAFETY: the helper takes a number and touches none of our memory.
    let ancestor = |level| unsafe { bpf_get_current_ancestor_cgroup_id(level) };
    let branch = ancestor(RUNS_CGROUP_LEVEL);
    let slot = if branch == runs_cgroup() {
        let cgroup = ancestor(RUNS_CGROUP_LEVEL + 1);
        match RUNS.get_ptr_mut(run::slot_of(cgroup)) {
            Some(slot) if cgroup != 0 && word!(slot, cgroup).get() == cgroup => slot,
            _ => return REFUSE,
        }
    } else {
        let found = match levels_beneath(branch) {
            0 => return PASS,
            levels => container_slot(levels, is_launch.into()),
        };
        match RUNS.get_ptr_mut(found as u32) {
            Some(slot) => slot,
            None if is_launch && found == EARLY => return RESTART,
            None => return if found == UNCONFINED { PASS } else { REFUSE },
        }
    };
    let mut run = Run { slot, ticket: Ticket(0) };
    run.ticket = Ticket(run.current_ticket().get());
    if run.has(mode::SUBJECTS) {
        run.ticket = Ticket(subject_ticket(run.cgroup().get(), run.ticket.0));
        if run.ticket.0 == subjects::NONE {
            return REFUSE;
        }
    }
    // The verifier must see that the answer is an errno.
    match decide(run) {
        PASS => PASS,
        answer if answer == -Outcome::GainsRights.errno() => -Outcome::GainsRights.errno(),
        _ => REFUSE,
    }
}

/// One call's view of its run.
#[derive(Clone, Copy)]
pub struct Run {
    slot: *mut run::Run,
    pub ticket: Ticket,
}

macro_rules! words {
    ($($name:ident: $field:ident),*) => {$(
        #[inline(always)]
        pub fn $name(self) -> Word {
            word!(self.slot, $field)
        }
    )*};
}

impl Run {
    words!(cgroup: cgroup, current_ticket: ticket, mode: mode, places: places, lost: lost, launched: launched);
    words!(entrant: entrant, resolver: resolver);

    /// For global functions, which take only numbers.
    #[inline(always)]
    pub fn with(ticket: Ticket) -> Option<Self> {
        Some(Self { slot: RUNS.get_ptr_mut(ticket.run_slot())?, ticket })
    }

    #[inline(always)]
    pub fn has(self, mode: u64) -> bool {
        self.mode().get() & mode != 0
    }

    /// Whether a container's own resolver listens there. Other runs reach theirs through their private network.
    #[inline(always)]
    pub fn is_resolver(self, address: [u8; 16], port: u16) -> bool {
        let resolver = self.resolver().get() as u32;
        let own = Endpoint::v4(resolver.to_be_bytes(), 53);
        resolver != 0 && port == own.port && u128::from_le_bytes(address) == u128::from_le_bytes(own.address)
    }

    /// Records a decision and gives the hook's answer. A call whose record finds no room is refused.
    #[inline(always)]
    pub fn conclude(self, action: Action, flags: u32, object: &Object, outcome: Outcome) -> Answer {
        let outcome = if self.has(mode::REVOKED) { Outcome::Revoked } else { outcome };
        // `fstat` of a pipe or a terminal that the run already holds touches nothing that a policy speaks of.
        let is_trivial = action.is_lookup() && matches!(outcome, Outcome::Inherited | Outcome::Nameless);
        if is_trivial || (outcome.allows() && !self.has(mode::RECORD_ALLOWED)) {
            return PASS;
        }
        const SIZE: u64 = size_of::<DecisionRecord>() as u64;
        let Some(room) = Room::claim(self.ticket, SIZE) else { return self.lose() };
        if !self.reader_remembers(object.place) {
            room.abandon(SIZE);
            return self.lose();
        }
        // SAFETY: the room is ours until it is finished, and the helpers take nothing.
        unsafe {
            let record = room.0.cast::<DecisionRecord>();
            (*record).flags = flags;
            (*record).ticket = self.ticket.0;
            (*record).name = object.name;
            (*record).pid = (bpf_get_current_pid_tgid() >> 32) as u32;
            (*record).time_ns = bpf_ktime_get_ns();
        }
        room.finish(first_word([DECISION, action as u8, outcome as u8, object.name_len as u8], object.place));
        -outcome.errno()
    }

    #[inline(always)]
    fn lose(self) -> Answer {
        self.lost().fetch_add(1);
        REFUSE
    }

    /// Like [`Run::conclude`], without taking room for an object on the caller's stack.
    #[inline(always)]
    pub fn conclude_at(self, action: Action, flags: u32, place: Place, outcome: Outcome) -> Answer {
        conclude_at(self.ticket.0, action, flags, place.0, outcome)
    }

    /// Whether the reader will still know a place on reaching a record that is already reserved.
    #[inline(always)]
    pub fn reader_remembers(self, place: u32) -> bool {
        place >= PLACE_NUMBERS
            || (self.places().get() as u32).wrapping_sub(place) % PLACE_NUMBERS < PLACE_WINDOW
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn conclude_at(ticket: u64, action: Action, flags: u32, place: u64, outcome: Outcome) -> Answer {
    let mut object = Object::nowhere();
    if Place(place) != Place::NONE {
        object.set_place(Place(place));
    }
    Run::with(Ticket(ticket)).map_or(REFUSE, |run| run.conclude(action, flags, &object, outcome))
}
