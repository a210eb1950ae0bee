use libc::*;

use crate::{confined, printed, users};

#[test]
fn the_kernel_refuses_what_the_table_does() {
    let socket =
        |domain: i32, kind: i32, protocol: i32| vec![SYS_socket, domain.into(), kind.into(), protocol.into()];
    // A call that reaches the kernel on descriptor 99 fails with EBADF.
    let cases: [(Vec<i64>, i32); 26] = [
        (socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), 0),
        (socket(AF_INET, SOCK_DGRAM, IPPROTO_UDP), 0),
        (socket(AF_INET, SOCK_STREAM, IPPROTO_SCTP), EPERM),
        (socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE), 0),
        (socket(AF_NETLINK, SOCK_RAW, NETLINK_SOCK_DIAG), EPERM),
        (socket(AF_ALG, SOCK_SEQPACKET, 0), EPERM),
        (vec![SYS_unshare, CLONE_FILES.into()], 0),
        (vec![SYS_unshare, CLONE_NEWUSER.into()], EPERM),
        (vec![SYS_ioctl, 99, TCGETS as i64], EBADF),
        (vec![SYS_ioctl, 99, TIOCSTI as i64], EPERM),
        (vec![SYS_ioctl, 99, 1 << 32 | TIOCSTI as i64], EPERM),
        (vec![SYS_ioctl, 99, FS_IOC_GETFLAGS as i64], EBADF),
        (vec![SYS_ioctl, 99, FS_IOC_SETFLAGS as i64], EPERM),
        (vec![SYS_sendmsg, 99, 0, 0], EBADF),
        (vec![SYS_sendmsg, 99, 0, MSG_FASTOPEN.into()], EPERM),
        (vec![SYS_setsockopt, 99, IPPROTO_IP.into(), IP_TOS.into()], EBADF),
        (vec![SYS_setsockopt, 99, IPPROTO_IP.into(), IP_OPTIONS.into()], EPERM),
        (vec![SYS_setsockopt, 99, IPPROTO_IPV6.into(), IPV6_FLOWINFO_SEND.into()], EBADF),
        (vec![SYS_setsockopt, 99, IPPROTO_IPV6.into(), IPV6_FLOWLABEL_MGR.into()], EPERM),
        (vec![SYS_seccomp, 1, 0, 0], EFAULT),
        (vec![SYS_seccomp, 1, SECCOMP_FILTER_FLAG_NEW_LISTENER as i64, 0], EPERM),
        (vec![SYS_clone3, 0, 0], ENOSYS),
        (vec![SYS_openat2, 99, 0, 0, 0], ENOSYS),
        (vec![SYS_io_uring_setup, 0, 0], ENOSYS),
        (vec![SYS_getpid], 0),
        (vec![SYS_getpid | 0x4000_0000], ENOSYS),
    ];
    let mut script = String::new();
    for (call, _) in &cases {
        let words: Vec<_> = call.iter().map(i64::to_string).collect();
        script += &format!("print syscall({}) < 0 ? $! + 0 : 0, qq(\\n);", words.join(","));
    }
    for user in users() {
        let answers = printed(&mut confined(user, &[], &format!("perl -e '{script}'")));
        let answers: Vec<_> = cases
            .iter()
            .zip(answers.lines())
            .map(|((call, _), errno)| (call.clone(), errno.parse().unwrap()))
            .collect();
        assert_eq!(answers, cases);
    }
}
