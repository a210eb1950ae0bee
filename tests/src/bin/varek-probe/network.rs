//! Operations on sockets. A connection's value is the greeting that its server sent.

use std::io::{self, IoSlice, Write};
use std::net::{SocketAddr, SocketAddrV4, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self as unix, UnixDatagram, UnixListener, UnixStream};

use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout};
use nix::sys::socket::{self, Backlog, MsgFlags, MultiHeaders, SockaddrIn, sockopt};
use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType};
use varek_sys::probe;

use crate::files::contents;
use crate::words::{bytes, held, hold, parse, path};
use crate::{Outcome, done};

pub fn perform(words: &[&str]) -> Outcome {
    Ok(Some(match *words {
        ["connect", to] => greeting(TcpStream::connect(parse::<SocketAddr>(to)?)?)?,
        ["connect-tuned", to] => connect_tuned(parse(to)?)?,
        ["connect-held", handle, to] => {
            done(socket::connect(held(handle)?.as_raw_fd(), &parse::<SockaddrIn>(to)?)?)
        }
        ["hold-connection", handle, to] => hold(handle, TcpStream::connect(parse::<SocketAddr>(to)?)?),
        ["disconnect", handle] => done(rustix::net::connect_unspec(held(handle)?)?),
        ["serve", at, name] => serve_tcp(TcpListener::bind(parse::<SocketAddr>(at)?)?, name)?,
        ["serve-held", handle, name] => {
            let socket = OwnedFd::from(held(handle)?.try_clone()?);
            socket::listen(&socket, Backlog::MAXCONN)?;
            serve_tcp(socket.into(), name)?
        }
        ["bind-held", handle, at] => {
            done(socket::bind(held(handle)?.as_raw_fd(), &parse::<SockaddrIn>(at)?)?)
        }
        ["socket", handle, family, kind, protocol] => {
            hold(handle, new_socket(parse(family)?, parse(kind)?, parse(protocol)?)?)
        }
        ["fast-open", to] => {
            let (socket, flag) = (tcp_socket()?, MsgFlags::from_bits_retain(libc::MSG_FASTOPEN));
            done(socket::sendto(socket.as_raw_fd(), b"early", &parse::<SockaddrIn>(to)?, flag)?)
        }
        // A loose source route whose one hop is loopback.
        ["source-route"] => {
            done(probe::set_ip_options(tcp_socket()?.as_fd(), &[1, 131, 7, 4, 127, 0, 0, 1])?)
        }
        ["interfaces"] => done(nix::ifaddrs::getifaddrs()?.next().ok_or(Errno::ENODEV)?),

        ["udp", handle] => hold(handle, new_socket(libc::AF_INET, libc::SOCK_DGRAM, 0)?),
        ["udp-bind", handle, at] => hold(handle, UdpSocket::bind(parse::<SocketAddr>(at)?)?),
        ["send", how, handle, to, data] => done(send(how, &held(handle)?, parse(to)?, &bytes(data))?),

        ["unix-connect", name] => greeting(UnixStream::connect_addr(&unix_address(name)?)?)?,
        ["unix-serve", at, name] => {
            let listener = UnixListener::bind_addr(&unix_address(at)?)?;
            serve(name, move || Ok(listener.accept()?.0))
        }
        ["unix-bind", handle, at] => hold(handle, UnixDatagram::bind_addr(&unix_address(at)?)?),
        ["unix-send", to, data] => {
            done(UnixDatagram::unbound()?.send_to_addr(&bytes(data), &unix_address(to)?)?)
        }
        ["socketpair", one, other] => {
            UnixStream::pair().map(|ends| hold(one, ends.0) + &hold(other, ends.1))?
        }
        ["pass", over, to, handle] => pass(&held(over)?, &held(to)?, &held(handle)?)?,
        _ => return Ok(None),
    }))
}

pub fn tcp_socket() -> io::Result<OwnedFd> {
    new_socket(libc::AF_INET, libc::SOCK_STREAM, 0)
}

pub fn greeting(socket: impl Into<OwnedFd>) -> io::Result<String> {
    contents(&socket.into().into())
}

