//! Plans drafted from files and from streams.

use varek_tests::{Finished, Server, Site, any_site, on_each_backend};

use super::{PLAN, audited, steps_of};

fn generate(site: &Site, from: &str) -> Finished {
    site.varek(&["plan", "generate", "--from", from, "--no-runtime"])
}

/// The steps that open an MCP session, and one for each tool.
fn mcp(url: &str, tools: &[&str]) -> Vec<String> {
    let opening = ["initialize", "notifications/initialized", "tools/list"].map(String::from);
    let calls = tools.iter().map(|tool| format!("tools/call {tool}").trim_end().to_owned());
    opening.into_iter().chain(calls).map(|rest| format!("mcp_call {url} method={rest}")).collect()
}

#[track_caller]
fn assert_steps(site: &Site, run: &Finished, plain: &str, servers: &[Vec<String>]) {
    let wanted = plain.lines().map(|line| line.trim().to_owned()).chain(servers.concat());
    let (mut wanted, mut found) = (Vec::from_iter(wanted), steps_of(site, &run.stdout));
    wanted.sort();
    found.sort();
    assert_eq!(found, wanted);
}

#[test]
fn claude() {
    let site = any_site();
    site.write(
        ".claude/settings.json",
        "\u{feff}".to_owned()
            + r#"{ "permissions": { "allow": [
                "Read(./src/**/*.rs)", "Grep(//srv/docs/**)", "Edit(/out/*.md)", "Write(notes.txt)", "Read(a b/**)",
                "WebFetch(domain:docs.rs)", "Bash(env -i:*)", "Bash(no-such-program *)", "mcp__wiki__ask",
                "mcp__wiki__x\naction evil file_open /", "Task\naction evil file_open /" ] },
              "env": { "CLAUDE_CODE_USE_BEDROCK": 1, "AWS_REGION": "eu-west-1" },
              "enabledMcpjsonServers": ["wiki", "all", "Local-Files"] }"#,
    );
    site.write(
        ".mcp.json",
        r#"{ "mcpServers": { "wiki": { "type": "http", "url": "${BASE:-https://wiki.test}/mcp" },
             "all": { "url": "https://all.test/mcp" }, "off": { "url": "https://off.test/mcp" },
             "Local-Files": { "command": "/opt/files" } } }"#,
    );
    site.make(".claude/agents/reviewer.md=");
    let run =
        generate(&site, "claude").exited(0).said("not covered: Bash(no-such").said("sub-agent reviewer");
    let plain = "net_connect bedrock-runtime.eu-west-1.amazonaws.com:443
        file_open $WORK/src/ open=read
        file_open /srv/docs/ open=read
        file_open $WORK/out/
        file_open $WORK/notes.txt
        net_connect docs.rs:443
        process_exec /usr/bin/env
        subagent local_files";
    let wiki = mcp("https://wiki.test/mcp", &["name=ask", r#"name="x\naction evil file_open /""#]);
    assert_steps(&site, &run, plain, &[wiki, mcp("https://all.test/mcp", &[""])]);
    assert!(run.stderr.contains("a b/"));
    site.varek(&["plan", "generate", "--from", "claude", "--policy", "baseline"])
        .exited(1)
        .said("UNKNOWN fetch");

    site.write(".mcp.json", "{ \"mcpServers\": {\n\"wiki\": {\n\"url\": 7 } } }");
    generate(&site, "claude").exited(2).said(".mcp.json:3: ");
}

#[test]
fn agentcore() {
    let site = any_site();
    site.write(
        "agentcore/agentcore.json",
        r#"{ "name": "Shop", "version": 1, "memories": [{ "name": "notes" }],
             "runtimes": [{ "name": "Clerk", "filesystemConfigurations": [{ "sessionStorage": { "mountPath": "/mnt/s" } }] }],
             "agentCoreGateways": [{ "name": "later", "targets": [] },
                 { "name": "gate", "targets": [{ "name": "orders", "toolDefinitions": [{ "name": "find" }] }] }] }"#,
    );
    site.write("agentcore/aws-targets.json", r#"[{ "name": "dev", "account": "1", "region": "eu-west-1" }]"#);
    site.write(
        "agentcore/.cli/deployed-state.json",
        r#"{ "targets": { "dev": { "resources": { "mcp": { "gateways": { "gate": { "gatewayUrl": "https://g.test/mcp" } } } } } } }"#,
    );
    let run = generate(&site, "agentcore").exited(0).said("not covered: the gateway later");
    let plain = "net_connect bedrock-agentcore.eu-west-1.amazonaws.com:443
        net_connect xray.eu-west-1.amazonaws.com:443
        net_connect logs.eu-west-1.amazonaws.com:443
        file_open /mnt/s/";
    assert_steps(&site, &run, plain, &[mcp("https://g.test/mcp", &["name=orders___find"])]);
    site.write("agentcore/aws-targets.json", "[\n{ \"name\": \"dev\",, }]");
    generate(&site, "agentcore").exited(2).said("aws-targets.json:2: ");
}

#[test]
fn watsonx() {
    let site = any_site();
    let boss = "kind: native\nname: boss\nllm: watsonx/ibm/granite\ncollaborators: [aide]\ntools: [\"db:ask\", add]\n";
    site.write("agents/boss.yaml", format!("\u{feff}{}", boss.replace('\n', "\r\n")));
    site.write(
        "agents/aide.json",
        r#"{ "kind": "native", "name": "aide", "llm": "groq/x", "toolkits": ["fs", "web"] }"#,
    );
    site.write("kits/db.yml", "kind: mcp\nname: db\nurl: https://db.test/mcp\ntools: [ask, drop]");
    site.write("kits/web.yml", "kind: mcp\nname: web\nurl: https://web.test/mcp\ntools: ['*']");
    site.write("kits/fs.yml", "kind: mcp\nname: fs\ncommand: /opt/fs");
    site.write("kits/idle.yml", "kind: mcp\nname: idle\nurl: https://idle.test/mcp");
    site.write("deploy.yaml", "kind: Service\n---\nkind: Pod\n");
    let plain = "net_connect us-south.ml.cloud.ibm.com:443
        net_connect iam.cloud.ibm.com:443
        net_connect api.groq.com:443
        subagent fs";
    let servers = [mcp("https://db.test/mcp", &["name=ask"]), mcp("https://web.test/mcp", &[""])];
    assert_steps(&site, &generate(&site, "watsonx").exited(0), plain, &servers);
    for broken in ["kind: mcp\nname: fs\ntools: 7", "kind: mcp\nname: fs\ntools: a: b"] {
        site.write("kits/fs.yml", broken);
        generate(&site, "watsonx").exited(2).said("fs.yml:3: ");
    }
}

#[test]
fn a_run_repeats_under_the_plan_of_its_stream() {
    on_each_backend(|site| {
        site.make("input=1 spare=2 looked=3 out/ hidden=4");
        (0..300).for_each(|number| site.write(&format!("many/{number}"), ""));
        let server = Server::tcp("api");
        let script = format!(
            "cat input many/* >out/new; mv out/new out/done; test -s looked; test -s hidden || true; $PROBE connect {}; rm out/done",
            server.address
        );
        let rules = format!(
            "allow host {}\nallow path /proc/ readonly\nallow path $WORK/hidden lookup\ndeny path $WORK/hidden",
            server.address
        );
        let first = site.run(&rules).shell(&script).exited(0);
        site.varek(&["plan", "generate", "--from", "stream", first.log(), "--no-runtime", "-o", PLAN])
            .exited(0)
            .said("hidden, which cannot be read");
        let steps = steps_of(site, &site.read(PLAN));
        assert!(steps.contains(&"file_open $WORK/many/ open=read".into()), "{steps:#?}");
        let held = || site.run(&rules).options(&["--plan", PLAN, "--hold-to-plan"]);
        let again = audited(site, &held().shell(&script).exited(0).said("ok api"));
        assert_eq!(again.refusals().len(), first.stream().refusals().len() + 1, "{:?}", again.refusals());
        held().shell("cat spare").exited(1);
        held().shell("echo >input").exited(2);

        let silent = site.run("record refusals").shell("true").exited(0);
        site.varek(&["plan", "generate", "--from", "stream", silent.log()]).exited(2).said("record");
    });
}
