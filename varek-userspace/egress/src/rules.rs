//! Deciding and certifying, for each subject.

use std::collections::BTreeSet;
use std::sync::Arc;

use varek_checker::{Call, Certificate, Certified, Checker};
use varek_evidence::Reason;
use varek_policy::{CredentialUse, HostName, Kind, Layers, Proxy, Question, Role, Rule, Verb, Verdict};
use varek_solver::Solver;

use crate::refusal::Refusal;
use crate::{Outcome, Subject};

pub struct Rules {
    subjects: Vec<(Judge, Option<Judge>)>,
    /// Every name that a rule spells out.
    pub exact_names: BTreeSet<String>,
    /// Those whose addresses outlast failed lookups: no rule allows them, or a block would allow what they deny.
    pub kept_names: BTreeSet<String>,
    /// Those that some rule denies or asks about, though another may allow them.
    pub names_in_denies: BTreeSet<String>,
    /// A port from each range that the rules tell apart.
    pub ports: BTreeSet<u16>,
}

struct Judge {
    solver: Solver,
    checker: Checker,
}

/// What a subject's layers say, and whether the call may go on.
pub struct Judgement<C> {
    pub outcome: Outcome,
    pub rule: Option<(u32, u32)>,
    pub permit: Result<Permit<C>, Refusal>,
}

pub struct Permit<C> {
    pub certified: Certified<C>,
    /// In a dry run, the refusal that was not enforced.
    pub waived: Option<Refusal>,
    /// The refusal that stands until the call is approved.
    pub asks: Option<Refusal>,
    /// One for each of the call's questions.
    pub certificates: Vec<Certificate>,
    layers: Arc<Layers>,
}

impl<C> Permit<C> {
    /// Whether a rule that asks about addresses stops it.
    pub fn asks_by_address(&self) -> bool {
        let steps =
            self.certificates.iter().flat_map(|certificate| self.layers.0.iter().zip(&certificate.steps));
        let mut rules = steps.filter_map(|(layer, step)| layer.rules.get(step.as_ref()?.rule as usize));
        rules.any(|rule| rule.options.ask && rule.kind == Kind::Address)
    }

    /// The one that the policy's deciding rule carries.
    pub fn credential(&self) -> Option<&CredentialUse> {
        let (_, rule) = self.rules().find(|(role, _)| *role == Role::Policy && self.waived.is_none())?;
        rule.options.credential.as_ref()
    }

    /// The rule by which each layer allows the first question.
    pub fn rules(&self) -> impl Iterator<Item = (Role, &Rule)> {
        let steps = self.layers.0.iter().zip(&self.certificates[0].steps);
        steps.filter_map(|(layer, step)| Some((layer.role, layer.rules.get(step.as_ref()?.rule as usize)?)))
    }
}

impl Rules {
    pub fn new(subjects: Vec<Subject>, proxy: Option<&Proxy>) -> Self {
        let exact_names: BTreeSet<_> =
            subjects.iter().flat_map(|subject| subject.layers.exact_names()).map(String::from).collect();
        let (mut kept_names, mut names_in_denies) = (exact_names.clone(), BTreeSet::new());
        for rule in subjects.iter().flat_map(|subject| subject.layers.rules()) {
            let Some(name) = rule.exact_name() else { continue };
            if rule.may_allow() {
                kept_names.remove(name);
            }
            if rule.verb == Verb::Deny {
                names_in_denies.insert(name.to_owned());
            }
        }
        let ahead = subjects.iter().flat_map(|subject| subject.layers.names_denied_ahead_of_numbers());
        kept_names.extend(ahead.map(String::from));
        let judges = |subject: Subject| (Judge::new(subject.layers), subject.enforced.map(Judge::new));
        let subjects = Vec::from_iter(subjects.into_iter().map(judges));
        let proxied = proxy.map_or(&[][..], |proxy| &proxy.ports);
        let ranges = subjects.iter().flat_map(|(judge, _)| judge.checker.port_ranges(proxied)).flatten();
        let ports = ranges.map(|ports| 1.max(*ports.start())).collect();
        Self { subjects, exact_names, kept_names, names_in_denies, ports }
    }

    pub fn subjects(&self) -> std::ops::Range<usize> {
        0..self.subjects.len()
    }

    pub fn has_asks(&self) -> bool {
        self.subjects.iter().any(|(judge, _)| judge.solver.approved().is_some())
    }

    pub fn layers(&self, subject: usize) -> Option<&Layers> {
        self.subjects.get(subject).map(|(judge, _)| &**judge.solver.layers())
    }

    /// The agent's ceilings alone, if it has any.
    pub fn ceilings(&self) -> Option<Arc<Checker>> {
        let layers = self.layers(0)?.0.iter().filter(|layer| layer.role == Role::Ceiling);
        let layers = Vec::from_iter(layers.cloned());
        (!layers.is_empty()).then(|| Checker::new(Layers(layers).into()).into())
    }

    pub fn judge<C: Call + Clone>(&self, subject: usize, call: C) -> Judgement<C> {
        let Some((judge, enforced)) = self.subjects.get(subject) else {
            return Judgement::refused(Refusal::new(Reason::DefaultDenyUnknown, "the caller has no rules"));
        };
        let Some(enforced) = enforced else { return judge.judge(call) };
        let mut judgement = certify(&judge.solver, &judge.checker, call.clone());
        if let Err(refusal) = judgement.permit {
            judgement.permit =
                enforced.judge(call).permit.map(|permit| Permit { waived: Some(refusal), ..permit });
        }
        judgement
    }

