//! The options of `varek run` that concern its resolver, proxy and credentials.

use std::io;
use std::net::{AddrParseError, IpAddr, SocketAddr};
use std::path::{PathBuf, absolute};

#[derive(clap::Args)]
#[group(skip)]
pub struct Flags {
    /// Resolve the policy's host names at this server instead of as the host does
    #[arg(long, value_name = "ADDR[:PORT]", value_parser = name_server)]
    dns_server: Option<SocketAddr>,
    /// Verify inspected servers against these authorities instead of the host's
    #[arg(long, value_name = "FILE")]
    trust_bundle: Option<PathBuf>,
    /// Read the settings of Vault and AWS from here instead of /etc/varek/secrets.conf
    #[arg(long, value_name = "FILE")]
    secrets_conf: Option<PathBuf>,
}

impl Flags {
    pub fn resolve(self) -> io::Result<varek_egress::Options> {
        Ok(varek_egress::Options {
            dns_server: self.dns_server,
            trust_bundle: self.trust_bundle.map(absolute).transpose()?,
            secrets_conf: self.secrets_conf.map(absolute).transpose()?,
            ..Default::default()
        })
    }
}

pub fn name_server(text: &str) -> Result<SocketAddr, AddrParseError> {
    text.parse::<IpAddr>().map(|address| (address, 53).into()).or_else(|_| text.parse())
}
