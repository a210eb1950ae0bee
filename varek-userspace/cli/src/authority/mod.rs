//! The commands that answer `ask` rules, and the option of `varek run` that says how long a call waits.

mod answers;
mod grant;

use std::process::ExitCode;
use std::time::Duration;

use varek_authority::MAX_STANDING;
use varek_warden::Asking;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the calls that wait for an answer, or answer them as they come
    Pending(answers::List),
    /// Let a waiting call through
    Approve(answers::Give),
    /// Refuse a waiting call
    Deny(answers::Give),
    /// Answer an `ask` ahead of time, with a signed grant
    Grant(Box<grant::Args>),
}

impl Command {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Pending(command) => command.execute(),
            Self::Approve(command) => command.execute(true),
            Self::Deny(command) => command.execute(false),
            Self::Grant(command) => command.execute(),
        }
    }
}

#[derive(clap::Args)]
#[group(id = "asking")]
pub struct Flags {
    /// How long a call under an `ask` rule waits for an answer; with 0, only grants answer
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = within_a_day)]
    ask_timeout: Duration,
}

impl Flags {
    pub fn asking(&self, quiet: bool) -> Asking {
        // It names no call, since the agent could redraw what is shown on its own terminal.
        let tell: fn() =
            || crate::say("a call is waiting for an answer; see `varek pending` in another terminal");
        Asking { patience: self.ask_timeout, tell: (!quiet).then_some(tell) }
    }
}

fn within_a_day(text: &str) -> Result<Duration, String> {
    let time = humantime::parse_duration(text)
        .map_err(|error| format!("{error}; write a time such as 90s or 10m"))?;
    if time <= MAX_STANDING { Ok(time) } else { Err("the longest is 24h".into()) }
}
