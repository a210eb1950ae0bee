//! Operations that repeat others, or run them on other threads. A repeated one gives a tally, in JSON.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Mutex;
use std::thread::{self, JoinHandle};

use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

use crate::words::parse;
use crate::{Outcome, answer, done, spell};

/// How often each answer was given.
#[derive(Default)]
pub struct Tally(BTreeMap<String, usize>);

static BEGUN: Mutex<Vec<JoinHandle<String>>> = Mutex::new(Vec::new());

pub fn perform(words: &[&str]) -> Outcome {
    Ok(Some(match *words {
        // Each thread does the operations, which `;` separates, in turn.
        ["repeat", threads, times, ref operations @ ..] => {
            let operations: Vec<_> = operations.split(|&word| word == ";").collect();
            let attempt = |_, turn: usize| {
                let operation = operations[turn % operations.len()];
                format!("{} -> {}", operation.join(" "), answer(operation))
            };
            on_threads(parse(threads)?, parse::<usize>(times)? * operations.len(), attempt).to_json()
        }
        // Opens the files `0` to `files - 1`, round and round.
        ["burst", threads, times, files] => {
            let (times, files): (usize, usize) = (parse(times)?, parse(files)?);
            let attempt =
                |thread, turn| spell(File::open(format!("{}", (thread * times + turn) % files)).map(done));
            on_threads(parse(threads)?, times, attempt).to_json()
        }
        ["one-cpu"] => {
            let mut only = CpuSet::new();
            only.set(sched_getcpu()?)?;
            done(sched_setaffinity(Pid::from_raw(0), &only)?)
        }
        ["idle-threads", count] => {
            done(Vec::from_iter((0..parse(count)?).map(|_: usize| thread::spawn(thread::park))))
        }
        ["begin", ref operation @ ..] => {
            let line = operation.join(" ");
            let thread = thread::spawn(move || answer(&line.split(' ').collect::<Vec<_>>()));
            BEGUN.lock().unwrap().push(thread);
            String::new()
        }
        // The answer of the latest `begin`.
        ["join"] => {
            let thread = BEGUN.lock().unwrap().pop().expect("an operation was begun");
            thread.join().expect("operations do not panic")
        }
        _ => return Ok(None),
    }))
}

impl Tally {
    pub fn add(&mut self, answer: String, times: usize) {
        *self.0.entry(answer).or_default() += times;
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(&self.0).expect("a map with string keys is JSON")
    }
}

fn on_threads(threads: usize, times: usize, attempt: impl Fn(usize, usize) -> String + Sync) -> Tally {
    let total = Mutex::new(Tally::default());
    thread::scope(|scope| {
        for thread in 0..threads {
            let (total, attempt) = (&total, &attempt);
            scope.spawn(move || {
                let mut own = Tally::default();
                (0..times).for_each(|turn| own.add(attempt(thread, turn), 1));
                own.0.into_iter().for_each(|(answer, times)| total.lock().unwrap().add(answer, times));
            });
        }
    });
    total.into_inner().unwrap()
}
