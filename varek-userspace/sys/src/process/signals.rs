//! Signal dispositions.

use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::{SigHandler, Signal, signal};

static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

/// Rust's runtime ignores `SIGPIPE` before `main`; the loader runs this earlier still.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        if set_ignored(Signal::SIGPIPE, true) == Ok(true) {
            SIGPIPE_WAS_IGNORED.store(true, Ordering::Relaxed);
        } else {
            let _ = set_ignored(Signal::SIGPIPE, false);
        }
    }
    note
};

/// Whether the program that launched this one left `SIGPIPE` ignored.
pub fn sigpipe_was_ignored() -> bool {
    SIGPIPE_WAS_IGNORED.load(Ordering::Relaxed)
}

/// Ignores a signal or restores its default action, and says whether it was ignored before.
pub fn set_ignored(which: Signal, ignored: bool) -> nix::Result<bool> {
    let action = if ignored { SigHandler::SigIgn } else { SigHandler::SigDfl };
    // SAFETY: neither action runs code of ours, and the previous handler is never called.
    unsafe { signal(which, action) }.map(|before| matches!(before, SigHandler::SigIgn))
}
