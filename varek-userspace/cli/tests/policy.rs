//! The policy commands' output and exit statuses.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

struct Host(TempDir);

impl Host {
    fn with(files: &[(&str, &str)]) -> Self {
        let host = Self(TempDir::new_in("/var/tmp").unwrap());
        fs::create_dir(host.0.path().join("work")).unwrap();
        files.iter().for_each(|(name, text)| fs::write(host.0.path().join("work").join(name), text).unwrap());
        host
    }

    /// Runs a shell line in which `varek` is the binary, and returns all that it printed.
    #[track_caller]
    fn run(&self, line: &str, status: i32) -> String {
        let output = Command::new("bash")
            .args(["-c", &format!("varek() {{ \"$BINARY\" \"$@\"; }}; {line} 2>&1")])
            .env_clear()
            .envs([("BINARY", env!("CARGO_BIN_EXE_varek")), ("PATH", "/usr/bin:/bin")])
            .envs([("HOME", self.0.path()), ("VAREK_STATE_DIR", &self.0.path().join("state"))])
            .current_dir(self.0.path().join("work"))
            .output()
            .unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert_eq!(output.status.code(), Some(status), "{line}: {text}");
        text
    }
}

#[test]
fn why_gives_the_verdict_the_rule_and_advice_that_works() {
    let host = Host::with(&[("p", "deny path /a/b because \"payroll\"\nallow path /a/")]);
    assert!(host.run("varek why --policy <(cat p) read /a/c", 0).starts_with("SATISFIED read /a/c\n"));
    let denied = host.run("varek why --policy p write /a/b", 1);
    assert!(denied.starts_with("UNSATISFIED") && denied.contains("p:1:") && denied.contains("payroll"));

    let unknown = host.run(r#"varek why --policy p read "/it's \$(x) *""#, 1);
    let option = unknown.split_once("to allow it: ").unwrap().1.trim();
    host.run(&format!(r#"varek why --policy p {option} read "/it's \$(x) *""#), 0);
    host.run(&format!(r#"varek why --policy p {option} read "/it's \$(x) y""#), 1);
    for shut in ["~/.ssh/id_ed25519", ".env", "p", "../state/log.key"] {
        assert!(!host.run(&format!("varek why --policy p read {shut}"), 1).contains("--rule"), "{shut}");
    }
    let json: serde_json::Value = serde_json::from_str(&host.run("varek why --json exec sh", 0)).unwrap();
    assert_eq!(json["verdict"], "SATISFIED");
    host.run("varek why connect 10.0.0.1", 2);
}

#[test]
fn check_reports_escalations_warnings_and_unmet_expectations() {
    let rules = "allow path /data\ndeny path /data/secret/\ndeny exec /git argv push\nallow exec /git\n";
    let host = Host::with(&[("p", rules), ("unmet", "expect allow read /a"), ("bad", "\nallow pth /a")]);
    let report = host.run("varek policy check p", 0);
    for words in ["accepted by the checker", "launches:", "p:3: deny exec", "mid-name", "is shadowed by p:1"]
    {
        assert!(report.contains(words), "no `{words}` in: {report}");
    }
    host.run("varek policy check --strict p", 1);
    host.run("varek policy check --strict", 0);
    let (allow, deny) = ("allow request * https://a.com/**\n", "deny request PUT https://a.com/**\n");
    let [late, early] =
        [[allow, deny], [deny, allow]].map(|rules| format!("proxy inspect\n{}", rules.concat()));
    let requests = Host::with(&[("late", &late), ("early", &early)]);
    assert!(requests.run("varek policy check --strict late", 1).contains("is shadowed by late:2"));
    requests.run("varek policy check --strict early", 0);
    assert!(host.run("varek policy check unmet", 1).contains("unmet:1:"));
    assert!(host.run("varek policy check bad", 2).starts_with("varek: bad:2: "));
}

#[test]
fn why_confirms_each_example_that_diff_prints() {
    let old =
        "allow path /a/ readonly\ndeny exec /git argv push\nallow exec /git\nallow host 10.0.0.0/24:80\n";
    for more in [
        "allow path /a/",
        "allow path /b/ +O_APPEND",
        "allow path glob \"/b c'/*.x\" lookup",
        "allow exec /git argv push --tags",
        "allow host 10.0.0.0/23:80",
        "allow host unix:/a.sock",
        "allow listen [::1]:80",
    ] {
        let host = Host::with(&[("old", old), ("new", &format!("{more}\n{old}"))]);
        assert!(host.run("varek policy diff new old", 0).starts_with("proved"));
        let wider = host.run("varek policy diff old new", 1);
        let example = wider.lines().nth(1).unwrap();
        host.run(&format!("varek why --policy new {example}"), 0);
        host.run(&format!("varek why --policy old {example}"), 1);
    }
    Host::with(&[("old", old), ("new", &format!("lookups pass\n{old}"))]).run("varek policy diff old new", 1);
}

#[test]
fn an_added_pack_can_become_the_default() {
    let host = Host::with(&[("own.policy", "# Our own.\nallow path /own/"), ("bad.policy", "alow")]);
    host.run("varek policy add bad.policy", 2);
    host.run("varek policy add own.policy", 0);
    host.run("varek policy add own.policy", 2);
    let list = host.run("varek policy list", 0);
    assert!(list.contains("Our own.") && !list.contains("bad"), "{list}");

    host.run("varek init --pack review", 0);
    host.run("varek why write file", 1);
    host.run("varek init --pack own", 2);
    host.run("varek policy use own", 0);
    host.run("varek why read /own/a", 0);
    host.run("varek why --baseline read /own/a", 1);
    assert!(host.run("varek policy show", 0).contains("own.policy:2: allow path /own/"));

    let key = || fs::read(host.0.path().join("state/log.key")).unwrap();
    let first = key();
    host.run("varek init", 0);
    assert_eq!(key(), first);
    host.run("varek init --force-key", 0);
    assert_ne!(key(), first);
}

#[test]
fn diff_and_why_cover_names_requests_and_subagents() {
    let old = "proxy inspect\nallow host a.com:443\nallow request GET https://a.com/x
               allow mcp https://a.com/mcp tools/list\nmcp server s exec /opt/s\n";
    for (more, subject) in [
        ("allow host b.org:443", ""),
        ("allow request GET https://a.com/x?**", ""),
        ("allow request * https://a.com/x", ""),
        ("allow mcp https://a.com/mcp tools/call read", ""),
        ("allow path /a/ for=s", "--for s"),
    ] {
        let host = Host::with(&[("old", old), ("new", &format!("{old}{more}"))]);
        assert!(host.run("varek policy diff new old", 0).starts_with("proved"), "{more}");
        let wider = host.run("varek policy diff old new", 1);
        let example = wider.lines().nth(1).unwrap();
        host.run(&format!("varek why --policy new {subject} {example}"), 0);
        let refusal = host.run(&format!("varek why --policy old {subject} {example}"), 1);
        let option = refusal.split_once("to allow it: ").unwrap().1.trim();
        host.run(&format!("varek why --policy old {option} {subject} {example}"), 0);
    }
    for (looser, words) in [
        ("proxy on\nallow host a.com:443\nmcp server s exec /opt/s", "proxy does not see"),
        (&old.replace("mcp server s exec", "allow exec"), "does not confine"),
        (
            &format!("credential k from env:K\n{}", old.replace("/x", "/x credential=k header=K")),
            "credential k",
        ),
    ] {
        let report = Host::with(&[("old", old), ("new", looser)]).run("varek policy diff old new", 1);
        assert!(report.contains(words), "{report}");
    }
    let expecting =
        format!("{old}allow request GET https://b.org/\nexpect allow request GET https://a.com/x\n");
    let host = Host::with(&[("p", &expecting)]);
    host.run("varek policy check p", 0);
    host.run("varek policy check p --rule 'expect allow request GET https://b.org/'", 1);
    assert!(
        host.run("varek why --policy p request 'GET https://b.org/'", 1).contains("allow host b.org:443")
    );
    host.run("varek why --policy p request 'GET https://a.com/../x'", 2);
}

#[test]
fn completions_offer_what_the_help_does() {
    let script = Host::with(&[]).run("varek completions fish", 0);
    assert!(["grant", "prepare", "-l dry-run"].iter().all(|word| script.contains(word)));
    assert!(!["touch-stone", "-a \"hook\""].iter().any(|word| script.contains(word)));
}
