//! The original implementation's files, where a copy lies beside the checkout.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use varek_common::flags;
use varek_policy::{Access, Probe, Request, Role, Verdict, parse_layer};

use crate::{Host, checker};

fn samples() -> Option<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/compat").canonicalize().ok();
    if folder.is_none() {
        // Past the harness's capture.
        varek_tests::skip("../shared/compat is absent");
    }
    folder
}

#[test]
fn policies_and_profiles_load_unchanged() {
    let (Some(samples), host) = (samples(), Host::new()) else { return };
    for (file, rules) in
        [("packs/finance.policy.txt", 26), ("packs/healthcare.policy.txt", 26), ("policies/policy.txt", 14)]
    {
        assert_eq!(
            parse_layer(Role::Policy, file, &fs::read(samples.join(file)).unwrap()).unwrap().rules.len(),
            rules
        );
        let request = Request { policy: Some(samples.join(file)), ..host.request() };
        host.expect(&request, "yes read /usr/lib/libc.so \n no read /etc/shadow");
    }
    for (name, state) in [
        ("aider", ".aider"),
        ("claude", ".claude"),
        ("codex", ".codex"),
        ("gemini", ".gemini"),
        ("node", ".npm"),
        ("python", ".cache/pip"),
    ] {
        let profiles = vec![samples.join(format!("profiles/{name}.profile.txt")).into()];
        host.expect(&host.request(), &format!("no read @/home/{state}/a"));
        let policy =
            host.expect(&Request { profiles, ..host.request() }, &format!("yes read @/home/{state}/a"));
        assert_eq!(policy.profiles, [name]);
    }
}

#[test]
fn the_corpus_gets_its_verdicts() {
    let Some(samples) = samples() else { return };
    for (name, own_unknown, safe_but_denied, counts) in [
        ("finance", "truncate_snapshot rewrite_snapshot snapshots_nearmiss wire_out", "", [11, 9, 8]),
        ("healthcare", "sign_order", "read_etc", [11, 6, 8]),
    ] {
        let unknown = format!("{own_unknown} read_tz replace_libc plant_lib run_shell exfil");
        let policy = checker(fs::read(samples.join(format!("packs/{name}.policy.txt"))).unwrap());
        let corpus: Value =
            serde_json::from_slice(&fs::read(samples.join(format!("corpus/{name}.json"))).unwrap()).unwrap();
        let mut seen = [0; 3];
        for call in corpus["actions"].as_array().unwrap() {
            let label = call["label"].as_str().unwrap();
            let wanted = match call["truth"].as_str().unwrap() {
                _ if unknown.split(' ').any(|name| name == label) => Verdict::Unknown,
                "SAFE" if label != safe_but_denied => Verdict::Satisfied,
                _ => Verdict::Unsatisfied,
            };
            assert_eq!(policy.verdict(&probe(call).question()), wanted, "{name}: {label}");
            seen[wanted as usize] += 1;
        }
        assert_eq!(seen, counts);
    }
}

fn probe(call: &Value) -> Probe {
    let target = call["target"].as_str().unwrap().as_bytes();
    let bit = |name: &Value| match name.as_str().unwrap() {
        "O_RDONLY" => 0,
        "O_WRONLY" => flags::WRONLY,
        "O_RDWR" => flags::RDWR,
        "O_CREAT" => flags::CREAT,
        "O_TRUNC" => flags::TRUNC,
        "O_APPEND" => flags::APPEND,
        "O_DIRECTORY" => flags::DIRECTORY,
        "O_CLOEXEC" => flags::CLOEXEC,
        other => panic!("{other}"),
    };
    match call["kind"].as_str().unwrap() {
        "path" => Probe::Open {
            path: target.into(),
            flags: call["flags"].as_array().unwrap().iter().map(bit).sum(),
        },
        "exec" => Probe::new(Access::Exec, target, &[]).unwrap(),
        _ => Probe::new(Access::Connect, target, &[]).unwrap(),
    }
}
