//! What a call needs of the rules.

use nix::errno::Errno;
use varek_common::Action;
use varek_evidence::Reason;
use varek_policy::Question;

use crate::approval::Content;
use crate::view::Name;

/// One thing that must be SATISFIED, and how its record reads.
#[derive(Clone, Copy)]
pub struct Claim<'a> {
    pub action: Action,
    /// As the caller gave it; empty for a descriptor.
    pub target: &'a [u8],
    pub resolved: &'a [u8],
    pub flags: u32,
    pub question: Question<'a>,
    /// Set for a further condition on a call, which is recorded only if it fails.
    pub is_condition: bool,
    /// How it fails, if not as the rules say.
    pub failure: Option<(Reason, Errno)>,
    pub content: Option<Content<'a>>,
    /// A rename's new name is taken.
    pub replaces: bool,
}

impl<'a> Claim<'a> {
    pub fn new(action: Action, target: &'a [u8], resolved: &'a [u8], question: Question<'a>) -> Self {
        let flags = if let Question::Open { flags, .. } = question { flags } else { 0 };
        Self {
            action,
            target,
            resolved,
            flags,
            question,
            is_condition: false,
            failure: None,
            content: None,
            replaces: false,
        }
    }

    pub fn about(self, content: Content<'a>) -> Self {
        Self { content: Some(content), ..self }
    }

    pub fn on_file(action: Action, target: &'a [u8], name: &'a Name, word: Option<u32>) -> Self {
        let path = name.text();
        Self::new(
            action,
            target,
            path,
            word.map_or(Question::Lookup { path }, |flags| Question::Open { path, flags }),
        )
    }

    pub fn provided(self, question: Question<'a>, reason: Reason, errno: Errno) -> Self {
        Self { question, failure: Some((reason, errno)), ..self.into_condition() }
    }

    pub fn into_condition(self) -> Self {
        Self { is_condition: true, ..self }
    }
}
