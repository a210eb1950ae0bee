//! `varek audit`.

use std::fmt::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use varek_evidence::{AuditOptions, Pin, Report, Tally, anchored_runs, audit, audit_bundle};
use varek_evidence::{display_path, display_safe, to_json, utc};

use super::{Evidence, print, seconds};

const VERIFIED_DRY_RUN: u8 = 3;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    evidence: Evidence,
    /// Fail if the anchor received a record more than this many seconds from its time
    #[arg(long, value_name = "SECONDS", value_parser = seconds, requires = "anchor")]
    max_anchor_delay: Option<Duration>,
    /// List the runs that the anchor knows, or else those in the log folder, and audit nothing
    #[arg(long)]
    list_runs: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        if self.list_runs {
            return self.list_runs();
        }
        let (path, options) = self.evidence.locate()?;
        let options = AuditOptions { max_anchor_delay: self.max_anchor_delay, ..options };
        let report = if path.is_dir() { audit_bundle(&path, &options) } else { audit(&path, &options) }?;
        print(&if self.json { as_json(&report, path) } else { describe(&report, path)? })?;
        Ok(match (report.passed(), report.dry_run) {
            (false, _) => ExitCode::FAILURE,
            (true, true) => VERIFIED_DRY_RUN.into(),
            (true, false) => ExitCode::SUCCESS,
        })
    }

    fn list_runs(self) -> anyhow::Result<ExitCode> {
        let Some(anchor) = &self.evidence.anchor else {
            return super::runs::Args { limit: usize::MAX, json: self.json }.execute();
        };
        let runs = anchored_runs(anchor)?;
        let rows = runs.iter().map(|run| {
            let end = if run.ended { "ended" } else { "no end" };
            format!("{}  {}  {} records, {end}\n", display_safe(&run.run), utc(run.started_ns), run.records)
        });
        print(&if self.json { to_json(&runs) + "\n" } else { rows.collect() })?;
        Ok(ExitCode::SUCCESS)
    }
}

fn as_json(report: &Report, path: PathBuf) -> String {
    let mut fields = serde_json::json!(report);
    fields["passed"] = report.passed().into();
    fields["stream"] = path.to_string_lossy().into();
    to_json(&fields) + "\n"
}

fn describe(report: &Report, path: PathBuf) -> Result<String, std::fmt::Error> {
    if let Some(failure) = &report.failure {
        return Ok(format!("FAIL: {failure}\n"));
    }
    let Tally { records, calls, decided_again, exempt, redacted, .. } = report.tally;
    let mut text =
        format!("stream: {}\nrun: {}\nintegrity: {}\n", display_path(&path), report.run, report.integrity);
    if let Some(key) = &report.key {
        let trust = match report.pinned {
            Some(Pin::Given) => "given with --pubkey",
            Some(Pin::Host) => "this host's own key",
            None => "named only by the stream; pin the key you trust with --pubkey",
        };
        writeln!(text, "key: {key} ({trust})")?;
    }
    if let Some(whom) = report.on_behalf_of.describe() {
        writeln!(text, "acted: {whom}")?;
    }
    writeln!(text, "calls: {} allowed, {} refused, in {records} records", calls.allowed, calls.refused)?;
    writeln!(
        text,
        "allowed records: {decided_again} decided again, {exempt} exempt, {redacted} redacted and not decided again"
    )?;
    if let Some(digest) = &report.plan_sha256 {
        writeln!(
            text,
            "plan: {digest} ({})",
            if report.held { "the run was held to it" } else { "checked at the gate only" }
        )?;
    }
    for note in &report.notes {
        writeln!(text, "note: {note}")?;
    }
    if !report.complete {
        let unsigned = report.unsigned_records;
        writeln!(
            text,
            "incomplete: no `run_end`; {unsigned} records after the last signature are not counted"
        )?;
    }
    if report.dry_run {
        writeln!(
            text,
            "dry run: the policy was not enforced, and {} refusals were let through",
            calls.not_enforced
        )?;
    }
    Ok(text + "PASS\n")
}
