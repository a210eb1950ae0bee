//! The first thing that a client says, which names its server.

use tls_parser::{
    SNIType, TlsExtension, TlsMessage, TlsMessageHandshake, TlsRecordType, parse_tls_extension_sni_content,
    parse_tls_extension_unknown, parse_tls_message_handshake, parse_tls_raw_record,
};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use varek_evidence::Reason;

use super::head::Head;
use crate::names::host_name;
use crate::refusal::Refusal;

/// With its records' headers. A hello with post-quantum keys is under 2 KiB.
const MAX_HELLO: usize = 16 << 10;
const SERVER_NAME: u16 = 0;
/// Encrypted ClientHello, and the encrypted server name that came before it.
const ENCRYPTED: [u16; 2] = [0xfe0d, 0xffce];

pub enum Opening {
    Hello { name: String },
    Request(Head),
}

pub fn is_tls(bytes: &[u8]) -> bool {
    bytes.first() == Some(&TlsRecordType::Handshake.0)
}

/// Adds to `bytes` until they hold an opening. `None` if the client leaves first.
pub async fn read(client: &mut TcpStream, bytes: &mut Vec<u8>) -> Result<Option<Opening>, Refusal> {
    loop {
        let opening = match is_tls(bytes) {
            true => server_name(bytes)?.map(|name| Opening::Hello { name }),
            false => Head::parse(bytes)?.map(Opening::Request),
        };
        bytes.reserve(4096);
        if opening.is_some() || !matches!(client.read_buf(bytes).await, Ok(1..)) {
            return Ok(opening);
        }
    }
}

/// `None` until the hello, which may span records, is whole.
fn server_name(bytes: &[u8]) -> Result<Option<String>, Refusal> {
    let (mut rest, mut handshake) = (&bytes[..bytes.len().min(MAX_HELLO)], Vec::new());
    loop {
        match parse_tls_raw_record(rest) {
            Ok((after, record)) if record.hdr.record_type == TlsRecordType::Handshake => {
                handshake.extend_from_slice(record.data);
                rest = after;
            }
            Err(error) if error.is_incomplete() && bytes.len() < MAX_HELLO => return Ok(None),
            _ => return Err(refuse("is malformed, or over 16 KiB")),
        }
        match parse_tls_message_handshake(&handshake) {
            Ok((_, TlsMessage::Handshake(TlsMessageHandshake::ClientHello(hello)))) => {
                return only_name(hello.ext.unwrap_or_default()).map(Some);
            }
            Err(error) if error.is_incomplete() => {}
            _ => return Err(refuse("is malformed")),
        }
    }
}

fn only_name(mut extensions: &[u8]) -> Result<String, Refusal> {
    let mut lists = Vec::new();
    while !extensions.is_empty() {
        let Ok((rest, TlsExtension::Unknown(kind, content))) = parse_tls_extension_unknown(extensions) else {
            return Err(refuse("is malformed"));
        };
        if ENCRYPTED.contains(&kind.0) {
            return Err(refuse("is encrypted"));
        }
        lists.extend((kind.0 == SERVER_NAME).then_some(content));
        extensions = rest;
    }
    // Before the name come the list's length, the name's type and its length.
    let sole = |list: &[u8]| match parse_tls_extension_sni_content(list) {
        Ok((_, TlsExtension::SNI(names))) => match names[..] {
            [(SNIType::HostName, name)] if name.len() + 5 == list.len() => {
                host_name(str::from_utf8(name).ok()?)
            }
            _ => None,
        },
        _ => None,
    };
    match lists[..] {
        [list] => sole(list),
        _ => None,
    }
    .ok_or_else(|| refuse("needs one server name, which is not an address and has no final dot"))
}

fn refuse(why: &str) -> Refusal {
    Refusal::new(Reason::MalformedRequest, format!("the TLS ClientHello {why}"))
}
