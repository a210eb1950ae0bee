//! The seccomp filter: a table of system calls, compiled for a placement and then checked.

mod arguments;
mod assembler;
mod compile;
mod table;

use std::sync::LazyLock;

pub use compile::compile;
pub use varek_checker::filter::{Call, Class, OpenFlags, Treatment};
use varek_checker::filter::{CheckedFilter, Description, check};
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
