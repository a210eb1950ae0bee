//! A container's first process: held back before its launch, tied to its warden's life, and seen to end.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use nix::errno::Errno;
use nix::libc;
use nix::sched::{CloneFlags, setns};
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use varek_sandbox::{Killer, Outcome};
use varek_sys::bpf::filters;
use varek_sys::mediate::trace::{self, Stop};
use varek_sys::process::{Fields, pidfd_getfd, pidfd_open, stat_fields};

use super::companions::Companions;
use super::config::unfit;
use crate::inherited::{self, Held};
use crate::{Error, processes};

/// Dropping it ends the container.
pub struct Init {
    pub pid: Pid,
    pub killer: Killer,
    handle: OwnedFd,
    companions: Companions,
}

impl Init {
    pub fn ensure_apart(pid: Pid) -> Result<(), Error> {
        let namespace = |process: &str, kind| fs::read_link(format!("/proc/{process}/ns/{kind}")).ok();
        let is_shared = |kind| namespace(&pid.to_string(), kind) == namespace("self", kind);
        let status = fs::read(format!("/proc/{pid}/status")).map(Fields);
        let status = status.map_err(Error::during("examine the container's first process"))?;
        if status.number("NSpid", 10) != Ok(1) {
            return Err(unfit("have a PID namespace to itself"));
        } else if let Some(kind) = ["mnt", "ipc", "net"].into_iter().find(|&kind| is_shared(kind)) {
            return Err(unfit(format_args!("not share the node's `{kind}` namespace")));
        }
        is_shared("user").then_some(()).ok_or_else(|| unfit("have no user namespace"))
    }

    /// Moves the caller, which must have one thread, into the container's network. Whatever is dialled for the
    /// container then comes from its own address, and meets its own firewall.
    pub fn seize(pid: Pid, cell: &Path) -> io::Result<Self> {
        let handle = pidfd_open(pid)?;
        setns(&handle, CloneFlags::CLONE_NEWNET)?;
        let killer = Killer::of(handle.try_clone()?);
        let init = Self { pid, killer, companions: Companions::start(handle.as_fd(), cell)?, handle };
        ptrace::seize(pid, Options::PTRACE_O_TRACESYSGOOD | Options::PTRACE_O_EXITKILL)?;
        ptrace::interrupt(pid)?;
        Ok(init)
    }

    pub fn handle(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }

    /// Lets the runtime finish its work, up to its call of `execve`. Returns false if the container ended first.
    pub fn hold_at_launch(&self) -> nix::Result<bool> {
        loop {
            let stepped = match trace::wait() {
                Err(Errno::EINTR) => continue,
                Err(errno) => return Err(errno),
                Ok((_, Stop::Ended)) => return Ok(false),
                Ok((_, Stop::Signal(filters::CALL_STOP))) => match filters::call_entered(self.pid) {
                    Ok(Some(libc::SYS_execve | libc::SYS_execveat)) => return Ok(true),
                    entered => entered.and_then(|_| filters::run_to_next_call(self.pid, 0)),
                },
                Ok((_, Stop::Signal(signal))) => filters::run_to_next_call(self.pid, signal),
                Ok((tid, Stop::Group)) => trace::listen(tid),
                Ok(_) => filters::run_to_next_call(self.pid, 0),
            };
            // It may have been killed meanwhile, which the next wait shows.
            stepped.or_else(|errno| if errno == Errno::ESRCH { Ok(()) } else { Err(errno) })?;
        }
    }

    /// Lets it launch. Until it has, the hooks stop each process that the runtime adds, so those are then continued.
    pub fn release(&self, members: impl Fn() -> HashSet<Pid>) {
        const TURN_MS: u8 = 20;
        // A hook that was preempted can stop its process well after the launch.
        let mut turns_left = 100;
        let program = || fs::metadata(self.entry("exe")).ok().map(|file| (file.dev(), file.ino()));
        let runtime = program();
        let _ = ptrace::detach(self.pid, None);
        while turns_left > 0 && !self.companions.exits_within(TURN_MS) {
            turns_left -= i32::from(program() != runtime);
            let members = members();
            let waits = |pid: &&Pid| {
                let Some([state, parent]) = stat(**pid, [3, 4]) else { return false };
                state == "T" && parent.parse().is_ok_and(|parent| !members.contains(&Pid::from_raw(parent)))
            };
            members.iter().filter(waits).for_each(|&pid| _ = kill(pid, Signal::SIGCONT));
        }
    }

    pub fn root(&self) -> io::Result<OwnedFd> {
        File::options().read(true).custom_flags(libc::O_PATH).open(self.entry("root")).map(Into::into)
    }

    /// The descriptors that its launch will leave open.
    pub fn inherited(&self) -> io::Result<Vec<Held>> {
        let mut all = Vec::new();
        for number in processes::descriptors(self.pid) {
            let flags = Fields(fs::read(self.entry(&format!("fdinfo/{number}")))?).number("flags", 8);
            if !flags.is_ok_and(|flags| flags & libc::O_CLOEXEC as u64 != 0) {
                let copy = pidfd_getfd(self.handle(), number)?;
                all.extend(
                    inherited::describe(&[copy.as_raw_fd()])?.into_iter().map(|it| Held { number, ..it }),
                );
            }
        }
        Ok(all)
    }

    /// Writes to the container's standard error, which is where its user will look.
    pub fn tell(&self, line: &str) {
        if let Ok(stderr) = pidfd_getfd(self.handle(), libc::STDERR_FILENO) {
            let _ = File::from(stderr).write_all(format!("varek: {line}\n").as_bytes());
        }
    }

    /// Waits for it to exit. Its other processes are then being killed.
    pub fn wait(&self) -> Outcome {
        self.companions.await_exit();
        let status = self.exit_status();
        // Someone may have killed the lodger alone.
        self.killer.kill();
        match status.and_then(|status| status.code()) {
            Some(code) => Outcome::Exited(code as u8),
            None => Outcome::Signaled(status.and_then(|status| status.signal()).unwrap_or(libc::SIGKILL)),
        }
    }

    fn exit_status(&self) -> Option<ExitStatus> {
        const EXITING: u32 = 4;
        let [flags, status] = stat(self.pid, [9, 52])?.map(|field| field.parse::<u32>().ok());
        (flags? & EXITING != 0).then_some(ExitStatus::from_raw(status? as i32))
    }

    fn entry(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid).into()
    }
}

impl Drop for Init {
    fn drop(&mut self) {
        self.killer.kill();
    }
}

fn stat<const N: usize>(pid: Pid, numbers: [usize; N]) -> Option<[String; N]> {
    Some(stat_fields(&fs::read(format!("/proc/{pid}/stat")).ok()?, numbers)?.map(Into::into))
}
