//! The certificate of one decision, and its text in records.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use varek_policy::{Layers, Role};

use crate::CertifiedTable;

/// Why a question is SATISFIED. As text: `3/-;_;17/g:3-5,5-6@0x1`, a step per layer and then the flag word.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Certificate {
    /// The deciding rule of each layer, or `None` where the question needs none. Empty for a question about two
    /// names, and for a refusal.
    pub steps: Vec<Option<Step>>,
    /// For a lookup that passes because some open does, that open's flags.
    pub word: Option<u32>,
    /// For two folders under different rules, the table in which they share a state. It has no text form.
    pub table: Option<Arc<CertifiedTable>>,
}

/// One layer's part: a record's `cert_rule` and `cert_witness`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    pub rule: u32,
    pub witness: Witness,
}

/// How one of a rule's patterns matches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Witness {
    /// `-`: an exact match, a prefix, a suffix or an address, which leave no choice.
    Plain,
    /// `c:OFFSET`: where the constant lies.
    Contains(u32),
    /// `g:A-B,...`: the half-open span of each `*`, `**` and `/**/`.
    Glob(Vec<(u32, u32)>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the certificate is malformed, or of a version that this VAREK does not read")]
pub struct Malformed;

impl Certificate {
    /// The step of the run's own policy.
    pub fn policy_step(&self, layers: &Layers) -> Option<&Step> {
        self.steps.get(layers.0.iter().position(|layer| layer.role == Role::Policy)?)?.as_ref()
    }
}

impl fmt::Display for Certificate {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (layer, step) in self.steps.iter().enumerate() {
            out.write_str(if layer == 0 { "" } else { ";" })?;
            match step {
                Some(Step { rule, witness }) => write!(out, "{rule}/{witness}")?,
                None => out.write_str("_")?,
            }
        }
        self.word.map_or(Ok(()), |word| write!(out, "@{word:#x}"))
    }
}

impl FromStr for Certificate {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let (steps, word) = match text.split_once("@0x") {
            Some((steps, word)) => (steps, Some(u32::from_str_radix(word, 16).map_err(|_| Malformed)?)),
            None => (text, None),
        };
        let step = |text: &str| match text.split_once('/') {
            Some((rule, witness)) => Ok(Some(Step { rule: number(rule)?, witness: witness.parse()? })),
            None if text == "_" => Ok(None),
            None => Err(Malformed),
        };
        Ok(Self {
            steps: steps.split_terminator(';').map(step).collect::<Result<_, _>>()?,
            word,
            table: None,
        })
    }
}

impl fmt::Display for Witness {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain => out.write_str("-"),
            Self::Contains(offset) => write!(out, "c:{offset}"),
            Self::Glob(spans) => {
                out.write_str("g:")?;
                spans.iter().enumerate().try_for_each(|(index, (start, end))| {
                    write!(out, "{}{start}-{end}", if index == 0 { "" } else { "," })
                })
            }
        }
    }
}

impl FromStr for Witness {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let span = |text: &str| {
            let (start, end) = text.split_once('-').ok_or(Malformed)?;
            Ok((number(start)?, number(end)?))
        };
        match text.split_once(':') {
            None if text == "-" => Ok(Self::Plain),
            Some(("c", offset)) => number(offset).map(Self::Contains),
            Some(("g", spans)) => {
                spans.split_terminator(',').map(span).collect::<Result<_, _>>().map(Self::Glob)
            }
            _ => Err(Malformed),
        }
    }
}

fn number(text: &str) -> Result<u32, Malformed> {
    text.parse().map_err(|_| Malformed)
}
