//! The options of `varek run` that say for whom it acts.

use std::path::PathBuf;

use varek_warden::identity::{Proof, Proofs};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum OnExpiry {
    /// Refuse every later call, as `varek revoke` does
    Revoke,
    /// Only record it
    Record,
}

#[derive(clap::Args)]
#[group(id = "identity")]
pub struct Flags {
    /// Act for the user whose JWT is in this file; the policy needs a `trust issuer` line
    #[arg(long, value_name = "FILE")]
    on_behalf_of: Option<PathBuf>,
    /// What to do if the token or the SVID expires during the run
    #[arg(long, value_enum, value_name = "ACTION", default_value = "revoke")]
    on_behalf_of_expiry: OnExpiry,
    /// Name the agent by this X.509 SVID: its certificates and key in PEM; the policy needs a `trust spiffe` line
    #[arg(long, value_name = "FILE")]
    agent_svid: Option<PathBuf>,
    /// Read the SVID's key from this file instead
    #[arg(long, value_name = "FILE", requires = "agent_svid")]
    agent_svid_key: Option<PathBuf>,
}

impl Flags {
    pub fn proofs(self) -> Proofs {
        Proofs {
            token: self.on_behalf_of.map(Proof::File),
            svid: self.agent_svid.map(Proof::File),
            svid_key: self.agent_svid_key.map(Proof::File),
            outlives_expiry: self.on_behalf_of_expiry == OnExpiry::Record,
        }
    }
}
