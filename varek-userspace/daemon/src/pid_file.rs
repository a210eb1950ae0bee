//! The lock that makes one daemon the host's.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::Home;
use crate::error::{Doing, Error};

const HANDOVER_PATIENCE: Duration = Duration::from_secs(30);

/// A daemon that was started on purpose takes over from one that a run started, which may be of an older VAREK.
pub fn claim(home: &Home, on_demand: bool) -> Result<File, Error> {
    let folder = home.runtime_dir().display();
    let file = File::options().create(true).append(true).open(home.pid_file());
    let mut file = file.doing(format_args!("write in {folder}"))?;
    // Any user who could open the file could lock it, and keep the daemon from starting.
    file.set_permissions(Permissions::from_mode(0o600)).doing("protect the pid file")?;
    let mut deadline = None;
    while file.try_lock().is_err() {
        if let Some(holder) = holder_on_demand(home).filter(|_| !on_demand) {
            let _ = kill(holder, Signal::SIGTERM);
            deadline.get_or_insert_with(|| Instant::now() + HANDOVER_PATIENCE);
        }
        if deadline.is_none_or(|deadline| Instant::now() > deadline) {
            return Err(Error::AlreadyRunning(folder.to_string()));
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    file.set_len(0).and_then(|()| writeln!(file, "{}", std::process::id())).doing("write the pid file")?;
    Ok(file)
}

fn holder_on_demand(home: &Home) -> Option<Pid> {
    let pid = fs::read_to_string(home.pid_file()).ok()?.trim().parse().ok().filter(|&pid| pid > 0)?;
    let command = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    let words = [&b"daemon"[..], b"--on-demand", home.runtime_dir().as_os_str().as_encoded_bytes()];
    command.split(|&byte| byte == 0).skip(1).take(3).eq(words).then(|| Pid::from_raw(pid))
}
