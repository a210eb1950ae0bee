//! Names, the proxy, credentials, MCP and sub-agents.

use varek_checker::Checker;
use varek_policy::{HostName, Probe, Request, Role, Store, assemble, parse_layer};

use crate::{Host, checker, expect, refused};

const START: &str = "proxy inspect\ncredential key from file:/k\nmcp server files exec /opt/files\n";

#[test]
fn requests_and_calls_match_as_written() {
    let rules = "deny request * https://a.com/**/admin
                 allow request GET HTTPS://A.com/**
                 allow request GET https://a.com/find?q=*
                 allow request GET https://a.com/login?**
                 allow request * http://*.b.org/v[12]/*
                 deny mcp https://a.com/mcp * rm*
                 allow mcp https://a.com/mcp * read
                 allow mcp https://a.com/mcp tools/list
                 allow mcp https://a.com resources/read file:///pub/**#top";
    expect(
        &checker(format!("{START}{rules}")),
        "yes request GET https://a.com:443/x/y \n no request GET https://a.com/x?y \n no request PUT https://a.com/x
         no request GET http://a.com/x \n no request GET https://a.com:444/x \n no request GET https://a.com/x/admin
         yes request GET https://a.com/find?q=1 \n no request GET https://a.com/find?r=1
         yes request GET https://a.com/login?next=/admin
         yes request PUT http://x.y.b.org/v1/z \n no request PUT http://b.org/v1/z \n no request PUT http://x.b.org/v3/z
         yes mcp https://a.com/mcp tools/call read \n no mcp https://a.com/mcp tools/call x#read
         yes mcp https://a.com/mcp tools/list \n no mcp https://a.com/mcp tools/list rmdir
         yes mcp https://a.com/ resources/read file:///pub/a#top \n no mcp https://a.com/ resources/read file:///a#top",
    );
}

#[test]
fn options_reach_their_rules() {
    let text = "allow host *.a.com rate=5 acknowledge=dns-channel
                allow mcp https://a.com tools/call max_body=2K credential=key for=files
                allow exec /bin/git argv push subagent=git confined";
    let rules = parse_layer(Role::Policy, "p", format!("{START}{text}").as_bytes()).unwrap().rules;
    let [server, host, call, git] = &Vec::from_iter(rules.iter().map(|rule| &rule.options))[..] else {
        panic!()
    };
    assert_eq!((server.subagent.as_deref(), git.subagent.as_deref()), (Some("files"), Some("git")));
    assert_eq!(host.host, Some(HostName::Wildcard { suffix: "a.com".into(), names: 256, rate: 5 }));
    assert_eq!((call.url.as_deref(), call.max_body), (Some("https://a.com:443/"), Some(2048)));
    let used = call.credential.as_ref().unwrap();
    assert_eq!((&*used.header, used.scheme.as_deref()), ("Authorization", Some("Bearer")));
}

