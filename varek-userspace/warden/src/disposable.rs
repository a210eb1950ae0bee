//! A run on a copy-on-write view of its workspace.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{getegid, geteuid};
use serde::{Deserialize, Serialize};
use serde_json::json;
use varek_common::flags;
use varek_disposable::{Held, Origin, Store, Witness, Workspace};
use varek_evidence::{display_path, display_safe, sha256_hex};
use varek_policy::{Effective, FlagMatch, Layers, Places, Question, Role, Rule, Verdict, git_folder};
use varek_sandbox::{Identity, Overlay, Spec};
use varek_solver::Solver;
use varek_sys::process::Mount;

use crate::rules::Rules;
use crate::scribe::Scribe;
use crate::{Error, Request};

/// Where a run's changes to its workspace go.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Direct,
    Disposable,
    /// To those of an earlier disposable run: the one whose id starts like this, or else the latest.
    Resume(Option<String>),
}

/// The store, for a command that has one thread and will start no run.
pub fn open_store(places: &Places) -> Store {
    // An agent can leave files that their owner cannot read. Without this, the first of them is reported.
    let _ = Identity::override_own_modes();
    // Removing a folder takes a descriptor for each level.
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
    Store::new(&places.state_dir)
}

/// The view of a run that is starting or live. A direct run has none.
pub(crate) struct View(Option<(Held, Terms, Arc<Witness>)>);

/// What the store keeps of a policy.
#[derive(Serialize, Deserialize)]
struct Terms {
    fingerprint: Vec<String>,
    layers: Arc<Layers>,
}

/// Whether the policy of a workspace's runs lets the agent read a file, with no one asked.
pub fn readable_in(workspace: &Workspace) -> Result<impl Fn(&Path) -> bool + use<>, varek_disposable::Error> {
    let solver = Solver::new(workspace.policy::<Terms>()?.layers);
    Ok(move |file: &Path| {
        solver.decide(&Question::Open { path: file.as_os_str().as_bytes(), flags: 0 }).verdict
            == Verdict::Satisfied
    })
}

impl View {
    /// Takes or makes the view, and has the sandbox mount it.
    pub fn open(request: &Request, spec: &mut Spec) -> Result<Self, Error> {
        let store = Store::new(&request.sources.places.state_dir);
        let run = match &request.workspace_mode {
            Mode::Direct => return Ok(Self(None)),
            Mode::Disposable => None,
            Mode::Resume(run) => Some(run.as_deref()),
        };
        let (folders, policy) = (folders(request, &spec.cwd)?, fingerprint(&request.policy));
        let (uid, dry_run) = (spec.user.uid, request.sources.dry_run);
        let origin = Origin { workspace: &spec.cwd, folders: &folders, uid, dry_run };
        let held = match run {
            None => store.create(&origin)?,
            Some(run) => {
                let held = store.find(run, &spec.cwd)?.resume()?;
                match obstacle(&held, &origin, &policy)? {
                    Some(why) => {
                        return Err(Error::Unmet(format!(
                            "cannot resume run {}: {why}",
                            held.manifest.name()
                        )));
                    }
                    None => held,
                }
            }
        };
        if folders.iter().any(|folder| !folder.starts_with(&spec.cwd)) {
            // From a subfolder git looks upwards, and would stop at the edge of the view.
            spec.env.push(("GIT_DISCOVERY_ACROSS_FILESYSTEM".into(), "1".into()));
        }
        for (number, folder) in folders.into_iter().enumerate() {
            spec.overlays.push(Overlay {
                upper: held.upper(number),
                work: held.fresh_work(number)?,
                user_marks: held.manifest.user_marks,
                read_only: folder != spec.cwd && is_read_only(&folder),
                folder,
            });
        }
        let witness = Witness::new(&held)?.into();
        Ok(Self(Some((
            held,
            Terms { fingerprint: policy, layers: request.policy.enforced.clone() },
            witness,
        ))))
    }

    /// Names the view after the run, and says in the stream that its changes do not reach the original.
    pub fn begin(&mut self, scribe: &Scribe) -> Result<(), Error> {
        let Some((held, terms, witness)) = &mut self.0 else { return Ok(()) };
        scribe.witness.get_or_init(|| witness.clone());
        let folders =
            Vec::from_iter(held.manifest.folders.iter().map(|folder| folder.path.to_string_lossy()));
        let stream = &mut scribe.desk().stream;
        stream.event("disposable", json!({ "folders": folders, "resumes": held.manifest.runs.last() }))?;
        Ok(held.begin(stream.run_id(), terms)?)
    }

    /// Call this once no process of the run is left. Returns what the user should hear.
    pub fn end(self) -> Vec<String> {
        let Some((held, _, witness)) = self.0 else { return Vec::new() };
        let foreign = held.manifest.folders.iter().find(|folder| is_anothers(&folder.path)).map(|folder| {
            let folder = display_path(&folder.path);
            format!(
                "{folder} has another user or group; without root, a disposable run cannot change such files"
            )
        });
        let unsealed = held.end(&witness).err().map(|error| format!("the change is kept, but {error}"));
        foreign.into_iter().chain(unsealed).collect()
    }
}

