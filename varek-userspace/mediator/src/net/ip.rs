//! Connecting, binding and listening over IP.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use nix::Result;
use nix::errno::Errno;
use varek_common::Action;
use varek_evidence::Reason;
use varek_policy::{Question, Verdict};
use varek_sys::diag::{self, Diag, cookie};
use varek_sys::mediate::sockets;

use super::egress::Route;
use super::socket::Socket;
use super::{Private, address};
use crate::claim::Claim;
use crate::request::{Reply, Request, lock};

/// Beyond this many, the run reaches its oldest published listeners only under a rule.
const MAX_PUBLISHED: usize = 4096;

/// The host sockets that the run has bound under `allow listen`.
#[derive(Default)]
pub struct Published {
    /// Each one's cookie and the address that it asked for.
    sockets: VecDeque<(u64, SocketAddr)>,
    host: Option<Diag>,
}

impl Published {
    fn add(&mut self, socket: &Socket, address: SocketAddr) -> Result<()> {
        if self.host.is_none() {
            self.host = Some(Diag::new(diag::socket()?));
        }
        self.sockets.truncate(MAX_PUBLISHED - 1);
        self.sockets.push_front((cookie(socket.as_fd())?, address));
        Ok(())
    }

    fn address_of(&self, cookie: u64) -> Option<SocketAddr> {
        self.sockets.iter().find(|(published, _)| *published == cookie).map(|(_, address)| *address)
    }

    fn serves(&self, client: &Socket, to: SocketAddr) -> bool {
        let receiver = self.host.as_ref().and_then(|host| host.receiver(client.is_stream(), to));
        // The lookup finds a listener on "any address" even for an address of another machine.
        receiver
            .and_then(|cookie| self.address_of(cookie))
            .is_some_and(|bound| to.ip().is_loopback() || to == bound)
    }
}

