//! `varek run`, and `varek preflight`, which takes the same options.

use std::ffi::OsString;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use serde_json::json;
use varek_evidence::{display_safe, to_json};
use varek_policy::{Places, assemble};
use varek_sandbox::{Account, Outcome};
use varek_warden::{Backend, Choice, Gate, Request, rehearse};

use crate::policy::{Selection, describe};
use crate::summary;

/// The status for any failure of VAREK's own.
pub const FAILED: u8 = 125;

#[derive(Clone, Copy, clap::ValueEnum)]
enum BackendName {
    /// `bpf` where it works, and otherwise `notify`
    Auto,
    /// Decide in the kernel; needs BPF-LSM, and root or a running daemon
    Bpf,
    /// Decide in the mediator; works for any user
    Notify,
}

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    workspace: crate::disposable::Flags,
    /// Print no closing summary
    #[arg(long, short)]
    quiet: bool,
    /// Only check that the run could start, as `varek preflight` does
    #[arg(long)]
    check_startup: bool,
    #[arg(long, hide = true)]
    writable_exec: bool,
    #[arg(long, hide = true)]
    stderr_lines: bool,
    /// The command to confine, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct Preflight {
    #[command(flatten)]
    options: Options,
    /// Also run `true` under the policy
    #[arg(long)]
    run: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
struct Options {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    egress: crate::egress::Flags,
    #[command(flatten)]
    gate: crate::plan::gate::Flags,
    #[command(flatten)]
    identity: crate::identity::Flags,
    #[command(flatten)]
    approvals: crate::authority::Flags,
    /// Pass one of your variables on, or set one
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// Where calls are decided
    #[arg(long, value_enum, default_value = "auto")]
    backend: BackendName,
    /// Write the stream here instead of in the log folder
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// Only record what the policy would refuse; VAREK's own files, the ceiling and credential stores stay shut
    #[arg(long)]
    dry_run: bool,
    /// Run as this user; needs root [default: you, or whoever ran sudo]
    #[arg(long, value_name = "USER")]
    run_as: Option<String>,
    /// Print the rules in force before the command starts
    #[arg(long)]
    show_policy: bool,
    /// Sign the stream with this key instead of the host's
    #[arg(long, value_name = "FILE")]
    sign_key: Option<PathBuf>,
    /// Copy every signature to this file or FIFO
    #[arg(long, value_name = "FILE")]
    anchor: Option<PathBuf>,
    /// Sign at least once for this many records
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    checkpoint_every: Option<u32>,
}

impl Arguments {
    pub fn execute(self) -> ExitCode {
        let (quiet, program) = (self.quiet, display_safe(self.command[0].as_bytes()));
        for (is_given, notice) in [
            (self.writable_exec, "--writable-exec changes nothing: exec rules say what can be launched"),
            (self.stderr_lines, "--stderr-lines changes nothing: the agent keeps its own standard error"),
        ] {
            is_given.then(|| crate::say(notice));
        }
        let status = self.options.gate.status();
        let fail = |error: String, code| {
            status.fail(&error);
            crate::complain(error, code)
        };
        let mut request = match self.options.into_request(self.command, quiet) {
            Ok(request) => request,
            Err(error) => return fail(format!("{error:#}"), FAILED),
        };
        request.workspace_mode = self.workspace.mode();
        if self.check_startup {
            return rehearse(&request)
                .map_or_else(|error| crate::complain(error, FAILED), |_| ExitCode::SUCCESS);
        }
        match status.admit(&mut request) {
            Ok(None) => {}
            Ok(Some(refused)) => return ExitCode::from(refused),
            Err(error) => return fail(format!("{error:#}"), FAILED),
        }
        match varek_warden::run(&request) {
            Ok(ended) => {
                if let Outcome::ExecFailed(errno) = ended.outcome {
                    crate::say(format_args!("cannot run {program}: {}", errno.desc()));
                }
                ended.notes.iter().for_each(crate::say);
                if !quiet {
                    crate::say(summary::of(&ended, &request));
                }
                ExitCode::from(ended.outcome.exit_code())
            }
            Err(error) => fail(error.to_string(), error.exit_code()),
        }
    }
}

