//! Connects in a run that has names: which are decided with their candidates, and which go to the proxy.

use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV4, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::Result;
use nix::errno::Errno;
use nix::sys::socket::{SockaddrStorage, connect};
use varek_common::Action;
use varek_evidence::Reason;
use varek_policy::{Question, Verdict, is_special};
use varek_sys::mediate::sockets;

use super::socket::Socket;
use crate::claim::Claim;
use crate::request::{Reply, Request};

/// The mediator's way to the egress process. It is called from the same threads as [`crate::Recorder`].
pub trait Egress: Send + Sync {
    fn doors(&self) -> &Doors;

    /// May wait for the run's first lookups, unless the address `is_allowed` by number and no name could change that.
    fn holders(&self, address: IpAddr, is_allowed: bool) -> Holders;

    /// Once this is true, nothing is allowed by name or handed over.
    fn is_gone(&self) -> bool;

    /// Says whose socket has connected to the proxy, and where it asked to go.
    fn announce(&self, socket: BorrowedFd, destination: SocketAddr, visitor: Visitor) -> io::Result<()>;

    /// Says whose socket has connected to the resolver.
    fn announce_asker(&self, socket: BorrowedFd, visitor: Visitor) -> io::Result<()>;
}

/// Where the egress process listens in the run's network, and for what. A shared network has no doors.
#[derive(Default)]
pub struct Doors {
    pub resolver: Option<SocketAddr>,
    pub proxy: Option<SocketAddrV4>,
    pub proxied_ports: Vec<u16>,
    /// In a dry run numeric rules allow everything, and names must reach the proxy all the same.
    pub is_dry: bool,
}

#[derive(Default)]
pub struct Holders {
    /// The names that resolve to the address.
    pub names: Vec<String>,
    /// The address was made up for a proxied name, so it must never be dialled.
    pub is_synthetic: bool,
    /// The hooks know of these names, and can decide by them.
    pub is_in_kernel: bool,
}

#[derive(Clone, Copy)]
pub struct Visitor {
    pub pid: u32,
    pub subject: u32,
    /// The number of the sub-agent's launch, or 0.
    pub actor: u32,
}

/// What becomes of a connect to an outside address.
pub(super) enum Route {
    /// Decided as in any run: no name holds the address, or the hooks know which do.
    Plain,
    Named(Vec<String>),
    Proxy,
    /// The address was made up for this name, and leads only to the proxy.
    Nowhere(String),
    /// Answered as the run's own network would, which has no route. Nothing was sent, so nothing is recorded.
    Inside,
}

