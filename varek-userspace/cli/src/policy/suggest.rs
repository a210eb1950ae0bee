//! `varek policy suggest`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use varek_evidence::{Event, Ground, Policy, Reader, Reason, Record, display_path};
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
}

impl Args {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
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
    while let Some(entry) = reader.read()? {
        match (&entry.record, &mut started) {
            (Record::Event(start), None) if start.name == "run_start" => {
                started = Some(begin(start, entry.policy)?)
            }
            (Record::Decision(record), Some((draft, secrets))) => {
                let reason = Reason::from_name(&record.reason);
                let is_exempt = reason.is_some_and(|reason| reason.ground() == Ground::Exempt);
                let call = record
                    .known_action()
                    .filter(|_| !is_exempt || reason == Some(Reason::BootstrapExecAllow));
                let call = call.and_then(|action| {
                    let named = record.named();
                    Some((
                        action,
                        Probe::of_call(action, named.as_deref().unwrap_or(record.object()), record.flags)?,
                    ))
                });
                match call {
                    _ if !record.allowed() => refused += 1,
                    _ if record.subject != 0 => confined += 1,
                    Some((action, _)) if record.redacted && is_marked(action, record.object()) => {
                        redacted += 1
                    }
                    Some((action, probe)) => {
                        draft.add(
                            action,
                            &probe,
                            secrets.decide(&probe.question()).verdict == Verdict::Unsatisfied,
                        );
                    }
                    None => {}
                }
            }
            _ => {}
        }
    }
    let Some((draft, _)) = started else {
        bail!("{} is not a stream: it has no `run_start`", display_path(stream))
    };
    for (count, why) in [
        (refused, "were refused"),
        (redacted, "had a secret in their names"),
        (confined, "were made by confined sub-agents"),
    ] {
        if count > 0 {
            crate::say(format_args!("{count} calls {why}, and are left out of the draft"));
        }
    }
    Ok(draft.text())
}

/// An empty draft for the run, and the denies that every draft starts with.
fn begin(start: &Event, policy: &Policy) -> anyhow::Result<(Draft, Solver)> {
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
    Ok((draft, Solver::new(secrets.enforced)))
}
