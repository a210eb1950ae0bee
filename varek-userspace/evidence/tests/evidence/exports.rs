//! CycloneDX, OCSF and bundles.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use varek_evidence::*;

use crate::fixture::*;

pub fn ocsf(stream: &Path, options: &AuditOptions, follow: Follow) -> Vec<Value> {
    let mut text = Vec::new();
    export_ocsf(stream, options, None, follow, &mut text).unwrap();
    String::from_utf8(text).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn bom(host: &Host, stream: &Path, options: &AuditOptions) -> Option<String> {
    export_cyclonedx(stream, options, None, Some(&host.key())).unwrap().1
}

#[test]
fn exports_validate_against_the_official_schemas() {
    let Some(python) = std::env::var_os("VAREK_TEST_PYTHON") else {
        return skip("VAREK_TEST_PYTHON does not name a Python with the packages of tests/requirements.txt");
    };
    let host = Host::new();
    let validates = |format: &str, text: &str| {
        fs::write(host.path("export"), text).unwrap();
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/validate.py");
        Command::new(&python).arg(script).arg(format).arg(host.path("export")).output().unwrap()
    };
    let mut odd = host.run();
    odd.read(b"/work/\n\x1b\"\xff");
    odd.stream.policy_reloaded(policy(POLICY)).unwrap();
    odd.stream.event("revoked", Value::Null).unwrap();
    let mut streams = vec![(host.varied_run(), host.pinned()), (odd.finish(), host.pinned())];
    streams.push((crate::traffic::busy_run(&host), host.pinned()));
    streams.push((crate::identity::named_run(&host), host.pinned()));
    streams.extend(crate::upstream::sample().map(|(folder, options)| (folder.join("verdicts.log"), options)));

    let mut events = ocsf(&streams[0].0, &Host::new().pinned(), Follow::No);
    let mut boms = String::new();
    for (stream, options) in &streams {
        events.extend(ocsf(stream, options, Follow::No));
        boms += &(bom(&host, stream, options).unwrap().replace('\n', "") + "\n");
    }
    let events = String::from_iter(events.iter().map(|event| format!("{event}\n")));
    for (format, text, right, wrong) in
        [("cyclonedx", boms, "\"data\"", "\"datum\""), ("ocsf", events, "\"time\"", "\"when\"")]
    {
        let output = validates(format, &text);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        println!("{}", String::from_utf8_lossy(&output.stdout));
        assert!(!validates(format, &text.replacen(right, wrong, 1)).status.success());
    }
}

#[test]
fn a_bom_verifies_only_unchanged_and_under_the_given_key() {
    let host = Host::new();
    let (text, key) = (bom(&host, &host.varied_run(), &host.pinned()).unwrap(), host.key().public());
    assert!(text.contains("10.1.2.3:443") && !text.contains("/etc/shadow"));
    let pretty = serde_json::to_vec_pretty(&serde_json::from_str::<Value>(&text).unwrap()).unwrap();
    assert_eq!(
        (verify_signed_json(text.as_bytes(), key), verify_signed_json(&pretty, key)),
        (Ok(()), Ok(()))
    );
    assert!(verify_signed_json(text.as_bytes(), Host::new().key().public()).is_err());
    for changed in [text.replace("/work/out", "/work/in"), text.replacen('{', "{\"components\":[],", 1)] {
        assert!(verify_signed_json(changed.as_bytes(), key).is_err());
    }
}

#[test]
fn ocsf_maps_each_record_and_ends_with_the_verdict() {
    let host = Host::new();
    let events = ocsf(&host.varied_run(), &host.pinned(), Follow::No);
    let types = Vec::from_iter(events.iter().map(|event| event["type_uid"].as_u64().unwrap()));
    let expected = [
        600203, 100701, 100114, 100199, 100114, 600299, 100108, 100101, 100105, 600299, 100199, 400101,
        400105, 400101, 600299, 400107, 100114, 600204, 600299,
    ];
    assert_eq!(types, expected);
    assert_eq!([&events[8]["file"]["path"], &events[8]["file_result"]["path"]], ["/work/out", "/work/done"]);
    assert_eq!([&events[4]["action_id"], &events[4]["disposition_id"], &events[4]["severity_id"]], [2, 2, 3]);
    assert_has(&events[4]["policy"]["desc"], "deny path glob");
    assert_eq!(events[18]["status_id"], 1);
}

#[test]
fn nothing_unsigned_or_tampered_with_is_exported() {
    let host = Host::new();
    let stream = host.varied_run();
    write_lines(&stream, &lines(&stream)[..8]);
    assert_eq!(bom(&host, &stream, &host.pinned()), None);
    let events = ocsf(&stream, &host.pinned(), Follow::No);
    assert_eq!((events.len(), &events[0]["status_id"]), (1, &2.into()));
    assert!(!export_bundle(&stream, &host.pinned(), &host.path("bundle")).unwrap().passed());
    assert!(!host.path("bundle").exists());

    let tolerant = AuditOptions { allow_incomplete: true, ..host.pinned() };
    for text in [bom(&host, &stream, &tolerant).unwrap(), to_json(&ocsf(&stream, &tolerant, Follow::No))] {
        assert!(text.contains("libc.so.6") && !text.contains("/var/cache/x"));
    }
}

#[test]
fn following_keeps_up_with_rotation_and_stops_at_the_end() {
    let mut host = Host::new();
    host.options.segment_bytes = 4000;
    let (mut run, options) = (host.run(), host.pinned());
    let stream = run.stream.path().to_owned();
    let follower = std::thread::spawn(move || ocsf(&stream, &options, Follow::Yes { idle: None }));
    for index in 0..300 {
        run.read(format!("/work/{index}"));
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    run.finish();
    let events = follower.join().unwrap();
    assert!(events.iter().filter_map(|event| event["metadata"]["sequence"].as_u64()).eq(0..300));
    assert_eq!(events.last().unwrap()["status_id"], 1);
}

#[test]
fn a_bundle_audits_elsewhere_and_shows_any_change() {
    let (mut host, elsewhere) = (Host::new(), Host::new());
    host.options.segment_bytes = 4000;
    let (bundle, pinned) = (elsewhere.path("bundle"), host.pinned());
    assert!(export_bundle(&host.varied_run(), &pinned, &bundle).unwrap().passed());
    drop(host);
    let report = audit_bundle(&bundle, &pinned).unwrap();
    assert_eq!((report.failure, report.integrity, report.tally.records), (None, Integrity::Signed, 14));
    assert_eq!(audit_bundle(&bundle, &AuditOptions::default()).unwrap().integrity, Integrity::KeyNotPinned);
    for name in ["verdicts.log.gz", "log.key.pub", "manifest.json", "extra"] {
        let original = fs::read(bundle.join(name));
        fs::write(bundle.join(name), "x").unwrap();
        assert_has(audit_bundle(&bundle, &pinned).unwrap().failure.unwrap(), name);
        original
            .map_or_else(|_| fs::remove_file(bundle.join(name)), |bytes| fs::write(bundle.join(name), bytes))
            .unwrap();
    }

    let Some((folder, options)) = crate::upstream::sample() else { return };
    export_bundle(&folder.join("verdicts.log"), &options, &elsewhere.path("theirs")).unwrap();
    assert_eq!(
        audit_bundle(&elsewhere.path("theirs"), &AuditOptions::default()).unwrap().tally.decided_again,
        6
    );
}
