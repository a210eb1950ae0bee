//! Confining a container from outside.
