//! The plan crate, through its public interface.

mod breaker;
mod flows;
mod reading;

/// More with VAREK_TEST_FULL=1.
fn seeds() -> std::ops::Range<u64> {
    0..if std::env::var_os("VAREK_TEST_FULL").is_some_and(|full| full == "1") { 20_000 } else { 1000 }
}
