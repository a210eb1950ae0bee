//! Creating and confining processes.