#[test]
fn a_fault_names_its_line_and_cause() {
    let fails = |start: &str, line: &str, words: &str| {
        let text = format!("{start}{line}");
        let message = parse_layer(Role::Policy, "p", text.as_bytes()).expect_err(line).to_string();
        let place = format!("p:{}: ", text.lines().count());
        assert!(message.starts_with(&place) && message.contains(words), "{line}: {message}");
    };
    let faults = "proxy on | only once
        proxy ports 80 80 | twice
        proxy ports 0 | not a port
        proxy ports 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 | more than 16
        proxy upstream https://a.com:1 | http://HOST:PORT
        proxy upstream http://a.com | http://HOST:PORT
        proxy upstream http://me@a.com:1 | no user
        proxy passthrough host a.com:443 | not a host name
        credential key from file:/b | already declared at p:2
        credential Key from file:/b | not a name
        credential b from file:/a/../b | absolute path
        credential b from vault:secret/a | secret's place
        credential b from aws-sm:name | secret's place
        credential b from file:/b opaque | audience
        credential b from file:/b audience=http://a.com/ | https
        mcp server b exec /usr/bin/python3.11 | interpreter
        mcp server b exec bin/b | absolute path
        mcp server b exec /b sha256=ab | 64 hex
        allow exec /b subagent=files | already declared at p:3
        allow exec /b confined | needs `subagent=
        allow exec /b subagent=b confined for=files | shed its rules
        allow exec /b subagent=b argv x confined | for an argument
        deny exec /b subagent=b | belongs only
        allow path /b for=nobody | needs an earlier
        allow host ** | not a host name
        allow request ** | not a method
        allow request get https://a.com/ | not a method
        allow request GET https://a.com | needs a path
        allow request GET https://192.0.2.1/ | looks like an address
        allow request GET https://*.com/ | two labels
        allow request GET https://a.com:8443/ | not proxied
        allow request GET https://a.com/a/../b | segment
        allow request GET https://a.com/a//b | segment
        allow request GET https://a.com/a;b | `;`
        allow request GET https://a.com/a?b?c | second `?`
        allow request GET https://a.com/%2F | escapes
        allow request GET https://a.com/%2 | two hex digits
        allow request GET https://a.com/é | outside ASCII
        allow request GET https://a.com/ max_body=1025m | not a size
        allow request GET https://a.com/ max_body=é | not a size
        allow request GET https://a.com/ credential=key | needs a header
        allow request GET https://a.com/ header=A | needs `credential=
        allow request GET http://a.com/ credential=key header=A | https
        allow request GET https://a.com/ credential=key header=Host | frames or routes
        allow request GET https://a.com/ credential=other header=A | declare
        deny request GET https://a.com/ max_body=1 | belongs only
        allow mcp https://a.com/?a ping | no query
        allow mcp https://a.com/ to#ols | not an MCP method";
    for (line, words) in faults.lines().map(|line| line.trim().split_once(" | ").unwrap()) {
        fails(START, line, words);
    }
    fails("", "proxy ports 443", "needs `proxy on`");
    fails("proxy on\n", "allow mcp https://a.com/ ping", "needs `proxy inspect`");
    fails("proxy on\n", "proxy passthrough host a.com", "needs `proxy inspect`");
    fails(START, "proxy passthrough host a.com\ndeny request * https://a.com/", "passed through");
    fails(START, "allow exec /b subagent=b\nallow path /b for=b", "confined");
    let bound = format!("{START}credential b from file:/b audience=https://a.com/mcp\n");
    checker(format!("{bound}allow mcp https://a.com:443/mcp * credential=b"));
    fails(&bound, "allow mcp https://a.com/other * credential=b", "its audience");
    fails(
        &bound,
        "allow request POST https://a.com/mcp credential=b header=Authorization:Bearer",
        "its audience",
    );
    let many = String::from_iter(
        (1..32).map(|n| format!("credential c{n} from env:A\nallow exec /a subagent=s{n}\n")),
    );
    fails(&format!("{START}{many}"), "credential last from env:A", "more than 32");
    fails(&format!("{START}{many}"), "mcp server last exec /a", "more than 32");
}

#[test]
fn a_wildcard_never_allows_strangers() {
    let loads = |verb: &str, suffix: &str| {
        let consent = if verb == "allow" { "acknowledge=dns-channel" } else { "" };
        parse_layer(Role::Policy, "p", format!("{verb} host *.{suffix} {consent}").as_bytes()).is_ok()
    };
    let shared = "co.uk GitHub.io me.github.io kawasaki.jp a.kawasaki.jp any.ck xn--55qx5d.cn amazonaws.com \
                  s3.amazonaws.com salesforce.com acme.my.salesforce.com acme.slack.com";
    for suffix in shared.split(' ') {
        assert!(!loads("allow", suffix) && loads("deny", suffix), "{suffix}");
    }
    for suffix in
        ["example.com", "example.co.uk", "city.kawasaki.jp", "notslack.com", "pypi.org", "corp.test"]
    {
        assert!(loads("allow", suffix), "{suffix}");
    }
}

