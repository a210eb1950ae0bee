//! What wardens and the daemon say to each other: one request and its reply per connection.
//!
//! A message is a little-endian `u32` length and that much JSON; descriptors travel with the length. A request
//! concerns the run whose warden is the connecting process, so nobody can name another's run.

use std::fs::File;
use std::io::{self, IoSlice, Read, Write};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{ControlMessage, MsgFlags, UnixCredentials, getsockopt, sendmsg};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use varek_policy::Limits;

use crate::Report;

/// Raised when a message, or a record that the hooks write, changes in a way that the other side would misread.
pub const VERSION: u32 = 2;
/// Runs that began under this one are still served. It differs in what comes with [`Reply::Opened`].
pub const FIRST_VERSION: u32 = 1;
const MAX_MESSAGE: usize = 1 << 20;
/// The kernel closes any more that come with a message.
const MAX_DESCRIPTORS: usize = 5;
/// The most that a table, its certificate and its rules may come to.
pub const MAX_TABLE_UPLOAD: usize = 512 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Backend {
    Bpf,
    Notify,
}

impl Backend {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Bpf => "bpf",
            Self::Notify => "notify",
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Envelope {
    pub version: u32,
    pub request: Request,
}

/// The digests of a run's layers, as JSON, and of its table.
#[derive(Clone, Serialize, Deserialize)]
pub struct TableKey {
    pub layers: String,
    pub table: String,
}

/// A table on offer. If the daemon answers [`Reply::SendTable`], layers, cells and certificate follow as raw bytes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Offer {
    pub key: TableKey,
    pub lengths: [usize; 3],
}

/// A process of the run, stopped before the first instruction of a sub-agent.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SubAgent {
    pub pid: i32,
    /// Counts the run's launches of sub-agents, from 1.
    pub number: u32,
    /// The number of the confined launch that it belongs to, or 0.
    pub party: u32,
}

/// What the hooks must know of a container besides its table.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Entrance {
    /// The [`Fingerprint`](varek_common::container::Fingerprint) of the process that the warden has checked.
    pub entrant: u64,
    pub resolver: Option<Ipv4Addr>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Asks whether the hooks are loaded.
    Status,
    /// Begins a run; on `bpf` if it has a table.
    Open {
        table: Option<Offer>,
        mode: u64,
        limits: Limits,
    },
    /// Begins a run in the cgroup of a container's first process. Nothing can be launched there until it is opened.
    Claim {
        init: i32,
        limits: Limits,
    },
    OpenContainer {
        table: Offer,
        mode: u64,
        limits: Limits,
        entrance: Entrance,
    },
    /// Moves the paused agent into the run's cgroup, which only root could have started it in.
    Adopt {
        agent: i32,
    },
    /// Gives a sub-agent a cgroup inside the run's, and on `bpf` its table.
    Settle {
        subagent: SubAgent,
        table: Option<Offer>,
    },
    Grant {
        thread: u32,
        inodes: Vec<u64>,
    },
    /// Comes with a file, and asks how many of its links the run accounts for.
    LinksMade,
    Revoke,
    Reload {
        table: Offer,
        mode: u64,
    },
    Report(Report),
    /// Ends the run, and asks how many calls were refused for want of room in the ring.
    Close,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Done,
    SendTable,
    /// Comes with the cgroup's folder if there is one, and on `bpf` its `cgroup.freeze`, the ring, its bell and the
    /// map of named addresses.
    Opened {
        ticket: u64,
        limits: Limits,
    },
    Number(u64),
    NoBpf(String),
    /// Ask again shortly.
    Busy,
    Refused(String),
}

/// A connection on which every read and write shares one deadline, so that a slow peer cannot hold it.
pub struct Channel {
    stream: UnixStream,
    deadline: Instant,
}

impl Channel {
    pub fn new(stream: UnixStream, patience: Duration) -> Self {
        Self { stream, deadline: Instant::now() + patience }
    }

