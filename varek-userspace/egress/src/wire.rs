//! The messages between the warden and the egress process, one line of JSON each. Both are the same binary.

use std::io::{self, BufRead, Write};
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::names::AskerKey;
use crate::{Answer, Caller, Config, Event, Ready, Subject};

#[derive(Serialize, Deserialize)]
pub enum Order {
    Start(Box<Config>),
    /// Comes with the three [`crate::Sockets`]. Descriptors wait on the reports' socket.
    Serve(AskerKey),
    /// `cookie` is that of the caller's socket.
    Connection {
        cookie: u64,
        destination: SocketAddr,
        caller: Caller,
    },
    /// The warden's view holds every resolution up to this generation.
    Seen(u64),
    Reload(Vec<Subject>),
    Answer(u64, Answer),
    Revoke,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    Started(Result<Ready, String>),
    /// Every exact name has been tried once.
    Settled,
    Event(Event),
}

pub fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = Vec::with_capacity(512);
    serde_json::to_writer(&mut line, message)?;
    line.push(b'\n');
    socket.write_all(&line)
}

/// `None` once the other side has gone.
pub fn receive<T: DeserializeOwned>(socket: &mut impl BufRead) -> io::Result<Option<T>> {
    let mut line = String::new();
    match socket.read_line(&mut line)? {
        0 => Ok(None),
        _ => Ok(Some(serde_json::from_str(&line)?)),
    }
}
