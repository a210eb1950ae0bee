//! watsonx Orchestrate: the specifications of agents and toolkits.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_yaml_ng::Value;
use varek_policy::{Error, read_text};

use super::{Draft, Need, load, shown};

const MAX_DEPTH: usize = 8;
/// By the start of an agent's `llm`.
const PROVIDERS: &[(&str, &str)] = &[
    ("groq", "https://api.groq.com"),
    ("openai", "https://api.openai.com"),
    ("anthropic", "https://api.anthropic.com"),
    ("google", "https://generativelanguage.googleapis.com"),
    ("mistral-ai", "https://api.mistral.ai"),
];

#[derive(Deserialize)]
struct Agent {
    name: String,
    llm: Option<String>,
    toolkits: Option<Vec<String>>,
    tools: Option<Vec<String>>,
    collaborators: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Toolkit {
    name: String,
    #[serde(alias = "server_url")]
    url: Option<String>,
    transport: Option<String>,
    command: Option<String>,
    tools: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct External {
    name: String,
    api_url: String,
}

/// For every agent of a folder, with the toolkits that they use. `region` is that of watsonx.ai.
pub fn draft(project: &Path, region: Option<&str>, draft: &mut Draft) -> Result<(), Error> {
    let (mut agents, mut toolkits, mut externals) = (Vec::<Agent>::new(), Vec::<Toolkit>::new(), Vec::new());
    for file in specifications(project, MAX_DEPTH)? {
        // A project holds other programs' files too, which need not be anything that can be read here.
        let text = String::from_utf8_lossy(&read_text(&file)?).into_owned();
        if !(text.contains("kind") && ["native", "mcp", "external"].iter().any(|kind| text.contains(kind))) {
            continue;
        }
        match load::<Value>(&file)?.get("kind").and_then(Value::as_str) {
            Some("native") => agents.push(load(&file)?),
            Some("mcp") => toolkits.push(load(&file)?),
            Some("external") => externals.push(load::<External>(&file)?),
            _ => {}
        }
    }
    if agents.is_empty() {
        return Err(Error::Refused(format!("{} has no specification with `kind: native`", shown(project))));
    }
    draft.code(if project.is_dir() { project } else { project.parent().unwrap_or(project) });
    for agent in &agents {
        draft.note(&format!("agent {}", agent.name));
        let llm = agent.llm.as_deref().unwrap_or("watsonx/");
        let provider = llm.trim_start_matches("virtual-model/").split('/').next().unwrap_or_default();
        if provider == "watsonx" {
            draft.host("model", &format!("https://{}.ml.cloud.ibm.com", region.unwrap_or("us-south")));
            draft.host("model_login", "https://iam.cloud.ibm.com");
        } else if let Some((_, url)) = PROVIDERS.iter().find(|(name, _)| *name == provider) {
            draft.host("model", url);
        } else {
            draft.gap(&format!("the host of the model {llm}; give it with --model-host"));
        }
        let whole = agent.toolkits.iter().flatten().map(|toolkit| (&**toolkit, None));
        let single = agent.tools.iter().flatten().filter_map(|tool| tool.split_once(':'));
        for (name, tool) in whole.chain(single.map(|(toolkit, tool)| (toolkit, Some(tool)))) {
            match toolkits.iter().find(|toolkit| toolkit.name == name) {
                Some(toolkit) => toolkit.draft(tool, draft),
                None => draft.gap(&format!("the toolkit {name}, which has no specification here")),
            }
        }
        for tool in agent.tools.iter().flatten().filter(|tool| !tool.contains(':')) {
            draft.note(&format!("the tool {tool} runs in the agent's own process"));
        }
        for name in agent.collaborators.iter().flatten() {
            if let Some(external) = externals.iter().find(|external| external.name == *name) {
                draft.host(name, &external.api_url);
            } else if !agents.iter().any(|agent| agent.name == *name) {
                draft.gap(&format!("the collaborator {name}, which has no specification here"));
            }
        }
    }
    Ok(())
}

impl Toolkit {
    /// For one of its tools, or for all that it lists.
    fn draft(&self, tool: Option<&str>, draft: &mut Draft) {
        let listed =
            self.tools.clone().filter(|tools| !tools.is_empty() && !tools.iter().any(|tool| tool == "*"));
        let name = self.name.clone();
        match (&self.url, self.command.clone()) {
            (Some(url), _) if self.transport.as_deref() == Some("sse") => draft.host(&name, url),
            (Some(url), _) => draft.http_server(&name, url, tool.map(|tool| vec![tool.into()]).or(listed)),
            (None, Some(command)) => draft.need(Need::StdioServer { name, command }),
            (None, None) => draft.gap(&format!("the toolkit {name}, which has no `url` and no `command`")),
        }
    }
}

/// The YAML and JSON files at or beneath a path, in order, without those of hidden or installed folders.
fn specifications(path: &Path, depth: usize) -> Result<Vec<PathBuf>, Error> {
    if !path.is_dir() {
        let ending = path.extension().unwrap_or_default();
        return Ok(Vec::from_iter(
            ["yaml", "yml", "json"].iter().any(|it| ending == *it).then(|| path.into()),
        ));
    }
    let entries = path.read_dir().map_err(|cause| Error::file("list", path, cause))?.flatten();
    let mut children = Vec::from_iter(entries.map(|entry| entry.path()));
    children.retain(|child| {
        let name = child.file_name().unwrap_or_default().to_string_lossy();
        let is_installed = name == "node_modules" || child.join("pyvenv.cfg").exists();
        depth > 0 && !name.starts_with('.') && !is_installed && (child.is_file() || !child.is_symlink())
    });
    children.sort();
    let found: Result<Vec<_>, _> = children.iter().map(|child| specifications(child, depth - 1)).collect();
    Ok(found?.concat())
}
