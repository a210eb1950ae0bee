//! Connections, addressed sends and listeners.

use aya_ebpf::btf_maps::lpm_trie;
use aya_ebpf::macros::lsm;
use aya_ebpf::programs::LsmContext;
use varek_common::Action;
use varek_common::address::{Endpoint, KEY_LEN};
use varek_common::event::{ADDRESS, Outcome};
use varek_common::kernel::Field;
use varek_common::named::{self, Key};
use varek_common::run::{Ticket, mode};
use varek_common::table::Rights;

use super::pointer;
use crate::cache::Place;
use crate::estate::under_every_name;
use crate::kernel::{Kernel, Path, Raw, Typed};
use crate::machine::Step;
use crate::maps::ADDRESSES;
use crate::object::Object;
use crate::run::{Answer, PASS, REFUSE, Run, confine};
use crate::subjects::is_kin;
use crate::table::{Entry, FROM_NO_ADDRESS, Piece};

const AF_UNSPEC: u16 = 0;
const AF_UNIX: u16 = 1;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;
const AF_NETLINK: u16 = 16;
const SOCK_STREAM: u16 = 1;
/// Marks each message of a `sendmmsg` but the last.
const MSG_BATCH: u32 = 0x4_0000;

#[lsm(hook = "socket_connect")]
fn socket_connect(context: LsmContext) -> Answer {
    confine(|run| {
        let Some(sock) = sock(&context, 0) else { return REFUSE };
        let address = pointer(&context, 1).raw();
        // To `connect`, this family means a disconnect.
        if !reaches_outside(run, sock) || address.read::<u16>() == AF_UNSPEC {
            return PASS;
        }
        decide(run, Action::Connect, destination(sock, address, context.arg(2)))
    })
}

#[lsm(hook = "socket_sendmsg")]
fn socket_sendmsg(context: LsmContext) -> Answer {
    confine(|run| {
        let message = pointer(&context, 1);
        let (address, control_len) =
            (Raw(message.get(Field::MessageName)), message.get(Field::MessageControlLen));
        // The warden shuts a revoked run's sockets, but can miss one that is in transit between two processes.
        let is_revoked = run.has(mode::REVOKED);
        if address.0 == 0 && control_len == 0 && !is_revoked {
            return PASS;
        }
        let Some(sock) = sock(&context, 0) else { return REFUSE };
        if !reaches_outside(run, sock) {
            return PASS;
        }
        if is_revoked || names_a_route(message.get(Field::MessageControl), control_len) != 0 {
            return decide(run, Action::Send, None);
        }
        if address.0 == 0 {
            return PASS;
        }
        // The kernel shows no hook a message with the address of the one before, whatever route it names.
        let is_last = message.get::<u32>(Field::MessageFlags) & MSG_BATCH == 0;
        decide(
            run,
            Action::Send,
            destination(sock, address, message.get(Field::MessageNameLen)).filter(|_| is_last),
        )
    })
}

/// Whether the kernel's copy of some control messages may hold a source route, which would send the packet somewhere
/// other than the address that was decided. seccomp refuses the same as socket options.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn names_a_route(control: u64, len: u64) -> u32 {
    const HEADER: u64 = 16;
    const MAX_MESSAGES: u64 = 64;
    /// Level and type: `IP_RETOPTS`, `IPV6_2292RTHDR` and `IPV6_RTHDR`.
    const ROUTES: [u64; 3] = [7 << 32, 5 << 32 | 41, 57 << 32 | 41];
    struct Scan {
        at: u64,
        end: u64,
    }
    impl Step for Scan {
        #[inline(always)]
        fn step(&mut self, _: u64) -> bool {
            let [len, kind] = Raw(self.at).read::<[u64; 2]>();
            let is_route = kind == ROUTES[0] || kind == ROUTES[1] || kind == ROUTES[2];
            let is_harmless =
                self.at + HEADER <= self.end && (HEADER..=self.end - self.at).contains(&len) && !is_route;
            if is_harmless {
                self.at += len.next_multiple_of(8);
            }
            is_harmless
        }
    }
    let mut scan = Scan { at: control, end: control + len };
    scan.repeat(MAX_MESSAGES);
    (scan.at + HEADER <= scan.end).into()
}

