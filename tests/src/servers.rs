//! The world outside a run: the test's own listeners, on the host's loopback and in its site.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::unix::net::{self as unix, UnixDatagram, UnixListener};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Greets each client with its name. It lasts as long as the test process, so its port is never anyone else's.
pub struct Server<A = SocketAddr> {
    pub address: A,
    visits: Arc<AtomicUsize>,
}

impl Server {
    /// On a free port of 127.0.0.1.
    pub fn tcp(name: &'static str) -> Self {
        Self::tcp_at("127.0.0.1:0", name).unwrap()
    }

    pub fn tcp_at(address: &str, name: &'static str) -> io::Result<Self> {
        let listener = TcpListener::bind(address)?;
        Ok(Self::serve(listener.local_addr()?, name, move || Ok(listener.accept()?.0)))
    }

    /// Two servers on one port: the first on 127.0.0.1, the second on another loopback address.
    pub fn pair(first: &'static str, host: &str, second: &'static str) -> (Self, Self) {
        let attempt = |_| {
            let one = Self::tcp(first);
            let other = Self::tcp_at(&format!("{host}:{}", one.address.port()), second).ok()?;
            Some((one, other))
        };
        (0..10).find_map(attempt).unwrap_or_else(|| panic!("cannot listen on {host}"))
    }

    /// How many clients have come. A visit of our own first flushes those that are still queued.
    pub fn visits(&self) -> usize {
        io::read_to_string(TcpStream::connect(self.address).unwrap()).unwrap();
        self.visits.fetch_sub(1, Ordering::SeqCst) - 1
    }
}

impl Server<unix::SocketAddr> {
    pub fn unix(address: unix::SocketAddr, name: &'static str) -> Self {
        let listener = UnixListener::bind_addr(&address).unwrap();
        Self::serve(address, name, move || Ok(listener.accept()?.0))
    }

    pub fn unix_at(path: &Path, name: &'static str) -> Self {
        Self::unix(unix::SocketAddr::from_pathname(path).unwrap(), name)
    }
}

impl<A> Server<A> {
    fn serve<S: Write>(
        address: A,
        name: &'static str,
        accept: impl Fn() -> io::Result<S> + Send + 'static,
    ) -> Self {
        let visits = Arc::new(AtomicUsize::new(0));
        let counter = visits.clone();
        std::thread::spawn(move || {
            while let Ok(mut client) = accept() {
                counter.fetch_add(1, Ordering::SeqCst);
                let _ = client.write_all(name.as_bytes());
            }
        });
        Self { address, visits }
    }
}

/// A datagram socket that keeps what it is sent.
pub enum Mailbox {
    Udp(UdpSocket),
    Unix(UnixDatagram),
}

impl Mailbox {
    pub fn udp() -> (Self, SocketAddr) {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.set_nonblocking(true).unwrap();
        let address = socket.local_addr().unwrap();
        (Self::Udp(socket), address)
    }

    pub fn unix(path: &Path) -> Self {
        let socket = UnixDatagram::bind(path).unwrap();
        socket.set_nonblocking(true).unwrap();
        Self::Unix(socket)
    }

    /// Waits for this many messages, and gives them with any more that have come.
    pub fn take(&self, at_least: usize) -> Vec<String> {
        let (mut messages, mut room) = (Vec::new(), [0; 256]);
        crate::wait_until("the datagrams have come", || {
            while let Ok(length) = self.receive(&mut room) {
                messages.push(String::from_utf8_lossy(&room[..length]).into_owned());
            }
            messages.len() >= at_least
        });
        messages
    }

    fn receive(&self, room: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Udp(socket) => socket.recv(room),
            Self::Unix(socket) => socket.recv(room),
        }
    }
}
