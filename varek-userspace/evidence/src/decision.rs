//! One decided call, as the mediator and the warden hand it to the stream.

use std::net::SocketAddr;
use std::time::{SystemTime, UNIX_EPOCH};

use nix::errno::Errno;
use serde::{Deserialize, Serialize};
use varek_checker::Certificate;
use varek_common::Action;
use varek_policy::{Question, RuleId, Verdict};

use crate::Reason;

/// Who decided.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Via {
    Kernel,
    Mediator,
}

impl Via {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Kernel => "kernel",
            Self::Mediator => "mediator",
        }
    }
}

/// What the proxy adds to a record. It never holds a secret's value.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    /// Numbers the proxy's connections, and the requests on each.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proxy_conn: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_seq: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rpc_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub body_len: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub body_sha256: Option<String>,
    /// The credential that was put into the request, and its header.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credential: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credential_header: Option<String>,
    /// What was wrong, for a refusal that no rule explains.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub why: Option<String>,
}

/// Build one with [`Decision::new`] and set the rest with struct update syntax.
///
/// When a dry run lets a refusal through, `verdict`, `reason` and `rule` are the shadow layers', `allowed` is true,
/// `enforced` is false, and `certificate` is for the enforced layers.
#[derive(Clone, Copy, Debug)]
pub struct Decision<'a> {
    /// Unix time. Zero stands for the moment at which the stream takes the record.
    pub time_ns: u64,
    /// The caller, as the host numbers it.
    pub pid: u32,
    pub action: Action,
    /// The object as asked for.
    pub target: &'a [u8],
    /// The object as decided: a path, `a.b.c.d:PORT`, `[v6]:PORT` or `unix:/path`. For the proxy: `name:port`,
    /// a [`varek_policy::request_object`] or a [`varek_policy::mcp_object`].
    pub resolved: &'a [u8],
    /// The word under which an open or a change was decided.
    pub flags: u32,
    /// A launch's arguments, the zeroth included.
    pub argv: &'a [Vec<u8>],
    /// Whether this is the run's first launch.
    pub first: bool,
    /// Whether a rename found its new name taken. It is not recorded.
    pub replaces: bool,
    pub verdict: Verdict,
    /// Whether the call was let through.
    pub allowed: bool,
    pub enforced: bool,
    pub reason: Reason,
    pub rule: Option<RuleId>,
    /// Answers [`Decision::question`]. Every allowed call needs one, unless its reason is exempt.
    pub certificate: Option<&'a Certificate>,
    pub via: Via,
    /// What the caller got: 0 for success.
    pub errno: i32,
    pub latency_us: u32,
    /// Whose layers decided: 0 for the agent's, or a confined sub-agent's number.
    pub subject: u32,
    /// The sub-agents between the agent and the caller, outermost first, each as `subagent:NAME#N`.
    pub obo: &'a [String],
    /// The names that held the address of a connect or a send; for `net.proxy` with `dialed`, its one name.
    pub candidates: &'a [String],
    /// For `net.proxy`, the server's address if the question was a [`Question::Dial`].
    pub dialed: Option<SocketAddr>,
    pub traffic: Option<&'a Traffic>,
    /// For a launch that starts a sub-agent, its new link in `obo`.
    pub launches: Option<&'a str>,
    /// Set if the deciding rule is an `ask`. The certificate is then for [`varek_checker::Checker::approved`].
    pub approval: Option<&'a crate::approval::Approval>,
}

impl<'a> Decision<'a> {
    /// A mediator's enforced decision, with the outcome and reason that usually follow from the verdict.
    pub fn new(action: Action, resolved: &'a [u8], flags: u32, verdict: Verdict) -> Self {
        let allowed = verdict == Verdict::Satisfied;
        Self {
            time_ns: 0,
            pid: 0,
            action,
            target: resolved,
            resolved,
            flags,
            argv: &[],
            first: false,
            replaces: false,
            verdict,
            allowed,
            enforced: true,
            reason: Reason::usual(action, verdict, resolved, flags),
            rule: None,
            certificate: None,
            via: Via::Mediator,
            errno: if allowed { 0 } else { Errno::EACCES as i32 },
            latency_us: 0,
            subject: 0,
            obo: &[],
            candidates: &[],
            dialed: None,
            traffic: None,
            launches: None,
            approval: None,
        }
    }

    /// What the audit will ask the checker about this record. `None` for a signal, which no rule allows,
    /// or a malformed address.
    pub fn question(&self) -> Option<Question<'a>> {
        question(self.action, self.resolved, self.flags, self.argv, self.first, self.candidates, self.dialed)
    }
}

pub(crate) fn question<'a>(
    action: Action,
    path: &'a [u8],
    flags: u32,
    argv: &'a [Vec<u8>],
    first: bool,
    names: &'a [String],
    dialed: Option<SocketAddr>,
) -> Option<Question<'a>> {
    let address = || str::from_utf8(path).ok()?.parse().ok();
    Some(match (action, path.strip_prefix(b"unix:")) {
        (Action::Exec, _) => Question::Exec { path, argv, first },
        (Action::Signal, _) => return None,
        (Action::Map, _) => Question::Map { path },
        (Action::Connect | Action::Send, Some(path)) => Question::Unix { path },
        (Action::Request, _) => Question::Request { object: path },
        (Action::Mcp, _) => Question::Mcp { object: path },
        (Action::Proxy, _) => {
            let (name, port) = str::from_utf8(path).ok()?.rsplit_once(':')?;
            let port = port.parse().ok()?;
            match dialed {
                None => Question::Host { name, port },
                Some(address) if names == [name] && address.port() == port => {
                    Question::Dial { address, names }
                }
                Some(_) => return None,
            }
        }
        (Action::Connect | Action::Send, None) if !names.is_empty() => {
            Question::Dial { address: address()?, names }
        }
        (Action::Connect | Action::Send, None) => Question::Connect(address()?),
        (Action::Bind, Some(path)) => Question::Open { path, flags: varek_common::flags::MAKE },
        (Action::Bind, None) => Question::Listen(address()?),
        // `access` asking for write permission is decided as an open.
        _ if action.is_lookup() && flags == 0 => Question::Lookup { path },
        _ => Question::Open { path, flags },
    })
}

pub(crate) fn named(resolved: &[u8], names: &[String]) -> Option<Vec<u8>> {
    let (name, address) = (names.first()?, str::from_utf8(resolved).ok()?.parse::<SocketAddr>().ok()?);
    Some(format!("{name}:{}", address.port()).into())
}

/// Unix time, as records spell it.
pub fn now_ns() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64)
}

pub fn now_seconds() -> u64 {
    now_ns() / 1_000_000_000
}
