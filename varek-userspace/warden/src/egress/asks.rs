//! Taking the proxy's calls that an `ask` rule stops to the run's office.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread;

use varek_authority::{Caller, Office, Query, Settled};
use varek_egress::Answer;
use varek_evidence::Reason;
use varek_evidence::approval::Approval;

use super::records;
use crate::lock;
use crate::scribe::Scribe;

pub struct Asks {
    office: Arc<Office>,
    scribe: Arc<Scribe>,
    /// Those that the proxy still cares about, each with its approval once it has one.
    open: Mutex<HashMap<u64, Option<Approval>>>,
}

impl Asks {
    pub fn new(office: Arc<Office>, scribe: Arc<Scribe>) -> Arc<Self> {
        Arc::new(Self { office, scribe, open: Mutex::default() })
    }

    /// Calls `answer` from a thread of its own, unless the call is given up or the rules change first.
    pub fn put(
        self: &Arc<Self>,
        number: u64,
        told: &varek_egress::Decision,
        answer: impl Fn(Answer) + Clone + Send + 'static,
    ) {
        let refused = |reason: Reason| Answer::Refused(reason.name().into());
        let desk = self.scribe.desk();
        let (rules, mut calls) =
            (desk.rules.clone(), Vec::from_iter(records::asked(&desk, told).into_iter().flatten()));
        calls.dedup();
        let actor = desk.subjects.actor(told.caller.tag as u32);
        drop(desk);
        if calls.is_empty() {
            return answer(refused(Reason::ApprovalNeeded));
        }
        let subagents = actor.map(|actor| actor.obo.to_vec()).unwrap_or_default();
        let query = Query { subject: told.caller.subject as u32, subagents, calls };
        lock(&self.open).insert(number, None);
        let (asks, pid, own_answer) = (self.clone(), told.caller.pid, answer.clone());
        let life = move || {
            let is_wanted = || lock(&asks.open).contains_key(&number);
            while is_wanted() && Arc::ptr_eq(&rules, &asks.scribe.desk().rules) {
                match asks.office.settle(Caller { pid, call: number }, &query, || None) {
                    Settled::Approved(approval) => {
                        lock(&asks.open).entry(number).and_modify(|held| *held = Some(approval));
                        return own_answer(Answer::Approved);
                    }
                    Settled::Refused(reason) => return own_answer(refused(reason)),
                    Settled::Waiting(ask) => {
                        asks.office.wait(ask, is_wanted);
                        if !is_wanted() {
                            asks.office.give_up(ask);
                        }
                    }
                }
            }
        };
        if thread::Builder::new().name("varek-ask".into()).spawn(life).is_err() {
            answer(refused(Reason::ApprovalLimit));
        }
    }

    /// Forgets a call, and gives up its approval.
    pub fn end(&self, number: u64) -> Option<Approval> {
        lock(&self.open).remove(&number)?
    }

    pub fn end_all(&self) {
        lock(&self.open).clear();
    }
}
