//! The calls of an earlier run, as steps.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use varek_common::flags;
use varek_policy::{Probe, printable};

use super::Draft;
use super::draft::file;
use crate::Step;
use crate::call::{CREDENTIAL, MCP_CALL, NET_CONNECT, PROCESS_EXEC};

/// A confined sub-agent's name, or `None` for the agent.
type Subject = Option<String>;

#[derive(Default)]
pub struct Footprint {
    /// By whether they were written.
    files: BTreeMap<(Subject, bool), BTreeSet<Vec<u8>>>,
    /// With whether the rules would allow a read, which is the least that a step can ask for.
    lookups: BTreeMap<(Subject, Vec<u8>), bool>,
    mappings: BTreeSet<(Subject, Vec<u8>)>,
    others: BTreeMap<String, Step>,
    listens: BTreeSet<String>,
}

impl Footprint {
    /// One allowed call. An executable mapping comes as a launch with `is_mapping`.
    pub fn add(
        &mut self,
        subject: Option<&str>,
        probe: Probe,
        is_mapping: bool,
        is_readable: impl Fn(&[u8]) -> bool,
    ) {
        let whose = subject.map(String::from);
        match probe {
            Probe::Open { path, flags } => {
                let write = flags & (flags::WRITING | flags::APPEND) != 0;
                self.files.entry((whose, write)).or_default().insert(path);
            }
            Probe::Lookup { path } => {
                _ = self.lookups.entry((whose, path)).or_insert_with_key(|(_, path)| is_readable(path))
            }
            Probe::Exec { path, .. } if is_mapping => {
                // An ELF loader must be readable, though no open of it is recorded.
                self.files.entry((whose.clone(), false)).or_default().insert(path.clone());
                self.mappings.insert((whose, path));
            }
            Probe::Exec { path, .. } => self.other(whose, Step::new(PROCESS_EXEC, path)),
            Probe::Listen(address) => _ = self.listens.insert(address.to_string()),
            Probe::Mcp(object) => {
                let parts = Vec::from_iter(object.split('#').map(|part| part.replace("%23", "#")));
                if let [url, method, name] = &parts[..] {
                    self.other(
                        whose,
                        Step::new(MCP_CALL, &**url).with("method", &**method).with("name", &**name),
                    );
                }
            }
            reached => {
                self.other(whose, Step::new(NET_CONNECT, reached.connection().unwrap_or(reached).object()))
            }
        }
    }

    pub fn add_credential(&mut self, subject: Option<&str>, name: &str) {
        self.other(subject.map(String::from), Step::new(CREDENTIAL, name));
    }

    fn other(&mut self, subject: Subject, step: Step) {
        let step = step_of(subject, step);
        self.others.insert(step.to_string(), step);
    }

    /// Files are named one by one as far as the plan has room, and after that by their deepest folders.
    pub fn draft(mut self, draft: &mut Draft) {
        let mut unreadable = Vec::new();
        for ((subject, path), is_readable) in std::mem::take(&mut self.lookups).into_iter().rev() {
            // The folders on the way to a step can be looked up without one of their own.
            let folder = [path.strip_suffix(b"/").unwrap_or(&path), b"/"].concat();
            let mut own = self.files.iter().filter(|((whose, _), _)| *whose == subject);
            if own.any(|(_, paths)| paths.contains(&path) || beneath(paths, &folder).next().is_some()) {
                continue;
            } else if is_readable {
                self.files.entry((subject, false)).or_default().insert(path);
            } else {
                unreadable.push(path);
            }
        }
        for ((subject, write), paths) in &mut self.files {
            paths.retain(|path| subject.is_some() || !draft.covers(path, *write));
            // With a final slash, the root would be every file.
            if paths.remove(&b"/"[..]) {
                draft.gap("opening the root folder");
            }
        }
        for (subject, path) in std::mem::take(&mut self.mappings) {
            // Only a file that the run may write needs leave to be mapped.
            let written = self.files.get(&(subject.clone(), true)).is_some_and(|paths| paths.contains(&path));
            if written || (subject.is_none() && draft.covers(&path, true)) {
                self.other(subject, Step::new(PROCESS_EXEC, path));
            }
        }
        self.fold(draft.room().saturating_sub(self.others.len()));
        let files = self.files.into_iter().flat_map(|((subject, write), paths)| {
            paths.into_iter().map(move |path| step_of(subject.clone(), file(&path, write)))
        });
        for step in files.chain(self.others.into_values()) {
            let name = step.target.split(|&byte| byte == b'/').rfind(|name| !name.is_empty());
            draft.step(&printable(name.unwrap_or_default()), step.clone());
        }
        for path in unreadable {
            if !draft.covers(&path, false) && !draft.leads_through(&path) {
                draft.gap(&format!("looking up {}, which cannot be read; name its folder", printable(&path)));
            }
        }
        self.listens
            .iter()
            .for_each(|address| draft.gap(&format!("listening on {address}, which no step can say")));
    }

    fn fold(&mut self, room: usize) {
        let mut folders = BTreeSet::new();
        for (group, paths) in &self.files {
            for path in paths {
                let ends = (1..path.len()).filter(|&end| path[end] == b'/').enumerate();
                folders
                    .extend(ends.map(|(depth, end)| (Reverse(depth), path[..=end].to_vec(), group.clone())));
            }
        }
        let mut count: usize = self.files.values().map(BTreeSet::len).sum();
        for (_, folder, group) in folders {
            let paths = self.files.entry(group).or_default();
            let inside = Vec::from_iter(beneath(paths, &folder).cloned());
            if count > room && inside.len() > 1 {
                inside.iter().for_each(|path| _ = paths.remove(path));
                count -= inside.len() - 1 + usize::from(paths.remove(&folder[..folder.len() - 1]));
                paths.insert(folder);
            }
        }
    }
}

fn beneath<'a>(paths: &'a BTreeSet<Vec<u8>>, folder: &'a [u8]) -> impl Iterator<Item = &'a Vec<u8>> {
    paths.range(folder.to_vec()..).take_while(move |path| path.starts_with(folder))
}

fn step_of(subject: Subject, step: Step) -> Step {
    subject.into_iter().fold(step, |step, name| step.with("as", name))
}
