//! Disposable.
