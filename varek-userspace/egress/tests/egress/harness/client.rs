//! HTTP/1.1 by hand, so that tests can send what no library would.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

#[expect(deprecated, reason = "the proxy uses ring too")]
pub fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

pub trait Duplex: Read + Write + Send {}

impl<S: Read + Write + Send> Duplex for S {}

pub type Wire = BufReader<Box<dyn Duplex>>;

/// A request or a reply.
#[derive(Clone, Debug, Default)]
pub struct Message {
    pub head: String,
    pub body: Vec<u8>,
}

impl Message {
    pub fn read_head(wire: &mut Wire) -> io::Result<Self> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            head += &line(wire)?;
        }
        Ok(Self { head, body: Vec::new() })
    }

    pub fn read_body(mut self, wire: &mut Wire) -> io::Result<Self> {
        if self.header("transfer-encoding").is_some() {
            while let chunk @ [_, ..] = &read_chunk(wire)?[..] {
                self.body.extend(chunk);
            }
        } else {
            self.body.resize(self.header("content-length").map_or(0, |length| length.parse().unwrap()), 0);
            wire.read_exact(&mut self.body)?;
        }
        Ok(self)
    }

    /// Of the first line: a request's method and target, or a reply's version and status.
    pub fn word(&self, place: usize) -> &str {
        self.head.split_whitespace().nth(place).unwrap()
    }

    pub fn status(&self) -> u16 {
        self.word(1).parse().unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let mut fields = self.head.lines().skip(1).filter_map(|line| line.split_once(':'));
        fields.find(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }
}

fn line(wire: &mut Wire) -> io::Result<String> {
    let mut line = String::new();
    wire.read_line(&mut line)?;
    if line.ends_with('\n') { Ok(line) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

pub fn read_chunk(wire: &mut Wire) -> io::Result<Vec<u8>> {
    let mut chunk = vec![0; usize::from_str_radix(line(wire)?.trim(), 16).unwrap()];
    wire.read_exact(&mut chunk)?;
    line(wire).map(|_| chunk)
}

pub struct Client {
    pub wire: Wire,
    /// What `Host` says.
    pub host: String,
}

impl Client {
    pub fn new(stream: impl Duplex + 'static, name: &str, port: u16) -> Self {
        Self { wire: BufReader::new(Box::new(stream)), host: format!("{name}:{port}") }
    }

    /// The handshake comes with the first request.
    pub fn secure(stream: TcpStream, name: &str, port: u16, authority: Vec<u8>) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add(authority.into()).unwrap();
        let builder = ClientConfig::builder_with_provider(provider());
        let config = builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        let tls = ClientConnection::new(
            Arc::new(config.with_no_client_auth()),
            name.to_owned().try_into().unwrap(),
        );
        Self::new(StreamOwned::new(tls.unwrap(), stream), name, port)
    }

    pub fn write(&mut self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        self.wire.get_mut().write_all(bytes.as_ref())?;
        self.wire.get_mut().flush()
    }

    pub fn reply(&mut self) -> io::Result<Message> {
        Message::read_head(&mut self.wire)?.read_body(&mut self.wire)
    }

    /// `HOST` stands for this client's own.
    pub fn raw(&mut self, text: &str) -> io::Result<Message> {
        self.write(text.replace("HOST", &self.host))?;
        self.reply()
    }

    /// `headers` are whole lines.
    pub fn request(&mut self, start: &str, headers: &str, body: &[u8]) -> Message {
        let length =
            if body.is_empty() { String::new() } else { format!("Content-Length: {}\r\n", body.len()) };
        let head = format!("{start} HTTP/1.1\r\nHost: {}\r\n{headers}{length}\r\n", self.host);
        self.write([head.as_bytes(), body].concat()).unwrap();
        self.reply().unwrap()
    }

    pub fn get(&mut self, target: &str) -> io::Result<Message> {
        self.raw(&format!("GET {target} HTTP/1.1\r\nHost: HOST\r\n\r\n"))
    }

    pub fn is_closed(&mut self) -> bool {
        match self.wire.read(&mut [0]) {
            Ok(length) => length == 0,
            Err(error) => error.kind() != io::ErrorKind::WouldBlock,
        }
    }
}
