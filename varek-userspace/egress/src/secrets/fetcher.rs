//! Fetching the public documents by which tokens are verified: metadata and keys.

use std::path::PathBuf;
use std::sync::Arc;

use hyper::{StatusCode, Uri};
use tokio::sync::mpsc::UnboundedSender;
use tokio_rustls::TlsConnector;
use varek_checker::Checker;

use super::client::{Client, Way};
use super::conf::Conf;
use crate::names::Lookup;
use crate::tls::Trust;
use crate::{Event, Failure, Options};

/// It blocks, and starts no thread.
#[derive(Clone)]
pub struct Fetcher {
    tls: TlsConnector,
    pub(crate) way: Way,
    trusted_files: Vec<PathBuf>,
    /// Told of each fetch before it is made.
    log: Option<UnboundedSender<Event>>,
}

impl Fetcher {
    /// Verifies servers against `oidc_ca` of the secrets' settings, or else as inspected servers are.
    pub fn new(options: &Options) -> Result<Self, String> {
        let load = || {
            let conf = Conf::load(options.secrets_conf.as_deref())?;
            let trust = Trust::load(conf.file("oidc_ca").or(options.trust_bundle.clone()).as_deref())?;
            let mut fetcher = Self::trusting(&trust, Way::new(Arc::new(Lookup::new(options.dns_server))));
            fetcher.trusted_files.extend(conf.path.exists().then_some(conf.path));
            Ok(fetcher)
        };
        load().map_err(|error: Failure| error.to_string())
    }

    pub(crate) fn trusting(trust: &Trust, way: Way) -> Self {
        Self { tls: trust.connector.clone(), way, trusted_files: vec![trust.path.clone()], log: None }
    }

    /// Goes through a policy's `proxy upstream`, if it has one.
    pub fn through(mut self, proxy: Option<&varek_policy::Proxy>) -> Self {
        self.way.upstream = proxy.and_then(|proxy| proxy.upstream.clone());
        self
    }

    /// For hosts that a policy or a server chooses.
    pub(crate) fn watched(mut self, ceilings: Option<Arc<Checker>>, log: &UnboundedSender<Event>) -> Self {
        (self.way.ceilings, self.log) = (ceilings, Some(log.clone()));
        self
    }

    /// The run must not start if the agent can write one.
    pub fn trusted_files(&self) -> &[PathBuf] {
        &self.trusted_files
    }

    /// The body of an `https` URL that answers 200.
    pub fn get(&self, url: &str) -> Result<Vec<u8>, String> {
        self.get_from(url).map(|(body, _)| body)
    }

    /// Also says whether the server is at an address that only a numeric rule would reach.
    pub(crate) fn get_from(&self, url: &str) -> Result<(Vec<u8>, bool), String> {
        let shown = varek_policy::printable(&url.as_bytes()[..url.len().min(300)]);
        let fetch = async {
            let uri = url.parse::<Uri>().ok().filter(|uri| uri.scheme_str() == Some("https"));
            let uri = uri.ok_or("it is not an https URL")?;
            let origin = format!("https://{}", uri.authority().ok_or("it names no server")?);
            let client = Client::new(&origin, || Ok(self.tls.clone()), self.way.clone())?;
            let target =
                format!("{}{}", uri.path(), uri.query().map(|it| format!("?{it}")).unwrap_or_default());
            let request = client.request("GET", &target).header("accept", "application/json");
            if let Some(log) = &self.log {
                log.send(Event::Fetch { url: format!("{origin}{}", uri.path()) })?;
            }
            let reply = client.send(request, String::new()).await?;
            match reply.status {
                StatusCode::OK => Ok((reply.body.to_vec(), reply.is_from_special)),
                status => Err(Failure::from(format!("the server answered {status}"))),
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let fetched = runtime.map_err(Failure::from).and_then(|runtime| runtime.block_on(fetch));
        fetched.map_err(|error| format!("cannot fetch {shown}: {error}"))
    }
}
