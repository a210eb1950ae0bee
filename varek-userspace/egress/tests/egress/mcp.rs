//! Remote MCP calls, and the tokens that go with them.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};

use crate::credentials::bearer;
use crate::harness::*;

pub const JSON: &str = "Content-Type: application/json\r\n";
pub const READ: &str =
    r#"{"jsonrpc":"2.0","id":7,"method":"tools/call","params":{"name":"read","arguments":{"name":1}}}"#;
const RULES: &str = "deny mcp https://api.test:PORT/mcp tools/call delete\nallow mcp https://api.test:PORT/mcp tools/call re*\n\
    allow mcp https://api.test:PORT/mcp notifications/* max_body=99\nallow mcp https://api.test:PORT/mcp resources/read file:///a/*\n\
    allow request * https://api.test:PORT/**\nallow request * https://api.test:PORT/**?**";
pub const FAR_FUTURE: u64 = 1 << 40;

pub fn post(run: &Run, server: &Server, headers: &str, body: &str) -> Message {
    run.inspected("api.test", server).request("POST /mcp", headers, body.as_bytes())
}

#[test]
fn calls_are_decided_by_method_and_name() {
    let server = Server::https();
    let run = Setup::new().start(&policy("inspect", &[&server], RULES));
    let notice = r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#;
    let resource = r#"{"jsonrpc":"2.0","id":"a","method":"resources/read","params":{"uri":"file:///a/b"}}"#;
    for (body, reason) in [
        (READ.replace("read", "delete"), "policy_match"),
        (READ.replace("read", r"\u0064elete"), "policy_match"),
        (READ.replace("read", "write"), "default_deny_unknown"),
        (READ.replace("read", "delete#read"), "default_deny_unknown"),
        (resource.replace("/a/", "/c/"), "default_deny_unknown"),
        (format!("{notice:100}"), "max_body"),
    ] {
        let reply = post(&run, &server, JSON, &body);
        let [asked, error] = [&body, &reply.text()].map(|text| text.parse::<Value>().unwrap());
        assert_eq!(
            (reply.status(), &error["error"]["code"], &error["id"]),
            (403, &json!(-32000), &asked["id"])
        );
        assert!(run.refused(reason).mcp.is_some());
    }
    server.received_only(&[]);

    let agreeing =
        "Content-Type: application/json; charset=UTF-8\r\nMcp-Method: tools/call\r\nMcp-Name: read\r\n";
    for (headers, body) in [(agreeing, READ), (JSON, notice), (JSON, resource)] {
        assert_eq!(post(&run, &server, headers, body).text(), body);
    }
    let decision = run.allowed("mcp_allowed");
    assert_eq!(decision.resolved, format!("https://api.test:{}/mcp#tools/call#read", server.port));
    assert_eq!(
        decision.mcp.map(|call| (call.rpc_id, call.body_len)),
        Some((Some("7".into()), READ.len() as u64))
    );
    run.inspected("api.test", &server).request(
        "GET /mcp",
        "Connection: Upgrade\r\nUpgrade: websocket\r\n",
        b"",
    );
    assert_eq!(server.requests()[3].header("upgrade"), None);
}

