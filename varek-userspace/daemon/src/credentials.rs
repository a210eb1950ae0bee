//! Whose a process is.

use std::collections::HashMap;

/// The numeric lines of `/proc/PID/status`.
pub struct Credentials(HashMap<String, Vec<u32>>);

impl Credentials {
    pub fn of(pid: i32) -> Option<Self> {
        // The kernel escapes line breaks in the process's name, which is the only free text there.
        let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
        let line = |line: &str| {
            let (name, values) = line.split_once(':')?;
            Some((
                name.to_owned(),
                values.split_whitespace().map(|it| it.parse().ok()).collect::<Option<_>>()?,
            ))
        };
        Some(Self(String::from_utf8_lossy(&status).lines().filter_map(line).collect()))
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

    fn values(&self, name: &str) -> &[u32] {
        self.0.get(name).map_or(&[], Vec::as_slice)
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
