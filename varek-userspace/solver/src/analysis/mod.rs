//! Questions about a policy as a whole.

mod arguments;
mod diff;
mod examples;
mod expectations;
mod shadowed;

pub use diff::{Widening, diff};
pub use expectations::{Unmet, check_expectations};
pub use shadowed::{Shadowed, shadowed};
