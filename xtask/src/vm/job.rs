//! The files through which the host tells a guest what to run.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::Result;

use super::{Job, System, seed};
use crate::workspace;

/// The guest has empty, writable folders here, which hide the host's.
const REPLACED: [&str; 5] = ["/tmp", "/var/tmp", "/var/lib", "/var/log", "/run"];

impl Job {
    pub fn new(command: Vec<OsString>, folder: PathBuf) -> Self {
        Self { command, folder, env: Vec::new(), files: Vec::new() }
    }

    pub(super) fn write(&self, share: &Path, system: &System) -> Result<()> {
        fs::write(share.join("supervise.sh"), include_str!("../../guest/supervise.sh"))?;
        // A copy, since a rebuild must not change the program under a running guest.
        fs::create_dir(share.join("bin"))?;
        if workspace::release_varek().exists() {
            fs::copy(workspace::release_varek(), share.join("bin/varek"))?;
        }

        let environment = self.environment(system);
        fs::write(share.join("command.sh"), self.script(&environment))?;
        if let System::Image { .. } = system {
            return seed::write(share, self);
        }
        let mut hidden = Vec::new();
        for path in self.hidden_paths(&environment) {
            hidden.extend(path.as_os_str().as_bytes().iter().chain(b"\n"));
        }
        fs::write(share.join("hidden"), hidden)?;
        Ok(fs::write(share.join("setup.sh"), include_str!("../../guest/setup.sh"))?)
    }

    fn script(&self, environment: &BTreeMap<OsString, OsString>) -> Vec<u8> {
        let mut words: Vec<OsString> = vec!["/usr/bin/env".into(), "-i".into(), "-C".into()];
        words.push(self.folder.clone().into());
        words.extend(
            environment.iter().map(|(name, value)| [name.clone(), value.clone()].join(OsStr::new("="))),
        );
        words.extend(self.command.iter().cloned());
        let mut script = b"exec".to_vec();
        for word in words {
            script.push(b' ');
            script.extend(quote(&word));
        }
        script
    }

    fn environment(&self, system: &System) -> BTreeMap<OsString, OsString> {
        let passes = |name: &OsStr| {
            name.as_bytes().starts_with(b"VAREK_") || name == "RUST_BACKTRACE" || name == "RUST_LOG"
        };
        let mut environment: BTreeMap<_, _> = env::vars_os().filter(|(name, _)| passes(name)).collect();
        let mut path = OsString::from("/run/vm/bin:");
        let sees_host = matches!(system, System::Kernel(_));
        path.push(env::var_os("PATH").filter(|_| sees_host).unwrap_or_else(|| "/usr/sbin:/usr/bin".into()));
        if !sees_host {
            environment.remove(OsStr::new("VAREK_TEST_PYTHON"));
        }
        environment.insert("PATH".into(), path);
        let fixed = [("HOME", "/var/lib/home"), ("LANG", "C.UTF-8"), ("VAREK_TEST_VM", system.name())];
        environment.extend(fixed.map(|(name, value)| (name.into(), value.into())));
        // With HOME moved, rustup's proxies need telling where the toolchains are.
        environment.extend(env::var_os("RUSTUP_HOME").map(|home| ("RUSTUP_HOME".into(), home)));
        environment.extend(self.env.iter().cloned());
        environment
    }

    /// What the job names of the host's files that the guest's writable folders would hide.
    fn hidden_paths(&self, environment: &BTreeMap<OsString, OsString>) -> BTreeSet<PathBuf> {
        let fixed =
            [workspace::root().to_owned(), workspace::target(), workspace::shared(), self.folder.clone()];
        let named = self.command.iter().map(PathBuf::from).chain(self.files.clone());
        let inherited = environment.iter().filter(|(name, _)| *name != "VAREK_STATE_DIR" && *name != "HOME");
        let paths =
            fixed.into_iter().chain(named).chain(inherited.flat_map(|(_, value)| env::split_paths(value)));
        paths.filter(|path| path.exists()).filter_map(|path| hidden_entry(&path)).collect()
    }
}

/// The entry of a replaced folder that `path` lies in.
fn hidden_entry(path: &Path) -> Option<PathBuf> {
    let in_replaced = |entry: &&Path| {
        entry.file_name().is_some() && REPLACED.iter().any(|folder| entry.parent() == Some(Path::new(folder)))
    };
    path.ancestors().find(in_replaced).map(Path::to_owned)
}

fn quote(word: &OsStr) -> Vec<u8> {
    let pieces: Vec<_> = word.as_bytes().split(|&byte| byte == b'\'').collect();
    [b"'", pieces.join(&br"'\''"[..]).as_slice(), b"'"].concat()
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_quoted_word_reaches_the_command_unchanged() {
        for word in [&b""[..], b"a b", b"it's", b"$HOME `id` \\ \"\n*", b"\xff'"] {
            let script = [b"printf %s ".to_vec(), quote(OsStr::from_bytes(word))].concat();
            let output = Command::new("sh").arg("-c").arg(OsStr::from_bytes(&script)).output().unwrap();
            assert_eq!(output.stdout, word);
        }
    }

    #[test]
    fn only_paths_inside_a_replaced_folder_are_hidden() {
        assert_eq!(hidden_entry(Path::new("/tmp/ci/main/src")), Some("/tmp/ci".into()));
        assert_eq!(hidden_entry(Path::new("/var/tmp/job.sh")), Some("/var/tmp/job.sh".into()));
        for path in ["/tmp", "/tmp/..", "/home/me/tmp/x", "tmp/x"] {
            assert_eq!(hidden_entry(Path::new(path)), None, "{path}");
        }
    }
}
