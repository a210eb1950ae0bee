//! The commands about this host and this program.

use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::CommandFactory;
use serde_json::json;
use varek_daemon::{Client, Home};
use varek_evidence::{PublicKey, RunState, display_path, display_safe, list_runs, to_json};
use varek_policy::Places;
use varek_warden::{Diagnosis, diagnose};

use crate::{print, status_of};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Try each kernel feature that VAREK uses, and say how to get those that are missing
    Doctor {
        /// Print the findings as JSON
        #[arg(long)]
        json: bool,
    },
    /// Show the configuration in force, the daemon and the live runs
    Status {
        /// Print the status as JSON
        #[arg(long)]
        json: bool,
    },
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the manual page, or write one for each command into a folder
    Man {
        /// Where to write the pages
        #[arg(long, value_name = "FOLDER")]
        out: Option<PathBuf>,
    },
    /// Print the version
    Version,
    /// Print the licence
    License,
    /// A trial run's command: succeeds if it can open the first file and is refused the second
    #[command(hide = true)]
    TouchStone { open: PathBuf, shut: PathBuf },
}

impl Command {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let whole = crate::Command::command;
        let mut bytes = Vec::new();
        match self {
            Self::Doctor { json } => return doctor(json),
            Self::Status { json } => bytes = status(json)?.into(),
            Self::Completions { shell } => {
                clap_complete::generate(shell, &mut without_hidden(&whole()), "varek", &mut bytes)
            }
            Self::Man { out: None } => clap_mangen::Man::new(whole()).render(&mut bytes)?,
            Self::Man { out: Some(folder) } => {
                std::fs::create_dir_all(&folder).and_then(|()| clap_mangen::generate_to(whole(), &folder))?;
            }
            Self::Version => write!(bytes, "{}", whole().render_version())?,
            Self::License => bytes.extend(include_bytes!("../../../LICENSE")),
            Self::TouchStone { open, shut } => {
                let refused =
                    std::fs::File::open(shut).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
                return Ok(status_of(refused && std::fs::File::open(open).is_ok()));
            }
        }
        print(&String::from_utf8(bytes)?)?;
        Ok(ExitCode::SUCCESS)
    }
}

/// The generator of completions offers hidden commands too.
fn without_hidden(command: &clap::Command) -> clap::Command {
    let shown = command.get_subcommands().filter(|inner| !inner.is_hide_set()).map(without_hidden);
    let bare = clap::Command::new(&*command.get_name().to_owned().leak())
        .about(command.get_about().cloned().unwrap_or_default());
    bare.args(command.get_arguments().filter(|argument| !argument.is_hide_set())).subcommands(shown)
}

fn doctor(json: bool) -> anyhow::Result<ExitCode> {
    let diagnosis = diagnose();
    print(&if json { to_json(&json!(diagnosis)) + "\n" } else { describe(&diagnosis) })?;
    Ok(status_of(diagnosis.backend.is_some()))
}

fn describe(diagnosis: &Diagnosis) -> String {
    let finding = |finding: &varek_warden::Finding| {
        let mark = if finding.works { "ok" } else { "missing" };
        let fix = finding.fix.as_ref().map(|fix| format!("{:8}fix: {fix}\n", "")).unwrap_or_default();
        format!("{mark:8}{}: {}\n{fix}", finding.feature, finding.detail)
    };
    let verdict = match diagnosis.backend {
        Some(backend) => format!("`varek run` will use the {} backend.\n", backend.name()),
        None => "`varek run` cannot work here until one backend is fixed.\n".into(),
    };
    diagnosis.findings.iter().map(finding).chain([verdict]).collect()
}

fn status(json: bool) -> anyhow::Result<String> {
    let places = Places::discover()?;
    let daemon = match Client::new(Home::new(&places.runtime_dir)).check_hooks() {
        Ok(()) => "running, with the hooks attached".into(),
        Err(varek_daemon::Error::NoDaemon) => "not running".into(),
        Err(varek_daemon::Error::NoBpf(why)) => format!("running, for `notify` runs only: {why}"),
        Err(other) => other.to_string(),
    };
    let runs = list_runs(&places.log_dir, 1)?;
    let existing = |path: &std::path::Path| path.exists().then(|| display_path(path));
    let fields = [
        ("version", json!(env!("CARGO_PKG_VERSION"))),
        ("config", json!(existing(&places.config))),
        ("policy", json!(places.policy.as_deref().map_or("baseline".into(), display_path))),
        (
            "ceiling",
            json!(existing(
                &std::path::Path::new(varek_policy::SYSTEM_CONFIG_DIR).join(varek_policy::CEILING_NAME)
            )),
        ),
        ("log_dir", json!(display_path(&places.log_dir))),
        ("public_key", json!(PublicKey::of_host(&places.key).map(|key| key.to_string()))),
        ("anchor", json!(places.anchor.as_deref().map(display_path))),
        ("run_as", json!(places.run_as)),
        ("daemon", json!(daemon)),
        ("live_runs", json!(runs.iter().filter(|run| run.state == RunState::Live).count())),
        ("latest_run", json!(runs.first().map(|run| display_safe(&run.run)))),
    ];
    if json {
        return Ok(to_json(&serde_json::Value::from_iter(fields)) + "\n");
    }
    let line = |(name, value): (&str, serde_json::Value)| {
        let text = if value.is_null() {
            "none".into()
        } else {
            value.as_str().map_or(value.to_string(), str::to_owned)
        };
        format!("{:12}{text}\n", name.replace('_', " ") + ":")
    };
    Ok(fields.into_iter().map(line).collect())
}