impl Request<'_> {
    pub(super) fn route(&self, socket: &Socket, to: SocketAddr) -> Route {
        let Some(egress) = self.run.network.egress.as_ref().filter(|_| !is_special(to.ip())) else {
            return Route::Plain;
        };
        let (doors, by_number) = (egress.doors(), self.allows(Question::Connect(to)));
        let Holders { names, is_synthetic, is_in_kernel } = egress.holders(to.ip(), by_number);
        let is_proxied = doors.proxied_ports.contains(&to.port());
        if is_synthetic {
            return if is_proxied && socket.is_stream() {
                Route::Proxy
            } else {
                Route::Nowhere(names.concat())
            };
        }
        let dial = Question::Dial { address: to, names: &names };
        if is_proxied {
            // Whoever approves a name's address does not mean to lift the name's request rules.
            let by_number = by_number && (names.is_empty() || !self.asks(&Question::Connect(to)));
            let is_direct = by_number && (!doors.is_dry || names.is_empty());
            match self.at_best(dial) {
                Verdict::Unsatisfied => {}
                _ if is_direct => {}
                _ if socket.is_stream() => return Route::Proxy,
                // The C library connects a datagram socket to each of a name's addresses, just to sort them.
                Verdict::Satisfied => return Route::Inside,
                Verdict::Unknown => {}
            }
        }
        // A hook cannot wait for an answer.
        let is_plain =
            names.is_empty() || (is_in_kernel && !self.asks(&dial) && !self.asks(&Question::Connect(to)));
        if is_plain { Route::Plain } else { Route::Named(names) }
    }

    /// Decides an address together with the names that hold it.
    pub(super) fn on_named_address<R>(
        &self,
        action: Action,
        (address, names): (SocketAddr, &[String]),
        socket: &Socket,
        act: impl FnOnce(&Socket) -> Result<R>,
    ) -> Result<R> {
        let text = address.to_string();
        let claim = Claim::new(action, b"", text.as_bytes(), Question::Dial { address, names });
        // As in the hooks, a name cannot allow an addressed send.
        let unless_numeric = match &self.run.network.egress {
            _ if action == Action::Send => Some(Reason::DefaultDenyUnknown),
            Some(egress) if !egress.is_gone() => None,
            _ => Some(Reason::ResolutionFailed),
        };
        let numeric =
            unless_numeric.map(|why| claim.provided(Question::Connect(address), why, Errno::EACCES));
        self.permit(&[claim].into_iter().chain(numeric).collect::<Vec<_>>(), socket)?.act(act)
    }

    /// The names that could keep a send from an address. None can allow it.
    pub(super) fn names_of(&self, address: IpAddr) -> Vec<String> {
        let egress = self.run.network.egress.as_ref().filter(|_| !is_special(address));
        egress.map(|egress| egress.holders(address, true).names).unwrap_or_default()
    }

    /// Connects the caller's own socket to the proxy, which decides by the name that it then hears.
    pub(super) fn hand_to_proxy(&self, socket: &Socket, to: SocketAddr) -> Result<Reply> {
        let Some(egress) = self.run.network.egress.as_ref().filter(|egress| !egress.is_gone()) else {
            return Err(self.refuse_connect(to, Reason::ResolutionFailed));
        };
        if !self.run.recorder.is_open() {
            return Err(self.refuse_connect(to, Reason::Revoked));
        } else if self.run.network.home_of(socket).is_none() {
            // A socket that has been swapped for one of the host's would find the host's loopback.
            return Err(self.refuse_connect(to, Reason::UnsupportedCall));
        }
        let proxy = egress.doors().proxy.ok_or(Errno::ECONNREFUSED)?;
        let proxy = if socket.domain == libc::AF_INET6 {
            // This fails on a bound socket, and then so does the connect.
            let _ = sockets::set_option(socket.as_fd(), libc::IPPROTO_IPV6, libc::IPV6_V6ONLY, &[0; 4]);
            SockaddrStorage::from(SocketAddrV6::new(proxy.ip().to_ipv6_mapped(), proxy.port(), 0, 0))
        } else {
            proxy.into()
        };
        let connected = connect(socket.fd.as_raw_fd(), &proxy);
        if let Ok(()) | Err(Errno::EINPROGRESS | Errno::EINTR) = connected {
            let text = to.to_string();
            self.record_exempt(&connect_claim(&text, to), Reason::ProxyHandoff);
            egress.announce(socket.as_fd(), to, self.visitor()).map_err(|_| Errno::ECONNREFUSED)?;
        }
        connected.map(Reply::zero)
    }

    /// A wildcard's name is looked up only for a subject that may reach it, so the resolver must know who asks.
    pub(super) fn ask_resolver(
        &self,
        socket: &Socket,
        to: SocketAddr,
        address: &[u8],
    ) -> Option<Result<Reply>> {
        let egress = self.run.network.egress.as_ref().filter(|egress| egress.doors().resolver == Some(to))?;
        (!socket.is_stream() && self.run.subjects.is_some()).then(|| {
            sockets::connect(socket.as_fd(), address)?;
            // Failing this it is an unknown asker, which has only the rights that every subject has.
            let _ = egress.announce_asker(socket.as_fd(), self.visitor());
            Ok(Reply::Value(0))
        })
    }

    /// Refuses in the name's own words, by the rules if they do.
    pub(super) fn refuse_name(&self, name: &str, to: SocketAddr) -> Errno {
        let (target, object) = (to.to_string(), format!("{name}:{}", to.port()));
        let question = Question::Host { name, port: to.port() };
        let claims = [Claim::new(Action::Connect, target.as_bytes(), object.as_bytes(), question)];
        match self.try_permit(&claims, ()) {
            Ok(_) => self.refuse(&claims[0], Reason::UnsupportedCall),
            Err(refusal) => self.refuse_with(&refusal),
        }
    }

    pub(super) fn refuse_connect(&self, to: SocketAddr, reason: Reason) -> Errno {
        self.refuse(&connect_claim(&to.to_string(), to), reason)
    }

    fn visitor(&self) -> Visitor {
        Visitor { pid: self.call.tid, subject: self.actor.subject, actor: self.actor.number }
    }
}

fn connect_claim(text: &str, to: SocketAddr) -> Claim<'_> {
    Claim::new(Action::Connect, b"", text.as_bytes(), Question::Connect(to))
}
