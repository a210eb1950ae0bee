//! Checks the chain and its signatures.

use hex::FromHex;

use super::{AuditOptions, Pin};
use crate::chain::{self, Chain, Sealed};
use crate::{Event, PublicKey};

pub struct Seals {
    /// `None` for a stream that is not chained.
    pub chain: Option<Chain>,
    pub key: Option<PublicKey>,
    pub pinned: Option<Pin>,
}

impl Seals {
    pub fn new(start: &Event, options: &AuditOptions) -> Result<Self, String> {
        let chain = match start.fields.get("log") {
            None if start.fields.get("varek_format").is_none() => None,
            Some(name) if name == chain::NAME => Some(Chain::start()),
            _ => {
                return Err(format!(
                    "the stream is not in the {} format, the only one known here",
                    chain::NAME
                ));
            }
        };
        let key = start.text("log_pubkey").filter(|_| chain.is_some()).map(<[u8; 32]>::from_hex);
        let key = key.transpose().map_err(|_| "`log_pubkey` is not a key")?.map(PublicKey);
        let demanded = match (options.pubkey, options.host_key) {
            (Some(given), _) => Some((given, Pin::Given, "the given key")),
            (None, Some(host)) if options.written_here || key == Some(host) => Some((
                host,
                Pin::Host,
                "this host's key (if the key was changed, give the old one with --pubkey)",
            )),
            _ => None,
        };
        match (demanded, key) {
            (Some((_, _, which)), None) => Err(format!("the stream is not signed, but must be by {which}")),
            (Some((wanted, _, which)), Some(key)) if key != wanted => {
                Err(format!("the stream is signed by {key}, which is not {which}"))
            }
            _ => Ok(Self { chain, key, pinned: demanded.map(|(_, pin, _)| pin) }),
        }
    }

    pub fn check(&mut self, line: &[u8], must_be_signed: bool) -> Result<(), &'static str> {
        let Some(chain) = &mut self.chain else { return Ok(()) };
        let sealed = Sealed::split(line).ok_or("the line does not end in its chain hash")?;
        chain.extend(sealed.body);
        if chain.hex() != sealed.chain {
            return Err(
                "the chain breaks here: this line was changed, added or moved, or the one before was removed",
            );
        }
        match (self.key, sealed.signature) {
            (Some(_), None) if must_be_signed => Err("the record lacks its signature"),
            (_, None) => Ok(()),
            (None, Some(_)) => Err("the record is signed, but the stream names no key"),
            (Some(key), Some(digits)) => {
                let signature =
                    <[u8; 64]>::from_hex(digits).ok().filter(|_| !digits.iter().any(u8::is_ascii_uppercase));
                let good = signature.is_some_and(|signature| key.verifies(&chain.to_sign(), &signature));
                if good { Ok(()) } else { Err("the signature does not verify") }
            }
        }
    }
}
