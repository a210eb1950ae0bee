//! The harness that drives the `varek` binary from outside.
//!
//! | Variable | Meaning | Default |
//! |---|---|---|
//! | `VAREK_BIN` | the binary under test | `varek` beside the test executable, or a folder up |
//! | `VAREK_PROBE` | the agent that the tests confine | `varek-probe`, likewise |
//! | `VAREK_TEST_BACKENDS` | the backends that must work, such as `bpf,notify` | `notify` |
//! | `VAREK_TEST_VM` | set inside the project's virtual machines | |
//! | `VAREK_TEST_FULL` | `1` for full counts of tries | |
//! | `VAREK_TEST_SOAK` | seconds for the soak test, which is skipped without it | |

mod agent;
mod approvals;
mod daemon;
mod launch;
mod servers;
mod site;
mod stream;
mod suite;
mod terminal;

pub use agent::{Agent, Tally};
pub use daemon::{Daemon, Samples, proc_field};
pub use launch::{Finished, Launch};
pub use servers::{Mailbox, Server};
pub use site::{SYSTEM_RULES, Site, Tree, WORKSPACE_RULES};
pub use stream::{Record, Stream};
pub use suite::*;
pub use terminal::Terminal;
