//! `varek init`.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{self, Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use varek_evidence::{SigningKey, display_path, now_ns};
use varek_policy::{Config, Places, make_open_folder};
use varek_sandbox::Account;

use super::answer;
use super::packs::configurable;

#[derive(clap::Args)]
pub struct Args {
    /// The policy of runs that name none: a pack's name, or a file [default: the baseline]
    #[arg(long, visible_alias = "policy", value_name = "NAME")]
    pack: Option<PathBuf>,
    /// Where streams are written
    #[arg(long, value_name = "FOLDER")]
    log_dir: Option<PathBuf>,
    /// The user that agents run as
    #[arg(long, value_name = "USER")]
    run_as: Option<String>,
    /// A file or FIFO that gets a copy of every signature
    #[arg(long, value_name = "FILE")]
    anchor: Option<PathBuf>,
    /// Noted for a program that forwards anchors; VAREK does not use it
    #[arg(long, value_name = "FOLDER")]
    spool: Option<PathBuf>,
    #[arg(long, hide = true)]
    no_sign: bool,
    /// Change an existing varek.conf; settings that are not given are kept
    #[arg(long)]
    force: bool,
    /// Make a new signing key. The old public key is kept beside it, so that old streams can still be verified
    #[arg(long)]
    force_key: bool,
}

impl Args {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        ensure!(!self.no_sign, "--no-sign is not supported by this version: every stream is signed");
        let mut changes: Vec<(&str, OsString)> = Vec::new();
        changes.extend(self.pack.map(configurable).transpose()?.map(|policy| ("policy", policy)));
        for (key, place) in [("log_dir", self.log_dir), ("anchor", self.anchor), ("spool", self.spool)] {
            changes.extend(place.map(path::absolute).transpose()?.map(|place| (key, place.into())));
        }
        if let Some(user) = self.run_as {
            Account::named(&user)?;
            changes.push(("run_as", user.into()));
        }
        let config = Places::discover()?.config;
        let may_write = self.force || !config.exists();
        ensure!(may_write || changes.is_empty(), "{} exists; --force changes it", display_path(&config));
        if may_write {
            write_config(
                &config,
                &changes.iter().map(|(key, value)| (*key, value.as_os_str())).collect::<Vec<_>>(),
            )?;
        }

        let places = Places::discover()?;
        let private = DirBuilder::new().recursive(true).mode(0o700).create(&places.log_dir);
        private.with_context(|| format!("cannot make {}", display_path(&places.log_dir)))?;
        if self.force_key {
            retire(&places.key)?;
        }
        SigningKey::load_or_create(&places.key)?;
        let lines = [
            format!("configuration  {}", display_path(&config)),
            format!(
                "policy         {}",
                places.policy.as_deref().map_or_else(|| "baseline".into(), display_path)
            ),
            format!("streams        {}", display_path(&places.log_dir)),
            format!("signing key    {} (give auditors the .pub beside it)", display_path(&places.key)),
        ];
        answer(true, &lines, None)
    }
}

/// Keeps the public half under a dated name, and destroys the private one.
fn retire(key: &Path) -> anyhow::Result<()> {
    let public = key.with_added_extension("pub");
    if public.exists() {
        fs::rename(&public, key.with_added_extension(format!("{}.pub", now_ns())))?;
    }
    if key.exists() {
        fs::remove_file(key).with_context(|| format!("cannot replace {}", display_path(key)))?;
    }
    Ok(())
}

/// Replaces the file in one step, so that a run which is starting never reads half of it.
pub fn write_config(config: &Path, changes: &[(&str, &OsStr)]) -> anyhow::Result<()> {
    let text = Config::edited(config, changes)?;
    let config = varek_policy::resolve(config);
    config.parent().map(make_open_folder).transpose()?;
    let fresh = config.with_added_extension(std::process::id().to_string());
    varek_policy::replace_file(&config, &fresh, &text[..], 0o644, varek_policy::Outlasts::Process)
        .with_context(|| format!("cannot write {}", display_path(&config)))
}
