//! The options that choose a policy, shared by every command that loads one.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Context;
use varek_policy::{Effective, Places, Request, assemble};
use varek_sandbox::Account;

use super::servers::{self, Server};

#[derive(Clone, Default, clap::Args)]
pub struct Selection {
    /// A policy file, or a pack's name [default: the configured one, or else the baseline]
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    /// Use the baseline, whatever varek.conf says
    #[arg(long, conflicts_with = "policy")]
    baseline: bool,
    /// Add a profile, by name or file; `none` stops one being picked from the command
    #[arg(long, value_name = "NAME")]
    profile: Vec<OsString>,
    /// A line to put in front of the policy; may be repeated
    #[arg(long, value_name = "LINE")]
    rule: Vec<OsString>,
    /// Confine a local MCP server: it gets only the system's programs and libraries, and its `for=NAME` rules
    #[arg(long, value_name = "NAME=PATH", value_parser = Server::parse)]
    mcp: Vec<Server>,
    /// A policy that every call must satisfy as well, besides /etc/varek/ceiling.policy
    #[arg(long, value_name = "FILE")]
    ceiling: Option<PathBuf>,
}

impl Selection {
    pub fn of(policy: Option<PathBuf>) -> Self {
        Self { policy, ..Self::default() }
    }

    /// For a run as this account from the current folder. The caller adds the command, `dry_run` and `protect`.
    pub fn request(self, account: &Account, places: &Places) -> anyhow::Result<Request> {
        let real = env::current_dir().context("cannot find the current folder")?;
        let as_typed = env::var_os("PWD")
            .map(PathBuf::from)
            .filter(|typed| typed.is_absolute() && varek_policy::resolve(typed) == real);
        Ok(Request {
            policy: if self.baseline { Some("baseline".into()) } else { self.policy },
            profiles: self.profile,
            rules: servers::around(&self.mcp, self.rule),
            ceiling: self.ceiling,
            uid: account.identity.uid,
            home: account.home.clone(),
            workspace: as_typed.unwrap_or(real),
            path: env::var_os("PATH").unwrap_or_default(),
            places: places.clone(),
            addresses: env::vars_os()
                .filter_map(|(name, value)| Some((name, varek_policy::url_authority(value.to_str()?).ok()?)))
                .collect(),
            variables: env::vars_os().filter(|(_, value)| !value.is_empty()).map(|(name, _)| name).collect(),
            ..Request::default()
        })
    }

    /// As `varek run` would make it with no other options.
    pub fn usual_request(self) -> anyhow::Result<Request> {
        let places = Places::discover()?;
        let account = places.run_as.as_deref().map_or_else(Account::invoking, Account::named)?;
        self.request(&account, &places)
    }

    pub fn load(self) -> anyhow::Result<Effective> {
        Ok(assemble(&self.usual_request()?)?)
    }
}

// For the commands whose operand is a policy.
#[derive(clap::Args)]
pub(super) struct Subject {
    /// A policy file, or a pack's name [default: what a run would use]
    #[arg(conflicts_with_all = ["policy", "baseline"])]
    file: Option<PathBuf>,
    #[command(flatten)]
    selection: Selection,
}

impl Subject {
    pub fn selection(self) -> Selection {
        Selection { policy: self.file.or(self.selection.policy), ..self.selection }
    }
}
