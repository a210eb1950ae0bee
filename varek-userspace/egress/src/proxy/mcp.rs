//! Reading one MCP call so strictly that no server can take it for another.

use std::collections::HashSet;
use std::fmt;

use base64::Engine;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderMap};
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};
use varek_evidence::Reason;
use varek_policy::MCP_RESPONSE;

use crate::refusal::Refusal;
use crate::{McpCall, sha256};

pub const DEFAULT_MAX_BODY: u64 = 1 << 20;
const MAX_DEPTH: usize = 64;
/// The message and its `params`; what lies deeper is checked and not kept.
const KEPT_DEPTH: usize = 2;
const MAX_ID: usize = 256;
/// No rule covers a longer one, and its refusal's record would hold it whole.
const MAX_NAME: usize = 16 << 10;

pub fn read(url: &str, headers: &HeaderMap, body: &[u8]) -> Result<McpCall, Refusal> {
    let only = |name: &str| match headers.get_all(name).iter().collect::<Vec<_>>()[..] {
        [] => Ok(None),
        [value] => value.to_str().map(Some).map_err(|_| malformed(format!("its {name} is not ASCII"))),
        _ => Err(malformed(format!("it has two {name} headers"))),
    };
    let media = only(CONTENT_TYPE.as_str())?.unwrap_or_default().to_lowercase().replace([' ', '\t', '"'], "");
    if !matches!(&*media, "application/json" | "application/json;charset=utf-8")
        || headers.contains_key(CONTENT_ENCODING)
    {
        return Err(malformed("it must be application/json in UTF-8, with no content coding"));
    }
    let (method, name, rpc_id) = message(body)?;
    let (said_method, said_name) = (only("mcp-method")?, only("mcp-name")?);
    if said_method.is_some_and(|said| said != method) || said_name.is_some_and(|said| !spells(said, &name)) {
        return Err(malformed("its Mcp-Method or Mcp-Name header disagrees with its body"));
    }
    Ok(McpCall {
        url: url.into(),
        method,
        name,
        rpc_id,
        content_sha256: None,
        body_len: body.len() as u64,
        body_sha256: sha256(body),
    })
}

/// Of a call that has been [`read`], without the parts by which clients only number their calls.
pub fn content_sha256(body: &[u8]) -> String {
    let Ok(mut call) = serde_json::from_slice::<Value>(body) else { return sha256(body) };
    for (place, key) in [("", "id"), ("/params/_meta", "progressToken")] {
        call.pointer_mut(place).and_then(Value::as_object_mut).map(|members| members.remove(key));
    }
    sha256(call.to_string().as_bytes())
}

/// A header holds a name as it is, or wrapped in base 64 if it is not plain ASCII.
fn spells(header: &str, name: &str) -> bool {
    match header.strip_prefix("=?base64?").and_then(|rest| rest.strip_suffix("?=")) {
        Some(encoded) => base64::engine::general_purpose::STANDARD.encode(name) == encoded,
        None => header == name,
    }
}

fn message(body: &[u8]) -> Result<(String, String, Option<String>), Refusal> {
    let mut parser =
        serde_json::Deserializer::from_str(str::from_utf8(body).map_err(|_| malformed("it is not UTF-8"))?);
    let parsed = Strict { depth: 0 }.deserialize(&mut parser).and_then(|value| parser.end().map(|()| value));
    let Value::Object(mut message) = parsed.map_err(malformed)? else {
        return Err(malformed("it must be one object, not a batch"));
    };
    let [version, id, method, params, result, error] =
        ["jsonrpc", "id", "method", "params", "result", "error"].map(|key| message.remove(key));
    let is_strict = version.is_some_and(|version| version == "2.0") && message.is_empty();
    let method = match (method, result.iter().chain(&error).count()) {
        (Some(Value::String(method)), 0) if is_strict && method != MCP_RESPONSE => method,
        (None, 1) if is_strict && id.is_some() && params.is_none() => MCP_RESPONSE.into(),
        _ => return Err(malformed("it must be one JSON-RPC 2.0 message, with no other members")),
    };
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_./-".contains(&byte);
    if !(1..=128).contains(&method.len()) || !method.bytes().all(plain) {
        return Err(malformed("its method must be 1 to 128 letters, digits and `_./-`"));
    }
    if id.as_ref().is_some_and(|id| !(id.is_string() || id.is_number()) || id.to_string().len() > MAX_ID) {
        return Err(malformed("its id must be a number or a short string"));
    }
    let params = match params {
        None => Map::new(),
        Some(Value::Object(params)) => params,
        Some(_) => return Err(malformed("its params must be an object")),
    };
    // A server written in C ends a key at its first NUL.
    if params.keys().any(|key| key.contains('\0')) {
        return Err(malformed("a key of its params holds a NUL"));
    }
    // Some servers match keys without regard to case.
    let named = params.iter().filter(|(key, _)| matches!(&*key.to_uppercase(), "NAME" | "URI" | "URİ"));
    let name = match named.map(|(key, value)| (key.as_str(), value)).collect::<Vec<_>>()[..] {
        [] => String::new(),
        [("uri", Value::String(uri))] if has_dot_segment(uri) => {
            return Err(malformed("its `uri` has a `.` or `..` segment"));
        }
        [("name" | "uri", Value::String(name))] if !name.contains(char::is_control) => name.clone(),
        _ => {
            return Err(malformed("it may have one `name` or one `uri`, as text without control characters"));
        }
    };
    if name.len() > MAX_NAME {
        return Err(malformed("its `name` or `uri` is over 16 KiB"));
    }
    Ok((method, name, id.map(|id| id.to_string())))
}

/// Servers resolve these, escaped or not, and so would read another resource than the one that was decided.
fn has_dot_segment(uri: &str) -> bool {
    let plain = uri.to_ascii_lowercase().replace("%2e", ".").replace("%2f", "/").replace("%5c", "/");
    plain.split(['/', '\\', '?', '#']).any(|segment| matches!(segment.trim(), "." | ".."))
}

pub fn malformed(why: impl fmt::Display) -> Refusal {
    Refusal::new(Reason::MalformedRequest, format!("the MCP call is malformed: {why}"))
}

/// A JSON value without a repeated key, and not too deep.
#[derive(Clone, Copy)]
struct Strict {
    depth: usize,
}

impl Strict {
    fn deeper<E: de::Error>(self) -> Result<Self, E> {
        match self.depth < MAX_DEPTH {
            true => Ok(Self { depth: self.depth + 1 }),
            false => Err(E::custom(format!("it is nested over {MAX_DEPTH} deep"))),
        }
    }
}

impl<'de> DeserializeSeed<'de> for Strict {
    type Value = Value;

    fn deserialize<D: de::Deserializer<'de>>(self, parser: D) -> Result<Value, D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Strict {
    type Value = Value;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(if self.depth <= KEPT_DEPTH { value.into() } else { Value::Null })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let inner = self.deeper()?;
        while items.next_element_seed(inner)?.is_some() {}
        Ok(Value::Array(Vec::new()))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Value, A::Error> {
        let (inner, mut keys, mut kept) = (self.deeper()?, HashSet::new(), Map::new());
        while let Some(key) = members.next_key::<String>()? {
            let value = members.next_value_seed(inner)?;
            if inner.depth <= KEPT_DEPTH {
                kept.insert(key.clone(), value);
            }
            if !keys.insert(key) {
                return Err(de::Error::custom("a key is repeated"));
            }
        }
        Ok(kept.into())
    }
}
