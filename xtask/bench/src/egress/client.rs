//! The side that fetches. It prints the nanoseconds that one unit of its traffic took.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::Instant;
use std::{fmt, thread};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use super::NAME;
use crate::figures::median;

const REPLY: usize = 1024;
const AT_ONCE: usize = 500;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Traffic {
    /// One request on an open connection, from a client that does nothing else
    KeptAlive,
    /// The same from curl
    KeptAliveCurl,
    /// A connection, a full handshake and one request
    NewConnection,
    /// A mebibyte of one long reply
    #[value(name = "bulk-per-mib")]
    Bulk,
    /// 500 connections made together, and a second request on each once all are open
    #[value(name = "500-at-once")]
    AtOnce,
}

impl Traffic {
    pub fn all() -> impl Iterator<Item = Self> {
        Self::value_variants().iter().copied()
    }

    pub fn name(self) -> String {
        format!("egress/{self}")
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// Where to connect; the server's name stays the same
    #[arg(long)]
    host: String,
    #[arg(long)]
    port: u16,
    #[arg(long, env = "SSL_CERT_FILE")]
    authority: PathBuf,
    #[arg(long)]
    quick: bool,
    traffic: Traffic,
}

#[expect(deprecated, reason = "VAREK's proxy uses ring too")]
pub fn provider() -> Arc<CryptoProvider> {
    use rustls::crypto::ring::{default_provider, kx_group};
    // Given P-384, a rustls server insists on it, which few real servers do.
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1];
    CryptoProvider { kx_groups, ..default_provider() }.into()
}

pub fn main(args: &Args) -> Result<()> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_file_iter(&args.authority)?.flatten());
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let mut config = builder.with_root_certificates(roots).with_no_client_auth();
    config.resumption = Resumption::disabled();
    let address = (&*args.host, args.port).to_socket_addrs()?.next().context("the name has no address")?;
    let server = Server { address, config: config.into() };
    let (mut warm, count) = (server.open()?, |full: usize| if args.quick { full / 4 } else { full });
    let cost = match args.traffic {
        Traffic::KeptAlive => typical(count(2000), || server.get(&mut warm, REPLY))?,
        Traffic::KeptAliveCurl => curl(args, address, count(2000))?,
        Traffic::NewConnection => typical(count(200), || server.open().map(drop))?,
        Traffic::Bulk => typical(1, || server.get(&mut warm, count(512) << 20))? / count(512) as f64,
        Traffic::AtOnce => typical(1, || server.at_once())?,
    };
    println!("{cost}");
    Ok(())
}

fn typical(count: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let timed = |_| {
        let started = Instant::now();
        work().map(|()| started.elapsed().as_nanos() as f64)
    };
    Ok(median(&(0..count).map(timed).collect::<Result<Vec<_>>>()?))
}

/// By curl's own clock, from the start of each transfer to its end.
fn curl(args: &Args, address: SocketAddr, count: usize) -> Result<f64> {
    let (mut curl, port) = (Command::new("curl"), args.port);
    curl.args(["--disable", "--silent", "--show-error", "--fail", "--fail-early", "--http1.1", "--cacert"]);
    curl.arg(&args.authority).args(["--resolve", &format!("{NAME}:{port}:{}", address.ip())]);
    // A fragment is not sent, so this is one URL many times.
    curl.args(["--write-out", "%{time_total}\n", &format!("https://{NAME}:{port}/{REPLY}#[1-{count}]")]);
    let output = curl.output().context("cannot start curl")?;
    ensure!(output.status.success(), "curl failed: {}", String::from_utf8_lossy(&output.stderr));
    let seconds = str::from_utf8(&output.stdout)?.lines().map(|line| line.trim_start_matches('\0').parse());
    Ok(median(&seconds.collect::<Result<Vec<f64>, _>>()?) * 1e9)
}

struct Server {
    address: SocketAddr,
    config: Arc<ClientConfig>,
}

type Wire = BufReader<StreamOwned<ClientConnection, TcpStream>>;

impl Server {
    /// A connection that has had its first reply.
    fn open(&self) -> Result<Wire> {
        let stream = TcpStream::connect(self.address)?;
        stream.set_nodelay(true)?;
        let tls = ClientConnection::new(self.config.clone(), NAME.try_into()?)?;
        let mut wire = BufReader::with_capacity(16 << 10, StreamOwned::new(tls, stream));
        self.get(&mut wire, REPLY).map(|()| wire)
    }

    fn get(&self, wire: &mut Wire, mut length: usize) -> Result<()> {
        let request =
            format!("GET /{length} HTTP/1.1\r\nHost: {NAME}:{}\r\nAccept: */*\r\n\r\n", self.address.port());
        wire.get_mut().write_all(request.as_bytes())?;
        let head = read_head(wire)?;
        ensure!(head.starts_with("HTTP/1.1 200 "), "the reply was {head:?}");
        while length > 0 {
            let arrived = wire.fill_buf()?.len().min(length);
            ensure!(arrived > 0, "the reply was cut short");
            wire.consume(arrived);
            length -= arrived;
        }
        Ok(())
    }

    fn at_once(&self) -> Result<()> {
        let wires = thread::scope(|scope| {
            let opening: Vec<_> = (0..AT_ONCE).map(|_| scope.spawn(|| self.open())).collect();
            opening
                .into_iter()
                .map(|thread| thread.join().ok().context("a client panicked")?)
                .collect::<Result<Vec<_>>>()
        });
        wires?.iter_mut().try_for_each(|wire| self.get(wire, REPLY))
    }
}

pub fn read_head(wire: &mut impl BufRead) -> Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        ensure!(wire.read_line(&mut head)? > 0, "the connection was closed");
    }
    Ok(head)
}
