use varek_policy::{Access, MAX_RULES, Question, Role, Verdict, lint, parse_layer};

use crate::{Host, allows, checker, expect};

#[test]
fn each_matcher_covers_what_it_says() {
    let policy = checker(
        r"allow path /tmp/a
          allow path exact /e
          allow path suffix .txt
          allow path contains /mid/
          allow path glob /g/**/[a-c]?*.c
          allow path glob /h/[!x]\*
          allow path glob /i/**",
    );
    expect(
        &policy,
        "yes read /tmp/abc \n no read /tmp/b \n yes read /e \n no read /e/f \n yes read /x/y.txt \n yes read /x/mid/y
         yes read /g/ax.c \n yes read /g/p/q/bxyz.c \n no read /g/dx.c \n no read /g/a/.c
         yes read /h/y* \n no read /h/x* \n no read /h/yz \n yes read /i/j/k \n no read /i",
    );
}

#[test]
fn flag_clauses_combine() {
    let policy = checker(
        "deny path /a write\nallow path /a\nallow path /l lookup\nallow path /log access=wo +O_APPEND -O_TRUNC",
    );
    expect(&policy, "yes read /a \n no write /a \n yes lookup /l \n no read /l \n no write /log");
    assert_eq!(policy.verdict(&Question::Open { path: b"/log", flags: 0x401 }), Verdict::Satisfied);
}

#[test]
fn hosts_listeners_and_arguments() {
    let policy = checker(
        "deny host 10.1.0.0/16\nallow host 10.0.0.0/9:80-443\nallow host [2001:DB8::/32]:53\nallow host 0.0.0.0:9
         allow host unix:/run/a.sock\nallow listen 127.0.0.1:8080\nallow host API.example.com:443
         deny exec /bin/git argv push +* because \"no\"\nallow exec /bin/git",
    );
    expect(
        &policy,
        "yes connect 10.127.0.1:443 \n no connect 10.128.0.1:80 \n no connect 10.1.2.3:80 \n no connect 10.0.0.1:444
         yes connect [::ffff:10.0.0.1]:80 \n yes connect [2001:db8:1::1]:53 \n yes connect 127.0.0.1:9
         yes connect unix:/run/a.sock \n no connect unix:/run/a.sock2 \n yes listen 127.0.0.1:8080
         no listen 0.0.0.0:8080 \n no connect 127.0.0.1:8080
         no exec /bin/git -C x push origin +refs/heads/a \n yes exec /bin/git push origin \n yes exec /bin/git +a push",
    );
}

#[test]
fn files_as_people_save_them_mean_the_same() {
    let meaning = |text: &[u8]| {
        let rules = parse_layer(Role::Policy, "p", text).unwrap().rules;
        rules.into_iter().map(|rule| (rule.verb, rule.kind, rule.patterns, rule.flags)).collect::<Vec<_>>()
    };
    let plain = meaning("deny path glob /café/*#1 readonly\nallow host 10.0.0.1:80\n".as_bytes());
    assert_eq!(plain.len(), 2);
    for text in [
        "\u{feff}deny path glob /café/*#1 readonly\r\n\r\nallow host 10.0.0.1:80".as_bytes(),
        "\tDENY\tPath  GLOB \"/café/*#1\" ReadOnly # “why”\n\n\n  Allow HOST 10.0.0.1:80  \n".as_bytes(),
        b"# caf\xe9\ndeny path glob \"/caf\\xc3\\xa9/*#1\" readonly\nallow host 10.0.0.1:80\n",
    ] {
        assert_eq!(meaning(text), plain);
    }
}

#[test]
fn a_fault_names_its_line_and_cause() {
    let wide: Vec<u8> = "\u{feff}allow path /".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(
        parse_layer(Role::Policy, "p", &wide)
            .unwrap_err()
            .to_string()
            .starts_with("p:1: this file is saved as UTF-16")
    );
    let unsupported = ["step_up path /a", "defer path /a", "require warden 1.36"];
    let faults = [
        ("alow path /a", "did you mean `allow`"),
        ("allow path gob /a", "did you mean `glob`"),
        ("allow path /a +O_APEND", "did you mean `O_APPEND`"),
        ("allow path /my files/", "double quotes"),
        ("allow path \"/a", "never closed"),
        ("allow path", "line ends"),
        ("allow path exact readonly", "no constant"),
        ("allow path /a readonly write", "contradicts"),
        ("allow path /a lookup readonly", "contradicts"),
        ("allow exec /a readonly", "only on a path rule"),
        ("allow path glob /a***", "***"),
        ("allow path glob /[z-a]", "backwards"),
        ("allow path glob /[+-9]", "cannot hold `/`"),
        ("deny path glob /caf[eé]", "accented"),
        ("deny path .env", "glob /**/.env"),
        ("deny path $HOME/.ssh", "braces"),
        ("deny path ${HOM}/x", "no value"),
        ("deny path /a\u{a0}readonly", "U+00A0"),
        ("deny path “/a”", "curly"),
        ("# old\rdeny path /a", "carriage return"),
        ("deny host 10.0.0.256", "not an address"),
        ("deny host 10.0.0.1/8", "10.0.0.0/8"),
        ("deny host 10.0.0.1:080", "not a port"),
        ("allow host https://a.com", "not a URL"),
        ("allow host *.a.com", "acknowledge=dns-channel"),
        ("allow listen localhost:80", "not an address"),
        ("limit memory 2 GB", "one word too many"),
        ("limit pids 1.000", "whole number"),
        ("limit time 0", "above zero"),
        ("require on-behalf", "on-behalf-of"),
        ("trust isuer https://a.com audience b", "did you mean `issuer`"),
        ("trust issuer http://a.com audience b", "only in `https://`"),
        ("trust issuer https://a.com", "line ends"),
        ("trust issuer https://a.com?x audience b", "no query"),
        ("trust issuer https://u@a.com audience b", "no user"),
        ("trust issuer https://a.com audience b jwks http://a.com/k", "only in `https://`"),
        ("trust issuer https://a.com audience b c", "jwks"),
        ("trust spiffe spiffe://a.org bundle /a", "not a trust domain"),
        ("trust spiffe a.org bundle a.pem", "absolute path"),
        ("trust mcp-resource http://a.com/mcp", "only in `https://`"),
        ("trust mcp-resource https://a.com/*", "no wildcard"),
        ("trust mcp-resource https://a.com/mcp", "needs `proxy inspect`"),
        ("expect deny read a", "not absolute"),
        ("allow path /a\x1b[2J", "control character"),
    ];
    for (line, words) in
        faults.into_iter().chain(unsupported.map(|line| (line, "not supported by this version")))
    {
        let message =
            parse_layer(Role::Policy, "p", format!("\n\n{line}").as_bytes()).expect_err(line).to_string();
        assert!(message.starts_with("p:3: ") && message.contains(words), "{line}: {message}");
    }
}

