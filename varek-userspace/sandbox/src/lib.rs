//! A run's namespaces, init, mounts and seccomp filter.
//!
//! [`start`] makes two processes. Init builds the run's namespaces and stays as their first process; the agent's
//! process confines itself and waits, as a [`Paused`] run, until its calls can be decided.

mod agent;
mod backstop;
mod channel;
mod egress;
mod environment;
mod error;
pub mod filter;
mod identity;
mod init;
mod isolation;
mod job;
mod lookout;
mod mounts;
mod program;
mod run;
mod signals;
mod spec;
mod terminal;

pub use egress::{Egress, GENERATED_FOLDER, Generated};
pub use environment::scrubbed_environment;
pub use error::{Error, Failure, Step};
pub use identity::{Account, Identity};
pub use isolation::{Isolation, Landlock};
pub use mounts::Overlay;
pub use program::{NoProgram, find_program};
pub use run::{Killer, Outcome, Paused, Running, start};
pub use spec::Spec;
