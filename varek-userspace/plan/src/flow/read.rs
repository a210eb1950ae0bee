//! Flow policy text to rules.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use varek_policy::{Error, Fault, printable, read_text};

use super::matching::{Match, PARTS, TARGET};
use super::{Disposition, FlowPolicy, Labels, Rule};
use crate::call::KINDS;
use crate::sha256_hex;
use crate::words::{Line, Word, each_line, is_key};

const MAX_LINE: usize = 1023;
const MAX_LABEL_ID: u32 = 127;
const MAX_SESSION_BUDGET: u32 = 1_000_000;
/// Of rules and of matches, together.
const MAX_PARTS: usize = 10_000;

#[derive(Clone, Copy)]
enum Statement {
    Header,
    Label,
    Sticky,
    Strict,
    Rule,
    Trust,
    Budget,
    SessionBudget,
    OnExhaustion,
    OnUnknown,
    Match,
    Classify(fn(&mut Rule) -> &mut Labels),
}

const STATEMENTS: &[(&str, Statement)] = &[
    ("varek_policy", Statement::Header),
    ("label", Statement::Label),
    ("sticky", Statement::Sticky),
    ("strict", Statement::Strict),
    ("rule", Statement::Rule),
    ("trust_declared_fields", Statement::Trust),
    ("refusal_budget", Statement::Budget),
    ("session_refusal_budget", Statement::SessionBudget),
    ("on_exhaustion", Statement::OnExhaustion),
    ("unknown_disposition", Statement::OnUnknown),
    ("match", Statement::Match),
    ("origin", Statement::Classify(|rule| &mut rule.origin)),
    ("deny_in", Statement::Classify(|rule| &mut rule.deny_in)),
    ("unknown_in", Statement::Classify(|rule| &mut rule.unknown_in)),
    ("permit_in", Statement::Classify(|rule| &mut rule.permit_in)),
    ("declassify", Statement::Classify(|rule| &mut rule.declassify)),
];

#[derive(Default)]
struct Reader {
    policy: FlowPolicy,
    has_begun: bool,
    is_in_rule: bool,
    parts: usize,
}

impl FlowPolicy {
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::parse(&printable(path.as_os_str().as_bytes()), &read_text(path)?)
    }

    pub fn parse(file: &str, text: &[u8]) -> Result<Self, Error> {
        let mut reader = Reader::default();
        each_line(file, text, MAX_LINE, |line| reader.statement(line))?;
        Ok(Self { file: file.into(), sha256: sha256_hex(text), ..reader.policy })
    }

    /// Refuses a policy that relies on the planner's own word without saying so.
    pub fn check_trust(&self) -> Result<(), Error> {
        let Some(line) = self.first_field_match.filter(|_| !self.trusts_fields) else { return Ok(()) };
        Err(Error::Text(format!(
            "{}:{line}: this matches a field, which a planner can fill as it likes; \
             match `target`, or add `trust_declared_fields`",
            self.file
        )))
    }
}

