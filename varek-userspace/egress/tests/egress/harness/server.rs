//! A server that logs every byte that reaches it.

use std::io::{self, BufReader, Read, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::{Duplex, Message, Wire, listen, provider};

/// Signs the servers' certificates. The proxy is told to trust it.
pub static AUTHORITY: LazyLock<CertifiedIssuer<KeyPair>> = LazyLock::new(new_authority);

pub fn new_authority() -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Test authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap())
        .unwrap()
}

pub fn every_name() -> CertificateParams {
    CertificateParams::new(["api.test", "other.test", "evil.test", "*.wild.test"].map(String::from)).unwrap()
}

pub fn identity(params: CertificateParams, issuer: &CertifiedIssuer<KeyPair>) -> Option<Arc<ServerConfig>> {
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let chain = vec![params.signed_by(&key, issuer).unwrap().der().clone()];
    let builder = ServerConfig::builder_with_provider(provider());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    Some(builder.with_single_cert(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into())).unwrap().into())
}

pub fn trusted() -> Option<Arc<ServerConfig>> {
    identity(every_name(), &AUTHORITY)
}

pub struct Server {
    pub port: u16,
    log: Arc<Log>,
}

#[derive(Default)]
struct Log {
    connections: AtomicUsize,
    /// After decryption.
    bytes: Mutex<Vec<u8>>,
    requests: Mutex<Vec<Message>>,
}

struct Logged(Box<dyn Duplex>, Arc<Log>);

impl Read for Logged {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.bytes.lock().unwrap().extend(&buffer[..length]);
        Ok(length)
    }
}

impl Write for Logged {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

pub fn say(wire: &mut Wire, bytes: impl AsRef<[u8]>) -> io::Result<()> {
    wire.get_mut().write_all(bytes.as_ref())?;
    wire.get_mut().flush()
}

pub fn respond(wire: &mut Wire, status: u16, body: impl AsRef<[u8]>) -> io::Result<()> {
    let head = format!("HTTP/1.1 {status} Status\r\nContent-Length: {}\r\n\r\n", body.as_ref().len());
    say(wire, [head.as_bytes(), body.as_ref()].concat())
}

/// Sends back the request's body, or `ok`.
pub fn echo(request: &Message, wire: &mut Wire) -> io::Result<()> {
    respond(wire, 200, if request.body.is_empty() { b"ok" } else { &request.body[..] })
}

impl Server {
    pub fn https() -> Self {
        Self::start(trusted(), echo)
    }

    pub fn http() -> Self {
        Self::start(None, echo)
    }

    /// An error from `answer` closes the connection.
    pub fn start(
        tls: Option<Arc<ServerConfig>>,
        answer: impl Fn(&Message, &mut Wire) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let (listener, answer) = (listen("127.0.0.1:0"), Arc::new(answer));
        let server = Self { port: listener.local_addr().unwrap().port(), log: Arc::default() };
        let log = server.log.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                log.connections.fetch_add(1, Ordering::SeqCst);
                stream.set_nodelay(true).unwrap();
                let stream: Box<dyn Duplex> = match tls.clone() {
                    Some(tls) => Box::new(StreamOwned::new(ServerConnection::new(tls).unwrap(), stream)),
                    None => Box::new(stream),
                };
                let (log, answer) = (log.clone(), answer.clone());
                std::thread::spawn(move || -> io::Result<()> {
                    let mut wire: Wire = BufReader::new(Box::new(Logged(stream, log.clone())));
                    loop {
                        let request = Message::read_head(&mut wire)?.read_body(&mut wire)?;
                        log.requests.lock().unwrap().push(request.clone());
                        answer(&request, &mut wire)?;
                    }
                });
            }
        });
        server
    }

    pub fn connections(&self) -> usize {
        self.log.connections.load(Ordering::SeqCst)
    }

    pub fn received(&self) -> String {
        String::from_utf8_lossy(&self.log.bytes.lock().unwrap()).into()
    }

    /// Those that arrived whole.
    pub fn requests(&self) -> Vec<Message> {
        self.log.requests.lock().unwrap().clone()
    }

    /// Asserts that these requests' heads are all that arrived, and that they had no bodies.
    #[track_caller]
    pub fn received_only(&self, targets: &[&str]) {
        let requests = self.requests();
        assert_eq!(requests.iter().map(|request| request.word(1)).collect::<Vec<_>>(), targets);
        assert_eq!(self.received(), requests.iter().map(|request| &*request.head).collect::<String>());
    }
}
