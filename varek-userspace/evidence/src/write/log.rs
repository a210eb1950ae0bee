//! Chains, signs and anchors lines, and buffers them on their way to disk.

use serde_json::{Value, json};

use super::anchor::Anchor;
use super::segments::Segments;
use crate::chain::Chain;
use crate::json::{push, push_number, push_value, to_json};
use crate::redact::redact_str;
use crate::{Error, SigningKey, now_ns};

const BUFFER_BYTES: usize = 64 << 10;

pub struct Log {
    pub run: String,
    pub chain: Chain,
    /// Decision records so far.
    pub records: u64,
    pub segments: Segments,
    pub anchor: Option<Anchor>,
    key: Option<SigningKey>,
    buffer: Vec<u8>,
}

impl Log {
    pub fn new(run: String, segments: Segments, key: Option<SigningKey>, anchor: Option<Anchor>) -> Self {
        Self { run, chain: Chain::start(), records: 0, segments, anchor, key, buffer: Vec::new() }
    }

    /// `body` gets the run's id and the record's number.
    pub fn decision(&mut self, body: impl FnOnce(&str, u64, &mut Vec<u8>)) -> Result<(), Error> {
        let start = self.buffer.len();
        body(&self.run, self.records, &mut self.buffer);
        self.records += 1;
        self.chain.extend(&self.buffer[start..]);
        self.chain.seal(None, &mut self.buffer);
        if self.buffer.len() >= BUFFER_BYTES - 4096 { self.flush() } else { Ok(()) }
    }

    pub fn event(&mut self, name: &str, fields: impl FnOnce(&mut Vec<u8>)) -> Result<(), Error> {
        self.event_body(name, fields);
        self.chain.seal(None, &mut self.buffer);
        self.flush()
    }

    /// A start, checkpoint or end. The stream is written before the anchor, which so never runs ahead of it.
    pub fn signed_event(&mut self, name: &str, fields: impl FnOnce(&mut Vec<u8>)) -> Result<(), Error> {
        self.event_body(name, fields);
        let signature = self.key.as_ref().map(|key| key.sign(&self.chain.to_sign()));
        self.chain.seal(signature.as_ref(), &mut self.buffer);
        self.flush()?;
        let Some(anchor) = &mut self.anchor else { return Ok(()) };
        let mut line = json!({
            "run": self.run,
            "event": name,
            "records": self.records,
            "chain": hex::encode(self.chain.0),
            "timestamp_ns": now_ns(),
        });
        if let Some(signature) = signature {
            line["sig"] = hex::encode(signature).into();
        }
        anchor.add((to_json(&line) + "\n").into_bytes())
    }

    pub fn flush(&mut self) -> Result<(), Error> {
        let written = self.segments.write(&self.buffer);
        self.buffer.clear();
        self.buffer.shrink_to(BUFFER_BYTES);
        written
    }

    fn event_body(&mut self, name: &str, fields: impl FnOnce(&mut Vec<u8>)) {
        let start = self.buffer.len();
        push(&mut self.buffer, &["{\"event\":"]);
        push_value(&mut self.buffer, name);
        push(&mut self.buffer, &[",\"run\":\"", &self.run, "\""]);
        fields(&mut self.buffer);
        push_number(&mut self.buffer, ",\"timestamp_ns\":", now_ns());
        self.chain.extend(&self.buffer[start..]);
    }
}

/// Writes an object's members, redacted, each after a comma.
pub fn push_fields(line: &mut Vec<u8>, mut object: Value) {
    redact_value(&mut object);
    for (name, value) in object.as_object().into_iter().flatten() {
        line.push(b',');
        push_value(line, name);
        line.push(b':');
        push_value(line, value);
    }
}

pub fn redact_value(value: &mut Value) {
    match value {
        Value::String(text) => *text = redact_str(text).into_owned(),
        Value::Array(items) => items.iter_mut().for_each(redact_value),
        Value::Object(members) => members.values_mut().for_each(redact_value),
        _ => {}
    }
}
