//! Finding and reading the texts of one layer: files, packs, profiles and the baseline's parts.

pub(crate) mod builtin;
pub(crate) mod command;
pub(crate) mod headers;
pub(crate) mod lines;
pub(crate) mod repository;
mod toolchains;

use std::cell::OnceCell;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use headers::{Headers, Needs};
use lines::Lines;
use repository::Repository;

use crate::error::{choose_from, shown};
use crate::links::{as_bytes, as_path};
use crate::places::absolute;
use crate::syntax::{Document, Import, Importer};
use crate::{Error, read_text};

const MAX_DEPTH: usize = 16;
/// Without this, a few files that each include the next twice would be read without end.
const MAX_TEXTS: usize = 1024;
pub const PACK_ENDINGS: &[&str] = &[".policy", ".policy.txt", ".profile.txt"];
/// How a rule's origin names an embedded or generated text.
const BUILT_IN: &str = "built-in/";

/// The facts about one run that its policy may speak of. The paths are resolved.
pub(crate) struct Site {
    pub home: PathBuf,
    pub workspace: PathBuf,
    pub cache: PathBuf,
    pub path: OsString,
    pub packs_dir: PathBuf,
    pub texts: Option<crate::Texts>,
}

impl crate::Origin {
    /// Whether VAREK wrote this line, and not its user.
    pub fn is_built_in(&self) -> bool {
        self.line == 0 || self.file.starts_with(BUILT_IN)
    }

    /// Whether the rule is one of those that name each worktree which the repository had at the time.
    pub fn guards_repository(&self) -> bool {
        self.is_from("repository-guards")
    }

    pub(crate) fn is_from(&self, built_in: &str) -> bool {
        self.file.strip_prefix(BUILT_IN) == Some(built_in)
    }
}

pub(crate) enum Source {
    BuiltIn(&'static str),
    File(PathBuf),
}

impl Source {
    /// A bare name is a pack or a profile before it is a file, which an agent could have put in the workspace.
    pub fn named(name: &OsStr, packs_dir: &Path) -> Result<Self, Error> {
        let path = Path::new(name);
        if as_bytes(path).contains(&b'/') {
            return Ok(Self::File(path.into()));
        }
        match Self::installed(name, packs_dir) {
            Err(_) if path.exists() || path.extension().is_some() => Ok(Self::File(path.into())),
            other => other,
        }
    }

    fn installed(name: &OsStr, packs_dir: &Path) -> Result<Self, Error> {
        if let Some((known, _)) = builtin::all().find(|(known, _)| name.eq_ignore_ascii_case(known)) {
            return Ok(Self::BuiltIn(known));
        }
        let is_bare = packs_dir.is_absolute() && !name.as_encoded_bytes().contains(&b'/');
        let files =
            PACK_ENDINGS.iter().map(|ending| packs_dir.join([name, ending.as_ref()].join(OsStr::new(""))));
        files.filter(|_| is_bare).find(|file| file.is_file()).map(Self::File).ok_or_else(|| {
            let name: String = shown(name.as_ref()).chars().take(60).collect();
            let known = builtin::PROFILES.iter().chain(builtin::PACKS).map(|&(known, _)| known);
            let fix = choose_from(&name, &known.chain(["baseline"]).collect::<Vec<_>>());
            Error::Refused(format!("there is no pack or profile named `{name}`; {fix}"))
        })
    }
}

pub(crate) struct Loader<'a> {
    site: &'a Site,
    repository: OnceCell<Repository>,
    /// The texts being read, outermost first, each with its file if it has one.
    open: Vec<(String, Option<PathBuf>)>,
    texts: usize,
    /// Every file that was read, by its absolute name.
    pub files: Vec<PathBuf>,
    pub profiles: Vec<String>,
    /// Whether one of them is for a kind of agent, so that none need be picked.
    pub has_agent_profile: bool,
    pub has_baseline: bool,
    pub needs: Needs,
}

impl<'a> Loader<'a> {
    pub fn new(site: &'a Site) -> Self {
        Self {
            site,
            repository: OnceCell::new(),
            open: Vec::new(),
            texts: 0,
            files: Vec::new(),
            profiles: Vec::new(),
            has_agent_profile: false,
            has_baseline: false,
            needs: Needs::default(),
        }
    }

