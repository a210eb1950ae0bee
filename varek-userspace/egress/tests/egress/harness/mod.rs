//! Plays the warden.

mod client;
mod dns;
mod server;

use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tempfile::TempDir;
use varek_egress::{Caller, Config, Decision, Egress, Event, Limits, Options, Ready, Sockets, Subject};
use varek_policy::{Effective, Places};

pub use self::client::*;
pub use self::dns::Dns;
pub use self::server::*;

pub const PATIENCE: Duration = Duration::from_secs(20);
pub const AGENT: Caller = Caller { pid: 42, subject: 0, tag: 7 };

/// What a run starts from.
pub struct Setup {
    pub folder: TempDir,
    pub dns: Dns,
    pub limits: Limits,
    pub variables: Vec<(&'static str, String)>,
    pub ceiling: Option<String>,
    pub dry_run: bool,
    pub user_token: Option<String>,
}

pub struct Run {
    pub egress: Egress,
    pub ready: Ready,
    pub proxy: SocketAddr,
    pub stub: SocketAddr,
    /// While it is set, recording fails.
    pub disk_full: Arc<Mutex<bool>>,
    events: Arc<Mutex<Vec<Event>>>,
    pub setup: Setup,
}

impl Setup {
    /// `api.test`, `other.test` and `evil.test` are at 127.0.0.1.
    pub fn new() -> Self {
        let dns = Dns::start();
        ["api.test", "other.test", "evil.test"].iter().for_each(|name| dns.set(name, &["127.0.0.1"]));
        let (folder, limits) = (tempfile::tempdir().unwrap(), Limits::default());
        Self { folder, dns, limits, variables: Vec::new(), ceiling: None, dry_run: false, user_token: None }
    }

    pub fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.folder.path().join(name);
        std::fs::write(&path, text).unwrap();
        path
    }

    fn assemble(&self, policy: &str) -> Effective {
        let [state, workspace] = ["state", "work"].map(|name| self.folder.path().join(name));
        std::fs::create_dir_all(&workspace).unwrap();
        let request = varek_policy::Request {
            policy: Some(self.write("policy", &format!("require warden 1.35\n{policy}"))),
            ceiling: self.ceiling.as_ref().map(|text| self.write("ceiling", text)),
            profiles: vec!["none".into()],
            dry_run: self.dry_run,
            home: self.folder.path().join("home"),
            places: Places::beneath(&state, &state),
            workspace,
            ..Default::default()
        };
        varek_policy::assemble(&request).unwrap_or_else(|error| panic!("{error}"))
    }

    pub fn subjects(&self, policy: &str) -> Vec<Subject> {
        let effective = self.assemble(policy);
        let subject = |layers: &varek_policy::Layers| match &effective.shadow {
            Some(shadow) => Subject { layers: (**shadow).clone(), enforced: Some(layers.clone()) },
            None => Subject { layers: layers.clone(), enforced: None },
        };
        effective.subjects().map(|(_, layers)| subject(layers)).collect()
    }

    pub fn try_start(self, policy: &str) -> Result<Run, String> {
        let conf = self.folder.path().join("secrets.conf");
        let options = Options {
            dns_server: Some(self.dns.address),
            trust_bundle: Some(self.write("bundle.pem", &AUTHORITY.pem())),
            secrets_conf: Some(if conf.exists() { conf } else { self.write("secrets.conf", "") }),
            user_token_sha256: self.user_token.as_deref().map(varek_identity::token_sha256),
            limits: self.limits,
        };
        let config =
            Config { subjects: self.subjects(policy), settings: self.assemble(policy).settings, options };
        let mut command = Command::new(env!("CARGO_BIN_EXE_egress-under-test"));
        command.env_clear().envs(self.variables.clone());
        let (egress, ready, reports) = Egress::start(command, config).map_err(|error| error.to_string())?;

        let (events, disk_full) = (Arc::<Mutex<Vec<_>>>::default(), Arc::<Mutex<bool>>::default());
        let (kept, full) = (events.clone(), disk_full.clone());
        std::thread::spawn(move || {
            reports.pump(|event| {
                if *full.lock().unwrap() {
                    return Err(std::io::ErrorKind::StorageFull.into());
                }
                kept.lock().unwrap().push(event);
                Ok(())
            })
        });
        let (socket, listener) = (UdpSocket::bind("127.0.0.1:0").unwrap(), listen("127.0.0.1:0"));
        let (stub, proxy) = (socket.local_addr().unwrap(), listener.local_addr().unwrap());
        egress
            .serve(Sockets { stub: socket, proxy: listener, diag: varek_sys::diag::socket().unwrap() })
            .unwrap();
        Ok(Run { egress, ready, proxy, stub, disk_full, events, setup: self })
    }

