//! What a run's sandbox really enforces.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Isolation {
    /// Among `pid`, `mount`, `ipc`, `network` and `user`.
    pub namespaces: Vec<String>,
    pub user_namespace: bool,
    pub uid: u32,
    pub gid: u32,
    pub landlock: Landlock,
    /// The private folders in which nothing can be launched or mapped executable.
    pub noexec_mounts: Vec<PathBuf>,
    /// Whether only a fatal signal interrupts a call that the mediator has received.
    pub killable_wait: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "state")]
pub enum Landlock {
    /// The run asked for no backstop.
    Unused,
    /// The run asked for one, and the kernel has no Landlock.
    Absent,
    Enforced {
        abi: i32,
        /// The rights that Landlock withholds outside the backstop's rules.
        rights: Vec<String>,
    },
}
