//! `varek run`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Context;
use varek_evidence::display_safe;
use varek_policy::{Places, assemble};
use varek_sandbox::{Account, Outcome};
use varek_warden::{Backend, Choice, Request};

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
    #[arg(long)]
    policy: Option<PathBuf>,
    #[arg(long)]
    rule: Vec<OsString>,
    #[arg(long)]
    profile: Vec<OsString>,
    #[arg(long)]
    ceiling: Option<PathBuf>,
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
    /// Print no closing summary
    #[arg(long, short)]
    quiet: bool,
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
    /// The command to confine, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

impl Arguments {
    pub fn execute(self) -> ExitCode {
        let (quiet, program) = (self.quiet, display_safe(self.command[0].as_bytes()));
        let request = match self.into_request() {
            Ok(request) => request,
            Err(error) => return crate::complain(format_args!("{error:#}"), FAILED),
        };
        match varek_warden::run(request) {
            Ok(ended) => {
                if let Outcome::ExecFailed(errno) = ended.outcome {
                    crate::say(format_args!("cannot run {program}: {}", errno.desc()));
                }
                ended.notes.iter().for_each(crate::say);
                if !quiet {
                    crate::say(format_args!("{:?}", ended.summary.counts));
                }
                ExitCode::from(ended.outcome.exit_code())
            }
            Err(error) => crate::complain(&error, error.exit_code()),
        }
    }

    fn into_request(self) -> anyhow::Result<Request> {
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
        let workspace = std::env::current_dir().context("cannot find the current folder")?;
        let (keep, set) = split_variables(self.env)?;
        let path = set.iter().rfind(|(name, _)| name == "PATH").map(|(_, value)| value.clone());
        let sources = varek_policy::Request {
            policy: self.policy,
            profiles: self.profile,
            rules: self.rule,
            ceiling: self.ceiling,
            command: self.command.clone(),
            dry_run: self.dry_run,
            uid: account.identity.uid,
            home: account.home.clone(),
            workspace: std::env::var_os("PWD")
                .map(PathBuf::from)
                .filter(|pwd| pwd.is_absolute() && pwd.canonicalize().is_ok_and(|real| real == workspace))
                .unwrap_or(workspace.clone()),
            path: path.or_else(|| std::env::var_os("PATH")).unwrap_or_default(),
            protect: log.iter().cloned().collect(),
            places: places.clone(),
        };
        let policy = assemble(&sources)?;
        policy.notices.iter().for_each(crate::say);
        let mut evidence = varek_evidence::Options::new(&places.log_dir, &places.key);
        (evidence.file, evidence.anchor) = (log, places.anchor.clone());
        evidence.checkpoint_every = self.checkpoint_every.unwrap_or(evidence.checkpoint_every);
        let backend = match self.backend {
            BackendName::Auto => Choice::Auto,
            BackendName::Bpf => Choice::Only(Backend::Bpf),
            BackendName::Notify => Choice::Only(Backend::Notify),
        };
        Ok(Request {
            command: self.command,
            workspace,
            account,
            policy,
            places,
            backend,
            keep,
            set,
            evidence,
            began,
        })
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
