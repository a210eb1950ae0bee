//! Answers one question at a time, from the rules themselves, and says why.

use std::sync::{Arc, OnceLock};

use varek_checker::{Certificate, Step, Witness};
use varek_common::address::Endpoint;
use varek_common::{MAX_PATH, flags};
use varek_policy::{Kind, Layers, MAX_REQUEST, Question, Role, Rule, RuleId, Verb, Verdict};

use crate::beneath::Beneath;
use crate::explore::PATH_KINDS;
use crate::glob;
use crate::index::{Index, Match};
use crate::traffic::Speaks;
use crate::words::{tested_bits, words};

pub struct Solver {
    layers: Arc<Layers>,
    index: Index,
    pub(crate) speaks: Vec<Speaks>,
    beneath: Beneath,
    /// The same layers without the plan's, once a refusal has needed them.
    pub(crate) unheld: OnceLock<Box<Solver>>,
    pub(crate) approved: OnceLock<Option<Box<Solver>>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ruling {
    pub verdict: Verdict,
    /// The deciding rule: of the refusing layer, or for an allow, of the policy layer. UNKNOWN has one only if it
    /// [asks](Self::asks).
    pub rule: Option<RuleId>,
    /// Empty unless the verdict is SATISFIED.
    pub certificate: Certificate,
}

impl Ruling {
    pub(crate) fn bare(verdict: Verdict) -> Self {
        Self { verdict, rule: None, certificate: Certificate::default() }
    }
}

impl Solver {
    pub fn new(layers: Arc<Layers>) -> Self {
        let speaks = layers.0.iter().map(Speaks::of).collect();
        Self {
            index: Index::new(&layers),
            speaks,
            layers,
            beneath: Beneath::default(),
            unheld: OnceLock::new(),
            approved: OnceLock::new(),
        }
    }

    pub fn layers(&self) -> &Arc<Layers> {
        &self.layers
    }

    pub fn decide(&self, question: &Question) -> Ruling {
        self.try_decide(question).unwrap_or(Ruling::bare(Verdict::Unknown))
    }

    /// Whether some open or change of the path that writes is SATISFIED. With `O_PATH`, none does.
    pub fn may_write(&self, path: &[u8]) -> bool {
        self.find(&[Kind::Path], path).is_some_and(|found| found.is_writable(!flags::PATH))
    }

    /// `None` for a question that no rule could allow.
    fn try_decide(&self, question: &Question) -> Option<Ruling> {
        Some(match *question {
            Question::Open { flags, .. } if !flags::decidable(flags) => return None,
            Question::Open { path, flags } => self.find(&[Kind::Path], path)?.open(flags),
            Question::Lookup { path } => self.find(&[Kind::Path], path)?.lookup(),
            Question::Exec { path, argv, first } => {
                self.find(&[Kind::Exec], path)?.launch(first, |rule| arguments_match(rule, argv))
            }
            Question::Map { path } => self.find(&[Kind::Path, Kind::Exec], path)?.map(),
            Question::Unix { path } => self.find(&[Kind::Unix], path)?.reach(Kind::Unix),
            Question::Connect(address) => {
                self.endpoint(Kind::Address, Endpoint::from(address).as_destination())?
            }
            Question::Dial { address, names } => self.dial(address, names)?,
            Question::Host { name, port } => {
                self.find(&[Kind::Name], format!("{name}:{port}").as_bytes())?.reach(Kind::Name)
            }
            Question::Request { object } => self.request(object)?,
            Question::Mcp { object } => self.mcp(object)?,
            Question::Listen(address) => self.endpoint(Kind::Listen, address.into())?,
            Question::GainsNothing { from, to } => self.gains_nothing(from, to)?,
            Question::SameBeneath { one, other } => {
                self.beneath.compare(&self.layers, &self.index, one, other)?
            }
        })
    }

    pub(crate) fn find(&self, kinds: &[Kind], text: &[u8]) -> Option<Found<'_>> {
        let longest = if matches!(kinds, [Kind::Request | Kind::Mcp]) { MAX_REQUEST } else { MAX_PATH };
        (text.len() <= longest && !self.layers.0.is_empty())
            .then(|| Found { layers: &self.layers, matches: self.index.matches(&self.layers, kinds, text) })
    }

    fn endpoint(&self, kind: Kind, endpoint: Endpoint) -> Option<Ruling> {
        let mut found = self.find(&[kind], &endpoint.key())?;
        found.matches.iter_mut().for_each(|found| found.witness = Witness::Plain);
        Some(found.reach(kind))
    }

    /// A refusal names the rule that withholds the gained right from the old name.
    fn gains_nothing(&self, from: &[u8], to: &[u8]) -> Option<Ruling> {
        const NAMED_RIGHTS: [fn(&Found) -> Ruling; 5] = [
            |found| found.lookup(),
            |found| found.map(),
            |found| found.reach(Kind::Unix),
            |found| found.launch(false, worst_arguments),
            |found| found.granted_launch(),
        ];
        let (old, new) = (self.find(PATH_KINDS, from)?, self.find(PATH_KINDS, to)?);
        if old.matches.iter().map(|found| found.id).eq(new.matches.iter().map(|found| found.id)) {
            return Some(Ruling::bare(Verdict::Satisfied));
        }
        let gained = words(old.tested_bits() | new.tested_bits())
            .find(|&word| new.opens(word) && !old.opens(word))
            .map(|word| old.open(word))
            .or_else(|| {
                let held = NAMED_RIGHTS.iter().filter(|right| right(&new).verdict == Verdict::Satisfied);
                held.map(|right| right(&old)).find(|before| before.verdict != Verdict::Satisfied)
            });
        Some(match gained {
            Some(before) => Ruling { verdict: Verdict::Unsatisfied, ..before },
            None => Ruling::bare(Verdict::Satisfied),
        })
    }
}

