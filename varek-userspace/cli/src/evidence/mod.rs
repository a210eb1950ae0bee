//! The commands about evidence.

mod audit;
mod export;
mod refusals;
mod runs;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use varek_evidence::{AuditOptions, PublicKey, RunInfo, find_stream};
use varek_policy::Places;

use crate::print;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Verify a run's stream or a bundle, and decide every allowed call again
    Audit(audit::Args),
    /// List live and recent runs
    Runs(runs::Args),
    /// Show what a run was refused, and by which rules
    Refusals(refusals::Args),
    /// Convert a run's stream to CycloneDX or OCSF, or bundle it
    Export(export::Args),
}

impl Command {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Audit(command) => command.execute(),
            Self::Runs(command) => command.execute(),
            Self::Refusals(command) => command.execute(),
            Self::Export(command) => command.execute(),
        }
    }
}

// A stream, and what to hold it against.
#[derive(clap::Args)]
struct Evidence {
    /// A stream, or a run's id [default: the latest run]
    log: Option<PathBuf>,
    /// The run that the stream must be of; without LOG, the run to look up
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    /// The policy that the run must have had
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// The plan that the run must have had
    #[arg(long, value_name = "FILE")]
    plan: Option<PathBuf>,
    /// The key that must have signed [default: this host's, if it did]
    #[arg(long, value_name = "FILE")]
    pubkey: Option<PathBuf>,
    /// An anchor that must agree with the stream [default: the configured file, for a run that used it]
    #[arg(long, value_name = "FILE")]
    anchor: Option<PathBuf>,
    /// Accept a stream with no end, up to its last signature
    #[arg(long)]
    allow_incomplete: bool,
}

impl Evidence {
    fn locate(&self) -> anyhow::Result<(PathBuf, AuditOptions)> {
        let stream = find_log(self.log.as_deref(), self.run.as_deref())?;
        // An auditor's machine needs no set-up of its own.
        let places = Places::discover().ok();
        let folder = std::path::absolute(&stream)?.parent().and_then(|folder| folder.canonicalize().ok());
        let log_folder = places.as_ref().and_then(|places| places.log_dir.canonicalize().ok());
        let written_here = folder.is_some() && folder == log_folder && !stream.is_dir();
        let host_anchor = places.as_ref().and_then(|places| places.anchor.clone()).filter(|anchor| {
            written_here && anchor.is_file() && RunInfo::read(&stream).is_ok_and(|run| run.anchored)
        });
        let options = AuditOptions {
            pubkey: self.pubkey.as_deref().map(PublicKey::load).transpose()?,
            host_key: places.as_ref().and_then(|places| PublicKey::of_host(&places.key)),
            written_here,
            policy: self.policy.clone(),
            plan: self.plan.clone(),
            anchor: self.anchor.clone().or(host_anchor),
            run: self.run.clone(),
            allow_incomplete: self.allow_incomplete,
            ..AuditOptions::default()
        };
        Ok((stream, options))
    }
}

/// The stream that a LOG argument means: a file, a run's id or its start, or with none the latest run.
pub fn find_log(log: Option<&Path>, run: Option<&str>) -> anyhow::Result<PathBuf> {
    let is_id = |word: &&str| word.len() >= 4 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
    match (log, log.filter(|log| !log.exists()).and_then(Path::to_str).filter(is_id)) {
        (Some(file), None) => Ok(file.into()),
        (_, id) => Ok(find_stream(&Places::discover()?.log_dir, id.or(run))?),
    }
}

fn seconds(text: &str) -> anyhow::Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}
