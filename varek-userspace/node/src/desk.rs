//! Where the runtime's wrapper asks for a pod's order. It runs on the host, and has no way to the API server.
//!
//! One JSON question and one JSON answer for each connection.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use nix::fcntl::{Flock, FlockArg};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use varek_warden::container::Order;

use crate::node::Node;
use crate::{Error, Subject};

const VERSION: u32 = 1;
const API_PATIENCE: Duration = Duration::from_secs(10);
const SOCKET_PATIENCE: Duration = Duration::from_secs(15);
/// Above what three objects of the API server can hold, with every byte escaped.
const MAX_MESSAGE: u64 = 32 << 20;

#[derive(Serialize, Deserialize)]
struct Envelope {
    version: u32,
    question: Question,
}

#[derive(Serialize, Deserialize)]
enum Question {
    Order(Subject),
    Readiness,
}

pub(crate) struct Desk {
    listener: UnixListener,
    _only_one: Flock<fs::File>,
}

impl Desk {
    /// Fails if another `varek node` serves this host.
    pub fn open(runtime_dir: &Path) -> Result<Self, Error> {
        let (folder, socket) = paths(runtime_dir);
        varek_policy::make_open_folder(runtime_dir).map_err(varek_warden::Error::from)?;
        // An order may hold a token, so the folder keeps everyone else from the socket.
        let opened = (DirBuilder::new().recursive(true).mode(0o700).create(&folder))
            .and_then(|()| fs::set_permissions(&folder, Permissions::from_mode(0o700)))
            .and_then(|()| fs::File::open(&folder))
            .map_err(Error::file("make", &folder))?;
        let lock = Flock::lock(opened, FlockArg::LockExclusiveNonblock)
            .map_err(|_| Error::Refused("another `varek node` serves this host; stop it first".into()))?;
        let _ = fs::remove_file(&socket);
        let listener = UnixListener::bind(&socket).map_err(Error::file("listen at", &socket))?;
        Ok(Self { listener, _only_one: lock })
    }

    pub fn serve(&self, node: &Node) -> ! {
        thread::scope(|scope| {
            loop {
                match self.listener.accept() {
                    Ok((asker, _)) => {
                        drop(thread::Builder::new().spawn_scoped(scope, move || answer(&asker, node)))
                    }
                    Err(_) => thread::sleep(Duration::from_millis(10)),
                }
            }
        })
    }
}

pub fn order(runtime_dir: &Path, subject: Subject) -> Result<Order, Error> {
    ask(runtime_dir, Question::Order(subject))
}

/// Succeeds if this host's node is there for the containers that are created now.
pub fn readiness(runtime_dir: &Path) -> Result<(), Error> {
    ask(runtime_dir, Question::Readiness)
}

fn ask<T: DeserializeOwned>(runtime_dir: &Path, question: Question) -> Result<T, Error> {
    let answer: io::Result<Result<T, String>> = UnixStream::connect(paths(runtime_dir).1).and_then(|desk| {
        send(&desk, &Envelope { version: VERSION, question })?;
        receive(&desk)
    });
    answer.map_err(Error::NodeDown)?.map_err(Error::Refused)
}

fn answer(asker: &UnixStream, node: &Node) -> io::Result<()> {
    let refuse = |why| send(asker, &Err::<(), &str>(why));
    match receive(asker)? {
        Envelope { version: VERSION, question: Question::Order(subject) } => {
            let order = node
                .cluster
                .order(&subject, Instant::now() + API_PATIENCE)
                .map_err(|error| error.to_string());
            (node.options.say)(subject.outcome(order.as_ref().map(|order| &order.policy_name)));
            send(asker, &order)
        }
        Envelope { version: VERSION, question: Question::Readiness } => {
            if node.options.nri_socket.is_some() && !node.is_attached.load(Relaxed) {
                return refuse(
                    "the runtime has not taken the NRI plugin; turn its NRI on, and see the node's log",
                );
            }
            send(asker, &Ok::<(), &str>(()))
        }
        _ => refuse("`varek node` is of another version; use the program that it installs"),
    }
}

fn paths(runtime_dir: &Path) -> (PathBuf, PathBuf) {
    let folder = runtime_dir.join("node");
    let socket = folder.join("desk.sock");
    (folder, socket)
}

fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    socket.set_write_timeout(Some(SOCKET_PATIENCE))?;
    socket.write_all(&serde_json::to_vec(message)?)?;
    socket.shutdown(Shutdown::Write)
}

fn receive<T: DeserializeOwned>(socket: &UnixStream) -> io::Result<T> {
    socket.set_read_timeout(Some(SOCKET_PATIENCE))?;
    Ok(serde_json::from_reader(io::BufReader::new(socket.take(MAX_MESSAGE)))?)
}
