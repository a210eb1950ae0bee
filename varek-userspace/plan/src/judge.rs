//! Deciding one step: the solver answers, and the checker certifies every SATISFIED.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use varek_checker::Checker;
use varek_common::flags;
use varek_policy::{
    Effective, Kind, Layers, Origin, Probe, Question, Rule, Token, Verb, Verdict, mcp_object,
};
use varek_solver::Solver;

use crate::call::{Call, KINDS};
use crate::{FlowPolicy, Plan, Step};

/// What the rules say of one step.
#[derive(Clone, Debug)]
pub struct Finding {
    pub verdict: Verdict,
    pub rule: Option<Origin>,
    /// Empty where the rule says it all. Safe to print.
    pub why: String,
    /// The subject's number and its call, unless the step is malformed.
    pub(crate) call: Option<(usize, Call)>,
}

impl Finding {
    fn unknown(why: impl Into<String>) -> Self {
        Self { verdict: Verdict::Unknown, rule: None, why: why.into(), call: None }
    }
}

pub struct Judge<'a> {
    policy: &'a Effective,
    /// By number, once a step has needed them.
    subjects: BTreeMap<usize, Subject>,
}

impl<'a> Judge<'a> {
    pub fn new(policy: &'a Effective) -> Self {
        Self { policy, subjects: BTreeMap::new() }
    }

    pub fn step(&mut self, plan: &Plan, step: &Step, flow: Option<&FlowPolicy>) -> Finding {
        let mut decide = || {
            let (mut call, number) = (step.call()?, self.subject_number(step.field("as"))?);
            if let Some(key) = stray_field(step, flow).filter(|_| plan.has_header) {
                return Err(format!("a {} step takes no `{key}`", step.kind));
            }
            let finding = self.subject(number).decide(&mut call)?;
            Ok(Finding { call: Some((number, call)), ..finding })
        };
        decide().unwrap_or_else(Finding::unknown)
    }

    pub fn subject(&mut self, number: usize) -> &Subject {
        let layers =
            number.checked_sub(1).map_or(&self.policy.enforced, |at| &self.policy.confined[at].layers);
        self.subjects.entry(number).or_insert_with(|| Subject::new(layers))
    }

    /// A sub-agent that is not confined keeps its launcher's rules.
    fn subject_number(&self, name: Option<String>) -> Result<usize, String> {
        let Some(name) = name else { return Ok(0) };
        let launches =
            |layers: &Layers| allows(layers).any(|rule| rule.options.subagent.as_ref() == Some(&name));
        let confined = self.policy.subjects().position(|(known, _)| known == Some(&name));
        confined
            .or_else(|| self.policy.subjects().position(|(_, layers)| launches(layers)))
            .ok_or_else(|| format!("the policy declares no sub-agent `{name}`"))
    }
}

/// A field that neither the step's kind nor the flow policy has a use for.
fn stray_field<'s>(step: &'s Step, flow: Option<&FlowPolicy>) -> Option<&'s str> {
    let taken = KINDS.iter().find(|(kind, _)| *kind == step.kind)?.1;
    let mut keys = step.fields.keys().map(String::as_str);
    keys.find(|key| *key != "as" && !taken.contains(key) && !flow.is_some_and(|flow| flow.matches_field(key)))
}

/// The allow rules that are this subject's own.
pub fn allows(layers: &Layers) -> impl Iterator<Item = &Rule> {
    layers.rules().filter(|rule| rule.verb == Verb::Allow && !rule.patterns.is_empty())
}

pub struct Subject {
    pub solver: Solver,
    checker: Checker,
    /// One flag word from each class that the rules tell apart.
    pub words: Vec<u32>,
}

impl Subject {
    fn new(layers: &Arc<Layers>) -> Self {
        let tests = HashSet::<_>::from_iter(layers.rules().map(|rule| rule.flags));
        let bits = tests.iter().fold(flags::WRITING, |bits, test| bits | test.mask);
        let mut seen = HashSet::new();
        let is_new =
            |&word: &u32| seen.insert(Vec::from_iter(tests.iter().map(|it| it.holds_for_open(word))));
        let words = varek_solver::flag_words(bits).filter(is_new).collect();
        Self { solver: Solver::new(layers.clone()), checker: Checker::new(layers.clone()), words }
    }

