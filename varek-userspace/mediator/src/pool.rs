//! As few workers as keep calls moving.
//!
//! A call wakes every worker that waits for one, so a single worker is fastest. A supervisor adds others when calls
//! queue up or block, and breaks the waits of those whose callers have died or been signalled. It sleeps whenever
//! the run makes no calls.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, LazyLock, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;

use nix::poll::PollFlags;
use varek_sys::mediate::Notification;
use varek_sys::mediate::thread::{accept_only_interrupts, interrupt};

use crate::request::{Run, lock};
use crate::{MAX_WORKERS, worker};

/// How often the supervisor looks while calls come, and while they only block.
const BUSY_TICK: Duration = Duration::from_millis(4);
const BLOCKED_TICK: Duration = Duration::from_millis(20);
/// A worker retires after this many calls in a row that another could have served as soon.
const SPARE_TURNS: u32 = 64;
/// Callers that take turns this often in one tick are running side by side.
const CONTENDED: u64 = 16;
const STACK_SIZE: usize = 1 << 20;

/// The most workers that are worth having while none blocks.
static PARALLEL: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from).min(8));

#[derive(Default)]
pub struct Pool {
    /// Workers that wait for a call, or are about to.
    idle: AtomicUsize,
    calls: AtomicU64,
    last_caller: AtomicU32,
    /// How often the caller was not that of the call before. One thread alone can seem to queue, since it often
    /// calls again before its worker is back.
    switches: AtomicU64,
    spare_wanted: AtomicBool,
    stopping: AtomicBool,
    breaking_waits: AtomicBool,
    supervisor: OnceLock<Thread>,
    supervisor_asleep: AtomicBool,
}

/// What a thread shows of itself.
#[derive(Default)]
pub struct Slot {
    tid: AtomicU32,
    /// The thread whose call it serves, or 0.
    caller: AtomicU32,
    call: AtomicU64,
    number: AtomicI64,
    was_blocked: AtomicBool,
    was_switch: AtomicBool,
}

/// A thread of the mediator.
pub struct Member {
    slot: Arc<Slot>,
    handle: JoinHandle<()>,
}

impl Member {
    pub fn spawn(name: &str, life: impl FnOnce(&Slot) + Send + 'static) -> std::io::Result<Self> {
        let slot = Arc::new(Slot::default());
        let shown = Arc::clone(&slot);
        let handle =
            thread::Builder::new().name(name.to_owned()).stack_size(STACK_SIZE).spawn(move || {
                // Until it has a handler, an interrupt would kill the process.
                if accept_only_interrupts().is_ok() {
                    shown.tid.store(nix::unistd::gettid().as_raw().cast_unsigned(), SeqCst);
                }
                life(&shown);
            })?;
        Ok(Self { slot, handle })
    }

    /// Waits for a thread that has been told to stop. It may miss an interrupt that comes just before it waits.
    pub fn stop(self) {
        let mut pause = Duration::from_micros(20);
        while !self.handle.is_finished() {
            interrupt(self.slot.tid.load(SeqCst));
            thread::sleep(pause);
            pause = BLOCKED_TICK.min(pause * 2);
        }
        let _ = self.handle.join();
    }
}

impl Pool {
    pub fn begin(&self, slot: &Slot, call: &Notification) {
        slot.call.store(call.id, Relaxed);
        slot.number.store(call.number, Relaxed);
        slot.caller.store(call.tid, SeqCst);
        self.idle.fetch_sub(1, SeqCst);
        self.calls.fetch_add(1, SeqCst);
        let is_switch = self.last_caller.swap(call.tid, Relaxed) != call.tid;
        self.switches.fetch_add(is_switch.into(), Relaxed);
        slot.was_switch.store(is_switch, Relaxed);
        if self.supervisor_asleep.load(SeqCst) {
            self.wake_supervisor();
        }
    }

    /// Returns whether the worker is still needed.
    pub fn end(&self, slot: &Slot, spare_turns: &mut u32) -> bool {
        slot.caller.store(0, SeqCst);
        let others = self.idle.load(SeqCst);
        *spare_turns =
            if others == 0 && slot.was_switch.load(Relaxed) { 0 } else { spare_turns.saturating_add(1) };
        let was_blocked = slot.was_blocked.swap(false, Relaxed);
        if others > 0 && (was_blocked || *spare_turns >= SPARE_TURNS || others >= *PARALLEL) {
            return false;
        }
        self.idle.fetch_add(1, SeqCst);
        true
    }

