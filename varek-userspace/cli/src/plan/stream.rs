//! `varek plan generate --from stream`.

use std::path::Path;

use anyhow::ensure;
use varek_common::Action;
use varek_evidence::{Ground, Reader, Reason, Record, display_path};
use varek_plan::generate::{Draft, Footprint};
use varek_policy::{Probe, Question, Verdict};
use varek_solver::Solver;

use crate::evidence::find_log;
use crate::policy::is_marked;

pub fn draft(log: Option<&Path>, draft: &mut Draft) -> anyhow::Result<()> {
    let log = find_log(log, None)?;
    let (mut reader, mut footprint) = (Reader::open(&log)?, Footprint::default());
    let (mut calls, mut redacted, mut solvers) = (0, 0, Vec::new());
    while let Some(entry) = reader.read()? {
        let record = match &entry.record {
            Record::Decision(record) => record,
            Record::Event(event) if matches!(&*event.name, "run_start" | "policy_reloaded") => {
                let confined = entry.policy.confined.iter().map(|subject| &subject.layers);
                solvers =
                    [&entry.policy.layers].into_iter().chain(confined).cloned().map(Solver::new).collect();
                continue;
            }
            _ => continue,
        };
        let is_readable = |path: &[u8]| {
            let reads = |solver: &Solver| solver.decide(&Question::Open { path, flags: 0 }).verdict;
            solvers.get(record.subject as usize).map(reads) == Some(Verdict::Satisfied)
        };
        let is_exempt = Reason::from_name(&record.reason).is_some_and(|it| it.ground() == Ground::Exempt);
        let Some(action) = record.known_action().filter(|_| record.allowed() && !is_exempt) else { continue };
        ensure!(
            entry.policy.settings.record == varek_policy::Record::All,
            "that run had `record refusals`, so its stream lacks what it did"
        );
        calls += 1;
        if record.redacted && is_marked(action, record.object()) {
            redacted += 1;
            continue;
        }
        let subject = entry.policy.name_of(record.subject);
        let named = record.named();
        // A name that leads to this host is reached only if its address is allowed too.
        let special =
            record.dialed.filter(|address| varek_policy::is_special(address.ip())).map(Probe::Connect);
        let probe = Probe::of_call(action, named.as_deref().unwrap_or(record.object()), record.flags);
        for probe in probe.filter(|_| !record.first).into_iter().chain(special) {
            footprint.add(subject, probe, action == Action::Map, is_readable);
        }
        record.credential.iter().for_each(|name| footprint.add_credential(subject, name));
    }
    ensure!(calls > 0, "{} records no allowed call; a run needs `record all` for that", display_path(&log));
    if redacted > 0 {
        draft.gap(&format!("{redacted} calls whose names were redacted"));
    }
    footprint.draft(draft);
    Ok(())
}
