//! Bedrock AgentCore: a project as its command line tool keeps it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use varek_policy::Error;

use super::{Draft, load, load_if_present};

/// Where the service unpacks a runtime's code.
const CODE: &str = "/var/task";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Project {
    #[serde(default, alias = "agents")]
    runtimes: Vec<Runtime>,
    #[serde(default)]
    memories: Vec<Named>,
    #[serde(default)]
    credentials: Vec<Named>,
    #[serde(default)]
    agent_core_gateways: Vec<Gateway>,
    name: String,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Runtime {
    name: String,
    instrumentation: Option<Instrumentation>,
    #[serde(default)]
    filesystem_configurations: Vec<BTreeMap<String, Mount>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Instrumentation {
    enable_otel: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Mount {
    mount_path: PathBuf,
}

#[derive(Deserialize)]
struct Gateway {
    name: String,
    #[serde(default)]
    targets: Vec<GatewayTarget>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct GatewayTarget {
    name: String,
    tool_definitions: Option<Vec<Named>>,
}

#[derive(Deserialize)]
struct Deployment {
    name: String,
    region: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct State {
    targets: BTreeMap<String, Deployed>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Deployed {
    resources: Resources,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resources {
    gateways: BTreeMap<String, DeployedGateway>,
    mcp: Option<Box<Resources>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DeployedGateway {
    gateway_url: Option<String>,
}

/// For the project's first deployment target. `region` replaces that target's.
pub fn draft(folder: &Path, region: Option<&str>, draft: &mut Draft) -> Result<(), Error> {
    let folder = folder.join("agentcore");
    let project: Project = load(&folder.join("agentcore.json"))?;
    let deployments: Vec<Deployment> = load_if_present(&folder.join("aws-targets.json"))?.unwrap_or_default();
    let mut state: State = load_if_present(&folder.join(".cli/deployed-state.json"))?.unwrap_or_default();
    let deployment = deployments.first();
    let region = region.or(deployment.map(|it| &*it.region)).unwrap_or_else(|| {
        draft.gap("any region but us-east-1, since aws-targets.json names none; give one with --region");
        "us-east-1"
    });
    let deployed = deployment.and_then(|it| state.targets.remove(&it.name)).unwrap_or_default().resources;
    let service = |name| format!("https://{name}.{region}.amazonaws.com");

    draft.code(CODE.as_ref());
    draft.note(&format!(
        "project {}; its files do not say which model it uses, so give --model-host",
        project.name
    ));
    if !project.memories.is_empty() || !project.credentials.is_empty() {
        draft.host("agentcore_data", &service("bedrock-agentcore"));
    }
    for credential in &project.credentials {
        draft.note(&format!("AWS releases the credential {} through that host", credential.name));
    }
    for runtime in &project.runtimes {
        if runtime.instrumentation.as_ref().and_then(|it| it.enable_otel) != Some(false) {
            draft.host("otel_traces", &service("xray"));
            draft.host("otel_logs", &service("logs"));
        }
        for mount in runtime.filesystem_configurations.iter().flat_map(BTreeMap::values) {
            draft.folder(&format!("mount_{}", runtime.name), &mount.mount_path, true);
        }
    }
    for Gateway { name, targets } in &project.agent_core_gateways {
        let mut places = [&deployed].into_iter().chain(deployed.mcp.as_deref());
        let Some(url) = places.find_map(|it| it.gateways.get(name)?.gateway_url.as_ref()) else {
            draft.gap(&format!("the gateway {name}, which has no URL until it is deployed"));
            continue;
        };
        let tools_of = |target: &GatewayTarget| {
            let tools = target.tool_definitions.as_ref()?.iter();
            Some(Vec::from_iter(tools.map(|tool| format!("{}___{}", target.name, tool.name))))
        };
        let tools: Option<Vec<_>> = targets.iter().map(tools_of).collect();
        draft.http_server(name, url, tools.map(|tools| tools.concat()));
    }
    Ok(())
}
