//! The record of an apply in progress.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::stage;
use super::step::{Action, Places, Step};
use super::times::Times;
use crate::change::Changes;
use crate::error::{Doing, Error};
use crate::record;
use crate::seal::Seal;
use crate::store::STAGES;
use crate::tree::{Stamp, Tree};
use crate::workspace::{Workspace, remove_all};

const FILE: &str = "journal.json";

#[derive(Serialize, Deserialize)]
pub struct Journal {
    pub(super) phase: Phase,
    pub(super) changes: usize,
    /// For each view, whether its stage lies in the original, because the store is on another mount.
    staged_in_original: Vec<bool>,
    pub(super) steps: Vec<Step>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Phase {
    /// The stages hold nothing of the original's.
    Staging,
    Moving,
    Undoing,
}

impl Journal {
    pub fn read(workspace: &Workspace) -> Result<Option<Self>, Error> {
        record::read(&workspace.home.join(FILE))
    }

    pub fn has_begun(&self) -> bool {
        self.phase != Phase::Staging
    }

    pub fn has_stages(&self, workspace: &Workspace) -> bool {
        self.stages(workspace).any(|(original, stage)| original.exists() && stage.exists())
    }

    /// Builds the stages, and returns once they and the steps are on disk.
    pub(super) fn stage(workspace: &Workspace, changes: &Changes) -> Result<Self, Error> {
        let home = Tree::open(&workspace.home)?;
        let has_changes = |number| changes.list.iter().any(|change| change.layer == number);
        let is_apart =
            changes.layers.iter().map(|it| has_changes(it.number) && !it.original.shares_mount_with(&home));
        let mut journal = Self {
            phase: Phase::Staging,
            changes: changes.list.len(),
            staged_in_original: is_apart.collect(),
            steps: Vec::new(),
        };
        journal.enter(Phase::Staging, workspace)?;
        let mut build = || {
            for (link, stage) in journal.links(workspace) {
                let folder = link.parent().unwrap_or(&link);
                fs::create_dir_all(folder).and_then(|()| symlink(stage, &link)).doing("create", &link)?;
            }
            for (_, stage) in journal.stages(workspace) {
                let (top, name) = split(&stage)?;
                top.at(name, "create", |spot| DirBuilder::new().mode(0o700).create(spot))?;
                // It may come to hold the only copies of files, which `git clean` must not take nor `git add` commit.
                open_stage(&stage)?.at(".gitignore".as_ref(), "write", |spot| fs::write(spot, "*\n"))?;
            }
            let places = journal.places(workspace)?;
            journal.steps = stage::build(changes, &places, &Times::new(changes, workspace.manifest.created))?;
            sync(&places)?;
            journal.enter(Phase::Moving, workspace)
        };
        match build() {
            Ok(()) => Ok(journal),
            Err(error) => journal.remove(workspace).and(Err(error)),
        }
    }

    pub(super) fn finish(&self, workspace: &Workspace) -> Result<(), Error> {
        let places = self.places(workspace)?;
        self.steps.iter().try_for_each(|step| step.take(&places[step.layer]))?;
        sync(&places)
    }

    /// Leaves the original as it was, and no journal.
    pub(super) fn undo(&mut self, workspace: &Workspace) -> Result<(), Error> {
        if self.has_begun() {
            self.enter(Phase::Undoing, workspace)?;
            let places = self.places(workspace)?;
            self.steps.iter().rev().try_for_each(|step| step.take_back(&places[step.layer]))?;
            let mut seal = Seal::read(workspace)?;
            for step in self.steps.iter().filter(|step| matches!(step.action, Action::Remove(_))) {
                if let Ok(Some(now)) = places[step.layer].original.stamp(&step.path) {
                    seal.forgive(step.layer, &step.path, now);
                }
            }
            seal.write(workspace)?;
            sync(&places)?;
            self.enter(Phase::Staging, workspace)?;
        }
        self.remove(workspace)
    }

    /// Removes the stages, and then itself.
    pub fn remove(&self, workspace: &Workspace) -> Result<(), Error> {
        for (_, stage) in self.stages(workspace).filter(|(_, stage)| stage.exists()) {
            open_stage(&stage)?;
            let (top, name) = split(&stage)?;
            top.at(name, "remove", remove_all)?;
        }
        self.links(workspace).try_for_each(|(link, _)| remove_all(&link).doing("remove", &link))?;
        let file = workspace.home.join(FILE);
        fs::remove_file(&file).doing("remove", &file)
    }

    pub(super) fn places(&self, workspace: &Workspace) -> Result<Vec<Places>, Error> {
        let open = |(original, stage): (&Path, PathBuf)| {
            Ok(Places { original: Tree::open(original)?, stage: open_stage(&stage)? })
        };
        self.stages(workspace).map(open).collect()
    }

    /// Each view's original, and its stage.
    fn stages<'a>(&'a self, workspace: &'a Workspace) -> impl Iterator<Item = (&'a Path, PathBuf)> {
        let views = workspace.manifest.folders.iter().zip(&self.staged_in_original).enumerate();
        views.map(|(number, (folder, in_original))| match in_original {
            true => (&*folder.path, folder.path.join(format!(".varek-apply-{}", workspace.manifest.runs[0]))),
            false => (&*folder.path, workspace.home.join(format!("stage-{number}"))),
        })
    }

    /// For each stage outside the store, the link by which later runs know to keep out of it.
    fn links<'a>(&'a self, workspace: &'a Workspace) -> impl Iterator<Item = (PathBuf, PathBuf)> {
        let folder = workspace.home.parent().unwrap_or(&workspace.home).with_file_name(STAGES);
        let outside =
            self.stages(workspace).enumerate().filter(|(number, _)| self.staged_in_original[*number]);
        outside.map(move |(number, (_, stage))| {
            (folder.join(format!("{}-{number}", workspace.manifest.runs[0])), stage)
        })
    }

    fn enter(&mut self, phase: Phase, workspace: &Workspace) -> Result<(), Error> {
        self.phase = phase;
        record::write_durably(&workspace.home.join(FILE), self)
    }
}

/// One that lies in the original can be swapped by whoever writes there, who need not be root when we are.
fn open_stage(stage: &Path) -> Result<Tree, Error> {
    let tree = match Tree::open(stage) {
        Err(error) if error.is_kind(std::io::ErrorKind::NotFound) => {
            return Err(Error::StageLost(stage.into()));
        }
        tree => tree?,
    };
    let is_own = |top: Stamp| top.owner == nix::unistd::geteuid().as_raw() && top.mode & 0o077 == 0;
    if tree.stamp(Path::new(""))?.is_some_and(is_own) { Ok(tree) } else { Err(Error::Changed(stage.into())) }
}

/// A stage's folder, held open, and its name there.
fn split(stage: &Path) -> Result<(Tree, &Path), Error> {
    Ok((Tree::open(stage.parent().unwrap_or(stage))?, Path::new(stage.file_name().unwrap_or_default())))
}

fn sync(places: &[Places]) -> Result<(), Error> {
    places.iter().try_for_each(|places| places.stage.sync())
}
