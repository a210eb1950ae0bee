//! The lines of a stream, typed.

use std::borrow::Cow;
use std::net::SocketAddr;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use varek_common::Action;
use varek_policy::{Question, RuleId, Verdict};

pub enum Record<'a> {
    Decision(Box<DecisionRecord<'a>>),
    Event(Event),
    /// A line that is not JSON. It is outside the chain.
    Text,
}

/// Any record with an `event` field. The rules of a start or a reload are in [`crate::Reader::policy`] instead.
#[derive(Clone, Debug, Default)]
pub struct Event {
    pub name: String,
    pub fields: Value,
}

impl Event {
    pub fn text(&self, field: &str) -> Option<&str> {
        self.fields[field].as_str()
    }

    pub fn number(&self, field: &str) -> Option<u64> {
        self.fields[field].as_u64()
    }

    pub fn time_ns(&self) -> u64 {
        self.number("timestamp_ns").unwrap_or(0)
    }
}

/// Text fields that a record lacks are empty. Paths and arguments are the exact bytes, unless `redacted`.
#[derive(Clone, Debug, Deserialize)]
pub struct DecisionRecord<'a> {
    #[serde(borrow, default)]
    pub report_id: Cow<'a, str>,
    #[serde(borrow)]
    pub run: Cow<'a, str>,
    pub seq: u64,
    #[serde(default, rename = "agent_pid")]
    pub pid: u32,
    #[serde(borrow, default)]
    pub obo: Vec<Subject<'a>>,
    #[serde(default = "yes")]
    pub enforced: bool,
    /// The name; see [`DecisionRecord::known_action`].
    #[serde(borrow)]
    pub action: Cow<'a, str>,
    #[serde(borrow, default)]
    pub target: Cow<'a, [u8]>,
    #[serde(borrow, default)]
    pub resolved: Cow<'a, [u8]>,
    #[serde(default, deserialize_with = "text_arguments")]
    pub argv: Vec<Vec<u8>>,
    #[serde(default)]
    pub first: bool,
    #[serde(default)]
    pub redacted: bool,
    #[serde(rename = "decision_raw", deserialize_with = "verdict")]
    pub verdict: Verdict,
    #[serde(rename = "decision_final", deserialize_with = "verdict")]
    pub(crate) last_word: Verdict,
    /// The word; see [`crate::Reason::from_name`].
    #[serde(borrow, rename = "rule")]
    pub reason: Cow<'a, str>,
    /// The rule that refused, counted in the shadow layers if the refusal was not enforced.
    #[serde(default, rename = "rule_at", deserialize_with = "rule_id")]
    pub rule: Option<RuleId>,
    #[serde(default)]
    policy_line: i64,
    #[serde(default, rename = "open_flags", deserialize_with = "flag_word")]
    pub flags: u32,
    /// The whole certificate, as text.
    #[serde(borrow, default)]
    pub cert: Cow<'a, str>,
    pub cert_rule: Option<i64>,
    #[serde(borrow, default)]
    pub cert_witness: Cow<'a, str>,
    #[serde(borrow, default)]
    pub check: Cow<'a, str>,
    #[serde(borrow, default)]
    pub via: Cow<'a, str>,
    #[serde(borrow, default)]
    pub kernel_verdict: Cow<'a, str>,
    #[serde(default)]
    pub errno: i32,
    /// How many calls the record stands for.
    #[serde(default = "one")]
    pub count: u64,
    #[serde(default)]
    pub latency_us: u64,
    #[serde(default, rename = "timestamp_ns")]
    pub time_ns: u64,
    /// Whose layers decided: 0 for the agent's.
    #[serde(default, rename = "cert_subject")]
    pub subject: u32,
    /// The names among a connect's candidates, without their port.
    #[serde(default, rename = "candidates", deserialize_with = "candidate_names")]
    pub names: Vec<String>,
    #[serde(default, deserialize_with = "numeric_address")]
    pub dialed: Option<SocketAddr>,
    pub credential: Option<String>,
    pub credential_header: Option<String>,
    pub body_len: Option<u64>,
    pub rpc_id: Option<Value>,
    pub why: Option<String>,
    /// The link that a launch adds to `obo`.
    #[serde(rename = "subagent")]
    pub launches: Option<String>,
    pub approval: Option<crate::approval::Approval>,
    target_hex: Option<String>,
    resolved_hex: Option<String>,
    argv_hex: Option<Vec<String>>,
}

/// One link of a record's `obo` chain.
#[derive(Clone, Debug, Deserialize)]
pub struct Subject<'a>(#[serde(borrow)] pub Cow<'a, str>);

