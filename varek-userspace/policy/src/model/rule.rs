//! Rules and layers.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use varek_common::flags;

use super::options::{HostName, Options, is_default};

/// Everything that decides a run's calls. A call must be SATISFIED in every layer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Layers(pub Vec<Layer>);

impl Layers {
    pub fn rule(&self, id: RuleId) -> Option<&Rule> {
        self.0.get(id.layer as usize)?.rules.get(id.index as usize)
    }

    /// The `ask` rules that can hold.
    pub fn asks(&self) -> impl Iterator<Item = &Rule> {
        self.rules().filter(|rule| rule.options.ask && !rule.patterns.is_empty())
    }

    /// The layers with each `ask` rule an allow: the most that a run can come to do.
    pub fn approved(&self) -> Self {
        let mut approved = self.clone();
        let rules = approved.0.iter_mut().flat_map(|layer| &mut layer.rules);
        rules.filter(|rule| rule.options.ask).for_each(|rule| rule.verb = Verb::Allow);
        approved
    }
}

/// Rules in order: the first that holds decides, and with none the verdict is UNKNOWN.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Layer {
    pub role: Role,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// VAREK's own keys, state, streams, sockets and the policy in force.
    Keystone,
    Ceiling,
    /// The run's own policy.
    Policy,
    /// What a held plan's steps cover. It comes last.
    Plan,
}

impl Role {
    /// Whether the run's first command needs no exec rule in such a layer.
    pub fn admits_first_launch(self) -> bool {
        matches!(self, Self::Policy | Self::Plan)
    }
}

/// A rule's position in [`Layers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RuleId {
    pub layer: u32,
    pub index: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rule {
    pub verb: Verb,
    pub kind: Kind,
    /// The rule covers an object that any of these matches whole. The first is the constant as written; others
    /// are its forms through symbolic links or URL escapes, or further pieces of a port range.
    pub patterns: Vec<Pattern>,
    /// Path rules only.
    pub flags: FlagTest,
    /// Exec rules only. Each must match a whole argument after the zeroth, in this order, with any others between.
    pub argv: Vec<Pattern>,
    pub origin: Origin,
    #[serde(default, skip_serializing_if = "is_default")]
    pub options: Options,
}

impl Rule {
    /// A rule without flags, arguments or options.
    pub fn new(verb: Verb, kind: Kind, patterns: Vec<Pattern>, origin: Origin) -> Self {
        let (flags, options) = (FlagTest::default(), Options::default());
        Self { verb, kind, patterns, flags, argv: Vec::new(), origin, options }
    }

    /// Whether it is an `allow` or an `ask`.
    pub fn may_allow(&self) -> bool {
        self.verb == Verb::Allow || self.options.ask
    }

    /// The method of an MCP rule, if it has no wildcard.
    pub fn mcp_method(&self) -> Option<&str> {
        let start = self.patterns.first().filter(|_| self.kind == Kind::Mcp)?.literal_start();
        let [_, method, _] = Vec::from_iter(start.splitn(3, |&byte| byte == b'#'))[..] else { return None };
        str::from_utf8(method).ok()
    }

    /// The host of a name rule that is no wildcard.
    pub fn exact_name(&self) -> Option<&str> {
        match &self.options.host {
            Some(HostName::Exact(name)) => Some(name),
            _ => None,
        }
    }
}

/// Where a rule was written, for messages and records.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Origin {
    pub file: Arc<str>,
    /// From 1. A rule that VAREK derived, such as a lookup on an ancestor, has 0.
    pub line: u32,
    /// The statement without its comment.
    pub text: String,
    pub because: Option<String>,
}

/// `FILE:LINE: RULE`.
pub fn cite(origin: &Origin) -> String {
    let rule = origin.text.split_whitespace().collect::<Vec<_>>().join(" ");
    let rule = if origin.text.contains('"') && !origin.is_built_in() { &origin.text } else { &rule };
    match origin.line {
        0 => format!("{}: {rule}", origin.file),
        line => format!("{}:{line}: {rule}", origin.file),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verb {
    Allow,
    Deny,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Path,
    Exec,
    /// `host unix:PATH`; the patterns match the socket's path.
    Unix,
    /// A numeric `host` rule; the patterns match [`varek_common::address::Endpoint::key`].
    Address,
    /// `listen`; the patterns match the same keys.
    Listen,
    /// A `host` rule with a name; the patterns match `name:port`.
    Name,
    /// The patterns match [`crate::request_object`].
    Request,
    /// The patterns match [`crate::mcp_object`].
    Mcp,
    /// In a plan's layer only: the patterns match the names of the credentials that may be sent.
    Credential,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pattern(pub Vec<Token>);

/// Every matcher is spelt in these: a prefix is its bytes, then [`Token::Any`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Token {
    /// These bytes, at least one.
    Literal(Vec<u8>),
    /// One byte of the set.
    Set(ByteSet),
    /// `*`: any run without `/`.
    Name,
    /// `**`: any run.
    Any,
    /// The `**/` of `/**/`: nothing, or any run that ends in `/`.
    Folders,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ByteSet(pub [u64; 4]);

impl ByteSet {
    pub fn contains(&self, byte: u8) -> bool {
        self.0[usize::from(byte >> 6)] >> (byte & 63) & 1 == 1
    }
}

impl FromIterator<u8> for ByteSet {
    fn from_iter<I: IntoIterator<Item = u8>>(bytes: I) -> Self {
        let mut set = Self::default();
        for byte in bytes {
            set.0[usize::from(byte >> 6)] |= 1 << (byte & 63);
        }
        set
    }
}

/// A rule's flag clauses, combined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FlagTest {
    pub mask: u32,
    pub value: u32,
    /// `write`: also demands a word that `readonly` would not admit.
    pub write: bool,
    /// `lookup`: the rule holds for lookups, and for no open.
    pub lookup: bool,
}

impl FlagTest {
    pub fn holds_for_open(&self, word: u32) -> bool {
        !self.lookup && word & self.mask == self.value && (!self.write || word & flags::WRITING != 0)
    }

    pub fn holds_for_lookup(&self) -> bool {
        self.lookup || self.holds_for_open(0)
    }
}
