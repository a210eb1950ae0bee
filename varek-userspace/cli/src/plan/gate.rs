//! The options of `varek run` that concern plans.

use std::ffi::{OsStr, OsString};
use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use varek_evidence::display_path;
use varek_plan::{Breaker, FlowPolicy, Plan};
use varek_warden::{Flow, Request, Submission};

const MAX_SESSION_BYTES: usize = 256;

#[derive(clap::Args)]
#[group(id = "gate")]
pub struct Flags {
    /// Start only if every step of this plan is allowed
    #[arg(long, value_name = "FILE", conflicts_with = "dry_run")]
    plan: Option<PathBuf>,
    /// Also refuse every call that no step covers
    #[arg(long, requires = "plan")]
    hold_to_plan: bool,
    /// Follow labels along the plan's edges, and count refused plans
    #[arg(long, value_name = "FILE", requires = "plan")]
    flow_policy: Option<PathBuf>,
    /// Whose refused plans are counted together [default: default]
    #[arg(long, value_name = "ID", requires = "flow_policy", value_parser = session)]
    session: Option<String>,
    /// Where those counts are kept [default: breaker.state in the state folder]
    #[arg(long, value_name = "FILE", requires = "flow_policy")]
    breaker_state: Option<PathBuf>,
    /// Write the gate's outcome here, as one line
    #[arg(long, value_name = "FILE", requires = "plan")]
    gate_status: Option<PathBuf>,
}

fn session(id: &str) -> Result<String, String> {
    let fits = (1..=MAX_SESSION_BYTES).contains(&id.len());
    fits.then(|| id.into()).ok_or_else(|| format!("write 1 to {MAX_SESSION_BYTES} bytes"))
}

impl Flags {
    pub fn status(&self) -> Status {
        Status(self.gate_status.clone())
    }

    /// Reads the files, and has the keystone shut them.
    pub fn submission(self, sources: &mut varek_policy::Request) -> anyhow::Result<Option<Submission>> {
        let Some(plan) = &self.plan else { return Ok(None) };
        for file in [plan].into_iter().chain(&self.flow_policy).chain(&self.gate_status) {
            // A descriptor may be a file in disguise, or a pipe that has no name to protect.
            let named = if is_descriptor(file) { file.canonicalize().ok() } else { Some(file.clone()) };
            sources.protect.extend(named);
        }
        let mut submission = Submission { plan: Plan::read(plan)?, hold: self.hold_to_plan, flow: None };
        if let Some(file) = &self.flow_policy {
            let state = self.breaker_state.unwrap_or_else(|| sources.places.state_dir.join("breaker.state"));
            // Through a link and by its own name, one file must have one lock.
            let named = std::path::absolute(state)?;
            let breaker = Breaker::new(varek_policy::resolve(&named));
            sources.protect.extend(breaker.files().into_iter().chain([named]));
            let session = self.session.unwrap_or("default".into());
            submission.flow = Some(Flow::new(FlowPolicy::read(file)?, breaker, session)?);
        }
        Ok(Some(submission))
    }
}

fn is_descriptor(file: &Path) -> bool {
    file.starts_with("/dev/fd") || file.starts_with("/proc") || file.parent() == Some(Path::new("/dev"))
}

/// Where `--gate-status` goes.
pub struct Status(Option<PathBuf>);

impl Status {
    /// For a command line that does not parse, which must not leave an earlier run's `PASS` standing.
    pub fn among(words: impl Iterator<Item = OsString>) -> Self {
        let mut own = words.take_while(|word| word != "--");
        let file = std::iter::from_fn(|| match own.next()? {
            word if word == "--gate-status" => {
                Some(own.next().filter(|file| !file.as_bytes().starts_with(b"-")))
            }
            word => Some(
                word.as_bytes().strip_prefix(b"--gate-status=").map(|file| OsStr::from_bytes(file).into()),
            ),
        });
        Self(file.flatten().next().map(PathBuf::from))
    }

    /// Counts the run's plan and reports the outcome. Returns the exit code if the run must not start.
    pub fn admit(&self, request: &mut Request) -> anyhow::Result<Option<u8>> {
        let Some(gate) = &mut request.gate else { return Ok(None) };
        gate.count()?;
        let (line, exit_code) = (gate.status(), gate.exit_code());
        if let Some((gate, exit_code)) = request.gate.as_ref().zip(exit_code) {
            gate.review.complaints().iter().for_each(crate::say);
            let stream = display_path(&gate.record_refusal(request, exit_code)?.path);
            crate::say(format_args!("the plan is {}: {line}; stream: {stream}", gate.review.verdict()));
        }
        self.write(&line).map(|()| exit_code)
    }

    /// For a run that fails by VAREK's own doing, which the caller reports anyway.
    pub fn fail(&self, error: &str) {
        let _ = self.write(&format!("ERROR {}", error.lines().next().unwrap_or_default()));
    }

    fn write(&self, line: &str) -> anyhow::Result<()> {
        let Some(file) = &self.0 else { return Ok(()) };
        let mut options = OpenOptions::new();
        match is_descriptor(file) {
            true => options.append(true),
            // An earlier agent may have left a link in its place.
            false => options.write(true).create(true).truncate(true).custom_flags(nix::libc::O_NOFOLLOW),
        };
        let written = options.open(file).and_then(|mut file| file.write_all(format!("{line}\n").as_bytes()));
        written.with_context(|| format!("cannot write {}", display_path(file)))
    }
}
