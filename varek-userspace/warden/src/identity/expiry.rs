//! What happens when a run's token or SVID expires.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, Scope};
use std::time::Duration;

use nix::unistd::geteuid;
use serde_json::json;
use varek_evidence::now_seconds as now;
use varek_evidence::{EXPIRED, OnExpiry, now_ns};

use crate::alarm::wake_from;
use crate::control::Order;
use crate::orders::Steering;
use crate::scribe::Scribe;

/// A sleep does not follow the clock through a suspension or a step, so no sleep is longer.
const LONGEST_SLEEP: Duration = Duration::from_millis(500);

/// Dropping it ends the watch.
pub(crate) struct ExpiryWatch {
    _until_dropped: mpsc::Sender<()>,
}

impl Steering<'_> {
    /// Records each expiry of the run's proofs, and revokes the run unless it may outlive them. A run with no proof
    /// gets no thread.
    pub fn watch_expiry<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
    ) -> io::Result<Option<ExpiryWatch>> {
        let scribe = &self.live.scribe;
        let behalf = scribe.desk().stream.on_behalf_of().clone();
        let expiries = behalf.expiries();
        let Some(&(_, first)) = expiries.first() else { return Ok(None) };
        let deadline = (behalf.on_expiry != Some(OnExpiry::Record)).then_some(first);
        deadline.iter().for_each(|&time| scribe.refuse_from(time));
        let ((sender, ended), (report, armed)) = (mpsc::channel(), mpsc::channel());
        let watch = move || {
            let mut alarms = deadline.map(wake_from).transpose();
            let _ = report.send(alarms.as_ref().map(drop).map_err(|&errno| errno));
            for (who, expires) in expiries.into_iter().take_while(|&(_, time)| lasts_until(time, &ended)) {
                let fields = json!({ "who": who, "expires": expires, "on_expiry": behalf.on_expiry });
                scribe.write(|desk| desk.stream.event(EXPIRED, fields));
                scribe.desk().expired.push(who);
                if let Ok(Some(alarms)) = &mut alarms {
                    let _ = self.obey(Order::Revoke { kill: false }, geteuid().as_raw());
                    alarms.clear();
                }
            }
        };
        thread::Builder::new().name("varek-expiry".into()).spawn_scoped(scope, watch)?;
        armed.recv().map_err(io::Error::other)??;
        Ok(Some(ExpiryWatch { _until_dropped: sender }))
    }
}

/// Waits for that second, and says whether the run was still there.
fn lasts_until(time: u64, ended: &Receiver<()>) -> bool {
    while now() < time {
        let left = Duration::from_secs(time).saturating_sub(Duration::from_nanos(now_ns()));
        if ended.recv_timeout(left.min(LONGEST_SLEEP)) != Err(RecvTimeoutError::Timeout) {
            break;
        }
    }
    now() >= time
}

/// What the user should hear at the run's end.
pub(crate) fn notes(scribe: &Scribe) -> Vec<String> {
    let desk = scribe.desk();
    let then = match desk.stream.on_behalf_of().on_expiry {
        Some(OnExpiry::Record) => "and the run went on",
        _ => "so the run was revoked",
    };
    let proof = |who| if who == "user" { "the user's token" } else { "the agent's SVID" };
    desk.expired.iter().map(|&who| format!("{} expired, {then}", proof(who))).collect()
}