    /// Returns the source's own bytes.
    pub fn read(
        &mut self,
        source: &Source,
        import: Import,
        document: &mut Document,
    ) -> Result<Vec<u8>, Error> {
        let (name, file, text) = match source {
            Source::BuiltIn(name) => (format!("{BUILT_IN}{name}"), None, self.built_in(name)?.into_bytes()),
            Source::File(path) => {
                let text =
                    self.site.texts.as_ref().map_or_else(|| read_text(path), |texts| texts.get(path))?;
                self.files.push(absolute(path)?);
                let name = shown(path);
                let name = if name.starts_with(BUILT_IN) { format!("./{name}") } else { name };
                (name, Some(path.clone()), text)
            }
        };
        let is_profile = matches!(import, Import::Profile) || file.is_none();
        let headers = is_profile.then(|| Headers::read(&name, &text, &self.variables())).transpose()?;
        self.read_text(name.clone(), file, &text, document)?;
        if let Some(headers) = headers {
            self.read_lines(&name, toolchains::programs(self.site, &headers.programs), document)?;
            self.has_agent_profile |= headers.commands.is_some();
            self.profiles.extend(headers.name);
            self.needs.extend(headers.needs);
        }
        Ok(text)
    }

    pub fn read_lines(&mut self, name: &str, lines: Lines, document: &mut Document) -> Result<(), Error> {
        if lines.lost_a_deny {
            return Err(Error::Refused(format!(
                "a path that `{name}` must protect is too long, or holds the byte 0x01; rename it"
            )));
        }
        let name = format!("{BUILT_IN}{}", name.strip_prefix(BUILT_IN).unwrap_or(name));
        self.read_text(name, None, lines.text.as_bytes(), document)
    }

    pub fn read_text(
        &mut self,
        name: String,
        file: Option<PathBuf>,
        text: &[u8],
        document: &mut Document,
    ) -> Result<(), Error> {
        let identity = file.as_ref().and_then(|file| file.canonicalize().ok());
        if identity.is_some() && self.open.iter().any(|(_, open)| *open == identity) {
            let chain: Vec<_> =
                self.open.iter().map(|(name, _)| name.as_str()).chain([name.as_str()]).collect();
            return Err(Error::Refused(format!("an include loop: {}", chain.join(" -> "))));
        }
        self.texts += 1;
        if self.open.len() > MAX_DEPTH || self.texts > MAX_TEXTS {
            return Err(Error::Refused(format!(
                "too many includes: they may nest {MAX_DEPTH} deep, and number {MAX_TEXTS} in all"
            )));
        }
        self.open.push((name.clone(), identity));
        let outcome = document.read(&name, text, &self.variables(), self);
        self.open.pop();
        outcome
    }

    fn variables(&self) -> [(&'static str, Vec<u8>); 3] {
        let Site { home, workspace, cache, .. } = self.site;
        [("HOME", home), ("WORKSPACE", workspace), ("CACHE", cache)]
            .map(|(name, path)| (name, as_bytes(path).to_vec()))
    }

    fn built_in(&mut self, name: &str) -> Result<String, Error> {
        let text = builtin::text(name).unwrap_or_default();
        let mut more = Lines::default();
        match name {
            "baseline" => {
                self.has_baseline = true;
                check_workspace(self.site)?;
            }
            "not-secrets" => {
                let tails = text.lines().filter_map(|line| line.strip_prefix("allow path glob ${WORKSPACE}"));
                for top in self.repository().checkouts(self.site) {
                    tails.clone().for_each(|tail| more.add("allow path glob", top, tail, "readonly"));
                }
            }
            _ => {}
        }
        Ok(format!("{text}{}", more.text))
    }

    fn generated(&self, name: &[u8]) -> Option<Lines> {
        Some(match name {
            b"repository-guards" => self.repository().guards(self.site),
            b"repository" => self.repository().grants(self.site),
            b"git-settings" => repository::user_settings(self.site),
            b"path-toolchains" => toolchains::on_path(self.site),
            _ => return None,
        })
    }

    fn repository(&self) -> &Repository {
        self.repository.get_or_init(|| Repository::find(self.site))
    }
}

impl Importer for Loader<'_> {
    fn import(&mut self, import: Import, name: &[u8], document: &mut Document) -> Result<(), Error> {
        let path = as_path(name);
        let source = match import {
            Import::Profile => match self.generated(name) {
                Some(lines) => return self.read_lines(&shown(path), lines, document),
                None => Source::installed(path.as_os_str(), &self.site.packs_dir)?,
            },
            Import::File => match self.open.last() {
                Some((_, Some(includer))) => Source::File(includer.with_file_name(path)),
                _ => Source::File(path.into()),
            },
        };
        self.read(&source, import, document).map(drop)
    }
}

fn check_workspace(site: &Site) -> Result<(), Error> {
    let problem = if site.home.starts_with(&site.workspace) {
        "that would open the whole home folder"
    } else if crate::PRIVATE_FOLDERS.iter().any(|private| site.workspace == Path::new(private)) {
        "the run gets an empty one of its own, so its work would be lost"
    } else {
        return Ok(());
    };
    Err(Error::Refused(format!(
        "the baseline does not start in {}: {problem}; change to a project's folder, or give --policy",
        shown(&site.workspace)
    )))
}
