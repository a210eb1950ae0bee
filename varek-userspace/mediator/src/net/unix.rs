//! Unix sockets, which are reached through the file system whatever the network.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::unistd::{Uid, fchdir};
use varek_common::{Action, flags};
use varek_evidence::Reason;
use varek_policy::Question;
use varek_sys::mediate::files::{Inode, Status};
use varek_sys::mediate::sockets::{self, Viewpoint};

use super::address::{self, Unix};
use super::socket::Socket;
use crate::claim::Claim;
use crate::request::{Reply, Request, lock};
use crate::resolve::{Entry, holding};
use crate::view::{link_to, open_without_links};

/// The socket files that the run has bound. Each is held open, so that no other file can get its number.
#[derive(Default)]
pub struct OwnSockets {
    /// Each with the party that bound it.
    files: HashMap<Inode, (OwnedFd, u32)>,
    /// How many were left after the last sweep.
    kept: usize,
}

impl OwnSockets {
    fn add(&mut self, file: OwnedFd, party: u32) -> Result<()> {
        if self.files.len() >= 2 * self.kept.max(8) {
            self.files.retain(|_, (file, _)| is_served(file));
            self.kept = self.files.len();
        }
        self.files.insert(Status::of(file.as_fd())?.inode, (file, party));
        Ok(())
    }
}

/// Whether a socket is bound to this file. Connecting a datagram socket tells that, and disturbs nobody.
fn is_served(file: &OwnedFd) -> bool {
    let connect = |probe: OwnedFd| sockets::connect(probe.as_fd(), &address_of(file));
    sockets::socket(libc::AF_UNIX, libc::SOCK_DGRAM, 0).and_then(connect) != Err(Errno::ECONNREFUSED)
}

fn address_of(file: &OwnedFd) -> Vec<u8> {
    address::of_unix_path(link_to(file.as_fd()).as_bytes())
}

