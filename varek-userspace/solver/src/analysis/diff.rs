//! Whether a change of policy allows anything new.

use std::sync::Arc;

use varek_common::flags;
use varek_policy::{Kind, Layers, Probe, Question, Verdict};

use super::arguments;
use super::examples::{Example, address, examples, requests};
use crate::index::rules;
use crate::words::FlagClasses;
use crate::{Ruling, Solver, TooBig};

/// Something that the new layers allow and the old ones do not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Widening {
    /// A call that `varek why` can be asked about.
    Call(Probe),
    /// A run's first command, which needs no allow but which a `deny exec` used to stop.
    FirstLaunch { path: Vec<u8>, argv: Vec<Vec<u8>> },
    /// An executable mapping that a `deny exec` used to stop.
    Map { path: Vec<u8> },
}

impl Widening {
    /// The question that shows it.
    pub fn question(&self) -> Question<'_> {
        match self {
            Self::Call(probe) => probe.question(),
            Self::FirstLaunch { path, argv } => Question::Exec { path, argv, first: true },
            Self::Map { path } => Question::Map { path },
        }
    }
}

/// `None` is a proof that `new` allows no call that `old` refuses. A file that may be mapped only because it can no
/// longer be written does not count: that is the point of taking the write away.
///
/// In a [`TooBig`], the layers of `new` are numbered after those of `old`.
pub fn diff(old: &Layers, new: &Layers) -> Result<Option<Widening>, TooBig> {
    let pair = Pair {
        both: Layers([old.0.as_slice(), &new.0].concat()),
        old: Solver::new(Arc::new(old.clone())),
        new: Solver::new(Arc::new(new.clone())),
    };
    // The plainest examples come first.
    let searches: [fn(&Pair) -> Found; 9] = [
        Pair::open_or_lookup,
        |pair| pair.launch(false),
        |pair| pair.call(Kind::Unix, |path| Some(Probe::Unix { path: path.to_vec() })),
        |pair| pair.call(Kind::Address, |key| address(key).map(Probe::Connect)),
        |pair| pair.call(Kind::Listen, |key| address(key).map(Probe::Listen)),
        |pair| pair.call(Kind::Name, host),
        Pair::request,
        |pair| pair.call(Kind::Mcp, |object| Some(Probe::Mcp(String::from_utf8_lossy(object).into()))),
        |pair| pair.launch(true).transpose().or_else(|| pair.map().transpose()).transpose(),
    ];
    searches.iter().find_map(|search| search(&pair).transpose()).transpose()
}

type Found = Result<Option<Widening>, TooBig>;

struct Pair {
    both: Layers,
    old: Solver,
    new: Solver,
}

impl Pair {
    fn widens(&self, question: &Question) -> bool {
        self.new.decide(question).verdict == Verdict::Satisfied
            && self.old.decide(question).verdict != Verdict::Satisfied
    }

    fn first(&self, mut probes: impl Iterator<Item = Probe>) -> Option<Widening> {
        probes.find(|probe| self.widens(&probe.question())).map(Widening::Call)
    }

    fn call(&self, kind: Kind, probe: fn(&[u8]) -> Option<Probe>) -> Found {
        Ok(self.first(examples(&self.both, &[kind])?.0.iter().filter_map(|example| probe(&example.text))))
    }

    fn open_or_lookup(&self) -> Found {
        let (examples, _) = examples(&self.both, &[Kind::Path])?;
        let paths = || examples.iter().map(|example| example.text.clone());
        // A plain read and a shell's `>` are the two opens that people can ask about by name.
        let words = [0, flags::RENAME_TO].into_iter().chain(FlagClasses::new(rules(&self.both))?.examples);
        let opens = words.flat_map(|flags| paths().map(move |path| Probe::Open { path, flags }));
        Ok(self.first(opens.chain(paths().map(|path| Probe::Lookup { path }))))
    }

    fn launch(&self, first: bool) -> Found {
        let (examples, positions) = examples(&self.both, &[Kind::Exec])?;
        for Example { text: path, label } in examples {
            let ids = label.conditions.iter().map(|&effect| positions.effects[effect as usize].rule);
            let conditions: Vec<_> = ids.filter_map(|id| Some((id, self.both.rule(id)?))).collect();
            let widens = |argv: &[Vec<u8>]| self.widens(&Question::Exec { path: &path, argv, first });
            if let Some(argv) =
                arguments::find(&self.both, self.old.layers().0.len(), &conditions, &path, widens)?
            {
                let call = |path, argv| Widening::Call(Probe::Exec { path, argv });
                return Ok(Some(if first { Widening::FirstLaunch { path, argv } } else { call(path, argv) }));
            }
        }
        Ok(None)
    }

    fn map(&self) -> Found {
        let paths =
            examples(&self.both, &[Kind::Path, Kind::Exec])?.0.into_iter().map(|example| example.text);
        let is_stopped = |ruling: Ruling| ruling.verdict == Verdict::Unsatisfied || ruling.asks();
        let mut denied = paths.filter(|path| is_stopped(self.old.decide(&Question::Map { path })));
        Ok(denied.find(|path| self.widens(&Question::Map { path })).map(|path| Widening::Map { path }))
    }

    fn request(&self) -> Found {
        let texts =
            requests(&self.both)?.into_iter().filter_map(|example| String::from_utf8(example.text).ok());
        Ok(self.first(texts.map(Probe::Request)))
    }
}

fn host(text: &[u8]) -> Option<Probe> {
    let (name, port) = str::from_utf8(text).ok()?.split_once(':')?;
    // Only a rule for every port admits a number past the last one.
    Some(Probe::Host { name: name.into(), port: port.parse().unwrap_or(u16::MAX) })
}
