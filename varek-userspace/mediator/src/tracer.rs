//! Traces every thread of the run, for signals and launches only. No system call stops here.

use nix::Result;
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use varek_sys::mediate::Notification;
use varek_sys::mediate::trace::{self, Stop};

use crate::request::{Request, Run, lock};
use crate::subjects::Subjects;

/// Makes the present thread the tracer. When it ends, whatever it still traces is killed.
pub fn attach(agent: u32) -> Result<()> {
    let children = Options::PTRACE_O_TRACEFORK | Options::PTRACE_O_TRACEVFORK | Options::PTRACE_O_TRACECLONE;
    ptrace::seize(pid(agent), children | Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_EXITKILL)
}

/// Runs until no thread of the run is left, or the mediator stops.
pub fn follow(run: &Run) {
    while !run.pool.is_stopping() {
        // Handling a stop fails only when the thread has been killed meanwhile.
        let _ = match run.subjects.as_ref().map_or_else(trace::wait, Subjects::next_stop) {
            Ok((tid, stop)) => handle(run, tid, stop),
            Err(Errno::EINTR) => continue,
            Err(_) => return,
        };
    }
}

fn handle(run: &Run, tid: u32, stop: Stop) -> Result<()> {
    match stop {
        Stop::Ended => {
            run.launches.forget(tid);
            run.subjects.iter().for_each(|subjects| subjects.ended(tid));
            lock(&run.real_waits).remove(&tid);
            Ok(())
        }
        Stop::Signal(signal) => {
            // On arm64 the kernel has settled the restart before it tells the tracer.
            #[cfg(target_arch = "x86_64")]
            let _ = crate::restart::mend(run, pid(tid));
            trace::resume(tid, signal)
        }
        Stop::Group => trace::listen(tid),
        Stop::Fork => {
            if let Some(subjects) = &run.subjects {
                // A child that is not noted here is killed.
                let _ = subjects.born(tid, run.caller(ptrace::getevent(pid(tid))? as u32));
            }
            trace::resume(tid, 0)
        }
        Stop::Exec if run.placement.launches => confirm(run, tid),
        Stop::Exec | Stop::Other => trace::resume(tid, 0),
    }
}

fn confirm(run: &Run, tid: u32) -> Result<()> {
    // A thread that launches takes over its leader's id.
    let asker = ptrace::getevent(pid(tid))? as u32;
    let _in_progress = run.in_progress.read();
    run.subjects.iter().filter(|_| asker != tid).for_each(|subjects| subjects.ended(asker));
    let stopped = Request::new(run, Notification { id: 0, tid, number: libc::SYS_execve, args: [0; 6] });
    if stopped.is_some_and(|stopped| stopped.confirm_launch(asker, || ptrace::getevent(pid(tid)).is_ok())) {
        return trace::resume(tid, 0);
    }
    kill(pid(tid), Signal::SIGKILL)
}

pub fn pid(tid: u32) -> Pid {
    Pid::from_raw(tid.cast_signed())
}
