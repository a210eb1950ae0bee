//! `require`, and the lines that choose settings.

use super::declare::Declared;
use super::lexer::Words;
use crate::error::Fault;
use crate::{Limits, Lookups, Network, Record};

/// The level of the language that this version reads.
const LEVEL: (u32, u32) = (1, 35);

/// The settings that a text chose. As with rules, the first line about each decides.
#[derive(Clone, Debug, Default)]
pub(crate) struct Chosen {
    pub record: Option<Record>,
    pub lookups: Option<Lookups>,
    pub network: Option<Network>,
    pub limits: Limits,
}

pub(crate) const RECORD: &[(&str, Record)] = &[("all", Record::All), ("refusals", Record::Refusals)];
pub(crate) const LOOKUPS: &[(&str, Lookups)] =
    &[("decide", Lookups::Decide), ("strict", Lookups::Strict), ("pass", Lookups::Pass)];
pub(crate) const NETWORK: &[(&str, Network)] = &[("private", Network::Private), ("shared", Network::Shared)];

type Requirement = fn(&mut Declared) -> &mut bool;

const REQUIREMENTS: &[(&str, Option<Requirement>)] = &[
    ("warden", None),
    ("plan", Some(|declared| &mut declared.require_plan)),
    ("on-behalf-of", Some(|declared| &mut declared.require_user)),
];

pub(crate) fn require(words: &mut Words, declared: &mut Declared) -> Result<(), Fault> {
    if let Some(requirement) = words.choose("requirement", REQUIREMENTS)? {
        *requirement(declared) = true;
        return Ok(());
    }
    let word = words.need("a level such as 1.35")?;
    let text = word.text();
    let number =
        |digits: &str| digits.parse::<u32>().ok().filter(|_| digits.len() <= 6 && !digits.starts_with('+'));
    let level = text.split_once('.').and_then(|(major, minor)| number(major).zip(number(minor)));
    match level {
        None => Err(word.fault("this is not a level").fix("write MAJOR.MINOR, such as 1.35")),
        Some(level) if level > LEVEL => {
            let (major, minor) = LEVEL;
            Err(word.fault(format!(
                "level {text} is not supported by this version, which reads up to {major}.{minor}"
            )))
        }
        Some(_) => Ok(()),
    }
}

/// What a limit's number may be followed by, in lower case, and how many of the stored unit each is.
struct Units {
    scales: &'static [(&'static [&'static str], u64)],
    example: &'static str,
}

const BYTES: Units = Units {
    scales: &[
        (&["", "b"], 1),
        (&["k", "kb", "kib"], 1 << 10),
        (&["m", "mb", "mib"], 1 << 20),
        (&["g", "gb", "gib"], 1 << 30),
        (&["t", "tb", "tib"], 1 << 40),
    ],
    example: "a size such as 512M or 2G",
};
const CORES: Units =
    Units { scales: &[(&[""], 1000), (&["%"], 10)], example: "cores, such as 2, 0.5 or 150%" };
const COUNT: Units = Units { scales: &[(&[""], 1)], example: "a whole number such as 256" };
const TIME: Units = Units {
    scales: &[
        (&["ms"], 1),
        (&["", "s"], 1000),
        (&["m", "min"], 60_000),
        (&["h"], 3_600_000),
        (&["d"], 86_400_000),
    ],
    example: "a time such as 90s, 30m or 2h",
};

pub(crate) type Slot = fn(&mut Limits) -> &mut Option<u64>;

const LIMITS: &[(&str, (Slot, &Units))] = &[
    ("memory", (|limits| &mut limits.memory, &BYTES)),
    ("cpu", (|limits| &mut limits.cpu, &CORES)),
    ("pids", (|limits| &mut limits.pids, &COUNT)),
    ("time", (|limits| &mut limits.time, &TIME)),
    ("files", (|limits| &mut limits.files, &COUNT)),
    ("output", (|limits| &mut limits.output, &BYTES)),
    ("tmp", (|limits| &mut limits.tmp, &BYTES)),
];

pub(crate) fn limit(words: &mut Words, limits: &mut Limits) -> Result<(), Fault> {
    let (slot, units) = words.choose("limit", LIMITS)?;
    let word = words.need(units.example)?;
    let invalid =
        || word.fault("this is not a usable limit").fix(format!("write {}, above zero", units.example));
    slot(limits).get_or_insert(units.amount(&word.text().to_ascii_lowercase()).ok_or_else(invalid)?);
    Ok(())
}

impl Units {
    fn amount(&self, text: &str) -> Option<u64> {
        let unit = text.trim_start_matches(|letter: char| letter.is_ascii_digit() || letter == '.');
        let number = &text[..text.len() - unit.len()];
        let &(_, scale) = self.scales.iter().find(|(names, _)| names.contains(&unit))?;
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        // `1.000` could be a thousand.
        if scale == 1 && !fraction.is_empty() {
            return None;
        }
        let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
        let amount = digits.checked_mul(scale.into())? / 10u128.checked_pow(fraction.len() as u32)?;
        u64::try_from(amount).ok().filter(|amount| (1..=i64::MAX as u64).contains(amount))
    }
}

pub(crate) fn limit_slots() -> impl Iterator<Item = (&'static str, Slot)> {
    LIMITS.iter().map(|&(name, (slot, _))| (name, slot))
}
