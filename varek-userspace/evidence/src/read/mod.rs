//! Reads a stream back, in constant memory. Nothing here checks the chain: that is the audit's job.

mod lines;
mod record;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;
use serde_json::value::RawValue;
use varek_policy::{Confined, Layers};

pub(crate) use self::lines::Lines;
pub use self::lines::Place;
pub use self::record::{DecisionRecord, Event, Record, Subject, action_named};
use crate::{Error, FORMAT, Policy, display_safe, rules};

pub struct Reader {
    lines: Lines,
    policy: Policy,
    segment: u64,
    started: bool,
}

pub struct Entry<'a> {
    pub place: &'a Place,
    /// Without its end.
    pub line: &'a [u8],
    pub record: Record<'a>,
    /// The rules in force at this record. Its layers are empty if the stream carries none.
    pub policy: &'a Policy,
}

impl Reader {
    /// `stream` is the newest segment, whose name has no number.
    pub fn open(stream: &Path) -> Result<Self, Error> {
        Ok(Self { lines: Lines::open(stream)?, policy: Policy::default(), segment: 1, started: false })
    }

    /// `None` at the end. On a live stream, a later call may find more.
    pub fn read(&mut self) -> Result<Option<Entry<'_>>, Error> {
        if !self.lines.advance()? {
            return Ok(None);
        }
        let (line, place) = (self.lines.line(), &self.lines.place);
        let record = if line.starts_with(b"{\"event\"") {
            Record::Event(parse_event(line, &mut self.policy).map_err(|problem| place.error(problem))?)
        } else if line.starts_with(b"{") {
            match DecisionRecord::parse(line) {
                Ok(decision) => Record::Decision(Box::new(decision)),
                Err(cause) => {
                    Record::Event(parse_event(line, &mut self.policy).map_err(|_| place.error(bad(cause)))?)
                }
            }
        } else {
            Record::Text
        };
        if let Record::Event(event) = &record
            && let ("checkpoint", Some(segment)) = (event.name.as_str(), event.number("segment"))
        {
            self.segment += 1;
            if segment != self.segment || !self.started {
                let missing = if self.started { self.segment } else { 1 };
                return Err(
                    place.error(format!("this is segment {segment}, but segment {missing} is missing"))
                );
            }
        }
        self.started |= !matches!(record, Record::Text);
        Ok(Some(Entry { place, line, record, policy: &self.policy }))
    }

    /// The rules in force after the last record read.
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// The newest segment, with links resolved.
    pub fn path(&self) -> &Path {
        &self.lines.stream
    }

    /// The last line read.
    pub fn place(&self) -> &Place {
        &self.lines.place
    }

    /// Where the stream stops in the middle of a line, if it does.
    pub fn torn_at(&self) -> Option<Place> {
        self.lines.torn_at()
    }
}

/// Takes the rules of a start or a reload into `policy`.
fn parse_event(line: &[u8], policy: &mut Policy) -> Result<Event, String> {
    let line = String::from_utf8_lossy(line);
    let (event, [layers, shadow, confined]) = split_event(&line).map_err(bad)?;
    if event.name == "run_start" && event.fields.get("varek_format").is_some_and(|format| *format != FORMAT) {
        return Err(format!("the stream's format is not version {FORMAT}; use a newer VAREK"));
    }
    if matches!(event.name.as_str(), "run_start" | "policy_reloaded") {
        let restore = |text: &RawValue| -> Result<Arc<Layers>, String> {
            let stored = serde_json::from_str(text.get()).map_err(bad)?;
            Ok(Arc::new(rules::restore(stored).ok_or("a rule holds an unknown token")?))
        };
        let text = |field| event.text(field).unwrap_or_default().to_owned();
        let settings = event.fields.get("settings").cloned().map(serde_json::from_value).transpose();
        let confined = confined.map(|text| serde_json::from_str::<Vec<(String, &RawValue)>>(text.get()));
        let confined = confined.transpose().map_err(bad)?.unwrap_or_default().into_iter();
        *policy = Policy {
            confined: confined
                .map(|(name, text)| Ok(Confined { name, layers: restore(text)? }))
                .collect::<Result<_, String>>()?,
            path: text("policy_path"),
            sha256: text("policy_sha256"),
            layers: layers.map(restore).transpose()?.unwrap_or_default(),
            shadow: shadow.map(restore).transpose()?,
            settings: settings.map_err(bad)?.unwrap_or_default(),
            table_digest: text("table_digest"),
            placement: event.fields["placement"].clone(),
        };
    }
    Ok(event)
}

/// An event, and the text of its enforced, shadow and confined layers.
pub(crate) fn split_event(line: &str) -> serde_json::Result<(Event, [Option<&RawValue>; 3])> {
    let mut members: BTreeMap<String, &RawValue> = serde_json::from_str(line)?;
    let layers = ["layers", "shadow_layers", "confined_layers"].map(|name| members.remove(name));
    let name = serde_json::from_str(members.get("event").map_or("", |name| name.get()))?;
    let fields =
        members.into_iter().map(|(name, text)| Ok((name, serde_json::from_str::<Value>(text.get())?)));
    Ok((Event { name, fields: Value::Object(fields.collect::<serde_json::Result<_>>()?) }, layers))
}

fn bad(cause: serde_json::Error) -> String {
    format!(
        "not a valid record: {}",
        display_safe(cause.to_string().replace(" at line 1 column", " at column"))
    )
}
