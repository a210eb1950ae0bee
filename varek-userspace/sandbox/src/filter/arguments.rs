//! The cases of the calls whose treatment depends on their arguments. The first case that holds decides.

use libc::{
    AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, IPPROTO_UDP, MSG_FASTOPEN,
    PROT_EXEC, SOCK_DGRAM, SOCK_STREAM,
};
use varek_checker::filter::Treatment::{Allow, Refuse, Route};
use varek_checker::filter::{Case, Class, Test, Treatment, Word};

pub const FORBID: Treatment = Refuse(libc::EPERM);

pub const fn masked(argument: u8, mask: u32, value: u32) -> Test {
    Test { word: Word::Low(argument), mask, value, equal: true }
}

const fn is(argument: u8, value: i32) -> Test {
    masked(argument, u32::MAX, value as u32)
}

const fn not(test: Test) -> Test {
    Test { equal: !test.equal, ..test }
}

pub const fn has_any(argument: u8, bits: i32) -> Test {
    not(masked(argument, bits as u32, 0))
}

pub const MMAP: &[Case] =
    &[Case(&[has_any(2, PROT_EXEC), not(has_any(3, libc::MAP_ANONYMOUS))], Route(Class::Mapping))];
pub const MPROTECT: &[Case] = &[Case(&[has_any(2, PROT_EXEC)], Route(Class::Mapping))];

/// `READ_IMPLIES_EXEC` would make mappings executable unseen. All ones only asks for the current value.
pub const PERSONALITY: &[Case] = &[Case(&[has_any(0, libc::READ_IMPLIES_EXEC), not(is(0, -1))], FORBID)];

// Fast Open connects without `connect`.
pub const SENDMSG: &[Case] = &[Case(&[has_any(2, MSG_FASTOPEN)], FORBID)];
pub const SENDMMSG: &[Case] = &[Case(&[has_any(3, MSG_FASTOPEN)], FORBID)];
pub const SENDTO: &[Case] = &[
    Case(&[has_any(3, MSG_FASTOPEN)], FORBID),
    // No address.
    Case(&[is(4, 0), Test { word: Word::High(4), ..is(4, 0) }], Allow),
];

const fn socket_type(kind: i32) -> Test {
    masked(1, 0xf, kind as u32)
}

pub const SOCKETPAIR: &[Case] = &[Case(&[is(0, AF_UNIX)], Allow)];
pub const SOCKET: &[Case] = &[
    Case(&[is(0, AF_UNIX)], Allow),
    // For listing interfaces; changing them needs a capability.
    Case(&[is(0, AF_NETLINK), is(2, libc::NETLINK_ROUTE)], Allow),
    Case(&[not(is(0, AF_INET)), not(is(0, AF_INET6))], FORBID),
    Case(&[not(socket_type(SOCK_STREAM)), not(socket_type(SOCK_DGRAM))], FORBID),
    Case(&[is(2, 0)], Allow),
    Case(&[is(2, IPPROTO_TCP)], Allow),
    Case(&[is(2, IPPROTO_UDP)], Allow),
];

pub const SETSOCKOPT: &[Case] = &[
    // Source routes send a packet somewhere other than the address decided.
    Case(&[is(1, IPPROTO_IP), is(2, libc::IP_OPTIONS)], FORBID),
    Case(&[is(1, IPPROTO_IPV6), is(2, libc::IPV6_RTHDR)], FORBID),
    Case(&[is(1, IPPROTO_IPV6), is(2, libc::IPV6_2292RTHDR)], FORBID),
    Case(&[is(1, IPPROTO_IPV6), is(2, libc::IPV6_2292PKTOPTIONS)], FORBID),
    // A flow label can carry one too.
    Case(&[is(1, IPPROTO_IPV6), is(2, libc::IPV6_FLOWLABEL_MGR)], FORBID),
    // Leaves the connection to a later send, which carries an address of its own.
    Case(&[is(1, IPPROTO_TCP), is(2, libc::TCP_FASTOPEN_CONNECT)], FORBID),
];

