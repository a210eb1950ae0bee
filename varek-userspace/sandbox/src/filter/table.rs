//! What happens to each system call. One that is not listed gets `ENOSYS`.

use varek_checker::filter::Treatment::{Allow, Refuse, Route};
use varek_checker::filter::{Call, Class, OpenFlags, Treatment};
use varek_common::flags;

use super::arguments::{self, FORBID};

/// Callers fall back to an older call, which the filter can judge.
const ABSENT: Treatment = Refuse(libc::ENOSYS);

/// Rows of `[calls] (cases) => otherwise;`. A call that the libc crate does not name is given its number.
macro_rules! calls {
    ($([$($name:ident $(= $number:literal)?)*] $(($cases:expr))? => $otherwise:expr;)*) => {
        calls!(@rows $([$($name $(= $number)?)*] calls!(@cases $($cases)?), $otherwise;)*)
    };
    (@rows $([$($name:ident $(= $number:literal)?)*] $cases:expr, $otherwise:expr;)*) => {
        &[$($(Call {
            name: stringify!($name).split_at("SYS_".len()).1,
            number: calls!(@number $name $($number)?),
            cases: $cases,
            otherwise: $otherwise,
        },)*)*]
    };
    (@cases) => { &[] };
    (@cases $cases:expr) => { $cases };
    (@number $name:ident) => { libc::$name as u32 };
    (@number $name:ident $number:literal) => { $number };
}

