//! Cgroups that a container's runtime made. It also removes them, and may give their paths to others.

use std::collections::HashMap;
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use varek_policy::Limits;

use crate::cgroup::{Cgroup, REMOVAL_PATIENCE, ceilings, cgroup_of, tree};
use crate::error::{Doing, Error};

impl Cgroup {
    /// The cgroup of a container's first process, if nothing else could be ended or confined with it.
    pub(crate) fn of_container(init: i32) -> Result<Self, Error> {
        let found = cgroup_of(init).ok_or(io::ErrorKind::NotFound.into()).and_then(Self::at);
        let cgroup = Self { is_foreign: true, ..found.doing("find the container's cgroup")? };
        let namespace = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
        let members =
            fs::read_to_string(cgroup.path.join("cgroup.procs")).doing("list the container's processes")?;
        let own = namespace(&init.to_string());
        let is_shared = members.lines().filter_map(namespace).any(|other| Some(other) != own);
        if is_shared || own == namespace("self") || !cgroup.nested().is_empty() {
            let path = cgroup.path.display();
            return Err(Error::Refused(format!(
                "the container needs a v2 cgroup to itself, and shares {path}"
            )));
        }
        Ok(cgroup)
    }

    /// The ids of a cgroup and of those above it, without the root's.
    pub(crate) fn lineage(path: &Path) -> Vec<u64> {
        let root = tree();
        let within = path.ancestors().take_while(|&path| Some(path) != root);
        within.filter_map(|path| fs::metadata(path).ok()).map(|folder| folder.ino()).collect()
    }

    /// Searches the whole tree, until it has `count`. It overlooks nothing: what it does not find has been removed.
    pub(crate) fn find_foreign(
        is_wanted: impl Fn(u64) -> bool,
        count: usize,
    ) -> io::Result<HashMap<u64, Self>> {
        let (mut found, mut waiting) =
            (HashMap::new(), vec![tree().ok_or(io::ErrorKind::NotFound)?.to_owned()]);
        while let Some(path) = waiting.pop().filter(|_| found.len() < count) {
            let visit = || {
                for entry in fs::read_dir(&path)? {
                    let entry = entry?;
                    waiting.extend(entry.file_type()?.is_dir().then(|| entry.path()));
                }
                Self::at(path)
            };
            match { visit }() {
                Ok(cgroup) if is_wanted(cgroup.id) => {
                    _ = found.insert(cgroup.id, Self { is_foreign: true, ..cgroup })
                }
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(found)
    }

    /// Refuses a stated limit that the runtime has not set, or has set higher.
    pub(crate) fn ensure_within(&self, stated: &Limits) -> Result<(), Error> {
        let is_unmet = |(controller, most): &(&str, Option<u64>)| {
            most.is_some_and(|most| ceilings(&self.path, controller).all(|set| set > most))
        };
        match [("memory", stated.memory), ("cpu", stated.cpu), ("pids", stated.pids)]
            .into_iter()
            .find(is_unmet)
        {
            Some((controller, _)) => Err(Error::Refused(format!(
                "the container's own {controller} limit must be no higher than `limit {controller}`; set it in the \
                 container's resources"
            ))),
            None => Ok(()),
        }
    }

    /// Kills whatever is inside, and waits for its end.
    pub(crate) fn empty(&self) -> Result<(), Error> {
        let began = Instant::now();
        while self.is_populated().doing(format_args!("examine {}", self.path.display()))? {
            if began.elapsed() > REMOVAL_PATIENCE {
                return Err(io::ErrorKind::ResourceBusy).doing(format_args!("empty {}", self.path.display()));
            }
            // This fails if the cgroup has just gone.
            let _ = self.write("cgroup.kill", "1");
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    fn is_populated(&self) -> io::Result<bool> {
        let mut events = String::new();
        let file = fs::File::open(self.path.join("cgroup.events"));
        match file.and_then(|mut file| file.read_to_string(&mut events)) {
            _ if self.has_gone() => Ok(false),
            read => read.map(|_| events.contains("populated 1")),
        }
    }

    pub(crate) fn has_gone(&self) -> bool {
        fs::metadata(&self.path)
            .map_or_else(|error| error.kind() == io::ErrorKind::NotFound, |it| it.ino() != self.id())
    }
}