fn arguments_match(rule: &Rule, argv: &[Vec<u8>]) -> bool {
    let mut wanted = rule.argv.iter().peekable();
    for argument in argv.iter().skip(1) {
        wanted.next_if(|pattern| glob::witness(pattern, argument).is_some());
    }
    wanted.peek().is_none()
}

/// Holds for the exec rules that hold under arguments which meet every deny and no allow.
fn worst_arguments(rule: &Rule) -> bool {
    rule.argv.is_empty() || rule.verb == Verb::Deny
}

fn best_arguments(rule: &Rule) -> bool {
    rule.argv.is_empty() || rule.verb == Verb::Allow
}

/// The rules that match one object.
pub(crate) struct Found<'a> {
    layers: &'a Layers,
    pub matches: Vec<Match<'a>>,
}

impl<'a> Found<'a> {
    fn open(&self, word: u32) -> Ruling {
        self.combine(|layer| self.first_for_open(layer, word), |_| false)
    }

    fn lookup(&self) -> Ruling {
        let first = |layer| self.first(layer, Kind::Path, |rule| rule.flags.holds_for_lookup());
        let plain = self.combine(first, |_| false);
        if plain.verdict == Verdict::Satisfied {
            return plain;
        }
        let Some(word) = words(self.tested_bits()).find(|&word| self.opens(word)) else { return plain };
        let decisive = |found: &&Match| found.rule.verb == Verb::Allow || found.rule.flags.lookup;
        let mut ruling = self
            .combine(|layer| first(layer).filter(decisive).or(self.first_for_open(layer, word)), |_| false);
        ruling.certificate.word = (ruling.verdict == Verdict::Satisfied).then_some(word);
        ruling
    }

    fn launch(&self, first: bool, holds: impl Fn(&Rule) -> bool) -> Ruling {
        self.combine(
            |layer| self.first(layer, Kind::Exec, &holds),
            |layer| first && self.layers.0[layer].role.admits_first_launch(),
        )
    }

    /// [`varek_common::table::Rights::GRANTED_LAUNCH`], which a first launch needs only if its arguments matter.
    fn granted_launch(&self) -> Ruling {
        let first_needs_grant = self.launch(true, worst_arguments).verdict != Verdict::Satisfied;
        self.launch(first_needs_grant, best_arguments)
    }

    fn map(&self) -> Ruling {
        self.combine(|layer| self.first(layer, Kind::Exec, best_arguments), |_| !self.is_writable(u32::MAX))
    }

    fn is_writable(&self, among: u32) -> bool {
        words(self.tested_bits() & among).any(|word| word & flags::WRITING != 0 && self.opens(word))
    }

    fn reach(&self, kind: Kind) -> Ruling {
        self.combine(|layer| self.first(layer, kind, |_| true), |_| false)
    }

    /// The worst of the layers' verdicts, given each one's deciding rule and whether it can do without one.
    pub fn combine<'s>(
        &'s self,
        deciding: impl Fn(u32) -> Option<&'s Match<'a>>,
        needs_no_rule: impl Fn(usize) -> bool,
    ) -> Ruling {
        let (mut ruling, mut asking) = (Ruling::bare(Verdict::Satisfied), None);
        for (number, layer) in (0..).zip(&self.layers.0) {
            let found = deciding(number);
            match found {
                Some(found) if found.rule.verb == Verb::Deny && found.rule.options.ask => {
                    asking = Some(found.id);
                }
                Some(found) if found.rule.verb == Verb::Deny => {
                    return Ruling { rule: Some(found.id), ..Ruling::bare(Verdict::Unsatisfied) };
                }
                Some(found) if layer.role == Role::Policy => ruling.rule = Some(found.id),
                None if !needs_no_rule(number as usize) => ruling.verdict = Verdict::Unknown,
                _ => {}
            }
            let step = found.map(|found| Step { rule: found.id.index, witness: found.witness.clone() });
            ruling.certificate.steps.push(step);
        }
        match (ruling.verdict, asking) {
            (Verdict::Satisfied, None) => ruling,
            (Verdict::Satisfied, rule) => Ruling { rule, ..Ruling::bare(Verdict::Unknown) },
            _ => Ruling::bare(Verdict::Unknown),
        }
    }

    fn opens(&self, word: u32) -> bool {
        (0..self.layers.0.len() as u32)
            .all(|layer| self.first_for_open(layer, word).is_some_and(|found| found.rule.verb == Verb::Allow))
    }

    fn first_for_open(&self, layer: u32, word: u32) -> Option<&Match<'a>> {
        self.first(layer, Kind::Path, |rule| rule.flags.holds_for_open(word))
    }

    pub fn first(&self, layer: u32, kind: Kind, holds: impl Fn(&Rule) -> bool) -> Option<&Match<'a>> {
        self.matches
            .iter()
            .find(|found| found.id.layer == layer && found.rule.kind == kind && holds(found.rule))
    }

    fn tested_bits(&self) -> u32 {
        self.matches.iter().fold(flags::WRITING, |bits, found| bits | tested_bits(&found.rule.flags))
    }
}
