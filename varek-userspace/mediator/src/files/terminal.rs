//! `/dev/tty`, which means the terminal of whoever opens it.

use std::os::fd::{AsFd, OwnedFd};

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::unistd::getsid;

use crate::request::Request;
use crate::view::Object;

pub const CONTROLLING_TERMINAL: (u32, u32) = (5, 0);
const PSEUDO_TERMINAL_MAJOR: u32 = 136;

impl Request<'_> {
    /// `node` is the `/dev/tty` that was decided.
    pub(super) fn open_controlling_terminal(&self, node: &Object, flags: OFlag) -> Result<OwnedFd> {
        let view = &self.run.view;
        let (session, device) = session_and_terminal(&self.caller.contents("stat")?).ok_or(Errno::EIO)?;
        if device == 0 {
            return Err(Errno::ENXIO);
        }
        if session == getsid(None)?.as_raw() {
            return view.reopen(node.fd.as_fd(), flags);
        }
        // A session of the run's own has a terminal that the run made, or one that it inherited.
        let device = (libc::major(device), libc::minor(device));
        match self.find(None, format!("/dev/pts/{}", device.1).as_bytes(), false) {
            Ok(own) if device.0 == PSEUDO_TERMINAL_MAJOR && own.status.special == device => {
                view.reopen(own.fd.as_fd(), flags)
            }
            _ => view.reopen(view.inherited_terminal(device).ok_or(Errno::ENXIO)?, flags),
        }
    }
}

/// From `/proc/PID/stat`, whose second field is a name that may hold anything.
fn session_and_terminal(stat: &[u8]) -> Option<(i32, u64)> {
    let [session, terminal] = varek_sys::process::stat_fields(stat, [6, 7])?;
    Some((session.parse().ok()?, terminal.parse::<i32>().ok()?.cast_unsigned().into()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_process_name_cannot_claim_a_terminal() {
        assert_eq!(super::session_and_terminal(b"7 (a) S 1 2 3 4) S 5 6 70 34817 7"), Some((70, 34817)));
    }
}
