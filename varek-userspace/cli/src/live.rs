//! The commands that change a live run.

use std::path::PathBuf;
use std::process::ExitCode;

use varek_policy::Places;
use varek_warden::{LiveRun, Order};

use crate::{print, say, status_of};

#[derive(clap::Args)]
pub struct Revoke {
    /// A run's id, or its start
    #[arg(required_unless_present = "all")]
    run: Option<String>,
    /// Every live run
    #[arg(long, conflicts_with = "run")]
    all: bool,
    /// End the run too, since files that it has open stay open
    #[arg(long)]
    kill: bool,
}

#[derive(clap::Args)]
pub struct Reload {
    /// A run's id, or its start
    run: String,
    /// A policy file, or a pack's name
    file: PathBuf,
}

impl Revoke {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let places = Places::discover()?;
        let runs = match &self.run {
            Some(run) => vec![LiveRun::find(&places, run)?],
            None => LiveRun::all(&places),
        };
        give(&runs, &Order::Revoke { kill: self.kill }, "revoked")
    }
}

impl Reload {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let run = LiveRun::find(&Places::discover()?, &self.run)?;
        // The warden reads the file itself, from another folder and with other descriptors.
        anyhow::ensure!(
            !self.file.exists() || self.file.is_file(),
            "a reloaded policy must be an ordinary file"
        );
        let policy = if self.file.exists() || self.file.components().count() > 1 {
            varek_policy::resolve(&std::path::absolute(&self.file)?)
        } else {
            self.file
        };
        give(&[run], &Order::Reload { policy }, "reloaded")
    }
}

fn give(runs: &[LiveRun], order: &Order, done: &str) -> anyhow::Result<ExitCode> {
    let mut all_obeyed = true;
    for (run, answer) in runs.iter().zip(LiveRun::give_each(runs, order)) {
        match answer {
            Ok(notes) => {
                notes.iter().for_each(say);
                print(&format!("{} {done}\n", run.id))?;
            }
            Err(why) => {
                all_obeyed = false;
                say(format_args!("run {} was not {done}: {why}", run.id));
            }
        }
    }
    Ok(status_of(all_obeyed))
}
