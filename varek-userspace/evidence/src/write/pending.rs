//! Decisions waiting to be written, with repeats folded into the first.

use std::hash::BuildHasher;
use std::io::Write;
use std::ops::Range;

use nix::errno::Errno;
use rustc_hash::FxBuildHasher;
use varek_checker::Certificate;
use varek_common::Action;
use varek_policy::{Layers, RuleId, Verdict};

use super::traffic::{push_extras, push_obo};
use crate::json::{push, push_bytes_field, push_number, push_value};
use crate::redact::{redact_argv, redact_object};
use crate::{Decision, Policy, Reason, Via, now_ns};

/// These bound a stream's memory. Reaching either only writes the records out sooner.
const MAX_RECORDS: usize = 1024;
const MAX_TEXT: usize = 128 << 10;

const SLOTS: usize = 4 * MAX_RECORDS;
/// Not folding is always right, so paths chosen to collide cost no more than this.
const MAX_PROBES: usize = 8;

#[derive(Default)]
pub struct Pending {
    records: Vec<Waiting>,
    /// Each record's target if it differs, its resolved object, then its fields that were written at once.
    text: Vec<u8>,
    /// An open-addressed index: one more than a position in `records`, or zero.
    slots: Vec<u16>,
    /// Every record's `obo` field, up to its sub-agents.
    obo_head: String,
}

/// All that two decisions must share to be folded, apart from their objects. The rule follows from these.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Outcome {
    pid: u32,
    subject: u32,
    /// A hash of the chain, which one process changes only by a launch.
    obo: u64,
    flags: u32,
    errno: i32,
    action: Action,
    verdict: Verdict,
    reason: Reason,
    via: Via,
    allowed: bool,
    enforced: bool,
}

struct Waiting {
    outcome: Outcome,
    rule: Option<RuleId>,
    time_ns: u64,
    latency_us: u32,
    count: u32,
    target: Range<u32>,
    resolved: Range<u32>,
    fields: Range<u32>,
    obo: Range<u32>,
    argv_redacted: bool,
}

