//! Checking one decision.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, OnceLock};

use varek_policy::{Kind, Layer, Layers, Question, Role, Rule, Verb, Verdict};

use crate::matching::{Hit, Index, matches, witnessed};
use crate::residual::{PATH_KINDS, Positions};
use crate::{Certificate, Rejected, Step, words};

const MAX_PATH: usize = 4095;

/// Something to be done only if all of its questions are SATISFIED.
pub trait Call {
    fn questions(&self) -> impl Iterator<Item = Question<'_>>;
}

impl Call for Question<'_> {
    fn questions(&self) -> impl Iterator<Item = Question<'_>> {
        std::iter::once(*self)
    }
}

/// A call whose certificates were accepted. Only [`Checker::certify`] makes one:
///
/// ```
/// # use varek_checker::*;
/// # use varek_policy::Question;
/// fn act(_call: Certified<Question>) {}
/// fn mediate(checker: &Checker, call: Question, proofs: &[Certificate]) {
///     act(checker.certify(call, proofs).unwrap());
/// }
/// ```
///
/// Acting without a certificate does not compile:
///
/// ```compile_fail,E0423
/// # use varek_checker::*;
/// # use varek_policy::Question;
/// fn act(_call: Certified<Question>) {}
/// fn mediate(checker: &Checker, call: Question, proofs: &[Certificate]) {
///     act(Certified(call));
/// }
/// ```
#[derive(Debug)]
pub struct Certified<C>(C);

impl<C> Certified<C> {
    pub fn call(&self) -> &C {
        &self.0
    }

    pub fn into_call(self) -> C {
        self.0
    }
}

pub struct Checker {
    pub(crate) layers: Arc<Layers>,
    pub(crate) index: Index,
    /// For each layer, whether it has a request rule and whether it has an MCP rule.
    pub(crate) speaks: Vec<[bool; 2]>,
    approved: OnceLock<Box<Checker>>,
}

impl Checker {
    pub fn new(layers: Arc<Layers>) -> Self {
        let has = |layer: &Layer| {
            [Kind::Request, Kind::Mcp].map(|kind| layer.rules.iter().any(|rule| rule.kind == kind))
        };
        let speaks = layers.0.iter().map(has).collect();
        Self { index: Index::new(&layers), speaks, layers, approved: OnceLock::new() }
    }

    pub fn layers(&self) -> &Layers {
        &self.layers
    }

    /// The checker for a call that has been approved: to it an `ask` rule is an allow, and to this one a refusal.
    pub fn approved(&self) -> &Self {
        self.approved.get_or_init(|| Box::new(Self::new(Arc::new(self.layers.approved()))))
    }

    /// Accepts a call that has a good certificate for each of its questions, in order, and at least one question.
    pub fn certify<C: Call>(&self, call: C, certificates: &[Certificate]) -> Result<Certified<C>, Rejected> {
        let questions = call.questions().count();
        if questions == 0 || questions != certificates.len() {
            return Err(Rejected::Count { questions, certificates: certificates.len() });
        }
        call.questions().zip(certificates).try_for_each(|(question, proof)| self.check(&question, proof))?;
        Ok(Certified(call))
    }

    /// Checks one certificate.
    pub fn check(&self, question: &Question, certificate: &Certificate) -> Result<(), Rejected> {
        match *question {
            Question::GainsNothing { from, to } => return self.gains_nothing(from, to),
            Question::SameBeneath { one, other } => return self.same_beneath(one, other, certificate),
            _ => {}
        }
        if let Some(traffic) = self.traffic(question) {
            return traffic?.check(certificate);
        }
        let object = self.object(question)?;
        if certificate.steps.len() != self.layers.0.len() {
            return Err(Rejected::Layers);
        }
        if !certificate.word.is_none_or(|word| words::decidable(word) && object.opens(word)) {
            return Err(Rejected::Undecidable);
        }
        let mut steps = certificate.steps.iter().enumerate();
        steps.try_for_each(|(layer, step)| object.check(question, layer, certificate.word, step.as_ref()))
    }

    /// Checks a record that has only `cert_rule` and `cert_witness`. The checker decides the other layers itself.
    pub fn check_policy_step(&self, question: &Question, step: &Step) -> Result<(), Rejected> {
        let own =
            self.layers.0.iter().position(|layer| layer.role == Role::Policy).ok_or(Rejected::Layers)?;
        if let Some(traffic) = self.traffic(question) {
            return traffic?.check_one(own, step);
        }
        let object = self.object(question)?;
        let check = |word| match object
            .layers()
            .find(|&layer| object.decide(question, layer, word).0 != Verdict::Satisfied)
        {
            Some(layer) => Err(Rejected::NotAllowed { layer }),
            None => object.check(question, own, word, Some(step)),
        };
        check(None).or_else(|rejected| {
            object.words_for_lookup(question).find_map(|word| check(Some(word)).ok()).ok_or(rejected)
        })
    }

