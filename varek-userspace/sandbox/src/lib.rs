//! A run's namespaces, init, mounts and seccomp filter.