#[test]
fn each_subject_has_its_own_rules_and_secrets_stay_shut() {
    let host = Host::new();
    host.write("@/tools/files", "");
    let text = "credential key from file:@/key\nmcp server files exec @/tools/files
                allow path @/data/deep/ for=files\nallow path @/key for=files\ndeny path @/data\nallow path @/";
    let policy = host.expect(
        &host.with_policy(text),
        "yes exec @/tools/files \n yes read @/tools/files \n no write @/tools/files \n no write @/tools/json.py
         yes write @/other \n no read @/key \n no read @/data/deep/a",
    );
    let lines = "yes write @/data/deep/a \n yes lookup @/data \n no read @/other \n no read @/key \n no exec @/tools/files";
    expect(&Checker::new(policy.confined[0].layers.clone()), &host.expand(lines));
    assert!(!policy.needs_egress());

    refused(&Request { dry_run: true, ..host.with_policy(text) }, "a dry run");
    host.write("@/ceiling", text);
    refused(&Request { ceiling: Some(host.path("@/ceiling")), ..host.request() }, "a run's own policy");
    refused(&host.with_policy("credential a from file:@/state/log.key"), "signing key");
    host.link("@/tools/disguised", "/bin/sh");
    refused(&host.with_policy("mcp server a exec @/tools/disguised"), "interpreter");
}

#[test]
fn only_a_run_with_names_gets_the_resolver() {
    let host = Host::new();
    let lines = |yes, no| format!("{yes} connect 192.0.2.1:53 \n {no} read /etc/hosts");
    assert!(!host.expect(&host.with_policy("allow host 192.0.2.1"), &lines("yes", "no")).needs_egress());
    assert!(
        host.expect(&host.with_policy("allow host 192.0.2.1\nallow host a.com"), &lines("no", "yes"))
            .needs_egress()
    );
    assert!(!assemble(&host.request()).unwrap().needs_egress());
    assert!(assemble(&host.with_policy("network shared\nallow host a.com")).unwrap().needs_egress());
    for rules in ["proxy on\nallow host a.com", "allow host *.a.com acknowledge=dns-channel"] {
        refused(&host.with_policy(&format!("network shared\n{rules}")), "need `network private`");
    }
}

#[test]
fn a_ceiling_bounds_requests() {
    let host = Host::new();
    let under = |ceiling: &str, policy: &str| {
        host.write("@/ceiling", ceiling);
        Request { ceiling: Some(host.path("@/ceiling")), ..host.with_policy(policy) }
    };
    let inspecting = "proxy inspect\nallow host a.com\nallow request * https://a.com/**";
    host.expect(&under("allow host a.com", inspecting), "yes request DELETE https://a.com/x");

    let detour = assemble(&under("allow host a.com", "proxy on\nproxy upstream http://b.org:3128")).unwrap();
    assert!(
        detour.settings.proxy.unwrap().upstream.is_none() && detour.notices[0].contains("proxy upstream")
    );

    let ceiling = "proxy inspect\nrequire plan\ndeny request DELETE https://a.com/**\nuse everything";
    for policy in ["allow host a.com", "proxy on\nproxy ports 8443\nallow host a.com", inspecting] {
        let lines =
            "yes connect a.com:443 \n yes request GET https://a.com/x \n no request DELETE https://a.com/x";
        let settings = host.expect(&under(ceiling, policy), lines).settings;
        let proxy = settings.proxy.unwrap();
        assert!(settings.require_plan && proxy.inspects("a.com") && proxy.ports.contains(&443));
    }
    let policy = assemble(&under(ceiling, "proxy inspect\nproxy passthrough host a.com")).unwrap();
    assert!(policy.settings.proxy.unwrap().inspects("a.com") && policy.notices[0].contains("overrules"));
}

