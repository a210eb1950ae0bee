//! Counts what a run records, for the daemon's metrics.

use varek_common::Action;
use varek_daemon::{LATENCY_BOUNDS_US, Report, VerdictCount};
use varek_evidence::{Decision, Reason, Via};
use varek_policy::Verdict;

const VERDICTS: [Verdict; 3] = [Verdict::Satisfied, Verdict::Unknown, Verdict::Unsatisfied];
const ROUTES: [Via; 2] = [Via::Kernel, Via::Mediator];

#[derive(Default)]
pub struct Meter {
    counts: [[[u64; Action::ALL.len()]; VERDICTS.len()]; ROUTES.len()],
    /// Everything else that has not been reported yet.
    pub report: Report,
}

impl Meter {
    pub fn count(&mut self, decision: &Decision) {
        self.counts[decision.via as usize][decision.verdict as usize][decision.action as usize] += 1;
        self.report.certificates_rejected += u64::from(decision.reason == Reason::CertificateRefused);
        if decision.via == Via::Mediator {
            self.report.latencies[LATENCY_BOUNDS_US.partition_point(|&bound| bound < decision.latency_us)] +=
                1;
            self.report.latency_sum_us += u64::from(decision.latency_us);
        }
    }

    /// Everything since the last call.
    pub fn take(&mut self) -> Report {
        let Self { counts, mut report } = std::mem::take(self);
        for (via, verdict) in ROUTES.into_iter().flat_map(|via| VERDICTS.map(|verdict| (via, verdict))) {
            let counted = Action::ALL
                .iter()
                .zip(counts[via as usize][verdict as usize])
                .filter(|(_, count)| *count > 0);
            report.verdicts.extend(counted.map(|(action, count)| VerdictCount {
                verdict: verdict.to_string(),
                action: action.name().into(),
                via: via.name().into(),
                count,
            }));
        }
        report
    }
}
