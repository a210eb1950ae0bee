//! The mediator that VAREK must not be: it reads a call's arguments, checks them, and lets the kernel go on.
//!
//! The races beat it, which shows that they are able to find a leak.

use std::ffi::{CStr, OsStr, c_long};
use std::io::IoSliceMut;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::mpsc;
use std::thread;

use nix::libc::{SYS_connect, SYS_execve, SYS_openat};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use varek_sys::probe;

use crate::Outcome;

/// Runs `job` on a thread whose calls are refused if a resolved path, an address or the first argument of a launch
/// ends in `forbidden`.
pub fn mediate(forbidden: &str, job: impl FnOnce() -> Outcome + Send) -> Outcome {
    let (hand_over, listener) = mpsc::channel::<std::os::fd::OwnedFd>();
    let forbidden = forbidden.to_owned();
    thread::spawn(move || {
        let Ok(listener) = listener.recv() else { return };
        let allow = |caller, number, arguments| {
            !named_by(caller, number, arguments).iter().any(|name| name.ends_with(&forbidden))
        };
        while probe::check_then_continue(listener.as_fd(), allow).is_ok() {}
    });
    thread::scope(|scope| {
        let confined = scope.spawn(move || {
            let listener = probe::add_filter(
                &[SYS_openat, SYS_connect, SYS_execve],
                nix::libc::SECCOMP_RET_USER_NOTIF,
                true,
            )?;
            hand_over.send(listener.expect("a listener was asked for")).expect("the mediator is waiting");
            job()
        });
        confined.join().expect("operations do not panic")
    })
}

fn named_by(caller: Pid, number: c_long, arguments: [u64; 6]) -> Vec<String> {
    let text = |address| {
        let bytes = peek(caller, address);
        CStr::from_bytes_until_nul(&bytes).map_or(Vec::new(), |text| text.to_bytes().to_vec())
    };
    let resolved = |address| {
        std::fs::canonicalize(OsStr::from_bytes(&text(address))).unwrap_or_default().display().to_string()
    };
    let second = peek(caller, arguments[1]);
    if number == SYS_connect {
        vec![Ipv4Addr::new(second[4], second[5], second[6], second[7]).to_string()]
    } else if number == SYS_execve {
        let argument = u64::from_ne_bytes(second[8..16].try_into().expect("eight bytes"));
        vec![resolved(arguments[0]), String::from_utf8_lossy(&text(argument)).into_owned()]
    } else {
        vec![resolved(arguments[1])]
    }
}

/// What lies at an address of the caller's; zeros where nothing does.
fn peek(caller: Pid, address: u64) -> [u8; 256] {
    let mut bytes = [0; 256];
    let remote = RemoteIoVec { base: address as usize, len: bytes.len() };
    let _ = process_vm_readv(caller, &mut [IoSliceMut::new(&mut bytes)], &[remote]);
    bytes
}