#[test]
fn a_profile_hides_the_key_that_the_caller_has() {
    let host = Host::new();
    let key = std::ffi::OsString::from("ANTHROPIC_API_KEY");
    let with = Request { command: vec!["claude".into()], variables: vec![key.clone()], ..host.request() };
    let lines = "yes connect api.anthropic.com:443 \n yes request POST https://api.anthropic.com/v1/messages?beta=true";
    let policy = host.expect(&with, lines);
    let proxy = policy.settings.proxy.unwrap();
    assert!(
        proxy.inspects("api.anthropic.com") && !proxy.inspects("pypi.org") && !policy.keep_env.contains(&key)
    );
    assert_eq!(policy.settings.credentials[0].store, Store::Env("ANTHROPIC_API_KEY".into()));

    for plain in [
        Request { variables: Vec::new(), ..with.clone() },
        Request { variables: vec![key.clone(), "ANTHROPIC_BASE_URL".into()], ..with.clone() },
        Request { given_variables: vec![key.clone()], ..with.clone() },
        Request { dry_run: true, ..with.clone() },
    ] {
        let policy = host.expect(&plain, "yes connect api.anthropic.com:443");
        assert!(policy.settings.proxy.is_none() && policy.settings.credentials.is_empty());
        assert!(policy.keep_env.contains(&key) && policy.needs_egress());
        let is_unwanted = !plain.variables.is_empty() && plain.given_variables.is_empty();
        assert_eq!(policy.notices.concat().contains("gets ANTHROPIC_API_KEY itself"), is_unwanted);
    }
}

#[test]
fn a_key_that_is_shown_or_left_out_is_always_announced() {
    let host = Host::new();
    let notices = |rules: &str, variables: &[&str]| {
        let request = Request {
            command: vec!["claude".into()],
            rules: rules.lines().map(Into::into).collect(),
            variables: variables.iter().map(Into::into).collect(),
            ..host.request()
        };
        host.expect(&request, "yes connect api.anthropic.com:443").notices.join("\n")
    };
    for (rule, is_keyless) in [
        ("https://api.anthropic.com/**", false),
        ("https://other.example.com/** for=sub", false),
        ("https://api.anthropic.com/** for=sub", true),
        ("https://api.anthropic.com:8443/**", true),
    ] {
        let rules = format!(
            "proxy inspect\nproxy ports 443 8443\nallow exec /opt/sub subagent=sub confined\nallow request POST {rule}"
        );
        let said = notices(&rules, &["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"]);
        assert_eq!(said.contains("does not carry ANTHROPIC_API_KEY"), is_keyless, "{rule}: {said}");
    }
    let many = String::from_iter((0..12).map(|index| format!("deny path ~/x{index}/*.pem\n")));
    let said = notices(&many, &["ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"]);
    assert!(said.contains("more notices") && said.contains("gets ANTHROPIC_API_KEY itself"), "{said}");
}

#[test]
fn advice_allows_the_call_and_no_other() {
    for (asked, other) in [
        ("GET https://a.com:443/a*'$(x)", "GET https://a.com:443/ab'$(x)"),
        ("GET https://a.com:443/[a]?k=v", "GET https://a.com:443/a?k=v"),
        ("https://a.com:443/#tools/call#*", "https://a.com:443/#tools/call#a"),
        ("https://a.com:443/#tools/call#because", "https://a.com:443/#tools/call#a"),
        ("https://a.com:443/#resources/read#a/max_body=1", "https://a.com:443/#resources/read#a"),
        ("https://a.com:443/#tools/call#a\nallow path /", "https://a.com:443/#tools/call#a"),
    ] {
        let probe = |text: &str| {
            if text.contains('#') { Probe::Mcp(text.into()) } else { Probe::Request(text.into()) }
        };
        let rule = probe(asked).rule().unwrap();
        assert!(!rule.contains(['\'', '\n']), "{rule}");
        let checker = checker(format!("proxy inspect\n{rule}"));
        let allows = |text| checker.verdict(&probe(text).question()) == varek_policy::Verdict::Satisfied;
        assert!(allows(asked) && !allows(other), "{rule}");
    }
}

#[test]
fn the_policies_of_the_sample_plans_load() {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/compat/plans");
    let Ok(entries) = folder.read_dir() else {
        return varek_tests::skip("no ../shared/compat");
    };
    let host = Host::new();
    let files =
        entries.map(|entry| entry.unwrap().path()).filter(|path| path.extension() == Some("policy".as_ref()));
    let loaded = files.map(|file| assemble(&Request { policy: Some(file), ..host.request() }).unwrap());
    assert!(loaded.filter(|policy| policy.needs_egress()).count() >= 2);
}