#[lsm(hook = "socket_bind")]
fn socket_bind(context: LsmContext) -> Answer {
    confine(|run| {
        let Some(sock) = sock(&context, 0) else { return REFUSE };
        if !reaches_outside(run, sock) {
            return PASS;
        }
        match endpoint(sock, pointer(&context, 1).raw(), context.arg(2)) {
            // Any address and any port is what connecting would bind anyway.
            Some(local) if local.port == 0 && local.is_unspecified() => PASS,
            Some(local) => decide(run, Action::Bind, Some(local)),
            // Apart, or the compiler spills the endpoint that is not there, which the verifier refuses.
            None => run.conclude_at(Action::Bind, 0, Place::NONE, Outcome::Unresolved),
        }
    })
}

/// An unbound socket gets a port only after this, and is decided as port 0.
#[lsm(hook = "socket_listen")]
fn socket_listen(context: LsmContext) -> Answer {
    confine(|run| {
        let Some(sock) = sock(&context, 0) else { return REFUSE };
        if !reaches_outside(run, sock) {
            return PASS;
        }
        let port = sock.get(Field::SockPort);
        let local = match sock.get::<u16>(Field::SockFamily) {
            AF_INET => Some(Endpoint::v4(sock.raw().get(Field::SockAddress4), port)),
            AF_INET6 => Some(Endpoint { address: sock.raw().get(Field::SockAddress6), port }),
            _ => None,
        };
        decide(run, Action::Bind, local)
    })
}

/// The `struct sock` of the `struct socket` that is this argument.
#[inline(always)]
fn sock(context: &LsmContext, index: usize) -> Option<Typed> {
    pointer(context, index).follow(Field::SocketSock).present()
}

#[inline(always)]
fn reaches_outside(run: Run, sock: Typed) -> bool {
    let own_namespace =
        || Typed::current_task().follow(Field::TaskNsproxy).follow(Field::NsproxyNet).address();
    let is_own = run.has(mode::PRIVATE_NETWORK) && sock.follow(Field::SockNet).address() == own_namespace();
    !is_own && !matches!(sock.get::<u16>(Field::SockFamily), AF_UNIX | AF_NETLINK)
}

/// Reads the kernel's copy of a socket address, as the socket's protocol will.
#[inline(always)]
fn endpoint(sock: Typed, address: Raw, len: i32) -> Option<Endpoint> {
    let field = |offset| Raw(address.0 + offset);
    let port = u16::from_be(field(2).read());
    match (sock.get::<u16>(Field::SockFamily), address.read::<u16>()) {
        (AF_INET | AF_INET6, AF_INET | AF_UNSPEC) if len >= 16 => Some(Endpoint::v4(field(4).read(), port)),
        (AF_INET6, AF_INET6) if len >= 24 => Some(Endpoint { address: field(8).read(), port }),
        _ => None,
    }
}

/// `0.0.0.0` means the sender's own address. That is loopback's only where nothing can have chosen another.
#[inline(always)]
fn destination(sock: Typed, address: Raw, len: i32) -> Option<Endpoint> {
    let has_no_source = || {
        sock.get::<u16>(Field::SockType) == SOCK_STREAM
            && sock.get::<u32>(Field::SockDevice) == 0
            && sock.raw().get::<u32>(Field::SockAddress4) == 0
    };
    endpoint(sock, address, len)
        .filter(|it| !it.is_unspecified() || has_no_source())
        .map(Endpoint::as_destination)
}

