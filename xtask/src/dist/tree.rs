//! The files that every package installs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use crate::tools::{Run, require};
use crate::workspace;

/// Where the unit in deploy/ expects the binary.
pub const LOCAL: &str = "/usr/local";

/// A root folder to pack, with room beside it for the packer's own files.
pub struct Tree {
    pub scratch: TempDir,
    prefix: PathBuf,
}

impl Tree {
    pub fn new(binary: &Path, prefix: &str, zsh_folder: &str, licences: &str) -> Result<Self> {
        let scratch = workspace::scratch("package")?;
        let tree = Self { prefix: scratch.path().join(format!("root{prefix}")), scratch };
        fs::copy(binary, tree.place("bin/varek")?)?;

        let unit = fs::read_to_string(workspace::root().join("deploy/systemd/varek.service"))?;
        tree.write("lib/systemd/system/varek.service", unit.replace(LOCAL, prefix))?;
        for (shell, file) in [
            ("bash", "bash-completion/completions/varek"),
            ("zsh", &format!("zsh/{zsh_folder}/_varek")),
            ("fish", "fish/vendor_completions.d/varek.fish"),
        ] {
            tree.write(&format!("share/{file}"), Command::new(binary).args(["completions", shell]).read()?)?;
        }
        let pages = tree.place("share/man/man1")?;
        Command::new(binary).args(["man", "--out"]).arg(&pages).run()?;
        compress(&pages)?;

        tree.write("share/doc/varek/copyright", licences)?;
        for (files, folder) in [
            (&["README.md", "SECURITY.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs"][..], "share/doc/varek"),
            // The manual links to these.
            (&["--parents", "policies/baseline.policy", "deploy/helm/examples"], "share/doc/varek"),
            (&["deploy/apparmor", "deploy/grafana", "deploy/prometheus", "policies/packs"], "share/varek"),
        ] {
            fs::create_dir_all(tree.prefix.join(folder))?;
            let mut copy = require("cp", "coreutils")?;
            copy.current_dir(workspace::root())
                .arg("--recursive")
                .args(files)
                .arg(tree.prefix.join(folder))
                .run()?;
        }
        Ok(tree)
    }

    pub fn write(&self, file: &str, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.place(file)?;
        fs::write(&path, content)?;
        Ok(path)
    }

    fn place(&self, file: &str) -> Result<PathBuf> {
        let path = self.prefix.join(file);
        fs::create_dir_all(path.with_file_name(""))?;
        Ok(path)
    }

    pub fn root(&self) -> PathBuf {
        self.scratch.path().join("root")
    }

    /// Gives every file the mode that it should have, whatever the builder's umask.
    pub fn settle_modes(&self) -> Result<()> {
        require("chmod", "coreutils")?.args(["--recursive", "u=rwX,go=rX"]).arg(self.root()).run()
    }
}

/// A file, or each file of a folder.
pub fn compress(path: &Path) -> Result<()> {
    require("gzip", "gzip")?.args(["--best", "--no-name", "--recursive"]).arg(path).run()
}
