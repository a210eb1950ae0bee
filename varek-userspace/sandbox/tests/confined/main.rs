//! Real commands in real sandboxes: as the caller and, where that is root, as an ordinary user too.

mod backstop;
mod calls;
mod mounts;
mod processes;
mod terminal;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Output};

use nix::unistd::geteuid;
use tempfile::TempDir;

const FIXTURE: &str = env!("CARGO_BIN_EXE_varek-sandbox-fixture");
const NOBODY: u32 = 65534;

fn users() -> Vec<u32> {
    if geteuid().is_root() { vec![0, NOBODY] } else { vec![geteuid().as_raw()] }
}

/// Prints a visible skip for anyone else.
fn is_root() -> bool {
    if !geteuid().is_root() {
        varek_tests::skip("this test needs root");
    }
    geteuid().is_root()
}

/// An unconfined program, with `$RUN` naming the fixture.
fn outside(user: u32, program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", "/usr/bin:/bin").env("RUN", FIXTURE).current_dir("/");
    if user != geteuid().as_raw() {
        command.uid(user).gid(user);
    }
    command
}

fn confined(user: u32, options: &[&str], script: &str) -> Command {
    let mut command = outside(user, FIXTURE);
    command.args(options).args(["bash", "-c", script]);
    command
}

/// The output of a command that must succeed.
#[track_caller]
fn printed(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{command:?}: {status}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap().trim_end().to_owned()
}

/// A folder that every user may write.
fn scratch(parent: &str) -> TempDir {
    let folder = TempDir::new_in(parent).unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
    folder
}
