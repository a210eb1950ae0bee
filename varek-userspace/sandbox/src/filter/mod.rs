//! The seccomp filter: a table of system calls, compiled for a placement and then checked.

mod arguments;
mod assembler;
mod compile;
mod profile;
mod table;

use std::sync::LazyLock;

pub use compile::compile;
pub use profile::{Argument, Profile, Syscalls};
pub use varek_checker::filter::{Call, Class, OpenFlags, Treatment};
use varek_checker::filter::{CheckedFilter, Description, Instruction, check, check_foreign};
use varek_common::container::Fingerprint;
use varek_policy::Placement;

use crate::Error;

/// The most flag classes of open that a placement may route. More would outgrow the kernel's 4,096 instructions.
pub const MAX_OPEN_CLASSES: usize = 256;

/// Every call that the filter knows, by rising number. [`Call::class`] says which can reach the mediator.
pub fn calls() -> &'static [Call] {
    static CALLS: LazyLock<Vec<Call>> = LazyLock::new(|| {
        let mut calls = [table::COMMON, table::UNNAMED, table::NATIVE].concat();
        calls.sort_unstable_by_key(|call| call.number);
        calls
    });
    &CALLS
}

pub fn description() -> Description<'static> {
    Description {
        architecture: table::ARCHITECTURE,
        calls: calls(),
        native_open_flags: table::native_open_flags,
    }
}

/// The program for a placement, accepted by the checker.
pub fn checked(placement: &Placement) -> Result<CheckedFilter, Error> {
    if placement.opens.len() > MAX_OPEN_CLASSES {
        return Err(Error::TooManyOpenClasses(placement.opens.len()));
    }
    let description = description();
    Ok(check(compile(&description, placement), &description, placement)?)
}

/// Has the checker judge what a runtime made of the [`Profile`], an instruction to a word. Returns how the hooks will
/// know a process with that program and these ids.
pub fn check_compiled(words: &[u64], uid: u32, gid: u32) -> Result<Fingerprint, Error> {
    let instruction = |&word: &u64| Instruction {
        code: word as u16,
        if_true: (word >> 16) as u8,
        if_false: (word >> 24) as u8,
        operand: (word >> 32) as u32,
    };
    check_foreign(&words.iter().map(instruction).collect::<Vec<_>>(), &description(), &Profile::placement())?;
    Ok(words.iter().fold(Fingerprint::of_ids(uid, gid), |sum, &word| sum.with(word)))
}
