//! The proxy, credentials, and the objects that name, request and MCP rules match.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::syntax::host::covers_ordinary_address;
use crate::{Kind, Layers, Role, Rule, Settings, Verb};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proxy {
    /// `proxy inspect`, as against `proxy on`. Ask [`Proxy::inspects`] about a name.
    pub inspect: bool,
    pub ports: Vec<u16>,
    /// A name or an IPv4 address, and a port.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upstream: Option<(String, u16)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub passthrough: Vec<String>,
    /// If there are any, all other names are passed through. A profile's API key brings this about.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub only: Vec<String>,
    /// The hosts of a profile's API keys. They always get made-up addresses, which no numeric rule leads past the proxy.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub keyed: Vec<String>,
}

impl Proxy {
    /// The lines that ask for it, safe to print. What a profile has inspected needs none.
    pub fn lines(&self) -> Vec<String> {
        let ports = Vec::from_iter(self.ports.iter().map(u16::to_string)).join(" ");
        let mode = if self.inspect && self.only.is_empty() { "inspect" } else { "on" };
        let upstream = self.upstream.iter().map(|(host, port)| format!("upstream http://{host}:{port}"));
        let passed = self.passthrough.iter().map(|name| format!("passthrough host {name}"));
        let lines = [mode.into(), format!("ports {ports}")].into_iter().chain(upstream).chain(passed);
        lines.map(|line| format!("proxy {}", crate::printable(line.as_bytes()))).collect()
    }

    /// Whether requests to this name are read and decided, and not only the connection.
    pub fn inspects(&self, name: &str) -> bool {
        let lists = |names: &[String]| names.iter().any(|listed| listed == name);
        self.inspect && !lists(&self.passthrough) && (self.only.is_empty() || lists(&self.only))
    }
}

/// A secret that the agent knows only by a placeholder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    pub name: String,
    pub store: Store,
    /// As written. The value then goes only to MCP calls at that URL: see [`crate::server_url`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub audience: Option<String>,
    /// The value need not be a JWT for its audience.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub opaque: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Store {
    File(PathBuf),
    Vault {
        path: String,
        field: String,
    },
    /// An ARN, and perhaps `#FIELD`.
    AwsSm(String),
    /// A variable of the caller's. The agent's variable of that name holds the placeholder.
    Env(String),
}

impl Credential {
    /// The agent's variables that hold the placeholder.
    pub fn variables(&self) -> Vec<String> {
        let mut names = vec![format!("VAREK_CRED_{}", self.name.to_ascii_uppercase())];
        if let Store::Env(name) = &self.store {
            names.push(name.clone());
        }
        names
    }
}

/// What [`crate::Question::Request`] takes. `target` is the path and query, as sent.
pub fn request_object(method: &str, scheme: &str, host: &str, port: u16, target: &str) -> String {
    format!("{method} {scheme}://{host}:{port}{target}")
}

/// Stands for the method of a client's answer to its MCP server. JSON-RPC reserves names that start with `rpc.`.
pub const MCP_RESPONSE: &str = "rpc.response";

/// What [`crate::Question::Mcp`] takes. `url` is a rule's [`crate::Options::url`]; a call without a name has "".
/// A `#` within a part is escaped, or a name could pass for the end of its method.
pub fn mcp_object(url: &str, method: &str, name: &str) -> String {
    format!("{url}#{}#{}", method.replace('#', "%23"), name.replace('#', "%23"))
}

/// Whether only a numeric rule can reach the address: this host, link-local, multicast and metadata services.
pub fn is_special(address: IpAddr) -> bool {
    // Alibaba's, Azure's and Oracle's metadata services lie outside link-local space.
    let special = |v4: Ipv4Addr| {
        matches!(
            v4.octets(),
            [0 | 127 | 224.., ..]
                | [169, 254, ..]
                | [100, 100, 100, 200]
                | [168, 63, 129, 16]
                | [192, 0, 0, 192]
        )
    };
    match address.to_canonical() {
        IpAddr::V4(v4) => special(v4),
        IpAddr::V6(v6) => match v6.segments() {
            [0, 0, 0, 0, 0, 0, ..] | [0xfe80..=0xfebf | 0xff00.., ..] => true,
            // AWS's, Google's and Oracle's.
            [0xfd00, 0xec2, ..]
            | [0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254]
            | [0xfd00, 0xc1, 0, 0, 0, 0, 0xa9fe, 0xa9fe] => true,
            [0x64, 0xff9b, 0, 0, 0, 0, ..] | [0x64, 0xff9b, 1, ..] => special((v6.to_bits() as u32).into()),
            _ => false,
        },
    }
}

impl Layers {
    /// Every layer's rules, in order.
    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.0.iter().flat_map(|layer| &layer.rules)
    }

    /// The exact names of all name rules, denied ones too. They may repeat.
    pub fn exact_names(&self) -> impl Iterator<Item = &str> {
        self.rules().filter_map(Rule::exact_name)
    }

    /// The denied names that stand ahead of a numeric allow. While one's addresses are unknown, it would let them by.
    pub fn names_denied_ahead_of_numbers(&self) -> Vec<&str> {
        let opens = |rule: &Rule| {
            rule.kind == Kind::Address
                && rule.may_allow()
                && rule.patterns.iter().any(covers_ordinary_address)
        };
        let ahead =
            self.0.iter().map(|layer| (layer.role, layer.rules.iter().rposition(opens), &layer.rules));
        if ahead.clone().any(|(role, last, _)| role == Role::Policy && last.is_none()) {
            return Vec::new();
        }
        let rules = ahead.flat_map(|(_, last, rules)| &rules[..last.unwrap_or(0)]);
        let denies = rules.filter(|rule| rule.verb == Verb::Deny && !rule.patterns.is_empty());
        denies.filter_map(Rule::exact_name).collect()
    }

    /// The URLs at which a POST is an MCP call. They may repeat.
    pub fn mcp_urls(&self) -> impl Iterator<Item = &str> {
        self.rules().filter_map(|rule| rule.options.url.as_deref())
    }

    /// Whether a name can change a verdict here, so that the run needs the resolver, and the proxy if it has one.
    pub fn need_egress(&self, settings: &Settings) -> bool {
        let own = self.0.iter().filter(|layer| layer.role == Role::Policy).flat_map(|layer| &layer.rules);
        let mut allows = own.filter(|rule| rule.may_allow() && !rule.patterns.is_empty());
        allows.any(|rule| matches!(rule.kind, Kind::Name | Kind::Address))
            && (settings.proxy.is_some() || self.rules().any(|rule| rule.options.host.is_some()))
    }
}