const NEW_NAMESPACES: i32 = libc::CLONE_NEWNS
    | libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET;

pub const CLONE: &[Case] = &[Case(&[has_any(0, NEW_NAMESPACES | libc::CLONE_UNTRACED)], FORBID)];
/// In `clone`, the time namespace's bit is part of the exit signal.
pub const UNSHARE: &[Case] = &[Case(&[has_any(0, NEW_NAMESPACES | libc::CLONE_NEWTIME)], FORBID)];

/// A newer listener would get the calls meant for the mediator.
pub const SECCOMP: &[Case] = &[Case(&[has_any(1, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as i32)], FORBID)];

/// A file's owner is sent signals for it.
pub const FCNTL: &[Case] = &[
    Case(&[is(1, libc::F_SETOWN)], Route(Class::Signal)),
    Case(&[is(1, F_SETOWN_EX)], Route(Class::Signal)),
];
pub const ON_ITSELF: &[Case] = &[Case(&[is(0, 0)], Allow)];

const fn request(number: u32) -> Test {
    masked(1, u32::MAX, number)
}

/// The requests that a driver or file system defines under one type byte.
const fn family(kind: u8) -> Test {
    masked(1, 0xff00, (kind as u32) << 8)
}

pub const IOCTL: &[Case] = &[
    // Typing into a terminal, or taking over what it receives.
    Case(&[request(libc::TIOCSTI as u32)], FORBID),
    Case(&[request(libc::TIOCLINUX as u32)], FORBID),
    Case(&[request(libc::TIOCCONS as u32)], FORBID),
    Case(&[request(libc::TIOCSETD as u32)], FORBID),
    Case(&[family(b'T')], Allow),
    Case(&[request(FIOSETOWN)], Route(Class::Signal)),
    Case(&[request(SIOCSPGRP)], Route(Class::Signal)),
    // The console's keyboard, whose keys can be bound to any text. Its requests have no size or direction.
    Case(&[masked(1, 0xffff_ff00, (b'K' as u32) << 8)], FORBID),
    // File systems' requests that only read, or that need a descriptor open for writing.
    Case(&[request(libc::FS_IOC_GETFLAGS as u32)], Allow),
    Case(&[request(libc::FS_IOC_GETVERSION as u32)], Allow),
    Case(&[request(FS_IOC_FIEMAP)], Allow),
    Case(&[request(FS_IOC_FSGETXATTR)], Allow),
    Case(&[request(libc::FICLONE as u32)], Allow),
    Case(&[request(libc::FICLONERANGE as u32)], Allow),
    // Their others can set flags, seal files, or make and delete subvolumes through a read-only descriptor.
    Case(&[family(b'f')], FORBID), // generic, ext4, fscrypt, fs-verity
    Case(&[family(b'v')], FORBID), // inode generations
    Case(&[family(b'X')], FORBID), // XFS, and extended flags
    Case(&[family(b'r')], FORBID), // FAT, exFAT
    Case(&[family(b'o')], FORBID), // OCFS2
    Case(&[family(b'n')], FORBID), // NILFS
    Case(&[family(0x83)], FORBID), // ZFS
    Case(&[family(0x94)], FORBID), // Btrfs
    Case(&[family(0x97)], FORBID), // Ceph
    Case(&[family(0xbc)], FORBID), // bcachefs
    Case(&[family(0xcf)], FORBID), // SMB
    Case(&[family(0xf5)], FORBID), // F2FS
];

const F_SETOWN_EX: i32 = 15;
const FIOSETOWN: u32 = 0x8901;
const SIOCSPGRP: u32 = 0x8902;
const FS_IOC_FIEMAP: u32 = 0xc020_660b;
const FS_IOC_FSGETXATTR: u32 = 0x801c_581f;