impl Request<'_> {
    pub(super) fn connect_ip(&self, socket: &Socket, mut address: Vec<u8>) -> Result<Reply> {
        let as_it_is = |address: &[u8]| match self.run.hooks {
            Some(_) => Ok(self.leave_to_hooks()),
            None => sockets::connect(socket.as_fd(), address).map(Reply::zero),
        };
        if address::family(&address)? == libc::AF_UNSPEC {
            return as_it_is(&address);
        }
        let to = address::destination(&mut address)?;
        let home = self.run.network.home_of(socket);
        if home.is_some_and(|home| self.stays_inside(home, socket, to)) {
            return self.ask_resolver(socket, to, &address).unwrap_or_else(|| as_it_is(&address));
        }
        let dial = |socket: &Socket| {
            let twin = home.map(|_| socket.twin()).transpose()?;
            if !to.ip().is_loopback() && socket.is_stream() && socket.blocks()? {
                self.run.pool.expect_to_block();
            }
            let dialled = sockets::connect(twin.as_ref().unwrap_or(socket).as_fd(), &address);
            // After an outright failure the caller keeps its own socket, and can still try one of its own listeners.
            if let (Some(twin), Ok(()) | Err(Errno::EINPROGRESS | Errno::EINTR)) = (&twin, dialled) {
                self.replace_descriptor(twin.number, &twin.fd)?;
            }
            dialled.map(Reply::zero)
        };
        if self.is_published(socket, to) {
            return dial(socket);
        }
        match self.route(socket, to) {
            Route::Plain => {}
            Route::Named(names) => return self.on_named_address(Action::Connect, (to, &names), socket, dial),
            Route::Proxy => return self.hand_to_proxy(socket, to),
            Route::Inside if home.is_some() => return Err(Errno::ENETUNREACH),
            Route::Inside => return Err(self.refuse_connect(to, Reason::UnsupportedCall)),
            Route::Nowhere(name) => return Err(self.refuse_name(&name, to)),
        }
        if !self.is_for_hooks(Question::Connect(to)) {
            return self.on_address(Action::Connect, to, socket, dial);
        }
        if home.is_some() {
            self.replace_descriptor(socket.number, &socket.twin()?.fd)?;
        }
        Ok(self.leave_to_hooks())
    }

    fn stays_inside(&self, home: &Private, socket: &Socket, to: SocketAddr) -> bool {
        if to.ip().is_loopback() && home.diag.receiver(socket.is_stream(), to).is_some() {
            return true;
        }
        if socket.is_stream() {
            return socket.is_engaged();
        }
        // Connecting a datagram socket sends nothing, and resolvers do it to learn their own address.
        (to.ip().is_loopback() || to.port() == 0)
            && !self.allows(Question::Connect(to))
            && !self.is_published(socket, to)
    }

    /// Sends a datagram to an address. It never moves a socket to the host, where anyone could then write to it.
    pub(super) fn send_ip<R>(
        &self,
        socket: &Socket,
        to: SocketAddr,
        send: impl FnOnce(&Socket) -> Result<R>,
    ) -> Result<R> {
        let is_own = match self.run.network.home_of(socket) {
            Some(_) => to.ip().is_loopback(),
            None => self.is_published(socket, to),
        };
        if is_own {
            return send(socket);
        }
        match &self.names_of(to.ip())[..] {
            [] => self.on_address(Action::Send, to, socket, send),
            names => self.on_named_address(Action::Send, (to, names), socket, send),
        }
    }

    pub(super) fn bind_ip(&self, socket: &Socket, address: &[u8]) -> Result<Reply> {
        let at = address::ip(address)?;
        let is_inside = self.run.network.home_of(socket).is_some();
        // Any address and any port is what connecting would bind anyway.
        let is_idle = at.port() == 0 && at.ip().is_unspecified();
        let is_bound_inside = is_inside && socket.local_address()?.port() != 0;
        if is_bound_inside || (is_inside || is_idle) && !self.allows(Question::Listen(at)) {
            return match self.run.hooks {
                Some(_) => Ok(Reply::PassOn),
                None => sockets::bind(socket.as_fd(), address).map(Reply::zero),
            };
        }
        let is_for_hooks = self.is_for_hooks(Question::Listen(at));
        let publish = |socket: &Socket| {
            let twin = is_inside.then(|| socket.twin()).transpose()?;
            let host = twin.as_ref().unwrap_or(socket);
            let reply = match is_for_hooks {
                true => Reply::PassOn,
                false => sockets::bind(host.as_fd(), address).map(Reply::zero)?,
            };
            lock(&self.run.network.published).add(host, at)?;
            twin.map_or(Ok(()), |twin| self.replace_descriptor(twin.number, &twin.fd)).map(|()| reply)
        };
        if is_for_hooks { publish(socket) } else { self.on_address(Action::Bind, at, socket, publish) }
    }

    pub(super) fn listen_ip(&self, socket: &Socket, backlog: i32) -> Result<Reply> {
        let listen = |socket: &Socket| sockets::listen(socket.as_fd(), backlog).map(Reply::zero);
        if self.run.network.home_of(socket).is_some() {
            return if self.run.hooks.is_some() { Ok(Reply::PassOn) } else { listen(socket) };
        }
        let bound = lock(&self.run.network.published).address_of(cookie(socket.as_fd())?);
        // Any other socket gets a new port, on an address that a disconnect in another thread could still widen.
        let anywhere =
            if socket.domain == libc::AF_INET { ([0; 4], 0).into() } else { ([0u16; 8], 0).into() };
        match bound.unwrap_or(anywhere) {
            at if self.is_for_hooks(Question::Listen(at)) => Ok(Reply::PassOn),
            at => self.on_address(Action::Bind, at, socket, listen),
        }
    }

    fn is_published(&self, client: &Socket, to: SocketAddr) -> bool {
        self.run.network.private.is_some() && lock(&self.run.network.published).serves(client, to)
    }

    /// Only chooses a network. Whatever leaves the run's own is then decided in earnest.
    pub(super) fn allows(&self, question: Question) -> bool {
        self.at_best(question) == Verdict::Satisfied
    }

    /// The verdict if every `ask` were answered with yes.
    pub(super) fn at_best(&self, question: Question) -> Verdict {
        self.policy.solver.approved().unwrap_or(&self.policy.solver).decide(&question).verdict
    }

    /// A hook cannot wait for an answer.
    pub(super) fn is_for_hooks(&self, question: Question) -> bool {
        self.run.hooks.is_some() && !self.asks(&question)
    }

    fn on_address<R>(
        &self,
        action: Action,
        address: SocketAddr,
        socket: &Socket,
        act: impl FnOnce(&Socket) -> Result<R>,
    ) -> Result<R> {
        let text = address.to_string();
        let question =
            if action == Action::Bind { Question::Listen(address) } else { Question::Connect(address) };
        self.permit(&[Claim::new(action, b"", text.as_bytes(), question)], socket)?.act(act)
    }
}
