//! Joining two sockets, with the bytes left in the kernel.

use std::io;

use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice};
use nix::sys::socket::{Shutdown, shutdown};
use nix::unistd::pipe2;
use tokio::io::Interest;
use tokio::net::TcpStream;

const DEFAULT_PIPE: usize = 64 << 10;
/// For a direction that has filled the default pipe. The kernel may refuse, since it rations pipes by user.
const LARGE_PIPE: usize = 1 << 20;

/// Until both directions have ended, or one fails.
pub async fn join(one: &TcpStream, other: &TcpStream) -> io::Result<()> {
    tokio::try_join!(pour(one, other), pour(other, one)).map(drop)
}

async fn pour(from: &TcpStream, to: &TcpStream) -> io::Result<()> {
    let (outlet, inlet) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
    let (flags, mut grown) = (SpliceFFlags::SPLICE_F_NONBLOCK, false);
    loop {
        // The pipe is empty here, so only the socket can make this wait.
        let take = || Ok(splice(from, None, &inlet, None, LARGE_PIPE, flags)?);
        let mut held = from.async_io(Interest::READABLE, take).await?;
        if held == 0 {
            return Ok(shutdown(std::os::fd::AsRawFd::as_raw_fd(to), Shutdown::Write)?);
        }
        if held >= DEFAULT_PIPE && !std::mem::replace(&mut grown, true) {
            let _ = fcntl(&inlet, FcntlArg::F_SETPIPE_SZ(LARGE_PIPE as i32));
        }
        while held > 0 {
            held -=
                to.async_io(Interest::WRITABLE, || Ok(splice(&outlet, None, to, None, held, flags)?)).await?;
        }
    }
}
