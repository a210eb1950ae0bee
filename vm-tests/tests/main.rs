//! What needs root in a machine of its own: mounts, cgroups, the daemon's death, and the loaded programs.

mod containers;
mod daemon;
mod farm;
mod mounts;
mod read_back;
mod records;
mod subagents;
