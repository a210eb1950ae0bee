//! The signed verdict stream: writing, redaction, audit and exports.

mod decision;
mod reason;
#[allow(dead_code)]
mod redact;
mod text;

pub use decision::{Decision, Via, now_ns};
pub use reason::{Ground, Reason};
pub use redact::{MARK, redact, redact_argv};
pub use text::{display_path, display_safe};