pub const COMMON: &[Call] = calls! {
    // What a policy decides.
    [SYS_openat] => Route(Class::Open(OpenFlags::Argument(2)));
    [SYS_mkdirat SYS_mknodat SYS_unlinkat SYS_symlinkat SYS_linkat SYS_renameat2 SYS_truncate SYS_ftruncate
     SYS_fchmod SYS_fchmodat SYS_fchmodat2 SYS_fchown SYS_fchownat SYS_utimensat
     SYS_setxattr SYS_lsetxattr SYS_fsetxattr SYS_removexattr SYS_lremovexattr SYS_fremovexattr]
        => Route(Class::Change);
    [SYS_fstat SYS_newfstatat SYS_statx SYS_readlinkat SYS_inotify_add_watch
     SYS_getxattr SYS_lgetxattr SYS_fgetxattr SYS_listxattr SYS_llistxattr SYS_flistxattr]
        => Route(Class::Lookup);
    [SYS_faccessat SYS_faccessat2 SYS_statfs SYS_fstatfs] => Route(Class::Probe);
    [SYS_execve SYS_execveat] => Route(Class::Launch);
    [SYS_mmap] (arguments::MMAP) => Allow;
    [SYS_mprotect SYS_pkey_mprotect] (arguments::MPROTECT) => Allow;
    [SYS_connect] => Route(Class::Connect);
    [SYS_bind SYS_listen] => Route(Class::Bind);
    [SYS_sendto] (arguments::SENDTO) => Route(Class::Send);
    [SYS_sendmsg] (arguments::SENDMSG) => Route(Class::Send);
    [SYS_sendmmsg] (arguments::SENDMMSG) => Route(Class::Send);
    [SYS_kill SYS_tkill SYS_tgkill SYS_rt_sigqueueinfo SYS_rt_tgsigqueueinfo SYS_pidfd_send_signal]
        => Route(Class::Signal);
    [SYS_fcntl] (arguments::FCNTL) => Allow;
    [SYS_prlimit64] (arguments::ON_ITSELF) => Route(Class::Signal);
    [SYS_ptrace] => Route(Class::Trace);

    // Safe with some arguments.
    [SYS_socket] (arguments::SOCKET) => FORBID;
    [SYS_socketpair] (arguments::SOCKETPAIR) => FORBID;
    [SYS_setsockopt] (arguments::SETSOCKOPT) => Allow;
    [SYS_ioctl] (arguments::IOCTL) => Allow;
    [SYS_clone] (arguments::CLONE) => Allow;
    [SYS_unshare] (arguments::UNSHARE) => Allow;
    [SYS_seccomp] (arguments::SECCOMP) => Allow;
    [SYS_personality] (arguments::PERSONALITY) => Allow;

    // Descriptors already held. Changing folder confers no access.
    [SYS_read SYS_write SYS_readv SYS_writev SYS_pread64 SYS_pwrite64 SYS_preadv SYS_pwritev SYS_preadv2
     SYS_pwritev2 SYS_lseek SYS_close SYS_close_range SYS_dup SYS_dup3 SYS_flock SYS_getdents64
     SYS_sendfile SYS_splice SYS_tee SYS_vmsplice SYS_copy_file_range SYS_fallocate SYS_fadvise64 SYS_readahead
     SYS_fsync SYS_fdatasync SYS_sync SYS_syncfs SYS_chdir SYS_fchdir SYS_getcwd SYS_umask
     SYS_io_setup SYS_io_destroy SYS_io_submit SYS_io_cancel SYS_io_getevents
     SYS_accept SYS_accept4 SYS_recvfrom SYS_recvmsg SYS_recvmmsg SYS_shutdown SYS_getsockname SYS_getpeername
     SYS_getsockopt] => Allow;
    // Nameless objects, and waiting.
    [SYS_pipe2 SYS_memfd_create SYS_eventfd2 SYS_signalfd4 SYS_inotify_init1 SYS_inotify_rm_watch
     SYS_epoll_create1 SYS_epoll_ctl SYS_epoll_pwait SYS_epoll_pwait2 SYS_ppoll SYS_pselect6
     SYS_futex SYS_futex_waitv SYS_set_robust_list SYS_get_robust_list SYS_restart_syscall] => Allow;
    // Memory.
    [SYS_brk SYS_munmap SYS_mremap SYS_madvise SYS_msync SYS_mincore SYS_mseal SYS_membarrier SYS_mlock
     SYS_mlock2 SYS_munlock SYS_mlockall SYS_munlockall SYS_pkey_alloc SYS_pkey_free SYS_mbind SYS_get_mempolicy
     SYS_set_mempolicy SYS_set_mempolicy_home_node SYS_migrate_pages SYS_move_pages] => Allow;
    // Processes and signals, which the PID namespace and the run's own process group contain.
    [SYS_exit SYS_exit_group SYS_wait4 SYS_waitid SYS_getpid SYS_getppid SYS_gettid SYS_set_tid_address SYS_rseq
     SYS_getpgid SYS_setpgid SYS_getsid SYS_setsid SYS_prctl SYS_getrusage SYS_times SYS_getcpu
     SYS_pidfd_open SYS_process_mrelease SYS_sigaltstack
     SYS_rt_sigaction SYS_rt_sigprocmask SYS_rt_sigreturn SYS_rt_sigpending SYS_rt_sigsuspend
     SYS_rt_sigtimedwait
     SYS_sched_yield SYS_sched_getaffinity SYS_sched_setaffinity SYS_sched_getattr SYS_sched_setattr
     SYS_sched_getparam SYS_sched_setparam SYS_sched_getscheduler SYS_sched_setscheduler
     SYS_sched_get_priority_max SYS_sched_get_priority_min SYS_sched_rr_get_interval
     SYS_getpriority SYS_setpriority SYS_ioprio_get SYS_ioprio_set] => Allow;
    // Identity: without capabilities these can only give rights up.
    [SYS_getuid SYS_geteuid SYS_getresuid SYS_getgid SYS_getegid SYS_getresgid SYS_getgroups SYS_capget
     SYS_setuid SYS_setreuid SYS_setresuid SYS_setfsuid SYS_setgid SYS_setregid SYS_setresgid SYS_setfsgid
     SYS_setgroups SYS_capset SYS_landlock_create_ruleset SYS_landlock_add_rule SYS_landlock_restrict_self]
        => Allow;
    // Time and facts about the machine. Adjusting a clock needs a capability; reading its drift does not.
    [SYS_clock_gettime SYS_clock_getres SYS_clock_nanosleep SYS_nanosleep SYS_gettimeofday SYS_adjtimex
     SYS_clock_adjtime SYS_getitimer SYS_setitimer SYS_timer_create SYS_timer_delete SYS_timer_gettime
     SYS_timer_settime SYS_timer_getoverrun SYS_timerfd_create SYS_timerfd_gettime SYS_timerfd_settime
     SYS_uname SYS_sysinfo SYS_getrandom] => Allow;
    // The run's own IPC namespace.
    [SYS_shmget SYS_shmat SYS_shmdt SYS_shmctl SYS_semget SYS_semop SYS_semtimedop SYS_semctl
     SYS_msgget SYS_msgsnd SYS_msgrcv SYS_msgctl
     SYS_mq_open SYS_mq_unlink SYS_mq_timedsend SYS_mq_timedreceive SYS_mq_notify SYS_mq_getsetattr] => Allow;

    // These keep their arguments in memory, or do their work where the filter does not run.
    [SYS_openat2 SYS_clone3 SYS_io_uring_setup SYS_io_uring_enter SYS_io_uring_register SYS_remap_file_pages]
        => ABSENT;
    // Other processes' memory and descriptors.
    [SYS_process_vm_readv SYS_process_vm_writev SYS_process_madvise SYS_pidfd_getfd SYS_kcmp] => FORBID;
    // Changing what a path means, or reaching a file without one.
    [SYS_mount SYS_umount2 SYS_pivot_root SYS_chroot SYS_setns SYS_open_tree SYS_move_mount SYS_mount_setattr
     SYS_fsopen SYS_fsconfig SYS_fsmount SYS_fspick SYS_name_to_handle_at SYS_open_by_handle_at
     SYS_fanotify_init SYS_fanotify_mark] => FORBID;
    // The kernel and the machine.
    [SYS_bpf SYS_perf_event_open SYS_userfaultfd SYS_add_key SYS_request_key SYS_keyctl SYS_syslog SYS_acct
     SYS_init_module SYS_finit_module SYS_delete_module SYS_kexec_load SYS_kexec_file_load SYS_reboot SYS_swapon
     SYS_swapoff SYS_quotactl SYS_quotactl_fd SYS_settimeofday SYS_clock_settime SYS_sethostname
     SYS_setdomainname SYS_vhangup] => FORBID;
};