    /// The checker's own decision. Two folders under different rules may be alike and still be UNKNOWN here: showing
    /// that takes a table.
    pub fn verdict(&self, question: &Question) -> Verdict {
        let verdict = match question {
            Question::GainsNothing { .. } | Question::SameBeneath { .. } => {
                self.check(question, &Certificate::default()).map(|()| Verdict::Satisfied)
            }
            _ => match self.traffic(question) {
                Some(traffic) => traffic.map(|traffic| traffic.verdict()),
                None => self.object(question).map(|object| object.verdict(question)),
            },
        };
        match verdict {
            Ok(verdict) => verdict,
            Err(Rejected::Gains) => Verdict::Unsatisfied,
            Err(_) => Verdict::Unknown,
        }
    }

    fn object<'a>(&'a self, question: &Question<'a>) -> Result<Object<'a>, Rejected> {
        match *question {
            Question::Open { path, flags } if words::decidable(flags) => self.find(&[Kind::Path], path),
            Question::Lookup { path } => self.find(&[Kind::Path], path),
            Question::Exec { path, .. } => self.find(&[Kind::Exec], path),
            Question::Map { path } => self.find(&[Kind::Path, Kind::Exec], path),
            Question::Unix { path } => self.find(&[Kind::Unix], path),
            Question::Connect(address) => self.find(&[Kind::Address], key(destination(address))),
            Question::Listen(address) => self.find(&[Kind::Listen], key(address)),
            _ => Err(Rejected::Undecidable),
        }
    }

    fn find<'a>(&'a self, kinds: &[Kind], text: impl Into<Cow<'a, [u8]>>) -> Result<Object<'a>, Rejected> {
        let text = text.into();
        if text.len() > MAX_PATH || self.layers.0.is_empty() {
            return Err(Rejected::Undecidable);
        }
        Ok(Object { hits: self.index.hits(&self.layers, kinds, &text), layers: &self.layers, text })
    }

    fn gains_nothing(&self, from: &[u8], to: &[u8]) -> Result<(), Rejected> {
        let (old, new) = (self.find(PATH_KINDS, from)?, self.find(PATH_KINDS, to)?);
        let mut words = words::made_of(old.tested_bits() | new.tested_bits());
        let gains = words.any(|word| new.opens(word) && !old.opens(word))
            || new.named_rights().into_iter().zip(old.named_rights()).any(|(new, old)| new && !old);
        if gains { Err(Rejected::Gains) } else { Ok(()) }
    }

    fn same_beneath(&self, one: &[u8], other: &[u8], certificate: &Certificate) -> Result<(), Rejected> {
        if one.len().max(other.len()) > MAX_PATH || self.layers.0.is_empty() {
            return Err(Rejected::Undecidable);
        }
        let folders = [one, other].map(|name| [name, b"/"].concat());
        let alike = match &certificate.table {
            Some(table) => table.equates(&self.layers, &folders[0], &folders[1]),
            None => {
                let mut positions = Positions::new();
                let start = positions.start(&self.index.beneath(&self.layers, &folders), PATH_KINDS, None)?;
                positions.walk(&start, &folders[0]) == positions.walk(&start, &folders[1])
            }
        };
        if alike { Ok(()) } else { Err(Rejected::Unlike) }
    }
}

/// A path or an address key, and the rules that match it.
struct Object<'a> {
    layers: &'a Layers,
    text: Cow<'a, [u8]>,
    hits: Vec<Hit<'a>>,
}

