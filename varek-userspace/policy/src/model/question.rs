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
    /// A launch; `argv` includes the zeroth. The `first` of a run needs no allow in policy or plan, but a deny holds.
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
    /// A connect to an address that these names hold. In each layer the earliest rule decides that holds for the
    /// address or for any `name:port`. For an address that [`crate::is_special`], allows by name are skipped.
    Dial {
        address: SocketAddr,
        names: &'a [String],
    },
    /// Reaching a lowercase name, whatever its address. Only name rules count.
    Host {
        name: &'a str,
        port: u16,
    },
    /// A [`crate::request_object`]. If it has a query, only patterns that spell a `?` count. A layer other
    /// than the policy passes it if it has no request rule, and if it is a ceiling, no MCP rule either. A plan must
    /// also allow the credential of the policy's deciding rule.
    Request {
        object: &'a [u8],
    },
    /// An [`crate::mcp_object`]. A keystone or ceiling without MCP rules decides it as the request `POST URL`; in
    /// one that has some, an earlier deny of that request still holds. Credentials are held as for a request.
    Mcp {
        object: &'a [u8],
    },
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

/// The longest request or MCP object that a rule can allow.
pub const MAX_REQUEST: usize = 16 << 10;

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
