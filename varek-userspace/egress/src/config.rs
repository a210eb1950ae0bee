//! What the warden and the egress process tell each other at the start.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use varek_policy::{Layers, Settings};

/// Where the stub resolver listens, inside the run.
pub const STUB: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 53, 53, 53)), 53);

/// The run's `/etc/hosts`. Every other name is asked of the stub, so that answers stay fresh.
pub const HOSTS: &str = "127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n";
pub const RESOLV_CONF: &str = "nameserver 127.53.53.53\noptions timeout:10 attempts:1\n";

/// Whether an address is of the kind that the stub makes up for proxied names: `198.18.0.0/15`.
pub fn is_synthetic(address: IpAddr) -> bool {
    matches!(address.to_canonical(), IpAddr::V4(v4) if matches!(v4.octets(), [198, 18 | 19, _, _]))
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Config {
    /// The agent first, then each confined sub-agent.
    pub subjects: Vec<Subject>,
    pub settings: Settings,
    pub options: Options,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Subject {
    pub layers: Layers,
    /// In a dry run, the layers that still hold: what they certify goes on, whatever `layers` say.
    pub enforced: Option<Layers>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Options {
    /// `--dns-server`: asked in place of the host's `/etc/hosts` and name servers.
    pub dns_server: Option<SocketAddr>,
    /// `--trust-bundle`: the authorities that servers are verified against, in place of the host's.
    pub trust_bundle: Option<PathBuf>,
    /// `--secrets-conf`, in place of [`SECRETS_CONF`].
    pub secrets_conf: Option<PathBuf>,
    /// Of the token given to `--on-behalf-of`, in hex. No MCP server is sent that token.
    pub user_token_sha256: Option<String>,
    pub limits: Limits,
}

pub const SECRETS_CONF: &str = "/etc/varek/secrets.conf";

/// What one run may ask of the proxy.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    /// Connections open at once.
    pub connections: usize,
    /// For a TLS handshake, and from the first byte of a request's head to its last.
    pub head: Duration,
    /// The longest pause within a request's body.
    pub stall: Duration,
    /// The longest wait for a request on a connection that speaks HTTP to the proxy.
    pub idle: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        let seconds = Duration::from_secs;
        Self { connections: 2048, head: seconds(20), stall: seconds(120), idle: seconds(300) }
    }
}

/// What the run needs before its first command starts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ready {
    pub placeholders: Vec<Placeholder>,
    /// Under `proxy inspect`.
    pub authority: Option<Authority>,
    /// Files that were read for secrets. The run must not start if the agent can open one.
    pub secret_files: Vec<PathBuf>,
    /// Bundles and settings that were trusted. The run must not start if the agent can write one.
    pub trusted_files: Vec<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Placeholder {
    pub credential: String,
    /// `VAREK_CRED_NAME`.
    pub variable: String,
    /// For a credential from `env:`, that variable. The agent gets the placeholder in it too, never the value.
    pub replaces: Option<String>,
    pub text: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Authority {
    pub certificate_pem: String,
    pub certificate_der: Vec<u8>,
    /// The run's certificate, and then the trust bundle, which passed-through hosts still need.
    pub bundle_pem: String,
}

/// Who made a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Caller {
    pub pid: u32,
    /// An index into [`Config::subjects`].
    pub subject: usize,
    /// The warden's own; it comes back unchanged.
    pub tag: u64,
}
