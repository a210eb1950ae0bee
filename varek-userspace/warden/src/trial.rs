//! A real run of this program under a small policy, to see whether a backend works here.

use std::process::{Command, Stdio};

use serde_json::Value;
use varek_daemon::Backend;
use varek_evidence::{Reader, Record, display_safe};

/// What the run's stream says of its isolation, or VAREK's own words for why there was none.
///
/// The command opens two files, and the trial counts only if one was allowed and the other refused.
pub fn trial(backend: Backend, more_policy: &str) -> Result<Value, String> {
    let attempt = || -> Result<Result<Value, String>, Box<dyn std::error::Error>> {
        let scratch = tempfile::Builder::new().prefix("varek-trial").tempdir()?;
        let folder = scratch.path().canonicalize()?;
        let [policy, log, open, shut] = ["policy", "log", "open", "shut"].map(|name| folder.join(name));
        let rules = format!("{more_policy}\ndeny path exact ${{WORKSPACE}}/shut\nuse everything\n");
        [(&policy, rules.as_str()), (&open, ""), (&shut, "")]
            .iter()
            .try_for_each(|(it, text)| std::fs::write(it, text))?;
        let own = std::env::current_exe()?;
        let mut run = Command::new(&own);
        // The trial is of this user's rights, not of those of whoever ran sudo.
        run.args([
            "run",
            "--quiet",
            "--backend",
            backend.name(),
            "--run-as",
            &nix::unistd::geteuid().to_string(),
        ]);
        run.arg("--policy").arg(&policy).arg("--log").arg(&log).arg("--").arg(&own).args([
            "touch-stone",
            "open",
            "shut",
        ]);
        let ended = run.current_dir(&folder).stdin(Stdio::null()).output()?;
        if !ended.status.success() {
            let said = String::from_utf8_lossy(&ended.stderr);
            let said = said.trim().trim_start_matches("varek: ");
            return Ok(Err(if said.is_empty() {
                format!("the trial run failed ({})", ended.status)
            } else {
                display_safe(said)
            }));
        }
        match Reader::open(&log)?.read()?.map(|entry| entry.record) {
            Some(Record::Event(start)) => Ok(Ok(start.fields["isolation"].clone())),
            _ => Err("the trial run left no stream".into()),
        }
    };
    attempt().unwrap_or_else(|error| Err(error.to_string()))
}
