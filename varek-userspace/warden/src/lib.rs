//! One run, from start to end.
//!
//! [`run`] loads the policy, picks a backend, builds the sandbox and opens the stream before it lets the command go.
//! While the command runs, the mediator's threads and the ring's reader hand their decisions to one scribe.

mod alarm;
mod aliases;
mod approvals;
mod backend;
pub mod container;
mod control;
pub mod disposable;
mod doctor;
mod egress;
mod error;
mod gate;
mod hooks;
pub mod identity;
mod inherited;
mod kernel;
mod limits;
mod meter;
mod orders;
mod output;
mod pending;
mod processes;
mod records;
mod request;
mod ring;
mod rules;
mod run;
mod scribe;
mod sockets;
mod steps;
mod subjects;
mod table;
mod trial;
mod watch;

pub use approvals::Asking;
pub use backend::Choice;
pub use control::{LiveRun, Order};
pub use doctor::{Diagnosis, Finding, diagnose};
pub use error::Error;
pub use gate::{Flow, Gate, Submission};
pub use pending::{AskId, Pending};
pub use request::{Request, operator};
pub use run::{Rehearsal, rehearse, run};
pub use steps::Ended;
pub use varek_daemon::Backend;
use varek_sys::lock;
