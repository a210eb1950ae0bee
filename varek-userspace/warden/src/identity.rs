//! On whose behalf a run acts: verifying that before it starts, and keeping the proofs from its agent.

mod expiry;
mod fetchers;
mod folders;

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use varek_evidence::now_seconds as now;
use varek_evidence::{Agent, Delegate, OnBehalfOf, OnExpiry, VerifiedUser, display_path};
pub use varek_identity::{Principal, Zeroizing};
use varek_identity::{Svid, User};
use varek_policy::{Effective, Settings};

pub(crate) use self::expiry::notes;
use self::fetchers::Fetchers;
use crate::egress::ensure_shut;
use crate::{Error, Request};

const MAX_PROOF_BYTES: u64 = 1 << 20;

/// Where a token, a certificate or a key is.
pub enum Proof {
    File(PathBuf),
    Held(Zeroizing<Vec<u8>>),
}

/// What a run offers to show who it is for.
#[derive(Default)]
pub struct Proofs {
    pub token: Option<Proof>,
    pub svid: Option<Proof>,
    /// If it is not in `svid`.
    pub svid_key: Option<Proof>,
    /// Only record an expiry, and let the run go on.
    pub outlives_expiry: bool,
}

impl Proof {
    fn read(&self) -> Result<Zeroizing<Vec<u8>>, Error> {
        let path = match self {
            Self::Held(bytes) => return Ok(bytes.clone()),
            Self::File(path) => path,
        };
        // Growing would leave copies behind.
        let mut bytes = Zeroizing::new(Vec::with_capacity(MAX_PROOF_BYTES as usize + 1));
        let read = File::open(path).and_then(|file| file.take(MAX_PROOF_BYTES + 1).read_to_end(&mut bytes));
        let read = read.and_then(|length| match length as u64 {
            ..=MAX_PROOF_BYTES => Ok(bytes),
            _ => Err(io::Error::other("it is over 1 MiB")),
        });
        // A token given in place of its file's name must not be repeated.
        let name = display_path(path);
        read.map_err(|error| Error::Unmet(format!("cannot read {name}: {error}")))
    }
}

impl Proofs {
    /// For the keystone. A pipe has no name to close, and is empty once it has been read.
    pub fn files(&self) -> Vec<PathBuf> {
        let files = [&self.token, &self.svid, &self.svid_key].into_iter().filter_map(|proof| match proof {
            Some(Proof::File(path)) if path.canonicalize().is_ok() => std::path::absolute(path).ok(),
            _ => None,
        });
        files.collect()
    }

    /// Checks them against the `trust` lines, and `require on-behalf-of` against them. It starts no thread.
    pub fn verify(&self, settings: &Settings, options: &varek_egress::Options) -> Result<Principal, Error> {
        let mut principal = Principal { outlives_expiry: self.outlives_expiry, ..Principal::default() };
        if self.outlives_expiry && settings.revoke_at_expiry {
            let why = "a ceiling says `require on-behalf-of`, so no run outlives its token";
            return Err(Error::Unmet(format!("{why}; leave out `--on-behalf-of-expiry record`")));
        }
        if let Some(token) = &self.token {
            let (text, fetchers) = (token.read()?, Fetchers::new(settings, options).map_err(Error::Unmet)?);
            let token = User::token_in(&text).map_err(|flaw| unmet(flaw.into()))?;
            let (own, ceilings) = (|url: &str| fetchers.get(false, url), |url: &str| fetchers.get(true, url));
            principal.user =
                Some(User::verify(token, &settings.trust, &own, &ceilings, now()).map_err(unmet)?);
            principal.trusted_files = fetchers.trusted_files();
        }
        if let Some(svid) = &self.svid {
            let (chain, key) = (svid.read()?, self.svid_key.as_ref().map(Proof::read).transpose()?);
            let verified = Svid::verify(&chain, key.as_ref().unwrap_or(&chain), &settings.trust, now());
            principal.svid = Some(verified.map_err(unmet)?);
        }
        ensure_user(settings, &principal).map(|()| principal)
    }
}

fn unmet(error: varek_identity::Error) -> Error {
    Error::Unmet(error.to_string())
}

fn ensure_user(settings: &Settings, principal: &Principal) -> Result<(), Error> {
    match settings.require_user && principal.user.is_none() {
        true => Err(Error::Unmet(
            "the rules say `require on-behalf-of`; give the user's token with --on-behalf-of FILE".into(),
        )),
        false => Ok(()),
    }
}