#[test]
fn a_denied_name_must_be_known_only_ahead_of_a_block_that_could_hold_it() {
    let needs = |ceiling: &str, policy: &str| {
        let layers = [(Role::Ceiling, ceiling), (Role::Policy, policy)];
        let layers = layers.map(|(role, text)| parse_layer(role, "test", text.as_bytes()).unwrap());
        varek_policy::Layers(layers.into()).names_denied_ahead_of_numbers().join(" ")
    };
    for block in ["0.0.0.0/0", "0.0.0.0/1:443", "[::/0]", "10.0.0.1:80-90", "[2001:db8::]/32", "126.0.0.0/7"]
    {
        assert_eq!(needs("", &format!("deny host a.test\nallow host {block}\ndeny host b.test")), "a.test");
    }
    for host in ["127.0.0.0/8", "[::1]:80", "169.254.169.254", "224.0.0.0/4", "b.test"] {
        assert_eq!(needs("", &format!("deny host a.test\nallow host {host}")), "", "{host}");
    }
    let ceiling = "deny host a.test\nallow host 0.0.0.0/0";
    assert_eq!([needs(ceiling, "ask host 10.0.0.0/8"), needs(ceiling, "allow host b.test")], ["a.test", ""]);
}

#[test]
fn a_denied_path_stays_denied_however_it_is_escaped() {
    let host = Host::new();
    let long = "%C3%A9".repeat(600);
    let denied = [
        "/%40corp/**",
        "/v1/*:delete",
        "/caf%C3%A9",
        "/a,b,c,d,e,f=g",
        "/find?a=1",
        "/[=_]set",
        &format!("/{long}"),
    ];
    let denies = denied.map(|path| format!("deny request * https://a.com{path}\n")).concat();
    let allows = "allow request * https://a.com/**\nallow request * https://a.com/**?**";
    let policy = assemble(&host.with_policy(&format!("proxy inspect\n{denies}{allows}"))).unwrap();
    let lines = |word, paths: &str| {
        String::from_iter(
            paths.split_whitespace().map(|path| format!("{word} request GET https://a.com{path}\n")),
        )
    };
    let refused = format!(
        "/@corp/x /%40corp/x?q /v1/m:delete /v1/m%3Adelete /v1/m%3adelete?q /caf%c3%a9 /caf%C3%a9
         /a%2cb,c%2Cd,e%2Cf%3dg /a,b,c,d,e,f=g /find?a=1 /%3Dset /{}",
        long.to_lowercase()
    );
    let allowed = "/corp/x /%24corp/x /v1/m%3Bdelete /caf%c3%a8 /a,b,c,d,e,f /find?a%3D1";
    expect(&Checker::new(policy.enforced), (lines("no", &refused) + &lines("yes", allowed)).trim());
}

#[test]
fn an_approval_reaches_only_the_spelling_that_asks() {
    let rules =
        "proxy inspect\nask request GET https://a.com/Users(id=1,k=2)\nallow request GET https://a.com/**";
    let approved = assemble(&Host::new().with_policy(rules)).unwrap().enforced.approved();
    let lines = "yes request GET https://a.com/Users(id=1,k=2) \n no request GET https://a.com/Users%28id=1,k=2)
                 no request GET https://a.com/Users(id=1,k=2)AndMore \n yes request GET https://a.com/Users(id=2)";
    expect(&Checker::new(approved.into()), lines);
}

#[test]
fn a_tool_in_the_place_of_a_method_is_pointed_out() {
    let notices = |words: &str| {
        let policy = format!("proxy inspect\ndeny mcp https://a.com/mcp {words}");
        assemble(&Host::new().with_policy(&policy)).unwrap().notices.concat()
    };
    assert!(notices("erase").contains("write `tools/call erase`"));
    assert_eq!(["tools/call erase", "ping", "*", "rpc.response"].map(notices), [""; 4]);
}
