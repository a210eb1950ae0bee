//! A run's way out by name: the resolver, the proxy, and the credentials that the agent never holds.
//!
//! They live in a process of their own, [`main`]. The warden drives it through [`Egress`], which blocks and needs no
//! runtime.

mod config;
mod event;
mod handle;
mod process;
mod resolutions;
mod wire;

pub use config::*;
pub use event::*;
pub use handle::{Egress, Error, Events};
pub use process::main;
pub use resolutions::Resolutions;

/// A panic ends one connection; it must not take every other with it.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
