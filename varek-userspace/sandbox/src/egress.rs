//! What a run needs when its names and proxied traffic go through the egress process.

use std::io;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use nix::sys::socket::{Backlog, listen};
use varek_sys::diag;

/// Where the run finds its [`Generated`] files. It is a private mount, so the host never has them.
pub const GENERATED_FOLDER: &str = "/tmp/.varek";

/// The proxy's address in the run's network. Its port is the kernel's choice.
const PROXY: Ipv4Addr = Ipv4Addr::new(127, 53, 53, 54);

#[derive(Debug)]
pub struct Egress {
    /// The loopback address at whose port 53 the run's resolver listens. A shared network has none.
    pub resolver: Option<Ipv4Addr>,
    pub files: Vec<Generated>,
}

/// A file in [`GENERATED_FOLDER`].
#[derive(Debug)]
pub struct Generated {
    pub name: &'static str,
    pub contents: Vec<u8>,
    /// The host's files and links whose place it takes in the run. Those that are missing stay so.
    pub covers: Vec<PathBuf>,
    /// The warden goes on writing it.
    pub is_live: bool,
}

impl Egress {
    /// The resolver's socket, the proxy's listener and its means of telling callers apart, in the caller's network.
    pub fn listen(&self) -> io::Result<Vec<OwnedFd>> {
        let Some(resolver) = self.resolver else { return Ok(Vec::new()) };
        let proxy = TcpListener::bind((PROXY, 0))?;
        // Package managers open hundreds of connections at once.
        listen(&proxy, Backlog::MAXCONN)?;
        Ok(vec![UdpSocket::bind((resolver, 53))?.into(), proxy.into(), diag::socket()?])
    }
}
