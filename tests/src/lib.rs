//! The behaviour of the varek binary, written once and run on every backend.
