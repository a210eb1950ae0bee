//! Carries the kube client's requests to the API server, as a service account.
//!
//! kube's own transport brings a YAML reader and a regular expression engine, whose tables every start of `varek`
//! would have to relocate.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper::header::{AUTHORIZATION, HOST};
use hyper::http::uri::Authority;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use kube::client::Body;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tower::BoxError;
use varek_egress::Trust;

use crate::Error;

pub struct Transport {
    server: Authority,
    account: PathBuf,
}

impl Transport {
    /// `server` is `HOST:PORT`; without it, the one that the kubelet tells every pod. `account` holds `token` and
    /// `ca.crt`.
    pub fn new(server: Option<&str>, account: &Path) -> Result<Self, Error> {
        let server = server.map(String::from).or_else(server_of_own_pod);
        let server = server.ok_or(Error::Client("the API server's HOST:PORT is not known".into()))?;
        let server = server.parse::<Authority>().ok().filter(|it| it.port().is_some());
        let server =
            server.ok_or(Error::Refused("write --api-server as HOST:PORT, with no scheme".into()))?;
        let transport = Self { server, account: account.into() };
        transport.credentials().map_err(|error| Error::Client(error.to_string()))?;
        Ok(transport)
    }

    /// On a connection of its own: containers start too seldom for one to stay fresh.
    pub async fn send(self: Arc<Self>, mut request: Request<Body>) -> Result<Response<Incoming>, BoxError> {
        let (trust, token) = self.credentials()?;
        request.headers_mut().insert(HOST, self.server.as_str().parse()?);
        request.headers_mut().insert(AUTHORIZATION, format!("Bearer {}", token.trim()).parse()?);
        let name = ServerName::try_from(self.server.host().trim_matches(['[', ']']).to_owned())?;
        let socket = TcpStream::connect(self.server.as_str()).await?;
        socket.set_nodelay(true)?;
        let (mut sender, connection) =
            http1::handshake(TokioIo::new(trust.connector.connect(name, socket).await?)).await?;
        tokio::spawn(connection);
        Ok(sender.send_request(request).await?)
    }

    /// Read each time, since the kubelet renews both.
    fn credentials(&self) -> Result<(Trust, String), BoxError> {
        let token = varek_policy::read_text(&self.account.join("token"))?;
        Ok((Trust::load(Some(&self.account.join("ca.crt")))?, String::from_utf8(token)?))
    }
}

fn server_of_own_pod() -> Option<String> {
    let [host, port] = ["HOST", "PORT"].map(|part| std::env::var(format!("KUBERNETES_SERVICE_{part}")).ok());
    host.zip(port).map(
        |(host, port)| if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") },
    )
}