impl Object<'_> {
    fn check(
        &self,
        question: &Question,
        layer: usize,
        word: Option<u32>,
        step: Option<&Step>,
    ) -> Result<(), Rejected> {
        match (self.decide(question, layer, word), step) {
            ((Verdict::Unknown | Verdict::Unsatisfied, _), _) => Err(Rejected::NotAllowed { layer }),
            ((_, None), None) => Ok(()),
            ((_, Some(Hit { index, rule, .. })), Some(step)) if index == step.rule as usize => {
                let shown = rule
                    .patterns
                    .iter()
                    .any(|pattern| witnessed(&step.witness, rule.kind, pattern, &self.text));
                if shown { Ok(()) } else { Err(Rejected::Witness { layer }) }
            }
            _ => Err(Rejected::WrongRule { layer }),
        }
    }

    fn verdict(&self, question: &Question) -> Verdict {
        let word = self.words_for_lookup(question).next();
        self.layers().map(|layer| self.decide(question, layer, word).0).max().unwrap_or(Verdict::Unknown)
    }

    /// One layer's verdict and deciding rule. `word` is that of an open which every layer allows.
    fn decide(&self, question: &Question, layer: usize, word: Option<u32>) -> (Verdict, Option<Hit<'_>>) {
        let open = |word| self.first(layer, Kind::Path, |rule| words::holds_for_open(&rule.flags, word));
        let hit = match *question {
            Question::Open { flags, .. } => open(flags),
            Question::Lookup { .. } => {
                match self.first(layer, Kind::Path, |rule| words::holds_for_lookup(&rule.flags)) {
                    Some(hit) if hit.rule.verb == Verb::Allow || hit.rule.flags.lookup => Some(hit),
                    undecided => word.map_or(undecided, open),
                }
            }
            Question::Exec { argv, .. } => self.first(layer, Kind::Exec, |rule| {
                let mut arguments = argv.iter().skip(1);
                rule.argv.iter().all(|pattern| arguments.any(|argument| matches(pattern, argument)))
            }),
            Question::Map { .. } => self.first_launch_rule(layer, Verb::Allow),
            Question::Unix { .. } => self.first(layer, Kind::Unix, |_| true),
            Question::Connect(_) => self.first(layer, Kind::Address, |_| true),
            Question::Listen(_) => self.first(layer, Kind::Listen, |_| true),
            _ => None,
        };
        let verdict = match (hit, question) {
            (Some(hit), _) => verdict_of(hit.rule),
            (None, Question::Exec { first: true, .. }) if self.admits_first(layer) => Verdict::Satisfied,
            (None, Question::Map { .. }) if !self.writable() => Verdict::Satisfied,
            (None, _) => Verdict::Unknown,
        };
        (verdict, hit)
    }

    /// The rights other than opens that a new name must not add.
    fn named_rights(&self) -> [bool; 5] {
        let path = &*self.text;
        let satisfied = |question| self.verdict(&question) == Verdict::Satisfied;
        let launches = |argv_verb, first| {
            self.layers().all(|layer| match self.first_launch_rule(layer, argv_verb) {
                Some(hit) => hit.rule.verb == Verb::Allow,
                None => first && self.admits_first(layer),
            })
        };
        [
            satisfied(Question::Lookup { path }),
            satisfied(Question::Map { path }),
            satisfied(Question::Unix { path }),
            launches(Verb::Deny, false),
            launches(Verb::Allow, false) || (launches(Verb::Allow, true) && !launches(Verb::Deny, true)),
        ]
    }

    /// The first exec rule, supposing that the `argv` rules with this verb hold and the other `argv` rules do not.
    fn first_launch_rule(&self, layer: usize, argv_verb: Verb) -> Option<Hit<'_>> {
        self.first(layer, Kind::Exec, |rule| rule.argv.is_empty() || rule.verb == argv_verb)
    }

    fn first(&self, layer: usize, kind: Kind, holds: impl Fn(&Rule) -> bool) -> Option<Hit<'_>> {
        self.hits.iter().copied().find(|hit| hit.layer == layer && hit.rule.kind == kind && holds(hit.rule))
    }

    fn opens(&self, word: u32) -> bool {
        self.layers().all(|layer| {
            let hit = self.first(layer, Kind::Path, |rule| words::holds_for_open(&rule.flags, word));
            hit.is_some_and(|hit| hit.rule.verb == Verb::Allow)
        })
    }

    fn writable(&self) -> bool {
        words::made_of(self.tested_bits()).any(|word| word & words::WRITING != 0 && self.opens(word))
    }

    /// The flags of the opens by which a lookup may pass.
    fn words_for_lookup(&self, question: &Question) -> impl Iterator<Item = u32> {
        let is_lookup = matches!(question, Question::Lookup { .. });
        words::made_of(self.tested_bits()).take_while(move |_| is_lookup).filter(|&word| self.opens(word))
    }

    fn tested_bits(&self) -> u32 {
        words::tested_bits(self.hits.iter().map(|hit| &hit.rule.flags))
    }

    fn layers(&self) -> std::ops::Range<usize> {
        0..self.layers.0.len()
    }

    fn admits_first(&self, layer: usize) -> bool {
        matches!(self.layers.0[layer].role, Role::Policy | Role::Plan)
    }
}

pub(crate) fn verdict_of(rule: &Rule) -> Verdict {
    match rule.verb {
        Verb::Allow => Verdict::Satisfied,
        Verb::Deny if rule.options.ask => Verdict::Unknown,
        Verb::Deny => Verdict::Unsatisfied,
    }
}

/// The kernel sends what is addressed to `0.0.0.0` or `::` to loopback.
pub(crate) fn destination(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => (Ipv4Addr::LOCALHOST, address.port()).into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => (Ipv6Addr::LOCALHOST, address.port()).into(),
        _ => address,
    }
}

pub(crate) fn key(address: SocketAddr) -> Vec<u8> {
    let ip = match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    format!("{:032x}{:04x}", ip.to_bits(), address.port()).into_bytes()
}
