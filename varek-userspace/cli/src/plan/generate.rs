//! `varek plan generate`.

use std::env;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, ensure};
use clap::ValueEnum;
use varek_evidence::{display_path, list_runs};
use varek_plan::generate::{Draft, agentcore, claude, imported, watsonx};
use varek_plan::{Plan, Review};
use varek_policy::Places;
use varek_sandbox::{Account, find_program};

use super::{Output, stream};
use crate::policy::Selection;
use crate::{say, status_of};

/// How many others may start while an import runs.
const RECENT_RUNS: usize = 1000;
const MAX_REPORT_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy, ValueEnum)]
enum Source {
    /// Claude Code or the Claude Agent SDK: .claude/ and .mcp.json
    Claude,
    /// The graphs of langgraph.json, imported
    Langgraph,
    /// The agent that --entry names, imported
    OpenaiAgents,
    /// Bedrock AgentCore: agentcore/agentcore.json
    Agentcore,
    /// watsonx Orchestrate: the specifications of agents and toolkits
    Watsonx,
    /// The calls that an earlier run was allowed
    Stream,
}

#[derive(clap::Args)]
pub struct Args {
    /// What to read
    #[arg(long, value_enum)]
    from: Source,
    /// The project's folder [default: this one]; for `stream`, a stream or a run's id [default: the latest run]
    project: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
    /// Also name the steps that this policy refuses
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Leave out the steps for the language's runtime and the agent's own code
    #[arg(long)]
    no_runtime: bool,
    /// Add a model's host; may be repeated
    #[arg(long, value_name = "HOST[:PORT]")]
    model_host: Vec<String>,
    /// The region of AgentCore or watsonx.ai
    #[arg(long)]
    region: Option<String>,
    /// What to import, relative to the project; may be repeated
    #[arg(long, value_name = "FILE.py:NAME", required_if_eq("from", "openai-agents"))]
    entry: Vec<String>,
    /// The interpreter that has the project's packages [default: the project's .venv, or else python3]
    #[arg(long, value_name = "PROGRAM")]
    python: Option<PathBuf>,
    /// Set a variable for the import; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
    env: Vec<(String, String)>,
    /// Import the project's code with all your own rights
    #[arg(long)]
    no_confine: bool,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write NAME=VALUE")
}

impl Args {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let mut draft = Draft::new(!self.no_runtime);
        self.fill(&mut draft)?;
        for host in &self.model_host {
            draft.host("model", &if host.contains("://") { host.clone() } else { format!("https://{host}") });
        }
        let from = self.from.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
        let text =
            draft.finish(&format!("Written by `varek plan generate --from {from}`. Read it before use."))?;
        draft.gaps.iter().for_each(|gap| say(format_args!("not covered: {gap}")));
        self.output.write(&text)?;
        let mut complaints = Vec::new();
        if self.policy.is_some() {
            let plan = Plan::parse(&self.output.name(), text.as_bytes())?;
            complaints = Review::new(plan, &Selection::of(self.policy).load()?, None).complaints();
        }
        complaints.iter().for_each(say);
        Ok(status_of(complaints.is_empty()))
    }

    fn fill(&self, draft: &mut Draft) -> anyhow::Result<()> {
        let project = || {
            let named = self.project.as_deref().unwrap_or(Path::new("."));
            named.canonicalize().with_context(|| format!("cannot find {}", display_path(named)))
        };
        match self.from {
            Source::Stream => stream::draft(self.project.as_deref(), draft)?,
            Source::Claude => {
                let (folder, home) = (&project()?, &Account::invoking()?.home);
                let find_program = &|name: &str| program(name.as_ref(), folder).ok();
                claude::draft(&claude::Project { folder, home, find_program }, draft)?
            }
            Source::Agentcore => agentcore::draft(&project()?, self.region.as_deref(), draft)?,
            Source::Watsonx => watsonx::draft(&project()?, self.region.as_deref(), draft)?,
            Source::Langgraph if self.entry.is_empty() => {
                self.import("langgraph", &project()?, &imported::graphs(&project()?)?, draft)?
            }
            Source::Langgraph => self.import("langgraph", &project()?, &self.entry, draft)?,
            Source::OpenaiAgents => self.import("openai-agents", &project()?, &self.entry, draft)?,
        }
        Ok(())
    }

    fn import(
        &self,
        framework: &str,
        project: &Path,
        entries: &[String],
        draft: &mut Draft,
    ) -> anyhow::Result<()> {
        let own = Some(project.join(".venv/bin/python")).filter(|python| python.exists());
        let python = program(&self.python.clone().or(own).unwrap_or("python3".into()), &env::current_dir()?)?;
        let mut command = Command::new(if self.no_confine { python.clone() } else { env::current_exe()? });
        if self.no_confine {
            command.envs(self.env.clone());
        } else {
            command.args(["run", "--quiet", "--baseline", "--profile", "none"]);
            command
                .args(imported::confinement(project, &python)?.iter().map(|line| format!("--rule={line}")));
            command.args(self.env.iter().map(|(name, value)| format!("--env={name}={value}")));
            command.arg("--").arg(&python);
        }
        command.args(["-B", "-c", imported::ADAPTER, framework]).args(entries);
        command.current_dir(project).stdin(Stdio::null()).stdout(Stdio::piped());
        let mut child = command.spawn().context("cannot start the import")?;
        let mut report = Vec::new();
        child.stdout.take().context("no pipe")?.take(MAX_REPORT_BYTES).read_to_end(&mut report)?;
        ensure!(
            child.wait()?.success(),
            "cannot import the project with {}; if packages are missing, name their interpreter with --python. \
             An import can neither write to the project nor reach the network: see `varek refusals`",
            display_path(&python)
        );
        imported::draft(project, &report, draft)?;
        if self.no_runtime || self.no_confine {
            return Ok(());
        }
        // Libraries open files of their own, which only the import's stream shows.
        let runs = list_runs(&Places::discover()?.log_dir, RECENT_RUNS)?;
        let own = runs
            .iter()
            .filter(|run| run.warden_pid == Some(child.id().into()))
            .max_by_key(|run| run.started_ns);
        draft.note("what else the import used");
        stream::draft(Some(&own.context("cannot find the import's stream")?.stream), draft)
    }
}

fn program(name: &Path, folder: &Path) -> anyhow::Result<PathBuf> {
    Ok(folder.join(find_program(name.as_os_str(), &env::var_os("PATH").unwrap_or_default(), folder)?))
}
