//! `--mcp NAME=PATH`, spelt out as policy lines.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use anyhow::Context;
use varek_policy::quote;

/// What a program needs in order to start.
const RUNTIME: [&str; 12] = [
    "path /usr/ readonly",
    "path /lib/ readonly",
    "path /lib64/ readonly",
    "path exact /etc/ld.so.cache readonly",
    "path exact /etc/localtime readonly",
    "path exact /etc/ssl/openssl.cnf readonly",
    "path exact /etc/pki/tls/openssl.cnf readonly",
    "path /etc/crypto-policies/ readonly",
    "path /proc/self/ readonly",
    "path exact /dev/null",
    "path exact /dev/urandom readonly",
    "exec prefix /usr/",
];

#[derive(Clone)]
pub struct Server {
    name: String,
    /// Absolute, and as a policy spells it.
    path: String,
}

impl Server {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let is_word = |name: &str| !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_graphic());
        let (name, path) =
            text.split_once('=').filter(|(name, _)| is_word(name)).context("write NAME=PATH")?;
        let path = quote(std::path::absolute(path)?.as_os_str().as_bytes());
        Ok(Self { name: name.into(), path: path.context("no policy can name this path")? })
    }
}

/// The `--rule` lines go between the declarations and the servers' own rules, so they can name and override those.
pub fn around(servers: &[Server], rules: Vec<OsString>) -> Vec<OsString> {
    let declarations =
        servers.iter().map(|Server { name, path }| format!("mcp server {name} exec {path}").into());
    let allows = servers.iter().flat_map(|Server { name, path }| {
        let objects = RUNTIME.map(String::from).into_iter().chain([format!("path exact {path} readonly")]);
        objects.map(move |object| format!("allow {object} for={name}").into())
    });
    declarations.chain(rules).chain(allows).collect()
}