    pub fn connect(socket: &Path, patience: Duration) -> io::Result<Self> {
        // A blocking `connect` would wait for ever on a listener whose backlog is full.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let channel = Self::new(
            net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?.into(),
            patience,
        );
        let attempt = |path| Ok(net::connect(&channel.stream, &net::SocketAddrUnix::new(path)?)?);
        while let Err(error) = through_folder(socket, attempt) {
            if error.kind() != io::ErrorKind::WouldBlock {
                return Err(error);
            }
            std::thread::sleep(channel.remaining()?.min(Duration::from_millis(5)));
        }
        channel.stream.set_nonblocking(false)?;
        Ok(channel)
    }

    /// Replaces whatever was at the path.
    pub fn listen(socket: &Path) -> io::Result<UnixListener> {
        let _ = std::fs::remove_file(socket);
        through_folder(socket, UnixListener::bind)
    }

    pub fn extend(&mut self, patience: Duration) {
        self.deadline = Instant::now() + patience;
    }

    pub fn peer(&self) -> io::Result<UnixCredentials> {
        Ok(getsockopt(&self.stream, PeerCredentials)?)
    }

    pub fn send(&mut self, message: &impl Serialize, descriptors: &[BorrowedFd]) -> io::Result<()> {
        let mut bytes = vec![0; 4];
        serde_json::to_writer(&mut bytes, message)?;
        let len = (bytes.len() - 4) as u32;
        bytes[..4].copy_from_slice(&len.to_le_bytes());
        let numbers: Vec<_> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = [ControlMessage::ScmRights(&numbers)];
        let control = if numbers.is_empty() { &[][..] } else { &rights };
        self.stream.set_write_timeout(Some(self.remaining()?))?;
        let socket = self.stream.as_raw_fd();
        let sent = retry(|| {
            Ok(sendmsg::<()>(socket, &[IoSlice::new(&bytes)], control, MsgFlags::MSG_NOSIGNAL, None)?)
        })?;
        self.write_all(&bytes[sent..])
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut len = [0; 4];
        self.stream.set_read_timeout(Some(self.remaining()?))?;
        let first = retry(|| varek_sys::descriptors::receive(self.stream.as_fd(), &mut len, MAX_DESCRIPTORS));
        let (received, descriptors) = first.map_err(name_timeout)?;
        self.read_exact(&mut len[received..])?;
        let len = u32::from_le_bytes(len) as usize;
        if len > MAX_MESSAGE {
            return Err(io::Error::other(format!(
                "a message of {len} bytes is over the limit of {MAX_MESSAGE}"
            )));
        }
        Ok((serde_json::from_slice(&self.read_bytes(len)?)?, descriptors))
    }

    /// Memory grows only as the bytes really arrive.
    pub fn read_bytes(&mut self, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(len.min(MAX_MESSAGE));
        self.take(len as u64).read_to_end(&mut bytes)?;
        if bytes.len() == len { Ok(bytes) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }

    fn remaining(&self) -> io::Result<Duration> {
        let remaining = self.deadline.saturating_duration_since(Instant::now());
        if remaining.is_zero() { Err(io::ErrorKind::TimedOut.into()) } else { Ok(remaining) }
    }
}

impl Read for Channel {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(Some(self.remaining()?))?;
        self.stream.read(buffer).map_err(name_timeout)
    }
}

impl Write for Channel {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(Some(self.remaining()?))?;
        self.stream.write(bytes).map_err(name_timeout)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn name_timeout(error: io::Error) -> io::Error {
    if error.kind() == io::ErrorKind::WouldBlock { io::ErrorKind::TimedOut.into() } else { error }
}

/// A socket with a timeout is never restarted after a signal, or after a stop.
fn retry<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}

/// A socket's address holds 107 bytes, and a state folder's path can be longer.
fn through_folder<T>(socket: &Path, open: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    use std::os::unix::fs::OpenOptionsExt;
    let (folder, name) = socket.parent().zip(socket.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let folder = File::options().read(true).custom_flags(nix::libc::O_PATH).open(folder)?;
    open(Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_that_never_accepts_cannot_hold_a_caller() {
        let socket = std::env::temp_dir().join(format!("varek-deaf-{}", std::process::id()));
        let listener = Channel::listen(&socket).unwrap();
        net::listen(&listener, 0).unwrap();
        let connect = || Channel::connect(&socket, Duration::from_millis(20)).map_err(|error| error.kind());
        let (first, second) = (connect(), connect());
        std::fs::remove_file(&socket).unwrap();
        assert_eq!((first.err(), second.err()), (None, Some(io::ErrorKind::TimedOut)));
    }
}
