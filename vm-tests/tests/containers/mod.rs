//! Containers of Debian's runc, crun and containerd, confined from outside.

mod containerd;
mod lifecycle;
mod names;
mod node;
mod refusals;
mod rules;
#[allow(dead_code)]
#[path = "../../../tests/tests/egress/world.rs"]
mod world;
