//! Claude Code and the Claude Agent SDK: a project's settings and MCP servers.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;
use varek_policy::Error;

use super::draft::file;
use super::{Draft, Need, load_if_present, shown};
use crate::Step;
use crate::call::PROCESS_EXEC;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Settings {
    permissions: Permissions,
    env: BTreeMap<String, Value>,
    enable_all_project_mcp_servers: bool,
    enabled_mcpjson_servers: Option<Vec<String>>,
    disabled_mcpjson_servers: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Permissions {
    allow: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Servers {
    mcp_servers: BTreeMap<String, Server>,
}

#[derive(Deserialize)]
struct Server {
    #[serde(rename = "type")]
    transport: Option<String>,
    url: Option<String>,
    command: Option<String>,
}

pub struct Project<'a> {
    pub folder: &'a Path,
    pub home: &'a Path,
    /// Finds a program as the agent's shell would.
    pub find_program: &'a dyn Fn(&str) -> Option<PathBuf>,
}

pub fn draft(project: &Project, draft: &mut Draft) -> Result<(), Error> {
    let mut all = Vec::<Settings>::new();
    for name in [".claude/settings.json", ".claude/settings.local.json"] {
        all.extend(load_if_present(&project.folder.join(name))?);
    }
    let servers: Option<Servers> = load_if_present(&project.folder.join(".mcp.json"))?;
    if all.is_empty() && servers.is_none() {
        return Err(Error::Refused(format!(
            "{} has no .claude/settings.json or .mcp.json",
            shown(project.folder)
        )));
    }
    draft.code(project.folder);
    draft.note("for Claude Code's own files, merge in `varek plan generate --from stream` of a short run");
    draft.host("model", &provider(&all));
    let rules = Vec::from_iter(all.iter().flat_map(|settings| &settings.permissions.allow));
    rules.iter().for_each(|rule| project.allow(rule, draft));

    let listed = Vec::from_iter(all.iter().filter_map(|settings| settings.enabled_mcpjson_servers.as_ref()));
    let takes_all = listed.is_empty() || all.iter().any(|settings| settings.enable_all_project_mcp_servers);
    for (name, server) in servers.unwrap_or_default().mcp_servers {
        let is_disabled = all.iter().any(|settings| settings.disabled_mcpjson_servers.contains(&name));
        if is_disabled || !(takes_all || listed.iter().any(|names| names.contains(&name))) {
            continue;
        }
        let whole = format!("mcp__{name}");
        let tool = |rule: &&String| match rule.strip_prefix(&whole)? {
            "" => Some("*".to_owned()),
            rest => rest.strip_prefix("__").map(String::from),
        };
        let tools = Vec::from_iter(rules.iter().filter_map(tool));
        let tools = (!tools.is_empty() && !tools.iter().any(|tool| tool.contains('*'))).then_some(tools);
        match (server.url.map(|url| with_defaults(&url)), server.command) {
            (Some(url), _) if url.contains("${") => {
                draft.gap(&format!("MCP server {name}, whose URL has a variable"))
            }
            (Some(url), _) if server.transport.as_deref() == Some("sse") => draft.host(&whole, &url),
            (Some(url), _) => draft.http_server(&name, &url, tools),
            (None, Some(command)) => draft.need(Need::StdioServer { name, command }),
            (None, None) => draft.gap(&format!("MCP server {name}, which has no `url` and no `command`")),
        }
    }
    let agents = project.folder.join(".claude/agents").read_dir().into_iter().flatten().flatten();
    let mut agents = Vec::from_iter(agents.map(|entry| shown(entry.file_name().as_ref())));
    agents.sort();
    for name in agents.iter().filter_map(|name| name.strip_suffix(".md")) {
        draft.note(&format!("the sub-agent {name} runs in the same process, under these steps"));
    }
    Ok(())
}

/// Replaces each `${NAME:-DEFAULT}`.
fn with_defaults(text: &str) -> String {
    let mut pieces = text.split("${");
    let start = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(start, |done, piece| {
        let default = piece.split_once('}').and_then(|(inner, rest)| Some((inner.split_once(":-")?.1, rest)));
        default
            .map_or_else(|| format!("{done}${{{piece}"), |(default, rest)| format!("{done}{default}{rest}"))
    })
}

fn provider(all: &[Settings]) -> String {
    let variable = |name: &str| {
        let value = all.iter().rev().find_map(|settings| settings.env.get(name))?;
        let text = value.as_str().map_or_else(|| value.to_string(), String::from);
        Some(text).filter(|text| !matches!(&**text, "" | "0" | "false"))
    };
    if variable("CLAUDE_CODE_USE_BEDROCK").is_some() {
        let region = variable("AWS_REGION").unwrap_or("us-east-1".into());
        variable("ANTHROPIC_BEDROCK_BASE_URL")
            .unwrap_or(format!("https://bedrock-runtime.{region}.amazonaws.com"))
    } else if variable("CLAUDE_CODE_USE_VERTEX").is_some() {
        let region =
            variable("CLOUD_ML_REGION").filter(|region| region != "global").map(|region| region + "-");
        let usual = format!("https://{}aiplatform.googleapis.com", region.unwrap_or_default());
        variable("ANTHROPIC_VERTEX_BASE_URL").unwrap_or(usual)
    } else {
        variable("ANTHROPIC_BASE_URL").unwrap_or("https://api.anthropic.com".into())
    }
}

impl Project<'_> {
    fn allow(&self, rule: &str, draft: &mut Draft) {
        let call = rule.strip_suffix(')').and_then(|rule| rule.split_once('('));
        let (tool, argument) = call.unwrap_or((rule, "*"));
        match tool {
            "Read" | "Grep" | "Glob" => {
                draft.step("read", file(self.path(argument).as_os_str().as_bytes(), false))
            }
            "Edit" | "Write" | "MultiEdit" | "NotebookEdit" => {
                draft.step("write", file(self.path(argument).as_os_str().as_bytes(), true))
            }
            "WebFetch" => match argument.strip_prefix("domain:").filter(|host| !host.contains('*')) {
                Some(host) => draft.host("fetch", &format!("https://{host}")),
                None => draft.gap(&format!("{rule}, which names no single host")),
            },
            "Bash" => {
                let name = argument.split([' ', ':', '*']).next().unwrap_or_default();
                match (self.find_program)(name) {
                    Some(path) => draft
                        .step(&format!("run_{name}"), Step::new(PROCESS_EXEC, path.as_os_str().as_bytes())),
                    None => draft.gap(&format!("{rule}, which names no program on PATH")),
                }
            }
            _ if tool.starts_with("mcp__") => {}
            _ => draft.note(&format!("{rule} runs in the agent's own process")),
        }
    }

    /// A pattern's file, or the folder before its first wildcard. One slash is the project; two are the root.
    fn path(&self, pattern: &str) -> PathBuf {
        let wildcard = pattern.find(['*', '?', '[', '{']);
        let fixed =
            wildcard.map_or(pattern, |at| &pattern[..pattern[..at].rfind('/').map_or(0, |slash| slash + 1)]);
        let path = match (fixed.strip_prefix("//"), fixed.strip_prefix("~/")) {
            (Some(absolute), _) => Path::new("/").join(absolute),
            (_, Some(rest)) => self.home.join(rest),
            _ => self.folder.join(fixed.trim_start_matches('/')),
        };
        if wildcard.is_some() || path.is_dir() { path.join("") } else { path }
    }
}
