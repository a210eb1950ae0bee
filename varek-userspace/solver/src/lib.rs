//! Compiles rules into tables, places calls, and analyses policies.

mod analysis;
mod asks;
mod beneath;
mod blame;
mod bytes;
mod compile;
mod decide;
mod explore;
mod glob;
mod held;
mod index;
mod label;
mod minimise;
mod placement;
mod residual;
mod too_big;
mod traffic;
mod words;

pub use analysis::{Shadowed, Unmet, Widening, check_expectations, diff, shadowed};
pub use compile::{Compiled, compile};
pub use decide::{Ruling, Solver};
pub use glob::matches;
pub use placement::{Placed, place};
pub use too_big::{Limit, TooBig};
pub use words::words as flag_words;
