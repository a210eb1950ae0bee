//! A set of files, made shorter by naming folders.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

#[derive(Default)]
pub struct Cover {
    pub files: BTreeSet<PathBuf>,
    /// Each stands for everything beneath it.
    pub folders: BTreeSet<PathBuf>,
}

impl Cover {
    pub fn has_folder_above(&self, path: &Path) -> bool {
        path.ancestors().skip(1).any(|above| self.folders.contains(above))
    }

    pub fn covers(&self, path: &Path) -> bool {
        self.files.contains(path) || self.has_folder_above(path)
    }

    pub fn entries(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().chain(&self.folders)
    }

    /// Drops what `wider` covers already.
    pub fn subtract(&mut self, wider: &Self) {
        self.files.retain(|file| !wider.covers(file));
        self.folders.retain(|folder| !wider.folders.contains(folder) && !wider.has_folder_above(folder));
    }

    /// Folds the deepest and fullest folders first, until `most` entries are left or no folder may be named.
    pub fn fold(&mut self, most: usize, may_name: impl Fn(&Path) -> bool) {
        self.tidy();
        let deepest = self.entries().map(|path| path.ancestors().count()).max().unwrap_or(0);
        for depth in (2..deepest).rev() {
            let mut held: BTreeMap<&Path, usize> = BTreeMap::new();
            for path in self.entries() {
                let steps = path.ancestors().count().checked_sub(depth).filter(|&steps| steps > 0);
                if let Some(folder) = steps.and_then(|steps| path.ancestors().nth(steps)) {
                    *held.entry(folder).or_default() += 1;
                }
            }
            let mut held: Vec<_> =
                held.into_iter().filter(|&(folder, count)| count > 1 && may_name(folder)).collect();
            held.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
            let mut left = self.entries().count();
            let chosen = held.into_iter().take_while(|&(_, count)| {
                let is_needed = left > most;
                left -= count - 1;
                is_needed
            });
            let chosen: Vec<_> = chosen.map(|(folder, _)| folder.to_owned()).collect();
            self.folders.extend(chosen);
            self.tidy();
        }
    }

    fn tidy(&mut self) {
        let outer = Self { files: BTreeSet::new(), folders: self.folders.clone() };
        self.files.retain(|file| !outer.has_folder_above(file));
        self.folders.retain(|folder| !outer.has_folder_above(folder));
    }
}
