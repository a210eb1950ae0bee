//! The policy language: syntax, diagnostics and layers.

mod error;
mod expectation;
mod model;
mod syntax;

pub use error::{Error, printable};
pub use expectation::{Access, Expectation, Probe};
pub use model::*;
pub use syntax::{MAX_POLICY_BYTES, MAX_RULES, parse_layer, quote};