    /// The names and suffixes that the run's authority has to vouch for; `None` if that is every name.
    pub fn inspected_names(&self, proxy: &Proxy) -> Option<BTreeSet<String>> {
        if !proxy.only.is_empty() {
            return Some(proxy.only.iter().cloned().collect());
        }
        if self.subjects.iter().any(|(_, enforced)| enforced.is_some()) {
            return None;
        }
        let layers = self.subjects.iter().flat_map(|(judge, _)| &judge.solver.layers().0);
        let own = layers.filter(|layer| layer.role == Role::Policy).flat_map(|layer| &layer.rules);
        own.filter(|rule| rule.kind == Kind::Name && rule.may_allow() && !rule.patterns.is_empty())
            .map(|rule| match rule.options.host.as_ref()? {
                HostName::Exact(name) | HostName::Wildcard { suffix: name, .. } => Some(name.clone()),
            })
            .filter(|name| name.as_ref().is_none_or(|name| proxy.inspects(name)))
            .collect()
    }
}

impl<C> Judgement<C> {
    pub fn refused(refusal: Refusal) -> Self {
        Self { outcome: Outcome::Unsatisfied, rule: None, permit: Err(refusal) }
    }
}

impl Judge {
    fn new(layers: Layers) -> Self {
        let layers = Arc::new(layers);
        Self { solver: Solver::new(layers.clone()), checker: Checker::new(layers) }
    }

    fn judge<C: Call + Clone>(&self, call: C) -> Judgement<C> {
        let Some(approved) = self.solver.approved() else {
            return certify(&self.solver, &self.checker, call);
        };
        match certify(&self.solver, &self.checker, call.clone()) {
            Judgement { outcome, rule, permit: Err(asks) } if asks.reason == Reason::ApprovalNeeded => {
                match certify(approved, self.checker.approved(), call) {
                    Judgement { permit: Ok(permit), .. } => {
                        Judgement { outcome, rule, permit: Ok(Permit { asks: Some(asks), ..permit }) }
                    }
                    refused => refused,
                }
            }
            judgement => judgement,
        }
    }
}

fn certify<C: Call>(solver: &Solver, checker: &Checker, call: C) -> Judgement<C> {
    let (layers, mut certificates, mut deciding) = (solver.layers(), Vec::new(), None);
    for question in call.questions() {
        let ruling = solver.decide(&question);
        let rule = ruling.rule.map(|id| (id.layer, id.index));
        let outcome = match ruling.verdict {
            Verdict::Satisfied => {
                deciding = deciding.or(rule);
                certificates.push(ruling.certificate);
                continue;
            }
            _ if !ruling.asks() && solver.is_outside_plan(&question) => {
                let refusal = format!("no step of the plan covers {}", object(&question));
                let permit = Err(Refusal::new(Reason::OutsidePlan, refusal));
                return Judgement { outcome: Outcome::Satisfied, rule: None, permit };
            }
            Verdict::Unknown => Outcome::Unknown,
            Verdict::Unsatisfied => Outcome::Unsatisfied,
        };
        let by = ruling.rule.and_then(|id| Some((layers.0.get(id.layer as usize)?.role, layers.rule(id)?)));
        return Judgement { outcome, rule, permit: Err(refusal(&question, by)) };
    }
    let permit = match checker.certify(call, &certificates) {
        Ok(certified) => {
            Ok(Permit { certified, waived: None, asks: None, certificates, layers: layers.clone() })
        }
        Err(rejected) => Err(Refusal::new(Reason::CertificateRefused, rejected.to_string())),
    };
    Judgement { outcome: Outcome::Satisfied, rule: deciding, permit }
}

fn object(question: &Question) -> String {
    match *question {
        Question::Host { name, port } => format!("{name}:{port}"),
        Question::Dial { address, .. } => format!("the address {address}"),
        Question::Request { object } | Question::Mcp { object } => String::from_utf8_lossy(object).into(),
        _ => "this".into(),
    }
}

fn refusal(question: &Question, by: Option<(Role, &Rule)>) -> Refusal {
    let object = object(question);
    match by {
        Some((_, rule)) if rule.options.ask => {
            Refusal::new(Reason::ApprovalNeeded, format!("{object} needs an approval under {}", cite(rule)))
        }
        Some((_, rule)) if rule.verb == Verb::Deny => {
            Refusal::new(Reason::PolicyMatch, format!("{object} is denied by {}", cite(rule)))
        }
        _ => Refusal::new(Reason::DefaultDenyUnknown, format!("no rule allows {object}")),
    }
}

pub fn cite(rule: &Rule) -> String {
    format!("the rule `{}`", varek_policy::cite(&rule.origin))
}

#[test]
fn a_name_that_is_denied_ahead_of_a_block_is_kept_though_it_is_also_allowed() {
    let kept = |last: &str| {
        let text = format!("deny host a.test:80\nallow host a.test:443\nallow host {last}");
        let layers = Layers(vec![varek_policy::parse_layer(Role::Policy, "test", text.as_bytes()).unwrap()]);
        Rules::new(vec![Subject { layers, enforced: None }], None).kept_names.contains("a.test")
    };
    assert_eq!([kept("192.0.2.0/24"), kept("b.test")], [true, false]);
}
