//! Plan text to a graph.

use std::collections::{BTreeMap, HashMap};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use varek_common::MAX_PATH;
use varek_policy::{Error, Fault, printable, read_text};

use crate::call::needs_header;
use crate::words::{Line, Word, each_line, is_key};
use crate::{Edge, Plan, Step, sha256_hex};

pub const MAX_STEPS: usize = 256;
pub const MAX_EDGES: usize = 1024;
pub const VERSION: &str = "1.35";
const MAX_LINE: usize = 16_383;
const MAX_FIELDS: usize = 16;
const MAX_VALUE: usize = 4096;

#[derive(Clone, Copy)]
enum Statement {
    Header,
    Action,
    Edge,
}

const STATEMENTS: &[(&str, Statement)] =
    &[("plan", Statement::Header), ("action", Statement::Action), ("edge", Statement::Edge)];

impl Plan {
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::parse(&printable(path.as_os_str().as_bytes()), &read_text(path)?)
    }

    pub fn parse(file: &str, text: &[u8]) -> Result<Self, Error> {
        let mut plan = Self { file: file.into(), sha256: sha256_hex(text), ..Self::default() };
        let mut labels = HashMap::new();
        each_line(file, text, MAX_LINE, |line| match line.choose("statement", STATEMENTS)? {
            (Statement::Header, word) if plan.has_header || !plan.steps.is_empty() => {
                Err(word.fault("`plan` comes once, before every action"))
            }
            (Statement::Header, _) => {
                let version = line.need("a version")?;
                plan.has_header = version.bytes == VERSION.as_bytes();
                let unknown = || version.fault(format!("this VAREK reads only `plan {VERSION}`"));
                plan.has_header.then_some(()).ok_or_else(unknown)
            }
            (Statement::Action, word) if plan.steps.len() == MAX_STEPS => Err(word
                .fault(format!("a plan may have {MAX_STEPS} actions"))
                .fix("name a folder, with its final `/`, in place of its files")),
            (Statement::Action, _) => {
                let label = line.need("a label")?;
                if let Some(earlier) = labels.insert(label.name()?, plan.steps.len()) {
                    return Err(label.fault(format!("line {} has this label too", plan.steps[earlier].line)));
                }
                plan.steps.push(step(label.text(), line, plan.has_header)?);
                Ok(())
            }
            (Statement::Edge, word) if plan.edges.len() == MAX_EDGES => {
                Err(word.fault(format!("a plan may have {MAX_EDGES} edges")))
            }
            (Statement::Edge, _) => {
                let (from, to) = (line.need("two labels")?, line.need("a second label")?);
                let find = |word: &Word| {
                    let unknown = || word.unknown("label", plan.steps.iter().map(|step| &*step.label));
                    labels.get(&word.text()).copied().ok_or_else(unknown)
                };
                let edge = Edge { from: find(&from)?, to: find(&to)?, line: line.number };
                plan.edges.push(edge);
                (edge.from != edge.to).then_some(()).ok_or_else(|| to.fault("a step cannot follow itself"))
            }
        })?;
        Ok(plan)
    }
}

fn step(label: String, line: &mut Line, has_header: bool) -> Result<Step, Fault> {
    let (kind, target) = (line.need("a kind, such as file_open,")?, line.need("a target")?);
    let mut step = Step { label, line: line.number, ..Step::new(&kind.name()?, target.bytes) };
    if !is_target(target.bytes) {
        let fix = format!("write one word of up to {MAX_PATH} bytes, without quotes or control bytes");
        return Err(target.fault("this is not a target").fix(fix));
    }
    step.fields = fields(line)?;
    if !has_header && needs_header(&step) {
        let reason = format!("this step needs `plan {VERSION}` as the plan's first line");
        return Err(Fault::new(kind.span.start..line.at, reason));
    }
    Ok(step)
}

pub fn is_target(bytes: &[u8]) -> bool {
    (1..=MAX_PATH).contains(&bytes.len())
        && !bytes.starts_with(b"\"")
        && !bytes.iter().any(|&byte| byte == b' ' || byte.is_ascii_control())
}

fn fields(line: &mut Line) -> Result<BTreeMap<String, Vec<u8>>, Fault> {
    let mut fields = BTreeMap::new();
    while let Some(word) = line.word() {
        let equals = word.bytes.iter().position(|&byte| byte == b'=');
        let Some(key) = equals.map(|at| &word.bytes[..at]).filter(|key| is_key(key) && *key != b"target")
        else {
            return Err(word.stray("a field is KEY=VALUE, with a lowercase key other than `target`"));
        };
        let value = match &word.bytes[key.len() + 1..] {
            [b'"', ..] => {
                line.at = word.span.start + key.len() + 2;
                quoted(line)?
            }
            [] => return Err(word.fault("this field has no value").fix("write an empty one as \"\"")),
            bare if bare.contains(&b'"') => return Err(word.fault("a quote may only enclose a whole value")),
            bare => bare.to_vec(),
        };
        if value.len() > MAX_VALUE {
            return Err(word.fault(format!("a value may have {MAX_VALUE} bytes")));
        } else if fields.insert(printable(key), value).is_some() {
            return Err(word.fault("the step has this field already"));
        } else if fields.len() > MAX_FIELDS {
            return Err(word.fault(format!("a step may have {MAX_FIELDS} fields")));
        }
    }
    Ok(fields)
}

/// Starts just after the opening quote.
fn quoted(line: &mut Line) -> Result<Vec<u8>, Fault> {
    let (start, mut value) = (line.at - 1, Vec::new());
    loop {
        let at = line.at;
        let (byte, length) = match line.bytes[at..] {
            [] => return Err(Fault::new(start..at, "this quote is never closed")),
            [b'"', next, ..] if !next.is_ascii_whitespace() => {
                return Err(Fault::new(at..at + 1, "a space must follow a closing quote"));
            }
            [b'"', ..] => {
                line.at += 1;
                return Ok(value);
            }
            [b'\\', byte @ (b'"' | b'\\'), ..] => (Some(byte), 2),
            [b'\\', b'n', ..] => (Some(b'\n'), 2),
            [b'\\', b'r', ..] => (Some(b'\r'), 2),
            [b'\\', b't', ..] => (Some(b'\t'), 2),
            [b'\\', b'x', high, low, ..] => (hex::decode([high, low]).ok().map(|bytes| bytes[0]), 4),
            [b'\\', ..] => (None, 1),
            [byte, ..] => (Some(byte), 1),
        };
        let unknown = || {
            Fault::new(at..at + length, "this is not an escape")
                .fix(r#"write \" \\ \n \r \t, or \x01 to \xff"#)
        };
        value.push(byte.filter(|&byte| byte != 0).ok_or_else(unknown)?);
        line.at += length;
    }
}