/// Sends every write to the mediator. Overlayfs hides a file's hard links from the hooks, and cannot move a folder.
pub(crate) fn widen(request: &Request, rules: &mut Rules) {
    if request.workspace_mode != Mode::Direct {
        let placement = &mut rules.placement;
        (placement.changes, placement.renames) = (true, true);
        if !placement.opens.contains(&FlagMatch { mask: 0, value: 0 }) {
            let writing = [flags::WRONLY, flags::RDWR, flags::CREAT, flags::TRUNC];
            placement.opens.extend(writing.map(|bit| FlagMatch { mask: bit, value: bit }));
        }
        rules.recorded.placement = json!(rules.placement);
    }
}

/// The workspace, git's folder if that lies outside it, and what is mounted in either: overlayfs shows no mounts.
fn folders(request: &Request, workspace: &Path) -> Result<Vec<PathBuf>, Error> {
    let git = git_folder(&request.sources)?.filter(|git| !git.starts_with(workspace));
    let mut folders = Vec::from_iter(git.into_iter().chain([workspace.to_owned()]));
    let listing = || Error::during("list the host's mounts");
    let mountinfo = std::fs::read("/proc/self/mountinfo").map_err(listing())?;
    let mounts = Mount::all_in(&mountinfo).map_err(std::io::Error::from).map_err(listing())?;
    let is_inside = |point: &PathBuf| folders.iter().any(|top| point.starts_with(top) && point != top);
    for point in mounts.iter().map(Mount::point).filter(is_inside).collect::<Vec<_>>() {
        let limit = match point.symlink_metadata() {
            _ if !geteuid().is_root() => "only root can give a view to a folder with a mount in it",
            // Another mount covers it.
            Err(_) => continue,
            Ok(facts) if !facts.is_dir() => "a mounted file can have no copy-on-write view",
            Ok(_) => {
                folders.push(point);
                continue;
            }
        };
        let point = display_path(&point);
        return Err(Error::Unmet(format!(
            "{point} is a mount point, and {limit}; unmount it, or run from a copy"
        )));
    }
    folders.sort_unstable();
    folders.dedup();
    Ok(folders)
}

fn is_read_only(folder: &Path) -> bool {
    statvfs(folder).is_ok_and(|it| it.flags().contains(FsFlags::ST_RDONLY))
}

/// A user namespace maps one user and one group, and overlayfs copies no file of another.
fn is_anothers(folder: &Path) -> bool {
    let own = (geteuid().as_raw(), getegid().as_raw());
    own.0 != 0 && folder.metadata().is_ok_and(|facts| (facts.uid(), facts.gid()) != own)
}

/// Why a run cannot carry on where another stopped.
fn obstacle(held: &Held, origin: &Origin, policy: &[String]) -> Result<Option<String>, Error> {
    let (was, old) = (&held.manifest, held.policy::<Terms>()?.fingerprint);
    let only_in = |one: &[String], other: &[String]| {
        let other: HashSet<_> = other.iter().collect();
        one.iter()
            .find(|line| !other.contains(line))
            .map(|line| display_safe(line.split_once(' ').unwrap_or_default().1))
    };
    Ok(Some(if was.workspace != origin.workspace {
        format!("its workspace is {}; start from there", display_path(&was.workspace))
    } else if was.uid != origin.uid {
        format!("it ran as user {}; give the same `--run-as`", was.uid)
    } else if !was.folders.iter().map(|folder| &folder.path).eq(origin.folders) {
        "the workspace's repository or mounts have changed; apply or discard the run".into()
    } else if old != policy {
        let difference = only_in(policy, &old)
            .map(|line| format!("new or different: {line}"))
            .or_else(|| only_in(&old, policy).map(|line| format!("gone: {line}")))
            .unwrap_or_else(|| "the order of its rules".into());
        format!("its policy has changed ({difference}); give the options that it had, or apply or discard it")
    } else {
        return Ok(None);
    }))
}

/// A line for each thing that makes the policy what it is: a digest, a space, and its name in messages.
///
/// The keystone names each run's own stream, and the guards every worktree that the repository has by then.
fn fingerprint(policy: &Effective) -> Vec<String> {
    let all = policy.shadow.iter().chain(policy.subjects().map(|(_, layers)| layers));
    let layers = all.flat_map(|layers| &layers.0).filter(|layer| layer.role != Role::Keystone);
    let rules = layers.flat_map(|layer| layer.rules.iter().map(|rule| (layer.role, rule)));
    let written =
        rules.filter(|(_, rule)| rule.origin.line > 0 && !rule.origin.file.contains("repository-guards"));
    let mut lines = Vec::from_iter(written.map(|(role, rule)| {
        let anywhere = Rule { origin: Default::default(), ..rule.clone() };
        let text = rule.origin.text.split_whitespace().collect::<Vec<_>>().join(" ");
        format!("{} `{text}`", digest(&(role, anywhere)))
    }));
    lines.push(format!("{} a setting", digest(&policy.settings)));
    lines.push(format!("{} the text of its file", policy.sha256));
    lines
}

fn digest(value: &impl Serialize) -> String {
    sha256_hex(&serde_json::to_vec(value).expect("a policy has only keys that are text"))
}
