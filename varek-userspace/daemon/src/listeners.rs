//! The socket at which container runtimes hand over seccomp listeners. Each goes on to its container's warden.
//!
//! A runtime may connect before any hook has run, so no warden could listen itself. A runtime that cannot connect
//! starts neither a container nor a process in one.

use std::io::{self, BufReader, Read};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use serde::Deserialize;

use crate::cgroup::cgroup_of;
use crate::containers::Containers;
use crate::error::{Doing, Error};
use crate::{Channel, Home};

/// The message repeats the container's annotations.
const MAX_MESSAGE: u64 = 16 << 20;
const PATIENCE: Duration = Duration::from_secs(10);

/// Of the runtime specification's "container process state".
#[derive(Deserialize)]
struct Handover {
    pid: i32,
    state: State,
}

#[derive(Deserialize)]
struct State {
    id: String,
    pid: Option<i32>,
}

pub fn serve(
    socket: &UnixListener,
    pass_on: impl Fn(UnixStream) -> Result<(), Error> + Send + Sync + 'static,
) {
    let pass_on = Arc::new(pass_on);
    for runtime in socket.incoming() {
        let Ok(runtime) = runtime else {
            std::thread::sleep(Duration::from_millis(10));
            continue;
        };
        if getsockopt(&runtime, PeerCredentials).is_ok_and(|peer| peer.uid() == 0) {
            let pass_on = pass_on.clone();
            let work = move || pass_on(runtime).unwrap_or_else(|error| eprintln!("varek: {error}"));
            let _ = std::thread::Builder::new().spawn(work);
        }
    }
}

/// A listener that is dropped makes every call that would have gone to it fail.
pub fn pass_on(runtime: &UnixStream, containers: &Containers, home: &Home) -> Result<(), Error> {
    let reading = "read a runtime's seccomp listener";
    // crun connects as it creates a container and writes as it starts it, however much later.
    let mut first = [0];
    let (len, listeners) = varek_sys::descriptors::receive(runtime.as_fd(), &mut first, 1).doing(reading)?;
    if len == 0 {
        return Ok(());
    }
    runtime.set_read_timeout(Some(PATIENCE)).doing(reading)?;
    let text = BufReader::new(first.chain(runtime).take(MAX_MESSAGE));
    let Handover { pid, state } =
        Handover::deserialize(&mut serde_json::Deserializer::from_reader(text)).doing(reading)?;
    let listener = listeners.first().ok_or(io::ErrorKind::InvalidData).doing(reading)?;
    let by_process =
        [pid].into_iter().chain(state.pid).find_map(|pid| containers.warden_over(&cgroup_of(pid)?));
    // crun 1.8 names no process for an `exec`. Two runtimes' containers may share an id, and then neither gets it.
    let mut wardens = by_process.map_or_else(|| containers.wardens(), |warden| vec![warden]);
    wardens.retain(|&warden| home.warden_socket(warden, &state.id).exists());
    let [warden] = wardens[..] else {
        let id = state.id.escape_debug();
        return Err(Error::Refused(format!(
            "a seccomp listener came for {id}, which is not one confined container"
        )));
    };
    Channel::connect(&home.warden_socket(warden, &state.id), PATIENCE)
        .and_then(|mut channel| channel.send(&(), &[listener.as_fd()]))
        .doing(format_args!("pass a seccomp listener to warden {warden}"))
}
