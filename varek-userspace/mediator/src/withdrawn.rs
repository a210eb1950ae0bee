//! On kernels without the killable wait, a signal can withdraw a call that we go on to perform. Its result is kept
//! for the restart, so that nothing is done twice.

use std::collections::{HashMap, HashSet};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use varek_sys::mediate::Notification;

use crate::request::lock;

/// A handler that jumps away never restarts its call, and a later one may look the same.
const KEPT_FOR: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Withdrawn {
    state: Mutex<State>,
    turn_over: Condvar,
}

#[derive(Default)]
struct State {
    serving: HashSet<u32>,
    kept: HashMap<(u32, i64, [u64; 6]), (i64, Instant)>,
}

impl Withdrawn {
    /// Waits until the thread's previous call is over, and returns its result if this is its restart.
    pub fn begin(&self, call: &Notification) -> Option<i64> {
        let waiting = self.turn_over.wait_while(lock(&self.state), |state| !state.serving.insert(call.tid));
        let mut state = waiting.unwrap_or_else(PoisonError::into_inner);
        state.kept.retain(|_, (_, since)| since.elapsed() < KEPT_FOR);
        state.kept.remove(&(call.tid, call.number, call.args)).map(|(value, _)| value)
    }

    /// `undelivered` is the result of a call that succeeded but could not be answered.
    pub fn end(&self, call: &Notification, undelivered: Option<i64>) {
        let mut state = lock(&self.state);
        state
            .kept
            .extend(undelivered.map(|value| ((call.tid, call.number, call.args), (value, Instant::now()))));
        state.serving.remove(&call.tid);
        self.turn_over.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_result_goes_once_to_the_restart_and_not_to_a_handlers_call() {
        let (withdrawn, call) =
            (Withdrawn::default(), Notification { id: 1, tid: 7, number: 83, args: [1; 6] });
        let serve = |call: Notification, undelivered| {
            let kept = withdrawn.begin(&call);
            withdrawn.end(&call, undelivered);
            kept
        };
        assert_eq!(serve(call, Some(0)), None);
        assert_eq!(serve(Notification { args: [2; 6], ..call }, None), None);
        assert_eq!(serve(call, None), Some(0));
        assert_eq!(serve(call, None), None);
    }
}
