//! What a step asks for, in the policy's terms.

use varek_common::flags;
use varek_policy::{Access, OPEN_FLAGS, Probe, choose_from, printable, server_url};

use crate::Step;

pub const FILE_OPEN: &str = "file_open";
pub const NET_CONNECT: &str = "net_connect";
pub const PROCESS_EXEC: &str = "process_exec";
pub const MCP_CALL: &str = "mcp_call";
pub const SUBAGENT: &str = "subagent";
pub const CREDENTIAL: &str = "credential";
pub const TOOLS_CALL: &str = "tools/call";

/// Each kind, with the fields that it takes besides `as`.
pub const KINDS: &[(&str, &[&str])] = &[
    (FILE_OPEN, &["open"]),
    (NET_CONNECT, &[]),
    (PROCESS_EXEC, &[]),
    (MCP_CALL, &["method", "name"]),
    (SUBAGENT, &["exec"]),
    (CREDENTIAL, &[]),
];

pub fn needs_header(step: &Step) -> bool {
    [MCP_CALL, SUBAGENT, CREDENTIAL].contains(&&*step.kind) || step.fields.contains_key("as")
}

#[derive(Clone, Debug)]
pub enum Call {
    /// Without a flag word it stands for all of them.
    Open {
        path: Vec<u8>,
        word: Option<u32>,
    },
    Connect(Probe),
    /// It may have to start this sub-agent.
    Launch {
        path: Vec<u8>,
        subagent: Option<String>,
    },
    /// A sub-agent whose program is left to its rule.
    SubAgent(String),
    Mcp {
        url: String,
        method: String,
        name: Option<String>,
    },
    Credential(String),
}

impl Step {
    /// The error says why no rule can decide the step.
    pub(crate) fn call(&self) -> Result<Call, String> {
        let target = || printable(&self.target);
        let text = |key| {
            let value = self.fields.get(key).map(|value| String::from_utf8(value.clone()));
            value.transpose().map_err(|_| format!("`{key}` is not UTF-8"))
        };
        Ok(match &*self.kind {
            FILE_OPEN => {
                let word = self.field("open").map(|names| flag_word(&names)).transpose()?;
                Call::Open { path: fold(&self.target)?, word }
            }
            NET_CONNECT => Call::Connect(match self.target.strip_prefix(b"unix:") {
                Some(path) => Probe::Unix { path: fold(path)? },
                None => match Probe::new(Access::Connect, &self.target, &[])? {
                    Probe::Connect(address) => {
                        Probe::Connect((address.ip().to_canonical(), address.port()).into())
                    }
                    named => named,
                },
            }),
            PROCESS_EXEC => Call::Launch { path: fold(&self.target)?, subagent: None },
            SUBAGENT => match self.fields.get("exec") {
                Some(path) => Call::Launch { path: fold(path)?, subagent: Some(target()) },
                None => Call::SubAgent(target()),
            },
            MCP_CALL => {
                let method = text("method")?.unwrap_or(TOOLS_CALL.into());
                Call::Mcp { url: server_url(&target())?, method, name: text("name")? }
            }
            CREDENTIAL => Call::Credential(target()),
            other => {
                let kinds = Vec::from_iter(KINDS.iter().map(|&(kind, _)| kind));
                return Err(format!("no rule decides a `{other}`; {}", choose_from(other, &kinds)));
            }
        })
    }

    /// The one spelling of the target that flow rules, signatures and merges see.
    pub fn canonical_target(&self) -> Vec<u8> {
        match self.call() {
            Ok(Call::Open { path, .. } | Call::Launch { path, subagent: None }) => path,
            Ok(Call::Connect(probe)) => probe.object().into(),
            Ok(Call::Mcp { url, .. }) => url.into(),
            _ => self.target.clone(),
        }
    }
}

/// Drops `.`, `..` and doubled slashes without looking at the disk, and keeps a final slash.
pub fn fold(path: &[u8]) -> Result<Vec<u8>, String> {
    if !path.starts_with(b"/") {
        return Err("the path is not absolute".into());
    }
    let mut names = vec![&b""[..]];
    for name in path.split(|&byte| byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => names.truncate((names.len() - 1).max(1)),
            _ => names.push(name),
        }
    }
    if path.ends_with(b"/") || names.len() == 1 {
        names.push(b"");
    }
    Ok(names.join(&b'/'))
}

fn flag_word(names: &str) -> Result<u32, String> {
    let mut names = names.split('|');
    let mode = match names.next() {
        Some("read" | "O_RDONLY") => 0,
        Some("O_WRONLY") => flags::WRONLY,
        Some("O_RDWR") => flags::RDWR,
        _ => {
            return Err(
                "`open` takes `read`, or O_RDONLY, O_WRONLY or O_RDWR with any flags after a `|`".into()
            );
        }
    };
    names.try_fold(mode, |word, name| match OPEN_FLAGS.iter().find(|(known, _)| *known == name) {
        // In libc these two names stand for two bits each.
        Some((_, flags::SYNC)) => Ok(word | flags::SYNC | flags::DSYNC),
        Some((_, flags::TMPFILE)) => Ok(word | flags::TMPFILE | flags::DIRECTORY),
        Some((_, bit)) => Ok(word | bit),
        None => Err(format!("`{name}` is not an open flag")),
    })
}
