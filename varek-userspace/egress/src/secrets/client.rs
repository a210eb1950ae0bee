//! One HTTP exchange with a store. Redirects are not followed, so a token goes nowhere else.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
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
use zeroize::Zeroizing;

use crate::names::Lookup;
use crate::tls::Trust;
use crate::{Failure, Stream};

const PATIENCE: Duration = Duration::from_secs(15);
const MAX_REPLY: usize = 1 << 20;

pub struct Client {
    pub authority: String,
    /// The URL's path, without a final slash.
    pub base: String,
    host: String,
    port: u16,
    tls: Option<TlsConnector>,
    lookup: Arc<Lookup>,
}

impl Client {
    /// A store that holds secrets: `https`, or `http` on this host's loopback.
    pub fn secure(url: &str, bundle: Option<&Path>, lookup: Arc<Lookup>) -> Result<Self, Failure> {
        let client = Self::new(url, bundle, lookup)?;
        let local = client.host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
        if client.tls.is_none() && !local {
            return Err(format!("{url} must use https, or a loopback address").into());
        }
        Ok(client)
    }

    pub fn new(url: &str, bundle: Option<&Path>, lookup: Arc<Lookup>) -> Result<Self, Failure> {
        let malformed = || format!("{url} is not an http or https URL");
        let uri: Uri = url.parse().map_err(|_| malformed())?;
        let (tls, default_port) = match uri.scheme_str() {
            Some("https") => (Some(Trust::load(bundle)?.connector), 443),
            Some("http") => (None, 80),
            _ => return Err(malformed().into()),
        };
        let authority = uri.authority().ok_or_else(malformed)?;
        Ok(Self {
            authority: authority.to_string(),
            base: uri.path().trim_end_matches('/').into(),
            host: authority.host().trim_matches(['[', ']']).to_lowercase(),
            port: authority.port_u16().unwrap_or(default_port),
            tls,
            lookup,
        })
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
        let found = self.lookup.find(&self.host).await?.addresses;
        let addresses: Vec<_> =
            found.into_iter().map(|address| SocketAddr::new(address, self.port)).collect();
        let socket = TcpStream::connect(&addresses[..]).await?;
        let stream: Box<dyn Stream> = match &self.tls {
            Some(tls) => Box::new(tls.connect(self.host.clone().try_into()?, socket).await?),
            None => Box::new(socket),
        };
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        let reply = async move {
            let (head, body) = sender.send_request(request).await?.into_parts();
            let body = Limited::new(body, MAX_REPLY).collect().await?.to_bytes();
            Ok(Reply { status: head.status, body: Zeroizing::new(body.into()) })
        };
        tokio::join!(reply, connection).0
    }
}

pub struct Reply {
    pub status: StatusCode,
    pub body: Zeroizing<Vec<u8>>,
}

impl Reply {
    /// The parser's message could quote a secret, so it is not passed on.
    pub fn json<T: serde::de::DeserializeOwned>(&self) -> Result<T, Failure> {
        serde_json::from_slice(&self.body)
            .map_err(|_| "the store's reply is not what its API describes".into())
    }
}
