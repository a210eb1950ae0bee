//! The signed verdict stream: writing, redaction, audit and exports.

pub mod approval;
mod audit;
mod behalf;
mod chain;
mod decision;
mod error;
mod export;
mod files;
mod json;
mod key;
mod read;
mod reason;
mod redact;
mod refusals;
mod rules;
mod runs;
mod text;
mod write;

pub use audit::{AnchoredRun, AuditOptions, Follow, Integrity, Pin, Report, Tally, anchored_runs, audit};
pub use behalf::{Agent, Delegate, EXPIRED, OnBehalfOf, OnExpiry, VerifiedUser};
pub use chain::sha256_of;
pub use decision::{Decision, Traffic, Via, now_ns, now_seconds};
pub use error::Error;
pub use export::{
    OCSF_VERSION, audit_bundle, export_bundle, export_cyclonedx, export_ocsf, verify_signed_json,
};
pub use files::{is_live, utc};
pub use json::to_json;
pub use key::{PublicKey, SigningKey, random};
pub use read::{DecisionRecord, Entry, Event, Place, Reader, Record, Subject, action_named};
pub use reason::{Ground, Reason};
pub use redact::{MARK, redact, redact_argv, redact_object};
pub use refusals::{Counts, Refusal, Refusals};
pub use runs::{RunInfo, RunState, find_stream, is_named, list_runs};
pub use text::{display_path, display_safe};
pub use varek_policy::sha256_hex;
pub use write::{Inherited, Operator, Options, Policy, Retention, RunStart, Stream, Summary};

/// The version of what VAREK adds to a chain-1 stream: `varek_format` in `run_start`.
pub const FORMAT: u32 = 1;

/// Enough of a run's id to name it to another command.
pub const ID_DIGITS: usize = 8;
