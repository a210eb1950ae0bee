//! What can be asked of the layers, and the answers.

use std::fmt;
use std::net::SocketAddr;

/// One question about resolved objects. A path over [`varek_common::MAX_PATH`] bytes is always UNKNOWN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Question<'a> {
    /// An open, or a change under its flag word from [`varek_common::flags`].
    Open {
        path: &'a [u8],
        flags: u32,
    },
    /// Reading metadata. In each layer, take the first path rule that holds for a lookup. An allow, or a deny with
    /// the `lookup` clause, decides. Otherwise the lookup is SATISFIED if some open of the path is, because `fstat`
    /// cannot be told from `stat`.
    Lookup {
        path: &'a [u8],
    },
    /// A launch; `argv` includes the zeroth. The `first` of a run needs no allow in the policy layer, but a deny holds.
    Exec {
        path: &'a [u8],
        argv: &'a [Vec<u8>],
        first: bool,
    },
    /// An executable mapping. Denies with `argv` are skipped, and allows with `argv` count as plain ones. It is
    /// refused if a layer then denies the launch, and otherwise SATISFIED if every layer allows the launch or if no
    /// writing open of the path is SATISFIED.
    Map {
        path: &'a [u8],
    },
    /// Reaching a Unix socket that is not the run's own.
    Unix {
        path: &'a [u8],
    },
    /// Reaching an address outside the run. `0.0.0.0` and `::` are decided as loopback.
    Connect(SocketAddr),
    Listen(SocketAddr),
    /// Whether an object gains nothing by a new name, as [`varek_common::table::Rights::within`] has it.
    GainsNothing {
        from: &'a [u8],
        to: &'a [u8],
    },
    /// Whether every layer treats everything beneath these two names alike. A folder may move only if so, and a
    /// symbolic link may get a name only if it is so for that name and its [`ORDINARY_NAME`] sibling.
    SameBeneath {
        one: &'a [u8],
        other: &'a [u8],
    },
}

/// A file name that no rule singles out, since constants cannot hold control bytes.
pub use varek_common::ORDINARY_NAME;

/// Ordered from best to worst; layers combine to their worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Verdict {
    Satisfied,
    Unknown,
    Unsatisfied,
}

impl fmt::Display for Verdict {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::Satisfied => "SATISFIED",
            Self::Unknown => "UNKNOWN",
            Self::Unsatisfied => "UNSATISFIED",
        })
    }
}
