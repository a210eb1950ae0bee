//! Finding and running other programs.

use std::ffi::OsStr;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};

pub fn find(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    // Debian leaves the sbin folders off an ordinary user's PATH.
    let folders = env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    folders.map(|folder| folder.join(program)).find(|file| file.is_file())
}

/// A command for `program`, or an error that names the Debian package to install.
pub fn require(program: &str, package: &str) -> Result<Command> {
    let found = find(program);
    found.map(Command::new).with_context(|| format!("`{program}` is missing: sudo apt-get install {package}"))
}

pub fn is_root() -> Result<bool> {
    Ok(fs::metadata("/proc/self")?.uid() == 0)
}

pub fn write_executable(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    fs::write(path, content)?;
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(0o755))?)
}

pub fn sha256(file: &Path) -> Result<String> {
    let line = require("sha256sum", "coreutils")?.stdin(fs::File::open(file)?).read()?;
    Ok(line.chars().take_while(char::is_ascii_hexdigit).collect())
}

/// The status as a shell would report it.
pub fn shell_status(status: ExitStatus) -> u8 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8
}

/// Runs a command with no input and both its outputs in `sink`, and gives its status.
pub fn follow(mut command: Command, sink: &mut impl io::Write) -> Result<u8> {
    let (mut reader, writer) = io::pipe()?;
    let mut child = command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
    // It holds the pipe's writing end.
    drop(command);
    io::copy(&mut reader, sink)?;
    Ok(shell_status(child.wait()?))
}

/// Running a command that is expected to succeed.
pub trait Run {
    fn run(&mut self) -> Result<()>;
    /// Returns standard output.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot start {}", describe(self)))?;
        ensure!(status.success(), "{} failed ({status})", describe(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        self.stderr(Stdio::inherit());
        let output = self.output().with_context(|| format!("cannot start {}", describe(self)))?;
        ensure!(output.status.success(), "{} failed ({})", describe(self), output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

fn describe(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    let shown = |word: &OsStr| {
        if word.as_encoded_bytes().contains(&b'\n') { "SCRIPT".into() } else { word.display().to_string() }
    };
    format!("`{}`", words.map(shown).collect::<Vec<_>>().join(" "))
}
