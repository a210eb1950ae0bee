//! The host's daemon: it loads the LSM programs and owns their maps and the runs' cgroups. Also its client.
//!
//! It keeps nothing that it cannot find again in its pins and cgroups, so it can be restarted under live runs.

mod berths;
mod btf;
pub mod cgroup;
mod client;
mod containers;
mod error;
mod foreign;
mod home;
mod http;
mod kernel;
mod listeners;
mod metrics;
mod nested;
mod pid_file;
mod process;
mod programs;
mod protocol;
mod registry;
mod server;
mod shelf;
mod slots;
mod subjects;
mod tables;

pub use btf::{Offset, offsets};
pub use client::{Client, Handles, Lease, Nest, Opened, TableSource, start_notice};
pub use error::Error;
pub use home::{Home, LIVE_FOLDER};
pub use metrics::{LATENCY_BOUNDS_US, Report, VerdictCount};
pub use protocol::{Backend, Channel, Entrance, SubAgent};
pub use server::{Options, Server};
use varek_sys::lock;
