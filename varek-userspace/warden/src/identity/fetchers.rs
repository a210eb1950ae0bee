//! Whose authorities vouch for an identity provider.

use std::path::PathBuf;

use varek_egress::{Fetcher, Options};
use varek_policy::{Settings, host_ceiling};

/// One for the policy's issuers and one for the ceilings', where there are any.
pub struct Fetchers([Option<Fetcher>; 2]);

impl Fetchers {
    /// With authorities of its own choice, whoever starts a run could pose as a ceiling's issuer. So `--trust-bundle`
    /// never counts for one, nor `--secrets-conf` on a host that has a ceiling.
    pub fn new(settings: &Settings, options: &Options) -> Result<Self, String> {
        let new = |is_ceiling| {
            if !settings.trust.iter().any(|layer| layer.is_ceiling == is_ceiling && !layer.issuers.is_empty())
            {
                return Ok(None);
            }
            let mut options = options.clone();
            if is_ceiling {
                options.trust_bundle = None;
                options.secrets_conf.take_if(|_| !matches!(host_ceiling(), Ok(None)));
            }
            Fetcher::new(&options).map(|fetcher| Some(fetcher.through(settings.proxy.as_ref())))
        };
        Ok(Self([new(false)?, new(true)?]))
    }

    pub fn get(&self, for_ceiling: bool, url: &str) -> Result<Vec<u8>, String> {
        self.0[usize::from(for_ceiling)].as_ref().ok_or("no line trusts this issuer")?.get(url)
    }

    pub fn trusted_files(&self) -> Vec<PathBuf> {
        self.0.iter().flatten().flat_map(|fetcher| fetcher.trusted_files().to_vec()).collect()
    }
}
