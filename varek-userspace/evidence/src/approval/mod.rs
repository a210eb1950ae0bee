//! How a call that an `ask` rule stopped came to be allowed, as records tell it.

mod asked;
mod grant;

use serde::{Deserialize, Serialize};

pub use self::asked::{Asked, Effect, Shown};
pub use self::grant::{ABSENT, Check, Facts, GRANT_FORMAT, Grant, Principals, Terms, policy_digest};

/// The event that puts a call to a person, and the one that holds an [`Answer`].
pub const ASKED_EVENT: &str = "approval_asked";
pub const ANSWERED_EVENT: &str = "approval_answered";

/// A record's `approval`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Approval {
    #[serde(flatten)]
    pub by: By,
    /// Which use of the answer or grant this is, from 1.
    #[serde(rename = "use")]
    pub turn: u64,
    /// When it was checked.
    pub at_ns: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "by", rename_all = "snake_case")]
pub enum By {
    Operator {
        /// The number of the call that was answered.
        answer: u64,
    },
    Grant {
        grant: Box<Grant>,
        checks: Vec<Check>,
        /// The store's, at the time.
        epoch: u64,
        /// What the resource held, if the grant names a version.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        version: Option<String>,
    },
}

/// What a person said of one waiting call, and of those like it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    pub ask: u64,
    pub approves: bool,
    pub by_uid: u32,
    /// How many calls it answers, the waiting one included, and until when.
    pub count: u64,
    pub until_ns: u64,
    /// It covers whatever the same rules stop with the same effect, and not only repeats of the call.
    pub whole_rule: bool,
    /// The sub-agents between the agent and the caller. No other caller is covered.
    pub subagents: Vec<String>,
    pub calls: Vec<Shown>,
}

impl Answer {
    /// Whether it speaks of this part of a call, arguments aside.
    pub fn covers(&self, subagents: &[impl AsRef<str>], call: &Shown) -> bool {
        let same = |known: &Shown| match self.whole_rule {
            true => known.rules == call.rules && known.effect.includes(call.effect),
            false => known == call,
        };
        self.subagents.iter().eq(subagents.iter().map(AsRef::as_ref)) && self.calls.iter().any(same)
    }
}