    /// Has another worker started at once, not when the supervisor notices that this one is stuck.
    pub fn expect_to_block(&self) {
        if self.idle.load(SeqCst) == 0 {
            self.spare_wanted.store(true, SeqCst);
            self.wake_supervisor();
        }
    }

    pub fn break_waits(&self, is_wanted: bool) {
        self.breaking_waits.store(is_wanted, SeqCst);
    }

    pub fn stop(&self) {
        self.stopping.store(true, SeqCst);
        self.wake_supervisor();
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(SeqCst)
    }

    fn wake_supervisor(&self) {
        self.supervisor_asleep.store(false, SeqCst);
        if let Some(supervisor) = self.supervisor.get() {
            supervisor.unpark();
        }
    }
}

/// A worker, and what the supervisor saw of it last time.
struct Watched {
    member: Member,
    call: Option<u64>,
    was_signalled: bool,
}

impl Watched {
    /// Returns whether the worker is serving a call.
    fn check(&mut self, run: &Run) -> bool {
        let slot = &self.member.slot;
        let caller = slot.caller.load(SeqCst);
        let call = (caller != 0).then(|| slot.call.load(Relaxed));
        let Some(id) = std::mem::replace(&mut self.call, call).filter(|&id| call == Some(id)) else {
            self.was_signalled = false;
            return call.is_some();
        };
        slot.was_blocked.store(true, Relaxed);
        // Where signals withdraw calls, the tracer hears of one first, and must know that this wait is real.
        if run.withdrawn.is_some() && run.caller(slot.tid.load(SeqCst)).is_asleep() {
            lock(&run.real_waits).insert(caller, slot.number.load(Relaxed));
        }
        // A signal for the whole process gets one tick in which another thread may take it.
        let is_signalled = run.caller(caller).waking().is_some();
        if std::mem::replace(&mut self.was_signalled, is_signalled) && is_signalled
            || !run.listener.is_waiting(id)
            || run.pool.breaking_waits.load(SeqCst)
        {
            interrupt(slot.tid.load(SeqCst));
        }
        true
    }
}

/// `started` hears whether the worker could take on the agent's rights.
pub fn spawn_worker(
    run: &Arc<Run>,
    started: impl FnOnce(nix::Result<()>) + Send + 'static,
) -> std::io::Result<Member> {
    let shared = Arc::clone(run);
    run.pool.idle.fetch_add(1, SeqCst);
    let spawned = Member::spawn("varek-mediator", move |slot| {
        let prepared = worker::prepare(&shared);
        started(prepared);
        match prepared {
            Ok(()) => worker::serve(&shared, slot),
            Err(_) => _ = shared.pool.idle.fetch_sub(1, SeqCst),
        }
    });
    spawned.inspect_err(|_| _ = run.pool.idle.fetch_sub(1, SeqCst))
}

/// Runs until [`Pool::stop`], and then until every worker has ended.
pub fn supervise(run: &Arc<Run>, first: Member) {
    let pool = &run.pool;
    let watch = |member| Watched { member, call: None, was_signalled: false };
    let (mut workers, mut calls_seen) = (vec![watch(first)], 0);
    let _ = pool.supervisor.set(thread::current());
    while !pool.is_stopping() {
        workers.retain(|worker| !worker.member.handle.is_finished());
        let calls = pool.calls.load(SeqCst);
        let is_moving = std::mem::replace(&mut calls_seen, calls) != calls;
        let busy = workers.iter_mut().map(|worker| usize::from(worker.check(run))).sum::<usize>();
        let spare_wanted = pool.spare_wanted.swap(false, SeqCst);
        let is_contended = pool.switches.swap(0, Relaxed) >= CONTENDED;
        let is_queueing =
            || is_contended && workers.len() < *PARALLEL && worker::listener_shows(run, PollFlags::POLLIN);
        if pool.idle.load(SeqCst) == 0 && (spare_wanted || (busy > 0 && !is_moving) || is_queueing()) {
            if workers.len() < MAX_WORKERS {
                // If the host has no thread to spare, the next tick tries again.
                workers.extend(spawn_worker(run, drop).map(watch));
            } else {
                lock(&run.notes).workers_exhausted = true;
            }
        }
        if is_moving {
            thread::park_timeout(BUSY_TICK);
            continue;
        }
        pool.supervisor_asleep.store(true, SeqCst);
        match busy {
            _ if pool.calls.load(SeqCst) != calls => {}
            0 => thread::park(),
            _ => thread::park_timeout(BLOCKED_TICK),
        }
        pool.supervisor_asleep.store(false, SeqCst);
    }
    workers.into_iter().for_each(|worker| worker.member.stop());
}
