//! A thread that receives calls and performs them with the agent's rights.

use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::Result;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{Uid, fchdir};
use varek_sys::mediate::{Notification, thread};

use crate::Identity;
use crate::pool::Slot;
use crate::request::{Reply, Request, Run, lock};
use crate::signals::{RESTART_IF_ASKED, Waking};

/// Turns the present thread into one that touches files exactly as the agent could.
pub fn prepare(run: &Run) -> Result<()> {
    // A umask and a working folder of its own.
    unshare(CloneFlags::CLONE_FS)?;
    fchdir(&run.view.descriptors)?;
    let Identity { uid, gid, groups } = &run.identity;
    if Uid::effective().is_root() && Identity::caller().ok().as_ref() != Some(&run.identity) {
        thread::set_ids(*uid, *gid, groups)?;
    }
    // These reach an agent that has made itself undumpable. Without root, owning its user namespace does.
    thread::use_capabilities(thread::CAP_SYS_PTRACE | thread::CAP_KILL)
}

/// Serves calls until the run ends or the pool has enough others.
pub fn serve(run: &Run, slot: &Slot) {
    let mut spare_turns = 0;
    while !run.pool.is_stopping() {
        match run.listener.receive() {
            Ok(call) => {
                run.pool.begin(slot, &call);
                answer(run, call);
                if !run.pool.end(slot, &mut spare_turns) {
                    return;
                }
            }
            Err(Errno::EINTR | Errno::ENOENT) if !listener_shows(run, PollFlags::POLLHUP) => {}
            Err(_) => return,
        }
    }
}

pub fn listener_shows(run: &Run, event: PollFlags) -> bool {
    let mut polled = [PollFd::new(run.listener.as_fd(), PollFlags::POLLIN)];
    poll(&mut polled, PollTimeout::ZERO).is_ok()
        && polled[0].revents().is_some_and(|seen| seen.contains(event))
}

fn answer(run: &Run, call: Notification) {
    let Some(withdrawn) = &run.withdrawn else {
        // An answer fails only if nobody waits for it any more.
        let _ = deliver(run, call, perform(run, call));
        return;
    };
    let reply = withdrawn.begin(&call).map_or_else(|| perform(run, call), Reply::Value);
    if reply != Reply::PassOn {
        lock(&run.real_waits).remove(&call.tid);
    }
    let delivered = deliver(run, call, reply);
    withdrawn.end(
        &call,
        if let (Err(_), Reply::Value(value @ 0..)) = (delivered, reply) { Some(value) } else { None },
    );
}

fn perform(run: &Run, call: Notification) -> Reply {
    loop {
        // A wait that was broken to clear the way for a reload or a revocation is decided afresh.
        let in_progress = run.in_progress.read();
        let Some(request) = Request::new(run, call) else { return Reply::Value(-(Errno::ESRCH as i64)) };
        let result = catch_unwind(AssertUnwindSafe(|| request.dispatch())).unwrap_or(Err(Errno::EACCES));
        if let (Err(_), Some(ask), Some(office)) = (result, request.awaits.get(), &run.office) {
            drop(in_progress);
            let Some(reply) = request.await_answer(office, ask) else { continue };
            return reply;
        }
        match result {
            Ok(reply) => return reply,
            Err(Errno::EINTR) if request.ensure_waiting().is_ok() && !run.pool.is_stopping() => {
                // A wait of ours was broken, so the caller's would have been; unless its signal has gone meanwhile.
                let Some(waking) = request.caller.waking() else { continue };
                request.note_real_wait();
                return Reply::Value(if waking == Waking::Surely {
                    RESTART_IF_ASKED
                } else {
                    -(Errno::EINTR as i64)
                });
            }
            Err(errno) => return Reply::Value(-(errno as i64)),
        }
    }
}

fn deliver(run: &Run, call: Notification, reply: Reply) -> Result<()> {
    match reply {
        Reply::Value(value) => run.listener.answer(call.id, value),
        Reply::PassOn => run.listener.pass_on(call.id),
        Reply::Sent => Ok(()),
    }
}
