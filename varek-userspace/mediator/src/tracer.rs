//! Traces every thread of the run, for signals and launches. No system call stops here but a confined
//! sub-agent's first.

use nix::Result;
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use varek_sys::mediate::Notification;
use varek_sys::mediate::trace::{self, Stop};

use crate::request::{Request, Run, lock};
use crate::subjects::{Fences, Subjects};

/// How `PTRACE_O_TRACESYSGOOD` marks a stop at a system call.
const AT_CALL: i32 = libc::SIGTRAP | 0x80;

/// Makes the present thread the tracer. When it ends, whatever it still traces is killed.
pub fn attach(agent: u32) -> Result<()> {
    let children = Options::PTRACE_O_TRACEFORK | Options::PTRACE_O_TRACEVFORK | Options::PTRACE_O_TRACECLONE;
    let stops = Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_TRACESYSGOOD;
    ptrace::seize(pid(agent), children | stops | Options::PTRACE_O_EXITKILL)
}

/// Runs until no thread of the run is left, or the mediator stops.
pub fn follow(run: &Run) {
    let mut fences = Fences::default();
    while !run.pool.is_stopping() {
        // Handling a stop fails only when the thread has been killed meanwhile.
        let _ = match run.subjects.as_ref().map_or_else(trace::wait, Subjects::next_stop) {
            Ok((tid, stop)) => handle(run, &mut fences, tid, stop),
            Err(Errno::EINTR) => continue,
            Err(_) => return,
        };
    }
}

fn handle(run: &Run, fences: &mut Fences, tid: u32, stop: Stop) -> Result<()> {
    match stop {
        Stop::Ended => {
            run.launches.forget(tid);
            fences.forget(tid);
            run.subjects.iter().for_each(|subjects| subjects.ended(tid));
            lock(&run.real_waits).remove(&tid);
            Ok(())
        }
        Stop::Signal(AT_CALL) => match fences.advance(run.caller(tid)) {
            Ok(()) => resume(fences, tid, 0),
            Err(errno) => {
                stopped(run, tid)
                    .iter()
                    .filter(|_| errno != Errno::ESRCH)
                    .for_each(|it| it.refuse_unfenced(errno));
                kill(pid(tid), Signal::SIGKILL)
            }
        },
        Stop::Signal(signal) => {
            // On arm64 the kernel has settled the restart before it tells the tracer.
            #[cfg(target_arch = "x86_64")]
            let _ = crate::restart::mend(run, pid(tid));
            resume(fences, tid, signal)
        }
        Stop::Group => trace::listen(tid),
        Stop::Fork => {
            if let Some(subjects) = &run.subjects {
                // A child that is not noted here is killed.
                let _ = subjects.born(tid, run.caller(ptrace::getevent(pid(tid))? as u32));
            }
            trace::resume(tid, 0)
        }
        Stop::Exec if run.placement.launches => confirm(run, fences, tid),
        Stop::Exec | Stop::Other => resume(fences, tid, 0),
    }
}

fn resume(fences: &Fences, tid: u32, signal: i32) -> Result<()> {
    if !fences.holds(tid) {
        return trace::resume(tid, signal);
    }
    // nix has no real-time signals. The program has set no handler yet, so one would end it.
    ptrace::syscall(pid(tid), (signal != 0).then(|| Signal::try_from(signal).unwrap_or(Signal::SIGKILL)))
}

fn stopped(run: &Run, tid: u32) -> Option<Request<'_>> {
    Request::new(run, Notification { id: 0, tid, number: libc::SYS_execve, args: [0; 6] })
}

fn confirm(run: &Run, fences: &mut Fences, tid: u32) -> Result<()> {
    // A thread that launches takes over its leader's id.
    let asker = ptrace::getevent(pid(tid))? as u32;
    let _in_progress = run.in_progress.read();
    run.subjects.iter().filter(|_| asker != tid).for_each(|subjects| subjects.ended(asker));
    let is_alive = || ptrace::getevent(pid(tid)).is_ok();
    let Some(launch) = stopped(run, tid).filter(|launch| launch.confirm_launch(asker, is_alive)) else {
        return kill(pid(tid), Signal::SIGKILL);
    };
    if run.hooks.is_none() && run.standing(tid).is_some_and(|(now, _)| now.party != launch.actor.party) {
        fences.begin(tid);
    }
    resume(fences, tid, 0)
}

pub fn pid(tid: u32) -> Pid {
    Pid::from_raw(tid.cast_signed())
}
