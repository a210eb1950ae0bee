//! The real LangGraph and OpenAI Agents SDK, with a scripted model on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::path::Path;

use serde_json::{Value, json};
use varek_tests::{Server, Site, any_site, in_vm, skip};

use super::{PLAN, audited, steps_of};
use crate::egress::world::python_with;

/// A chat model that calls the tool `read_note`, and then answers with what that returned.
fn scripted_model() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let answer = |client: std::net::TcpStream| {
        let mut client = BufReader::new(client);
        let head = (&mut client).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let lengths =
            head.filter_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
        let length = lengths.last()?;
        let request: Value = serde_json::from_reader((&mut client).take(length)).ok()?;
        let last = request["messages"].as_array()?.last()?;
        let call =
            json!({ "id": "1", "type": "function", "function": { "name": "read_note", "arguments": "{}" } });
        let message = match last["role"] == "tool" {
            true => {
                json!({ "role": "assistant", "content": format!("the note says {}", last["content"].as_str()?) })
            }
            false => json!({ "role": "assistant", "content": null, "tool_calls": [call] }),
        };
        let choices = [json!({ "index": 0, "finish_reason": "stop", "message": message })];
        let body =
            json!({ "id": "1", "object": "chat.completion", "created": 0, "model": "m", "choices": choices });
        let head = "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nConnection: close";
        write!(client.get_mut(), "{head}\r\n\r\n{body}").ok()
    };
    std::thread::spawn(move || listener.incoming().flatten().for_each(|client| _ = answer(client)));
    address
}

/// Installs the agent, and returns an interpreter for it.
fn project(site: &Site, code: &str) -> Option<String> {
    if in_vm() {
        skip("the frameworks take minutes to import in a virtual machine");
        return None;
    }
    site.write("agent.py", code);
    site.write("note.txt", "hello");
    python_with(&["langgraph", "langchain-openai", "openai-agents"]).map(|(python, _)| python)
}

/// Generates the plan, runs the agent held to it, and returns the plan's steps.
fn runs_held(site: &Site, python: &str, from: &[&str], rules: &str) -> Vec<String> {
    let model = scripted_model();
    let variable = format!("MODEL_URL=http://{model}/v1");
    let options = ["plan", "generate", "--python", python, "--env", &variable, "-o", PLAN, "--from"];
    site.varek(&[&options, from].concat()).exited(0);
    let steps = steps_of(site, &site.read(PLAN));
    assert!(steps.contains(&format!("net_connect {model}")), "{steps:#?}");

    // The baseline reads the toolchains that are on PATH.
    let real = Path::new(python).canonicalize().unwrap();
    let [own, base] = [Path::new(python), &real].map(|it| it.parent().unwrap().display());
    let rules = format!("use baseline\nallow host {model}\n{rules}");
    let run = site.run_baseline().policy(&rules).under(&["env", &format!("PATH={own}:{base}:/usr/bin")]);
    let run = run.options(&["--env", &variable, "--plan", PLAN, "--hold-to-plan"]);
    let run = run.output(&[python, "-B", "agent.py"]).exited(0).said("the note says hello");
    let stream = audited(site, &run);
    let refusals =
        Vec::from_iter(stream.refusals().iter().map(|it| [it.text("action"), it.object()].join(" ")));
    assert_eq!(refusals, [""; 0]);
    steps
}

#[test]
fn langgraph() {
    let site = any_site();
    let Some(python) = project(&site, include_str!("langgraph_agent.py")) else { return };
    site.write("langgraph.json", "{\n\"graphs\": { \"main\": 7 } }");
    site.varek(&["plan", "generate", "--from", "langgraph"]).exited(2).said("langgraph.json:2: ");
    site.write("langgraph.json", r#"{ "dependencies": ["."], "graphs": { "main": "./agent.py:graph" } }"#);
    runs_held(&site, &python, &["langgraph"], "");
}

#[test]
fn openai_agents() {
    let site = any_site();
    let Some(python) = project(&site, include_str!("openai_agent.py")) else { return };
    let rules = "proxy inspect\nallow host wiki.test:443\nallow mcp https://wiki.test/mcp *";
    let steps = runs_held(&site, &python, &["openai-agents", "--entry", "agent.py:agent"], rules);
    assert!(
        steps.contains(&"mcp_call https://wiki.test/mcp method=tools/call name=ask".into()),
        "{steps:#?}"
    );
    assert!(!steps.iter().any(|step| step.contains("api.openai.com")), "{steps:#?}");
}

#[test]
fn an_import_cannot_write_to_the_project_or_reach_the_network() {
    let (site, server) = (any_site(), Server::tcp("server"));
    site.write("agent.py", include_str!("restless_agent.py"));
    site.write(".env", "KEY=real");
    let port = format!("PORT={}", server.address.port());
    let generate = ["plan", "generate", "--from", "langgraph", "--entry", "agent.py:graph", "--env", &port];
    let before = site.tree("$SITE/work", true);
    let run = site.varek(&generate).exited(0).said("done: scratch\n");
    assert!(run.stdout.starts_with("# ") && site.tree("$SITE/work", true) == before && server.visits() == 0);
    assert!(!site.has("../outside/made"));

    site.varek(&[&generate[..], &["--no-confine"]].concat())
        .said("done: scratch project beside key network\n");
    assert!(site.has("made") && server.visits() == 1);
}
