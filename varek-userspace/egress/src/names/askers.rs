//! Whose sockets have lately connected to the resolver.

use std::collections::VecDeque;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::Notify;

use crate::{Caller, canonical, lock};

pub const MAX_ASKERS: usize = 256;
/// How long a question waits to hear whose it is.
const PATIENCE: Duration = Duration::from_millis(250);

/// An asker is known by its port. Its socket is held for as long as it is known, so no other party can take that port.
#[derive(Default)]
pub struct Askers {
    known: Mutex<VecDeque<(UdpSocket, SocketAddr, Caller)>>,
    arrived: Notify,
}

impl Askers {
    /// A forgotten asker is an unknown one, which may look up only what every subject may.
    pub fn add(&self, socket: UdpSocket, caller: Caller) {
        let Ok(source) = socket.local_addr() else { return };
        let mut known = lock(&self.known);
        known.truncate(MAX_ASKERS - 1);
        known.push_front((socket, source, caller));
        self.arrived.notify_waiters();
    }

    pub fn find(&self, from: SocketAddr) -> Option<Caller> {
        // A socket that is disconnected gives its port up.
        let is_at = |socket: &UdpSocket, source| {
            canonical(source) == canonical(from) && socket.local_addr().is_ok_and(|now| now == source)
        };
        lock(&self.known)
            .iter()
            .find(|(socket, source, _)| is_at(socket, *source))
            .map(|(.., caller)| *caller)
    }

    /// A question can overtake the announcement of its socket.
    pub async fn wait_for(&self, from: SocketAddr) {
        let known = async {
            loop {
                let arrived = self.arrived.notified();
                if self.find(from).is_some() {
                    return;
                }
                arrived.await;
            }
        };
        let _ = tokio::time::timeout(PATIENCE, known).await;
    }
}