    pub fn start(self, policy: &str) -> Run {
        self.try_start(policy).unwrap()
    }
}

pub fn listen(address: &str) -> TcpListener {
    let listener = TcpListener::bind(address).unwrap();
    nix::sys::socket::listen(&listener, nix::sys::socket::Backlog::MAXCONN).unwrap();
    listener
}

/// A policy in `mode` that reaches `api.test` on these servers' ports, with `PORT` in `more` for the first.
pub fn policy(mode: &str, servers: &[&Server], more: &str) -> String {
    let mut text = format!("proxy {mode}\nproxy ports");
    servers.iter().for_each(|server| text += &format!(" {}", server.port));
    text += &format!("\n{}\n", more.replace("PORT", &servers[0].port.to_string()));
    for Server { port, .. } in servers {
        text += &format!("allow host api.test:{port}\nallow host 127.0.0.1:{port}\n");
    }
    text
}

pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

impl Run {
    /// As the mediator would hand over a connect to a synthetic address.
    pub fn connect_as(&self, caller: Caller, port: u16) -> TcpStream {
        let stream = TcpStream::connect(self.proxy).unwrap();
        self.egress.register(stream.as_fd(), ([198, 18, 0, 1], port).into(), caller).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        stream
    }

    pub fn plain(&self, server: &Server) -> Client {
        Client::new(self.connect_as(AGENT, server.port), "api.test", server.port)
    }

    /// Trusts the run's authority alone, so it succeeds only where the proxy inspects.
    pub fn inspected(&self, name: &str, server: &Server) -> Client {
        let authority = self.ready.authority.as_ref().unwrap().certificate_der.clone();
        Client::secure(self.connect_as(AGENT, server.port), name, server.port, authority)
    }

    /// Trusts the servers' authority alone, so it succeeds only where the proxy does not inspect.
    pub fn end_to_end(&self, name: &str, server: &Server) -> Client {
        Client::secure(self.connect_as(AGENT, server.port), name, server.port, AUTHORITY.der().to_vec())
    }

    pub fn events(&self) -> Vec<Event> {
        self.events.lock().unwrap().clone()
    }

    /// Waits for an event, and forgets it.
    pub fn take(&self, wanted: impl Fn(&Event) -> bool) -> Event {
        eventually("an event", || {
            let mut events = self.events.lock().unwrap();
            let place = events.iter().position(&wanted)?;
            Some(events.remove(place))
        })
    }

    fn decision(&self, wanted: impl Fn(&Decision) -> bool) -> Decision {
        match self.take(|event| matches!(event, Event::Decision(decision) if wanted(decision))) {
            Event::Decision(decision) => *decision,
            _ => unreachable!(),
        }
    }

    pub fn allowed(&self, reason: &str) -> Decision {
        self.decision(|decision| decision.allowed && decision.reason == reason)
    }

    /// The oldest refusal that has not been taken, which must be for this reason.
    #[track_caller]
    pub fn refused(&self, reason: &str) -> Decision {
        let decision = self.decision(|decision| !decision.allowed);
        assert_eq!((&*decision.reason, &decision.certificate), (reason, &None), "{decision:?}");
        decision
    }

    pub fn placeholder(&self) -> &str {
        &self.ready.placeholders[0].text
    }
}
