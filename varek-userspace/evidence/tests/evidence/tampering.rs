//! Changes made without the signing key.

use std::fs;

use varek_evidence::*;

use crate::fixture::*;

#[test]
fn an_untouched_stream_passes_with_every_allow_decided_again() {
    let host = Host::new();
    let report = host.passes(&host.varied_run());
    assert_eq!((report.integrity, report.complete), (Integrity::Signed, true));
    assert_eq!((report.tally.records, report.tally.decided_again, report.tally.calls.refused), (14, 10, 4));
}

#[test]
fn any_edited_byte_fails_at_its_line() {
    let host = Host::new();
    let stream = host.varied_run();
    let (original, options) = (fs::read(&stream).unwrap(), host.pinned());
    for at in (0..original.len()).step_by(cases(37, 1) as usize) {
        let mut edited = original.clone();
        edited[at] ^= 1;
        fs::write(&stream, edited).unwrap();
        let line = 1 + original[..at].iter().filter(|&&byte| byte == b'\n').count();
        let failure = audit(&stream, &options).unwrap().failure.unwrap_or_else(|| panic!("byte {at} passed"));
        // With its first byte changed the start is no record, and with its last the end is no line.
        let named = if at == 0 { 2 } else { line - usize::from(at == original.len() - 1) };
        assert_has(failure, &format!(".log:{named}: "));
    }
}

#[test]
fn any_dropped_doubled_or_reordered_line_fails_at_its_place() {
    let host = Host::new();
    let stream = host.varied_run();
    let original = lines(&stream);
    let fails_at = |line: usize, change: &dyn Fn(&mut Vec<String>)| {
        let mut changed = original.clone();
        change(&mut changed);
        write_lines(&stream, &changed);
        assert_has(host.failure(&stream), &format!(".log:{line}: "));
    };
    for index in 0..original.len() {
        fails_at(index + 2, &|lines| lines.insert(index, lines[index].clone()));
        fails_at(index + 2, &|lines| lines.insert(index + 1, "[warden] all is well".into()));
        if index + 1 < original.len() {
            fails_at(index + 1, &|lines| drop(lines.remove(index)));
            fails_at(index + 1, &|lines| lines.swap(index, index + 1));
        }
    }
}

#[test]
fn a_cut_stream_is_incomplete_and_counts_up_to_its_last_signature() {
    let host = Host::new();
    let stream = host.varied_run();
    let original = fs::read_to_string(&stream).unwrap();
    let tolerant = AuditOptions { allow_incomplete: true, ..host.pinned() };
    for length in (original.find('\n').unwrap()..original.len() - 1).step_by(cases(131, 1) as usize) {
        let kept = &original[..length];
        fs::write(&stream, kept).unwrap();
        let whole = Vec::from_iter(kept.lines().filter(|line| line.ends_with("\"}")));
        assert_has(host.failure(&stream), &format!(".log:{}: the stream is incomplete", whole.len()));
        let report = audit(&stream, &tolerant).unwrap();
        let checkpoints =
            whole.iter().filter(|line| line.contains("\"event\":\"checkpoint\"")).count() as u64;
        assert_eq!((report.failure, report.complete, report.tally.records), (None, false, 4 * checkpoints));
    }
}

#[test]
fn a_missing_segment_is_named() {
    let mut host = Host::new();
    host.options.segment_bytes = 4000;
    let mut run = host.run();
    (0..60).for_each(|index| run.read(format!("/work/{index}")));
    let stream = run.finish();
    assert_eq!(host.passes(&stream).tally.records, 60);
    for number in 1..=4 {
        let segment = format!("{}.{number}.gz", stream.display());
        fs::rename(&segment, host.path("aside")).unwrap();
        assert_has(host.failure(&stream), &format!("segment {number} is missing"));
        fs::write(&segment, &fs::read(host.path("aside")).unwrap()[..200]).unwrap();
        assert_has(host.failure(&stream), &format!(".log.{number}.gz:"));
        fs::rename(host.path("aside"), &segment).unwrap();
    }
    host.passes(&stream);
}

