//! The table walk, the solver, the checker and a first-match loop give the same answers.

use std::sync::Arc;

use varek_checker::{Certificate, Checker, check_table};
use varek_common::address::Endpoint;
use varek_common::table::{Rights, Table};
use varek_policy::{Layers, Question, Verdict};
use varek_solver::{Compiled, Solver, compile};

use crate::{for_seeds, naive, random};

pub struct Engines {
    pub layers: Arc<Layers>,
    pub solver: Solver,
    pub checker: Checker,
    pub compiled: Compiled,
}

impl Engines {
    pub fn new(layers: impl Into<Arc<Layers>>) -> Self {
        let layers = layers.into();
        let compiled = compile(&layers).unwrap();
        if let Err(rejected) = check_table(&layers, compiled.bytes(), &compiled.certificate) {
            panic!("{rejected}: {layers:?}");
        }
        Self { solver: Solver::new(layers.clone()), checker: Checker::new(layers.clone()), compiled, layers }
    }

    pub fn state(&self, path: &[u8]) -> u32 {
        let mut table = self.compiled.table().unwrap();
        table.walk(table.header().path_start, path).unwrap()
    }

    pub fn rights(&self, path: &[u8]) -> Rights {
        self.compiled.table().unwrap().rights(self.state(path))
    }

    /// What the hooks would answer, or `None` where they would want the mediator's grant.
    fn table_allows(&self, question: Question) -> Option<bool> {
        let mut table = self.compiled.table().unwrap();
        let header = *table.header();
        let mut reaches = |endpoint: Endpoint, right| {
            let state = table.walk(header.address_start, &endpoint.key()).unwrap();
            table.rights(state).include(right)
        };
        Some(match question {
            Question::Open { path, flags } => self.rights(path).include(header.right_to_open(flags)),
            Question::Lookup { path } => self.rights(path).include(Rights::LOOKUP),
            Question::Map { path } => self.rights(path).include(Rights::MAP),
            Question::Unix { path } => self.rights(path).include(Rights::CONNECT),
            Question::Exec { path, first, .. } => {
                let always =
                    self.rights(path).include(if first { Rights::FIRST_LAUNCH } else { Rights::LAUNCH });
                return (always || !self.rights(path).include(Rights::GRANTED_LAUNCH)).then_some(always);
            }
            Question::Connect(to) => reaches(Endpoint::from(to).as_destination(), Rights::CONNECT),
            Question::Listen(on) => reaches(on.into(), Rights::LISTEN),
            Question::GainsNothing { from, to } => self.rights(to).within(self.rights(from)),
            Question::SameBeneath { one, other } => {
                self.state(&[one, b"/"].concat()) == self.state(&[other, b"/"].concat())
            }
            _ => return None,
        })
    }

    /// The solver's verdict, once the table and the checker have borne it out.
    pub fn agreed(&self, question: Question) -> Verdict {
        let ruling = self.solver.decide(&question);
        let allowed = ruling.verdict == Verdict::Satisfied;
        let context = || format!("{question:?} under {:?}", self.layers);
        assert!(self.table_allows(question).is_none_or(|table| table == allowed), "{}", context());
        let certified = self.checker.certify(question, std::slice::from_ref(&ruling.certificate));
        assert_eq!(certified.is_ok(), allowed, "{certified:?}: {}", context());
        if !matches!(question, Question::SameBeneath { .. }) {
            assert_eq!(self.checker.verdict(&question), ruling.verdict, "{}", context());
            assert_eq!(
                ruling.certificate.to_string().parse::<Certificate>().as_ref(),
                Ok(&ruling.certificate)
            );
        }
        if let Some(step) = ruling.certificate.policy_step(&self.layers) {
            assert_eq!(self.checker.check_policy_step(&question, step), Ok(()), "{}", context());
            assert_eq!(ruling.rule.map(|id| id.index), Some(step.rule));
        }
        ruling.verdict
    }
}

/// One question of each sort about a single object.
pub fn questions<'a>(rng: &mut fastrand::Rng, path: &'a [u8], argv: &'a [Vec<u8>]) -> [Question<'a>; 7] {
    [
        Question::Open { path, flags: random::word(rng) },
        Question::Lookup { path },
        Question::Exec { path, argv, first: rng.bool() },
        Question::Map { path },
        Question::Unix { path },
        Question::Connect(random::address(rng)),
        Question::Listen(random::address(rng)),
    ]
}

#[test]
fn all_four_agree_on_every_question_about_one_object() {
    let mut seen = std::collections::HashSet::new();
    for_seeds(300, |rng| {
        let engines = Engines::new(random::layers(rng));
        for _ in 0..30 {
            let (path, argv) = (random::path(rng, &engines.layers), random::argv(rng));
            for (sort, question) in questions(rng, &path, &argv).into_iter().enumerate() {
                let verdict = engines.agreed(question);
                assert_eq!(
                    verdict,
                    naive::verdict(&engines.layers, question),
                    "{question:?} {:?}",
                    engines.layers
                );
                seen.insert((sort, verdict));
            }
        }
    });
    assert_eq!(seen.len(), 7 * 3, "each sort of question should meet each verdict");
}

#[test]
fn renames_get_the_same_answer_with_and_without_a_table() {
    let mut seen = std::collections::HashSet::new();
    for_seeds(300, |rng| {
        let engines = Engines::new(random::layers(rng));
        for _ in 0..20 {
            let (one, other) = (random::path(rng, &engines.layers), random::path(rng, &engines.layers));
            seen.insert(("file", engines.agreed(Question::GainsNothing { from: &one, to: &other })));
            let verdict = engines.agreed(Question::SameBeneath { one: &one, other: &other });
            seen.insert(("folder", verdict));
            if verdict != Verdict::Satisfied {
                continue;
            }
            let (rest, argv) = (random::path(rng, &engines.layers), random::argv(rng));
            let [one, other] =
                [one, other].map(|folder| [&folder, b"/".as_slice(), &rest[rest.len() / 2..]].concat());
            let before = questions(&mut rng.clone(), &one, &argv);
            for (before, after) in before.into_iter().zip(questions(rng, &other, &argv)) {
                for layer in &engines.layers.0 {
                    let alone = Layers(vec![layer.clone()]);
                    assert_eq!(
                        naive::allows(&alone, before),
                        naive::allows(&alone, after),
                        "{before:?} {after:?}"
                    );
                }
            }
        }
    });
    assert_eq!(seen.len(), 4);
}
