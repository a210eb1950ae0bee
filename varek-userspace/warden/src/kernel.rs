//! The warden's end of the hooks: reading the run's ring, and slowing the run before the ring can fill.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::time::{ClockId, clock_gettime};
use varek_common::run::Ticket;
use varek_daemon::{Handles, Report};
use varek_sys::bpf::{Bell, Map, SharedWords, hurry_this_thread};

use crate::records::{Call, Decoder};
use crate::ring::Ring;
use crate::scribe::{Desk, Scribe};
use crate::{Error, lock};

/// The run is frozen when its ring is this full, until it is this empty.
const FREEZE_AT: f64 = 0.5;
const THAW_AT: f64 = 0.125;
/// Records taken for each hold of the scribe, so that the mediator never waits long for it.
const BATCH: usize = 256;

pub struct Kernel {
    ring: Ring<SharedWords>,
    bell: Bell,
    /// See [`varek_common::named`].
    pub addresses: Map,
    /// Whoever holds it is the ring's one reader.
    decoder: Mutex<Decoder>,
    /// The run's `cgroup.freeze`, locked for as long as the run is frozen.
    freezer: Mutex<File>,
    /// The ring's part of the next report. Apart from the scribe's, which a slow disk can hold up.
    pressure: Mutex<Report>,
}

impl Kernel {
    pub fn new(handles: Handles, inherited: Vec<(i32, Vec<u8>)>) -> Result<Self, Error> {
        let memory = Map::new(handles.ring).and_then(|ring| SharedWords::new(&ring));
        Ok(Self {
            ring: Ring(memory.map_err(Error::during("map the run's ring"))?),
            bell: Bell::new(handles.bell).map_err(Error::during("map the ring's bell"))?,
            addresses: Map::new(handles.addresses)
                .map_err(Error::during("open the run's named addresses"))?,
            decoder: Decoder::new(inherited).into(),
            freezer: handles.freezer.into(),
            pressure: Mutex::default(),
        })
    }

    /// Records every decision that the hooks had begun to write before this call.
    pub fn drain(&self, scribe: &Scribe) {
        let boot_ns = boot_ns();
        self.read_all(&mut lock(&self.decoder), scribe, |desk, call| desk.record_hook(&call, boot_ns));
    }

    /// Has `switch` give the run another table, and calls `adopt` between the old one's records and the new one's.
    /// The run is frozen meanwhile, so it cannot see the hooks and the mediator under different policies.
    pub fn switch(
        &self,
        scribe: &Scribe,
        switch: impl FnOnce() -> Result<Ticket, varek_daemon::Error>,
        adopt: impl FnOnce(),
    ) -> Result<(), String> {
        self.while_frozen(|| {
            let (mut decoder, boot_ns, mut early) = (lock(&self.decoder), boot_ns(), Vec::new());
            let ticket = switch().map_err(|error| {
                if !matches!(error, varek_daemon::Error::Refused(_)) {
                    // The switch may have happened, and then the stream would name the wrong rules.
                    scribe.write(|_| {
                        Err::<(), _>(format!("the daemon did not say which policy is in force: {error}"))
                    });
                }
                error.to_string()
            })?;
            self.read_all(&mut decoder, scribe, |desk, call| {
                if call.ticket != ticket.0 {
                    return desk.record_hook(&call, boot_ns);
                }
                early.push((call.object.to_vec(), Call { object: &[], ..call }));
                Ok(())
            });
            adopt();
            for (object, call) in &early {
                scribe.write(|desk| desk.record_hook(&Call { object, ..*call }, boot_ns));
            }
            Ok(())
        })
    }

    fn read_all(
        &self,
        decoder: &mut Decoder,
        scribe: &Scribe,
        mut take: impl FnMut(&mut Desk, Call) -> Result<(), String>,
    ) {
        let (_, end) = self.ring.positions();
        while self.ring.positions().0 < end {
            let mut taken = Ok(0);
            scribe.write(|desk| {
                let mut outcome = Ok(());
                taken = self.ring.read(BATCH, |record| {
                    let recorded = match decoder.decode(record) {
                        Ok(Some(call)) => take(desk, call),
                        other => other.map(drop).map_err(|error| error.to_string()),
                    };
                    if recorded.is_err() && outcome.is_ok() {
                        outcome = recorded;
                    }
                });
                taken.as_ref().map_err(ToString::to_string).and(outcome)
            });
            match taken {
                // A hook was preempted while it wrote the next record.
                Ok(0) => thread::sleep(Duration::from_micros(200)),
                Ok(_) => {}
                Err(_) => return,
            }
        }
    }

    /// Starts the thread that wakes `reader` when the hooks ask, and freezes the run when that falls behind. It does
    /// nothing else, so that no write to a slow disk can make it late.
    pub fn govern(self: &Arc<Self>, reader: Thread) -> io::Result<()> {
        let kernel = self.clone();
        let life = move || {
            hurry_this_thread();
            loop {
                let _ = poll(&mut [PollFd::new(kernel.bell.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
                kernel.bell.silence();
                reader.unpark();
                kernel.relieve(&reader);
            }
        };
        thread::Builder::new().name("varek-governor".into()).spawn(life).map(drop)
    }

    fn relieve(&self, reader: &Thread) {
        let (fill, began) = (self.ring.fill(), Instant::now());
        if fill > FREEZE_AT {
            self.while_frozen(|| {
                while self.ring.fill() > THAW_AT {
                    reader.unpark();
                    thread::sleep(Duration::from_millis(1));
                }
            });
        }
        let mut pressure = lock(&self.pressure);
        pressure.ring_peak = Some(pressure.ring_peak.map_or(fill, |peak| peak.max(fill)));
        if fill > FREEZE_AT {
            pressure.stalls += 1;
            pressure.stalled_us += began.elapsed().as_micros() as u64;
        }
    }

    /// The writes fail only once the cgroup is gone, and then nothing is left to freeze.
    fn while_frozen<T>(&self, work: impl FnOnce() -> T) -> T {
        let mut freezer = lock(&self.freezer);
        let _ = freezer.write_all(b"1");
        let result = work();
        let _ = freezer.write_all(b"0");
        result
    }

    pub fn add_pressure(&self, report: &mut Report) {
        let Report { stalls, stalled_us, ring_peak, .. } = std::mem::take(&mut *lock(&self.pressure));
        (report.stalls, report.stalled_us, report.ring_peak) = (stalls, stalled_us, ring_peak);
    }
}

/// When the monotonic clock began, in Unix time.
fn boot_ns() -> u64 {
    let monotonic = clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::ZERO, Duration::from);
    varek_evidence::now_ns().saturating_sub(monotonic.as_nanos() as u64)
}
