//! Cutting a revoked run's connections to the outside.

use std::collections::HashSet;
use std::fs;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{
    AddressFamily, Shutdown, SockaddrLike, SockaddrStorage, getsockname, getsockopt, shutdown,
};
use nix::sys::stat::fstat;
use nix::unistd::Pid;
use varek_sys::process::{pidfd_getfd, pidfd_open};

use crate::{Error, lock, processes};

const END_PATIENCE_MS: u16 = 30_000;

pub struct Sockets {
    init: Pid,
    init_handle: OwnedFd,
    /// A container's. Its processes are not all beneath its first, and that is one of them.
    cgroup: Option<OwnedFd>,
    /// Of the run's own network, if it has one.
    own_network: Option<u64>,
    /// The inodes of sockets to leave alone: the caller's own, and those already cut.
    spared: std::sync::Mutex<HashSet<u64>>,
}

impl Sockets {
    /// `inside` is a socket of the run's private network.
    pub fn new(init: Pid, inside: Option<BorrowedFd>, inherited: HashSet<u64>) -> Result<Self, Error> {
        let init_handle = pidfd_open(init).map_err(Error::during("watch the run's init"))?;
        Ok(Self {
            init,
            init_handle,
            cgroup: None,
            own_network: inside.and_then(network_of),
            spared: inherited.into(),
        })
    }

    pub fn of_container(self, cgroup: Option<&OwnedFd>) -> std::io::Result<Self> {
        Ok(Self { cgroup: cgroup.map(OwnedFd::try_clone).transpose()?, ..self })
    }

    /// Shuts down each socket that a process of the run holds to something outside it. Returns how many.
    pub fn cut(&self) -> usize {
        let processes = self.processes();
        let mut spared = lock(&self.spared);
        let mut count = 0;
        for &pid in &processes {
            // The number could have been reused since it was listed.
            let Some(process) = pidfd_open(pid).ok().filter(|_| self.holds(pid)) else { continue };
            for number in processes::descriptors(pid) {
                let Ok(socket) = pidfd_getfd(process.as_fd(), number) else { continue };
                let is_new =
                    |inode: &u64| self.leads_outside(socket.as_fd(), &processes) && !spared.contains(inode);
                if let Some(inode) = fstat(&socket).ok().map(|status| status.st_ino).filter(is_new) {
                    // An unconnected socket answers `ENOTCONN`, and is shut all the same.
                    count += usize::from(shutdown(socket.as_raw_fd(), Shutdown::Both).is_ok());
                    spared.insert(inode);
                }
            }
        }
        count
    }

    /// Waits until the run's processes are gone.
    pub fn await_end(&self) {
        if self.cgroup.is_none() {
            let _ = poll(&mut [PollFd::new(self.init_handle.as_fd(), PollFlags::POLLIN)], END_PATIENCE_MS);
            return;
        }
        // A container's first process stays until its warden lets it go.
        for _ in (0..END_PATIENCE_MS).take_while(|_| !self.processes().is_empty()) {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }

    pub fn processes(&self) -> HashSet<Pid> {
        let Some(cgroup) = &self.cgroup else { return processes::beneath(self.init) };
        let listed = fs::read_to_string(format!("/proc/self/fd/{}/cgroup.procs", cgroup.as_raw_fd()));
        listed.unwrap_or_default().lines().flat_map(str::parse).map(Pid::from_raw).collect()
    }

    fn leads_outside(&self, socket: BorrowedFd, processes: &HashSet<Pid>) -> bool {
        match getsockname::<SockaddrStorage>(socket.as_raw_fd()).ok().and_then(|address| address.family()) {
            Some(AddressFamily::Inet | AddressFamily::Inet6) => {
                self.own_network.is_none() || network_of(socket) != self.own_network
            }
            // The mediator listens and connects for the agent, so the warden can be the peer of an inner connection.
            Some(AddressFamily::Unix) => getsockopt(&socket, PeerCredentials).is_ok_and(|peer| {
                let peer = Pid::from_raw(peer.pid());
                peer.as_raw() != 0 && peer != Pid::this() && !processes.contains(&peer)
            }),
            _ => false,
        }
    }

    fn holds(&self, pid: Pid) -> bool {
        let namespace = |pid: Pid| fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
        // Without root, only the namespace of a process that is still dumpable can be read, and init's cannot.
        let found = namespace(pid);
        found.is_some()
            && found != namespace(Pid::this())
            && namespace(self.init).is_none_or(|own| found == Some(own))
    }
}

fn network_of(socket: BorrowedFd) -> Option<u64> {
    let mut cookie = [0; 8];
    varek_sys::mediate::sockets::option(
        socket,
        nix::libc::SOL_SOCKET,
        nix::libc::SO_NETNS_COOKIE,
        &mut cookie,
    )
    .ok()?;
    Some(u64::from_ne_bytes(cookie))
}
