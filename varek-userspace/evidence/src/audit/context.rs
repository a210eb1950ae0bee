//! What an allowed record must agree with besides the rules: resolutions, launches, credentials and the plan's gate.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use varek_common::Action;
use varek_policy::{HostName, Kind, Question, Role, Rule};

use crate::{DecisionRecord, Event, MARK, Policy, display_safe};

/// Bounds the audit's memory, far above what budgets let a run reach.
const MAX_REMEMBERED: usize = 1 << 20;

#[derive(Default)]
pub struct Context {
    /// Each name's addresses now, and before: a connect may be recorded just after a refresh.
    resolved: HashMap<String, [HashSet<IpAddr>; 2]>,
    /// Each link of `obo`, with the chain of its launcher.
    launched: HashMap<String, Vec<String>>,
    /// New names looked up, by the line of their wildcard.
    new_names: HashMap<u64, u64>,
    /// Whether every gate so far let the plan pass.
    gates_passed: Option<bool>,
}

impl Context {
    pub fn event(&mut self, event: &Event, policy: &Policy) -> Result<(), String> {
        match &*event.name {
            "resolution" => {
                let addresses = event.fields["addresses"].as_array().into_iter().flatten();
                let now = addresses.filter_map(|address| address.as_str()?.parse().ok()).collect();
                let known = self.resolved.entry(event.text("name").unwrap_or_default().into()).or_default();
                known[1] = std::mem::replace(&mut known[0], now);
            }
            "dns_question" if event.fields["new"] == true && event.fields["upstream"] == true => {
                return event.number("policy_line").map_or(Ok(()), |line| self.spend(line, policy));
            }
            "policy_reloaded" => self.new_names.clear(),
            "plan_gate" => {
                *self.gates_passed.get_or_insert(true) &= event.text("verdict") == Some("SATISFIED")
            }
            "plan_step"
                if event.text("decision").is_some_and(|word| !matches!(word, "SATISFIED" | "ALLOW")) =>
            {
                self.gates_passed = Some(false);
            }
            _ => {}
        }
        match self.resolved.len() + self.launched.len() + self.new_names.len() > MAX_REMEMBERED {
            true => Err(format!("the stream has more than {MAX_REMEMBERED} names and sub-agents")),
            false => Ok(()),
        }
    }

    /// Events name only a line, so rules of several files that share its number pool their budgets.
    fn spend(&mut self, line: u64, policy: &Policy) -> Result<(), String> {
        let all = [&policy.layers]
            .into_iter()
            .chain(&policy.shadow)
            .chain(policy.confined.iter().map(|it| &it.layers));
        let own = all.flat_map(|layers| &layers.0).filter(|layer| layer.role != Role::Keystone);
        let rules = own.flat_map(|layer| &layer.rules).filter(|rule| u64::from(rule.origin.line) == line);
        let named = rules.filter(|rule| rule.kind == Kind::Name && !rule.patterns.is_empty());
        let budgets = named.map(|rule| match rule.options.host {
            Some(HostName::Wildcard { names, .. }) => Some(u64::from(names)),
            _ => None,
        });
        let spent = self.new_names.entry(line).or_default();
        *spent += 1;
        match budgets.sum::<Option<u64>>() {
            Some(budget @ 1..) if *spent > budget => {
                Err(format!("line {line} allows {budget} new names, and this is one more"))
            }
            _ => Ok(()),
        }
    }

    pub fn check(
        &mut self,
        record: &DecisionRecord,
        policy: &Policy,
        own_format: bool,
    ) -> Result<(), String> {
        if self.gates_passed == Some(false) {
            return Err("the gate had refused the run's plan".into());
        }
        self.check_candidates(record)?;
        if !own_format {
            return Ok(());
        }
        let is_held = policy.layers.0.iter().any(|layer| layer.role == Role::Plan);
        if (is_held && self.gates_passed.is_none()) || (policy.settings.require_plan && !is_held) {
            return Err("the run was not held to a plan that had passed the gate".into());
        }
        let rule = policy.allowing(record);
        self.check_chain(record, policy, rule)?;
        check_terms(record, rule)
    }

    fn check_candidates(&self, record: &DecisionRecord) -> Result<(), String> {
        let Some(Question::Dial { address, names }) = record.question() else { return Ok(()) };
        let held = |name: &&String| {
            let known = self.resolved.get(*name).into_iter().flatten();
            name.contains(MARK)
                || known.into_iter().any(|addresses| addresses.contains(&address.ip().to_canonical()))
        };
        // The proxy resolves a name itself, and dials what it found.
        match names.iter().find(|name| !held(name)).filter(|_| record.known_action() != Some(Action::Proxy)) {
            Some(name) => Err(format!("no resolution gave that address to {}", display_safe(name))),
            None => Ok(()),
        }
    }

    /// Of any record, a refusal too.
    pub fn check_caller(&self, record: &DecisionRecord) -> Result<(), String> {
        match subagents(record).split_last() {
            Some((last, before)) if self.launched.get(last).is_none_or(|launcher| launcher != before) => {
                Err(format!("no launch started {} beneath that chain", display_safe(last)))
            }
            _ => Ok(()),
        }
    }

    fn check_chain(
        &mut self,
        record: &DecisionRecord,
        policy: &Policy,
        rule: Option<&Rule>,
    ) -> Result<(), String> {
        let chain = subagents(record);
        let number =
            |link: &String| policy.confined.iter().position(|known| Some(&*known.name) == subagent(link));
        if chain.iter().rev().find_map(number).map_or(0, |index| index + 1) != record.subject as usize {
            return Err("it was decided by the rules of another subject than its caller".into());
        }
        let Some(link) = &record.launches else { return Ok(()) };
        let declared = rule.and_then(|rule| rule.options.subagent.as_deref());
        if record.known_action() != Some(Action::Exec) || declared.is_none() || declared != subagent(link) {
            return Err(format!("its rule does not start {}", display_safe(link)));
        }
        self.launched.insert(link.clone(), chain);
        Ok(())
    }
}

fn subagents(record: &DecisionRecord) -> Vec<String> {
    record.obo.iter().skip_while(|link| link.0 != "agent").skip(1).map(|link| link.0.to_string()).collect()
}

/// The name in `subagent:NAME#N`.
pub(crate) fn subagent(link: &str) -> Option<&str> {
    Some(link.strip_prefix("subagent:")?.split_once('#')?.0)
}

fn check_terms(record: &DecisionRecord, rule: Option<&Rule>) -> Result<(), String> {
    let used = rule.and_then(|rule| rule.options.credential.as_ref());
    let fits = match (&record.credential, used) {
        (Some(name), Some(used)) => {
            *name == used.name
                && record.credential_header.as_ref().is_some_and(|header| {
                    used.with_stand_ins().any(|it| header.eq_ignore_ascii_case(&it.header))
                })
        }
        (Some(_), None) => false,
        (None, used) => used.is_none_or(|used| used.optional),
    };
    match record.body_len.zip(rule.and_then(|rule| rule.options.max_body)) {
        _ if !fits => Err("its credential or header is not its rule's".into()),
        Some((length, most)) if length > most => Err(format!("its body is over its rule's {most} bytes")),
        _ => Ok(()),
    }
}
