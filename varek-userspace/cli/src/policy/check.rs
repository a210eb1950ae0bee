//! `varek policy check`.

use std::process::ExitCode;

use anyhow::Context;
use serde_json::json;
use varek_checker::check_table;
use varek_policy::{Effective, Kind, Layer, Role, Severity, lint};
use varek_solver::{Solver, check_expectations, compile, place, shadowed};

use super::selection::Subject;
use super::{answer, cite, describe, rule_at, rule_json};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    subject: Subject,
    /// Exit 1 on a warning too
    #[arg(long)]
    strict: bool,
    /// Print the layers as well
    #[arg(long)]
    explain: bool,
    #[arg(long, hide = true)]
    plan: Option<std::path::PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        anyhow::ensure!(self.plan.is_none(), "to check a plan, run `varek plan check PLAN --policy FILE`");
        let policy = self.subject.selection().load()?;
        let layers = &*policy.enforced;
        let own = layers.0.iter().filter(|layer| layer.role == Role::Policy).flat_map(|layer| &layer.rules);
        let rules = own.filter(|rule| rule.origin.line > 0).count();

        let compiled = compile(layers);
        let table = match &compiled {
            Ok(compiled) => {
                let certified = check_table(layers, compiled.bytes(), &compiled.certificate)
                    .context("the checker rejected this policy's table, so no run can use it")?;
                format!(
                    "{} states, {} KiB, accepted by the checker",
                    certified.states(),
                    compiled.bytes().len() >> 10
                )
            }
            Err(too_big) => format!("none, because {too_big}"),
        };
        let placed = place(layers, &policy.settings, compiled.as_ref().ok());
        let (warnings, unmet) = (warnings(&policy), unmet(&policy));
        let ok = unmet.is_empty() && (warnings.is_empty() || !self.strict);

        let mut lines = vec![format!("{}: {rules} rules", policy.path), format!("table: {table}")];
        let rest = if placed.causes.is_empty() { "" } else { ", except these, which go to the mediator" };
        lines.push(format!("placement on bpf: every call is decided in the kernel{rest}"));
        for &(class, reason, rule) in &placed.causes {
            let rule = rule_at(layers, rule).map(|(_, origin)| format!("\n    {}", cite(origin)));
            lines.push(format!("  {class}: {reason}{}", rule.unwrap_or_default()));
        }
        lines.extend(self.explain.then(|| describe(&policy)));
        lines.extend(warnings.iter().map(|warning| format!("warning: {warning}")));
        lines.extend(unmet.iter().map(|unmet| format!("error: {unmet}")));
        let (expected, met) = (policy.expectations.len(), policy.expectations.len() - unmet.len());
        lines.push(format!("{}: {met} of {expected} expectations hold", if ok { "ok" } else { "failed" }));

        let json = self.json.then(|| {
            let cause = |&(class, reason, rule)| {
                json!({ "class": class, "reason": reason, "rule": rule_at(layers, rule).map(rule_json) })
            };
            let escalations: Vec<_> = placed.causes.iter().map(|found: &(&str, &str, _)| cause(found)).collect();
            json!({
                "ok": ok, "policy": policy.path, "sha256": policy.sha256, "rules": rules, "table": table,
                "placement": placed.placement, "escalations": escalations,
                "warnings": warnings, "expectations": expected, "unmet": unmet,
            })
        });
        answer(ok, &lines, json)
    }
}

fn warnings(policy: &Effective) -> Vec<String> {
    let mut warnings = policy.notices.clone();
    let confined = policy.confined.iter().filter_map(|subject| subject.layers.0.last());
    for layer in policy
        .enforced
        .0
        .iter()
        .chain(confined)
        .filter(|layer| layer.rules.iter().any(|rule| !rule.origin.is_built_in()))
    {
        // The policy's ineffective rules are among its notices.
        let is_new = |severity| severity == Severity::Surprising || layer.role != Role::Policy;
        warnings.extend(
            lint(&layer.rules).iter().filter(|found| is_new(found.severity)).map(ToString::to_string),
        );
        warnings.extend(shadows(layer));
    }
    warnings
}

fn shadows(layer: &Layer) -> Vec<String> {
    let origin = |index: u32| &layer.rules[index as usize].origin;
    // A deny whose only use is to refuse queries has lost the requests that it was written for.
    let mut as_written = layer.clone();
    let requests = as_written.rules.iter_mut().filter(|rule| rule.kind == Kind::Request);
    requests.for_each(|rule| rule.patterns.truncate(1));
    let mut found = shadowed(layer);
    if as_written != *layer {
        found.extend(shadowed(&as_written));
        found.sort_by_key(|found| found.rule);
        found.dedup_by_key(|found| found.rule);
    }
    let own = found.into_iter().filter(|found| !origin(found.rule).is_built_in());
    own.map(|found| match found.by {
        Some(by) => format!("{} is shadowed by {}", cite(origin(found.rule)), cite(origin(by))),
        None => format!("{} matches nothing that a call can name", cite(origin(found.rule))),
    })
    .collect()
}

fn unmet(policy: &Effective) -> Vec<String> {
    let solver = Solver::new(policy.enforced.clone());
    let unmet = check_expectations(&solver, &policy.expectations).into_iter().map(|unmet| {
        let rule =
            rule_at(&policy.enforced, unmet.ruling.rule).map(|(_, origin)| format!(", by {}", cite(origin)));
        let (line, verdict) = (cite(&unmet.expectation.origin), unmet.ruling.verdict);
        format!("{line} does not hold: the verdict is {verdict}{}", rule.unwrap_or_default())
    });
    unmet.collect()
}
