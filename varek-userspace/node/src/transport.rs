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
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tower::BoxError;
use varek_evidence::display_path;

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
        let server = server.and_then(|text| text.parse::<Authority>().ok()).filter(|it| it.port().is_some());
        let server = server.ok_or(Error::Client("the API server's HOST:PORT is not known".into()))?;
        let transport = Self { server, account: account.into() };
        transport.credentials().map_err(|error| Error::Client(error.to_string()))?;
        Ok(transport)
    }

    /// On a connection of its own: containers start too seldom for one to stay fresh.
    pub async fn send(self: Arc<Self>, mut request: Request<Body>) -> Result<Response<Incoming>, BoxError> {
        let (tls, token) = self.credentials()?;
        request.headers_mut().insert(HOST, self.server.as_str().parse()?);
        request.headers_mut().insert(AUTHORIZATION, format!("Bearer {}", token.trim()).parse()?);
        let name = ServerName::try_from(self.server.host().trim_matches(['[', ']']).to_owned())?;
        let socket = TcpStream::connect(self.server.as_str()).await?;
        socket.set_nodelay(true)?;
        let (mut sender, connection) =
            http1::handshake(TokioIo::new(tls.connect(name, socket).await?)).await?;
        tokio::spawn(connection);
        Ok(sender.send_request(request).await?)
    }

    /// Read each time, since the kubelet renews both.
    #[expect(deprecated, reason = "ring is the only provider built")]
    fn credentials(&self) -> Result<(TlsConnector, String), BoxError> {
        let read = |name| {
            let file = self.account.join(name);
            std::fs::read_to_string(&file)
                .map_err(|cause| format!("cannot read {}: {cause}", display_path(&file)))
        };
        let mut roots = RootCertStore::empty();
        for certificate in CertificateDer::pem_slice_iter(read("ca.crt")?.as_bytes()) {
            roots.add(certificate?)?;
        }
        let config = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
        Ok((Arc::new(config).into(), read("token")?))
    }
}

fn server_of_own_pod() -> Option<String> {
    let [host, port] = ["HOST", "PORT"].map(|part| std::env::var(format!("KUBERNETES_SERVICE_{part}")).ok());
    host.zip(port).map(
        |(host, port)| if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") },
    )
}