impl Request<'_> {
    pub(super) fn connect_unix(&self, socket: &Socket, address: &[u8]) -> Result<Reply> {
        let connect = |address: &[u8]| sockets::connect(socket.as_fd(), address).map(Reply::zero);
        match address::family(address)? {
            libc::AF_UNSPEC => connect(address),
            _ => self.reach_unix(Action::Connect, socket, address, connect),
        }
    }

    /// Whether an `ask` rule stops a connect to this address. If this cannot tell, the hooks refuse such a connect.
    pub(super) fn peer_asks(&self, address: &[u8]) -> bool {
        let asks = || {
            self.policy.solver.approved()?;
            let Unix::Path(target) = address::unix(address).ok()? else { return None };
            let peer = self.find(self.start(libc::AT_FDCWD, target).ok()?.as_ref(), target, true).ok()?;
            Some(self.asks(&Question::Unix { path: peer.name.text() }))
        };
        asks() == Some(true)
    }

    /// Decides a peer, and calls `act` with an address that can lead to no other.
    pub(super) fn reach_unix<R>(
        &self,
        action: Action,
        socket: &Socket,
        address: &[u8],
        act: impl FnOnce(&[u8]) -> Result<R>,
    ) -> Result<R> {
        let target = match address::unix(address)? {
            Unix::Abstract(name) => {
                return self.ensure_private(action, socket, name).and_then(|()| act(address));
            }
            Unix::Path(path) => path,
        };
        let peer = self.find(self.start(libc::AT_FDCWD, target)?.as_ref(), target, true)?;
        let binder = lock(&self.run.network.own_unix).files.get(&peer.status.inode).map(|(_, party)| *party);
        if binder == Some(self.actor.party) {
            return act(&address_of(&peer.fd));
        }
        let (path, resolved) = (peer.name.text(), [b"unix:", peer.name.text()].concat());
        let claims =
            [self.named(Claim::new(action, target, &resolved, Question::Unix { path }), &peer.name)?];
        match self.try_permit(&claims, &peer) {
            Ok(permit) => permit.act(|peer| act(&address_of(&peer.fd))),
            // Servers learn from this error that a socket file is stale.
            Err(_) if !is_served(&peer.fd) => Err(Errno::ECONNREFUSED),
            Err(_) if self.asks(&claims[0].question) => {
                self.permit(&claims, &peer)?.act(|peer| act(&address_of(&peer.fd)))
            }
            Err(refusal) => Err(self.refuse_with(&refusal)),
        }
    }

    pub(super) fn bind_unix(&self, socket: &Socket, address: &[u8]) -> Result<Reply> {
        let target = match address::unix(address)? {
            Unix::Abstract(name) => {
                self.ensure_private(Action::Bind, socket, name)?;
                let bind = || sockets::bind(socket.as_fd(), address);
                return self.bind_abstract(socket.as_fd(), name, bind).map(Reply::zero);
            }
            Unix::Path(path) => path,
        };
        let start = self.start(libc::AT_FDCWD, target)?;
        let entry = self.entry(start.as_ref(), target)?;
        entry
            .ensure_free(false)
            .map_err(|errno| if errno == Errno::EEXIST { Errno::EADDRINUSE } else { errno })?;
        let claims = [self.file_claim(Action::Mknod, target, &entry.name, Some(flags::MAKE))?];
        self.caller.lend_umask()?;
        // On `bpf` the hooks decide this, and they cannot ask.
        self.try_permit(&claims, &entry).map_err(|refusal| self.refuse_with(&refusal))?.act(|entry| {
            let _frozen = self.run.view.freeze_names();
            self.bind_file(socket, start.as_ref(), target, entry)?;

            // If another thread has removed the name already, nobody can connect to it.
            let Ok(file) = open_without_links(entry.folder.fd.as_fd(), entry.last.as_bytes(), holding(false))
            else {
                return Ok(Reply::Value(0));
            };
            lock(&self.run.network.own_unix).add(file, self.actor.party).map(Reply::zero)
        })
    }

    /// Programs pass on the name that `getsockname` gives, so bind with the caller's own text wherever that, while
    /// names are frozen, leads to the folder decided. Through `/proc` it cannot, and the last name must do.
    fn bind_file(&self, socket: &Socket, start: Option<&OwnedFd>, text: &[u8], entry: &Entry) -> Result<()> {
        let (view, folder) = (&self.run.view, &entry.folder);
        let above = text.strip_suffix(entry.last.as_bytes()).unwrap_or_default();
        let reached = view
            .follow_plain_links(start, above, OFlag::O_PATH)
            .and_then(|reached| Status::of(reached.as_fd()));
        if reached
            .is_ok_and(|reached| (reached.mount, reached.inode) == (folder.status.mount, folder.status.inode))
        {
            let is_privileged = nix::unistd::getresuid()?.saved == Uid::from_raw(0);
            let namespace =
                (!is_privileged).then(|| self.caller.open("ns/user", OFlag::O_RDONLY)).transpose()?;
            let viewpoint = Viewpoint {
                root: view.root.as_fd(),
                cwd: start.unwrap_or(&view.root).as_fd(),
                user_namespace: namespace.as_ref().map(AsFd::as_fd),
            };
            return sockets::bind_from(viewpoint, socket.as_fd(), &address::of_unix_path(text));
        }
        fchdir(&folder.fd)?;
        let bound = sockets::bind(socket.as_fd(), &address::of_unix_path(entry.last.as_bytes()));
        // Every path that this worker makes for a descriptor depends on where it stands.
        fchdir(&view.descriptors).unwrap_or_else(|_| std::process::abort());
        bound
    }

    /// Abstract names belong to a network namespace, and no rule speaks of them: only the caller's own will do.
    fn ensure_private(&self, action: Action, socket: &Socket, name: &[u8]) -> Result<()> {
        if self.run.network.home_of(socket).is_some()
            && (action == Action::Bind || self.owns_abstract(name)?)
        {
            return Ok(());
        }
        let resolved = [b"unix:@", name].concat();
        Err(self.refuse(
            &Claim::new(action, b"", &resolved, Question::Unix { path: name }),
            Reason::UnsupportedCall,
        ))
    }
}
