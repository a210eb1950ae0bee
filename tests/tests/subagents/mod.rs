//! Sub-agents and local MCP servers. Most are copies of the probe, which the test talks to through their launcher.

mod apart;
mod launching;
mod rules;
mod stdio;

use varek_tests::{Agent, Finished, Launch, Record, SYSTEM_RULES, Site, Stream};

const SERVER: &str = "$SITE/outside/bin/server";

/// What lets a confined sub-agent start, and use `$SITE/outside/own`.
fn rules_for(name: &str) -> String {
    let own = "allow path exact $SITE/outside/own\nallow path $SITE/outside/own/";
    let lines = SYSTEM_RULES.lines().chain(own.lines()).filter(|line| !line.is_empty());
    lines.map(|line| format!("{line} for={name}\n")).collect()
}

/// A run in which the probe is installed as the MCP server `tool`. It cannot use the workspace, nor the agent `own`.
fn with_server<'a>(site: &'a Site, rules: &str) -> Launch<'a> {
    site.install("$PROBE", SERVER);
    site.make("notes=agents ../outside/own/data=servers");
    site.run(&format!("mcp server tool exec {SERVER}\n{rules}\n{}", rules_for("tool")))
}

/// A conversation with the probe that an agent's shell script ends by launching.
#[track_caller]
fn talk_through<'a>(site: &'a Site, launch: &Launch, script: &str) -> Agent<'a> {
    Agent::start(site, launch.command(&["/bin/sh", "-ec", script]), Some(launch.log.clone()))
}

#[track_caller]
fn audited(site: &Site, run: Finished) -> Stream {
    site.varek(&["audit", run.log()]).exited(0);
    run.stream()
}

/// A record's `obo`, joined by spaces.
fn for_whom(record: &Record) -> String {
    record.0["obo"]
        .as_array()
        .unwrap()
        .iter()
        .map(|link| link.as_str().unwrap())
        .collect::<Vec<_>>()
        .join(" ")
}
