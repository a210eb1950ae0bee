//! Launches, and calls that would change what the sandbox can see.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};

use nix::libc;
use nix::sched::CloneFlags;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent};
use nix::sys::wait::WaitStatus;
use nix::unistd::{self, Pid};
use varek_sys::probe;

use crate::words::{c_string, held, parse, path, text};
use crate::{Outcome, done};

pub fn perform(words: &[&str]) -> Outcome {
    Ok(Some(match *words {
        ["ping"] => String::new(),
        ["run", program, ref arguments @ ..] => finish(&mut command(program, arguments))?,
        ["sh", ref script @ ..] => finish(Command::new("/bin/sh").args(["-c", &script.join(" ")]))?,
        ["exec-from-thread", program, ref arguments @ ..] => {
            let mut command = command(program, arguments);
            return Err(std::thread::spawn(move || command.exec()).join().expect("exec only returns errors"));
        }
        ["run-held", handle] => ending(probe::launch_descriptor(held(handle)?.as_fd())?),
        ["exit", status] => std::process::exit(parse(status)?),
        ["wait-beside", program, ref arguments @ ..] => wait_beside(command(program, arguments))?,

        ["id"] => format!("{} {}", unistd::getuid(), unistd::getgid()),
        ["env", name] => std::env::var(name).unwrap_or_else(|_| "unset".to_owned()),
        ["status", field] => status(field)?,
        ["signal", pid] => done(nix::sys::signal::kill(Pid::from_raw(parse(pid)?), None)?),
        ["clone"] => done(probe::clone_and_reap(0, false)?),
        ["clone3"] => done(probe::clone_and_reap(0, true)?),
        ["clone-untraced"] => done(probe::clone_and_reap(libc::CLONE_UNTRACED as u64, false)?),
        ["clone-user"] => done(probe::clone_and_reap(libc::CLONE_NEWUSER as u64, false)?),
        ["unshare-user"] => done(nix::sched::unshare(CloneFlags::CLONE_NEWUSER)?),
        ["chroot", name] => done(unistd::chroot(&*c_string(name)?)?),
        ["filter"] => done(probe::add_filter(&[], 0, false)?),
        ["fake-success", call] => {
            done(probe::add_filter(&[call.parse().unwrap()], nix::libc::SECCOMP_RET_ERRNO, false)?)
        }
        ["filter-with-listener"] => done(probe::add_filter(&[], 0, true)?),
        ["io-uring"] => done(probe::set_up_io_uring()?),
        ["trace-me"] => done(nix::sys::ptrace::traceme()?),
        ["type", letter] => done(probe::type_into(io::stdin().as_fd(), letter.as_bytes()[0])?),
        _ => return Ok(None),
    }))
}

fn command(program: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(path(program));
    command.args(arguments.iter().map(|word| path(word)));
    command
}

/// The exit status, then the output.
fn finish(command: &mut Command) -> io::Result<String> {
    let output = command.stdin(Stdio::piped()).stderr(Stdio::inherit()).output()?;
    Ok(match output.status.signal() {
        Some(signal) => format!("signal {signal}"),
        None => format!("{} {}", output.status.code().unwrap_or_default(), text(output.stdout)),
    })
}

pub fn ending(status: WaitStatus) -> String {
    match status {
        WaitStatus::Exited(_, code) => code.to_string(),
        WaitStatus::Signaled(_, signal, _) => format!("signal {}", signal as i32),
        other => format!("{other:?}"),
    }
}

/// Waits in `epoll_wait` while a child ends, and so sends a signal that is ignored.
fn wait_beside(mut command: Command) -> io::Result<String> {
    let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
    let mut child = command.spawn()?;
    while child.try_wait()?.is_none() {
        epoll.wait(&mut [EpollEvent::empty()], 100u16)?;
    }
    Ok(String::new())
}

fn status(field: &str) -> io::Result<String> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    Ok(value.unwrap_or("missing").trim().to_owned())
}
