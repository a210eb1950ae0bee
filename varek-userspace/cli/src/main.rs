//! The `varek` binary: arguments and printing only.

mod authority;
mod bench;
mod container;
mod daemon;
mod disposable;
mod egress;
mod evidence;
mod host;
mod identity;
mod live;
mod node;
mod plan;
mod policy;
mod run;
mod summary;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

/// The status of every command but `run` for bad input.
const BAD_INPUT: u8 = 2;

const STATUS_AND_VARIABLES: &str = "\
`run` exits with its command's status, or 128+N for a signal; with 3, 4 or 5 from the plan gate; with 125 for a failure \
of VAREK's own; and with 126 or 127 as a shell does. Other commands exit 0 for yes, 1 for no and 2 for bad input.

VAREK_STATE_DIR moves all state, keys and sockets. VAREK_CONFIG names another varek.conf.";

#[derive(Parser)]
#[command(name = "varek", version, about, after_long_help = STATUS_AND_VARIABLES)]
enum Command {
    /// Run a command under a policy, and leave a signed record of what it did
    Run(Box<run::Arguments>),
    /// Check that a run with these options could start here
    Preflight(Box<run::Preflight>),
    #[command(flatten)]
    Policy(policy::Command),
    /// Check, generate and merge plans
    #[command(subcommand)]
    Plan(plan::Command),
    #[command(flatten)]
    Evidence(evidence::Command),
    #[command(flatten)]
    Disposable(disposable::Command),
    /// Refuse a live run every further call, and cut its outside connections
    Revoke(live::Revoke),
    #[command(flatten)]
    Authority(authority::Command),
    /// Load the hooks for this host's runs, and serve their metrics
    Daemon(daemon::Arguments),
    /// Confine the annotated pods of this Kubernetes node
    Node(node::Arguments),
    /// Confine containers from outside
    #[command(subcommand)]
    Container(container::Command),
    /// Measure what a run costs on this host
    Bench(bench::Arguments),
    #[command(flatten)]
    Host(host::Command),
    /// The resolver and proxy of one run; its warden starts it
    #[command(hide = true)]
    Egress,
}

fn main() -> ExitCode {
    if cfg!(target_feature = "crt-static") {
        varek_sys::name_service::use_built_in_sources();
    }
    let command = match Command::try_parse() {
        Ok(command) => command,
        // A caller of `run` must be able to tell its own mistake from any status of the command's.
        Err(error) if error.use_stderr() && std::env::args_os().nth(1).is_some_and(|word| word == "run") => {
            let _ = error.print();
            plan::gate::Status::among(std::env::args_os()).fail("the command line is wrong");
            return ExitCode::from(run::FAILED);
        }
        Err(error) => error.exit(),
    };
    let outcome = match command {
        Command::Run(command) => return command.execute(),
        Command::Egress => return varek_egress::main(),
        Command::Preflight(command) => command.execute(),
        Command::Policy(command) => command.execute(),
        Command::Plan(command) => command.execute(),
        Command::Disposable(command) => command.execute(),
        Command::Evidence(command) => command.execute(),
        Command::Revoke(command) => command.execute(),
        Command::Authority(command) => command.execute(),
        Command::Daemon(command) => command.execute(),
        Command::Node(command) => command.execute(),
        Command::Container(command) => command.execute(),
        Command::Bench(command) => command.execute(),
        Command::Host(command) => command.execute(),
    };
    outcome.unwrap_or_else(|error| complain(format_args!("{error:#}"), BAD_INPUT))
}

/// Unlike `eprintln`, survives a standard error that has been closed.
fn say(message: impl Display) {
    let _ = io::stderr().write_all(format!("varek: {message}\n").as_bytes());
}

/// A reader that leaves early, as `head` does, is no error.
fn print(text: &str) -> io::Result<()> {
    match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

/// 0 for yes, 1 for no.
fn status_of(yes: bool) -> ExitCode {
    ExitCode::from(u8::from(!yes))
}

fn complain(message: impl Display, status: u8) -> ExitCode {
    say(message);
    ExitCode::from(status)
}
