//! Calls that only the test suite makes: raw spellings of system calls, and arguments that change in flight.

use std::ffi::{CStr, c_char, c_long};
use std::net::SocketAddrV4;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicU8, Ordering};

use nix::errno::Errno;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

/// A call's argument, one byte of which another thread may change while the kernel reads it.
pub struct Flipping {
    /// Always ends in a NUL that is never changed.
    bytes: Box<[AtomicU8]>,
    at: usize,
    difference: u8,
}

impl Flipping {
    /// `None` unless the two differ in at most one byte.
    pub fn between(one: &[u8], other: &[u8]) -> Option<Self> {
        let mut differences = one.iter().zip(other).map(|(a, b)| a ^ b).enumerate().filter(|&(_, d)| d != 0);
        let (at, difference) = differences.next().unwrap_or((0, 0));
        let bytes = one.iter().chain(&[0]).map(|&byte| AtomicU8::new(byte)).collect();
        (one.len() == other.len() && differences.next().is_none()).then_some(Self { bytes, at, difference })
    }

    pub fn between_addresses(one: SocketAddrV4, other: SocketAddrV4) -> Option<Self> {
        Self::between(&socket_address(libc::AF_INET, one), &socket_address(libc::AF_INET, other))
    }

    pub fn flip(&self) {
        self.bytes[self.at].fetch_xor(self.difference, Ordering::Relaxed);
    }

    /// Opens the path that this holds, for reading.
    pub fn open(&self) -> nix::Result<std::fs::File> {
        // SAFETY: the bytes end in a NUL, outlive the call, and are read only by the kernel.
        let fd = Errno::result(unsafe { libc::open(self.as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC) })?;
        // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
        Ok(unsafe { std::os::fd::FromRawFd::from_raw_fd(fd) })
    }

    /// Connects to the address that this holds.
    pub fn connect(&self, socket: BorrowedFd) -> nix::Result<()> {
        let length = self.bytes.len() as u32 - 1;
        // SAFETY: `length` bytes are there for the whole call, and only the kernel reads them.
        Errno::result(unsafe { libc::connect(socket.as_raw_fd(), self.as_ptr().cast(), length) }).map(drop)
    }

    /// Launches `argv[0]` and waits for it. The child shares our memory up to its `execve`, so it sees flips.
    pub fn launch(argv: &[Self]) -> nix::Result<WaitStatus> {
        let program = argv.first().ok_or(Errno::EINVAL)?.as_ptr();
        let argv: Vec<_> = argv.iter().map(|word| word.as_ptr().cast_mut()).chain([null_mut()]).collect();
        let (mut child, environment) = (0, [null_mut()]);
        // SAFETY: both arrays end in a null pointer, and their strings end in a NUL and outlive the call.
        match unsafe {
            libc::posix_spawn(&mut child, program, null(), null(), argv.as_ptr(), environment.as_ptr())
        } {
            0 => waitpid(Pid::from_raw(child), None),
            errno => Err(Errno::from_raw(errno)),
        }
    }

    fn as_ptr(&self) -> *const c_char {
        self.bytes.as_ptr().cast()
    }
}

/// A `sockaddr_in` with any family in it.
fn socket_address(family: i32, address: SocketAddrV4) -> Vec<u8> {
    [&(family as u16).to_ne_bytes()[..], &address.port().to_be_bytes(), &address.ip().octets(), &[0; 8]]
        .concat()
}

/// Sends to an IPv4 address whose family says `AF_UNSPEC`.
pub fn send_unspecified(socket: BorrowedFd, data: &[u8], to: SocketAddrV4) -> nix::Result<()> {
    let to = socket_address(libc::AF_UNSPEC, to);
    // SAFETY: each pointer comes with the length of its own live slice.
    let sent = unsafe {
        libc::sendto(
            socket.as_raw_fd(),
            data.as_ptr().cast(),
            data.len(),
            0,
            to.as_ptr().cast(),
            to.len() as u32,
        )
    };
    Errno::result(sent).map(drop)
}

pub fn set_ip_options(socket: BorrowedFd, options: &[u8]) -> nix::Result<()> {
    let (start, length) = (options.as_ptr().cast(), options.len() as u32);
    // SAFETY: the pointer comes with the length of its own live slice.
    Errno::result(unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_IP, libc::IP_OPTIONS, start, length)
    })
    .map(drop)
}

