//! Answers for the calls that an `ask` rule stops: from signed grants, and from a person.
//!
//! Each run has an [`Office`]. The mediator and the proxy bring it a [`Query`], and come back with the same one
//! once it has been answered. So what goes through is what was approved, and no lock is held meanwhile.

mod clerk;
mod draft;
mod office;
mod queue;
mod store;

pub use draft::{Draft, Unfit};
pub use office::{Office, Query, Settled, Setup, Witness};
pub use queue::{Caller, MAX_WAITING, Reply, Waiting};
pub use store::{Listed, MAX_GRANTS, Standing, Store, StoreError};

/// The most calls that one answer or grant covers.
pub const MAX_USES: u64 = 1_000_000;
/// The longest that an answer stands, and that a call waits.
pub const MAX_STANDING: std::time::Duration = std::time::Duration::from_secs(24 * 3600);
