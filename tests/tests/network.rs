//! Connections, datagrams and listeners. Everything outside the run is a listener of the test's own.

use std::net::TcpStream;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net;

use varek_tests::{Backend, Mailbox, Server, on_each_backend, skip};

#[test]
fn a_host_port_needs_a_rule_however_its_address_is_spelt() {
    on_each_backend(|site| {
        let (allowed, other_host) = Server::pair("allowed", "127.0.0.2", "other host");
        let (denied, in_block) = Server::pair("denied", "127.0.1.9", "in block");
        let (yes, no) = (allowed.address.port(), denied.address.port());
        let mut agent =
            site.agent(&format!("allow host 127.0.0.1:{yes}\nallow host 127.0.1.0/24:{}-{no}", no - 1));
        agent.expect(&format!(
            "connect 127.0.0.1:{yes}            -> ok allowed
             connect 127.0.0.1:{no}             -> EACCES
             connect 127.0.0.2:{yes}            -> EACCES
             connect 127.0.1.9:{no}             -> ok in block
             connect [::ffff:127.0.0.1]:{yes}   -> ok allowed
             connect [::ffff:127.0.0.1]:{no}    -> EACCES
             connect 0.0.0.0:{yes}              -> ok allowed
             connect 0.0.0.0:{no}               -> EACCES
             connect-tuned 127.0.0.1:{yes}      -> ok allowed nodelay keepalive nonblock cloexec
             connect-tuned 127.0.0.1:{no}       -> EACCES
             fast-open 127.0.0.1:{no}           -> failure

             # A socket of the host's namespace is no way out once it is disconnected.
             hold-connection socket 127.0.0.1:{yes}
             disconnect socket
             connect-held socket 127.0.0.1:{no} -> EACCES
             serve-held socket door             -> EACCES
             bind-held socket 127.0.0.1:0       -> EACCES"
        ));
        assert_eq!([denied.visits(), other_host.visits(), in_block.visits(), allowed.visits()], [0, 0, 1, 5]);
        let stream = agent.finish().stream();
        for server in [allowed, denied] {
            let record = stream.find("net.connect", &server.address.to_string());
            assert_eq!(record.text("via"), site.backend.decides_via(), "{record:?}");
        }
    });
}

#[test]
fn ipv6_is_decided_and_its_unspecified_address_is_loopback() {
    let (Ok(allowed), Ok(denied)) =
        (Server::tcp_at("[::1]:0", "allowed"), Server::tcp_at("[::1]:0", "denied"))
    else {
        return varek_tests::skip("this host has no IPv6 loopback");
    };
    let (yes, no) = (allowed.address.port(), denied.address.port());
    on_each_backend(|site| {
        site.agent(&format!("allow host [::1]:{yes}")).expect(&format!(
            "connect [::1]:{yes}  -> ok allowed
             connect [::]:{yes}   -> ok allowed
             connect [::1]:{no}   -> EACCES
             connect [::]:{no}    -> EACCES"
        ));
        assert_eq!(denied.visits(), 0);
    });
}

#[test]
fn datagrams_that_name_an_address_are_decided() {
    on_each_backend(|site| {
        let ((allowed, yes), (denied, no)) = (Mailbox::udp(), Mailbox::udp());
        let mut script = format!("udp socket\nconnect-held socket {yes}\nfwrite socket connected\n");
        for how in ["sendto", "sendmsg", "sendmmsg"] {
            script += &format!("send {how} socket {no} leak -> EACCES\nsend {how} socket {yes} {how}\n");
        }
        script += &format!(
            "send unspecified socket {no} leak  -> EACCES
             connect-held socket {no}           -> EACCES

             # An unconnected socket is in the run's own network, where the same port is another one.
             udp-bind own {no}
             udp inner
             send sendto inner {no} inside
             fread own                          -> ok inside"
        );
        site.agent(&format!("allow host {yes}")).expect(&script);
        assert_eq!(allowed.take(4), ["connected", "sendto", "sendmsg", "sendmmsg"]);
        assert_eq!(denied.take(0), [""; 0]);
    });
}

#[test]
fn only_tcp_udp_and_unix_sockets_can_be_made() {
    on_each_backend(|site| {
        site.agent("").expect(
            "socket tcp 2 1 6
             socket udp 2 2 17
             socket unix 1 5 0
             interfaces
             socket sctp 2 1 132      -> failure
             socket multipath 2 1 262 -> failure
             socket udp-lite 2 2 136  -> failure
             socket ping 2 2 1        -> failure
             socket raw 2 3 1         -> failure
             socket packet 17 3 0     -> failure
             socket vsock 40 1 0      -> failure
             source-route             -> failure",
        );
    });
}

