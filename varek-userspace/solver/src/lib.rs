//! Compiles rules into tables, places calls, and analyses policies.

mod beneath;
mod bytes;
mod compile;
mod decide;
mod expectations;
mod explore;
mod glob;
mod index;
mod label;
mod minimise;
mod placement;
mod residual;
mod too_big;
mod words;

pub use compile::{Compiled, compile};
pub use decide::{Ruling, Solver};
pub use expectations::{Unmet, check_expectations};
pub use placement::{Placed, place};
pub use too_big::{Limit, TooBig};