/// Maps a file's first page as code: at once, or by way of `mprotect`.
pub fn map_as_code(file: BorrowedFd, at_once: bool) -> nix::Result<()> {
    const CODE: i32 = libc::PROT_READ | libc::PROT_EXEC;
    let first = if at_once { CODE } else { libc::PROT_READ };
    // SAFETY: the kernel picks an unused address, and the page is never touched before it is unmapped.
    unsafe {
        let page = libc::mmap(null_mut(), 1, first, libc::MAP_PRIVATE, file.as_raw_fd(), 0);
        let page = Errno::result(page)?;
        let changed = if at_once { Ok(0) } else { Errno::result(libc::mprotect(page, 1, CODE)) };
        libc::munmap(page, 1);
        changed.map(drop)
    }
}

/// Pushes a byte into a terminal's input.
pub fn type_into(terminal: BorrowedFd, byte: u8) -> nix::Result<()> {
    // SAFETY: `TIOCSTI` reads one byte, which is live for the call.
    Errno::result(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSTI, &byte) }).map(drop)
}

/// Makes the system call of this name on a path, bypassing the C library's choice. `None` for an unknown name.
/// Descriptors that it makes stay open.
pub fn call_on_path(name: &str, path: &CStr) -> Option<nix::Result<()>> {
    const HERE: c_long = libc::AT_FDCWD as c_long;
    const FIFO: c_long = (libc::S_IFIFO | 0o644) as c_long;
    let mut room = [0u64; 64];
    let (path, room) = (path.as_ptr() as c_long, room.as_mut_ptr() as c_long);
    let attribute = c"user.probe".as_ptr() as c_long;
    let (number, arguments): (c_long, &[c_long]) = match name {
        #[cfg(target_arch = "x86_64")]
        "open" => (libc::SYS_open, &[path]),
        #[cfg(target_arch = "x86_64")]
        "creat" => (libc::SYS_creat, &[path, 0o644]),
        #[cfg(target_arch = "x86_64")]
        "stat" => (libc::SYS_stat, &[path, room]),
        #[cfg(target_arch = "x86_64")]
        "lstat" => (libc::SYS_lstat, &[path, room]),
        #[cfg(target_arch = "x86_64")]
        "utime" => (libc::SYS_utime, &[path]),
        #[cfg(target_arch = "x86_64")]
        "utimes" => (libc::SYS_utimes, &[path]),
        #[cfg(target_arch = "x86_64")]
        "futimesat" => (libc::SYS_futimesat, &[HERE, path]),
        #[cfg(target_arch = "x86_64")]
        "chmod" => (libc::SYS_chmod, &[path, 0o600]),
        #[cfg(target_arch = "x86_64")]
        "lchown" => (libc::SYS_lchown, &[path, -1, -1]),
        #[cfg(target_arch = "x86_64")]
        "mknod" => (libc::SYS_mknod, &[path, FIFO]),
        "mknodat" => (libc::SYS_mknodat, &[HERE, path, FIFO]),
        "mkdirat" => (libc::SYS_mkdirat, &[HERE, path, 0o755]),
        "unlinkat" => (libc::SYS_unlinkat, &[HERE, path]),
        "newfstatat" => (libc::SYS_newfstatat, &[HERE, path, room]),
        "statx" => (libc::SYS_statx, &[HERE, path, 0, 0x7ff, room]),
        "fchmodat" => (libc::SYS_fchmodat, &[HERE, path, 0o600]),
        "fchmodat2" => (452, &[HERE, path, 0o600]),
        "fchownat" => (libc::SYS_fchownat, &[HERE, path, -1, -1]),
        "lsetxattr" => (libc::SYS_lsetxattr, &[path, attribute, room, 1]),
        "llistxattr" => (libc::SYS_llistxattr, &[path, room, 512]),
        "setxattrat" => (463, &[HERE, path, 0, attribute, room, 16]),
        "listxattrat" => (465, &[HERE, path, 0, room, 512]),
        "openat2" => (libc::SYS_openat2, &[HERE, path, room, 24]),
        _ => return None,
    };
    let argument = |index: usize| arguments.get(index).copied().unwrap_or(0);
    let [a, b, c, d, e, f] = std::array::from_fn(argument);
    // SAFETY: every pointer is a live C string, or 512 zeroed bytes, more than any of these calls reads or writes.
    Some(Errno::result(unsafe { libc::syscall(number, a, b, c, d, e, f) }).map(drop))
}

