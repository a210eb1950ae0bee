//! An MCP server that a `trust mcp-resource` line names: its issuers, from its RFC 9728 metadata, and their keys.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hyper::Uri;
use serde::Deserialize;
use varek_evidence::now_seconds as now;
use varek_identity::{Flaw, KeySet, claimed_issuer};
use varek_policy::{printable, server_url};

use super::fetcher::Fetcher;
use super::names_server;
use crate::lock;

const WELL_KNOWN: &str = "/.well-known/oauth-protected-resource";
const MAX_ISSUERS: usize = 8;
/// A token under an unknown key has the keys fetched again, but no more often than this.
const REFETCH: Duration = Duration::from_secs(60);
/// Older keys are fetched again before they are used, so that one that is withdrawn stops counting.
const FRESH: Duration = Duration::from_secs(3600);

pub struct Resource {
    issuers: Vec<Arc<Issuer>>,
    fetcher: Fetcher,
}

struct Issuer {
    url: String,
    /// With the time at which they were fetched.
    keys: Mutex<(Arc<KeySet>, Instant)>,
    /// When they were last asked for again. It is locked while they are, so that callers share one fetch.
    asked: Arc<tokio::sync::Mutex<Option<Instant>>>,
}

#[derive(Deserialize)]
struct Metadata {
    resource: String,
    #[serde(default)]
    authorization_servers: Vec<String>,
}

impl Resource {
    /// It blocks. `servers` fetches from the MCP server, and `issuers` from those that it names.
    pub fn discover(url: &str, servers: &Fetcher, issuers: &Fetcher) -> Result<Self, String> {
        let uri: Uri = url.parse().map_err(|_| "it is not a URL")?;
        let origin = format!("https://{}", uri.authority().ok_or("it names no server")?);
        let ask = |path: &str| {
            servers.get_from(&format!("{origin}{WELL_KNOWN}{path}")).map(|found| (found, path.is_empty()))
        };
        // MCP lets a server keep the document at its root instead.
        let ((text, is_special), is_of_root) = match uri.path() {
            "/" => ask(""),
            path => ask(path).or_else(|why| ask("").map_err(|_| why)),
        }?;
        let Metadata { resource, authorization_servers: named } =
            serde_json::from_slice(&text).map_err(|_| "its metadata is not JSON with a `resource`")?;
        let is = |ours: &str| server_url(ours).is_ok_and(|ours| names_server(&resource, &ours));
        if !(is(url) || (is_of_root && is(&origin))) {
            let start = &resource.as_bytes()[..resource.len().min(200)];
            return Err(format!("its metadata is that of `{}`", printable(start)));
        } else if !(1..=MAX_ISSUERS).contains(&named.len()) {
            return Err(format!("its metadata must name 1 to {MAX_ISSUERS} `authorization_servers`"));
        }
        // The server chose these names, and must not lead this process to the host's own services.
        let mut fetcher = issuers.clone();
        fetcher.way.reaches_special = is_special;
        let issuer = |url: String| {
            let keys = Mutex::new((fetch_keys(&fetcher, &url)?, Instant::now()));
            Ok(Arc::new(Issuer { url, keys, asked: Arc::default() }))
        };
        Ok(Self { issuers: named.into_iter().map(issuer).collect::<Result<_, String>>()?, fetcher })
    }

    pub fn verify(&self, token: &str, is_audience: impl Fn(&str) -> bool) -> Result<(), Flaw> {
        let issuer = self.issuer_of(token)?;
        let keys = lock(&issuer.keys).0.clone();
        keys.verify(token, &issuer.url, is_audience, now()).map(drop)
    }

    /// Fetches the keys of the token's issuer again if they are old or lack its key. After a failure the old ones stand.
    pub async fn refresh_for(&self, token: &str) {
        let Ok(issuer) = self.issuer_of(token) else { return };
        if lock(&issuer.keys).1.elapsed() < FRESH && self.verify(token, |_| true) != Err(Flaw::UnknownKey) {
            return;
        }
        let mut asked = issuer.asked.clone().lock_owned().await;
        if asked.is_none_or(|when| when.elapsed() >= REFETCH) {
            let (fetcher, issuer) = (self.fetcher.clone(), issuer.clone());
            // It runs to its end even if the client that brought the token leaves.
            let refresh = move || {
                if let Ok(keys) = fetch_keys(&fetcher, &issuer.url) {
                    *lock(&issuer.keys) = (keys, Instant::now());
                }
                *asked = Some(Instant::now());
            };
            let _ = tokio::task::spawn_blocking(refresh).await;
        }
    }

    fn issuer_of(&self, token: &str) -> Result<&Arc<Issuer>, Flaw> {
        let claimed = claimed_issuer(token)?;
        self.issuers.iter().find(|issuer| issuer.url == claimed).ok_or(Flaw::Issuer)
    }
}

fn fetch_keys(fetcher: &Fetcher, issuer: &str) -> Result<Arc<KeySet>, String> {
    KeySet::fetch(issuer, None, &|url| fetcher.get(url)).map(Arc::new).map_err(|error| error.to_string())
}