#[test]
fn a_variable_is_never_a_pattern() {
    let host = Host::new();
    let mut request = host.with_policy("allow path glob ${WORKSPACE}/*.c\nallow path \"~/a b/\"");
    request.workspace = host.path("@/[ab]* ${HOME}\"");
    let policy = varek_checker::Checker::new(host.expect(&request, "no read @/a/x.c").enforced);
    assert!(allows(&policy, Access::Read, host.expand("@/[ab]* ${HOME}\"/x.c").as_bytes()));
    assert!(!allows(&policy, Access::Read, host.expand("@/a ${HOME}\"/x.c").as_bytes()));
    assert!(allows(&policy, Access::Read, host.expand("@/home/a b/c").as_bytes()));
}

#[test]
fn trust_and_requirements_are_kept_for_each_layer() {
    let host = Host::new();
    let own = [
        "trust issuer https://a.com/ audience \"my app\" jwks https://k.a.com/keys?p=1",
        "trust spiffe a.org bundle /etc/a.pem",
    ];
    let resource = "proxy inspect\ntrust mcp-resource https://a.com/mcp";
    let mut request = host.with_policy(&format!("{}\n{resource}", own.join("\r\n")));
    assert!(!host.expect(&request, "").settings.require_user);

    let outer = "trust issuer https://127.0.0.1:8443 audience b";
    host.write("@/ceiling", &format!("REQUIRE On-Behalf-Of\n{outer}\n{resource} AUDIENCE c"));
    request.ceiling = Some(host.path("@/ceiling"));
    let settings = host.expect(&request, "").settings;
    let layers: Vec<(_, Vec<_>)> =
        settings.trust.iter().map(|it| (it.is_ceiling, it.lines().collect())).collect();
    assert_eq!(layers, [(false, own.map(String::from).into()), (true, vec![outer.into()])]);
    let audiences: Vec<_> = settings.mcp_resources.iter().map(|it| it.audience.as_deref()).collect();
    assert_eq!((settings.require_user, audiences), (true, vec![None, Some("c")]));

    let lines = |count| parse_layer(Role::Policy, "p", format!("{outer}\n").repeat(count).as_bytes());
    assert!(lines(8).is_ok() && lines(9).unwrap_err().to_string().starts_with("p:9: more than 8"));
}

#[test]
fn rules_are_counted() {
    let rules = |count| parse_layer(Role::Policy, "p", "allow path /a\n".repeat(count).as_bytes());
    assert_eq!(rules(MAX_RULES).unwrap().rules.len(), MAX_RULES);
    assert!(rules(MAX_RULES + 1).unwrap_err().to_string().starts_with("p:200001: more than"));
}

#[test]
fn doubtful_rules_are_warned_of_and_their_twins_are_not() {
    for (doubtful, words, twin) in [
        (&b"allow path /data"[..], "mid-name", "allow path exact /data"),
        (b"allow path /data/", "cannot be listed", "allow path /data/\nallow path exact /data"),
        (b"deny path /a/*.key", "glob", "deny path glob /a/*.key"),
        (b"allow path data/", "absolute", "allow path glob **/data/*"),
        (b"deny path exact /a/", "ends in `/`", "deny path /a/"),
        (b"deny path /caf\xe9/", "UTF-8", "deny path \"/caf\\xe9/\""),
        ("deny path /cafe\u{301}/".as_bytes(), "NFD", "deny path /café/"),
        (b"allow host localhost:80", "never reaches", "allow host 127.0.0.1:80"),
    ] {
        let warnings = |text: &[u8]| lint(&parse_layer(Role::Policy, "p", text).unwrap().rules);
        assert!(warnings(doubtful).iter().any(|warning| warning.message.contains(words)), "{words}");
        assert_eq!(warnings(twin.as_bytes()), []);
    }
}
