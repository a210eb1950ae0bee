//! Verifies a stream in one pass and in constant memory.

mod allows;
mod anchor;
mod approvals;
mod auditor;
mod context;
mod exempt;
mod identity;
mod policy_file;
mod report;
mod seals;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use self::anchor::{AnchoredRun, anchored_runs};
use self::auditor::Auditor;
pub(crate) use self::context::subagent;
pub(crate) use self::policy_file::PolicyFile;
pub use self::report::{Integrity, Pin, Report, Tally};
use crate::{Entry, Error, Place, PublicKey, Reader, Record, is_live};

const POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, Default)]
pub struct AuditOptions {
    /// The stream must be signed by this key.
    pub pubkey: Option<PublicKey>,
    /// Without `pubkey`, this key counts as pinned if it signed the stream.
    pub host_key: Option<PublicKey>,
    /// The stream lies in this host's log folder, so `host_key` must have signed it.
    pub written_here: bool,
    pub policy: Option<PathBuf>,
    /// The plan that the run's gate must have been given.
    pub plan: Option<PathBuf>,
    pub anchor: Option<PathBuf>,
    pub max_anchor_delay: Option<Duration>,
    /// The run's id must start with this.
    pub run: Option<String>,
    pub allow_incomplete: bool,
    /// Count, rather than fail on, the allows of a stream whose rules are not to be had.
    pub allow_missing_policy: bool,
}

/// Whether to wait at the end of a stream that has no `run_end` yet.
#[derive(Clone, Copy, Debug, Default)]
pub enum Follow {
    #[default]
    No,
    /// Until the run ends, or the stream has not grown for `idle`.
    Yes { idle: Option<Duration> },
}

/// A fault in the stream is a failed [`Report`]. An error means that the audit could not be made.
pub fn audit(stream: &Path, options: &AuditOptions) -> Result<Report, Error> {
    audit_each(stream, options, Follow::No, |_, _, _| Ok(()))
}

/// `each` gets every record that passes, the report so far, and whether a signature now covers the record.
pub(crate) fn audit_each(
    stream: &Path,
    options: &AuditOptions,
    follow: Follow,
    each: impl FnMut(&Entry, &Report, bool) -> Result<(), Error>,
) -> Result<Report, Error> {
    let mut auditor = None;
    let outcome = drive(Reader::open(stream)?, options, follow, &mut auditor, each);
    let report = auditor.map(|auditor| auditor.report).unwrap_or_default();
    match outcome {
        Err(fault @ Error::Record { .. }) => Ok(Report { failure: Some(fault.to_string()), ..report }),
        outcome => outcome.map(|()| report),
    }
}

fn drive<'a>(
    mut reader: Reader,
    options: &'a AuditOptions,
    follow: Follow,
    auditor: &mut Option<Auditor<'a>>,
    mut each: impl FnMut(&Entry, &Report, bool) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut grown = Instant::now();
    loop {
        // Asked before reading, so that nothing written by a warden about to end is missed.
        let live = is_live(reader.path());
        let before = reader.place().clone();
        while let Some(entry) = reader.read()? {
            let first = auditor.is_none();
            let auditor = match auditor {
                Some(auditor) => auditor,
                None if matches!(entry.record, Record::Text) => continue,
                None => auditor.insert(Auditor::new(&entry, options)?),
            };
            let vouched = auditor.check(&entry, first)?;
            each(&entry, &auditor.report, vouched)?;
        }
        if before != *reader.place() {
            grown = Instant::now();
        }
        // Only this VAREK's wardens hold the lock.
        let over = auditor.as_ref().is_some_and(|Auditor { report, .. }| {
            report.complete || (!live && report.start.fields.get("varek_format").is_some())
        });
        match (follow, auditor.as_mut()) {
            (Follow::Yes { idle }, _) if !over && idle.is_none_or(|idle| grown.elapsed() < idle) => {
                std::thread::sleep(POLL);
            }
            (_, Some(auditor)) => return auditor.finish(&reader, live),
            (_, None) => {
                return Err(
                    Place { line: 1, ..reader.place().clone() }.error("the file holds no `run_start`")
                );
            }
        }
    }
}
