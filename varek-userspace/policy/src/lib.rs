//! The policy language: syntax, diagnostics and layers.

mod model;

pub use model::*;
