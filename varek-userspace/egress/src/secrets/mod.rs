//! Credentials: fetched at the start, and put in the place of their placeholders on the way out.

mod aws;
mod client;
mod conf;
mod fetcher;
mod lease;
mod resource;
mod token;
mod vault;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use base64::Engine;
use bytes::Bytes;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use varek_evidence::Reason;
use varek_policy::{Credential, CredentialUse, Store};
use zeroize::Zeroizing;

use self::client::Client;
pub use self::client::Way;
use self::conf::Conf;
pub use self::fetcher::Fetcher;
pub use self::lease::keep_leases;
pub use self::token::Tokens;
use self::vault::{Fields, Lease, Vault};
use crate::names::Lookup;
use crate::refusal::Refusal;
use crate::tls::Trust;
use crate::{Failure, Placeholder, Ready, lock};

const MAX_VALUE: usize = 8192;

/// Overwritten when it is dropped.
pub type Secret = Zeroizing<String>;

#[derive(Default)]
pub struct Credentials {
    held: Mutex<HashMap<String, Held>>,
    /// Each with the path that it was read at.
    leases: Mutex<Vec<(String, Arc<Lease>)>>,
}

struct Held {
    declared: Credential,
    placeholder: String,
    value: Secret,
}

/// The stores' settings, and the files that were read on the way.
pub struct Stores {
    conf_path: Option<PathBuf>,
    lookup: Arc<Lookup>,
    /// By path. Each read of a dynamic secret makes a new one, and its fields belong together.
    from_vault: HashMap<String, Fields>,
    ready: Ready,
}

impl Credentials {
    /// After a failure, the leases taken so far are still held, for [`Self::revoke_leases`].
    pub async fn fetch(
        &self,
        declared: &[Credential],
        conf_path: Option<PathBuf>,
        lookup: Arc<Lookup>,
    ) -> Result<Ready, Failure> {
        let mut stores = Stores { conf_path, lookup, from_vault: HashMap::new(), ready: Ready::default() };
        for credential in declared {
            let name = &credential.name;
            let value = self.read(&mut stores, credential).await.and_then(usable);
            let value = value.map_err(|error| format!("cannot fetch the credential `{name}`: {error}"))?;
            let random = base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(crate::random::<32>()?);
            let (placeholder, mut variables) =
                (format!("varek_ph_{name}_{random}"), credential.variables().into_iter());
            stores.ready.placeholders.push(Placeholder {
                credential: name.clone(),
                variable: variables.next().unwrap_or_default(),
                replaces: variables.next(),
                text: placeholder.clone(),
            });
            lock(&self.held).insert(name.clone(), Held { declared: credential.clone(), placeholder, value });
        }
        Ok(stores.ready)
    }

    async fn read(&self, stores: &mut Stores, credential: &Credential) -> Result<Secret, Failure> {
        match &credential.store {
            Store::File(path) => {
                let text = stores.read_secret(path)?;
                Ok(text.trim_end_matches(['\r', '\n']).to_owned().into())
            }
            Store::Env(name) => {
                Ok(std::env::var(name).map_err(|_| format!("{name} is not set to text"))?.into())
            }
            Store::Vault { path, field } => {
                let path = vault_path(path);
                if !stores.from_vault.contains_key(path) {
                    let (fields, lease) = Vault::open(stores)?.read(path).await?;
                    lock(&self.leases).extend(lease.map(|lease| (path.into(), Arc::new(lease))));
                    stores.from_vault.insert(path.into(), fields);
                }
                let value = stores.from_vault[path].get(field).cloned();
                value.ok_or_else(|| format!("Vault's secret at {path} has no text field `{field}`").into())
            }
            Store::AwsSm(arn) => aws::read(stores, arn).await,
        }
    }

    /// Each value that is bound to a server must be a token for it.
    pub fn check_audiences(&self, tokens: &Tokens) -> Result<(), String> {
        lock(&self.held).iter().try_for_each(|(name, held)| {
            held.check_audience(tokens)
                .map_err(|why| format!("cannot use the credential `{name}`: its value {why}"))
        })
    }