    /// Fills in the program of a sub-agent that names none.
    fn decide(&self, call: &mut Call) -> Result<Finding, String> {
        Ok(match call {
            Call::Open { path, word: Some(flags) } => self.ask(&Question::Open { path, flags: *flags }).0,
            Call::Open { path, word: None } => self.open_anyhow(path),
            Call::Connect(probe) => self.ask(&probe.question()).0,
            Call::Launch { path, subagent } => {
                let argv = std::slice::from_ref(path);
                let (finding, rule) = self.ask(&Question::Exec { path, argv, first: false });
                let started = rule.and_then(|rule| rule.options.subagent.as_ref());
                match subagent {
                    Some(name) if finding.verdict == Verdict::Satisfied && started != Some(name) => Finding {
                        rule: finding.rule,
                        ..Finding::unknown(format!("the rule that decides it has no `subagent={name}`"))
                    },
                    _ => finding,
                }
            }
            Call::SubAgent(name) => {
                *call = Call::Launch { path: self.program_of(name)?, subagent: Some(name.clone()) };
                self.decide(call)?
            }
            Call::Mcp { url, method, name } => {
                let object = Probe::Mcp(mcp_object(url, method, name.as_deref().unwrap_or_default()));
                let host = self.ask(&object.connection().ok_or("the URL names no host")?.question()).0;
                match host.verdict {
                    Verdict::Satisfied => self.ask(&object.question()).0,
                    _ => Finding { why: "its host is not allowed".into(), ..host },
                }
            }
            // Nothing is matched here, so there is nothing to certify; each request that carries it is.
            Call::Credential(name) => {
                let carries =
                    |rule: &&Rule| rule.options.credential.as_ref().is_some_and(|it| it.name == *name);
                let rule = allows(self.solver.layers()).find(carries).ok_or("no allow rule carries it")?;
                Finding {
                    verdict: Verdict::Satisfied,
                    rule: Some(rule.origin.clone()),
                    ..Finding::unknown("")
                }
            }
        })
    }

    fn ask(&self, question: &Question) -> (Finding, Option<&Rule>) {
        let ruling = self.solver.decide(question);
        if ruling.verdict == Verdict::Satisfied
            && let Err(rejected) = self.checker.check(question, &ruling.certificate)
        {
            return (Finding::unknown(format!("its certificate was refused: {rejected}")), None);
        }
        let rule = ruling.rule.and_then(|id| self.solver.layers().rule(id));
        let finding = Finding::unknown(if rule.is_none() { "no rule allows it" } else { "" });
        (Finding { verdict: ruling.verdict, rule: rule.map(|rule| rule.origin.clone()), ..finding }, rule)
    }

    /// The verdict that every flag word has, or else UNKNOWN.
    fn open_anyhow(&self, path: &[u8]) -> Finding {
        let ask = |flags| self.ask(&Question::Open { path, flags }).0;
        let read = ask(0);
        match self.words.iter().skip(1).map(|&word| ask(word)).find(|other| other.verdict != read.verdict) {
            None => read,
            Some(other) => Finding {
                rule: other.rule.or(read.rule),
                ..Finding::unknown(format!(
                    "a read is {} and some other open {}; say which with `open=`",
                    read.verdict, other.verdict
                ))
            },
        }
    }

    fn program_of(&self, name: &str) -> Result<Vec<u8>, String> {
        let starts = |rule: &&Rule| rule.kind == Kind::Exec && rule.options.subagent.as_deref() == Some(name);
        match &Vec::from_iter(allows(self.solver.layers()).filter(starts).map(|it| &it.patterns[0].0[..]))[..]
        {
            [] => Err(format!("no rule starts a sub-agent `{name}`")),
            [[Token::Literal(path)]] => Ok(path.clone()),
            _ => Err("its rule names no single program; say which with `exec=`".into()),
        }
    }
}