#[test]
fn a_chain_rebuilt_under_another_key_is_never_pinned() {
    let (host, forger) = (Host::new(), Host::new().key());
    let stream = host.varied_run();
    let by_default = AuditOptions { host_key: Some(host.key().public()), ..AuditOptions::default() };
    assert_eq!(audit(&stream, &by_default).unwrap().pinned, Some(Pin::Host));

    let mut forged = lines(&stream);
    write_lines(&stream, &reseal(&forged, &forger));
    assert_has(host.failure(&stream), ".log:1: the signature does not verify");

    forged[0] = forged[0].replace(&host.key().public().to_string(), &forger.public().to_string());
    write_lines(&stream, &reseal(&forged, &forger));
    assert_has(host.failure(&stream), ".log:1: the stream is signed by");
    let report = audit(&stream, &by_default).unwrap();
    assert_eq!((report.integrity, report.pinned), (Integrity::KeyNotPinned, None));
    assert!(!audit(&stream, &AuditOptions { written_here: true, ..by_default }).unwrap().passed());
}

#[test]
fn an_unsigned_stream_is_only_chained_and_fails_under_a_pin() {
    let (mut host, pinned) = (Host::new(), Host::new().pinned());
    host.options.key = None;
    let stream = host.varied_run();
    let report = audit(&stream, &AuditOptions::default()).unwrap();
    assert_eq!((report.failure, report.integrity), (None, Integrity::Chain));
    assert_has(audit(&stream, &pinned).unwrap().failure.unwrap(), "not signed");
}

#[test]
fn an_anchor_exposes_what_the_key_holder_cuts_or_rewrites() {
    let mut host = Host::new();
    host.options.anchor = Some(host.path("anchor"));
    let (stream, _neighbour) = (host.varied_run(), host.varied_run());
    let options = AuditOptions { anchor: Some(host.path("anchor")), allow_incomplete: true, ..host.pinned() };
    assert_eq!(audit(&stream, &options).unwrap().integrity, Integrity::Anchored);
    assert_eq!(anchored_runs(&host.path("anchor")).unwrap().len(), 2);
    let failure = || audit(&stream, &options).unwrap().failure.unwrap();

    let original = lines(&stream);
    write_lines(&stream, &original[..8]);
    assert_has(failure(), "the stream was cut");

    let rewritten = Vec::from_iter(original.iter().map(|line| line.replace("/etc/shadow", "/etc/motd")));
    write_lines(&stream, &reseal(&rewritten, &host.key()));
    host.passes(&stream);
    assert_has(failure(), "differs from its anchor");

    write_lines(&stream, &original);
    write_lines(&host.path("anchor"), &lines(&host.path("anchor"))[..2]);
    assert_has(failure(), "the anchor lacks this record");
}

#[test]
fn a_weak_key_verifies_nothing() {
    // With the neutral point as key and commitment, a zero scalar satisfies the equation for any message.
    let (mut neutral, mut signature) = ([0; 32], [0; 64]);
    (neutral[0], signature[0]) = (1, 1);
    assert!(!PublicKey(neutral).verifies(b"anything", &signature));
    let key = Host::new().key();
    assert!(key.public().verifies(b"anything", &key.sign(b"anything")));
}

proptest::proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn damage_never_passes_and_never_panics(at in 0..9000usize, cut in 0..40usize, junk in "[{}\\[\\]\",:\\\\0-9a-f-]{1,12}") {
        let host = Host::new();
        let stream = host.varied_run();
        let original = fs::read_to_string(&stream).unwrap();
        let (mut damaged, at) = (original.clone(), at % (original.len() - 40));
        damaged.replace_range(at..at + cut, &junk);
        fs::write(&stream, &damaged).unwrap();
        proptest::prop_assert_eq!(audit(&stream, &host.pinned()).unwrap().passed(), damaged == original);
    }
}
