//! Node mode: confines the containers of annotated pods, with orders read from the Kubernetes API.
//!
//! `Cluster` turns a container's name into the warden's order. The NRI plugin asks it as the runtime creates a
//! container. Where there is no NRI, the runtime's wrapper asks at the [desk].

mod annotations;
mod api;
mod cluster;
pub mod desk;
mod error;
mod fitness;
mod install;
mod node;
mod nri;
mod pod;
mod transport;
mod workers;
mod wrap;

pub use annotations::asks_for_varek;
pub use cluster::Subject;
pub use error::Error;
pub use node::{Options, serve};
pub use wrap::prepare_for;
