//! The calls that wait for a person, and the answers that stand.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use varek_evidence::approval::{Answer, Approval, Asked, By, Shown};
use varek_evidence::{Reason, now_ns};

use crate::{MAX_STANDING, MAX_USES, Query, Settled};

/// In one run. Further calls are refused, so that workers are left for the calls that need no answer.
pub const MAX_WAITING: usize = 64;
/// A signal takes a caller away from its wait. It keeps its number, and its answer, if it is back within this.
const GRACE: Duration = Duration::from_secs(5);

/// What a person says of a waiting call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reply {
    pub ask: u64,
    pub approves: bool,
    pub count: u64,
    pub stands_for: Duration,
    pub whole_rule: bool,
}

/// A waiting call, as `varek pending` shows it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Waiting {
    pub ask: u64,
    pub pid: u32,
    pub subagents: Vec<String>,
    pub calls: Vec<Shown>,
    /// The rules that ask, each with its file and line.
    pub rules: Vec<String>,
    pub until_ns: u64,
}

/// Tells a call that comes back from another that is like it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Caller {
    pub pid: u32,
    /// For a process that can have several such calls under way, which of them.
    pub call: u64,
}

impl From<u32> for Caller {
    fn from(thread: u32) -> Self {
        Self { pid: thread, call: 0 }
    }
}

struct Entry {
    caller: Caller,
    waiting: Waiting,
    query: Query,
    deadline: Instant,
    /// When its caller was last known to want an answer.
    seen: Instant,
    outcome: Option<Settled>,
}

struct Standing {
    answer: Answer,
    query: Query,
    spent: u64,
}

#[derive(Default)]
pub struct Queue {
    entries: Vec<Entry>,
    standing: Vec<Standing>,
    asked: u64,
}

impl Standing {
    fn spend_on(&mut self, query: &Query) -> Option<Settled> {
        let (answer, at_ns) = (&self.answer, now_ns());
        let is_covered = |call: &Asked| answer.covers(&query.subagents, &call.shown());
        // What is shown leaves out arguments and queries, and a repeat must have the same.
        let covers =
            if answer.whole_rule { query.calls.iter().all(is_covered) } else { *query == self.query };
        (covers && self.spent < answer.count && at_ns <= answer.until_ns).then(|| {
            self.spent += 1;
            match answer.approves {
                true => Settled::Approved(Approval {
                    by: By::Operator { answer: answer.ask },
                    turn: self.spent,
                    at_ns,
                }),
                false => Settled::Refused(Reason::ApprovalDenied),
            }
        })
    }
}

impl Queue {
    /// What has become of a call that this thread has brought before, or that a standing answer covers.
    pub fn find(&mut self, caller: Caller, query: &Query) -> Option<Settled> {
        self.forget_the_departed();
        let Some(at) = self.entries.iter().position(|entry| entry.caller == caller && entry.query == *query)
        else {
            return self.standing.iter_mut().rev().find_map(|standing| standing.spend_on(query));
        };
        let entry = &mut self.entries[at];
        if entry.is_open() {
            entry.seen = Instant::now();
            return Some(Settled::Waiting(entry.waiting.ask));
        }
        self.entries.remove(at).outcome.or(Some(Settled::Refused(Reason::ApprovalTimeout)))
    }

    /// `None` if too many wait already.
    pub fn add(
        &mut self,
        caller: Caller,
        query: &Query,
        rules: Vec<String>,
        patience: Duration,
    ) -> Option<Waiting> {
        if self.entries.iter().filter(|entry| entry.is_open()).count() >= MAX_WAITING {
            return None;
        }
        self.asked += 1;
        let waiting = Waiting {
            ask: self.asked,
            pid: caller.pid,
            subagents: query.subagents.clone(),
            calls: query.calls.iter().map(Asked::shown).collect(),
            rules,
            until_ns: now_ns() + patience.as_nanos() as u64,
        };
        let (query, seen) = (query.clone(), Instant::now());
        self.entries.push(Entry {
            caller,
            waiting: waiting.clone(),
            query,
            deadline: seen + patience,
            seen,
            outcome: None,
        });
        Some(waiting)
    }

    /// Notes that the caller is still there, and returns whether it has yet to be answered.
    pub fn attend(&mut self, ask: u64) -> bool {
        self.entries.iter_mut().find(|entry| entry.waiting.ask == ask).is_some_and(|entry| {
            entry.seen = Instant::now();
            entry.is_open()
        })
    }

    pub fn give_up(&mut self, ask: u64) -> Option<Query> {
        let at = self.entries.iter().position(|entry| entry.waiting.ask == ask)?;
        Some(self.entries.remove(at).query)
    }

    pub fn waiting(&mut self) -> Vec<Waiting> {
        self.forget_the_departed();
        self.entries.iter().filter(|entry| entry.is_open()).map(|entry| entry.waiting.clone()).collect()
    }

    /// Answers the call, and then others that wait, as far as the answer goes.
    pub fn answer(&mut self, reply: &Reply, by_uid: u32) -> Result<(Answer, Waiting), String> {
        if !(1..=MAX_USES).contains(&reply.count)
            || reply.stands_for.is_zero()
            || reply.stands_for > MAX_STANDING
        {
            return Err(format!("an answer covers 1 to {MAX_USES} calls, for a day at most"));
        }
        self.forget_the_departed();
        let at = self.entries.iter().position(|entry| entry.waiting.ask == reply.ask && entry.is_open());
        let at = at.ok_or("that call is not waiting: it was answered, ran out of time, or was given up")?;
        let Entry { waiting, query, .. } = &self.entries[at];
        let answer = Answer {
            ask: reply.ask,
            approves: reply.approves,
            by_uid,
            count: reply.count,
            until_ns: now_ns() + reply.stands_for.max(Duration::from_secs(1)).as_nanos() as u64,
            whole_rule: reply.whole_rule,
            subagents: waiting.subagents.clone(),
            calls: waiting.calls.clone(),
        };
        let shown = waiting.clone();
        let mut standing = Standing { answer: answer.clone(), query: query.clone(), spent: 0 };
        for index in [at].into_iter().chain(0..self.entries.len()) {
            let entry = &mut self.entries[index];
            if entry.is_open() {
                entry.outcome = standing.spend_on(&entry.query);
            }
        }
        self.standing.push(standing);
        self.standing.retain(|it| it.spent < it.answer.count && now_ns() <= it.answer.until_ns);
        Ok((answer, shown))
    }

    /// Numbers are not used again, so no answer meant for an old call can meet a new one.
    pub fn clear(&mut self) {
        *self = Self { asked: self.asked, ..Self::default() };
    }

    fn forget_the_departed(&mut self) {
        self.entries.retain(|entry| entry.seen.elapsed() < GRACE);
    }
}

impl Entry {
    fn is_open(&self) -> bool {
        self.outcome.is_none() && Instant::now() < self.deadline
    }
}