fn new_socket(family: i32, kind: i32, protocol: u32) -> io::Result<OwnedFd> {
    let (family, kind) = (AddressFamily::from_raw(family as u16), SocketType::from_raw(kind as u32));
    let protocol = protocol.try_into().ok().map(Protocol::from_raw);
    Ok(rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, protocol)?)
}

/// A path, or `@NAME` for the abstract namespace.
fn unix_address(word: &str) -> io::Result<unix::SocketAddr> {
    match word.strip_prefix('@') {
        Some(name) => unix::SocketAddr::from_abstract_name(name),
        None => unix::SocketAddr::from_pathname(path(word)),
    }
}

/// Gives the port.
fn serve_tcp(listener: TcpListener, name: &str) -> io::Result<String> {
    let port = listener.local_addr()?.port();
    serve(name, move || Ok(listener.accept()?.0));
    Ok(port.to_string())
}

fn serve<S: Write>(name: &str, accept: impl Fn() -> io::Result<S> + Send + 'static) -> String {
    let name = bytes(name);
    done(std::thread::spawn(move || {
        while let Ok(mut client) = accept() {
            let _ = client.write_all(&name);
        }
    }))
}

/// Connects as event loops do, and says whether what was set on the socket beforehand is still there.
fn connect_tuned(to: SockaddrIn) -> io::Result<String> {
    let socket = tcp_socket()?;
    socket::setsockopt(&socket, sockopt::TcpNoDelay, &true)?;
    socket::setsockopt(&socket, sockopt::KeepAlive, &true)?;
    rustix::io::ioctl_fionbio(&socket, true)?;
    match socket::connect(socket.as_raw_fd(), &to) {
        Ok(()) | Err(Errno::EINPROGRESS) => {}
        Err(errno) => return Err(errno.into()),
    }
    nix::poll::poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE)?;
    let kept = [
        ("nodelay", socket::getsockopt(&socket, sockopt::TcpNoDelay)?),
        ("keepalive", socket::getsockopt(&socket, sockopt::KeepAlive)?),
        ("nonblock", rustix::fs::fcntl_getfl(&socket)?.contains(rustix::fs::OFlags::NONBLOCK)),
        ("cloexec", rustix::io::fcntl_getfd(&socket)?.contains(rustix::io::FdFlags::CLOEXEC)),
    ];
    let kept: Vec<_> = kept.iter().filter(|(_, kept)| *kept).map(|(name, _)| *name).collect();
    Ok(format!("{} {}", greeting(socket)?, kept.join(" ")))
}

fn send(how: &str, socket: &impl AsFd, to: SocketAddrV4, data: &[u8]) -> io::Result<()> {
    let (fd, address, none) = (socket.as_fd().as_raw_fd(), SockaddrIn::from(to), MsgFlags::empty());
    let pieces = [IoSlice::new(data)];
    match how {
        "sendto" => drop(socket::sendto(fd, data, &address, none)?),
        "sendmsg" => drop(socket::sendmsg(fd, &pieces, &[], none, Some(&address))?),
        "sendmmsg" => {
            let mut headers = MultiHeaders::preallocate(1, None);
            socket::sendmmsg(fd, &mut headers, [&pieces], [Some(address)], [], none)?;
        }
        "unspecified" => probe::send_unspecified(socket.as_fd(), data, to)?,
        _ => return Err(io::Error::other("no such way to send")),
    }
    Ok(())
}

/// Sends a descriptor over a socket pair, and reads from the copy that arrives.
fn pass(over: &impl AsFd, to: &impl AsFd, file: &impl AsFd) -> io::Result<String> {
    use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
    let rights = [socket::ControlMessage::ScmRights(&[file.as_fd().as_raw_fd()])];
    socket::sendmsg::<()>(over.as_fd().as_raw_fd(), &[IoSlice::new(b".")], &rights, MsgFlags::empty(), None)?;
    let mut room = [std::mem::MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    rustix::net::recvmsg(to, &mut [io::IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty())?;
    let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next() else {
        return Err(Errno::ENOMSG.into());
    };
    contents(&files.next().ok_or(Errno::ENOMSG)?.into())
}
