//! Turns the table and a placement into a decision tree.
//!
//! Arguments are loaded only on the way to a call that has cases. The kernel notices the calls that are allowed
//! whatever their arguments, and does not run the program for them.

use std::mem::offset_of;

use libc::{BPF_JEQ, BPF_JGE, BPF_JSET, SECCOMP_RET_ERRNO, seccomp_data};
use varek_checker::filter::{Call, Case, Class, Description, Instruction, OpenFlags, Test, Treatment, Word};
use varek_common::flags;
use varek_policy::Placement;

use super::arguments::{has_any, masked};
use super::assembler::{Assembler, Target};

const ALLOW: Target = Target::Return(libc::SECCOMP_RET_ALLOW);
const NOTIFY: Target = Target::Return(libc::SECCOMP_RET_USER_NOTIF);
const NO_SUCH_CALL: Target = Target::Return(SECCOMP_RET_ERRNO | libc::ENOSYS as u32);

/// The unchecked program for a placement.
pub fn compile(description: &Description, placement: &Placement) -> Vec<Instruction> {
    let mut compiler = Compiler { code: Assembler::default(), description, placement, loads: Vec::new() };
    let hottest = libc::SYS_openat as u32;

    // Each range of numbers that are treated alike, by its first. x32's calls fall in the last.
    let mut ranges = vec![(0, NO_SUCH_CALL)];
    for call in description.calls {
        ranges.pop_if(|(first, _)| *first == call.number);
        // The hottest never gets as far as the search.
        if call.number != hottest {
            ranges.push((call.number, compiler.call(call)));
        }
        ranges.push((call.number + 1, NO_SUCH_CALL));
    }
    ranges.dedup_by_key(|(_, target)| *target);
    let others = compiler.search(&ranges);

    let open = description.calls.iter().find(|call| call.number == hottest);
    let open = open.map_or(NO_SUCH_CALL, |call| compiler.call(call));
    let mut code = compiler.code;
    code.branch(BPF_JEQ, hottest, open, others);
    let native = code.load(offset_of!(seccomp_data, nr));
    code.branch(BPF_JEQ, description.architecture, native, NO_SUCH_CALL);
    code.load(offset_of!(seccomp_data, arch));
    code.finish()
}

struct Compiler<'a> {
    code: Assembler,
    description: &'a Description<'a>,
    placement: &'a Placement,
    /// Each load written, with its word and the instruction after it.
    loads: Vec<(Target, Word, Target)>,
}

impl Compiler<'_> {
    fn search(&mut self, ranges: &[(u32, Target)]) -> Target {
        if let [(_, only)] = ranges {
            return *only;
        }
        let (lower, upper) = ranges.split_at(ranges.len() / 2);
        let (above, below) = (self.search(upper), self.search(lower));
        self.code.branch(BPF_JGE, upper[0].0, above, below)
    }

    fn call(&mut self, call: &Call) -> Target {
        let mut next = self.treatment(call.otherwise);
        for Case(tests, treatment) in call.cases.iter().rev() {
            let holds = self.treatment(*treatment);
            next = tests.iter().rfold(holds, |holds, test| self.test(*test, holds, next));
        }
        next
    }

    fn treatment(&mut self, treatment: Treatment) -> Target {
        let routed = match treatment {
            Treatment::Allow => false,
            Treatment::Refuse(errno) => return Target::Return(SECCOMP_RET_ERRNO | errno as u32),
            Treatment::Route(Class::Open(OpenFlags::Argument(argument))) => return self.open(argument),
            Treatment::Route(Class::Open(OpenFlags::Fixed(word))) => {
                self.placement.opens.iter().any(|class| word & class.mask == class.value)
            }
            Treatment::Route(Class::Change) => self.placement.changes,
            Treatment::Route(Class::Lookup) => self.placement.lookups,
            Treatment::Route(Class::Probe) => self.placement.probes,
            Treatment::Route(Class::Launch) => self.placement.launches,
            Treatment::Route(Class::Mapping) => self.placement.mappings,
            Treatment::Route(Class::Connect) => self.placement.connects,
            Treatment::Route(Class::Bind) => self.placement.binds,
            Treatment::Route(Class::Send) => self.placement.sends,
            Treatment::Route(Class::Signal) => self.placement.signals,
            Treatment::Route(Class::Trace) => true,
        };
        if routed { NOTIFY } else { ALLOW }
    }

    fn open(&mut self, argument: u8) -> Target {
        let native = self.description.native_open_flags;
        let mut next = self.test(masked(argument, flags::ACCESS_MODE, flags::ACCESS_MODE), NOTIFY, ALLOW);
        next = self.test(has_any(argument, !flags::KNOWN as i32), NOTIFY, next);
        for class in self.placement.opens.iter().rev() {
            next = self.test(masked(argument, native(class.mask), native(class.value)), NOTIFY, next);
        }
        self.test(has_any(argument, flags::PATH as i32), ALLOW, next)
    }

    fn test(&mut self, test: Test, holds: Target, fails: Target) -> Target {
        let Test { word, mask, value, equal } = test;
        let (same, different) = if equal { (holds, fails) } else { (fails, holds) };
        if same == different || mask == 0 {
            return if value == 0 { same } else { different };
        }
        let (same_kept, different_kept) = (self.past_load(same, word), self.past_load(different, word));
        let loaded = match (mask, value) {
            (u32::MAX, _) => self.code.branch(BPF_JEQ, value, same_kept, different_kept),
            (_, 0) => self.code.branch(BPF_JSET, mask, different_kept, same_kept),
            _ => {
                self.code.branch(BPF_JEQ, value, same, different);
                self.code.and(mask)
            }
        };
        let half = match word {
            Word::Low(argument) => 2 * argument,
            Word::High(argument) => 2 * argument + 1,
        };
        let load = self.code.load(offset_of!(seccomp_data, args) + 4 * usize::from(half));
        self.loads.push((load, word, loaded));
        load
    }

    /// Skips a target's first instruction if that only loads the word already held.
    fn past_load(&self, target: Target, held: Word) -> Target {
        self.loads.iter().rfind(|load| (load.0, load.1) == (target, held)).map_or(target, |load| load.2)
    }
}