#[test]
fn a_call_that_a_server_could_read_otherwise_is_refused() {
    let server = Server::https();
    let run = Setup::new().start(&policy("inspect", &[&server], RULES));
    let nested = |depth| READ.replace(":1}", &format!(":{}{}}}", "[".repeat(depth), "]".repeat(depth)));
    let beside = |member: &str| READ.replace(r#""arguments""#, &format!(r#"{member},"arguments""#));
    let refused = |reply: Message, reason| {
        assert_eq!(reply.status(), 403, "{}", reply.text());
        assert_eq!(reply.text().parse::<Value>().unwrap()["error"]["code"], -32000);
        run.refused(reason);
    };
    for body in [
        format!("[{READ}]"),
        format!("{READ}{READ}"),
        format!("\u{feff}{READ}"),
        String::new(),
        nested(62),
        READ.replace("read", &"#".repeat((16 << 10) + 1)),
        READ.replace("2.0", "1.0"),
        READ.replace("7", "null"),
        READ.replace("tools/call", "tools/call#read"),
        READ.replace("read", r"read\u0000"),
        READ.replace(r#""read""#, "[]"),
        READ.replace(r#""id""#, r#""Method":"x","id""#),
        READ.replace(r#""id""#, r#""method":"x","id""#),
        READ.replace(":1}", r#":1,"name":2}"#),
        beside(r#""n\u0061me":"delete""#),
        beside(r#""Name":"delete""#),
        beside(r#""name\u0000":"delete""#),
        beside(r#""uri":"delete""#),
        r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":["delete"]}"#.into(),
        r#"{"jsonrpc":"2.0","id":1,"result":{}}"#.into(),
    ] {
        refused(post(&run, &server, JSON, &body), "malformed_request");
    }
    let more = ["Content-Encoding: gzip", "Mcp-Method: tools/list", "Mcp-Name: delete", JSON.trim()];
    let media = ["", "Content-Type: text/plain\r\n", "Content-Type: application/json; charset=utf-16\r\n"];
    for headers in more.map(|line| format!("{JSON}{line}\r\n")).into_iter().chain(media.map(String::from)) {
        refused(post(&run, &server, &headers, READ), "malformed_request");
    }
    let client = || run.inspected("api.test", &server);
    for start in ["POST /mcp/", "POST /MCP", "POST /mcp?", "POST /mcp?a=b"] {
        refused(client().request(start, JSON, READ.as_bytes()), "malformed_request");
    }
    let not_text: Vec<_> = READ.bytes().map(|byte| if byte == b'd' { 0xff } else { byte }).collect();
    refused(client().request("POST /mcp", JSON, &not_text), "malformed_request");
    let chunked = format!(
        "POST /mcp HTTP/1.1\r\nHost: HOST\r\n{JSON}Transfer-Encoding: chunked\r\n\r\n{:x}\r\n{READ}\r\n0\r\n",
        READ.len()
    );
    refused(client().raw(&format!("{chunked}A: b\r\n\r\n")).unwrap(), "malformed_request");
    let padded = |length| READ.to_owned() + &" ".repeat(length - READ.len());
    refused(post(&run, &server, JSON, &padded((1 << 20) + 1)), "max_body");
    server.received_only(&[]);

    assert_eq!(client().raw(&format!("{chunked}\r\n")).unwrap().text(), READ);
    assert_eq!([nested(61), padded(1 << 20)].map(|body| post(&run, &server, JSON, &body).status()), [200; 2]);
}

fn unsigned(audience: &str, expiry: u64) -> String {
    let parts = [json!({ "alg": "ES256" }), json!({ "aud": [audience], "exp": expiry }), json!("signature")];
    parts.map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".")
}

#[test]
fn a_credential_with_an_audience_must_be_a_token_for_it() {
    let server = Server::https();
    let url = format!("https://api.test:{}/mcp", server.port);
    let start = |token: &str, opaque| {
        let rules =
            format!("credential key from env:KEY audience={url} {opaque}\nallow mcp {url} * credential=key");
        Setup { variables: vec![("KEY", token.into())], ..Setup::new() }.try_start(&policy(
            "inspect",
            &[&server],
            &rules,
        ))
    };
    let bad = [
        ("plain".into(), "JWT"),
        (unsigned(&url, 1), "expired"),
        (unsigned("https://evil.test/", FAR_FUTURE), "another"),
    ];
    for (token, why) in bad {
        assert!(start(&token, "").err().unwrap().contains(why));
    }
    for (token, opaque) in [(unsigned(&url, FAR_FUTURE), ""), ("plain".into(), "opaque")] {
        let run = start(&token, opaque).unwrap();
        assert_eq!(post(&run, &server, &(bearer(&run) + JSON), READ).status(), 200);
        assert_eq!(
            server.requests().pop().unwrap().header("authorization"),
            Some(&*format!("Bearer {token}"))
        );
    }
}

#[test]
fn the_agents_own_token_must_be_for_this_server() {
    let server = Server::https();
    let url = format!("https://api.test:{}/mcp", server.port);
    let users = unsigned(&url, FAR_FUTURE + 1);
    let run = Setup { user_token: Some(users.clone()), ..Setup::new() }.start(&policy(
        "inspect",
        &[&server],
        RULES,
    ));
    let status =
        |token: &str| post(&run, &server, &format!("{JSON}Authorization: bearer {token}\r\n"), READ).status();
    for (token, why) in [
        (unsigned(&url, 1), "expired"),
        (unsigned("https://evil.test/mcp", FAR_FUTURE), "another audience"),
        (users, "the user's"),
        ("e30.x.y".into(), "JWT"),
        (String::new(), "malformed"),
        ("one two".into(), "malformed"),
        ("one\r\nAuthorization: Bearer two".into(), "two Authorization"),
    ] {
        assert_eq!(status(&token), 403);
        assert!(run.refused("credential_refused").detail.unwrap().contains(why), "{why}");
    }
    server.received_only(&[]);
    assert_eq!([status(&unsigned(&url, FAR_FUTURE)), status("an-opaque-key")], [200; 2]);
}

#[test]
fn a_uri_cannot_climb_out_of_its_rule() {
    let server = Server::https();
    let rules = "allow mcp https://api.test:PORT/mcp resources/read file:///a/**";
    let run = Setup::new().start(&policy("inspect", &[&server], rules));
    let read = |uri: &str| {
        let call = json!({ "jsonrpc": "2.0", "id": 1, "method": "resources/read", "params": { "uri": uri } });
        post(&run, &server, JSON, &call.to_string()).status()
    };
    for path in ["../b", "%2E%2e/b", "..%2Fb", r"..\b", "..%5cb", "./b", ".. ", "..?b", "..#b"] {
        assert_eq!(read(&format!("file:///a/{path}")), 403, "{path}");
        run.refused("malformed_request");
    }
    server.received_only(&[]);
    assert_eq!(read("file:///a/.b/c..d/e%2Ff"), 200);
}

#[test]
fn a_call_cannot_ride_on_another_method() {
    let server = Server::https();
    let run = Setup::new().start(&policy("inspect", &[&server], RULES));
    let status =
        |start, body: &str| run.inspected("api.test", &server).request(start, JSON, body.as_bytes()).status();
    for start in ["GET /mcp", "DELETE /mcp", "PUT /mcp/"] {
        assert_eq!(status(start, &READ.replace("read", "delete")), 403, "{start}");
        run.refused("malformed_request");
    }
    assert_eq!(status("DELETE /mcp", ""), 200);
    server.received_only(&["/mcp"]);
}

#[test]
fn an_answer_to_the_server_passes_only_under_a_rule_that_names_it() {
    let (server, answer) = (Server::https(), r#"{"jsonrpc":"2.0","id":1,"result":{}}"#);
    let start = |method| {
        Setup::new().start(&policy(
            "inspect",
            &[&server],
            &format!("allow mcp https://api.test:PORT/mcp {method}"),
        ))
    };
    assert!(post(&start("*"), &server, JSON, answer).text().contains("/mcp rpc.response"));
    assert_eq!(
        post(&start("*\ndeny mcp https://api.test:PORT/mcp rpc.response"), &server, JSON, answer).status(),
        403
    );
    let run = start("rpc.response");
    for member in [r#""error":{}"#, r#""params":{}"#, r#""method":"ping""#, r#""Method":"ping""#] {
        assert_eq!(
            post(&run, &server, JSON, &answer.replace(r#""id""#, &format!(r#"{member},"id""#))).status(),
            403
        );
    }
    for call in [READ, &READ.replace("tools/call", "rpc.response")] {
        assert_eq!(post(&run, &server, JSON, call).status(), 403);
    }
    server.received_only(&[]);
    for answer in [answer, &answer.replace("result", "error")] {
        assert_eq!(post(&run, &server, JSON, answer).text(), answer);
        assert!(run.allowed("mcp_allowed").resolved.ends_with("#rpc.response#"));
    }
}
