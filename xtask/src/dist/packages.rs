//! Packing a tree in each format.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::tree::{self, Tree};
use super::{OLDEST_GLIBC, licences};
use crate::tools::{self, Run, require};
use crate::workspace;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Taken from the last commit, so that building it again gives the same packages.
pub struct Release {
    maintainer: String,
    seconds: String,
    date: String,
}

impl Release {
    pub fn of_checkout() -> Result<Self> {
        let last =
            |format: &str| workspace::git()?.args(["log", "-1", &format!("--pretty=format:{format}")]).read();
        Ok(Self { maintainer: last("%cn <%ce>")?, seconds: last("%ct")?, date: last("%cD")? })
    }

    /// To be unpacked in /usr/local.
    pub fn archive(&self, binary: &Path, licences: &str, out: &Path) -> Result<PathBuf> {
        let tree =
            Tree::new(binary, tree::LOCAL, "site-functions", &(licences.to_owned() + &licences::glibc()?))?;
        tree.settle_modes()?;
        let archive = out.join(format!("varek-{VERSION}-x86_64-linux-static.tar.gz"));
        // Files only: unpacking a folder's entry would reset its mode, or replace a link such as /usr/local/man.
        let folder = tree.root().join("usr/local");
        let mut tar = require("tar", "tar")?;
        tar.current_dir(&folder).args(["--create", "--gzip", "--owner=root:0", "--group=root:0"]);
        tar.arg(format!("--mtime=@{}", self.seconds))
            .arg("--file")
            .arg(&archive)
            .args(files(&folder)?)
            .run()?;
        Ok(archive)
    }

    pub fn deb(&self, binary: &Path, licences: &str, out: &Path) -> Result<PathBuf> {
        let tree = Tree::new(binary, "/usr", "vendor-completions", licences)?;
        tree::compress(&tree.write("share/doc/varek/changelog", self.template("changelog")?)?)?;
        tree.write("share/lintian/overrides/varek", self.template("lintian-overrides")?)?;
        let (root, control) = (tree.root(), tree.root().join("DEBIAN"));
        let files = files(&root)?;
        let sizes = files.iter().map(|file| Ok(fs::metadata(root.join(file))?.len().div_ceil(1024)));
        let size = sizes.sum::<Result<u64>>()?.to_string();

        fs::create_dir(&control)?;
        fs::write(control.join("control"), self.template("control")?.replace("@SIZE@", &size))?;
        fs::write(
            control.join("md5sums"),
            require("md5sum", "coreutils")?.current_dir(&root).args(files).read()?,
        )?;
        for script in ["postinst", "prerm", "postrm"] {
            tools::write_executable(&control.join(script), self.template(script)?)?;
        }
        tree.settle_modes()?;
        let deb = out.join(format!("varek_{VERSION}_amd64.deb"));
        let mut dpkg = require("dpkg-deb", "dpkg")?;
        dpkg.env("SOURCE_DATE_EPOCH", &self.seconds).args(["--root-owner-group", "-Zxz", "--build"]);
        dpkg.arg(root).arg(&deb).read()?;
        Ok(deb)
    }

    pub fn rpm(&self, binary: &Path, licences: &str, out: &Path) -> Result<PathBuf> {
        let tree = Tree::new(binary, "/usr", "site-functions", licences)?;
        tree.settle_modes()?;
        let spec = tree.scratch.path().join("varek.spec");
        fs::write(&spec, self.template("varek.spec")?)?;
        let mut rpmbuild = require("rpmbuild", "rpm")?;
        for (name, folder) in [("_topdir", tree.scratch.path()), ("tree", &tree.root()), ("_rpmdir", out)] {
            rpmbuild.arg("--define").arg(format!("{name} {}", folder.display()));
        }
        rpmbuild.env("SOURCE_DATE_EPOCH", &self.seconds).args(["--quiet", "-bb"]).arg(spec).run()?;
        Ok(out.join(format!("varek-{VERSION}-1.x86_64.rpm")))
    }

    fn template(&self, name: &str) -> Result<String> {
        let path = workspace::root().join("deploy/packages").join(name);
        let text = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let [major, minor] = OLDEST_GLIBC;
        let text = text.replace("@VERSION@", VERSION).replace("@GLIBC@", &format!("{major}.{minor}"));
        Ok(text.replace("@DATE@", &self.date).replace("@MAINTAINER@", &self.maintainer))
    }
}

/// Relative to `folder`, and sorted.
fn files(folder: &Path) -> Result<Vec<String>> {
    let found = require("find", "findutils")?.arg(folder).args(["-type", "f", "-printf", r"%P\n"]).read()?;
    let mut files: Vec<_> = found.lines().map(str::to_owned).collect();
    files.sort();
    Ok(files)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn the_rpm_holds_every_file_of_the_tree() -> Result<()> {
        if tools::find("rpmbuild").is_none() {
            return Ok(std::io::Write::write_all(
                &mut std::io::stderr(),
                b"SKIP rpmbuild is not installed\n",
            )?);
        }
        let out = workspace::scratch("rpm")?;
        // Stands in for the binary, which takes minutes to build and compress.
        let binary = out.path().join("varek");
        tools::write_executable(
            &binary,
            "#!/bin/sh\n[ $1 != man ] || { mkdir -p $3; echo page >$3/varek.1; }\n",
        )?;
        let release = Release { maintainer: "VAREK".into(), seconds: "1".into(), date: String::new() };
        let rpm = release.rpm(&binary, "MIT", out.path())?;

        let listed = Command::new("rpm").args(["--query", "--list", "--package"]).arg(rpm).read()?;
        for file in files(&Tree::new(&binary, "/usr", "site-functions", "MIT")?.root())? {
            assert!(listed.lines().any(|line| line[1..] == file), "{file} is not in\n{listed}");
        }
        Ok(())
    }
}
