//! Secrets stay out of streams and off terminals. The samples are put together here, so that scanners see none.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use proptest::prelude::*;
use varek_common::Action;
use varek_evidence::*;

use crate::fixture::*;

const CORE: &str = "Q7XK2M4TZ9WB3HJD";

/// Texts in which [`CORE`] is part of a secret.
fn secrets() -> Vec<String> {
    let long = format!("{CORE}aB3dE6gH9jK2mN5pQ8sT1vW4yZ7");
    let tokens = [
        "AIza",
        "ya29.",
        "ghp_",
        "github_pat_",
        "glpat-",
        "xoxb-1-",
        "sk-ant-api03-",
        "sk-",
        "sk_live_",
        "hf_",
        "npm_",
    ];
    let named = [
        "AKIA@",
        "ASIA@",
        "AWS_SECRET_ACCESS_KEY=wJ/@+x",
        "postgres://app:p%40@@db.example/x",
        "https://example.com/v1?a=1&access_token=@&b=2",
        "https://example.com/blob?sv=1&sig=@",
        "Authorization: Basic @",
        "curl -H 'authorization: Bearer @' -s",
        "X-Api-Key: @",
        "Cookie: a=1; session=@",
        "{\"password\": \"two @\"}",
        "tool --password=@",
        "tool --api-key @ --verbose",
        "curl --user=alice:@",
        "curl -u alice:@ example.com",
        "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.@",
        "-----BEGIN OPENSSH PRIVATE KEY-----\nb3Bl\n@\n-----END OPENSSH PRIVATE KEY-----",
        "-----BEGIN PRIVATE KEY-----\n@",
    ];
    let named = named.map(|text| text.replacen('@', CORE, 1));
    tokens.iter().map(|prefix| format!("{prefix}{long}")).chain(named).collect()
}

#[test]
fn secrets_are_removed_and_their_surroundings_kept() {
    for secret in secrets() {
        let shown = display_safe(format!("before {secret}"));
        assert!(!shown.contains(CORE) && shown.starts_with("before ") && shown.contains(MARK), "{shown}");
    }
    assert_eq!(
        display_safe(format!("https://app:{CORE}@db/x?token={CORE}&a=1")),
        "https://app:[REDACTED]@db/x?token=[REDACTED]&a=1"
    );
    assert_eq!(display_safe(format!("/tmp/AKIA{CORE}/file")), "/tmp/[REDACTED]/file");
}

#[test]
fn base64_copies_are_removed_at_every_offset() {
    for (secret, padding) in
        secrets().iter().flat_map(|secret| [" ", "  ", "   "].map(|padding| (secret, padding)))
    {
        let plain = format!("{padding}{secret}");
        let standard = BASE64_STANDARD.encode(&plain);
        let wrapped = Vec::from_iter(standard.as_bytes().chunks(20)).join(&b'\n');
        // The characters that spell the middle of the secret.
        let at = (plain.find(CORE).unwrap() + 4) * 4 / 3;
        for encoded in [standard.clone().into_bytes(), BASE64_URL_SAFE_NO_PAD.encode(&plain).into(), wrapped]
        {
            for before in ["", "/tmp/", "/work/x", "echo "] {
                let shown = display_safe([before.as_bytes(), &encoded].concat()).replace("\\n", "");
                assert!(shown.contains(MARK) && !shown.contains(&standard[at..at + 10]), "{secret}: {shown}");
            }
        }
    }
}

#[test]
fn ordinary_text_is_untouched() {
    for text in [
        "/usr/lib/x86_64-linux-gnu/libc.so.6",
        "/home/Ann/Projects/MyApp/src/main/java/AbstractSingletonProxyFactoryBean.java",
        "/work/target/debug/deps/task-0123456789abcdef0123456789abcdef.d",
        "/work/node_modules/.cache/npm_config/hf_hub/tokenizer.json",
        "/work/.git/objects/ab/0123456789abcdef0123456789abcdef012345",
        "cargo test lexer::token::splits --features=secret-store",
        "docker run -u 1000:1000 --password-stdin",
        "git@example.com:team/repo.git ssh://git@example.com:22/x https://example.com:8443/a@b",
        "sort --key=2 max_tokens=100",
        "-----BEGIN CERTIFICATE-----",
        "unix:/run/user/1000/bus",
        "[2001:db8::1]:443",
        &BASE64_STANDARD.encode("Nothing Secret Is Said In This Sentence"),
    ] {
        assert_eq!(display_safe(text), text);
    }
}

#[test]
fn a_redacted_stream_verifies_and_counts_what_it_cannot_decide_again() {
    let host = Host::new();
    let folder = format!("/srv/AKIA{CORE}/");
    let mut start = start(policy(&format!("{POLICY}allow path {folder}\n")));
    let argv = ["git", "--token", CORE, &format!("https://a:{CORE}@example.com")].map(Vec::from);
    (start.command, start.workspace) = (argv.to_vec(), folder.clone().into());
    let solver = varek_solver::Solver::new(start.policy.layers.clone());
    let mut run = Run { stream: Stream::create(host.options.clone(), start).unwrap(), solver };
    run.read(format!("{folder}file"));
    run.read(format!("/etc/AKIA{CORE}"));
    run.decide(Decision { target: folder.as_bytes(), ..call(Action::Open, b"/work/plain", 0) }).unwrap();
    run.decide(Decision { argv: &argv, ..call(Action::Exec, b"/usr/bin/git", 0) }).unwrap();
    run.stream.event("note", serde_json::json!({ "nested": [{ "text": folder }] })).unwrap();
    let summary = run.stream.finish(0).unwrap();
    assert!(!lines(&summary.path).concat().contains(CORE));
    assert_eq!(summary.refusals.groups()[0].object, b"/etc/[REDACTED]");
    let tally = host.passes(&summary.path).tally;
    assert_eq!((tally.redacted, tally.decided_again), (2, 1));
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn text_changes_only_where_a_mark_is_left(
        text in "(token|=|:|//|@| |\"|-u|--secret|bearer |AKIA|eyJ|-----BEGIN PRIVATE KEY|-----END |[A-Za-z0-9]{1,20}|\\PC){0,12}"
    ) {
        let redacted = redact(text.as_bytes());
        prop_assert!(redacted == text.as_bytes() || String::from_utf8_lossy(&redacted).contains(MARK));
    }
}
