//! Layers as a stream carries them: compact, and with secrets removed.
//!
//! A path that matches a literal holding a secret holds that secret too, and is redacted in turn. So redacting a
//! rule changes no verdict that the audit can still reach.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use varek_policy::{
    ByteSet, FlagTest, Kind, Layer, Layers, Options, Origin, Pattern, Role, Rule, Token, Verb,
};

use crate::redact::{redact, redact_rule, redact_str};

#[derive(Serialize, Deserialize)]
pub struct StoredLayer<'a> {
    role: Role,
    rules: Vec<StoredRule<'a>>,
}

#[derive(Serialize, Deserialize)]
struct StoredRule<'a> {
    verb: Verb,
    kind: Kind,
    #[serde(rename = "match")]
    patterns: Vec<Vec<StoredToken<'a>>>,
    /// Mask, value, `write` and `lookup`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    flags: Option<(u32, u32, bool, bool)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    argv: Vec<Vec<StoredToken<'a>>>,
    /// Absent when it is the previous rule's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    file: Option<Cow<'a, str>>,
    line: u32,
    text: Cow<'a, str>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    because: Option<Cow<'a, str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    options: Option<Cow<'a, Options>>,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum StoredToken<'a> {
    Text(Cow<'a, str>),
    /// An index into [`WILDCARDS`].
    Wildcard(usize),
    /// A literal that is not UTF-8.
    Bytes(Vec<u8>),
    /// Inclusive ranges of bytes.
    Set {
        set: Vec<(u8, u8)>,
    },
}

const WILDCARDS: [Token; 3] = [Token::Name, Token::Any, Token::Folders];

pub fn store(layers: &Layers) -> Vec<StoredLayer<'_>> {
    layers.0.iter().map(store_layer).collect()
}

/// `None` if a token is unknown or empty.
pub fn restore(layers: Vec<StoredLayer>) -> Option<Layers> {
    layers.into_iter().map(restore_layer).collect::<Option<_>>().map(Layers)
}

fn store_layer(layer: &Layer) -> StoredLayer<'_> {
    let mut file = None;
    let rules = layer.rules.iter().map(|rule| {
        let (FlagTest { mask, value, write, lookup }, origin) = (rule.flags, &rule.origin);
        StoredRule {
            verb: rule.verb,
            kind: rule.kind,
            patterns: store_patterns(&rule.patterns),
            flags: (rule.flags != FlagTest::default()).then_some((mask, value, write, lookup)),
            argv: store_patterns(&rule.argv),
            file: (file.replace(&origin.file) != Some(&origin.file)).then(|| redact_str(&origin.file)),
            line: origin.line,
            text: redact_rule(&origin.text),
            because: origin.because.as_deref().map(redact_str),
            options: (rule.options != Options::default()).then_some(Cow::Borrowed(&rule.options)),
        }
    });
    StoredLayer { role: layer.role, rules: rules.collect() }
}

fn restore_layer(layer: StoredLayer) -> Option<Layer> {
    let mut file: Arc<str> = "".into();
    let rules = layer.rules.into_iter().map(|rule| {
        file = rule.file.map_or_else(|| file.clone(), Arc::from);
        let (mask, value, write, lookup) = rule.flags.unwrap_or_default();
        Some(Rule {
            verb: rule.verb,
            kind: rule.kind,
            patterns: restore_patterns(rule.patterns)?,
            flags: FlagTest { mask, value, write, lookup },
            argv: restore_patterns(rule.argv)?,
            options: rule.options.map(Cow::into_owned).unwrap_or_default(),
            origin: Origin {
                file: file.clone(),
                line: rule.line,
                text: rule.text.into_owned(),
                because: rule.because.map(Cow::into_owned),
            },
        })
    });
    Some(Layer { role: layer.role, rules: rules.collect::<Option<_>>()? })
}

pub fn store_patterns(patterns: &[Pattern]) -> Vec<Vec<StoredToken<'_>>> {
    patterns.iter().map(|pattern| pattern.0.iter().map(store_token).collect()).collect()
}

fn restore_patterns(patterns: Vec<Vec<StoredToken>>) -> Option<Vec<Pattern>> {
    let restore = |tokens: Vec<_>| tokens.into_iter().map(restore_token).collect::<Option<_>>().map(Pattern);
    patterns.into_iter().map(restore).collect()
}

fn store_token(token: &Token) -> StoredToken<'_> {
    match token {
        Token::Literal(bytes) => match str::from_utf8(bytes) {
            Ok(text) => StoredToken::Text(redact_str(text)),
            Err(_) => StoredToken::Bytes(redact(bytes).into_owned()),
        },
        Token::Set(set) => {
            let members: Vec<u8> = (0..=u8::MAX).filter(|&byte| set.contains(byte)).collect();
            let ranges =
                members.chunk_by(|low, high| high - low == 1).map(|run| (run[0], run[run.len() - 1]));
            StoredToken::Set { set: ranges.collect() }
        }
        Token::Name => StoredToken::Wildcard(0),
        Token::Any => StoredToken::Wildcard(1),
        Token::Folders => StoredToken::Wildcard(2),
    }
}

fn restore_token(token: StoredToken) -> Option<Token> {
    let literal = |bytes: Vec<u8>| (!bytes.is_empty()).then_some(Token::Literal(bytes));
    match token {
        StoredToken::Text(text) => literal(text.into_owned().into_bytes()),
        StoredToken::Bytes(bytes) => literal(bytes),
        StoredToken::Wildcard(index) => WILDCARDS.get(index).cloned(),
        StoredToken::Set { set } => {
            Some(Token::Set(ByteSet::from_iter(set.into_iter().flat_map(|(low, high)| low..=high))))
        }
    }
}
