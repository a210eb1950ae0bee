//! Whose socket a question came from.
//!
//! A datagram's source address and port can be forged by another party of the run. So the warden gives a socket that
//! connects to the resolver an IP option, which names its caller under a key that the run never sees.

use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::libc::{IP_OPTIONS, IP_RECVOPTS, IPPROTO_IP};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrIn, recvmsg};
use ring::hmac;
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::net::UdpSocket;
use varek_sys::mediate::sockets::set_option;

use crate::Caller;

/// A timestamp option of 40 bytes that is already full: it takes no privilege, and the kernel leaves its data alone.
const HEAD: [u8; 4] = [68, 40, 41, 0];

#[derive(Clone, Serialize, Deserialize)]
pub struct AskerKey([u8; 32]);

impl AskerKey {
    pub fn new() -> io::Result<Self> {
        crate::random().map(Self)
    }

    pub fn mark(&self, socket: BorrowedFd, caller: Caller) -> io::Result<()> {
        let named = [
            &caller.pid.to_le_bytes()[..],
            &(caller.subject as u32).to_le_bytes(),
            &caller.tag.to_le_bytes(),
        ]
        .concat();
        Ok(set_option(socket, IPPROTO_IP, IP_OPTIONS, &[&HEAD[..], &named, &self.seal(&named)].concat())?)
    }

    /// The next datagram's length and source, and its caller if it bears a true mark.
    pub async fn receive(
        &self,
        stub: &UdpSocket,
        buffer: &mut [u8],
    ) -> io::Result<(usize, SocketAddr, Option<Caller>)> {
        let receive = || {
            let (mut parts, mut control) = ([IoSliceMut::new(buffer)], nix::cmsg_space!([u8; 40]));
            let message =
                recvmsg::<SockaddrIn>(stub.as_raw_fd(), &mut parts, Some(&mut control), MsgFlags::empty())?;
            let caller = message.cmsgs()?.find_map(|control| match control {
                ControlMessageOwned::Unknown(options) => self.caller_in(&options.data_bytes),
                _ => None,
            });
            Ok((message.bytes, message.address.ok_or(io::ErrorKind::InvalidData)?.into(), caller))
        };
        stub.async_io(Interest::READABLE, receive).await
    }

    fn caller_in(&self, options: &[u8]) -> Option<Caller> {
        let (named, seal) = options.get(HEAD.len()..)?.split_at_checked(16)?;
        let ((pid, rest), is_true) =
            (named.split_first_chunk()?, self.seal(seal) == self.seal(&self.seal(named)));
        let (subject, tag) = rest.split_first_chunk()?;
        is_true.then_some(Caller {
            pid: u32::from_le_bytes(*pid),
            subject: u32::from_le_bytes(*subject) as usize,
            tag: u64::from_le_bytes(*tag.first_chunk()?),
        })
    }

    /// Seals are compared by their own seals, so that the time taken tells nothing.
    fn seal(&self, bytes: &[u8]) -> Vec<u8> {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.0), bytes).as_ref()[..20].into()
    }
}

/// Has the resolver's socket pass on the marks that it gets.
pub fn read_marks(stub: &impl AsFd) -> io::Result<()> {
    Ok(set_option(stub.as_fd(), IPPROTO_IP, IP_RECVOPTS, &1i32.to_ne_bytes())?)
}
