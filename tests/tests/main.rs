//! The behaviour of the `varek` binary. Each test runs on every backend in `VAREK_TEST_BACKENDS`.

mod advice;
mod bad_input;
mod creation;
mod descriptors;
mod differential;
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
mod races;
mod renames;
mod waiting;
mod wrapper;