    /// Puts the value where the header holds just the placeholder. `url` is the request's, without its query.
    pub fn substitute(
        &self,
        used: &CredentialUse,
        url: &str,
        headers: &mut HeaderMap,
        tokens: &Tokens,
    ) -> Result<(), Refusal> {
        let refuse = |why: &str| {
            Refusal::new(Reason::CredentialRefused, format!("the credential `{}` {why}", used.name))
        };
        let held = lock(&self.held);
        let held = held.get(&used.name).ok_or_else(|| refuse("is not held; it may have expired"))?;
        if !url.starts_with("https://") {
            return Err(refuse("is sent only over https"));
        }
        if held.declared.audience.as_ref().is_some_and(|audience| !names_server(audience, url)) {
            return Err(refuse("is for another server"));
        }
        held.check_audience(tokens).map_err(|why| refuse(&why))?;

        let scheme = used.scheme.as_ref().map(|scheme| format!("{scheme} ")).unwrap_or_default();
        let header = HeaderName::try_from(&used.header).map_err(|_| refuse("names no valid header"))?;
        let holds_placeholder = |sent: &HeaderValue| {
            let before = sent.as_bytes().strip_suffix(held.placeholder.as_bytes());
            before.is_some_and(|before| before.eq_ignore_ascii_case(scheme.as_bytes()))
        };
        let mut sent = headers.get_all(&header).iter();
        if !sent.next().is_some_and(holds_placeholder) || sent.next().is_some() {
            let variable = &held.declared.variables()[0];
            return Err(refuse(&format!("needs the header `{}: {scheme}${variable}`, once", used.header)));
        }
        let text = Zeroizing::new([scheme.as_bytes(), held.value.as_bytes()].concat());
        let mut value =
            HeaderValue::from_maybe_shared(Bytes::from_owner(text)).map_err(|_| refuse("is not text"))?;
        value.set_sensitive(true);
        headers.insert(header, value);
        Ok(())
    }

    /// The value, if it must verify as a token.
    pub fn bound_token(&self, used: &CredentialUse) -> Option<Secret> {
        let is_bound = |held: &&Held| held.declared.audience.is_some() && !held.declared.opaque;
        lock(&self.held).get(&used.name).filter(is_bound).map(|held| held.value.clone())
    }

    /// Whether the header mentions the placeholder at all.
    pub fn is_asked_for(&self, used: &CredentialUse, headers: &HeaderMap) -> bool {
        // The start alone could be that of a credential with a longer name.
        let known = lock(&self.held).get(&used.name).map(|held| held.placeholder.clone());
        let start = known.unwrap_or_else(|| format!("varek_ph_{}_", used.name));
        headers
            .get_all(&used.header)
            .iter()
            .any(|sent| String::from_utf8_lossy(sent.as_bytes()).contains(&start))
    }

    pub fn wipe(&self) {
        lock(&self.held).clear();
    }
}

/// Whether a URL as someone wrote it is this `scheme://host:port/path`.
pub fn names_server(written: &str, url: &str) -> bool {
    varek_policy::server_url(written).is_ok_and(|written| written == url)
}

fn usable(value: Secret) -> Result<Secret, Failure> {
    if !(1..=MAX_VALUE).contains(&value.len()) {
        return Err(format!("a value has 1 to {MAX_VALUE} bytes, and this has {}", value.len()).into());
    }
    if value.bytes().any(|byte| byte.is_ascii_control() && byte != b'\t') {
        return Err("its value has a line break or another control character".into());
    }
    Ok(value)
}

/// Whether a server might take these for one URL.
pub fn alike(one: &str, other: &str) -> bool {
    one.trim_end_matches('/').eq_ignore_ascii_case(other.trim_end_matches('/'))
}

fn vault_path(written: &str) -> &str {
    written.trim_start_matches('/')
}

impl Held {
    /// The error continues a sentence that starts with the value.
    fn check_audience(&self, tokens: &Tokens) -> Result<(), String> {
        let Some(audience) = &self.declared.audience else { return Ok(()) };
        match self.declared.opaque {
            true => tokens.check_not_users(&self.value),
            false => tokens.check(&self.value, &varek_policy::server_url(audience)?),
        }
    }
}

impl Stores {
    fn conf(&mut self) -> Result<Conf, Failure> {
        let conf = Conf::load(self.conf_path.as_deref())?;
        self.ready.trusted_files.extend(conf.path.exists().then(|| conf.path.clone()));
        Ok(conf)
    }

    /// For a store that holds secrets.
    fn client(&mut self, url: &str, bundle: Option<PathBuf>) -> Result<Client, Failure> {
        let client = Some(self.any_client(url, bundle)?).filter(Client::is_private);
        client.ok_or_else(|| format!("{url} must use https, or a loopback address").into())
    }

    fn any_client(&mut self, url: &str, bundle: Option<PathBuf>) -> Result<Client, Failure> {
        let trust = || {
            let trust = Trust::load(bundle.as_deref())?;
            self.ready.trusted_files.push(trust.path);
            Ok(trust.connector)
        };
        Client::new(url, trust, Way::new(self.lookup.clone()))
    }

    fn read_secret(&mut self, path: &Path) -> Result<Secret, Failure> {
        self.ready.secret_files.push(path.into());
        crate::read_text(path)
    }
}
