//! `varek policy suggest`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use varek_common::Action;
use varek_evidence::{DecisionRecord, Event, Ground, Policy, Reader, Reason, Record, display_path};
use varek_policy::{Draft, Probe, Request, Role, Store, Verdict, assemble};
use varek_solver::Solver;

use super::Selection;
use super::advice::is_marked;
use crate::evidence::find_log;
use crate::print;

#[derive(clap::Args)]
pub struct Args {
    /// A stream, or a run's id [default: the latest run]
    log: Option<PathBuf>,
    /// Write the draft here instead of printing it
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[arg(long = "for", hide = true)]
    subagent: Option<String>,
}

impl Args {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        ensure!(
            self.subagent.is_none(),
            "drafts leave sub-agents out; `varek refusals --for NAME` shows what one lacks"
        );
        let text = draft(&find_log(self.log.as_deref(), None)?)?;
        match &self.output {
            Some(file) => {
                std::fs::write(file, text).with_context(|| format!("cannot write {}", display_path(file)))?
            }
            None => print(&text)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn draft(stream: &Path) -> anyhow::Result<String> {
    let mut reader = Reader::open(stream)?;
    let (mut started, mut refused, mut redacted, mut confined) = (None, 0, 0, 0);
    let (mut looked_up, mut by_name) = (HashSet::new(), HashSet::new());
    while let Some(entry) = reader.read()? {
        match (&entry.record, &mut started) {
            (Record::Event(start), None) if start.name == "run_start" => {
                started = Some(begin(start, entry.policy)?)
            }
            (Record::Event(question), _) if question.name == "dns_question" => {
                let is_answered = question.text("answer") == Some("addresses");
                looked_up.extend(question.text("name").filter(|_| is_answered).map(String::from));
            }
            (Record::Decision(record), Some(drafting)) => match record.known_action() {
                _ if !record.allowed() => refused += 1,
                _ if record.subject != 0 => confined += 1,
                _ if needs_no_rule(record) => {}
                Some(action) if record.redacted && is_marked(action, record.object()) => redacted += 1,
                Some(action) => match record.named() {
                    Some(first) => {
                        let port = first[record.names[0].len()..].to_vec();
                        by_name.insert((action, record.flags, record.names.clone(), port));
                    }
                    None => drafting.add(action, record.object(), record.flags),
                },
                None => {}
            },
            _ => {}
        }
    }
    let Some(mut drafting) = started else {
        bail!("{} is not a stream: it has no `run_start`", display_path(stream))
    };
    // Names share addresses, so a connect stands for each of its names that the run looked up. That is known only
    // now, since a lookup may be recorded after its connect.
    for (action, flags, names, port) in &by_name {
        let used = Vec::from_iter(names.iter().filter(|name| looked_up.contains(*name)));
        for name in if used.is_empty() { vec![&names[0]] } else { used } {
            drafting.add(*action, &[name.as_bytes(), port].concat(), *flags);
        }
    }
    for (count, why) in [
        (refused, "were refused"),
        (redacted, "had a secret in their names"),
        (confined, "were made by confined sub-agents"),
    ] {
        if count > 0 {
            crate::say(format_args!("{count} calls {why}, and are left out of the draft"));
        }
    }
    if drafting.has_own_dns {
        crate::say(
            "the run asked a name server itself, so the draft allows any lookup, and addresses in place of names; \
             to draft names, repeat it with `--dry-run --rule 'proxy on'`",
        );
    }
    Ok(drafting.draft.text())
}

fn needs_no_rule(record: &DecisionRecord) -> bool {
    let reason = Reason::from_name(&record.reason);
    reason.is_some_and(|reason| reason.ground() == Ground::Exempt && reason != Reason::BootstrapExecAllow)
}

struct Drafting {
    draft: Draft,
    /// The denies that every draft starts with.
    secrets: Solver,
    has_own_dns: bool,
}

impl Drafting {
    fn add(&mut self, action: Action, object: &[u8], flags: u32) {
        let Some(probe) = Probe::of_call(action, object, flags) else { return };
        self.has_own_dns |= probe.is_name_lookup();
        self.draft.add(
            action,
            &probe,
            self.secrets.decide(&probe.question()).verdict == Verdict::Unsatisfied,
        );
    }
}

/// An empty draft for the run.
fn begin(start: &Event, policy: &Policy) -> anyhow::Result<Drafting> {
    ensure!(
        policy.shadow.is_some() || policy.settings.record == varek_policy::Record::All,
        "this run recorded only its refusals; draft from a run with `--dry-run` or `record all`"
    );
    let mut request = Selection::of(Some("secret-files".into())).usual_request()?;
    // A stream that does not name its workspace gets absolute paths.
    request.workspace = start.text("workspace").unwrap_or("/").into();
    let secrets = assemble(&Request { rules: vec!["use credential-stores".into()], ..request.clone() })?;
    let own = policy.deciding(false).0.iter().find(|layer| layer.role == Role::Policy);
    let mut draft = Draft::new(&request, own)?;
    draft.proxy = policy.settings.proxy.clone();
    if policy.settings.credentials.iter().any(|credential| !matches!(credential.store, Store::Env(_))) {
        crate::say("the run had credentials, which are left out of the draft");
    }
    Ok(Drafting { draft, secrets: Solver::new(secrets.enforced), has_own_dns: false })
}
