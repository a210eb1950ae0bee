//! From what an operator asks for to the terms of a grant, refusing one that could never hold or would mislead.

use std::fs::File;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use varek_evidence::approval::{ABSENT, Effect, GRANT_FORMAT, Principals, Terms, policy_digest};
use varek_evidence::{display_path, display_safe, now_seconds, sha256_of};
use varek_policy::{Effective, Probe};
use varek_solver::Solver;

const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);
/// The last second that a record's time can hold.
const LAST_SECOND: u64 = u64::MAX / 1_000_000_000;

pub struct Draft {
    pub effect: Effect,
    /// With its path resolved, and a launch's zeroth argument as typed.
    pub call: Probe,
    /// Those that led to the path.
    pub links: Vec<PathBuf>,
    /// It is for all that lies beneath the path.
    pub is_folder: bool,
    pub principal: String,
    pub subagent: Option<String>,
    pub workspace: Option<PathBuf>,
    /// Hex digits, `current` or `absent`.
    pub version: Option<String>,
    pub from: SystemTime,
    pub lasts: Duration,
    pub uses: u64,
    pub issued_by_uid: u32,
}

#[derive(Debug, thiserror::Error)]
pub enum Unfit {
    #[error("{0} has no `ask` rule; give the run's --policy and --rule")]
    NothingAsks(String),
    #[error(
        "an agent could have made the link {}; name {} if you mean it",
        display_path(link),
        display_safe(real)
    )]
    Link { link: PathBuf, real: String },
    #[error("the policy has no such sub-agent")]
    NoSubAgent,
    #[error("a grant can name only UTF-8 text")]
    NotText,
    #[error(
        "a principal is uid:N, run: and all 32 digits, user:https://ISSUER#SUBJECT, or spiffe://DOMAIN/PATH"
    )]
    Principal,
    #[error("a grant lasts from 1s to 366 days")]
    Lifetime,
    #[error("that grant would have expired already, or begins centuries from now")]
    Window,
    #[error("a version is 64 hex digits, `current` or `absent`")]
    Version,
    #[error("`--version` is for one file, and a regular one")]
    NoFile,
    #[error("the run can change that file without asking, so no version of it can be relied on")]
    Changeable,
    #[error("cannot read {}: {cause}", display_safe(path))]
    Unreadable { path: String, cause: std::io::Error },
}

impl Draft {
    /// The store gives them their id and epoch. With them comes whether the call is one that needs an answer, which
    /// a folder is taken to be.
    pub fn terms(self, policy: &Effective) -> Result<(Terms, bool), Unfit> {
        let (resource, arguments) = self.object()?;
        let subject =
            policy.subjects().filter(|(name, _)| name.is_none() || *name == self.subagent.as_deref());
        let solver = Solver::new(subject.last().map_or(&policy.enforced, |(_, layers)| layers).clone());
        let is_declared = |name: &String| policy.settings.subagents.iter().any(|known| known.name == *name);
        if solver.approved().is_none() {
            return Err(Unfit::NothingAsks(policy.path.clone()));
        } else if let Some(link) =
            self.links.iter().find(|link| solver.may_write(link.as_os_str().as_encoded_bytes()))
        {
            return Err(Unfit::Link { link: link.clone(), real: resource });
        } else if !self.subagent.as_ref().is_none_or(is_declared) {
            return Err(Unfit::NoSubAgent);
        } else if !Principals::is_well_formed(&self.principal) {
            return Err(Unfit::Principal);
        }
        let (not_before, expires) = self.window()?;
        let version =
            self.version.as_ref().map(|given| self.version_of(&resource, given, &solver)).transpose()?;
        let is_asked = self.is_folder || solver.decide(&self.call.question()).asks();
        let workspace =
            self.workspace.map(|path| path.into_os_string().into_string().or(Err(Unfit::NotText)));
        let terms = Terms {
            varek_grant: GRANT_FORMAT,
            id: String::new(),
            principal: self.principal,
            subagent: self.subagent,
            effect: self.effect,
            resource,
            arguments,
            workspace: workspace.transpose()?,
            version,
            policy: policy_digest(&policy.sha256, policy.written()),
            not_before,
            expires,
            epoch: 0,
            uses: self.uses,
            issued_by_uid: self.issued_by_uid,
        };
        Ok((terms, is_asked))
    }

    fn object(&self) -> Result<(String, Option<Vec<String>>), Unfit> {
        let text = |bytes: &[u8]| String::from_utf8(bytes.into()).or(Err(Unfit::NotText));
        Ok(match &self.call {
            Probe::Open { path, .. } if self.is_folder => {
                (format!("{}/", text(path)?.trim_end_matches('/')), None)
            }
            Probe::Exec { path, argv } if argv.len() > 1 => {
                let mut words = argv.iter().map(|word| text(word)).collect::<Result<Vec<_>, _>>()?;
                words[0] = words[0].rsplit('/').next().unwrap_or_default().into();
                (text(path)?, Some(words))
            }
            Probe::Open { path, .. } | Probe::Exec { path, .. } => (text(path)?, None),
            Probe::Unix { path } => (format!("unix:{}", text(path)?), None),
            call => (call.object(), None),
        })
    }

    fn window(&self) -> Result<(u64, u64), Unfit> {
        if !(Duration::from_secs(1)..=LONGEST).contains(&self.lasts) {
            return Err(Unfit::Lifetime);
        }
        let begins = self.from.duration_since(UNIX_EPOCH).or(Err(Unfit::Window))?;
        let expires = (begins + self.lasts).as_secs();
        (now_seconds() < expires && expires < LAST_SECOND)
            .then_some((begins.as_secs(), expires))
            .ok_or(Unfit::Window)
    }

    fn version_of(&self, path: &str, given: &str, solver: &Solver) -> Result<String, Unfit> {
        if self.is_folder || !matches!(self.call, Probe::Open { .. } | Probe::Exec { .. }) {
            return Err(Unfit::NoFile);
        } else if solver.may_write(path.as_bytes()) {
            return Err(Unfit::Changeable);
        }
        let given = given.to_ascii_lowercase();
        let digits = given.strip_prefix("sha256:").unwrap_or(&given);
        if given == ABSENT || hex::decode(digits).is_ok_and(|bytes| bytes.len() == 32) {
            return Ok(digits.into());
        } else if given != "current" {
            return Err(Unfit::Version);
        }
        match std::fs::metadata(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(ABSENT.into()),
            Ok(found) if !found.is_file() => Err(Unfit::NoFile),
            _ => File::open(path)
                .and_then(sha256_of)
                .map_err(|cause| Unfit::Unreadable { path: path.into(), cause }),
        }
    }
}
