//! Typed wrappers for the system calls that nix and aya lack. No other userspace crate holds `unsafe`.

pub mod bpf;
pub mod descriptors;
pub mod diag;
pub mod mediate;
pub mod name_service;
#[cfg(feature = "probe")]
pub mod probe;
pub mod process;

/// Takes a lock whether or not its last holder panicked. A panic ends one call or connection, and the other threads
/// must still be able to refuse, record and tidy up.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
