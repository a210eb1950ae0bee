//! Sends that may name a destination. The name sits in memory, so all of them must be performed.

use std::os::fd::{AsFd, RawFd};

use libc::{MSG_DONTWAIT, MSG_NOSIGNAL};
use nix::Result;
use nix::errno::Errno;
use varek_common::Action;
use varek_sys::mediate::sockets;

use super::address;
use super::message::{MAX_PARTS, Message, Payload};
use super::socket::Socket;
use crate::request::{Reply, Request};

/// A stream is copied this much at a time.
const CHUNK: u64 = 256 * 1024;
/// More than any kernel takes in one datagram.
const MAX_DATAGRAM: u64 = 8 << 20;

impl Request<'_> {
    pub fn send_to(&self, fd: RawFd, data: (u64, u64), flags: i32, to: (u64, i32)) -> Result<Reply> {
        self.sending(fd, |socket| {
            let address = self.read_address(to.0, to.1)?;
            self.send(socket, Message { address, payload: Payload::new([data]), ..Message::default() }, flags)
        })
    }

    pub fn send_message(&self, fd: RawFd, header: u64, flags: i32) -> Result<Reply> {
        self.sending(fd, |socket| self.send(socket, self.read_message(header)?, flags))
    }

    pub fn send_messages(&self, fd: RawFd, headers: u64, count: u32, flags: i32) -> Result<Reply> {
        self.sending(fd, |socket| {
            let send_one = |header: u64| {
                let message = self.read_message(header)?;
                let length = message.payload.remaining();
                let sent = self.send(socket, message, flags)?;
                self.copy_out(header + size_of::<libc::msghdr>() as u64, &(sent as u32).to_ne_bytes())?;
                Ok(sent as u64 == length)
            };
            let count = u64::from(count).min(MAX_PARTS) as usize;
            for done in 0..count {
                match send_one(headers.wrapping_add((done * size_of::<libc::mmsghdr>()) as u64)) {
                    Ok(true) => {}
                    Ok(false) => return Ok(done + 1),
                    Err(errno) => return if done == 0 { Err(errno) } else { Ok(done) },
                }
            }
            Ok(count)
        })
    }

    fn sending(&self, fd: RawFd, send: impl FnOnce(&Socket) -> Result<usize>) -> Result<Reply> {
        if self.run.hooks.is_some() {
            Ok(self.leave_to_hooks())
        } else {
            send(&self.socket(fd)?).map(Reply::count)
        }
    }

    fn send(&self, socket: &Socket, mut message: Message, flags: i32) -> Result<usize> {
        if flags & libc::MSG_ZEROCOPY != 0 {
            // The caller would wait to hear that its pages are free. This error tells it to copy instead.
            return Err(Errno::ENOBUFS);
        }
        let mut named = std::mem::take(&mut message.address);
        let transmit = |socket: &Socket, to: &[u8]| self.transmit(socket, to, message, flags);
        match (socket.domain, socket.kind) {
            _ if named.is_empty() => transmit(socket, &[]),
            (libc::AF_UNIX, libc::SOCK_DGRAM) => {
                self.reach_unix(Action::Send, socket, &named, |to| transmit(socket, to))
            }
            // The others look no address up: they ignore it, or fail.
            (libc::AF_UNIX, _) => transmit(socket, &named),
            (libc::AF_INET | libc::AF_INET6, libc::SOCK_STREAM) => transmit(socket, &[]),
            (libc::AF_INET6, _) if address::family(&named)? == libc::AF_UNSPEC => transmit(socket, &[]),
            (libc::AF_INET | libc::AF_INET6, _) => {
                let to = address::destination(&mut named)?;
                self.send_ip(socket, to, |socket| transmit(socket, &named))
            }
            // With an address, the kernel would go by our capabilities alone, and not by those of the socket's maker.
            (libc::AF_NETLINK, _) => address::ensure_kernel(&named).and_then(|()| transmit(socket, &[])),
            _ => Err(Errno::EACCES),
        }
    }

    fn transmit(&self, socket: &Socket, to: &[u8], mut message: Message, flags: i32) -> Result<usize> {
        let limit = match message.payload.remaining() {
            _ if socket.is_stream() => CHUNK,
            length @ ..=MAX_DATAGRAM => length,
            _ => return Err(Errno::EMSGSIZE),
        };
        let mut sent = 0;
        let result = loop {
            let data = match message.payload.take(self.caller, limit) {
                Ok(data) => data,
                Err(errno) => break Err(errno),
            };
            let is_last = message.payload.remaining() == 0;
            let flags = if is_last { flags } else { flags & !(libc::MSG_OOB | libc::MSG_EOR) };
            let control = std::mem::take(&mut message.control);
            match self.transmit_part(socket, to, &data, &control, flags) {
                Ok(length) if length == data.len() && !is_last => sent += length,
                result => break result,
            }
        };
        match result {
            Ok(length) => Ok(sent + length),
            Err(_) if sent > 0 => Ok(sent),
            Err(Errno::EPIPE) if socket.is_stream() && flags & MSG_NOSIGNAL == 0 => {
                self.caller.raise(libc::SIGPIPE).and(result)
            }
            Err(_) => result,
        }
    }

    /// Tries without waiting first, so that the pool grows only for a send that really blocks.
    fn transmit_part(
        &self,
        socket: &Socket,
        to: &[u8],
        data: &[u8],
        control: &[u8],
        flags: i32,
    ) -> Result<usize> {
        let send = |data, control, extra| {
            sockets::send(socket.as_fd(), to, data, control, flags | MSG_NOSIGNAL | extra)
        };
        let quick = send(data, control, MSG_DONTWAIT);
        let is_unfinished = quick.map_or_else(|errno| errno == Errno::EAGAIN, |length| length < data.len());
        if !is_unfinished || flags & MSG_DONTWAIT != 0 || !socket.blocks()? {
            return quick;
        }
        self.run.pool.expect_to_block();
        match quick {
            Ok(length) => Ok(length + send(&data[length..], &[], 0).unwrap_or(0)),
            Err(_) => send(data, control, 0),
        }
    }
}
