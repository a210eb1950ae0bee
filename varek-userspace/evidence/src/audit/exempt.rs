//! The closed list of allows that need no rule, and what each must look like.

use std::net::SocketAddr;

use varek_common::{Action, flags};
use varek_policy::{Kind, Network, Question, Verdict};

use super::allows::Rules;
use crate::{DecisionRecord, Event, Inherited, Policy, Reason};

/// A script and the interpreters beneath it, as deep as the kernel nests them.
const FIRST_LAUNCH_DEPTH: u32 = 6;

/// Files that the C implementation generates for the agent.
const VIEWS: [&[u8]; 4] = [b"/etc/hosts", b"/etc/resolv.conf", b"/etc/nsswitch.conf", b"/etc/host.conf"];
const DNS_STUB: &[u8] = b"127.53.53.53:53";

#[derive(Clone, Copy, Default)]
enum FirstLaunch {
    #[default]
    Awaited,
    Under {
        pid: u32,
        depth: u32,
    },
    Over,
}

pub struct Exemptions {
    own_format: bool,
    inherited: Vec<Inherited>,
    network: Network,
    /// The ports on which the proxy decides.
    pub proxied: Vec<u16>,
    /// For the mediator and the kernel, whose records may overtake each other.
    first_launch: [FirstLaunch; 2],
    /// Both must begin with the same program.
    first_program: Option<Vec<u8>>,
}

impl Exemptions {
    pub fn new(start: &Event, policy: &Policy) -> Self {
        Self {
            own_format: start.fields.get("varek_format").is_some(),
            inherited: serde_json::from_value(start.fields["inherited"].clone()).unwrap_or_default(),
            network: policy.settings.network,
            proxied: Vec::new(),
            first_launch: Default::default(),
            first_program: None,
        }
    }

    pub fn first_launch(&mut self, record: &DecisionRecord) -> Result<(), &'static str> {
        let state = &mut self.first_launch[usize::from(record.via == "kernel")];
        // A launch that failed ran nothing, and the search of `PATH` goes on.
        if self.own_format
            && record.errno != 0
            && !matches!(state, FirstLaunch::Over)
            && record.action == Action::Exec.name()
        {
            return Ok(());
        }
        let program = self.first_program.get_or_insert_with(|| record.resolved.to_vec());
        *state = match *state {
            _ if record.known_action() != Some(Action::Exec) || record.count != 1 => FirstLaunch::Over,
            _ if !self.own_format && record.seq != 0 => FirstLaunch::Over,
            FirstLaunch::Awaited if *program == *record.resolved => {
                FirstLaunch::Under { pid: record.pid, depth: 1 }
            }
            FirstLaunch::Under { pid, depth } if pid == record.pid && depth < FIRST_LAUNCH_DEPTH => {
                FirstLaunch::Under { pid, depth: depth + 1 }
            }
            _ => FirstLaunch::Over,
        };
        if matches!(state, FirstLaunch::Over) { Err("it is not the run's first launch") } else { Ok(()) }
    }

    /// Any other call shows that the first program is running, except the kernel's own opens while it launches.
    pub fn other_call(&mut self, record: &DecisionRecord) {
        let by_kernel = record.via == "kernel";
        let own = &mut self.first_launch[usize::from(by_kernel)];
        if matches!(own, FirstLaunch::Under { .. }) && !(by_kernel && record.action == Action::Open.name()) {
            *own = FirstLaunch::Over;
        }
    }

    pub fn check(&self, record: &DecisionRecord, rules: &Rules) -> Result<(), &'static str> {
        let (object, on_file) = (record.object(), record.action.starts_with("file."));
        let only_reads = record.flags & flags::WRITING == 0;
        let nameless =
            on_file && !record.resolved.starts_with(b"/") && record.known_action() != Some(Action::Map);
        let (fits, problem) = match (Reason::from_name(&record.reason), self.own_format) {
            (Some(Reason::BootstrapExecAllow), own_format) => {
                let launch = Question::Exec { path: object, argv: &record.argv, first: true };
                (
                    !own_format || rules.checker.verdict(&launch) == Verdict::Satisfied,
                    "a layer refuses this launch",
                )
            }
            (Some(Reason::InheritedDescriptor), true) => {
                (nameless || self.was_inherited(record), "the run inherited no such access to it")
            }
            (Some(Reason::NamelessObject), true) => (nameless, "it is not a use of a nameless object"),
            (Some(Reason::OwnSocket), true) => {
                (self.is_own_socket(record), "it is not one of the run's own sockets")
            }
            (None, false) if record.reason == "metadata_ancestor" => {
                let looks = record.known_action().map_or(record.action == "file.chdir", Action::is_lookup);
                (
                    looks && only_reads && is_ancestor(object, rules),
                    "it is not a lookup above an allowed path",
                )
            }
            (Some(Reason::ProxyHandoff), own_format) => {
                let is_proxied = |to: SocketAddr| !own_format || self.proxied.contains(&to.port());
                let to = str::from_utf8(object).ok().and_then(|text| text.parse().ok());
                (
                    record.known_action() == Some(Action::Connect) && to.is_some_and(is_proxied),
                    "its port is not proxied",
                )
            }
            (Some(Reason::DnsStub), _) => (!on_file && object == DNS_STUB, "it is not the resolver"),
            (None, false) if record.reason.ends_with("_view") => {
                (on_file && only_reads && VIEWS.contains(&object), "it is not a read of a generated file")
            }
            _ => (false, "its reason is not one that allows a call"),
        };
        if fits { Ok(()) } else { Err(problem) }
    }

    fn was_inherited(&self, record: &DecisionRecord) -> bool {
        let (read, write) = match record.known_action() {
            Some(Action::Open) => {
                let mode = record.flags & flags::ACCESS_MODE;
                (mode != flags::WRONLY, mode != 0 || record.flags & flags::TRUNC != 0)
            }
            Some(Action::Truncate | Action::Chmod | Action::Chown | Action::Utime | Action::WriteXattr) => {
                (false, true)
            }
            Some(action) if action.is_lookup() => (false, false),
            _ => return false,
        };
        let path = String::from_utf8_lossy(&record.resolved);
        let held = || self.inherited.iter().filter(|held| held.path == path);
        held().next().is_some()
            && (!read || held().any(|held| held.read))
            && (!write || held().any(|held| held.write))
    }

    fn is_own_socket(&self, record: &DecisionRecord) -> bool {
        let local = |address: SocketAddr| {
            let ip = address.ip().to_canonical();
            self.network == Network::Private && (ip.is_loopback() || ip.is_unspecified())
        };
        match record.question() {
            Some(Question::Connect(address) | Question::Listen(address)) => local(address),
            _ => record.action.starts_with("net.") && record.resolved.starts_with(b"unix:"),
        }
    }
}

fn is_ancestor(folder: &[u8], rules: &Rules) -> bool {
    let leads_to = |start: &[u8]| {
        start.strip_prefix(folder).is_some_and(|rest| folder == b"/" || rest.starts_with(b"/"))
    };
    rules.checker.verdict(&Question::Open { path: folder, flags: 0 }) != Verdict::Unsatisfied
        && rules.layers.0.iter().all(|layer| Rules::literal_starts(&layer.rules, Kind::Path).any(leads_to))
}