impl<'a> DecisionRecord<'a> {
    /// `None` for an action that this VAREK does not decide.
    pub fn known_action(&self) -> Option<Action> {
        action_named(&self.action)
    }

    /// Whether the call was let through, by the rules or by a dry run.
    pub fn allowed(&self) -> bool {
        self.last_word == Verdict::Satisfied || !self.enforced
    }

    /// Whether the call was refused, or would have been but for a dry run.
    pub fn is_refusal(&self) -> bool {
        self.last_word != Verdict::Satisfied || !self.enforced
    }

    /// The object as decided, or as asked for if it was never resolved.
    pub fn object(&self) -> &[u8] {
        if self.resolved.is_empty() { &self.target } else { &self.resolved }
    }

    /// For a connect to an address that a name held, that `name:port`.
    pub fn named(&self) -> Option<Vec<u8>> {
        crate::decision::named(&self.resolved, &self.names)
    }

    pub fn policy_line(&self) -> Option<u32> {
        self.policy_line.try_into().ok().filter(|&line| line > 0)
    }

    pub fn question(&self) -> Option<Question<'_>> {
        crate::decision::question(
            self.known_action()?,
            &self.resolved,
            self.flags,
            &self.argv,
            self.first,
            &self.names,
            self.dialed,
        )
    }

    pub(super) fn parse(line: &'a [u8]) -> serde_json::Result<Self> {
        let mut record: Self = match str::from_utf8(line) {
            Ok(text) => serde_json::from_str(text)?,
            // Other writers put a path's bytes into the line as they are.
            Err(_) => serde_json::from_slice(line)?,
        };
        if let Some(digits) = record.target_hex.take() {
            record.target = exact(&digits, &record.target)?.into();
        }
        if let Some(digits) = record.resolved_hex.take() {
            record.resolved = exact(&digits, &record.resolved)?.into();
        }
        if let Some(arguments) = record.argv_hex.take() {
            if arguments.len() != record.argv.len() {
                return Err(serde_json::Error::custom("`argv_hex` and `argv` differ in length"));
            }
            for (shown, digits) in record.argv.iter_mut().zip(arguments) {
                *shown = exact(&digits, shown)?;
            }
        }
        Ok(record)
    }
}

pub fn action_named(name: &str) -> Option<Action> {
    Action::ALL.iter().copied().find(|action| action.name() == name)
}

/// The audit decides the exact bytes and people read the text, so the two must agree.
fn exact(digits: &str, shown: &[u8]) -> serde_json::Result<Vec<u8>> {
    let bytes = hex::decode(digits).ok().filter(|bytes| String::from_utf8_lossy(bytes).as_bytes() == shown);
    bytes.ok_or_else(|| serde_json::Error::custom("a `_hex` field does not spell the text beside it"))
}

fn yes() -> bool {
    true
}

fn one() -> u64 {
    1
}

fn verdict<'de, D: Deserializer<'de>>(from: D) -> Result<Verdict, D::Error> {
    match <&str>::deserialize(from)? {
        "ALLOW" => Ok(Verdict::Satisfied),
        "DENY" => Ok(Verdict::Unsatisfied),
        "UNKNOWN" => Ok(Verdict::Unknown),
        _ => Err(D::Error::custom("a decision is ALLOW, DENY or UNKNOWN")),
    }
}

fn flag_word<'de, D: Deserializer<'de>>(from: D) -> Result<u32, D::Error> {
    let digits = <&str>::deserialize(from)?.strip_prefix("0x");
    digits
        .and_then(|digits| u32::from_str_radix(digits, 16).ok())
        .ok_or_else(|| D::Error::custom("bad `open_flags`"))
}

fn rule_id<'de, D: Deserializer<'de>>(from: D) -> Result<Option<RuleId>, D::Error> {
    <(u32, u32)>::deserialize(from).map(|(layer, index)| Some(RuleId { layer, index }))
}

fn text_arguments<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Vec<u8>>, D::Error> {
    Ok(Vec::<String>::deserialize(from)?.into_iter().map(String::into_bytes).collect())
}

fn candidate_names<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let candidates = Vec::<String>::deserialize(from)?;
    let named = candidates.iter().filter(|candidate| candidate.parse::<SocketAddr>().is_err());
    Ok(named
        .map(|candidate| candidate.rsplit_once(':').map_or(&**candidate, |(name, _)| name).into())
        .collect())
}

fn numeric_address<'de, D: Deserializer<'de>>(from: D) -> Result<Option<SocketAddr>, D::Error> {
    Ok(String::deserialize(from)?.parse().ok())
}
