//! `varek policy list`, `use` and `add`.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use serde_json::json;
use varek_evidence::display_path;
use varek_policy::{
    PACK_ENDINGS, PACKS, PROFILES, Places, about, is_built_in, make_open_folder, printable, read_text,
};

use super::init::write_config;
use super::{Selection, answer};

#[derive(clap::Args)]
pub struct List {
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
}

impl List {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let places = Places::discover()?;
        let mut found = vec![(
            "baseline".to_owned(),
            "pack",
            "Work in the current folder, with no secrets and no network.".to_owned(),
        )];
        for (kind, texts) in [("pack", PACKS), ("profile", PROFILES)] {
            found.extend(texts.iter().map(|(name, text)| (name.to_string(), kind, about(text.as_bytes()))));
        }
        let mut installed: Vec<_> = fs::read_dir(&places.packs_dir)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
            .collect();
        installed.sort();
        for file in installed.iter().filter(|file| file.is_file()) {
            found.extend(
                pack_name(file).map(|name| (name, "installed", about(&read_text(file).unwrap_or_default()))),
            );
        }
        let default = places.policy.as_deref().map_or_else(|| "baseline".into(), display_path);
        let mut lines: Vec<_> =
            found.iter().map(|(name, kind, about)| format!("{name:<16} {kind:<10} {about}")).collect();
        lines.push(format!("\nruns that name no policy use {default}"));
        let json = self.json.then(|| {
            let found =
                found.iter().map(|(name, kind, about)| json!({ "name": name, "kind": kind, "about": about }));
            json!({ "default": default, "policies": found.collect::<Vec<_>>() })
        });
        answer(true, &lines, json)
    }
}

fn pack_name(file: &Path) -> Option<String> {
    let name = printable(file.file_name()?.as_bytes());
    PACK_ENDINGS.iter().find_map(|ending| name.strip_suffix(ending)).map(String::from)
}

#[derive(clap::Args)]
pub struct Use {
    /// A pack's name, or a policy file
    policy: PathBuf,
}

impl Use {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let (config, policy) = (Places::discover()?.config, configurable(self.policy)?);
        write_config(&config, &[("policy", &policy)])?;
        let policy = printable(policy.as_bytes());
        answer(
            true,
            &[format!("runs that name no policy now use {policy}, as {} says", display_path(&config))],
            None,
        )
    }
}

/// How `varek.conf` names this policy, once it is known to load.
pub fn configurable(policy: PathBuf) -> anyhow::Result<OsString> {
    let file = load_anywhere(policy.clone())?;
    Ok(file.map_or_else(|| policy.into_os_string().to_ascii_lowercase(), PathBuf::into_os_string))
}

/// Loads a policy for no folder in particular, since the baseline would refuse the home. Returns its file.
fn load_anywhere(policy: PathBuf) -> anyhow::Result<Option<PathBuf>> {
    let mut request = Selection::of(Some(policy)).usual_request()?;
    request.workspace = request.home.join("project");
    let file = varek_policy::policy_file(&request)?;
    varek_policy::assemble(&request)?;
    ensure!(
        file.as_ref().is_none_or(|file| file.is_file()),
        "a pipe cannot be read again; save it to a file"
    );
    Ok(file)
}

#[derive(clap::Args)]
pub struct Add {
    /// The policy to install
    file: PathBuf,
    /// The pack's name [default: the file's, without its ending]
    #[arg(long)]
    name: Option<String>,
    /// Replace an installed pack of that name
    #[arg(long)]
    force: bool,
}

impl Add {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let stem = || Some(self.file.file_stem()?.to_string_lossy().into_owned());
        let name = self.name.or_else(|| pack_name(&self.file)).or_else(stem).unwrap_or_default();
        let is_plain = |letter: char| letter.is_alphanumeric() || "-_".contains(letter);
        ensure!(
            !name.is_empty() && name.chars().all(is_plain),
            "a pack's name is letters, digits, `-` and `_`; give --name"
        );
        ensure!(!is_built_in(&name), "`{name}` is built in; give another --name");
        let folder = Places::discover()?.packs_dir;
        let taken = PACK_ENDINGS.iter().any(|ending| folder.join(format!("{name}{ending}")).exists());
        ensure!(self.force || !taken, "a pack named `{name}` is installed; --force replaces it");

        let text = read_text(&self.file)?;
        make_open_folder(&folder)?;
        // Tried where it will lie, since its includes are found from there.
        let (trial, pack) =
            (folder.join(format!("{name}.new")), folder.join(format!("{name}{}", PACK_ENDINGS[0])));
        let written = fs::write(&trial, text);
        written.with_context(|| format!("cannot write {}", display_path(&trial)))?;
        let installed = load_anywhere(trial.clone()).and_then(|_| Ok(fs::rename(&trial, &pack)?));
        installed.inspect_err(|_| drop(fs::remove_file(&trial)))?;
        answer(true, &[format!("installed {}; run it with `--policy {name}`", display_path(&pack))], None)
    }
}
