//! The behaviour of the `varek` binary. Each test runs on every backend in `VAREK_TEST_BACKENDS`.

mod advice;
mod bad_input;
mod creation;
mod descriptors;
mod differential;
mod egress;
mod evidence;
mod farm;
mod files;
mod folder_cache;
mod job;
mod launches;
mod lifecycle;
mod limits;
mod live;
mod lookups;
mod metrics;
mod network;
mod plans;
mod races;
mod renames;
mod subagents;
mod waiting;
mod wrapper;
