//! Work that must be answered by a deadline, though it cannot be stopped.

use std::sync::Mutex;
use std::sync::mpsc::{self, SendError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::Error;

#[derive(Default)]
pub struct Workers {
    /// Those that missed their deadline, by tenant.
    late: Mutex<Vec<(String, JoinHandle<()>)>>,
}

impl Workers {
    /// Work that is late, or panics, is a refusal; what it yields afterwards goes to `undo`. Until then its tenant
    /// is refused at once, so that a slow policy neither piles up threads nor keeps the runtime waiting again.
    pub fn within<T: Send + 'static>(
        &self,
        tenant: &str,
        patience: Duration,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
        undo: fn(T),
    ) -> Result<T, Error> {
        let late = || varek_sys::lock(&self.late);
        late().retain(|(_, worker)| !worker.is_finished());
        if late().iter().any(|(other, _)| other == tenant) {
            return Err(Error::Refused(
                "an earlier container of this namespace is still being prepared".into(),
            ));
        }
        // With no room in the channel, a result is either received or handed back.
        let (sender, receiver) = mpsc::sync_channel(0);
        let worker = thread::Builder::new().spawn(move || {
            if let Err(SendError(Ok(unwanted))) = sender.send(work()) {
                undo(unwanted);
            }
        });
        receiver.recv_timeout(patience).unwrap_or_else(|_| {
            late().extend(worker.map(|worker| (tenant.into(), worker)));
            Err(Error::Refused(
                "the container was not prepared in time; if this recurs, raise the runtime's NRI request timeout".into(),
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::Sender;

    use super::*;

    #[test]
    fn late_work_is_undone_and_holds_back_only_its_tenant() {
        let (workers, (release, held), (undone, was_undone)) =
            (Workers::default(), mpsc::channel::<()>(), mpsc::channel());
        let quick = |tenant| workers.within(tenant, Duration::from_secs(60), || Ok(()), drop).is_ok();
        let slow = move || {
            let _ = held.recv();
            Ok(undone)
        };
        assert!(
            workers
                .within("slow", Duration::from_millis(1), slow, |undone: Sender<()>| undone.send(()).unwrap())
                .is_err()
        );
        assert!(!quick("slow") && quick("other"));
        drop(release);
        was_undone.recv().unwrap();
        while !quick("slow") {
            thread::yield_now();
        }
    }
}
