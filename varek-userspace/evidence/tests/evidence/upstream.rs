//! A stream and a BOM written by the C implementation.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use varek_evidence::*;

use crate::fixture::*;

/// The sample's folder, and options that pin its key, policy and anchor.
pub fn sample() -> Option<(PathBuf, AuditOptions)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/compat/stream");
    if !folder.exists() {
        skip("../shared/compat/stream is absent");
        return None;
    }
    let options = AuditOptions {
        pubkey: Some(PublicKey::load(&folder.join("log.key.pub")).unwrap()),
        policy: Some(folder.join("policy.txt")),
        anchor: Some(folder.join("anchor")),
        ..AuditOptions::default()
    };
    Some((folder, options))
}

#[test]
fn the_stream_audits_as_signed_and_anchored() {
    let Some((folder, options)) = sample() else { return };
    let (host, text) = (Host::new(), fs::read_to_string(folder.join("verdicts.log")).unwrap());
    let chatter = text.replace('\n', "\n[agent] cat: no\n");
    for saved in
        [text.clone(), format!("\u{feff}{}", text.replace('\n', "\r\n")), text.trim_end().into(), chatter]
    {
        fs::write(host.path("copy"), saved).unwrap();
        let report = audit(&host.path("copy"), &options).unwrap();
        assert_eq!((report.failure, report.integrity.to_string()), (None, "signed, anchored".into()));
        assert_eq!((report.tally.records, report.tally.decided_again, report.tally.exempt), (9, 6, 1));
    }
    let failure = audit(&host.path("copy"), &AuditOptions { policy: None, ..options }).unwrap().failure;
    assert_has(failure.unwrap(), "--policy");
}

#[test]
fn a_forged_allow_fails_in_that_format_too() {
    let Some((folder, options)) = sample() else { return };
    let host = Host::new();
    let text = fs::read_to_string(folder.join("verdicts.log")).unwrap();
    let text = text.replace(&options.pubkey.unwrap().to_string(), &host.key().public().to_string());
    let passes = |text: String| {
        write_lines(
            &host.path("copy"),
            &reseal(&Vec::from_iter(text.lines().map(str::to_owned)), &host.key()),
        );
        audit(&host.path("copy"), &AuditOptions { policy: options.policy.clone(), ..host.pinned() })
            .unwrap()
            .passed()
    };
    assert!(passes(text.clone()));
    assert!(!passes(text.replace("data/f2", "data/secret")));
    for reason in ["metadata_ancestor", "hosts_view", "dns_stub", "bootstrap_exec_allow", "nameless_object"] {
        assert!(!passes(text.replace("resolved_fd_injection", reason)), "{reason}");
    }
}

#[test]
fn the_bom_verifies_and_ours_names_the_same_objects() {
    let Some((folder, options)) = sample() else { return };
    let (theirs, key) = (fs::read_to_string(folder.join("bom.cdx.json")).unwrap(), options.pubkey.unwrap());
    assert_eq!(verify_signed_json(theirs.as_bytes(), key), Ok(()));
    assert!(verify_signed_json(theirs.replace("data/f1", "data/f9").as_bytes(), key).is_err());

    let ours = export_cyclonedx(&folder.join("verdicts.log"), &options, None, None).unwrap().1.unwrap();
    let objects = |bom: &str| {
        let bom: Value = serde_json::from_str(bom).unwrap();
        let components = bom["components"].as_array().unwrap().iter();
        Vec::from_iter(
            components.map(|object| ["bom-ref", "name", "properties"].map(|field| object[field].clone())),
        )
    };
    assert_eq!(objects(&ours), objects(&theirs));
    assert!(!ours.contains("patent") && !ours.contains("publisher"));
}
