//! `varek container`.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use serde_json::json;
use varek_evidence::display_path;
use varek_policy::{Places, read_text};
use varek_warden::container::{Bundle, Invocation, Order, hook};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add VAREK's hook and seccomp profile to an OCI bundle, for one container
    Prepare(Prepare),
    /// Run runc or crun, after preparing the bundle of a container that is annotated `varek.dev/policy`
    Wrap {
        /// The runtime's program
        runtime: OsString,
        /// Its arguments
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// The `createRuntime` hook that a prepared bundle names
    #[command(hide = true)]
    Hook { folder: PathBuf },
}

#[derive(clap::Args)]
pub struct Prepare {
    /// The container's policy; its paths are the container's
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,
    /// Only record what the policy would refuse
    #[arg(long)]
    dry_run: bool,
    /// Start only if this plan is allowed, and refuse every call that no step covers
    #[arg(long, value_name = "FILE", conflicts_with = "dry_run")]
    plan: Option<PathBuf>,
    /// Follow labels along the plan's edges, and count refused plans
    #[arg(long, value_name = "FILE", requires = "plan")]
    flow_policy: Option<PathBuf>,
    /// Verify servers against these authorities instead of the node's
    #[arg(long, value_name = "FILE")]
    trust_bundle: Option<PathBuf>,
    /// Resolve the policy's host names at this server instead of at the container's own
    #[arg(long, value_name = "ADDR[:PORT]", value_parser = crate::egress::name_server)]
    dns_server: Option<std::net::SocketAddr>,
    /// Run for the user whose token is in this file
    #[arg(long, value_name = "FILE")]
    on_behalf_of: Option<PathBuf>,
    /// The folder that holds config.json
    bundle: PathBuf,
}

impl Command {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Prepare(prepare) => prepare.execute()?,
            Self::Hook { folder } => hook(&Places::discover()?, &folder, std::io::stdin().lock())?,
            Self::Wrap { runtime, arguments } => {
                let invocation = Invocation::of(&arguments);
                let prepared = varek_node::prepare_for(&invocation, &std::env::current_exe()?);
                prepared.inspect_err(|error| log(invocation.log.as_deref(), error))?;
                let error = std::process::Command::new(&runtime).args(arguments).exec();
                return Err(error).context(format!("cannot run {}", display_path(runtime.as_ref())));
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Prepare {
    fn execute(self) -> anyhow::Result<()> {
        let text = |file: &PathBuf| {
            String::from_utf8(read_text(file)?)
                .with_context(|| format!("{} is not UTF-8", display_path(file)))
        };
        let optional = |file: &Option<PathBuf>| file.as_ref().map(text).transpose();
        let order = Order {
            policy_name: std::path::absolute(&self.policy)?.to_string_lossy().into(),
            policy: Some(text(&self.policy)?),
            dry_run: self.dry_run,
            dns_server: self.dns_server,
            plan: optional(&self.plan)?,
            flow_policy: optional(&self.flow_policy)?,
            trust_bundle: optional(&self.trust_bundle)?,
            on_behalf_of: optional(&self.on_behalf_of)?,
            ..Order::default()
        };
        Ok(Bundle::open(&self.bundle)?.prepare(&Places::discover()?, &std::env::current_exe()?, &order)?)
    }
}

/// containerd reports the last error in the runtime's log, and not what it printed.
fn log(file: Option<&Path>, error: &varek_node::Error) {
    let line = json!({ "level": "error", "msg": format!("varek: {error}") });
    if let Some(Ok(mut log)) = file.map(|file| std::fs::File::options().create(true).append(true).open(file))
    {
        let _ = writeln!(log, "{line}");
    }
}
