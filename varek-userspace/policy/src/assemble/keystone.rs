//! The layer that keeps VAREK's own files from every agent.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use super::Request;
use crate::error::shown;
use crate::links::{Resolver, as_bytes, as_path};
use crate::load::Site;
use crate::load::lines::Lines;
use crate::places::{self, absolute};
use crate::{Error, Settings, Store};

const OWN: &str = "because \"VAREK's own keys, streams and state are closed to every agent\"";
const IN_FORCE: &str = "because \"the policy in force is closed to its agent\"";
const SECRET: &str = "because \"it holds a credential, of which the agent gets a placeholder\"";
const BUNDLE: &str = "write because \"a later run would trust it\"";
const SERVER: &str = "write because \"an MCP server's file and folder cannot be changed\"";

/// The rules for this host's places and this run's files, which go before the embedded ones.
pub fn lines(
    request: &Request,
    site: &Site,
    policies: &[PathBuf],
    settings: &Settings,
    resolver: &mut Resolver,
) -> Result<Lines, Error> {
    let own = &request.places;
    let system =
        [places::SYSTEM_CONFIG_DIR, places::SYSTEM_STATE_DIR, places::SYSTEM_LOG_DIR, places::RUNTIME_DIR];
    let homes = [site.home.as_path(), Path::new("/root")];
    let users = homes
        .iter()
        .flat_map(|home| [places::USER_STATE_DIR, places::USER_CONFIG_DIR].map(|name| home.join(name)));
    let chosen = [&own.state_dir, &own.log_dir, &own.runtime_dir, &own.packs_dir].map(PathBuf::clone);

    let mut keystone = Keystone { lines: Lines::default(), closed: Vec::new(), resolver };
    for folder in system.map(PathBuf::from).into_iter().chain(users).chain(chosen) {
        let Some(folder) = keystone.claim(&folder, OWN)? else { continue };
        if site.workspace.starts_with(&folder) {
            let folder = shown(&folder);
            return Err(Error::Refused(format!(
                "the workspace lies in {folder}, which is VAREK's own and closed to agents; move one of the two"
            )));
        }
        keystone.lines.add("deny path", &folder, "/", OWN);
        keystone.lines.add("deny host prefix", &socket(&folder), "/", OWN);
    }
    let files = [&own.key, &own.key.with_added_extension("pub"), &own.config].map(PathBuf::clone);
    for file in files.iter().chain(&own.anchor).chain(&request.protect) {
        let Some(file) = keystone.claim(file, OWN)? else { continue };
        keystone.lines.add("deny path", &file, "/", OWN);
        keystone.lines.add("deny host", &socket(&file), "", OWN);
        // A stream's later segments, and the compressed form of each.
        keystone.lines.add("deny path glob", &file, ".[0-9]*", OWN);
    }
    for file in policies.iter().chain(&own.policy).filter(|file| file.is_absolute()) {
        // `/dev/stdin` may be a file in disguise, or a pipe that has no name to protect.
        let real = file.canonicalize().ok();
        let is_descriptor = file.starts_with("/dev") || file.starts_with("/proc");
        if let Some(file) = if is_descriptor { real.as_ref() } else { Some(file) } {
            keystone.claim(file, IN_FORCE)?;
        }
    }
    for credential in &settings.credentials {
        if let Store::File(file) = &credential.store {
            if crate::resolve(file) == crate::resolve(&own.key) {
                return Err(Error::Refused(format!(
                    "the signing key cannot be the credential `{}`",
                    credential.name
                )));
            }
            keystone.claim(file, SECRET)?;
        }
    }
    // A real run whose policy lets a bundle be written does not start. A dry run lets every write through.
    for domain in settings.trust.iter().flat_map(|trust| &trust.domains).filter(|_| request.dry_run) {
        for name in crate::way_to(&domain.bundle) {
            keystone.lines.add("deny path exact", &name, "", BUNDLE);
        }
        // The rules beneath the folders above it now differ from any others', so they cannot be moved.
        keystone.lines.add("deny path", &crate::resolve(&domain.bundle), "/", BUNDLE);
    }
    for server in settings.subagents.iter().filter_map(|subagent| subagent.server.as_ref()) {
        let walk = keystone.resolver.walk(as_bytes(&server.path));
        for link in &walk.links {
            keystone.lines.add("deny path exact", as_path(link), "", SERVER);
        }
        // An interpreter takes modules from beside a script.
        keystone.lines.add(
            "deny path glob",
            as_path(&walk.end).parent().unwrap_or(Path::new("/")),
            "/*",
            SERVER,
        );
    }
    Ok(keystone.lines)
}

fn socket(path: &Path) -> PathBuf {
    as_path(&[b"unix:", as_bytes(path)].concat()).into()
}

struct Keystone<'a> {
    lines: Lines,
    closed: Vec<PathBuf>,
    resolver: &'a mut Resolver,
}

impl Keystone<'_> {
    /// Closes the object itself and pins the links that lead to it. Returns its real name unless it needs no more.
    fn claim(&mut self, path: &Path, because: &str) -> Result<Option<PathBuf>, Error> {
        if path.as_os_str().is_empty() {
            return Ok(None);
        }
        let walk = self.resolver.walk(as_bytes(&absolute(path)?));
        let real = as_path(&walk.end);
        if walk.exists
            && real.starts_with("/dev")
            && real.metadata().is_ok_and(|file| file.file_type().is_char_device())
        {
            return Ok(None);
        }
        for link in &walk.links {
            self.lines.add("deny path exact", as_path(link), "", &format!("write {because}"));
        }
        if self.closed.iter().any(|closed| real.starts_with(closed)) {
            return Ok(None);
        }
        // It may lie in the workspace, where `ls -l` and `git status` look at every name.
        self.lines.add("allow path exact", real, "", "lookup");
        self.lines.add("deny path exact", real, "", because);
        self.closed.push(real.into());
        Ok(Some(real.into()))
    }
}
