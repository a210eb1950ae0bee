//! Checking a seccomp program against what it is meant to do.
