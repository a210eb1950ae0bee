//! When the first lookups of a policy's names are over.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

/// A name, and why its first lookup failed, if it did.
pub type Outcome = (String, Option<String>);

/// Waits for as long as denied names are being answered, however many there are. Each that stays unknown is told of.
pub async fn finish(
    mut denied: BTreeSet<String>,
    mut outcomes: mpsc::UnboundedReceiver<Outcome>,
    silence: Duration,
    mut unknown: impl FnMut(String, String),
) {
    let mut answered = Instant::now();
    while let Ok(Some((name, failure))) = timeout_at(answered + silence, outcomes.recv()).await {
        match (denied.remove(&name), failure) {
            (true, Some(why)) => unknown(name, why),
            (true, None) => answered = Instant::now(),
            (false, _) => {}
        }
    }
    for name in denied {
        unknown(name, "no name server answered in time".into());
    }
}

#[tokio::test]
async fn slow_answers_are_waited_for_and_a_silence_leaves_no_denied_name_untold() {
    let ((tried, outcomes), silence) = (mpsc::unbounded_channel(), Duration::from_millis(200));
    let servers = async {
        for (name, failure) in [("a", None), ("b", None), ("c", Some("failed".to_owned()))] {
            tokio::time::sleep(silence / 2).await;
            tried.send((name.to_owned(), failure)).unwrap();
        }
        std::future::pending().await
    };
    let (denied, mut unknown) = (["a", "b", "c", "d"].map(String::from).into(), Vec::new());
    // The servers go first, so that a stalled test sees the same order.
    tokio::select! {
        biased;
        () = servers => {}
        () = finish(denied, outcomes, silence, |name, why| unknown.push(format!("{name}: {why}"))) => {}
    }
    assert_eq!(unknown, ["c: failed", "d: no name server answered in time"]);
}
