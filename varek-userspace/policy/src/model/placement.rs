//! Which classes of call go to the mediator.

use serde::{Deserialize, Serialize};

/// A class that is `true` goes to the mediator. The others go on to the kernel, where the hooks decide them if
/// they need deciding. `O_PATH` opens and `chdir` always go on; opens with flag bits that no rule can name never do.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// An open goes to the mediator if its flags match any of these.
    pub opens: Vec<FlagMatch>,
    /// Making, removing, renaming, linking, truncating, and changing mode, owner, times or attributes.
    pub changes: bool,
    /// The `stat` family, `readlink`, watches and attribute reads.
    pub lookups: bool,
    /// `access` and `statfs`.
    pub probes: bool,
    pub launches: bool,
    /// `mmap` of a file, and `mprotect`, with `PROT_EXEC`.
    pub mappings: bool,
    pub connects: bool,
    /// `bind` and `listen`.
    pub binds: bool,
    /// `sendmsg`, `sendmmsg`, and `sendto` with an address.
    pub sends: bool,
    /// Signals, and the other calls that aim at a process. Only confined sub-agents need these kept apart.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub signals: bool,
    /// With `changes`, in a disposable run: the mediator also moves the folders that overlayfs cannot.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub renames: bool,
}

/// The flag words with `word & mask == value`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlagMatch {
    pub mask: u32,
    pub value: u32,
}

impl Placement {
    /// Whether the run needs the tracer, to restart interrupted file calls and to confirm launches.
    pub fn needs_tracer(&self) -> bool {
        !self.opens.is_empty() || self.changes || self.lookups || self.probes || self.launches
    }
}
