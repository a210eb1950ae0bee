//! A policy made ready for one backend.

use std::path::Path;
use std::sync::Arc;

use varek_checker::Checker;
use varek_common::run::mode;
use varek_daemon::Backend;
use varek_policy::{Effective, Kind, Lookups, Network, Placement, Record, printable};
use varek_solver::{Solver, TooBig, check_expectations, place};

use crate::Error;
use crate::subjects::{self, Confined};
use crate::table::Table;

pub struct Rules {
    pub solver: Arc<Solver>,
    pub checker: Arc<Checker>,
    /// In a dry run, the policy whose refusals are only recorded.
    pub shadow: Option<Solver>,
    pub confined: Vec<Confined>,
    /// On `bpf`, if sub-agents are declared: each subject's table.
    pub subject_tables: Vec<Table>,
    pub placement: Placement,
    pub recorded: varek_evidence::Policy,
}

/// A table for the hooks, or why the mediator must take every call instead.
pub type Tabled = Option<Result<Table, String>>;

impl Rules {
    pub fn new(policy: &Effective, backend: Backend, state_dir: &Path) -> Result<(Self, Tabled), Error> {
        let solver = Arc::new(Solver::new(policy.enforced.clone()));
        let shadow = policy.shadow.clone().map(Solver::new);
        if let Some(unmet) =
            check_expectations(shadow.as_ref().unwrap_or(&solver), &policy.expectations).first()
        {
            let origin = &unmet.expectation.origin;
            let complaint = format!("{}:{}: `{}` does not hold", origin.file, origin.line, origin.text);
            let verdict = unmet.ruling.verdict;
            return Err(Error::Unmet(format!(
                "{}: the verdict is {verdict}",
                printable(complaint.as_bytes())
            )));
        }
        let mut subject_tables = Vec::new();
        let mut obtain_all = || {
            let table = Table::obtain(&policy.enforced, state_dir)?;
            subject_tables = subjects::tables(policy, &table, state_dir)?;
            Ok(table)
        };
        let obtain = || obtain_all().map_err(|too_big: TooBig| too_big.to_string());
        let tabled =
            (backend == Backend::Bpf).then(|| crate::aliases::second_name().map_or_else(obtain, Err));
        let table = tabled.as_ref().and_then(|table| table.as_ref().ok());
        let mut placement =
            place(&policy.enforced, &policy.settings, table.map(|table| &table.compiled)).placement;
        subjects::widen(&mut placement, policy, &subject_tables);
        let recorded = varek_evidence::Policy {
            path: policy.path.clone(),
            sha256: policy.sha256.clone(),
            layers: policy.enforced.clone(),
            shadow: policy.shadow.clone(),
            confined: policy.confined.clone(),
            settings: policy.settings.clone(),
            table_digest: table.map(|table| table.digest.clone()).unwrap_or_default(),
            placement: serde_json::json!(placement),
        };
        let checker = Arc::new(Checker::new(policy.enforced.clone()));
        let confined = subjects::confined(policy);
        Ok((Self { solver, checker, shadow, confined, subject_tables, placement, recorded }, tabled))
    }

    pub fn has_subagents(&self) -> bool {
        !self.recorded.settings.subagents.is_empty()
    }

    /// What the hooks must know besides the table.
    pub fn mode(&self) -> u64 {
        let settings = &self.recorded.settings;
        let mut all =
            [&self.recorded.layers].into_iter().chain(self.recorded.confined.iter().map(|it| &it.layers));
        let bits = [
            // Only from an allowed call's record can a dry run tell that its policy would have refused it.
            (mode::RECORD_ALLOWED, settings.record == Record::All || self.shadow.is_some()),
            (mode::PASS_LOOKUPS, settings.lookups == Lookups::Pass),
            (mode::PRIVATE_NETWORK, settings.network == Network::Private),
            (mode::LAUNCH_BY_GRANT, self.placement.launches),
            (mode::ASKED_LAUNCH, all.any(|layers| layers.asks().any(|rule| rule.kind == Kind::Exec))),
            (mode::SUBJECTS, self.has_subagents()),
        ];
        bits.iter().filter(|(_, is_set)| *is_set).map(|(bit, _)| bit).sum()
    }
}
