//! The options of `varek run` that say for whom it acts.
