//! `varek bench`: what a run costs on this host.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use anyhow::{Context, ensure};

use crate::print;

const ROUNDS: usize = 5;
const FILE: &str = "src/lib/deep/file.txt";
const CALLS: [&str; 3] = ["open and close", "stat", "launch"];

#[derive(clap::Args)]
pub struct Arguments {
    /// The backend to measure
    #[arg(long, default_value = "auto", value_parser = ["auto", "bpf", "notify"])]
    backend: String,
    /// Time the calls in this process, and print the nanoseconds that each took
    #[arg(long, hide = true)]
    inside: bool,
}

impl Arguments {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        print(&if self.inside { serde_json::to_string(&time_calls()?)? } else { self.compare()? })?;
        Ok(ExitCode::SUCCESS)
    }

    fn compare(&self) -> anyhow::Result<String> {
        let (site, varek) = (tempfile::tempdir()?, std::env::current_exe()?);
        let (workspace, log) = (site.path().join("work"), site.path().join("stream"));
        fs::create_dir_all(workspace.join(FILE).with_file_name(""))?;
        fs::write(workspace.join(FILE), "text")?;
        let confined = |program: &Path| {
            let _ = fs::remove_file(&log);
            let mut run = Command::new(&varek);
            run.args(["run", "--baseline", "--quiet", "--backend", &self.backend]);
            // Under sudo the run would otherwise be the caller's, who cannot enter this folder.
            run.env_remove("SUDO_UID").env_remove("SUDO_GID").env_remove("SUDO_USER");
            run.arg("--log").arg(&log).arg("--").arg(program).current_dir(&workspace);
            run
        };
        let measure = |command: &mut Command| -> anyhow::Result<[f64; 3]> {
            let done = command
                .args(["bench", "--inside"])
                .current_dir(&workspace)
                .stderr(Stdio::inherit())
                .output()?;
            ensure!(done.status.success(), "the measured run failed");
            Ok(serde_json::from_slice(&done.stdout)?)
        };
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            rounds.push([measure(&mut Command::new(&varek))?, measure(&mut confined(&varek))?]);
        }
        let start =
            median(ROUNDS, 1, || succeed(&mut confined(Path::new("true")))).context("cannot run `true`")?;
        let backend = varek_evidence::RunInfo::read(&log)?.backend;
        let mut table =
            format!("Medians of {ROUNDS} rounds under the baseline on {backend}, every call recorded\n\n");
        table += &format!("{:16}{:>14}{:>14}{:>8}\n", "", "unconfined", "in a run", "ratio");
        for (index, name) in CALLS.into_iter().enumerate() {
            let [bare, run] =
                [0, 1].map(|side| middle(rounds.iter().map(|round| round[side][index]).collect()) / 1e3);
            table += &format!("{name:16}{bare:>11.2} µs{run:>11.2} µs{:>8.2}\n", run / bare);
        }
        Ok(table + &format!("{:30}{:>11.2} ms\n", "a whole run of `true`", start / 1e6))
    }
}

fn time_calls() -> io::Result<[f64; 3]> {
    Ok([
        median(21, 200, || File::open(FILE).map(drop))?,
        median(21, 200, || fs::metadata(FILE).map(drop))?,
        median(21, 1, || succeed(&mut Command::new("true")))?,
    ])
}

fn succeed(command: &mut Command) -> io::Result<()> {
    let status = command.status()?;
    if status.success() { Ok(()) } else { Err(io::Error::other(status.to_string())) }
}

/// The nanoseconds that a call takes in the middling batch.
fn median(batches: usize, calls: u32, mut call: impl FnMut() -> io::Result<()>) -> io::Result<f64> {
    let batch = |_| {
        let began = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        Ok(began.elapsed().as_nanos() as f64 / f64::from(calls))
    };
    (0..batches).map(batch).collect::<io::Result<_>>().map(middle)
}

fn middle(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
