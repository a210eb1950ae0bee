//! What the mediator asks of the hooks. It goes through the daemon, which owns their maps.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc::{Sender, channel};

use varek_daemon::Client;
use varek_policy::Placement;

use crate::Error;

type Errand = Box<dyn FnOnce(&Client) + Send>;

/// The mediator's threads have the agent's ids, with which the daemon may be out of reach. So they send errands to
/// a thread that kept the warden's.
pub struct Hooks(Sender<Errand>);

impl Hooks {
    pub fn new(daemon: &Client, placement: &Placement) -> Result<Self, Error> {
        let (daemon, (sender, errands)) = (daemon.clone(), channel::<Errand>());
        if placement.needs_tracer() {
            let life = move || errands.into_iter().for_each(|errand| errand(&daemon));
            std::thread::Builder::new()
                .name("varek-errands".into())
                .spawn(life)
                .map_err(Error::during("start a thread"))?;
        }
        Ok(Self(sender))
    }

    fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&Client) -> Result<T, varek_daemon::Error> + Send + 'static,
    ) -> io::Result<T> {
        let (sender, answer) = channel();
        let _ = self.0.send(Box::new(move |daemon| drop(sender.send(question(daemon)))));
        answer.recv().map_err(io::Error::other)?.map_err(io::Error::other)
    }
}

impl varek_mediator::Hooks for Hooks {
    fn grant_launch(&self, tid: u32, inodes: &[u64]) -> io::Result<()> {
        let inodes = inodes.to_vec();
        self.ask(move |daemon| daemon.grant(tid, &inodes))
    }

    fn run_made_links(&self, file: BorrowedFd) -> bool {
        let made_all = || -> io::Result<bool> {
            let (links, file) = (nix::sys::stat::fstat(file)?.st_nlink, file.try_clone_to_owned()?);
            Ok(u128::from(self.ask(move |daemon| daemon.links_made(file.as_fd()))?) >= links.into())
        };
        made_all().unwrap_or(false)
    }
}