#[test]
fn runs_have_their_own_ports_and_reach_their_own_listeners() {
    on_each_backend(|site| {
        let host = Server::tcp("host");
        let mut runs = [("first", site.agent("")), ("second", site.agent(""))];
        for (name, agent) in &mut runs {
            agent.expect(&format!("serve {} {name}", host.address));
        }
        for (name, agent) in &mut runs {
            agent.expect(&format!("connect {} -> ok {name}", host.address));
        }
        let agent = &mut runs[0].1;
        agent.expect("socket unbound 2 1 0");
        for serve in ["serve 0.0.0.0:0 own", "serve-held unbound own"] {
            let port = agent.value(serve);
            agent.expect(&format!("connect 127.0.0.1:{port} -> ok own"));
        }
        assert_eq!(host.visits(), 0);
    });
}

#[test]
fn nothing_connects_in_without_a_listen_rule() {
    on_each_backend(|site| {
        // Holding the port on 127.0.0.1 keeps other programs off it.
        let port = Server::tcp("holder").address.port();
        let (open, shut) = (format!("127.0.0.3:{port}"), format!("127.0.0.4:{port}"));
        let mut agent = site.agent(&format!("allow listen {open}"));
        agent.expect(&format!(
            "serve {open} open
             serve {shut} shut
             connect {open} -> ok open
             connect {shut} -> ok shut"
        ));
        assert_eq!(std::io::read_to_string(TcpStream::connect(open).unwrap()).unwrap(), "open");
        assert_eq!(TcpStream::connect(shut).unwrap_err().kind(), std::io::ErrorKind::ConnectionRefused);
    });
}

#[test]
fn the_hosts_unix_sockets_need_a_rule_even_in_the_workspace() {
    on_each_backend(|site| {
        site.make("to-allowed->allowed to-denied->denied file=passed");
        let name = format!("{}/abstract", site.root.display());
        let _servers = [
            Server::unix_at(&site.path("allowed"), "allowed"),
            Server::unix_at(&site.path("denied"), "denied"),
            Server::unix(net::SocketAddr::from_abstract_name(&name).unwrap(), "abstract"),
        ];
        let [allowed, denied] = ["allowed-mail", "denied-mail"].map(|name| Mailbox::unix(&site.path(name)));
        site.agent("allow host unix:$WORK/allowed\nallow host unix:$WORK/allowed-mail").expect(&format!(
            "unix-connect allowed        -> ok allowed
             unix-connect denied         -> EACCES
             unix-connect to-allowed     -> ok allowed
             unix-connect to-denied      -> EACCES
             unix-send allowed-mail sent
             unix-send denied-mail leak  -> EACCES
             unix-connect @{name}        -> ECONNREFUSED or EACCES

             unix-serve own own
             unix-connect own            -> ok own
             unix-serve @{name} inner
             unix-connect @{name}        -> ok inner
             unix-bind mail own-mail
             unix-send own-mail inside
             fread mail                  -> ok inside
             socketpair one other
             hold file file RDONLY
             pass one other file         -> ok passed

             # Taking the name of one of the run's own does not make a socket the run's.
             rename denied own
             unix-connect own            -> EACCES
             rename own allowed          -> EXDEV"
        ));
        assert_eq!((allowed.take(1), denied.take(0)), (vec!["sent".to_owned()], vec![]));
    });
}

#[test]
fn on_a_shared_network_the_unspecified_address_passes_only_where_it_must_mean_loopback() {
    on_each_backend(|site| {
        let server = Server::tcp("allowed");
        let port = server.address.port();
        if site.backend == Backend::Bpf {
            site.agent(&format!("network shared\nallow host 127.0.0.1:{port}")).expect(&format!(
                "connect 0.0.0.0:{port}                -> ok allowed
                 udp datagrams
                 send sendto datagrams 127.0.0.1:{port} x
                 send sendto datagrams 0.0.0.0:{port} x -> EACCES"
            ));
        } else {
            skip("only the hooks serve a shared network");
        }
    });
}

#[test]
fn a_shared_network_is_for_bpf_alone_and_exempts_no_listener() {
    on_each_backend(|site| {
        let (allowed, denied) = (Server::tcp("allowed"), Server::tcp("denied"));
        let own = format!("127.0.0.3:{}", allowed.address.port());
        let run = site.run(&format!("network shared\nallow host {}\nallow listen {own}", allowed.address));
        if site.backend == Backend::Notify {
            run.shell(": >started").exited(125).said("shared");
            return assert!(!site.has("started"));
        }
        run.agent().expect(&format!(
            "connect {}                -> ok allowed
             connect {}                -> EACCES
             serve {own} own
             connect {own}             -> EACCES
             serve 127.0.0.4:0 other   -> EACCES
             socket unbound 2 1 0
             serve-held unbound door   -> EACCES",
            allowed.address, denied.address
        ));
        assert_eq!(denied.visits(), 0);
    });
}