#[inline(always)]
fn decide(run: Run, action: Action, endpoint: Option<Endpoint>) -> Answer {
    let mut object = Object::nowhere();
    let Some(Endpoint { address, port }) = endpoint else {
        return run.conclude(action, 0, &object, Outcome::Unresolved);
    };
    if action != Action::Bind && run.is_resolver(address, port) {
        return PASS;
    }
    let address = u128::from_le_bytes(address);
    (object.name[0], object.name[1], object.place) = (address as u64, (address >> 64) as u64, ADDRESS);
    let entry = address_entry(run.ticket.0, object.name[0], object.name[1], port.into(), action);
    object.name[2] = entry.naming().into();
    let outcome = if entry.allows() { Outcome::Satisfied } else { Outcome::NotSatisfied };
    run.conclude(action, port.into(), &object, outcome)
}

/// Names decide a connect to an address that they hold. They can keep a send from it, but cannot allow one.
#[inline(always)]
fn address_entry(ticket: u64, low: u64, high: u64, port: u32, action: Action) -> named::Entry {
    let (entry, right) = match action {
        Action::Bind => (named::Entry::UNNAMED, Rights::LISTEN),
        _ => (named::Entry(named_entry(ticket, low, high, port)), Rights::CONNECT),
    };
    if entry != named::Entry::UNNAMED && (action == Action::Connect || !entry.allows()) {
        return entry;
    }
    let is_allowed = Rights(address_rights(ticket, low, high, port)).include(right);
    named::Entry::new(if is_allowed { entry.naming() } else { 0 }, is_allowed)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn named_entry(ticket: u64, low: u64, high: u64, port: u32) -> u32 {
    type TrieKey = lpm_trie::Key<[u32; 7]>;
    const _: () = assert!(size_of::<TrieKey>() == size_of::<Key>());
    let entry = || {
        let addresses = ADDRESSES.get(Ticket(ticket).berth())?;
        // SAFETY: the two keys have one size and no padding, and any bytes make a valid one.
        let find = |key: Key| addresses.get(unsafe { &*(&raw const key).cast::<TrieKey>() }).copied();
        let book = find(Key::ticket(Ticket(ticket)))?;
        find(Key::ports(book, joined(low, high, port), u16::BITS))
    };
    entry().unwrap_or(named::Entry::UNNAMED.0)
}

/// Global functions take only numbers.
#[inline(always)]
fn joined(low: u64, high: u64, port: u32) -> Endpoint {
    Endpoint { address: (u128::from(high) << 64 | u128::from(low)).to_le_bytes(), port: port as u16 }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn address_rights(ticket: u64, low: u64, high: u64, port: u32) -> u32 {
    let key = joined(low, high, port).key_words();
    let piece = [key[0], key[1], key[2], key[3], key[4], 0];
    const _: () = assert!(size_of::<Piece>() == 6 * 8);
    Entry::after(Ticket(ticket), FROM_NO_ADDRESS, piece.as_ptr().cast(), KEY_LEN as u64, 0).rights().0
}

#[lsm(hook = "unix_stream_connect")]
fn unix_stream_connect(context: LsmContext) -> Answer {
    confine(|run| decide_peer(run, Action::Connect, pointer(&context, 1)))
}

/// Runs for a datagram socket's `connect` too, so a send to the connected peer has been decided.
#[lsm(hook = "unix_may_send")]
fn unix_may_send(context: LsmContext) -> Answer {
    confine(|run| {
        let (Some(sock), Some(peer)) = (sock(&context, 0), sock(&context, 1)) else { return REFUSE };
        let is_connected = sock.raw().follow(Field::UnixPeer) == peer.raw() && !run.has(mode::REVOKED);
        if is_connected { PASS } else { decide_peer(run, Action::Send, peer) }
    })
}

/// The peer's path is in its maker's mounts, so it is named by the run's.
#[inline(always)]
fn decide_peer(run: Run, action: Action, peer: Typed) -> Answer {
    let maker = peer.follow(Field::SockCgroup).follow(Field::CgroupNode).get::<u64>(Field::NodeId);
    if is_kin(run, maker) {
        return PASS;
    }
    let (outcome, place) = match Path::new(peer.raw().at(Field::UnixPath)).dentry {
        Raw(0) => (Outcome::Unresolved, Place::NONE),
        dentry => under_every_name(run, dentry, Rights::CONNECT),
    };
    run.conclude_at(action, 0, place, outcome)
}
