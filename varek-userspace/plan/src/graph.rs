//! A plan as a graph.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use varek_policy::printable;

use crate::sha256_hex;

#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// Safe to print.
    pub file: Arc<str>,
    /// Of the file's bytes, in hex.
    pub sha256: String,
    pub has_header: bool,
    pub steps: Vec<Step>,
    pub edges: Vec<Edge>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Step {
    pub label: String,
    pub kind: String,
    pub target: Vec<u8>,
    pub fields: BTreeMap<String, Vec<u8>>,
    pub line: u32,
}

/// Between two places in [`Plan::steps`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edge {
    pub from: usize,
    pub to: usize,
    pub line: u32,
}

impl Step {
    pub fn new(kind: &str, target: impl Into<Vec<u8>>) -> Self {
        Self { kind: kind.into(), target: target.into(), ..Self::default() }
    }

    pub fn with(mut self, key: &str, value: impl Into<Vec<u8>>) -> Self {
        self.fields.insert(key.into(), value.into());
        self
    }

    /// A field's value, safe to print.
    pub fn field(&self, key: &str) -> Option<String> {
        self.fields.get(key).map(|value| printable(value))
    }

    /// What the step does, whatever its label and however its target is spelt.
    pub(crate) fn essence(&self) -> String {
        let fields = self.fields.iter().map(|(key, value)| format!(" {key}={}", hex::encode(value)));
        format!("{} {}{}", self.kind, hex::encode(self.canonical_target()), fields.collect::<String>())
    }
}

/// The kind, the target and the fields, as a plan spells them and safe to print.
impl fmt::Display for Step {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", self.kind, printable(&self.target))?;
        for (key, value) in &self.fields {
            if !value.is_empty() && value.iter().all(|&byte| byte.is_ascii_graphic() && byte != b'"') {
                write!(out, " {key}={}", printable(value))?;
                continue;
            }
            let escaped = value.iter().map(|byte| match byte {
                b'\'' => "'".into(),
                _ => byte.escape_ascii().to_string(),
            });
            write!(out, " {key}=\"{}\"", escaped.collect::<String>())?;
        }
        Ok(())
    }
}

impl Plan {
    pub(crate) fn predecessors(&self) -> Vec<BTreeSet<usize>> {
        let mut before = vec![BTreeSet::new(); self.steps.len()];
        self.edges.iter().for_each(|edge| _ = before[edge.to].insert(edge.from));
        before
    }

    /// The steps, each after all that lead to it. Those in a cycle or behind one are left out.
    pub(crate) fn order(&self) -> Vec<usize> {
        let (mut waiting, mut after) = (vec![0; self.steps.len()], vec![Vec::new(); self.steps.len()]);
        for edge in &self.edges {
            waiting[edge.to] += 1;
            after[edge.from].push(edge.to);
        }
        let mut order: Vec<_> = (0..waiting.len()).filter(|&step| waiting[step] == 0).collect();
        let mut done = 0;
        while let Some(&step) = order.get(done) {
            for &next in &after[step] {
                waiting[next] -= 1;
                order.extend((waiting[next] == 0).then_some(next));
            }
            done += 1;
        }
        order
    }

    /// Why the plan is UNKNOWN whatever its steps, starting with the place.
    pub fn flaw(&self) -> Option<String> {
        if self.steps.is_empty() {
            return Some(format!("{}:1: the plan has no actions", self.file));
        }
        let ordered = BTreeSet::from_iter(self.order());
        let into = |step| self.edges.iter().find(|edge| edge.to == step && !ordered.contains(&edge.from));
        // Each step that was left out follows another such, so going backwards must come round.
        let mut walk = vec![into((0..self.steps.len()).find(|step| !ordered.contains(step))?)?];
        let start = loop {
            let from = walk.last()?.from;
            match walk.iter().position(|edge| edge.to == from) {
                Some(start) => break start,
                None => walk.push(into(from)?),
            }
        };
        let cycle = &mut walk[start..];
        cycle.reverse();
        let (at, closing) = cycle.iter().copied().enumerate().max_by_key(|(_, edge)| edge.line)?;
        cycle.rotate_left(at + 1);
        let route = self.route(cycle.iter().map(|edge| edge.from).chain([closing.to]));
        Some(format!("{}:{}: this edge closes a cycle: {route}", self.file, closing.line))
    }

    pub fn route(&self, steps: impl IntoIterator<Item = usize>) -> String {
        Vec::from_iter(steps.into_iter().map(|step| &*self.steps[step].label)).join(" -> ")
    }

    /// What the breaker knows the graph by. Labels, comments and the order of steps, fields and edges play no part.
    pub fn signature(&self) -> String {
        let mut marks: Vec<_> = self.steps.iter().map(|step| sha256_hex(step.essence().as_bytes())).collect();
        let before = self.predecessors();
        for step in self.order() {
            let history = BTreeSet::from_iter(before[step].iter().map(|&earlier| &*marks[earlier]));
            marks[step] = sha256_hex((marks[step].clone() + &String::from_iter(history)).as_bytes());
        }
        let arrow = |edge: &Edge| format!("{}>{}", marks[edge.from], marks[edge.to]);
        let edges = String::from_iter(BTreeSet::from_iter(self.edges.iter().map(arrow)));
        marks.sort();
        sha256_hex(format!("{} {edges}", marks.concat()).as_bytes())
    }
}
