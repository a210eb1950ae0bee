//! A policy drafted from the calls of one run.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use varek_common::{Action, flags};

use super::fold::Cover;
use crate::links::{as_bytes, as_path};
use crate::load::Site;
use crate::load::lines::constant;
use crate::{Error, Layer, PROFILES, Probe, Proxy, Request};

/// How many lines each kind of access may take before folders replace files.
const MOST_WRITES: usize = 6;
const MOST_LAUNCHES: usize = 5;
const MOST_READS: usize = 15;
const MOST_LOOKUPS: usize = 4;
/// Public, and their names change with every upgrade or process.
const READ_WHOLE: &[&str] = &[
    "/usr/lib",
    "/usr/lib64",
    "/usr/share",
    "/usr/local/lib",
    "/proc/self",
    "/sys/devices/system",
    "/sys/fs/cgroup",
];
/// The run's own, with names that differ each time.
const SCRATCH: &[&str] = &["/tmp", "/dev/shm", "/dev/pts"];
/// Too broad to be given whole, as are the home and all above it.
const NEVER_WHOLE: &[&str] =
    &["/dev", "/home", "/media", "/mnt", "/run", "/srv", "/sys", "/var", "/var/lib", "/var/tmp"];
/// These may be read whole, but not written or launched whole.
const SYSTEM: &[&str] =
    &["/etc", "/opt", "/usr", "/usr/bin", "/usr/sbin", "/usr/lib", "/usr/local", "/usr/local/bin"];
/// Stands for a file that was made with no name.
const NAMELESS: &str = "nameless";

pub struct Draft {
    site: Site,
    looked_up: BTreeSet<PathBuf>,
    read: BTreeSet<PathBuf>,
    written: BTreeSet<PathBuf>,
    launched: BTreeSet<PathBuf>,
    mapped: BTreeSet<PathBuf>,
    /// Names that the next run will probably choose differently.
    passing: BTreeSet<PathBuf>,
    /// Lines that go before the denies for secrets.
    exceptions: BTreeSet<String>,
    network: BTreeSet<String>,
    uses: BTreeSet<&'static str>,
    /// The run's, if it had one.
    pub proxy: Option<Proxy>,
}

impl Draft {
    /// For the run that had this request's home and workspace, and this policy layer if the stream has it.
    pub fn new(request: &Request, policy: Option<&Layer>) -> Result<Self, Error> {
        // A profile's variables changed what the job did, so the draft must bring them too.
        let was_used = |name: &&str| {
            policy.is_some_and(|layer| layer.rules.iter().any(|rule| rule.origin.is_from(name)))
        };
        Ok(Self {
            site: Site::of(request)?,
            uses: PROFILES.iter().map(|&(name, _)| name).filter(was_used).collect(),
            looked_up: BTreeSet::new(),
            read: BTreeSet::new(),
            written: BTreeSet::new(),
            launched: BTreeSet::new(),
            mapped: BTreeSet::new(),
            passing: BTreeSet::new(),
            exceptions: BTreeSet::new(),
            network: BTreeSet::new(),
            proxy: None,
        })
    }

    /// Adds a call that went through. One `named_like_a_secret` is allowed by its exact name only.
    pub fn add(&mut self, action: Action, probe: &Probe, named_like_a_secret: bool) {
        let (set, path) = match probe {
            Probe::Open { path, flags } if flags & flags::WRITING != 0 => (&mut self.written, path),
            Probe::Open { path, .. } => (&mut self.read, path),
            Probe::Lookup { path } => (&mut self.looked_up, path),
            Probe::Exec { path, .. } if action == Action::Map => (&mut self.mapped, path),
            Probe::Exec { path, .. } => (&mut self.launched, path),
            // Only a profile's API key had these inspected, and the profile brings its own rules.
            Probe::Request(_) if self.proxy.as_ref().is_some_and(|proxy| !proxy.only.is_empty()) => return,
            _ => return self.network.extend(probe.rule()),
        };
        let path = as_path(path);
        if path.starts_with(&self.site.cache) {
            self.uses.insert("caches");
        } else if named_like_a_secret && action.is_lookup() {
            self.exceptions.extend(self.line("path exact", path, "", " lookup"));
        } else if named_like_a_secret {
            self.exceptions.extend(probe.rule());
        } else if probe.is_nameless_file() {
            set.insert(path.join(NAMELESS));
            self.passing.insert(path.join(NAMELESS));
        } else {
            set.insert(path.into());
            let in_scratch = path.parent().is_some_and(|folder| is_one_of(folder, SCRATCH));
            let is_new = matches!(probe, Probe::Open { flags, .. } if flags & flags::CREAT != 0);
            let goes = matches!(action, Action::Unlink | Action::Rmdir | Action::RenameFrom);
            if goes || (in_scratch && (is_new || path.starts_with("/dev/pts"))) {
                self.passing.insert(path.into());
            }
        }
    }

