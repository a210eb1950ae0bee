//! One HTTP exchange with a store or an issuer. Redirects are not followed, so a token goes nowhere else.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::header::HOST;
use hyper::http::request::Builder;
use hyper::{Request, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use varek_checker::Checker;
use varek_policy::{Question, Verdict, is_special};
use zeroize::Zeroizing;

use crate::names::Lookup;
use crate::{Failure, Stream, tunnel};

const PATIENCE: Duration = Duration::from_secs(15);
const MAX_REPLY: usize = 1 << 20;

/// How a server is reached.
#[derive(Clone)]
pub struct Way {
    lookup: Arc<Lookup>,
    pub upstream: Option<(String, u16)>,
    /// Whether it may be on loopback, or at another address that only a numeric rule would reach.
    pub reaches_special: bool,
    /// If the policy or a server chose the host, these must allow it.
    pub ceilings: Option<Arc<Checker>>,
}

impl Way {
    pub fn new(lookup: Arc<Lookup>) -> Self {
        Self { lookup, upstream: None, reaches_special: true, ceilings: None }
    }
}

pub struct Client {
    pub authority: String,
    /// The URL's path, without a final slash.
    pub base: String,
    host: String,
    port: u16,
    tls: Option<TlsConnector>,
    way: Way,
}

impl Client {
    /// `trust` is called only for `https`. No message repeats the URL, which could hold a password.
    pub fn new(
        url: &str,
        trust: impl FnOnce() -> Result<TlsConnector, Failure>,
        way: Way,
    ) -> Result<Self, Failure> {
        const MALFORMED: &str =
            "the server's address must be an http or https URL, with no user and no query";
        let uri: Uri = url.parse().map_err(|_| MALFORMED)?;
        let authority = uri.authority().filter(|_| uri.query().is_none()).ok_or(MALFORMED)?;
        let (tls, default_port) = match uri.scheme_str() {
            Some("https") => (Some(trust()?), 443),
            Some("http") => (None, 80),
            _ => return Err(MALFORMED.into()),
        };
        let port = match authority.as_str().strip_prefix(authority.host()) {
            Some("") => default_port,
            _ => authority.port_u16().filter(|_| !authority.as_str().contains('@')).ok_or(MALFORMED)?,
        };
        Ok(Self {
            authority: authority.to_string(),
            base: uri.path().trim_end_matches('/').into(),
            host: authority.host().trim_matches(['[', ']']).to_lowercase(),
            port,
            tls,
            way,
        })
    }

    /// Whether nobody on the network can read what is sent: it is `https`, or stays on this host's loopback.
    pub fn is_private(&self) -> bool {
        self.tls.is_some() || self.host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    }

    pub fn request(&self, method: &str, path: &str) -> Builder {
        Request::builder().method(method).uri(format!("{}{path}", self.base)).header(HOST, &self.authority)
    }

    pub async fn send(&self, request: Builder, body: String) -> Result<Reply, Failure> {
        let request = request.header("content-length", body.len()).body(Full::new(Bytes::from(body)))?;
        match tokio::time::timeout(PATIENCE, self.exchange(request)).await {
            Ok(reply) => reply.map_err(|error| format!("cannot reach {}: {error}", self.authority).into()),
            Err(_) => Err(format!("{} did not answer in {} s", self.authority, PATIENCE.as_secs()).into()),
        }
    }

    async fn exchange(&self, request: Request<Full<Bytes>>) -> Result<Reply, Failure> {
        let socket = self.connect().await?;
        let is_from_special = self.way.upstream.is_none() && is_special(socket.peer_addr()?.ip());
        let stream: Box<dyn Stream> = match &self.tls {
            Some(tls) => Box::new(tls.connect(self.host.clone().try_into()?, socket).await?),
            None => Box::new(socket),
        };
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        let reply = async move {
            let (head, body) = sender.send_request(request).await?.into_parts();
            let body = Limited::new(body, MAX_REPLY).collect().await?.to_bytes();
            Ok(Reply { status: head.status, body: Zeroizing::new(body.into()), is_from_special })
        };
        tokio::join!(reply, connection).0
    }

    async fn connect(&self) -> Result<TcpStream, Failure> {
        const FORBIDDEN: &str = "a ceiling does not allow it";
        let Way { lookup, upstream, reaches_special, .. } = &self.way;
        if upstream.is_some() && !self.is_beneath_ceilings(self.host.parse().ok()) {
            return Err(FORBIDDEN.into());
        }
        let (host, port) = upstream.as_ref().map_or((&self.host, self.port), |(host, port)| (host, *port));
        let mut found = lookup.find(host).await?.addresses;
        if found.is_empty() {
            return Err(format!("{host} has no address").into());
        }
        found.retain(|address| *reaches_special || upstream.is_some() || !is_special(*address));
        let is_special_number = !reaches_special && self.host.parse().is_ok_and(is_special);
        if found.is_empty() || is_special_number {
            return Err("it is at a loopback, link-local or metadata address".into());
        }
        found.retain(|&address| upstream.is_some() || self.is_beneath_ceilings(Some(address)));
        if found.is_empty() {
            return Err(FORBIDDEN.into());
        }
        let addresses = Vec::from_iter(found.into_iter().map(|address| SocketAddr::new(address, port)));
        let socket = TcpStream::connect(&addresses[..]).await?;
        let name = if self.host.contains(':') { format!("[{}]", self.host) } else { self.host.clone() };
        Ok(match upstream {
            Some(_) => tunnel::open(socket, &format!("{name}:{}", self.port)).await?,
            None => socket,
        })
    }

    /// Behind an upstream proxy a name has no address.
    fn is_beneath_ceilings(&self, address: Option<IpAddr>) -> bool {
        let names = std::slice::from_ref(&self.host);
        let question = match address {
            Some(address) => Question::Dial { address: SocketAddr::new(address, self.port), names },
            None => Question::Host { name: &self.host, port: self.port },
        };
        self.way.ceilings.as_ref().is_none_or(|ceilings| ceilings.verdict(&question) == Verdict::Satisfied)
    }
}

pub struct Reply {
    pub status: StatusCode,
    pub body: Zeroizing<Vec<u8>>,
    pub is_from_special: bool,
}

impl Reply {
    /// The parser's message could quote a secret, so it is not passed on.
    pub fn json<T: serde::de::DeserializeOwned>(&self) -> Result<T, Failure> {
        serde_json::from_slice(&self.body)
            .map_err(|_| "the store's reply is not what its API describes".into())
    }
}