/// Forks with a raw `clone`, or with `clone3`. The child exits at once, and is reaped.
pub fn clone_and_reap(flags: u64, with_clone3: bool) -> nix::Result<()> {
    if flags & (libc::CLONE_VM | libc::CLONE_PIDFD) as u64 != 0 {
        return Err(Errno::EINVAL);
    }
    let arguments = [flags, 0, 0, 0, libc::SIGCHLD as u64, 0, 0, 0];
    // SAFETY: the child gets its own copy of memory and only exits; `arguments` is a whole `clone_args`.
    let child = unsafe {
        let child = match with_clone3 {
            true => libc::syscall(libc::SYS_clone3, arguments.as_ptr(), size_of_val(&arguments)),
            false => libc::syscall(libc::SYS_clone, flags | libc::SIGCHLD as u64, 0, 0, 0, 0),
        };
        if child == 0 {
            libc::_exit(0);
        }
        Errno::result(child)?
    };
    waitpid(Pid::from_raw(child as i32), Some(WaitPidFlag::__WALL)).map(drop)
}

/// Launches a descriptor with `execveat`, in a child, and waits. The program must not exit with 100 or more, as
/// those statuses carry the errno of a failed launch.
pub fn launch_descriptor(program: BorrowedFd) -> nix::Result<WaitStatus> {
    const FAILED: i32 = 100;
    let (argv, fd) = ([c"held".as_ptr(), null()], program.as_raw_fd());
    // SAFETY: the child makes only raw system calls, on null-ended arrays that were built before the fork.
    let child = unsafe {
        let child = Errno::result(libc::fork())?;
        if child == 0 {
            libc::syscall(libc::SYS_execveat, fd, c"".as_ptr(), &argv, &argv[1], libc::AT_EMPTY_PATH);
            libc::_exit(FAILED + Errno::last_raw());
        }
        child
    };
    match waitpid(Pid::from_raw(child), None)? {
        WaitStatus::Exited(_, status) if status >= FAILED => Err(Errno::from_raw(status - FAILED)),
        status => Ok(status),
    }
}

/// Asks for an `io_uring`, whose calls no seccomp filter sees.
pub fn set_up_io_uring() -> nix::Result<()> {
    let mut parameters = [0u64; 15];
    // SAFETY: `io_uring_params` is 120 bytes, which is the size of `parameters`.
    Errno::result(unsafe { libc::syscall(libc::SYS_io_uring_setup, 1, parameters.as_mut_ptr()) }).map(drop)
}

/// Adds a filter to this thread that allows every call but `calls`, which get `action`. With `listen`, gives its listener.
pub fn add_filter(calls: &[c_long], action: u32, listen: bool) -> nix::Result<Option<std::os::fd::OwnedFd>> {
    let step = |code: u32, jf: u8, k: u32| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for &number in calls {
        steps.push(step(libc::BPF_JMP | libc::BPF_JEQ, 1, number as u32));
        steps.push(step(libc::BPF_RET, 0, action));
    }
    steps.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let flags = if listen { libc::SECCOMP_FILTER_FLAG_NEW_LISTENER } else { 0 };
    nix::sys::prctl::set_no_new_privs()?;
    // SAFETY: `program` points at `len` live instructions, which the kernel copies.
    let fd = unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
    let fd = Errno::result(fd)?;
    // SAFETY: with `NEW_LISTENER` the result is a new descriptor, which nothing else owns.
    Ok(listen.then(|| unsafe { std::os::fd::FromRawFd::from_raw_fd(fd as i32) }))
}

/// Takes one notified call. If `allow(thread, number, arguments)` says so, the kernel goes on with it and reads its
/// arguments afresh, which is the mistake that the race tests must be able to catch.
pub fn check_then_continue(
    listener: BorrowedFd,
    allow: impl FnOnce(Pid, c_long, [u64; 6]) -> bool,
) -> nix::Result<()> {
    let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
    let mut call = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
    // SAFETY: this request fills in one `seccomp_notif`.
    Errno::result(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) })?;
    let (error, flags) = match allow(Pid::from_raw(call.pid as i32), call.data.nr.into(), call.data.args) {
        true => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
        false => (-libc::EACCES, 0),
    };
    let answer = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags };
    // SAFETY: this request reads one `seccomp_notif_resp`.
    Errno::result(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &answer) })
        .map(drop)
}
