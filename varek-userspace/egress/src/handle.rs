//! The warden's side. Nothing here starts a thread, so a sandbox can still be started afterwards.

use std::io::{self, BufReader, IoSlice};
use std::net::{Shutdown, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};

use crate::names::{AskerKey, read_marks};
use crate::wire::{self, Order, Report};
use crate::{Answer, Caller, Config, Event, Ready, Resolutions, Subject, lock};

/// How long decisions gather in the socket. Waking this thread for each would take a core from the agent.
const GATHERING: std::time::Duration = std::time::Duration::from_millis(1);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A credential, a bundle or a setting is at fault; the text says which.
    #[error("{0}")]
    Start(String),
    #[error("the egress process cannot be reached: {0}")]
    Lost(#[from] io::Error),
}

/// Made in the run's network.
pub struct Sockets {
    /// At [`crate::STUB`].
    pub stub: UdpSocket,
    pub proxy: TcpListener,
    /// From [`varek_sys::diag::socket`].
    pub diag: OwnedFd,
}

/// A running egress process. It ends when this is dropped, or when the warden dies.
pub struct Egress {
    orders: Arc<Mutex<UnixStream>>,
    /// The reports' socket, whose other direction carries descriptors.
    descriptors: UnixStream,
    resolutions: Arc<Resolutions>,
    asker_key: AskerKey,
    child: Mutex<Child>,
}

/// The stream of things to record. Until it is [pumped](Self::pump), the stub's answers wait.
pub struct Events {
    reports: BufReader<UnixStream>,
    orders: Arc<Mutex<UnixStream>>,
    resolutions: Arc<Resolutions>,
}

impl Egress {
    /// Launches `command`, which must call [`crate::main`], and waits for the credentials but not for any name.
    /// The process reads `env:` credentials from the environment that it is given.
    pub fn start(mut command: Command, config: Config) -> Result<(Self, Ready, Events), Error> {
        let (orders, their_orders) = UnixStream::pair()?;
        let (reports, their_reports) = UnixStream::pair()?;
        let asker_key = AskerKey::new()?;
        let descriptors = reports.try_clone()?;
        // In a group of its own, the terminal's signals are not for it.
        command.stdin(OwnedFd::from(their_orders)).stdout(OwnedFd::from(their_reports)).process_group(0);
        let child = Mutex::new(command.spawn()?);
        drop(command);
        let (orders, resolutions) = (Arc::new(Mutex::new(orders)), Arc::<Resolutions>::default());
        let egress =
            Self { orders: orders.clone(), descriptors, resolutions: resolutions.clone(), asker_key, child };
        let mut events = Events { reports: BufReader::with_capacity(1 << 16, reports), orders, resolutions };
        egress.order(&Order::Start(Box::new(config)))?;
        match wire::receive(&mut events.reports)? {
            Some(Report::Started(ready)) => Ok((egress, ready.map_err(Error::Start)?, events)),
            _ => Err(io::Error::other("it ended before it was ready").into()),
        }
    }

    /// Call it once, or never for a run that has no network of its own.
    pub fn serve(&self, Sockets { stub, proxy, diag }: Sockets) -> Result<(), Error> {
        read_marks(&stub)?;
        let sockets = [stub.as_raw_fd(), proxy.as_raw_fd(), diag.as_raw_fd()];
        let (byte, rights) = ([IoSlice::new(b"!")], [ControlMessage::ScmRights(&sockets)]);
        sendmsg::<()>(self.descriptors.as_raw_fd(), &byte, &rights, MsgFlags::MSG_NOSIGNAL, None)
            .map_err(io::Error::from)?;
        self.order(&Order::Serve(self.asker_key.clone()))
    }

    /// Announces a socket's connection to the proxy. Call it just before or just after connecting. A connection that
    /// is not announced within two seconds is dropped.
    pub fn register(&self, socket: BorrowedFd, destination: SocketAddr, caller: Caller) -> Result<(), Error> {
        let cookie = varek_sys::diag::cookie(socket).map_err(io::Error::from)?;
        self.order(&Order::Connection { cookie, destination, caller })
    }

    /// Says whose datagram socket this is. A wildcard's name is looked up for an unknown asker
    /// only if every subject may reach it. This is needed only in runs with sub-agents.
    pub fn register_asker(&self, socket: BorrowedFd, caller: Caller) -> Result<(), Error> {
        Ok(self.asker_key.mark(socket, caller)?)
    }

    pub fn answer(&self, ask: u64, answer: Answer) -> Result<(), Error> {
        self.order(&Order::Answer(ask, answer))
    }

    pub fn resolutions(&self) -> Arc<Resolutions> {
        self.resolutions.clone()
    }

    /// Replaces the layers, and closes the connections that they no longer allow. The settings, the credentials and
    /// the names that the run's certificate may vouch for stay as they were.
    pub fn reload(&self, subjects: Vec<Subject>) -> Result<(), Error> {
        self.order(&Order::Reload(subjects))
    }

    /// Refuses everything from now on, wipes the values, closes the connections and revokes the leases.
    pub fn revoke(&self) -> Result<(), Error> {
        self.order(&Order::Revoke)
    }

    /// Revokes the leases and waits for the process, a few seconds at most. [`Events::pump`] then returns.
    pub fn shut_down(&self) {
        // Either fails only if the process has already gone.
        let _ = lock(&self.orders).shutdown(Shutdown::Write);
        let _ = lock(&self.child).wait();
    }

    fn order(&self, order: &Order) -> Result<(), Error> {
        Ok(wire::send(&lock(&self.orders), order)?)
    }
}

impl Drop for Egress {
    fn drop(&mut self) {
        self.shut_down();
    }
}

impl Events {
    /// Passes each event to `record`, in order, until the process ends. While `record` blocks, the process soon
    /// does too. If it fails, the process can report nothing more, and so forwards nothing more.
    pub fn pump(mut self, mut record: impl FnMut(Event) -> io::Result<()>) -> io::Result<()> {
        while let Some(report) = wire::receive(&mut self.reports)? {
            match report {
                Report::Event(event @ Event::Decision(_)) => {
                    record(event)?;
                    if self.reports.buffer().is_empty() {
                        std::thread::sleep(GATHERING);
                    }
                }
                Report::Event(event) => self.take(event, &mut record)?,
                Report::Settled => self.resolutions.set_settled(true),
                Report::Started(_) => return Err(io::Error::other("the egress process started twice")),
            }
        }
        Ok(())
    }

    /// A resolution is recorded before a connect can be decided by it.
    fn take(&self, event: Event, record: &mut impl FnMut(Event) -> io::Result<()>) -> io::Result<()> {
        match &event {
            Event::Resolution { name, addresses, grace, generation, .. } => {
                record(event.clone())?;
                self.resolutions.replace(name, [&addresses[..], grace].concat());
                self.confirm(*generation);
            }
            Event::SyntheticAddress { name, address, generation } => {
                record(event.clone())?;
                self.resolutions.add(name, *address);
                self.confirm(*generation);
            }
            Event::Reloaded => {
                self.resolutions.set_settled(false);
                record(event)?;
            }
            _ => record(event)?,
        }
        Ok(())
    }

    fn confirm(&self, generation: u64) {
        // This fails once the process has been told to end, and its last events are still to be read.
        let _ = wire::send(&lock(&self.orders), &Order::Seen(generation));
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        // No name will be tried any more, so nobody need wait for one.
        self.resolutions.set_settled(true);
        // The handle shares this socket, so closing ours would not tell the process that nobody records.
        let _ = self.reports.get_ref().shutdown(Shutdown::Read);
    }
}
