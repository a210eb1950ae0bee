//! The threads that look after a run while its command works.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use varek_daemon::{Backend, Client, Report};
use varek_mediator::Recorder;

use crate::Error;
use crate::kernel::Kernel;
use crate::limits::Monitor;
use crate::scribe::Scribe;
use crate::sockets::Sockets;

const TICK: Duration = Duration::from_millis(250);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// What a run's threads share.
pub struct Live {
    pub scribe: Arc<Scribe>,
    pub kernel: Option<Arc<Kernel>>,
    pub egress: Option<Arc<crate::egress::Link>>,
    pub office: Arc<varek_authority::Office>,
    pub daemon: Client,
    pub monitor: Monitor,
    pub sockets: Sockets,
}

pub struct Watch {
    is_over: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Watch {
    pub fn start(live: &Arc<Live>) -> Result<Self, Error> {
        let mut watch = Self { is_over: Arc::default(), threads: Vec::new() };
        let reader = watch.every(TICK, "varek-stream", live, |live| {
            live.drain();
            live.monitor.check_time(&live.scribe);
            live.scribe.write(|desk| desk.stream.tick());
        })?;
        if let Some(kernel) = &live.kernel {
            kernel.govern(reader).map_err(Error::during("watch the run's ring"))?;
        }
        // On a thread of its own, since a daemon can be slow and the ring cannot wait.
        let mut unsent = Report::default();
        watch.every(REPORT_INTERVAL, "varek-report", live, move |live| {
            live.monitor.check_kernel(&live.scribe);
            if !live.scribe.is_open() {
                // A socket that was in transit between two processes at the revocation.
                live.sockets.cut();
            }
            live.report(&mut unsent);
        })?;
        Ok(watch)
    }

    /// Each thread does its work once more, in the order in which they were started.
    pub fn finish(self) {
        self.is_over.store(true, SeqCst);
        for thread in self.threads {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }

    fn every(
        &mut self,
        interval: Duration,
        name: &str,
        live: &Arc<Live>,
        mut work: impl FnMut(&Live) + Send + 'static,
    ) -> Result<thread::Thread, Error> {
        let (live, is_over) = (live.clone(), self.is_over.clone());
        let life = move || {
            let mut is_last = false;
            while !is_last {
                thread::park_timeout(interval);
                is_last = is_over.load(SeqCst);
                work(&live);
            }
        };
        let thread =
            thread::Builder::new().name(name.into()).spawn(life).map_err(Error::during("start a thread"))?;
        let handle = thread.thread().clone();
        self.threads.push(thread);
        Ok(handle)
    }
}

impl Live {
    pub fn backend(&self) -> Backend {
        if self.kernel.is_some() { Backend::Bpf } else { Backend::Notify }
    }

    pub fn drain(&self) {
        if let Some(kernel) = &self.kernel {
            kernel.drain(&self.scribe);
        }
    }

    /// A report that no daemon took waits for the next one, so that a restart loses no counts.
    fn report(&self, unsent: &mut Report) {
        let nothing = Report::default();
        for _ in 0..2 {
            if *unsent == nothing {
                *unsent = self.scribe.desk().meter.take();
                self.kernel.iter().for_each(|kernel| kernel.add_pressure(unsent));
            }
            if *unsent == nothing || self.daemon.report(unsent).is_err() {
                return;
            }
            *unsent = Report::default();
        }
    }
}
