//! Joining two sockets. Short messages are copied, which takes the fewest calls; long ones stay in the kernel.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice};
use nix::libc::{SO_RCVLOWAT, SOL_SOCKET};
use nix::unistd::pipe2;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::time::timeout;
use varek_sys::mediate::sockets;

/// A read that fills this starts a burst.
const BUFFER: usize = 32 << 10;
/// The kernel may refuse so much, since it rations pipes by user.
const PIPE: usize = 1 << 20;
/// A burst ends after this long without data, or without enough of it.
const PAUSE: Duration = Duration::from_millis(1);
/// A burst this long moves in batches, which spares both ends most wake-ups. Its last bytes wait for one pause.
const LONG_BURST: usize = 16 << 20;
const BATCH: i32 = 512 << 10;

/// Until both directions have ended, or one fails.
pub async fn join(one: &mut TcpStream, other: &mut TcpStream) -> io::Result<()> {
    let ((from_one, to_one), (from_other, to_other)) = (one.split(), other.split());
    tokio::try_join!(pour(from_one, to_other), pour(from_other, to_one)).map(drop)
}

async fn pour(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> io::Result<()> {
    let (mut buffer, mut pipe) = (Vec::with_capacity(BUFFER), None);
    while from.read_buf(&mut buffer).await? > 0 {
        to.write_all(&buffer).await?;
        if buffer.len() >= BUFFER {
            let ends = pipe.take().map_or_else(large_pipe, Ok)?;
            burst(from.as_ref(), to.as_ref(), pipe.insert(ends)).await?;
        }
        buffer.clear();
    }
    to.shutdown().await
}

fn large_pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (outlet, inlet) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
    let _ = fcntl(&inlet, FcntlArg::F_SETPIPE_SZ(PIPE as i32));
    Ok((outlet, inlet))
}

async fn burst(from: &TcpStream, to: &TcpStream, (outlet, inlet): &(OwnedFd, OwnedFd)) -> io::Result<()> {
    let (flags, mut moved, mut is_batched) = (SpliceFFlags::SPLICE_F_NONBLOCK, 0, false);
    // The pipe is empty here, so only the socket can make this wait.
    let take = || Ok(splice(from, None, inlet, None, PIPE, flags)?);
    while let mut held @ 1.. =
        timeout(PAUSE, from.async_io(Interest::READABLE, take)).await.unwrap_or(Ok(0))?
    {
        moved += held;
        while held > 0 {
            held -=
                to.async_io(Interest::WRITABLE, || Ok(splice(outlet, None, to, None, held, flags)?)).await?;
        }
        if moved >= LONG_BURST && !std::mem::replace(&mut is_batched, true) {
            set_low_water(from, BATCH)?;
        }
    }
    if is_batched { set_low_water(from, 1) } else { Ok(()) }
}

/// The socket is not ready to read until it holds so much. Lowering this makes it ready at once, if it then is.
fn set_low_water(socket: &TcpStream, bytes: i32) -> io::Result<()> {
    Ok(sockets::set_option(socket.as_fd(), SOL_SOCKET, SO_RCVLOWAT, &bytes.to_ne_bytes())?)
}
