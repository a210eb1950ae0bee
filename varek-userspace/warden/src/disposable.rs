//! The run's disposable part.
