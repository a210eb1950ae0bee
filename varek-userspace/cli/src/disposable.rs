//! `varek diff`, `apply` and `discard`.