impl Preflight {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let request = self.options.into_request(vec!["true".into()], true)?;
        // A run lets go of its standard output.
        let mut output = std::fs::File::from(std::io::stdout().as_fd().try_clone_to_owned()?);
        let outcome = rehearse(&request).map_err(|error| error.to_string()).and_then(|rehearsal| match self
            .run
            .then(|| varek_warden::run(&request))
            .transpose()
            .map_err(|error| error.to_string())?
        {
            Some(ended) if ended.outcome != Outcome::Exited(0) => {
                Err(format!("`true` fails under this policy; {}", summary::of(&ended, &request)))
            }
            _ => Ok(rehearsal),
        });
        let policy = &request.policy.path;
        let report = match &outcome {
            _ if self.json => {
                let (run, why) = (outcome.as_ref().ok(), outcome.as_ref().err());
                to_json(&json!({ "ok": run.is_some(), "policy": policy, "run": run, "error": why }))
            }
            Ok(rehearsal) => format!("ok: {policy} can run on {}", rehearsal.backend.name()),
            Err(why) => format!("failed: {why}"),
        };
        writeln!(output, "{report}")?;
        Ok(crate::status_of(outcome.is_ok()))
    }
}

impl Options {
    fn into_request(self, command: Vec<OsString>, quiet: bool) -> anyhow::Result<Request> {
        let began = Instant::now();
        let mut places = Places::discover()?;
        let absolute = |path: Option<PathBuf>| path.map(std::path::absolute).transpose();
        let log = absolute(self.log)?;
        places.key = absolute(self.sign_key)?.unwrap_or(places.key);
        places.anchor = absolute(self.anchor)?.or(places.anchor);
        let account = match self.run_as.as_ref().or(places.run_as.as_ref()) {
            Some(name) => Account::named(name)?,
            None => Account::invoking()?,
        };
        let (keep, set) = split_variables(self.env)?;
        let mut sources = self.selection.request(&account, &places)?;
        (sources.command, sources.dry_run) = (command, self.dry_run);
        let egress = self.egress.resolve()?;
        let proofs = self.identity.proofs();
        sources.protect.extend(proofs.files());
        sources.protect.extend(varek_disposable::Store::new(&places.state_dir).open_stages()?);
        sources.protect.extend(log.iter().chain(&egress.secrets_conf).cloned());
        if let Some((_, path)) = set.iter().rfind(|(name, _)| name == "PATH") {
            sources.path = path.clone();
        }
        sources.given_variables = keep.iter().chain(set.iter().map(|(name, _)| name)).cloned().collect();
        let submission = self.gate.submission(&mut sources)?;
        let mut policy = assemble(&sources)?;
        let gate = Gate::decide(submission, &sources, &mut policy)?;
        policy.notices.iter().for_each(crate::say);
        if self.show_policy {
            crate::say(describe(&policy));
        }
        let mut evidence = varek_evidence::Options::new(&places.log_dir, &places.key);
        (evidence.file, evidence.anchor) = (log, places.anchor.clone());
        evidence.checkpoint_every = self.checkpoint_every.unwrap_or(evidence.checkpoint_every);
        let backend = match self.backend {
            BackendName::Auto => Choice::Auto,
            BackendName::Bpf => Choice::Only(Backend::Bpf),
            BackendName::Notify => Choice::Only(Backend::Notify),
        };
        let asking = self.approvals.asking(quiet);
        let mut request = Request {
            workspace_mode: Default::default(),
            principal: Default::default(),
            asking,
            sources,
            policy,
            gate,
            account,
            backend,
            keep,
            set,
            egress,
            evidence,
            began,
        };
        request.identify(proofs)?;
        Ok(request)
    }
}

type Pairs = Vec<(OsString, OsString)>;

/// The names to pass on, and the pairs to set.
fn split_variables(words: Vec<OsString>) -> anyhow::Result<(Vec<OsString>, Pairs)> {
    let (mut keep, mut set) = (Vec::new(), Vec::new());
    for word in words {
        let mut parts = word.as_bytes().splitn(2, |&byte| byte == b'=').map(std::ffi::OsStr::from_bytes);
        match (parts.next().filter(|name| !name.is_empty()), parts.next()) {
            (Some(name), Some(value)) => set.push((name.into(), value.into())),
            (Some(name), None) => keep.push(name.into()),
            (None, _) => anyhow::bail!("`--env` needs a name: write `--env NAME` or `--env NAME=VALUE`"),
        }
    }
    Ok((keep, set))
}
