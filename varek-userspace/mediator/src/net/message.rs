//! Our copy of a message that the caller wants sent.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd};

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_UDP, SOL_SOCKET};
use nix::Result;
use nix::errno::Errno;

use super::MAX_ADDRESS;
use crate::caller::Caller;
use crate::request::Request;

/// The kernel's limits on parts, on control data at its usual setting, on descriptors, and on one call's bytes.
pub const MAX_PARTS: u64 = 1024;
const MAX_CONTROL: u64 = 128 * 1024;
const MAX_DESCRIPTORS: usize = 253;
const MAX_LENGTH: u64 = 0x7fff_f000;
const CONTROL_HEADER: usize = size_of::<libc::cmsghdr>();

/// Bytes still in the caller's memory, as addresses and lengths.
#[derive(Default)]
pub struct Payload(VecDeque<(u64, u64)>);

impl Payload {
    pub fn new(parts: impl IntoIterator<Item = (u64, u64)>) -> Self {
        let mut room = MAX_LENGTH;
        let capped = parts.into_iter().map(|(address, length)| {
            let length = length.min(room);
            room -= length;
            (address, length)
        });
        Self(capped.filter(|&(_, length)| length > 0).collect())
    }

    pub fn remaining(&self) -> u64 {
        self.0.iter().map(|(_, length)| length).sum()
    }

    /// Copies out the next bytes, up to `limit`.
    pub fn take(&mut self, caller: Caller, limit: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.remaining().min(limit) as usize];
        let mut rest = &mut bytes[..];
        while !rest.is_empty()
            && let Some((address, length)) = self.0.pop_front()
        {
            let taken = length.min(rest.len() as u64);
            caller.read_into(address, rest.split_off_mut(..taken as usize).unwrap_or_default())?;
            if taken < length {
                self.0.push_front((address + taken, length - taken));
            }
        }
        Ok(bytes)
    }
}

#[derive(Default)]
pub struct Message {
    pub address: Vec<u8>,
    pub payload: Payload,
    pub control: Vec<u8>,
    /// Our copies of the descriptors that `control` passes.
    pub files: Vec<OwnedFd>,
}

impl Request<'_> {
    /// Reads a `msghdr` and all but the data that it points to.
    pub(super) fn read_message(&self, header: u64) -> Result<Message> {
        let [name, name_length, parts, part_count, control, control_length] =
            self.caller.read_words(header)?;
        let name_length = if name == 0 { 0 } else { (name_length as i32).min(MAX_ADDRESS) };
        let mut message = Message { address: self.read_address(name, name_length)?, ..Message::default() };
        if part_count > MAX_PARTS {
            return Err(Errno::EMSGSIZE);
        }
        let table = self.caller.read(parts, part_count as usize * size_of::<libc::iovec>())?;
        let words: Vec<u64> = table.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)).collect();
        if words.chunks(2).any(|part| part[1].cast_signed() < 0) {
            return Err(Errno::EINVAL);
        }
        message.payload = Payload::new(words.chunks(2).map(|part| (part[0], part[1])));
        if control_length > MAX_CONTROL {
            return Err(Errno::ENOBUFS);
        }
        self.translate_control(&self.caller.read(control, control_length as usize)?, &mut message)?;
        Ok(message)
    }

    /// Builds our own control data, so that the kernel can read nothing in it that we have not.
    fn translate_control(&self, mut given: &[u8], message: &mut Message) -> Result<()> {
        while let Some((header, _)) = given.split_first_chunk::<CONTROL_HEADER>() {
            let length = header.first_chunk().map_or(0, |&bytes| usize::from_ne_bytes(bytes));
            let data = given.get(CONTROL_HEADER..length).ok_or(Errno::EINVAL)?;
            let [level, kind] = [2, 3].map(|index| i32::from_ne_bytes(header.as_chunks().0[index]));
            given = given.get(length.next_multiple_of(size_of::<usize>())..).unwrap_or_default();
            let data = match (level, kind) {
                (SOL_SOCKET, libc::SCM_RIGHTS) => self.take_passed(data, &mut message.files)?,
                // The kernel attaches our ids, which are the agent's, for any receiver that asks.
                (SOL_SOCKET, libc::SCM_CREDENTIALS) => continue,
                _ if is_harmless(level, kind) => data.to_vec(),
                _ => return Err(Errno::EPERM),
            };
            message.control.extend((CONTROL_HEADER + data.len()).to_ne_bytes());
            message.control.extend(level.to_ne_bytes().into_iter().chain(kind.to_ne_bytes()).chain(data));
            message.control.resize(message.control.len().next_multiple_of(size_of::<usize>()), 0);
        }
        Ok(())
    }

    /// Takes the descriptors that the caller passes, and returns our numbers for them.
    fn take_passed(&self, numbers: &[u8], files: &mut Vec<OwnedFd>) -> Result<Vec<u8>> {
        let (numbers, before) = (numbers.as_chunks().0, files.len());
        if before + numbers.len() > MAX_DESCRIPTORS {
            return Err(Errno::EINVAL);
        }
        for &number in numbers {
            files.push(self.caller.take(i32::from_ne_bytes(number))?);
        }
        Ok(files[before..].iter().flat_map(|file| file.as_raw_fd().to_ne_bytes()).collect())
    }
}

/// Control messages that neither route a packet elsewhere nor need a capability.
fn is_harmless(level: i32, kind: i32) -> bool {
    use libc::{IP_PKTINFO, IP_TOS, IP_TTL, IPV6_DONTFRAG, IPV6_HOPLIMIT, IPV6_PKTINFO, IPV6_TCLASS};
    matches!(
        (level, kind),
        (SOL_SOCKET, libc::SO_TIMESTAMPING | libc::SO_TXTIME)
            | (IPPROTO_IP, IP_PKTINFO | IP_TOS | IP_TTL)
            | (IPPROTO_IPV6, IPV6_PKTINFO | IPV6_TCLASS | IPV6_HOPLIMIT | IPV6_DONTFRAG)
            | (IPPROTO_UDP, libc::UDP_SEGMENT)
            // The kernel's TLS, naming a record's type.
            | (libc::SOL_TLS, _)
    )
}
