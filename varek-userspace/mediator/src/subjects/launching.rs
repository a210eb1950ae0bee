//! The launch that starts a sub-agent: what it must satisfy, and the change of actor at its exec stop.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use varek_common::Action;
use varek_common::run::MAX_SUBAGENT_LAUNCHES;
use varek_evidence::{Reason, display_safe};
use varek_policy::{Question, Rule, SubAgent, Token};

use super::environment::code_in;
use super::{Actor, Subjects};
use crate::claim::Claim;
use crate::launch::Stage;
use crate::request::{Request, lock};

const MAX_DEPTH: usize = 32;
/// How many different reasons for a refusal the run's summary gives.
const MAX_NOTES: usize = 8;

/// A sub-agent whose launch has been decided.
#[derive(Clone)]
pub struct Starting {
    actor: Arc<Actor>,
    name: String,
    /// Which of the launch's stages its rule decided.
    pub stage: usize,
}

impl Starting {
    pub fn link(&self) -> Option<&str> {
        self.actor.obo.last().map(String::as_str)
    }

    fn is_confined(&self) -> bool {
        self.actor.party == self.actor.number
    }
}

impl Request<'_> {
    /// The sub-agent, if any, that an allowed launch starts. `rules` decided its stages; a script comes before its
    /// interpreter.
    pub fn sub_agent<'r>(
        &self,
        stages: &[Stage],
        claims: &[Claim],
        rules: impl Iterator<Item = Option<&'r Rule>>,
        environment: u64,
    ) -> Result<Option<Starting>> {
        let Some(subjects) = &self.run.subjects else { return Ok(None) };
        let mut named = rules.take(stages.len()).enumerate().filter_map(|(stage, rule)| {
            let name = rule?.options.subagent.as_ref()?;
            Some((stage, rule?, subjects.declared.iter().find(|declared| declared.name == *name)?))
        });
        let Some((stage, rule, declared)) = named.next() else { return Ok(None) };
        let obstacle = if self.actor.obo.len() >= MAX_DEPTH {
            Some(format!("sub-agents nest {MAX_DEPTH} deep at most"))
        } else if declared.confined {
            let environment = self.read_strings(environment)?;
            let in_environment = code_in(environment.iter().map(Vec::as_slice), &subjects.environment);
            in_environment.or_else(|| self.obstacle_to_confining(declared, rule, &stages[stage..]))
        } else {
            None
        };
        let actor = obstacle.map_or_else(|| subjects.beget(&self.actor, declared), Err).map_err(|why| {
            self.note_refusal(&declared.name, &why);
            self.refuse(&claims[stage], Reason::SubagentRefused)
        })?;
        Ok(Some(Starting { actor, name: declared.name.clone(), stage }))
    }

    fn obstacle_to_confining(&self, declared: &SubAgent, rule: &Rule, stages: &[Stage]) -> Option<String> {
        let Stage { file, given_name, .. } = &stages[0];
        let as_in_rule = [Token::Literal(given_name.clone())];
        let is_steady =
            given_name == file.name.text() || rule.patterns.iter().any(|pattern| pattern.0 == as_in_rule);
        let wanted = declared.server.as_ref().and_then(|server| server.sha256.as_ref());
        if self.actor.party != 0 {
            Some("its launcher is confined, and keeps its own rules".into())
        } else if stages.len() > 1 && !is_steady {
            // The interpreter opens that name later, and by then a link in it could lead to another script.
            Some(format!("a confined script must be launched as {}", display_safe(file.name.text())))
        } else if wanted.is_some_and(|wanted| self.sha256(file.fd.as_fd()).as_ref() != Some(wanted)) {
            Some("its file does not have the digest that `sha256=` gives".into())
        } else {
            None
        }
    }

    /// At the exec stop, where the process has one thread and has run nothing: whether it has become the sub-agent.
    pub fn settle(&self, starting: &Starting) -> bool {
        let Some(subjects) = &self.run.subjects else { return false };
        // Another thread may have changed the environment since we read it.
        let recheck = || match self.caller.contents("environ") {
            Ok(entries) => code_in(entries.split(|&byte| byte == 0), &subjects.environment),
            Err(errno) => Some(format!("its environment cannot be read: {errno}")),
        };
        let obstacle = starting.is_confined().then(recheck).flatten();
        let settle = || subjects.nursery.settle(self.call.tid, &starting.name, &starting.actor);
        match obstacle.map_or_else(settle, Err) {
            Ok(()) => lock(&subjects.lineage).change(self.call.tid, starting.actor.clone()),
            Err(why) => {
                self.note_refusal(&starting.name, &why);
                return false;
            }
        }
        true
    }

    /// For a confined sub-agent that could not enter a Landlock domain, and is killed.
    pub fn refuse_unfenced(&self, errno: Errno) {
        let name = self.actor.obo.last().and_then(|link| link.split([':', '#']).nth(1)).unwrap_or_default();
        self.note_refusal(name, &format!("it could not be given a Landlock domain of its own ({errno})"));
        let program = self.caller.open("exe", OFlag::O_PATH).and_then(|fd| self.run.view.object(fd, None));
        let path = program.as_ref().map_or(&[][..], |program| program.name.text());
        let question = Question::Exec { path, argv: &[], first: false };
        self.refuse(&Claim::new(Action::Exec, path, path, question), Reason::SubagentRefused);
    }

    fn note_refusal(&self, name: &str, why: &str) {
        let refusals = &mut lock(&self.run.notes).subagents_refused;
        if refusals.len() < MAX_NOTES {
            refusals.insert(format!("the sub-agent `{name}` was not started: {why}"));
        }
    }
}

impl Subjects {
    fn beget(&self, launcher: &Actor, declared: &SubAgent) -> std::result::Result<Arc<Actor>, String> {
        let next = |count| (count < MAX_SUBAGENT_LAUNCHES).then_some(count + 1);
        let number = 1 + self
            .launched
            .fetch_update(SeqCst, SeqCst, next)
            .map_err(|most| format!("one run may launch sub-agents {most} times at most"))?;
        let mut confined = self.declared.iter().filter(|other| other.confined);
        let (subject, party) = match confined.position(|other| other.name == declared.name) {
            Some(index) => (index as u32 + 1, number),
            None => (launcher.subject, launcher.party),
        };
        let obo = [&launcher.obo[..], &[format!("subagent:{}#{number}", declared.name)]].concat();
        Ok(Arc::new(Actor { number, subject, party, obo }))
    }
}
