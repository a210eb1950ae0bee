//! The run's identity part.
