//! Sub-agents: for whom each thread acts, how that changes at a launch, and what keeps confined ones apart.
//!
//! The tracer sees every fork and every launch, so it knows each thread's [`Actor`] before the thread runs.

mod environment;
#[cfg_attr(not(target_arch = "x86_64"), path = "no_fence.rs")]
mod fence;
mod launching;
mod lineage;
mod privacy;
mod signalling;

use std::sync::atomic::AtomicU32;
use std::sync::{Arc, LazyLock, Mutex};

use varek_policy::SubAgent;

pub use self::fence::Fences;
pub use self::launching::Starting;
use self::lineage::Lineage;
use self::privacy::AbstractNames;
use crate::caller::Caller;
use crate::request::{Policy, Run, lock};
use crate::{Nursery, SubAgents};

static AGENT: LazyLock<Arc<Actor>> = LazyLock::new(Arc::default);

/// The agent, which is the default, or one launch of a sub-agent with all that descends from it.
#[derive(Debug, Default)]
pub struct Actor {
    /// Counts the run's launches of sub-agents, from 1.
    pub number: u32,
    /// Whose layers decide: 0 for the agent's, or a confined sub-agent's number.
    pub subject: u32,
    /// The `number` of the confined launch that it belongs to, or 0. Parties are kept apart.
    pub party: u32,
    /// The sub-agents from the agent down to this one.
    pub obo: Vec<String>,
}

/// Only a run that declares a sub-agent has this.
pub struct Subjects {
    declared: Vec<SubAgent>,
    confined: Vec<Arc<Policy>>,
    nursery: Arc<dyn Nursery>,
    environment: Vec<Vec<u8>>,
    launched: AtomicU32,
    lineage: Mutex<Lineage>,
    abstract_names: Mutex<AbstractNames>,
}

impl Subjects {
    pub fn new(config: SubAgents, declared: Vec<SubAgent>, agent: Caller) -> nix::Result<Self> {
        let policy = |(solver, checker)| Arc::new(Policy { solver, checker });
        let mut lineage = Lineage::default();
        lineage.enter(agent, AGENT.clone())?;
        Ok(Self {
            declared,
            confined: config.confined.into_iter().map(policy).collect(),
            nursery: config.nursery,
            environment: config.environment,
            launched: AtomicU32::new(0),
            lineage: lineage.into(),
            abstract_names: Mutex::default(),
        })
    }
}

impl Run {
    /// For whom a thread acts, and under which rules. `None` for a thread that has ended.
    pub fn standing(&self, tid: u32) -> Option<(Arc<Actor>, Arc<Policy>)> {
        let agents = || lock(&self.policy).clone();
        let Some(subjects) = &self.subjects else { return Some((AGENT.clone(), agents())) };
        let actor = lock(&subjects.lineage).actor(tid)?;
        let policy = match actor.subject.checked_sub(1) {
            Some(index) => subjects.confined.get(index as usize)?.clone(),
            None => agents(),
        };
        Some((actor, policy))
    }

    /// The run's subjects, if any of them is confined.
    pub fn parted(&self) -> Option<&Subjects> {
        self.subjects.as_ref().filter(|subjects| !subjects.confined.is_empty())
    }
}
