//! Repeats the checks behind each approved call.

use std::collections::HashMap;

use varek_checker::Checker;
use varek_common::Action;

use crate::approval::{ANSWERED_EVENT, Answer, Approval, Asked, By, Check, Facts, Principals, policy_digest};
use crate::{DecisionRecord, Event, Policy, PublicKey, to_json};

/// A program, and the scripts that lead to it.
const MOST_PARTS: usize = 6;

#[derive(Default)]
pub struct Approvals {
    key: Option<PublicKey>,
    principals: Principals,
    workspace: String,
    /// Made when a grant first needs it.
    policy: Option<String>,
    answers: HashMap<u64, Answer>,
    /// For each use of an answer or a grant, the caller and the parts of its call so far.
    spent: HashMap<(String, u64), (u32, Vec<Asked>)>,
}

impl Approvals {
    pub fn new(start: &Event, key: Option<PublicKey>) -> Self {
        let behalf = &start.fields["on_behalf_of"];
        let user = behalf["user"]["issuer"].as_str().zip(behalf["user"]["subject"].as_str());
        let uid = start.fields["operator"]["uid"].as_u64().and_then(|uid| uid.try_into().ok());
        let (run, spiffe_id) = (start.text("run").unwrap_or_default(), behalf["agent"]["spiffe_id"].as_str());
        let principals = uid.map(|uid| Principals::new(run, uid, user, spiffe_id)).unwrap_or_default();
        Self {
            key,
            principals,
            workspace: start.text("workspace").unwrap_or_default().into(),
            ..Self::default()
        }
    }

    pub fn event(&mut self, event: &Event) -> Result<(), String> {
        if event.name == "policy_reloaded" {
            self.policy = None;
            self.answers.clear();
        } else if event.name == ANSWERED_EVENT {
            let answer: Answer = serde_json::from_value(event.fields.clone())
                .map_err(|error| format!("the answer is malformed: {error}"))?;
            if self.answers.insert(answer.ask, answer).is_some() {
                return Err("one call was answered twice".into());
            }
        }
        Ok(())
    }

    /// `checker` is that of the record's subject. The certificate itself is checked like any other.
    pub fn check(
        &mut self,
        record: &DecisionRecord,
        checker: &Checker,
        policy: &Policy,
    ) -> Result<(), String> {
        let Some(Approval { by, turn, at_ns }) = &record.approval else { return Ok(()) };
        let asked = || {
            let call = (record.known_action()?, &*record.resolved);
            Asked::new(call, &record.question()?, &record.cert.parse().ok()?, checker)
        };
        let asked = asked().ok_or("it has an approval, and no `ask` rule stopped it")?;
        let links = record.obo.iter().map(|link| &*link.0).filter(|link| link.starts_with("subagent:"));
        let subagents: Vec<String> = links.map(Into::into).collect();
        let spent = turn.checked_sub(1).ok_or("its approval counts no use")?;
        let source = match by {
            By::Operator { answer: number } => {
                let answer = self.answers.get(number).filter(|answer| answer.approves);
                let answer = answer.ok_or("nobody had approved it")?;
                if !answer.covers(&subagents, &asked.shown()) {
                    return Err("the approval was for another call".into());
                } else if spent >= answer.count || *at_ns > answer.until_ns {
                    return Err("its approval had run out".into());
                }
                format!("answer {number}")
            }
            By::Grant { grant, checks, epoch, version } => {
                let facts = Facts {
                    key: self.key.as_ref(),
                    principals: &self.principals,
                    subagents: &subagents,
                    calls: std::slice::from_ref(&asked),
                    workspace: &self.workspace,
                    version: version.as_deref(),
                    policy: self
                        .policy
                        .get_or_insert_with(|| policy_digest(&policy.sha256, policy.deciding(false))),
                    now_ns: *at_ns,
                    epoch: *epoch,
                    // Only the store could tell, and the warden has signed that it asked there.
                    is_revoked: false,
                    spent,
                };
                let fails = |check: &Check| !checks.contains(check) || !grant.passes(*check, &facts);
                if let Some(check) = Check::ALL.iter().find(|check| fails(check)) {
                    return Err(format!("its grant fails the check {}", to_json(check)));
                }
                format!("grant {}", grant.terms.id)
            }
        };
        self.spend((source, *turn), record.pid, asked)
    }

    /// One use has several records only for the two names of a rename or link, or a script and its interpreters.
    fn spend(&mut self, turn: (String, u64), pid: u32, asked: Asked) -> Result<(), String> {
        use Action::{Exec, LinkFrom, LinkTo, RenameFrom, RenameTo};
        let (caller, parts) = self.spent.entry(turn).or_insert((pid, Vec::new()));
        let follows = |last: &Asked| {
            matches!((last.action, asked.action), (RenameFrom, RenameTo) | (LinkFrom, LinkTo) | (Exec, Exec))
        };
        if *caller != pid
            || parts.len() >= MOST_PARTS
            || parts.contains(&asked)
            || !parts.last().is_none_or(follows)
        {
            return Err("that use of its approval was spent already".into());
        }
        parts.push(asked);
        Ok(())
    }
}
