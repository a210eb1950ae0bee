//! The policy language: syntax, diagnostics and layers.

mod config;
mod error;
mod expectation;
mod files;
mod model;
mod places;
mod syntax;

pub use config::Config;
pub use error::{Error, printable};
pub use expectation::{Access, Expectation, Probe};
pub use files::read_text;
pub use model::*;
pub use places::Places;
pub use syntax::{MAX_POLICY_BYTES, MAX_RULES, parse_layer, quote};