impl Pending {
    pub fn new(head: &[&str]) -> Self {
        Self { obo_head: format!(",\"obo\":[\"{}\"", head.join("\",\"")), ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn is_full(&self) -> bool {
        self.records.len() >= MAX_RECORDS || self.text.len() >= MAX_TEXT - (16 << 10)
    }

    /// Counts the decision if it repeats a waiting one. If not, gives the slot that it may take.
    pub fn fold(&mut self, decision: &Decision) -> Result<(), Option<usize>> {
        // Launches differ in their arguments, and the halves of a rename or link must stay side by side.
        use Action::{Exec, LinkFrom, LinkTo, RenameFrom, RenameTo};
        let has_more =
            decision.traffic.is_some() || decision.dialed.is_some() || !decision.candidates.is_empty();
        if !decision.allowed
            || has_more
            || decision.approval.is_some()
            || matches!(decision.action, Exec | RenameFrom | RenameTo | LinkFrom | LinkTo)
        {
            return Err(None);
        }
        let hash = FxBuildHasher.hash_one((decision.resolved, decision.pid, decision.action, decision.flags));
        for slot in (0..MAX_PROBES).map(|probe| (hash as usize).wrapping_add(probe) % SLOTS) {
            let Some(index) = self.slots.get(slot).and_then(|index| index.checked_sub(1)) else {
                return Err(Some(slot));
            };
            let waiting = &mut self.records[usize::from(index)];
            if waiting.outcome == Outcome::of(decision)
                && part(&self.text, &waiting.resolved) == decision.resolved
                && part(&self.text, &waiting.target) == decision.target
                && waiting.count < u32::MAX
            {
                waiting.count += 1;
                return Ok(());
            }
        }
        Err(None)
    }

    pub fn add(&mut self, decision: &Decision, slot: Option<usize>, policy: &Policy) {
        let resolved = self.keep(|text| text.extend_from_slice(decision.resolved));
        let target = match decision.target == decision.resolved {
            true => resolved.clone(),
            false => self.keep(|text| text.extend_from_slice(decision.target)),
        };
        let mut argv_redacted = false;
        let fields = self.keep(|text| {
            if decision.action == Action::Exec {
                argv_redacted = push_launch(text, decision);
            }
            if let Some(certificate) = decision.certificate.filter(|_| decision.allowed) {
                push_certificate(text, certificate, policy.layers_of(decision.subject, true));
            }
            push_extras(text, decision);
        });
        let obo = self.keep(|text| push_obo(text, decision));
        self.records.push(Waiting {
            outcome: Outcome::of(decision),
            rule: decision.rule,
            time_ns: if decision.time_ns == 0 { now_ns() } else { decision.time_ns },
            latency_us: decision.latency_us,
            count: 1,
            target,
            resolved,
            fields,
            obo,
            argv_redacted,
        });
        if let Some(slot) = slot {
            self.slots.resize(SLOTS, 0);
            self.slots[slot] = self.records.len() as u16;
        }
    }

    pub fn clear(&mut self) {
        self.records.clear();
        self.slots.clear();
        self.text.clear();
        self.text.shrink_to(MAX_TEXT);
    }

    /// Writes a waiting record up to its chain field.
    pub fn push_body(&self, index: usize, run: &str, seq: u64, policy: &Policy, line: &mut Vec<u8>) {
        let waiting = &self.records[index];
        let rule = waiting.rule;
        let Outcome { pid, flags, errno, action, verdict, reason, via, allowed, enforced, subject, .. } =
            waiting.outcome;
        push_number(line, "{\"report_id\":\"pr-", waiting.time_ns / 1_000_000_000);
        // A leading one keeps the fraction's zeros, and then gives way to the point.
        let point = line.len();
        push_number(line, "", 1_000_000_000 + waiting.time_ns % 1_000_000_000);
        line[point] = b'.';
        push_number(line, "-", seq);
        push(line, &["\",\"run\":\"", run]);
        push_number(line, "\",\"seq\":", seq);
        push_number(line, ",\"agent_pid\":", pid);
        push(line, &[&self.obo_head]);
        line.extend_from_slice(part(&self.text, &waiting.obo));
        push(line, &["]", if enforced { "" } else { ",\"enforced\":false" }]);
        push(line, &[",\"action\":\"", action.name(), "\""]);

        let redact = |range| redact_object(action, part(&self.text, range));
        let resolved = redact(&waiting.resolved);
        let target = (waiting.target != waiting.resolved).then(|| redact(&waiting.target));
        push_bytes_field(line, "target", target.as_ref().unwrap_or(&resolved));
        push_bytes_field(line, "resolved", &resolved);
        if waiting.argv_redacted || matches!(resolved, std::borrow::Cow::Owned(_)) {
            push(line, &[",\"redacted\":true"]);
        }

        let last_word = if allowed && enforced { "ALLOW" } else { "DENY" };
        push(line, &[",\"decision_raw\":\"", raw_word(verdict), "\",\"decision_final\":\"", last_word]);
        push(line, &["\",\"rule\":\"", reason.name()]);
        let policy_line = rule
            .and_then(|rule| policy.layers_of(subject, enforced)?.rule(rule))
            .map(|rule| rule.origin.line);
        push_number(line, "\",\"policy_line\":", policy_line.filter(|&line| line > 0).map_or(-1, i64::from));
        if let Some(rule) = rule.filter(|_| verdict != Verdict::Satisfied) {
            push_number(line, ",\"rule_at\":[", rule.layer);
            push_number(line, ",", rule.index);
            line.push(b']');
        }
        if action < Action::Map {
            push(line, &[",\"open_flags\":\"0x"]);
            let digits = (0..=(flags | 1).ilog2() / 4).rev().map(|digit| (flags >> (4 * digit)) as u8 & 15);
            line.extend(digits.map(varek_common::address::hex_digit));
            line.push(b'"');
        }
        line.extend_from_slice(part(&self.text, &waiting.fields));

        push(line, &[",\"via\":\"", via.name(), "\",\"kernel_verdict\":\""]);
        match (allowed, errno) {
            (true, 0) => push(line, &["ALLOW"]),
            (true, _) => push(line, &["ERRNO"]),
            (false, _) => drop(write!(line, "{:?}", Errno::from_raw(errno))),
        }
        push_number(line, "\",\"errno\":", errno);
        if waiting.count > 1 {
            push_number(line, ",\"count\":", waiting.count);
        }
        push_number(line, ",\"latency_us\":", waiting.latency_us);
        push_number(line, ",\"timestamp_ns\":", waiting.time_ns);
    }

    fn keep(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> Range<u32> {
        let start = self.text.len() as u32;
        write(&mut self.text);
        start..self.text.len() as u32
    }
}

impl Outcome {
    fn of(decision: &Decision) -> Self {
        let Decision { pid, flags, errno, action, verdict, reason, via, allowed, enforced, .. } = *decision;
        let obo = if decision.obo.is_empty() { 0 } else { FxBuildHasher.hash_one(decision.obo) };
        Self {
            pid,
            subject: decision.subject,
            obo,
            flags,
            errno,
            action,
            verdict,
            reason,
            via,
            allowed,
            enforced,
        }
    }
}

fn part<'a>(text: &'a [u8], range: &Range<u32>) -> &'a [u8] {
    &text[range.start as usize..range.end as usize]
}

fn raw_word(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Satisfied => "ALLOW",
        Verdict::Unsatisfied => "DENY",
        Verdict::Unknown => "UNKNOWN",
    }
}

/// Tells whether an argument was redacted.
fn push_launch(line: &mut Vec<u8>, decision: &Decision) -> bool {
    let argv: Vec<_> = redact_argv(decision.argv).collect();
    push(line, &[if decision.first { ",\"first\":true" } else { "" }, ",\"argv\":"]);
    push_value(line, &Vec::from_iter(argv.iter().map(|argument| String::from_utf8_lossy(argument))));
    if argv.iter().any(|argument| str::from_utf8(argument).is_err()) {
        push(line, &[",\"argv_hex\":"]);
        push_value(line, &Vec::from_iter(argv.iter().map(hex::encode)));
    }
    argv != decision.argv
}

fn push_certificate(line: &mut Vec<u8>, certificate: &Certificate, layers: Option<&Layers>) {
    if let Some(step) = layers.and_then(|layers| certificate.policy_step(layers)) {
        push_number(line, ",\"cert_rule\":", step.rule);
        let _ = write!(line, ",\"cert_witness\":\"{}\"", step.witness);
    }
    let _ = write!(line, ",\"cert\":\"{certificate}\",\"check\":\"ok\"");
}
