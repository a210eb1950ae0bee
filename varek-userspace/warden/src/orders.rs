//! Carrying out orders inside the warden.

use std::path::PathBuf;
use std::sync::Arc;

use serde_json::json;
use varek_mediator::Mediator;
use varek_policy::{Effective, FlagMatch, Kind, Layer, Layers, Placement, Role, Verb};

use crate::Request;
use crate::control::{Answer, Order};
use crate::rules::Rules;
use crate::watch::Live;

/// What a run was built with, which no reload can change.
pub struct Steering<'a> {
    pub live: &'a Live,
    pub mediator: &'a Mediator,
    pub request: &'a Request,
    pub has_landlock: bool,
}

impl Steering<'_> {
    pub fn obey(&self, order: Order, uid: u32) -> Answer {
        match order {
            Order::Revoke { kill } => self.revoke(kill, uid),
            Order::Reload { policy } => self.reload(policy),
            Order::Pending => Ok(crate::approvals::listing(&self.live.office)),
            Order::Answer(reply) => {
                self.live.office.answer(&reply, uid).map(|call| vec![varek_evidence::to_json(&call)])
            }
        }
    }

    /// Every allowed call is in the stream before the event that says none will follow.
    fn revoke(&self, kill: bool, uid: u32) -> Answer {
        let Live { scribe, kernel, daemon, sockets, .. } = self.live;
        let is_first = scribe.refuse_from_now();
        let in_kernel = kernel.as_ref().map_or(Ok(()), |_| daemon.revoke());
        self.live.egress.iter().filter(|_| is_first).for_each(|egress| egress.revoke());
        let cut = sockets.cut();
        // Without the daemon the hooks cannot be told, and ending the run is the one way left to keep the promise.
        let kill = kill || in_kernel.is_err();
        if kill {
            scribe.killer.kill();
            sockets.await_end();
        }
        self.mediator.between_calls(|| ());
        let cut = cut + sockets.cut();
        self.live.drain();
        if is_first {
            let fields = json!({ "by_uid": uid, "connections_cut": cut, "killed": kill });
            scribe.write(|desk| desk.stream.event("revoked", fields));
        }
        Ok(in_kernel.err().map(|error| format!("the run was ended, because {error}")).into_iter().collect())
    }

    fn reload(&self, policy: PathBuf) -> Answer {
        let Live { scribe, kernel, daemon, .. } = self.live;
        let sources = &self.request.sources;
        let policy = self.request.reassemble(policy).map_err(|error| error.to_string())?;
        let (mut rules, table) = Rules::new(&policy, self.live.backend(), &sources.places.state_dir)
            .map_err(|it| it.to_string())?;
        let table = table
            .transpose()
            .map_err(|why| format!("{why}, and this run's filter leaves calls to the table"))?;
        let placement = scribe.desk().rules.placement.clone();
        if let Some(obstacle) = self.obstacle(&policy, &rules.placement, &placement) {
            return Err(format!("{obstacle}; start a new run for this policy"));
        }
        self.live.egress.iter().try_for_each(|egress| egress.check_reload(&policy))?;
        (rules.recorded.placement, rules.placement) = (json!(placement), placement);
        let rules = Arc::new(rules);
        let staged = self.live.egress.as_ref().map(|egress| egress.stage(&rules)).transpose()?;
        let switched = |ticket: &_| staged.iter().for_each(|staged| staged.switched(*ticket));
        let adopt = || {
            self.mediator.replace(rules.solver.clone(), rules.checker.clone());
            scribe.write(|desk| {
                desk.rules = rules.clone();
                desk.stream.policy_reloaded(rules.recorded.clone())
            });
            if let Err(error) = self.live.office.adopt(&rules.recorded) {
                scribe.write(|_| Err(format!("cannot start a thread: {error}")));
            }
        };
        let adopt = || match &self.live.egress {
            Some(egress) => egress.reload(&policy, adopt),
            None => adopt(),
        };
        self.mediator.between_calls(|| match kernel.as_ref().zip(table.as_ref()) {
            Some((kernel, table)) => kernel.switch(
                scribe,
                || daemon.reload(&table.source(), rules.mode()).inspect(switched),
                adopt,
            ),
            None => {
                adopt();
                Ok(())
            }
        })?;
        Ok(policy.notices)
    }

    /// Why the sandbox that is already built cannot carry a policy.
    fn obstacle(&self, new: &Effective, wanted: &Placement, built: &Placement) -> Option<String> {
        let (old, settings) = (&self.request.policy.settings, &new.settings);
        if !(old.subagents.is_empty() && settings.subagents.is_empty()) {
            return Some(
                "a live sub-agent keeps the rules it began with, so neither policy may declare one".into(),
            );
        } else if settings.network != old.network {
            return Some("`network` cannot change, since the run's network is already made".into());
        } else if let Some(obstacle) = crate::egress::reload_obstacle(&self.request.policy, new) {
            return Some(obstacle);
        } else if let Some(obstacle) = self.request.identity_obstacle(new) {
            return Some(obstacle);
        } else if settings.limits != old.limits {
            return Some("`limit` lines cannot change in a live run".into());
        } else if let Some(class) = uncarried(wanted, built) {
            return Some(format!(
                "this policy needs the mediator for {class}, which the run's seccomp filter lets by"
            ));
        } else if settings.lookups != old.lookups {
            return Some(
                "`lookups` cannot change, since the run's seccomp filter is already installed".into(),
            );
        }
        let is_shown =
            |path: &&PathBuf| self.request.policy.host_tmp.iter().any(|shown| path.starts_with(shown));
        if let Some(path) = new.host_tmp.iter().find(|path| !is_shown(path)) {
            return Some(format!(
                "the run's own /tmp hides the host's {}",
                varek_evidence::display_path(path)
            ));
        }
        let launches_more = || {
            let found =
                varek_solver::diff(&exec_allows(&self.request.policy.enforced), &exec_allows(&new.enforced));
            !matches!(found, Ok(None))
        };
        (self.has_landlock && launches_more())
            .then(|| "this policy allows launches that the run's Landlock rules would still refuse".into())
    }
}

/// A class of call that is wanted in the mediator, and that the filter does not send there.
fn uncarried(wanted: &Placement, built: &Placement) -> Option<&'static str> {
    let is_routed = |class: &FlagMatch| {
        built
            .opens
            .iter()
            .any(|wider| wider.mask & !class.mask == 0 && class.value & wider.mask == wider.value)
    };
    let classes = [
        ("some opens", !wanted.opens.iter().all(is_routed), false),
        ("changes to files", wanted.changes, built.changes),
        ("lookups", wanted.lookups, built.lookups),
        ("`access` and `statfs`", wanted.probes, built.probes),
        ("launches", wanted.launches, built.launches),
        ("executable mappings", wanted.mappings, built.mappings),
        ("connects", wanted.connects, built.connects),
        ("binds", wanted.binds, built.binds),
        ("sends", wanted.sends, built.sends),
    ];
    classes.into_iter().find(|&(_, is_wanted, is_built)| is_wanted && !is_built).map(|(name, ..)| name)
}

/// The rules from which the backstop was made.
fn exec_allows(layers: &Layers) -> Layers {
    let own = layers.0.iter().filter(|layer| layer.role == Role::Policy).flat_map(|layer| &layer.rules);
    let rules = own.filter(|rule| rule.kind == Kind::Exec && rule.may_allow());
    Layers(vec![Layer {
        role: Role::Policy,
        rules: rules
            .cloned()
            .map(|it| varek_policy::Rule { verb: Verb::Allow, argv: vec![], ..it })
            .collect(),
    }])
}
