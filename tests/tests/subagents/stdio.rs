//! The official MCP SDK's client and server, joined by pipes.

use varek_tests::on_each_backend;

use super::{audited, for_whom, rules_for};
use crate::egress::world::python;

#[test]
fn a_stdio_server_cannot_read_what_its_agent_can() {
    let Some((python, python_rules)) = python() else { return };
    on_each_backend(|site| {
        let peer = include_str!("stdio_peer.py");
        site.write("client.py", peer);
        site.install_script("../outside/bin/files", &format!("#!{python}\n{peer}"));
        site.make("notes=agents ../outside/own/data=servers");
        let servers: String = python_rules.lines().map(|line| format!("{line} for=files\n")).collect();
        let rules = format!(
            "mcp server files exec $SITE/outside/bin/files
             allow path $SITE/outside/bin/ readonly for=files
             {servers}{}{python_rules}",
            rules_for("files")
        );
        let paths = ["$WORK/notes", "/proc/AGENT/comm", "/proc/AGENT/environ", "$SITE/outside/own/data"];
        let run = site
            .run(&rules)
            .output(&[&[&*python, "client.py", "$SITE/outside/bin/files"], &paths[..]].concat());
        let run = run.exited(0);
        let expected = "agent read, server refused\n".repeat(3) + "agent refused, server read\n";
        assert_eq!(run.stdout, expected, "{}", run.stderr);

        let stream = audited(site, run);
        let refused = stream.about("/notes").into_iter().find(|record| !record.allowed()).unwrap();
        assert_eq!(for_whom(refused), "agent subagent:files#1");
    });
}
