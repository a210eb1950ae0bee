//! Reaching a live run from outside: to revoke it, reload its policy, or answer its calls.
//!
//! A warden listens on `live/RUN` in its state folder, which the keystone shuts. Where a daemon runs, it also leaves a
//! link to that in the daemon's `live` folder, through which root finds every user's runs.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::socket::{Shutdown, shutdown};
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};
use varek_daemon::{Channel, LIVE_FOLDER};
use varek_policy::Places;

use crate::Error;

const VERSION: u32 = 1;
const AT_ONCE: usize = 32;
const REQUEST_PATIENCE: Duration = Duration::from_secs(5);
/// Covers compiling and checking a large policy on a busy host.
const ANSWER_PATIENCE: Duration = Duration::from_secs(300);
/// One stopped warden must not hide the others' waiting calls.
const LISTING_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    Revoke {
        kill: bool,
    },
    /// An absolute path, or the name of a pack.
    Reload {
        policy: PathBuf,
    },
    /// Answered with a [`varek_authority::Waiting`] in JSON for each call that waits.
    Pending,
    Answer(varek_authority::Reply),
}

/// What the user should hear if it was carried out, or why it was not.
pub type Answer = Result<Vec<String>, String>;

/// The warden's end.
pub(crate) struct Door {
    listener: UnixListener,
    names: [PathBuf; 2],
}

impl Door {
    pub fn open(places: &Places, run: &str) -> Result<Self, Error> {
        let names = folders(places).map(|folder| folder.join(run));
        let listen = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(&folders(places)[0])?;
            Channel::listen(&names[0])
        };
        let listener = listen().map_err(Error::during(format_args!("listen at {}", names[0].display())))?;
        let _ = std::os::unix::fs::symlink(&names[0], &names[1]);
        // About one run in 256 removes what killed wardens have left.
        if run.starts_with("00") {
            LiveRun::within(&folders(places)[0]).for_each(drop);
        }
        Ok(Self { listener, names })
    }

    /// Carries out orders, one at a time, until [`Door::close`].
    pub fn serve(&self, mut obey: impl FnMut(Order, u32) -> Answer) {
        loop {
            let mut channel = match self.listener.accept() {
                Ok((stream, _)) => Channel::new(stream, REQUEST_PATIENCE),
                Err(error) if error.kind() == ErrorKind::InvalidInput => return,
                Err(_) => {
                    std::thread::sleep(Duration::from_millis(10));
                    continue;
                }
            };
            let Ok(uid) = channel.peer().map(|peer| peer.uid()) else { continue };
            let answer = match channel.receive::<(u32, Order)>() {
                _ if uid != 0 && uid != geteuid().as_raw() => Err("this run is another user's".into()),
                Ok(((VERSION, order), _)) => obey(order, uid),
                Ok(_) => Err("the run was started by another version of VAREK".into()),
                Err(error) => Err(format!("cannot read the order: {error}")),
            };
            channel.extend(REQUEST_PATIENCE);
            let _ = channel.send(&answer, &[]);
        }
    }

    pub fn close(&self) {
        let _ = shutdown(self.listener.as_raw_fd(), Shutdown::Both);
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.names.iter().for_each(|name| drop(fs::remove_file(name)));
    }
}

fn folders(places: &Places) -> [PathBuf; 2] {
    [&places.state_dir, &places.runtime_dir].map(|folder| folder.join(LIVE_FOLDER))
}

/// A run that can be given orders.
pub struct LiveRun {
    pub id: String,
    socket: PathBuf,
    owner: u32,
}

impl LiveRun {
    /// The caller's live runs; for root, also those that other users have made known.
    pub fn all(places: &Places) -> Vec<Self> {
        let mut runs: Vec<_> = folders(places).iter().flat_map(|folder| Self::within(folder)).collect();
        runs.sort_by(|one, other| (one.owner, &one.id).cmp(&(other.owner, &other.id)));
        runs.dedup_by(|one, other| (&one.id, one.owner) == (&other.id, other.owner));
        runs
    }

    fn within(folder: &Path) -> impl Iterator<Item = Self> {
        fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| Self::at(&entry.path()))
    }

    /// The one whose id starts like this.
    pub fn find(places: &Places, start: &str) -> Result<Self, Error> {
        let mut found = Self::all(places).into_iter().filter(|run| varek_evidence::is_named(&run.id, start));
        match (found.next(), found.next()) {
            (Some(run), None) => Ok(run),
            (None, _) => Err(Error::NoSuchRun),
            _ => Err(Error::SeveralRuns),
        }
    }

    /// Removes the name if nobody listens there any more.
    fn at(name: &Path) -> Option<Self> {
        let id = name.file_name()?.to_str().filter(|id| id.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
        let socket = fs::read_link(name).unwrap_or_else(|_| name.into());
        let run = Self { id: id.into(), socket, owner: name.symlink_metadata().ok()?.uid() };
        match run.connect() {
            Err(error) if matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::NotFound) => {
                let _ = fs::remove_file(name);
                None
            }
            _ => Some(run),
        }
    }

    /// Anyone can leave a link in the daemon's folder, so it counts only if it leads to its maker's own socket.
    fn connect(&self) -> io::Result<Channel> {
        let owned = self.socket.symlink_metadata()?.uid() == self.owner;
        let mut channel =
            owned.then(|| Channel::connect(&self.socket, Duration::ZERO)).ok_or(ErrorKind::NotFound)??;
        channel.extend(ANSWER_PATIENCE);
        if channel.peer()?.uid() == self.owner { Ok(channel) } else { Err(ErrorKind::NotFound.into()) }
    }

    pub(crate) fn is_there(&self) -> bool {
        self.socket.exists()
    }

    /// Gives many runs an order at once, so that none waits for another user's.
    pub fn give_each(runs: &[Self], order: &Order) -> Vec<Answer> {
        std::thread::scope(|scope| {
            let shares = runs
                .chunk_by(|one, other| one.owner == other.owner)
                .flat_map(|own| own.chunks(own.len().div_ceil(AT_ONCE)));
            let ask = |share: &[Self]| share.iter().map(|run| run.give(order)).collect::<Vec<_>>();
            let threads: Vec<_> = shares.map(|share| scope.spawn(move || ask(share))).collect();
            threads
                .into_iter()
                .flat_map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        })
    }

    /// Returns once the order has taken effect and is in the run's stream.
    pub(crate) fn give(&self, order: &Order) -> Answer {
        let exchange = || {
            let mut channel = self.connect()?;
            if matches!(order, Order::Pending) {
                channel.extend(LISTING_PATIENCE);
            }
            channel.send(&(VERSION, order), &[])?;
            channel.receive::<Answer>()
        };
        exchange()
            .map_or_else(|error| Err(format!("its warden did not answer ({error})")), |(answer, _)| answer)
    }
}
