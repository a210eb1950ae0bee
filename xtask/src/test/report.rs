//! Labelling a stage's output, and counting its results.

use std::io::{self, Write};
use std::iter::Sum;
use std::process::Command;
use std::time::Instant;
use std::{fmt, mem};

use anyhow::Result;

use crate::tools;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub passed: u64,
    pub failed: u64,
    pub skipped: u64,
}

impl Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        tallies.fold(Self::default(), |a, b| Self {
            passed: a.passed + b.passed,
            failed: a.failed + b.failed,
            skipped: a.skipped + b.skipped,
        })
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}

pub struct Outcome {
    pub label: String,
    pub tally: Tally,
    pub seconds: u64,
    pub failures: Vec<String>,
}

/// Takes the output of Rust's test harness and of the acceptance cases.
pub struct Stage {
    outcome: Outcome,
    started: Instant,
    partial_line: Vec<u8>,
    /// The harness counts a test that prints `SKIP` and returns as passed.
    skips_in_suite: u64,
}

impl Stage {
    pub fn new(label: impl Into<String>) -> Self {
        let outcome =
            Outcome { label: label.into(), tally: Tally::default(), seconds: 0, failures: Vec::new() };
        Self { outcome, started: Instant::now(), partial_line: Vec::new(), skips_in_suite: 0 }
    }

    pub fn skip(mut self, why: &str) -> Outcome {
        self.take_line(&format!("SKIP {why}"));
        self.outcome.tally.skipped += 1;
        self.outcome
    }

    pub fn run(mut self, command: Command) -> Outcome {
        let status = tools::follow(command, &mut self);
        self.finish(status)
    }

    /// A stage that ends badly has failed, even if no test said so.
    pub fn finish(mut self, status: Result<u8>) -> Outcome {
        let rest = mem::take(&mut self.partial_line);
        if !rest.is_empty() {
            self.take_line(&String::from_utf8_lossy(&rest));
        }
        let trouble = match status {
            Ok(0) => None,
            Ok(_) if self.outcome.tally.failed > 0 => None,
            Ok(status) => Some(format!("exited with status {status}")),
            Err(error) => Some(format!("{error:#}")),
        };
        if let Some(trouble) = trouble {
            self.outcome.tally.failed += 1;
            self.outcome.failures.push(trouble);
        }
        self.outcome.seconds = self.started.elapsed().as_secs();
        self.outcome
    }

    fn take_line(&mut self, line: &str) {
        println!("[{}] {line}", self.outcome.label);
        let failed_test = line.strip_prefix("---- ").and_then(|rest| rest.strip_suffix(" stdout ----"));
        if let Some(name) = failed_test.or_else(|| line.strip_prefix("FAIL ")) {
            self.outcome.failures.push(name.to_owned());
        } else if line.contains("SKIP ") {
            self.skips_in_suite += 1;
        } else if let Some(mut suite) = closing_line(line) {
            let skips = mem::take(&mut self.skips_in_suite).min(suite.passed);
            if line.starts_with("test result: ") {
                suite.passed -= skips;
                suite.skipped += skips;
            }
            self.outcome.tally = [self.outcome.tally, suite].into_iter().sum();
        }
    }
}

impl Write for Stage {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.partial_line.extend(piece);
            if piece.ends_with(b"\n") {
                let line = mem::take(&mut self.partial_line);
                self.take_line(String::from_utf8_lossy(&line).trim_end());
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn closing_line(line: &str) -> Option<Tally> {
    let words: Vec<_> = line.split(' ').collect();
    let (["test", "result:", _, passed, "passed;", failed, "failed;", skipped, "ignored;", ..]
    | [passed, "passed,", failed, "failed,", skipped, "skipped"]) = words[..]
    else {
        return None;
    };
    Some(Tally { passed: passed.parse().ok()?, failed: failed.parse().ok()?, skipped: skipped.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(script: &str) -> Outcome {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        Stage::new("sample").run(command)
    }

    #[test]
    fn both_kinds_of_closing_line_are_added_up() {
        let outcome = outcome(
            "echo 'SKIP no VM' >&2; echo 'test result: ok. 5 passed; 0 failed; 2 ignored; 0 measured'
             echo 'SKIP work/a'; echo 'FAIL work/b'; printf '3 passed, 1 failed, 1 skipped'; exit 1",
        );
        assert_eq!(outcome.tally, Tally { passed: 7, failed: 1, skipped: 4 });
        assert_eq!(outcome.failures, ["work/b"]);
    }

    #[test]
    fn a_crash_fails_the_stage() {
        assert_eq!(outcome("echo '2 passed, 0 failed, 0 skipped'").tally.failed, 0);
        assert_eq!(outcome("echo '2 passed, 0 failed, 0 skipped'; kill -9 $$").tally.failed, 1);
    }
}
