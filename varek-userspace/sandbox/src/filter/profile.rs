//! The table as an OCI seccomp profile, for a container's runtime to compile.
//!
//! A profile's rules have no order, and can test each argument only once. So a call's cases are split, bit by bit,
//! into parts that do not overlap. No rule names an errno, since NRI cannot carry one.

use std::cmp::Reverse;
use std::path::PathBuf;

use serde::Serialize;
use varek_checker::filter::{Call, Class, OpenFlags, Test, Treatment, Word};
use varek_common::flags;
use varek_policy::Placement;

use super::arguments::{has_any, masked};

const ALLOW: &str = "SCMP_ACT_ALLOW";
const NOTIFY: &str = "SCMP_ACT_NOTIFY";
const FORBID: &str = "SCMP_ACT_ERRNO";
/// With no tracer, this answers `ENOSYS`.
const ABSENT: &str = "SCMP_ACT_TRACE";
/// A call whose `EPERM` would take more rules than this gets `ENOSYS` instead, which keeps the program small.
const MAX_FORBIDDING_RULES: usize = 16;

/// `linux.seccomp` of the runtime specification.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Profile {
    pub default_action: &'static str,
    pub listener_path: PathBuf,
    pub syscalls: Vec<Syscalls>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Syscalls {
    pub names: Vec<&'static str>,
    pub action: &'static str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<Argument>,
}

/// Holds when `argument & value == value_two`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Argument {
    pub index: u32,
    pub value: u64,
    pub value_two: u64,
    pub op: &'static str,
}

impl Profile {
    /// What every container's profile sends to the mediator.
    pub fn placement() -> Placement {
        Placement { connects: true, ..Placement::default() }
    }

    pub fn new(listener_path: PathBuf) -> Self {
        let mut syscalls: Vec<Syscalls> = Vec::new();
        for call in super::calls() {
            let mut parts = split(&cases(call), Bits::default());
            let is_terse =
                parts.iter().filter(|(_, action)| *action == FORBID).count() <= MAX_FORBIDDING_RULES;
            parts.retain(|&(_, action)| action != ABSENT && (action != FORBID || is_terse));
            for (bits, action) in parts {
                let args = bits.arguments();
                match syscalls.iter_mut().find(|rule| rule.action == action && rule.args == args) {
                    Some(rule) => rule.names.push(call.name),
                    None => syscalls.push(Syscalls { names: vec![call.name], action, args }),
                }
            }
        }
        Self { default_action: ABSENT, listener_path, syscalls }
    }
}

/// Tests that must all hold, and what then happens.
type Case = (Vec<Test>, &'static str);

/// The first that holds decides, and the last always holds.
fn cases(call: &Call) -> Vec<Case> {
    let action = |treatment| match treatment {
        Treatment::Refuse(libc::ENOSYS) => ABSENT,
        Treatment::Refuse(_) => FORBID,
        Treatment::Route(Class::Connect | Class::Trace) => NOTIFY,
        Treatment::Route(_) | Treatment::Allow => ALLOW,
    };
    let mut cases: Vec<Case> = call.cases.iter().map(|case| (case.0.to_vec(), action(case.1))).collect();
    if let Treatment::Route(Class::Open(OpenFlags::Argument(argument))) = call.otherwise {
        cases.push((vec![has_any(argument, flags::PATH as i32)], ALLOW));
        cases.push((vec![has_any(argument, !flags::KNOWN as i32)], NOTIFY));
        cases.push((vec![masked(argument, flags::ACCESS_MODE, flags::ACCESS_MODE)], NOTIFY));
    }
    cases.push((Vec::new(), action(call.otherwise)));
    cases
}

/// Always on the bit that most tests still look at, which leaves the fewest parts.
fn split(cases: &[Case], bits: Bits) -> Vec<(Bits, &'static str)> {
    let mut possible: Vec<&Case> =
        cases.iter().filter(|(tests, _)| tests.iter().all(|test| bits.passes(test) != Some(false))).collect();
    let is_certain = |(tests, _): &&Case| tests.iter().all(|test| bits.passes(test).is_some());
    possible.truncate(possible.iter().position(is_certain).map_or(0, |certain| certain + 1));
    let last = possible.last().map_or(ABSENT, |case| case.1);
    // Cases at the end that agree with the last need not be told from it.
    possible.truncate(possible.iter().rposition(|case| case.1 != last).map_or(0, |differing| differing + 1));
    let open = possible.iter().flat_map(|case| &case.0).filter(|test| bits.passes(test).is_none());
    let open: Vec<_> = open.map(widen).map(|(index, mask, _)| (index, mask & !bits.0[index].0)).collect();
    let lookers = |index: usize, bit: u64| open.iter().filter(|it| it.0 == index && it.1 & bit != 0).count();
    let rank = |&(index, bit): &(usize, u64)| (lookers(index, bit), Reverse(index), bit);
    let each = open.iter().flat_map(|&(index, mask)| (0..u64::BITS).map(move |at| (index, mask & 1 << at)));
    let Some((index, bit)) = each.filter(|(_, bit)| *bit != 0).max_by_key(rank) else {
        return vec![(bits, last)];
    };
    let half = |set| {
        let mut half = bits;
        half.0[index] = (bits.0[index].0 | bit, bits.0[index].1 | set);
        split(cases, half)
    };
    [half(0), half(bit)].concat()
}

/// A test's argument, mask and value, in 64 bits.
fn widen(test: &Test) -> (usize, u64, u64) {
    let (index, shift) = match test.word {
        Word::Low(index) => (index, 0),
        Word::High(index) => (index, 32),
    };
    (index.into(), u64::from(test.mask) << shift, u64::from(test.value) << shift)
}

/// For each argument: the bits that are settled, and their values.
#[derive(Clone, Copy, Default)]
struct Bits([(u64, u64); 6]);

impl Bits {
    fn passes(&self, test: &Test) -> Option<bool> {
        let (index, mask, wanted) = widen(test);
        let (settled, value) = self.0[index];
        let differs = (value ^ wanted) & mask & settled != 0;
        (differs || mask & !settled == 0).then_some(differs != test.equal)
    }

    fn arguments(&self) -> Vec<Argument> {
        let tested = (0..).zip(self.0).filter(|(_, (settled, _))| *settled != 0);
        tested
            .map(|(index, (value, value_two))| Argument { index, value, value_two, op: "SCMP_CMP_MASKED_EQ" })
            .collect()
    }
}