impl Request {
    /// Verifies the proofs and makes the run theirs. Their [`Proofs::files`] must be among `sources.protect`.
    pub fn identify(&mut self, proofs: Proofs) -> Result<(), Error> {
        let (files, settings) = (proofs.files(), &self.policy.settings);
        files.iter().try_for_each(|file| ensure_one_way(file))?;
        ensure_shut(&self.policy, &files, &[]).map_err(Error::Unmet)?;
        self.principal = proofs.verify(settings, &self.egress)?;
        self.egress.user_token_sha256 = self.principal.user.as_ref().map(|user| user.token_sha256.clone());
        if proofs.token.is_none() {
            // This run's agent could plant an authority for the next. Where none can be loaded, none is trusted.
            let fetchers = Fetchers::new(settings, &self.egress);
            self.principal.trusted_files = fetchers.map(|it| it.trusted_files()).unwrap_or_default();
        }
        self.ensure_token_withheld()
    }

    /// Refuses a run that lacks its user, or whose agent could change what it is verified against.
    pub(crate) fn ensure_identified(&self, policy: &Effective) -> Result<(), Error> {
        ensure_user(&policy.settings, &self.principal)?;
        // Also when this run shows no SVID: its agent could plant an authority for the next.
        let domains = policy.settings.trust.iter().flat_map(|layer| &layer.domains);
        let files = domains.map(|domain| &domain.bundle).chain(&self.principal.trusted_files);
        let files = Vec::from_iter(files.cloned());
        let folders = folders::swappable(policy, &self.sources.workspace, &files);
        ensure_shut(policy, &[], &[files, folders].concat()).map_err(Error::Unmet)
    }

    /// Why a live run cannot take this policy.
    pub(crate) fn identity_obstacle(&self, new: &Effective) -> Option<String> {
        if new.settings.trust != self.policy.settings.trust {
            return Some("`trust` lines cannot change in a live run".into());
        }
        self.ensure_identified(new).err().map(|error| error.to_string())
    }

    /// A token is often in a variable as well, which a profile or `--env` might pass on.
    fn ensure_token_withheld(&self) -> Result<(), Error> {
        let Some(user) = &self.principal.user else { return Ok(()) };
        let spec = self.spec()?;
        let arguments = spec.argv.iter().map(|word| ("an argument".into(), word));
        let variables =
            spec.env.iter().map(|(name, value)| (format!("the variable {}", name.display()), value));
        match arguments.chain(variables).find(|(_, text)| user.has_token_in(text.as_encoded_bytes())) {
            Some((place, _)) => {
                Err(Error::Unmet(format!("{place} would give the agent the user's token; leave it out")))
            }
            None => Ok(()),
        }
    }
}

/// The keystone closes a file by its name, so the agent must have no other way to it.
fn ensure_one_way(file: &Path) -> Result<(), Error> {
    let Some(own) = file.metadata().ok().filter(|own| own.is_file()) else { return Ok(()) };
    let held = fs::read_dir("/proc/self/fd").map_err(Error::during("list VAREK's descriptors"))?;
    let mut held = held.flatten().filter_map(|entry| entry.path().metadata().ok());
    let why = if held.any(|other| (other.dev(), other.ino()) == (own.dev(), own.ino())) {
        "is open on a descriptor that the agent would inherit; name the file, or use a pipe"
    } else if own.nlink() > 1 {
        "has another hard link, through which the agent might read it; use a copy"
    } else {
        return Ok(());
    };
    Err(Error::Unmet(format!("{} {why}", display_path(file))))
}

/// For `run_start`.
pub fn on_behalf_of(principal: &Principal) -> OnBehalfOf {
    let Principal { user, svid, outlives_expiry, .. } = principal.clone();
    let on_expiry = if outlives_expiry { OnExpiry::Record } else { OnExpiry::Revoke };
    let actors = user.iter().flat_map(|user| user.actors.clone());
    OnBehalfOf {
        on_expiry: (user.is_some() || svid.is_some()).then_some(on_expiry),
        actors: actors.map(|actor| Delegate { subject: actor.subject, issuer: actor.issuer }).collect(),
        user: user.map(|user| VerifiedUser {
            issuer: user.issuer,
            audience: user.audience,
            ceiling_audiences: user.ceiling_audiences,
            subject: user.subject,
            expires: user.expires,
            token_sha256: user.token_sha256,
            key_thumbprint: user.key_thumbprint,
        }),
        agent: Agent {
            expires: svid.as_ref().map(|svid| svid.expires),
            spiffe_id: svid.map(|svid| svid.spiffe_id),
            ..Agent::default()
        },
    }
}
