//! A request's head exactly as it was sent, before hyper has forgiven anything in it.

use hyper::Uri;
use varek_evidence::Reason;

use crate::names::host_name;
use crate::refusal::Refusal;

pub const MAX_HEAD: usize = 8 << 10;
pub const MAX_HEADERS: usize = 100;

pub struct Head {
    /// In bytes, with the empty line.
    pub length: usize,
    pub method: String,
    pub target: String,
    /// From `Host`, or from the target of a `CONNECT`.
    pub name: String,
    pub port: Option<u16>,
    pub framing: Framing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Length(u64),
    Chunked,
}

impl Head {
    /// `None` until the head is whole.
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>, Refusal> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let length = match request.parse(&bytes[..bytes.len().min(MAX_HEAD)]) {
            Ok(httparse::Status::Complete(length)) => length,
            Ok(httparse::Status::Partial) if bytes.len() < MAX_HEAD => return Ok(None),
            Ok(httparse::Status::Partial) => return Err(malformed("the request's head is over 8 KiB")),
            Err(error) => return Err(malformed(format!("this is not an HTTP/1 request: {error}"))),
        };
        if bytes[0] == b'\n' || bytes[..length].windows(2).any(|pair| pair[1] == b'\n' && pair[0] != b'\r') {
            return Err(ambiguous("a line ends without a carriage return"));
        }
        let (method, target) = (request.method.unwrap_or_default(), request.path.unwrap_or_default());
        if Uri::try_from(target).is_err() {
            return Err(Refusal::new(Reason::MalformedRequest, "the target is not a URL"));
        }
        let values = |name: &'static str| {
            let named = request.headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name));
            named.map(|header| header.value).collect::<Vec<_>>()
        };
        let framing = match (&values("content-length")[..], &values("transfer-encoding")[..]) {
            ([], []) => Framing::Length(0),
            ([length], []) => {
                Framing::Length(number(length).ok_or_else(|| ambiguous("its length is no number"))?)
            }
            ([], [coding]) if coding.eq_ignore_ascii_case(b"chunked") && request.version == Some(1) => {
                Framing::Chunked
            }
            _ => return Err(ambiguous("it needs one Content-Length, or one `Transfer-Encoding: chunked`")),
        };
        let host = match values("host")[..] {
            _ if method == "CONNECT" => authority(target),
            [host] => str::from_utf8(host).ok().and_then(authority),
            _ => None,
        };
        let (name, port) = host.ok_or_else(|| {
            Refusal::new(Reason::MalformedRequest, "the request needs one Host, with a name and no final dot")
        })?;
        Ok(Some(Self { length, method: method.into(), target: target.into(), name, port, framing }))
    }
}

/// `NAME` or `NAME:PORT`.
pub fn authority(text: &str) -> Option<(String, Option<u16>)> {
    match text.split_once(':') {
        Some((_, port)) if port.starts_with('0') => None,
        Some((name, port)) => Some((host_name(name)?, Some(number(port.as_bytes())?.try_into().ok()?))),
        None => Some((host_name(text)?, None)),
    }
}

/// Digits only, and too few of them to overflow.
fn number(text: &[u8]) -> Option<u64> {
    let digits = text.len() <= 18 && text.iter().all(u8::is_ascii_digit);
    str::from_utf8(text).ok().filter(|_| digits)?.parse().ok()
}

fn malformed(detail: impl Into<String>) -> Refusal {
    Refusal::new(Reason::MalformedRequest, detail)
}

pub fn ambiguous(why: &str) -> Refusal {
    Refusal::new(Reason::MalformedRequest, format!("the request's framing is ambiguous: {why}"))
}
