//! Sub-agents: each confined one's rules and table, and what is done when one is launched.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use serde_json::json;
use varek_checker::Checker;
use varek_common::run::Ticket;
use varek_daemon::{Nest, SubAgent};
use varek_mediator::{Actor, SubAgents};
use varek_policy::{Effective, Layers, Placement, Role};
use varek_solver::{Solver, TooBig, place};

use crate::scribe::{Desk, Scribe};
use crate::table::Table;

/// A confined sub-agent's rules.
pub struct Confined {
    pub solver: Arc<Solver>,
    pub checker: Arc<Checker>,
}

pub fn confined(policy: &Effective) -> Vec<Confined> {
    let ready = |layers: &Arc<Layers>| Confined {
        solver: Arc::new(Solver::new(layers.clone())),
        checker: Arc::new(Checker::new(layers.clone())),
    };
    policy.confined.iter().map(|subject| ready(&subject.layers)).collect()
}

/// Each subject's table, the agent's first. None is kept for a run without sub-agents.
pub fn tables(policy: &Effective, agents: &Table, state_dir: &Path) -> Result<Vec<Table>, TooBig> {
    let first = (!policy.settings.subagents.is_empty()).then(|| Ok(agents.clone()));
    let others = policy.confined.iter().map(|subject| Table::obtain(&subject.layers, state_dir));
    first.into_iter().chain(others).collect()
}

/// All subjects run under one filter, which must send the mediator whatever any of them needs it for.
pub fn widen(placement: &mut Placement, policy: &Effective, tables: &[Table]) {
    for ((_, layers), table) in policy.subjects().zip(tables).skip(1) {
        let wanted = place(layers, &policy.settings, Some(&table.compiled)).placement;
        let Placement {
            opens,
            changes,
            lookups,
            probes,
            launches,
            mappings,
            connects,
            binds,
            sends,
            signals,
            renames: _,
        } = wanted;
        let missing: Vec<_> = opens.into_iter().filter(|class| !placement.opens.contains(class)).collect();
        placement.opens.extend(missing);
        placement.changes |= changes;
        placement.lookups |= lookups;
        placement.probes |= probes;
        placement.launches |= launches;
        placement.mappings |= mappings;
        placement.connects |= connects;
        placement.binds |= binds;
        placement.sends |= sends;
        placement.signals |= signals;
    }
}

/// Landlock and the mounts are the whole run's, so they are made from every subject's allows.
pub fn backstop(policy: &Effective) -> Arc<Layers> {
    let mut all = policy.enforced.clone();
    for subject in &policy.confined {
        let layers = Arc::make_mut(&mut all).0.iter_mut().zip(&subject.layers.0);
        for (layer, own) in layers.filter(|(layer, _)| matches!(layer.role, Role::Policy | Role::Plan)) {
            layer.rules.extend_from_slice(&own.rules);
        }
    }
    all
}

/// The sub-agents that a run has launched, for the records that name one only by number or ticket.
#[derive(Default)]
pub struct Roll {
    /// The agent's, once any sub-agent has been launched.
    ticket: Option<Ticket>,
    actors: HashMap<u32, Arc<Actor>>,
}

impl Roll {
    /// `None` for the agent, whose number is 0.
    pub fn actor(&self, number: u32) -> Option<Arc<Actor>> {
        self.actors.get(&number).cloned()
    }

    pub fn holder(&self, ticket: u64) -> Option<Arc<Actor>> {
        self.actor(self.ticket?.subagent_of(Ticket(ticket)))
    }
}

impl Desk {
    /// The solver of the agent, for 0, or of a confined sub-agent.
    pub fn solver(&self, subject: u32) -> &Solver {
        let confined = subject.checked_sub(1).and_then(|index| self.rules.confined.get(index as usize));
        confined.map_or(&self.rules.solver, |confined| &confined.solver)
    }
}

/// Each variable as `NAME=VALUE`.
pub fn environment(variables: &[(OsString, OsString)]) -> Vec<Vec<u8>> {
    variables
        .iter()
        .map(|(name, value)| [name.as_encoded_bytes(), value.as_encoded_bytes()].join(&b'='))
        .collect()
}

pub struct Nursery {
    pub scribe: Arc<Scribe>,
    pub nest: Nest,
    pub ticket: Ticket,
}

impl Nursery {
    /// What the mediator needs, if the run declares any sub-agent.
    pub fn for_mediator(self, environment: Vec<Vec<u8>>) -> Option<SubAgents> {
        let rules = Some(self.scribe.desk().rules.clone()).filter(|rules| rules.has_subagents())?;
        Some(SubAgents {
            confined: rules.confined.iter().map(|it| (it.solver.clone(), it.checker.clone())).collect(),
            nursery: Arc::new(self),
            environment,
        })
    }
}

impl varek_mediator::Nursery for Nursery {
    fn settle(&self, pid: u32, name: &str, actor: &Arc<Actor>) -> Result<(), String> {
        let rules = self.scribe.desk().rules.clone();
        let table = rules.subject_tables.get(actor.subject as usize).map(Table::source);
        let subagent = SubAgent { pid: pid.cast_signed(), number: actor.number, party: actor.party };
        self.scribe.desk().namings.admit(self.ticket, actor).map_err(|error| error.to_string())?;
        let has_cgroup = self.nest.settle(subagent, table.as_ref()).map_err(|error| error.to_string())?;
        let obo = self.scribe.desk().stream.obo(&actor.obo);
        let fields = json!({
            "name": name,
            "number": actor.number,
            "agent_pid": pid,
            "obo": obo,
            "confined": actor.party != 0,
            "cgroup": has_cgroup,
            "table_digest": table.map(|table| table.cells_digest),
        });
        self.scribe.write(|desk| {
            desk.subjects.ticket = Some(self.ticket);
            desk.subjects.actors.insert(actor.number, actor.clone());
            desk.stream.event("subagent_settled", fields)
        });
        Ok(())
    }
}
