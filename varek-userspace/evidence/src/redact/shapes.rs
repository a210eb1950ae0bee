//! Secrets known by how they begin.

use std::ops::Range;

use super::span;

/// What follows a prefix.
#[derive(Clone, Copy)]
enum Body {
    /// At least so many capitals and digits.
    Capitals(usize),
    /// At least so many letters and digits.
    Alphanumeric(usize),
    /// At least so many letters, digits, `-` and `_`.
    Word(usize),
    /// The same, and dots.
    Dotted(usize),
    /// The names in a webhook's address.
    WebhookPath,
    /// The rest of a PEM or PGP block, if it holds a private key.
    KeyBlock,
}

use Body::*;

const SHAPES: &[(&str, Body)] = &[
    ("AKIA", Capitals(16)),
    ("ASIA", Capitals(16)),
    ("ABIA", Capitals(16)),
    ("ACCA", Capitals(16)),
    ("AGE-SECRET-KEY-", Capitals(40)),
    ("AIza", Word(35)),
    ("GOCSPX-", Word(20)),
    ("ya29.", Dotted(20)),
    ("ghp_", Alphanumeric(30)),
    ("gho_", Alphanumeric(30)),
    ("ghu_", Alphanumeric(30)),
    ("ghs_", Alphanumeric(30)),
    ("ghr_", Alphanumeric(30)),
    ("github_pat_", Word(30)),
    ("glpat-", Dotted(20)),
    ("glrt-", Dotted(20)),
    ("xoxa-", Word(10)),
    ("xoxb-", Word(10)),
    ("xoxp-", Word(10)),
    ("xoxr-", Word(10)),
    ("xoxs-", Word(10)),
    ("xapp-1-", Word(20)),
    ("hooks.slack.com/services/", WebhookPath),
    ("sk-ant-", Word(20)),
    ("sk-proj-", Word(20)),
    ("sk-svcacct-", Word(20)),
    ("sk-admin-", Word(20)),
    ("sk-or-v1-", Word(20)),
    ("sk-", Alphanumeric(32)),
    ("sk_live_", Alphanumeric(16)),
    ("sk_test_", Alphanumeric(16)),
    ("rk_live_", Alphanumeric(16)),
    ("whsec_", Alphanumeric(24)),
    ("gsk_", Alphanumeric(40)),
    ("xai-", Alphanumeric(40)),
    ("hf_", Alphanumeric(30)),
    ("npm_", Alphanumeric(30)),
    ("pypi-AgE", Word(30)),
    ("dckr_pat_", Word(20)),
    ("dop_v1_", Alphanumeric(40)),
    ("shpat_", Alphanumeric(30)),
    ("hvs.", Word(24)),
    ("SG.", Dotted(60)),
    ("eyJ", Dotted(30)),
    ("-----BEGIN ", KeyBlock),
];

const fn slot(start: &[u8]) -> usize {
    (u32::from_le_bytes([start[0], start[1], start[2], 0]).wrapping_mul(0x9e37_79b1) >> 20) as usize
}

/// Whether some prefix may begin with three bytes, so that most positions cost one look.
static MAY_BEGIN: [bool; 1 << 12] = {
    let (mut table, mut index) = ([false; 1 << 12], 0);
    while index < SHAPES.len() {
        table[slot(SHAPES[index].0.as_bytes())] = true;
        index += 1;
    }
    table
};

pub fn find(text: &[u8], secrets: &mut Vec<Range<usize>>) {
    let mut done = 0;
    for (at, start) in text.windows(3).enumerate() {
        if !MAY_BEGIN[slot(start)] || at < done {
            continue;
        }
        let rest = &text[at..];
        let length = SHAPES.iter().filter(|(prefix, _)| prefix.as_bytes()[0] == start[0]).find_map(|shape| {
            let (prefix, body) = *shape;
            // `task-` or `flask-` before a digest is a common file name.
            let ends_word = prefix == "sk-" && text[..at].last().is_some_and(u8::is_ascii_lowercase);
            let length = body.length(rest.strip_prefix(prefix.as_bytes()).filter(|_| !ends_word)?)?;
            Some(prefix.len() + length)
        });
        if let Some(length) = length {
            done = at + length;
            secrets.push(at..done);
        }
    }
}

impl Body {
    fn length(self, text: &[u8]) -> Option<usize> {
        let word = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
        let (length, least) = match self {
            Capitals(least) => (span(text, |byte| byte.is_ascii_uppercase() || byte.is_ascii_digit()), least),
            Alphanumeric(least) => (span(text, |byte| byte.is_ascii_alphanumeric()), least),
            Word(least) => (span(text, word), least),
            Dotted(least) => (span(text, |byte| word(byte) || byte == b'.'), least),
            WebhookPath => (span(text, |byte| word(byte) || byte == b'/'), 20),
            KeyBlock => return key_block(text),
        };
        (length >= least).then_some(length)
    }
}

/// Up to the closing line, or to the end of a block that was cut short.
fn key_block(text: &[u8]) -> Option<usize> {
    let label = &text[..span(text, |byte| byte.is_ascii_alphanumeric() || byte == b' ')];
    memchr::memmem::find(label, b"PRIVATE KEY")?;
    let closing = memchr::memmem::find(text, b"-----END ");
    Some(closing.map_or(text.len(), |at| text.len().min(at + "-----END -----".len() + label.len())))
}
