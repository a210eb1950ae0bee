//! A run's way out by name: the resolver, the proxy, and the credentials that the agent never holds.
//!
//! They live in a process of their own, [`main`]. The warden drives it through [`Egress`], which blocks and needs no
//! runtime.

mod config;
mod event;
mod handle;
mod names;
mod process;
mod proxy;
mod refusal;
mod resolutions;
mod rules;
mod secrets;
mod shared;
mod tls;
mod tunnel;
mod wire;

use std::io::{self, Read};
use std::net::SocketAddr;
use std::path::Path;

use ring::rand::{SecureRandom, SystemRandom};
use tokio::io::{AsyncRead, AsyncWrite};
use varek_policy::sha256_hex as sha256;
use varek_sys::lock;
use zeroize::Zeroizing;

pub use config::*;
pub use event::*;
pub use handle::{Egress, Error, Events, Sockets};
pub use names::lookup::{first_name_server, first_unanswered};
pub use process::main;
pub use resolutions::Resolutions;
pub use secrets::Fetcher;
pub use tls::Trust;

/// Ends as a sentence for the user.
type Failure = Box<dyn std::error::Error + Send + Sync>;

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// A small text file that may hold a secret, without its byte-order mark.
fn read_text(path: &Path) -> Result<Zeroizing<String>, Failure> {
    const LIMIT: u64 = 16 << 20;
    let read = || {
        let file = std::fs::File::open(path)?;
        // Growing would leave copies behind.
        let mut text = Zeroizing::new(String::with_capacity(file.metadata()?.len().min(LIMIT) as usize + 64));
        match file.take(LIMIT + 1).read_to_string(&mut text)? as u64 {
            ..=LIMIT => Ok(Zeroizing::new(text.trim_start_matches('\u{feff}').to_owned())),
            _ => Err(io::Error::other("it is over 16 MiB")),
        }
    };
    read().map_err(|error| format!("cannot read {}: {error}", varek_policy::printable_path(path)).into())
}

fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).map_err(|_| io::Error::other("the kernel gave no random bytes"))?;
    Ok(bytes)
}

fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}