impl Reader {
    fn statement(&mut self, line: &mut Line) -> Result<(), Fault> {
        let (statement, word) = line.choose("statement", STATEMENTS)?;
        let is_part = matches!(statement, Statement::Match | Statement::Classify(_));
        if is_part && !(self.is_in_rule && word.span.start > 0) {
            return Err(word.fault("this line belongs to a rule").fix("indent it beneath a `rule` line"));
        }
        self.is_in_rule = is_part || matches!(statement, Statement::Rule);
        self.parts += usize::from(matches!(statement, Statement::Rule | Statement::Match));
        if self.parts > MAX_PARTS {
            return Err(word.fault(format!("a flow policy may have {MAX_PARTS} `rule` and `match` lines")));
        }
        let (is_first, policy) = (!std::mem::replace(&mut self.has_begun, true), &mut self.policy);
        match statement {
            Statement::Header if !is_first => return Err(word.fault("`varek_policy` comes once, and first")),
            Statement::Header => _ = line.choose("version", &[("1", ())])?,
            Statement::Label => {
                let (name, id) = (line.need("a name")?, line.need("an id from 0 to 127")?);
                if policy.labels.values().any(|known| known.as_bytes() == name.bytes) {
                    return Err(name.fault("this label is declared already"));
                } else if let Some(other) = policy.labels.insert(id.number(0, MAX_LABEL_ID)?, name.name()?) {
                    return Err(id.fault(format!("{other} has this id already")));
                }
            }
            Statement::Sticky => policy.sticky |= label(policy, line)?,
            Statement::Strict => policy.is_strict = true,
            Statement::Trust => policy.trusts_fields = true,
            Statement::Rule => {
                let word = line.need("a kind of step")?;
                let kind = word.name()?;
                // No step that can pass has such a kind, so the rule would never apply.
                if let Some((known, _)) =
                    KINDS.iter().find(|it| it.0 != kind && it.0.eq_ignore_ascii_case(&kind))
                {
                    return Err(word.fault("a kind is written in lowercase").fix(format!("write `{known}`")));
                }
                policy.rules.push(Rule { kind, line: line.number, ..Rule::default() });
            }
            Statement::Budget => {
                once(&mut policy.refusal_budget, line.need("a number")?.number(1, u32::MAX)?, &word)?
            }
            Statement::SessionBudget => once(
                &mut policy.session_budget,
                line.need("a number")?.number(1, MAX_SESSION_BUDGET)?,
                &word,
            )?,
            Statement::OnExhaustion => once(&mut policy.on_exhaustion, disposition(line)?, &word)?,
            Statement::OnUnknown => once(&mut policy.on_unknown, disposition(line)?, &word)?,
            Statement::Match => {
                let found = matcher(policy.rules.last().map_or("", |rule| &rule.kind), line)?;
                if found.key != TARGET {
                    policy.first_field_match.get_or_insert(line.number);
                }
                policy.rules.last_mut().into_iter().for_each(|rule| rule.matches.push(found.clone()));
            }
            Statement::Classify(set) => {
                let label = label(policy, line)?;
                policy.rules.last_mut().into_iter().for_each(|rule| *set(rule) |= label);
            }
        }
        Ok(())
    }
}

fn once<T>(setting: &mut Option<T>, value: T, word: &Word) -> Result<(), Fault> {
    setting.replace(value).map_or(Ok(()), |_| Err(word.fault("an earlier line sets this already")))
}

fn label(policy: &FlowPolicy, line: &mut Line) -> Result<Labels, Fault> {
    let word = line.need("a label")?;
    let found = policy.labels.iter().find(|(_, name)| name.as_bytes() == word.bytes);
    found
        .map(|(id, _)| 1 << id)
        .ok_or_else(|| word.unknown("label", policy.labels.values().map(String::as_str)))
}

fn disposition(line: &mut Line) -> Result<(Disposition, u32), Fault> {
    let disposition = match line.choose("disposition", &[("deny", false), ("terminal", true)])?.0 {
        true => Disposition::Terminal(line.need("an action")?.name()?),
        false => Disposition::Deny,
    };
    Ok((disposition, line.number))
}

fn matcher(kind: &str, line: &mut Line) -> Result<Match, Fault> {
    let word = line.need("a key")?;
    let text = word.text();
    let (key, part) = text.split_once('.').map_or((&*text, None), |(key, part)| (key, Some(part)));
    let known = PARTS.iter().find(|(name, _)| Some(*name) == part).map(|&(_, part)| part);
    if !is_key(key.as_bytes()) || part.is_some() != known.is_some() {
        let fix = "write `target` or a field's key, alone or with `.scheme`, `.host`, `.port` or `.path`";
        return Err(word.fault("this is not a key").fix(fix));
    }
    let pattern = line.need("a pattern")?;
    if pattern.bytes.starts_with(b"\"") {
        return Err(pattern.fault("a pattern takes no quotes").fix("write `?` for a space or a quote"));
    }
    Ok(Match::new(kind, key.into(), known, pattern.bytes))
}
