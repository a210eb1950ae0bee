//! LangGraph and the OpenAI Agents SDK, whose agents exist only once their code has been imported.
//!
//! That runs the project's code, so the caller runs [`ADAPTER`] confined by [`confinement`].

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use varek_policy::{Error, printable, quote, resolve};

use super::{Draft, Need, load, shown};

/// A Python program. It takes a framework's name and entries, and prints a JSON list of [`Need`]s.
pub const ADAPTER: &str = include_str!("../../adapters/inspect_agent.py");

#[derive(Deserialize)]
struct Manifest {
    graphs: BTreeMap<String, Graph>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a graph is \"FILE.py:NAME\", or an object with that as its `path`")]
enum Graph {
    Entry(String),
    Described { path: String },
}

/// The `FILE.py:NAME` of each graph in a project's langgraph.json.
pub fn graphs(project: &Path) -> Result<Vec<String>, Error> {
    let file = project.join("langgraph.json");
    let graphs = load::<Manifest>(&file)?.graphs.into_values();
    let entries = Vec::from_iter(graphs.map(|(Graph::Entry(path) | Graph::Described { path })| path));
    let none = || Error::Text(format!("{}:1: `graphs` names no graph", shown(&file)));
    Some(entries).filter(|entries| !entries.is_empty()).ok_or_else(none)
}

/// The lines to put in front of the baseline, which allows no host, for a run in the project's folder. The interpreter
/// can be read, and only what the run has its own of can be written.
pub fn confinement(project: &Path, python: &Path) -> Result<Vec<String>, Error> {
    let mut folders = vec![project.to_owned()];
    // A virtual environment, and the installation behind it.
    for prefix in [python.into(), resolve(python)].iter().filter_map(|it: &PathBuf| it.ancestors().nth(2)) {
        folders.extend(["bin", "lib", "lib64", "pyvenv.cfg"].map(|name| resolve(&prefix.join(name))));
    }
    let mut lines = vec!["limit time 5m".to_owned()];
    for folder in &folders {
        for (matcher, path) in [("exact", folder.clone()), ("prefix", folder.join(""))] {
            let unnamable = || Error::Refused(format!("no rule can name {}", shown(folder)));
            let path = quote(path.as_os_str().as_bytes()).ok_or_else(unnamable)?;
            lines.push(format!("deny path {matcher} {path} write"));
            // The baseline reads the project, except for its credentials.
            lines.extend((folder != project).then(|| format!("allow path {matcher} {path} readonly")));
        }
    }
    let scratch = ["allow path exact /dev/null", "allow path /tmp/ write", "allow path /dev/shm/ write"];
    lines.extend(scratch.into_iter().chain(["deny path glob ** write"]).map(String::from));
    Ok(lines)
}

/// `report` is what the adapter printed.
pub fn draft(project: &Path, report: &[u8], draft: &mut Draft) -> Result<(), Error> {
    let needs: Vec<Need> = serde_json::from_slice(report).map_err(|error| {
        Error::Refused(format!(
            "the adapter's report is unreadable: {}",
            printable(error.to_string().as_bytes())
        ))
    })?;
    draft.code(project);
    draft.note("run Python with -B, or it tries to write bytecode beside the code");
    needs.into_iter().for_each(|need| draft.need(need));
    Ok(())
}
