//! What the egress process reports. No credential's value, header or body is ever part of it.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::Caller;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// Sent before anything that it allows is forwarded.
    Decision(Box<Decision>),
    /// A call waits for [`crate::Egress::answer`]. For a connection, `dialed` is where it would go.
    Ask {
        number: u64,
        decision: Box<Decision>,
    },
    /// Its answer is no longer wanted.
    AskEnded(u64),
    /// A name's addresses changed. `grace` holds dropped ones that still count; `dynamic` marks a wildcard's name.
    Resolution {
        name: String,
        addresses: Vec<IpAddr>,
        grace: Vec<IpAddr>,
        generation: u64,
        dynamic: bool,
    },
    /// The first lookup of a denied name failed, so no address is refused for its sake until one succeeds.
    DeniedNameUnknown {
        name: String,
        why: String,
    },
    DnsQuestion(DnsQuestion),
    SyntheticAddress {
        name: String,
        address: IpAddr,
        generation: u64,
    },
    /// The end of a request's body; `complete` is false where it was cut short.
    RequestBody {
        proxy_conn: u64,
        request_seq: u64,
        body_len: u64,
        body_sha256: String,
        complete: bool,
    },
    /// `why` is one of `closed`, `revoked`, `reloaded`, `timeout` and `error`.
    ProxyClose {
        proxy_conn: u64,
        why: String,
    },
    /// VAREK asks for a trusted MCP server's metadata, or its issuer's.
    Fetch {
        /// Without its query.
        url: String,
    },
    LeaseRenewed {
        credential: String,
        seconds: u64,
    },
    LeaseRenewalFailed {
        credential: String,
        why: String,
    },
    /// The values are wiped and this many connections were closed.
    RevocationProxy {
        connections: usize,
    },
    RevocationLeases {
        revoked: usize,
        failed: usize,
    },
    /// Later decisions are made under the layers of the next [`crate::Egress::reload`].
    Reloaded,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    pub caller: Caller,
    pub action: Action,
    /// As asked: the address that the agent connected to, or the method and the request's target.
    pub target: String,
    /// As decided: `name:port`, `METHOD scheme://host:port/path?query` or `URL#METHOD#NAME`. Empty if the refusal came
    /// before there was one.
    pub resolved: String,
    pub outcome: Outcome,
    /// Whether it went on. With an outcome other than `Satisfied`, only in a dry run.
    pub allowed: bool,
    /// The record's reason word, such as `proxy_dialed`, `request_allowed`, `policy_match` or `max_body`.
    pub reason: String,
    /// A sentence for the user, where the word does not say it all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// The deciding rule, as layer and index in the subject's layers.
    pub rule: Option<(u32, u32)>,
    /// The accepted certificate, as text.
    pub certificate: Option<String>,
    pub proxy_conn: u64,
    pub request_seq: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dialed: Option<SocketAddr>,
    /// The credential's name and its header's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credential: Option<(String, String)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mcp: Option<McpCall>,
    pub latency_us: u64,
    /// The number of the [`Event::Ask`] whose approval lets it go on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ask: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Approved,
    /// With the record's reason word.
    Refused(String),
}

/// `net.proxy`, `net.request` or `net.mcp`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    #[default]
    Proxy,
    Request,
    Mcp,
}

/// What the rules said. A call that they allow may still be refused, for its body or its credential.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Satisfied,
    #[default]
    Unknown,
    Unsatisfied,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct McpCall {
    pub url: String,
    pub method: String,
    pub name: String,
    /// As JSON text; a notification has none.
    pub rpc_id: Option<String>,
    /// Under `ask` rules: of all that a repeat of the call must share with it.
    pub content_sha256: Option<String>,
    pub body_len: u64,
    pub body_sha256: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DnsQuestion {
    pub name: String,
    /// `A`, `AAAA` and so on.
    pub kind: String,
    /// Who asked, where that is known.
    pub caller: Option<Caller>,
    /// The subject in whose layers `rule` lies.
    pub subject: usize,
    pub rule: Option<(u32, u32)>,
    /// `dns_stub` if it was answered; else `dns_refused` or `revoked`.
    pub reason: String,
    /// Of a refusal, such as the budget that is spent.
    pub why: Option<String>,
    /// `addresses`, `synthetic`, `nodata`, `nxdomain` or `servfail`; `proxy` where the proxy asked, to dial.
    pub answer: String,
    /// Whether it counted against `names=`, and against `rate=`.
    pub new: bool,
    pub upstream: bool,
    /// Since the egress process started.
    pub mono_ms: u64,
}
