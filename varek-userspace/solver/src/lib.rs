//! Compiles rules into tables, places calls, and analyses policies.

mod decide;
mod glob;
mod index;
mod words;

pub use decide::{Ruling, Solver};
