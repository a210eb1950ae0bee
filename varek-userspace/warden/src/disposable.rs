//! A run on a copy-on-write view of its workspace.

mod resume;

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
use varek_evidence::display_path;
use varek_policy::{FlagMatch, Layers, Places, Question, Verdict, git_folder};
use varek_sandbox::{Identity, Overlay, Spec};
use varek_solver::Solver;
use varek_sys::process::Mount;

use self::resume::{fingerprint, obstacle};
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
