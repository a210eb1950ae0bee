//! The run's own pseudo-terminals, with the user's terminal still under a name that `ttyname` finds.

use std::io::{stderr, stdin, stdout};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::fcntl::{OFlag, open};
use nix::mount::MsFlags;
use nix::sys::stat::Mode;
use nix::unistd::ttyname;

use super::{bind, mount_new};

const FOLDER: &str = "/dev/pts";
/// Reserving a number costs one open for each number below it.
const HIGHEST_RESERVED: usize = 128;

/// Returns the descriptor that reserves the terminal's number, if it was reserved.
pub fn replace() -> nix::Result<Option<OwnedFd>> {
    if !Path::new(FOLDER).is_dir() {
        return Ok(None);
    }
    let terminal = users_terminal();
    mount_new(
        "devpts",
        Path::new(FOLDER),
        MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC,
        "ptmxmode=0666,mode=0600",
    )?;
    let Some((name, number, device)) = terminal else { return Ok(None) };

    let reserved = reserve(number);
    // Where the name leads nowhere, glibc searches `/dev`.
    let target = if reserved.is_some() { name.as_path() } else { Path::new("/dev/console") };
    if target.exists() {
        bind(&device, target)?;
    }
    Ok(reserved)
}

/// The name, number and device node of the pseudo-terminal on a standard stream.
fn users_terminal() -> Option<(PathBuf, usize, OwnedFd)> {
    let name =
        [stdin().as_fd(), stdout().as_fd(), stderr().as_fd()].into_iter().find_map(|fd| ttyname(fd).ok())?;
    let number = name.strip_prefix(FOLDER).ok()?.to_str()?.parse().ok()?;
    let device = open(&name, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()).ok()?;
    Some((name, number, device))
}

/// devpts gives out the lowest free number, and has a node only while its master is open.
fn reserve(number: usize) -> Option<OwnedFd> {
    if number > HIGHEST_RESERVED {
        return None;
    }
    let master = |_| open("/dev/pts/ptmx", OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC, Mode::empty());
    (0..=number).map(master).collect::<nix::Result<Vec<_>>>().ok()?.pop()
}
