//! The server at the far end, and the name server that says where it is.

use std::io::{BufReader, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, thread};

use anyhow::{Context, Result};
use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::{Record, RecordType};
use nix::sys::socket::{Backlog, listen};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::NAME;
use super::client::{provider, read_head};

const BLOCK: usize = 64 << 10;

pub struct Origin {
    pub port: u16,
    pub dns: SocketAddr,
    pub authority: PathBuf,
}

impl Origin {
    /// Writes its authority's certificate to that file.
    pub fn start(authority: PathBuf) -> Result<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "Benchmark authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let (issuer, key) = (
            CertifiedIssuer::self_signed(params, KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)?,
            KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?,
        );
        fs::write(&authority, issuer.pem())?;
        let leaf = CertificateParams::new([NAME, "127.0.0.1"].map(String::from))?.signed_by(&key, &issuer)?;
        let builder =
            ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let mut config = builder.with_no_client_auth().with_single_cert(vec![leaf.into()], key)?;
        // So that no proxy gains by resuming where the direct client does not.
        config.send_tls13_tickets = 0;

        let any = (Ipv4Addr::LOCALHOST, 0);
        let (listener, socket, config) = (TcpListener::bind(any)?, UdpSocket::bind(any)?, Arc::new(config));
        listen(&listener, Backlog::MAXCONN)?;
        let origin = Self { port: listener.local_addr()?.port(), dns: socket.local_addr()?, authority };
        thread::spawn(move || answer_names(&socket));
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let config = config.clone();
                thread::spawn(move || serve(stream, config));
            }
        });
        Ok(origin)
    }
}

/// `GET /N` gets N bytes.
fn serve(stream: TcpStream, config: Arc<ServerConfig>) -> Result<()> {
    static ZEROS: [u8; BLOCK] = [0; BLOCK];
    stream.set_nodelay(true)?;
    let mut wire = BufReader::new(StreamOwned::new(ServerConnection::new(config)?, stream));
    loop {
        let length: usize = read_head(&mut wire)?.split([' ', '/']).nth(2).context("no target")?.parse()?;
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n");
        wire.get_mut().write_all(&[head.as_bytes(), &ZEROS[..length % BLOCK]].concat())?;
        (0..length / BLOCK).try_for_each(|_| wire.get_mut().write_all(&ZEROS))?;
        wire.get_mut().flush()?;
    }
}

fn answer_names(socket: &UdpSocket) -> Result<()> {
    let mut buffer = [0; 512];
    loop {
        let (length, from) = socket.recv_from(&mut buffer)?;
        let question = Message::from_vec(&buffer[..length])?;
        let mut answer = Message::error_msg(question.id(), question.op_code(), ResponseCode::NoError);
        for query in question.queries().iter().filter(|query| query.query_type() == RecordType::A) {
            answer.add_answer(Record::from_rdata(
                query.name().clone(),
                3600,
                IpAddr::from(Ipv4Addr::LOCALHOST).into(),
            ));
        }
        answer.add_queries(question.queries().to_vec());
        socket.send_to(&answer.to_vec()?, from)?;
    }
}
