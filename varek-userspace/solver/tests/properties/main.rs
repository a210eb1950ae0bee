//! The solver, the checker and the table, against each other and against independent oracles.

mod agreement;
mod analyses;
mod forgery;
mod limits;
mod naive;
mod placement;
mod random;
mod traffic;
mod z3;

use std::sync::Arc;

use varek_policy::{Layers, Role, parse_layer};

/// Runs a case for each seed, twenty times as many under `VAREK_TEST_FULL=1`.
fn for_seeds(count: u64, mut case: impl FnMut(&mut fastrand::Rng)) {
    let full = std::env::var_os("VAREK_TEST_FULL").is_some_and(|value| value == "1");
    for seed in 0..if full { count * 20 } else { count } {
        case(&mut fastrand::Rng::with_seed(seed));
    }
}

fn policy(text: &str) -> Arc<Layers> {
    Arc::new(Layers(vec![parse_layer(Role::Policy, "test.policy", text.as_bytes()).unwrap()]))
}
