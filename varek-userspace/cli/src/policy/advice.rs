//! The `--rule` that would allow a refused call.

use std::sync::Arc;

use varek_common::Action;
use varek_evidence::{MARK, Reason, Refusal, action_named};
use varek_policy::{Layers, Probe, Question, Request, Role, Verdict, outer_bounds};
use varek_solver::Solver;

pub struct Adviser(Solver);

impl Adviser {
    /// `layers` are those that `request` gave.
    pub fn new(request: &Request, layers: &Layers) -> Result<Self, varek_policy::Error> {
        Ok(Self(Solver::new(Arc::new(outer_bounds(request, layers)?))))
    }

    /// `--rule '...'`, ready to paste into a shell unless it is for DNS. `None` for credentials, for what the keystone or a ceiling
    /// refuses, and for refusals that no rule decides.
    pub fn rule_to_allow(&self, refusal: &Refusal) -> Option<String> {
        let by_rules =
            matches!(Reason::from_name(&refusal.reason)?, Reason::PolicyMatch | Reason::DefaultDenyUnknown);
        let by_policy = refusal.rule.as_ref().is_none_or(|(role, _)| *role == Role::Policy);
        let (action, object) =
            (action_named(&refusal.action)?, refusal.named.as_ref().unwrap_or(&refusal.object));
        let probe = Probe::of_call(action, object, refusal.flags)?;
        let by_name = || "name the host that it looked up, as in --rule 'allow host NAME:443'".into();
        self.option_for(&probe, refusal.subject.as_deref())
            .map(|option| if probe.is_name_lookup() { by_name() } else { option })
            .filter(|_| by_rules && by_policy && !is_marked(action, object))
    }

    pub(super) fn option_for(&self, probe: &Probe, subject: Option<&str>) -> Option<String> {
        // The rule for a lookup allows reading too.
        let question = match probe {
            Probe::Lookup { path } => Question::Open { path, flags: 0 },
            _ => probe.question(),
        };
        let rule = probe.rule().filter(|_| self.0.decide(&question).verdict == Verdict::Satisfied)?;
        Some(format!("--rule '{rule}{}'", subject.map(|name| format!(" for={name}")).unwrap_or_default()))
    }
}

/// Whether redaction may have changed the name, so that a rule for it would match nothing.
pub fn is_marked(action: Action, object: &[u8]) -> bool {
    // A request's rule does not name its query.
    let named = object.split(|&byte| action == Action::Request && byte == b'?').next().unwrap_or_default();
    String::from_utf8_lossy(named).contains(MARK)
}
