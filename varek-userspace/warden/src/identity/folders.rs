//! The folders through which an agent could put another file at a trusted file's name.

use std::path::{Path, PathBuf, absolute};

use varek_common::ORDINARY_NAME;
use varek_policy::{Effective, Question, Verdict, resolve, way_to};
use varek_solver::Solver;

/// Those on the way to any of the files that no rule tells from their neighbours. If the rules let one be written, it
/// can be renamed, though the file in it cannot.
pub fn swappable(policy: &Effective, workspace: &Path, files: &[PathBuf]) -> Vec<PathBuf> {
    if files.is_empty() {
        return Vec::new();
    }
    let solvers = Vec::from_iter(policy.subjects().map(|(_, layers)| Solver::new(layers.approved().into())));
    let is_ordinary = |folder: &&Path| {
        let Some(parent) = folder.parent() else { return false };
        let parent = parent.as_os_str().as_encoded_bytes();
        let other = [parent.strip_suffix(b"/").unwrap_or(parent), ORDINARY_NAME].join(&b'/');
        let question = Question::SameBeneath { one: folder.as_os_str().as_encoded_bytes(), other: &other };
        solvers.iter().any(|solver| solver.decide(&question).verdict == Verdict::Satisfied)
    };
    // Of the host's `/tmp`, a run has only the insides of the folders that it is shown.
    let is_reached = |folder: &&Path| {
        let is_private = varek_policy::PRIVATE_FOLDERS.iter().any(|private| folder.starts_with(private));
        !is_private || policy.host_tmp.iter().any(|shown| folder.starts_with(shown) && folder != shown)
    };
    let workspace = resolve(workspace);
    let names = Vec::from_iter(files.iter().flat_map(|file| way_to(&absolute(file).unwrap_or(file.clone()))));
    let folders =
        names.iter().flat_map(|name| name.ancestors().skip(1)).filter(|folder| *folder != workspace);
    folders.filter(is_reached).filter(is_ordinary).map(Into::into).collect()
}
