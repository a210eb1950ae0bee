//! `secrets.conf`: where the stores are, and how to log in to them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::{Failure, SECRETS_CONF};

const KEYS: [&str; 9] = [
    "vault_addr",
    "vault_token_file",
    "vault_ca",
    "aws_region",
    "aws_endpoint",
    "aws_ca",
    "aws_credentials_file",
    "aws_imds",
    "oidc_ca",
];

pub struct Conf {
    pub path: PathBuf,
    values: HashMap<String, String>,
}

impl Conf {
    /// The default file may be absent; one that the user named may not.
    pub fn load(named: Option<&Path>) -> Result<Self, Failure> {
        let path = named.unwrap_or(Path::new(SECRETS_CONF));
        match named.is_some() || path.exists() {
            true => Self::parse(path, &crate::read_text(path)?),
            false => Self::parse(path, ""),
        }
    }

    /// One `KEY = VALUE` or `KEY VALUE` on a line. A mistaken line may hold a secret, so no message repeats one.
    fn parse(path: &Path, text: &str) -> Result<Self, Failure> {
        let mut values = HashMap::new();
        for (line, number) in text.lines().map(str::trim).zip(1..) {
            let fault = |why: String| Err(format!("{}:{number}: {why}", path.display()).into());
            if line.contains('\r') {
                return fault("a line ends in a bare carriage return; save the file with LF or CRLF".into());
            }
            let starts_comment = |at: usize| at == 0 || line[..at].ends_with([' ', '\t']);
            let comment = line.match_indices('#').map(|(at, _)| at).find(|&at| starts_comment(at));
            let line = line[..comment.unwrap_or(line.len())].trim_end();
            if line.is_empty() {
                continue;
            }
            let (key, rest) = line.split_at(line.find(['=', ' ', '\t']).unwrap_or(line.len()));
            let (key, value) = (key.to_lowercase(), rest.trim_start().trim_start_matches('=').trim());
            if !KEYS.contains(&key.as_str()) {
                return fault(format!("unknown setting; the settings are {}", KEYS.join(", ")));
            }
            if value.is_empty() {
                return fault(format!("`{key}` needs a value"));
            }
            if values.insert(key.clone(), value.trim_matches('"').to_owned()).is_some() {
                return fault(format!("`{key}` is set twice"));
            }
        }
        Ok(Self { path: path.into(), values })
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(String::as_str)
    }

    /// A relative path starts at the folder of this file.
    pub fn file(&self, key: &str) -> Option<PathBuf> {
        Some(self.path.with_file_name(self.get(key)?))
    }

    pub fn missing(&self, key: &str) -> String {
        format!("set `{key}` in {}", self.path.display())
    }
}

#[test]
fn settings_are_read_as_people_write_them() {
    let parse = |text| Conf::parse(Path::new("/etc/s.conf"), text).map_err(|error| error.to_string());
    let conf =
        parse("# x\r\n\r\nVAULT_ADDR = \"https://v:8200\"\r\nvault_ca\tca.pem\naws_ca=/a.pem").unwrap();
    assert_eq!(conf.get("vault_addr"), Some("https://v:8200"));
    assert_eq!(conf.file("vault_ca"), Some("/etc/ca.pem".into()));
    assert_eq!(conf.file("aws_ca"), Some("/a.pem".into()));
    for (text, why) in [
        ("\nhvs.token", "/etc/s.conf:2: unknown setting"),
        ("aws_ca", "/etc/s.conf:1: `aws_ca` needs a value"),
        ("aws_ca a\naws_ca b", "/etc/s.conf:2: `aws_ca` is set twice"),
    ] {
        assert!(parse(text).err().unwrap().starts_with(why), "{text}");
    }
}

#[test]
fn a_comment_may_follow_a_value_and_a_bare_carriage_return_is_named() {
    let parse = |text| Conf::parse(Path::new("conf"), text).map_err(|error| error.to_string());
    let conf = parse("# stores\r\naws_region = eu-west-1\t# near\r\nvault_ca = a#b\r\n").unwrap();
    assert_eq!((conf.get("aws_region"), conf.get("vault_ca")), (Some("eu-west-1"), Some("a#b")));
    assert!(parse("# stores\raws_region = x\r").is_err_and(|why| why.starts_with("conf:1: a line ends")));
}
