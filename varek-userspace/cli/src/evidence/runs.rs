//! `varek runs`.

use std::process::ExitCode;

use varek_evidence::{RunInfo, RunState, display_safe, list_runs, to_json, utc};
use varek_policy::Places;

use super::print;

const COMMAND_WIDTH: usize = 60;

#[derive(clap::Args)]
pub struct Args {
    /// How many ended runs to show, besides every live one
    #[arg(short = 'n', long, value_name = "N", default_value_t = 20)]
    pub limit: usize,
    /// Print the runs as JSON
    #[arg(long)]
    pub json: bool,
}

impl Args {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let runs = list_runs(&Places::discover()?.log_dir, self.limit)?;
        let heading = row(["RUN", "STARTED", "STATE", "BACKEND", "ALLOWED", "REFUSED", "COMMAND"]);
        print(&if self.json {
            to_json(&runs) + "\n"
        } else {
            heading + &String::from_iter(runs.iter().map(describe))
        })?;
        Ok(ExitCode::SUCCESS)
    }
}

fn describe(run: &RunInfo) -> String {
    let state = match (run.state, run.exit_status) {
        (RunState::Live, _) => "live".into(),
        (RunState::Incomplete, _) => "incomplete".into(),
        (RunState::Ended, status) => status.map_or("ended".into(), |status| format!("exit {status}")),
    };
    let counts = run.calls.map(|calls| [calls.allowed, calls.refused.saturating_add(calls.not_enforced)]);
    let [allowed, refused] =
        counts.map_or(["-", "-"].map(String::from), |counts| counts.map(|count| count.to_string()));
    let mut command = display_safe(run.command.join(" "));
    if let Some((cut, _)) = command.char_indices().nth(COMMAND_WIDTH) {
        command.replace_range(cut.., "...");
    }
    command += if run.dry_run { " (dry run)" } else { "" };
    command.extend(run.on_behalf_of.describe().map(|whom| format!(" ({whom})")));
    let (id, backend) = (display_safe(&run.run), display_safe(&run.backend));
    row([&id, &utc(run.started_ns), &state, &backend, &allowed, &refused, &command])
}

fn row([run, started, state, backend, allowed, refused, command]: [&str; 7]) -> String {
    format!("{run:32}  {started:20}  {state:10}  {backend:7}  {allowed:>9}  {refused:>7}  {command}\n")
}
