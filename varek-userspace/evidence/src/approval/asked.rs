//! One part of a call that needs an answer.

use serde::{Deserialize, Serialize};
use varek_checker::{Certificate, Checker};
use varek_common::{Action, flags};
use varek_policy::{Question, RuleId, Verdict};

use crate::decision::named;
use crate::redact::redact_str;
use crate::{display_safe, redact_object};

/// What a call does, in the words of `varek why` and `varek grant`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Effect {
    Read,
    Write,
    /// An open that writes, and through which a file could be read that the rules do not let be read.
    ReadWrite,
    /// Making a symbolic link, through which later writes would go elsewhere unasked.
    Symlink,
    /// Removing a name. Only a grant has this effect: to a person it is shown as a write, with its action.
    Delete,
    Exec,
    Connect,
    Listen,
    Request,
    Mcp,
}

impl Effect {
    pub const ALL: [Self; 10] = {
        use Effect::*;
        [Read, Write, ReadWrite, Symlink, Delete, Exec, Connect, Listen, Request, Mcp]
    };

    pub const fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::ReadWrite => "readwrite",
            Self::Symlink => "symlink",
            Self::Delete => "delete",
            Self::Exec => "exec",
            Self::Connect => "connect",
            Self::Listen => "listen",
            Self::Request => "request",
            Self::Mcp => "mcp",
        }
    }

    /// In the words of `varek why`, to which the other kinds of write are plain ones.
    pub const fn of(action: Action, word: u32) -> Self {
        match action {
            Action::Exec | Action::Map => Self::Exec,
            Action::Connect | Action::Send | Action::Proxy => Self::Connect,
            Action::Request => Self::Request,
            Action::Mcp => Self::Mcp,
            Action::Bind => Self::Listen,
            _ if word & flags::WRITING != 0 => Self::Write,
            _ => Self::Read,
        }
    }

    pub fn includes(self, other: Self) -> bool {
        self == other || (self == Self::ReadWrite && matches!(other, Self::Read | Self::Write))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Asked {
    pub action: Action,
    pub effect: Effect,
    /// As a record's `resolved`.
    pub resolved: Vec<u8>,
    /// For an address, the names that hold it.
    pub names: Vec<String>,
    pub flags: u32,
    /// A launch's, the zeroth included.
    pub arguments: Vec<Vec<u8>>,
    /// The `ask` rule of each layer that has one for it.
    pub rules: Vec<RuleId>,
}

/// What a person is shown of it: nothing but what VAREK resolved, escaped and without secrets.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shown {
    pub action: String,
    pub effect: Effect,
    pub object: String,
    pub flags: u32,
    /// Layer and index.
    pub rules: Vec<(u32, u32)>,
}

impl Asked {
    /// `certificate` is for [`Checker::approved`]. `None` if it rests on no `ask` rule, or if such a call is one that
    /// the hooks decide alone, and so cannot wait on either backend.
    pub fn new(
        (action, resolved): (Action, &[u8]),
        question: &Question,
        certificate: &Certificate,
        checker: &Checker,
    ) -> Option<Self> {
        let steps = (0..).zip(&certificate.steps);
        let deciding = steps.filter_map(|(layer, step)| Some(RuleId { layer, index: step.as_ref()?.rule }));
        let asks = |id: &RuleId| checker.layers().rule(*id).is_some_and(|rule| rule.options.ask);
        let rules: Vec<_> = deciding.filter(asks).collect();
        if rules.is_empty() || action.is_lookup() || matches!(action, Action::Map | Action::Send) {
            return None;
        }
        let (mut word, mut names, mut arguments) = (0, &[][..], &[][..]);
        let is_numeric = |id: &RuleId| {
            checker.layers().rule(*id).is_some_and(|rule| rule.kind == varek_policy::Kind::Address)
        };
        let mut object = resolved.to_vec();
        match *question {
            Question::Open { flags, .. } => word = flags,
            // The proxy's record names a host. Its address matters only to a rule that asks about addresses.
            Question::Dial { .. } if action == Action::Proxy && !rules.iter().any(is_numeric) => {}
            Question::Dial { address, names: holders } if action == Action::Proxy => {
                (object, names) = (address.to_string().into(), holders);
            }
            Question::Dial { names: holders, .. } => names = holders,
            Question::Exec { argv, .. } => arguments = argv,
            _ => {}
        }
        let also_reveals = action == Action::Open
            && word & flags::WRITING != 0
            && word & flags::ACCESS_MODE != flags::WRONLY
            && checker.verdict(&Question::Open { path: resolved, flags: 0 }) != Verdict::Satisfied;
        let effect = match action {
            Action::Symlink => Effect::Symlink,
            _ if also_reveals => Effect::ReadWrite,
            _ => Effect::of(action, word),
        };
        let (resolved, names, arguments) = (object, names.into(), arguments.into());
        Some(Self { action, effect, resolved, names, flags: word, arguments, rules })
    }

    /// Each way in which a grant can name its object.
    pub fn spellings(&self) -> impl Iterator<Item = Vec<u8>> {
        let by_name = self.names.chunks(1).filter_map(|name| named(&self.resolved, name));
        [self.resolved.clone()].into_iter().chain(by_name)
    }

    pub fn shown(&self) -> Shown {
        let text = redact_object(self.action, &self.resolved);
        let query = text.iter().position(|&byte| byte == b'?').filter(|_| self.action == Action::Request);
        let object = match (query, named(&text, &self.names)) {
            (Some(mark), _) => display_safe(&text[..mark]) + "?...",
            (_, Some(name)) => format!("{} ({})", display_safe(name), display_safe(&text)),
            _ => display_safe(&text),
        };
        Shown {
            action: self.action.name().into(),
            effect: self.effect,
            // As an event will hold it.
            object: redact_str(&object).into_owned(),
            flags: self.flags,
            rules: self.rules.iter().map(|id| (id.layer, id.index)).collect(),
        }
    }
}