/// Recent calls, numbered alike on every architecture.
pub const UNNAMED: &[Call] = calls! {
    [SYS_futex_wake = 454 SYS_futex_wait = 455 SYS_futex_requeue = 456 SYS_map_shadow_stack = 453] => Allow;
    [SYS_setxattrat = 463 SYS_getxattrat = 464 SYS_listxattrat = 465 SYS_removexattrat = 466
     SYS_file_getattr = 468 SYS_file_setattr = 469] => ABSENT;
    [SYS_open_tree_attr = 467] => FORBID;
};

#[cfg(target_arch = "x86_64")]
pub const ARCHITECTURE: u32 = 0xc000_003e;

#[cfg(target_arch = "x86_64")]
pub const NATIVE: &[Call] = calls! {
    [SYS_open] => Route(Class::Open(OpenFlags::Argument(1)));
    [SYS_creat] => Route(Class::Open(OpenFlags::Fixed(flags::WRONLY | flags::CREAT | flags::TRUNC)));
    [SYS_mkdir SYS_mknod SYS_rmdir SYS_unlink SYS_symlink SYS_link SYS_rename SYS_renameat SYS_chmod SYS_chown
     SYS_lchown SYS_utime SYS_utimes SYS_futimesat] => Route(Class::Change);
    [SYS_stat SYS_lstat SYS_readlink] => Route(Class::Lookup);
    [SYS_access] => Route(Class::Probe);
    [SYS_fork SYS_vfork SYS_arch_prctl SYS_getpgrp SYS_getrlimit SYS_setrlimit SYS_alarm SYS_pause SYS_time
     SYS_dup2 SYS_pipe SYS_getdents SYS_sync_file_range SYS_poll SYS_select SYS_epoll_create SYS_epoll_wait
     SYS_eventfd SYS_signalfd SYS_inotify_init SYS_io_pgetevents = 333] => Allow;
    [SYS_iopl SYS_ioperm SYS_modify_ldt] => FORBID;
};

#[cfg(target_arch = "aarch64")]
pub const ARCHITECTURE: u32 = 0xc000_00b7;

#[cfg(target_arch = "aarch64")]
pub const NATIVE: &[Call] = calls! {
    [SYS_renameat = 38] => Route(Class::Change);
    [SYS_sync_file_range = 84 SYS_getrlimit = 163 SYS_setrlimit = 164 SYS_io_pgetevents = 292] => Allow;
};

/// Respells a placement's open flags, which are x86-64's. arm64 orders four of them differently.
pub fn native_open_flags(word: u32) -> u32 {
    const ON_ARM64: [(u32, u32); 4] = [
        (flags::DIRECTORY, 0x4000),
        (flags::NOFOLLOW, 0x8000),
        (flags::DIRECT, 0x1_0000),
        (flags::LARGEFILE, 0x2_0000),
    ];
    if cfg!(target_arch = "x86_64") {
        return word;
    }
    ON_ARM64
        .iter()
        .fold(word, |native, &(from, to)| if word & from == 0 { native & !to } else { native | to })
}
