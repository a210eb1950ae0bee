//! JSON Signature Format: Ed25519 over the RFC 8785 form of a document less `signature.value`.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use crate::{PublicKey, SigningKey, display_safe};

/// The largest integer that RFC 8785's numbers, which are doubles, hold exactly.
const MAX_EXACT: u64 = 1 << 53;

/// Adds a `signature` member to the text of an object that has others.
pub fn sign(document: &str, key: &SigningKey) -> String {
    let with = |signature: &Value| format!("{},\"signature\":{signature}}}", &document[..document.len() - 1]);
    let public = json!({ "kty": "OKP", "crv": "Ed25519", "x": BASE64.encode(key.public().0) });
    let mut signature = json!({ "algorithm": "Ed25519", "publicKey": public });
    let Canonical(message) = serde_json::from_str(&with(&signature)).expect("exports are valid JSON");
    signature["value"] = BASE64.encode(key.sign(message.as_bytes())).into();
    with(&signature)
}

/// Checks a signed document against `key`, never against the key that it embeds.
pub fn verify_signed_json(document: &[u8], key: PublicKey) -> Result<(), String> {
    let document = varek_policy::without_mark(document);
    let unreadable =
        |cause: serde_json::Error| format!("not a signed document: {}", display_safe(cause.to_string()));
    let mut members: Members = serde_json::from_slice(document).map_err(unreadable)?;
    let (_, Canonical(text)) = members.find("signature").ok_or("the document is not signed")?;
    let mut signature: Members = serde_json::from_str(text).map_err(unreadable)?;
    if signature.find("algorithm").is_none_or(|(_, Canonical(name))| name != "\"Ed25519\"") {
        return Err("the signature's algorithm is not Ed25519".into());
    }
    let value =
        signature.find("value").and_then(|(_, Canonical(text))| BASE64.decode(text.trim_matches('"')).ok());
    let value = value.ok_or("the signature has no valid `value`")?;
    signature.0.retain(|(name, _)| name != "value");
    *text = signature.canonical().0;
    match key.verifies(members.canonical().0.as_bytes(), &value) {
        true => Ok(()),
        false => Err(format!(
            "the signature does not verify under {key}: another key made it, or the text changed"
        )),
    }
}

/// Any JSON value, as its canonical text.
struct Canonical(String);

/// An object's members in canonical order. Unlike a map it rejects a repeated name, which readers take differently.
struct Members(Vec<(String, Canonical)>);

impl Members {
    fn read<'de, A: MapAccess<'de>>(mut map: A) -> Result<Self, A::Error> {
        let mut members = std::iter::from_fn(|| map.next_entry::<String, _>().transpose())
            .collect::<Result<Vec<_>, _>>()?;
        members.sort_by(|(one, _), (other, _)| one.encode_utf16().cmp(other.encode_utf16()));
        match members.windows(2).any(|pair| pair[0].0 == pair[1].0) {
            true => Err(A::Error::custom("an object repeats a name")),
            false => Ok(Self(members)),
        }
    }

    fn find(&mut self, wanted: &str) -> Option<&mut (String, Canonical)> {
        self.0.iter_mut().find(|(name, _)| name == wanted)
    }

    fn canonical(self) -> Canonical {
        let members = self.0.into_iter().map(|(name, value)| format!("{}:{}", Value::from(name), value.0));
        Canonical(format!("{{{}}}", Vec::from_iter(members).join(",")))
    }
}

impl<'de> Deserialize<'de> for Members {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Object;
        impl<'de> Visitor<'de> for Object {
            type Value = Members;

            fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
                out.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Members, A::Error> {
                Members::read(map)
            }
        }
        from.deserialize_map(Object)
    }
}

impl<'de> Deserialize<'de> for Canonical {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(AnyValue)
    }
}

struct AnyValue;

impl<'de> Visitor<'de> for AnyValue {
    type Value = Canonical;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a value whose numbers are integers up to 2^53")
    }

    fn visit_unit<E: Error>(self) -> Result<Canonical, E> {
        Ok(Canonical("null".into()))
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<Canonical, E> {
        Ok(Canonical(value.to_string()))
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<Canonical, E> {
        if value > MAX_EXACT {
            Err(E::custom("an integer is above 2^53"))
        } else {
            Ok(Canonical(value.to_string()))
        }
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<Canonical, E> {
        self.visit_u64(value.unsigned_abs()).map(|_| Canonical(value.to_string()))
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<Canonical, E> {
        Ok(Canonical(Value::from(value).to_string()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Canonical, A::Error> {
        let mut text = String::from("[");
        while let Some(Canonical(item)) = items.next_element()? {
            text.extend([if text.len() > 1 { "," } else { "" }, &item]);
        }
        Ok(Canonical(text + "]"))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Canonical, A::Error> {
        Members::read(map).map(Members::canonical)
    }
}
