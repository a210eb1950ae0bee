//! Which process a number names, and whose it is.

use std::{fs, io};

use varek_sys::process::{Fields, stat_fields};

use crate::error::{Doing, Error};

pub(crate) struct Process {
    pub parent: i32,
    /// In clock ticks since boot; with the pid, it names one process for good.
    pub start: u64,
    is_zombie: bool,
}

impl Process {
    pub fn start_of(warden: i32) -> Result<u64, Error> {
        Ok(Self::of(warden).ok_or(io::ErrorKind::NotFound).doing("examine the run's warden")?.start)
    }

    pub fn lives(pid: i32, start: u64) -> bool {
        Self::of(pid).is_some_and(|process| process.start == start && !process.is_zombie)
    }

    pub fn of(pid: i32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let [state, parent, start] = stat_fields(&stat, [3, 4, 22])?;
        Some(Self { parent: parent.parse().ok()?, start: start.parse().ok()?, is_zombie: state == "Z" })
    }
}

pub struct Credentials(Fields);

impl Credentials {
    pub fn of(pid: i32) -> Option<Self> {
        fs::read(format!("/proc/{pid}/status")).ok().map(Fields).map(Self)
    }

    pub fn effective_user(&self) -> u32 {
        self.values("Uid").get(1).copied().unwrap_or(u32::MAX)
    }

    /// Whether it has that user's powers alone, and can never gain more. Nothing else may be put under a user's rules:
    /// they could make chosen calls of `sudo` fail.
    pub fn are_only_ever(&self, user: u32) -> bool {
        self.values("Uid") == [user; 4]
            && self.values("Gid").windows(2).all(|pair| pair[0] == pair[1])
            // The flag belongs to a thread, and a whole process is moved.
            && self.values("NoNewPrivs") == [1]
            && self.values("Threads") == [1]
    }

    /// Nothing unless all are numbers.
    fn values(&self, name: &str) -> Vec<u32> {
        self.0.words(name).map(str::parse).collect::<Result<_, _>>().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn only_a_process_that_cannot_gain_privileges_is_wholly_its_users() {
        let user = nix::unistd::geteuid().as_raw();
        let judge = |flags: &[&str], user| {
            let mut command = Command::new("setpriv");
            command.args(flags).args(["sh", "-c", "echo; read line"]);
            let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
            let verdict = Credentials::of(child.id() as i32).unwrap().are_only_ever(user);
            child.wait().unwrap();
            verdict
        };
        assert!(judge(&["--no-new-privs"], user));
        assert!(!judge(&["--no-new-privs"], user + 1));
        assert_eq!(judge(&[], user), nix::sys::prctl::get_no_new_privs().unwrap());
    }
}