    pub fn text(&self) -> String {
        let may_change = |folder: &Path| self.may_name(folder) && !is_one_of(folder, SYSTEM);
        let mut writes = self.cover(&self.written, &[]);
        writes.fold(MOST_WRITES, may_change);

        let needs_rule = self.mapped.iter().filter(|file| writes.covers(file));
        let mut launches = self.cover(&self.launched.iter().chain(needs_rule).cloned().collect(), &[]);
        launches.fold(MOST_LAUNCHES, may_change);

        let mut reads = self.cover(&self.read, READ_WHOLE);
        reads.subtract(&writes);
        reads.fold(MOST_READS, |folder| self.may_name(folder));

        let mut lookups = self.cover(&self.looked_up, &["/proc/self"]);
        for wider in [&writes, &launches, &reads] {
            lookups.subtract(wider);
            // The folders that lead to an allowed path can be looked up anyway.
            for above in wider.entries().flat_map(|path| path.ancestors()) {
                lookups.files.remove(above);
            }
        }
        lookups.fold(MOST_LOOKUPS, |folder| self.may_name(folder));

        let uses = |names: &mut dyn Iterator<Item = &str>| {
            names.map(|name| format!("use {name}")).collect::<Vec<_>>()
        };
        let mut lines = vec![
            "# Drafted from one run: it allows what that run did. Read it before you rely on it.".into(),
        ];
        lines.extend(self.exceptions.iter().cloned());
        lines.extend(uses(
            &mut ["credential-stores", "secret-files"].into_iter().chain(self.uses.iter().copied()),
        ));
        for (cover, file, folder, clause) in [
            (&writes, "path exact", "path", ""),
            (&reads, "path exact", "path", " readonly"),
            (&lookups, "path exact", "path", " lookup"),
            (&launches, "exec", "exec prefix", ""),
        ] {
            lines.extend(cover.folders.iter().filter_map(|path| self.line(folder, path, "/", clause)));
            lines.extend(cover.files.iter().filter_map(|path| self.line(file, path, "", clause)));
        }
        lines.extend(self.proxy.iter().flat_map(Proxy::lines));
        lines.extend(self.network.iter().cloned());
        lines.join("\n") + "\n"
    }

    /// Each path by its name, or by its folder where that name will not come again.
    fn cover(&self, paths: &BTreeSet<PathBuf>, whole: &[&str]) -> Cover {
        let mut cover = Cover::default();
        for path in paths {
            let outermost_passing = path.ancestors().filter(|name| self.passing.contains(*name)).last();
            let folder = outermost_passing.and_then(Path::parent);
            let folder = folder.filter(|folder| {
                is_one_of(folder, SCRATCH) || (self.may_name(folder) && !is_one_of(folder, SYSTEM))
            });
            match folder.or_else(|| path.ancestors().skip(1).find(|above| is_one_of(above, whole))) {
                Some(folder) => cover.folders.insert(folder.into()),
                None => cover.files.insert(path.clone()),
            };
        }
        cover
    }

    fn may_name(&self, folder: &Path) -> bool {
        let Site { home, workspace, .. } = &self.site;
        let holds_others = home.starts_with(folder) || (workspace.starts_with(folder) && workspace != folder);
        let holds_every_tool =
            [".config", ".local", ".local/share", ".cache"].iter().any(|name| folder == home.join(name));
        !holds_others && !holds_every_tool && !is_one_of(folder, NEVER_WHOLE) && !is_one_of(folder, SCRATCH)
    }

    fn line(&self, kind: &str, path: &Path, tail: &str, clause: &str) -> Option<String> {
        let Site { home, workspace, .. } = &self.site;
        let mut roots = [("${WORKSPACE}", workspace), ("${HOME}", home)].into_iter();
        let root = roots.find(|(_, root)| root.parent().is_some() && path.starts_with(root));
        let (variable, length) = root.map_or(("", 0), |(variable, root)| (variable, as_bytes(root).len()));
        let mut word = match &as_bytes(path)[length..] {
            [] => tail.to_owned(),
            rest => constant(rest, tail)?,
        };
        word.insert_str(usize::from(word.starts_with('"')), variable);
        Some(format!("allow {kind} {word}{clause}"))
    }
}

fn is_one_of(folder: &Path, names: &[&str]) -> bool {
    names.iter().any(|name| folder == Path::new(name))
}
