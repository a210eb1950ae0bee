//! The `varek` binary: arguments and printing only.

mod evidence;
mod policy;

use std::process::ExitCode;

use clap::Parser;

/// The status of every command but `run` for bad input.
const BAD_INPUT: u8 = 2;

#[derive(Parser)]
#[command(version, about)]
enum Command {
    #[command(flatten)]
    Policy(policy::Command),
    #[command(flatten)]
    Evidence(evidence::Command),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Policy(command) => command.execute(),
        Command::Evidence(command) => command.execute(),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("varek: {error:#}");
        ExitCode::from(BAD_INPUT)
    })
}
