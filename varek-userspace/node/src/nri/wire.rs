//! NRI's transport: two ttrpc connections, multiplexed over one Unix socket.
//!
//! A frame is a connection's number, a length and that many bytes. Within a connection, a message is a length, a
//! stream's number, a kind, flags and the body. Messages and frames need not end together. Numbers are big-endian.

use std::io::{self, Read, Write};

/// The most that ttrpc sends or accepts.
const MAX_BODY: usize = 4 << 20;
const MESSAGE_HEAD: usize = 10;
/// The runtime reads a frame into a buffer of this size, and drops the connection if it does not fit.
const MAX_FRAME_SENT: usize = 4096;

/// Named for the side that serves it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Connection {
    Plugin = 1,
    Runtime = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Request = 1,
    Response = 2,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet {
    pub connection: Connection,
    pub stream: u32,
    pub kind: Kind,
    pub body: Vec<u8>,
}

impl Packet {
    pub fn write(&self, socket: &mut impl Write) -> io::Result<()> {
        let length = within(self.body.len(), MAX_BODY)? as u32;
        let message =
            [&length.to_be_bytes()[..], &self.stream.to_be_bytes(), &[self.kind as u8, 0], &self.body]
                .concat();
        let mut frames = Vec::new();
        for part in message.chunks(MAX_FRAME_SENT) {
            frames.extend((self.connection as u32).to_be_bytes());
            frames.extend((part.len() as u32).to_be_bytes());
            frames.extend(part);
        }
        socket.write_all(&frames)
    }
}

pub struct Reader<R> {
    socket: R,
    /// What has come on each connection and is not yet a packet.
    pending: [Vec<u8>; 2],
}

impl<R: Read> Reader<R> {
    pub fn new(socket: R) -> Self {
        Self { socket, pending: Default::default() }
    }

    pub fn read(&mut self) -> io::Result<Packet> {
        loop {
            for (connection, pending) in
                [Connection::Plugin, Connection::Runtime].into_iter().zip(&mut self.pending)
            {
                if let Some(packet) = take_packet(connection, pending)? {
                    return Ok(packet);
                }
            }
            self.read_frame()?;
        }
    }

    fn read_frame(&mut self) -> io::Result<()> {
        let mut head = [0; 8];
        self.socket.read_exact(&mut head)?;
        let length = within(number(&head[4..]) as usize, MESSAGE_HEAD + MAX_BODY)?;
        let pending = match number(&head) {
            connection @ (1 | 2) => &mut self.pending[connection as usize - 1],
            other => return Err(malformed(format!("a frame names connection {other}"))),
        };
        let start = pending.len();
        pending.resize(start + length, 0);
        self.socket.read_exact(&mut pending[start..])
    }
}

fn take_packet(connection: Connection, pending: &mut Vec<u8>) -> io::Result<Option<Packet>> {
    let Some(head) = pending.first_chunk::<MESSAGE_HEAD>() else { return Ok(None) };
    let end = MESSAGE_HEAD + within(number(head) as usize, MAX_BODY)?;
    let stream = number(&head[4..]);
    let kind = match head[8] {
        1 => Kind::Request,
        2 => Kind::Response,
        other => return Err(malformed(format!("a message is of kind {other}"))),
    };
    let Some(body) = pending.get(MESSAGE_HEAD..end).map(<[u8]>::to_vec) else { return Ok(None) };
    pending.drain(..end);
    Ok(Some(Packet { connection, stream, kind, body }))
}

fn number(bytes: &[u8]) -> u32 {
    u32::from_be_bytes([bytes[0], bytes[1], bytes[2], bytes[3]])
}

fn within(length: usize, most: usize) -> io::Result<usize> {
    (length <= most)
        .then_some(length)
        .ok_or_else(|| malformed(format!("{length} bytes are over NRI's 4 MiB")))
}

fn malformed(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn frame(connection: u32, bytes: &[u8]) -> Vec<u8> {
        [&connection.to_be_bytes()[..], &(bytes.len() as u32).to_be_bytes(), bytes].concat()
    }

    #[test]
    fn what_is_too_long_is_refused_before_it_is_read() {
        let message = |length: u32| frame(1, &[&length.to_be_bytes()[..], &[0, 0, 0, 1, 1, 0]].concat());
        let failure = |bytes: &[u8]| Reader::new(bytes).read().unwrap_err().kind();
        assert_eq!(failure(&message(4 << 20)), io::ErrorKind::UnexpectedEof);
        assert_eq!(failure(&message((4 << 20) + 1)), io::ErrorKind::InvalidData);
        assert_eq!(failure(&[0, 0, 0, 1, 255, 255, 255, 255]), io::ErrorKind::InvalidData);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 64, ..Default::default() })]

        #[test]
        fn messages_survive_any_cutting_and_interleaving(body in vec(any::<u8>(), 0..600), stream: u32, cut in 1..700usize) {
            let head = [(body.len() as u32).to_be_bytes(), stream.to_be_bytes()].concat();
            let two_messages = [&head[..], &[1, 0], &body].concat().repeat(2);
            let bytes: Vec<u8> = two_messages.chunks(cut).flat_map(|part| [frame(1, part), frame(2, part)].concat()).collect();
            let mut reader = Reader::new(&bytes[..]);
            let packets: Vec<Packet> = std::iter::from_fn(|| reader.read().ok()).collect();
            for connection in [Connection::Plugin, Connection::Runtime] {
                let sent = Packet { connection, stream, kind: Kind::Request, body: body.clone() };
                prop_assert_eq!(packets.iter().filter(|packet| **packet == sent).count(), 2);
            }
        }

        #[test]
        fn what_is_written_is_read(length in 0..20_000usize, stream: u32) {
            let body = (0..length).map(|at| at as u8).collect();
            let (packet, mut bytes) = (Packet { connection: Connection::Runtime, stream, kind: Kind::Response, body }, Vec::new());
            packet.write(&mut bytes).unwrap();
            prop_assert_eq!(Reader::new(&bytes[..]).read().unwrap(), packet);
        }

        #[test]
        fn noise_never_yields_more_than_came(noise in vec(0..4u8, 0..200)) {
            let bytes = frame(1, &noise);
            let mut reader = Reader::new(&bytes[..]);
            let read: usize = std::iter::from_fn(|| reader.read().ok()).map(|packet| MESSAGE_HEAD + packet.body.len()).sum();
            prop_assert!(read <= noise.len());
        }
    }
}
