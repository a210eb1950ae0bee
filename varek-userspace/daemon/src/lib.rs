//! The host's daemon: it loads the LSM programs and owns their maps and the runs' cgroups.
