//! `varek pending`, `approve` and `deny`.

use std::collections::HashSet;
use std::io::{self, BufRead, Read};
use std::process::ExitCode;
use std::time::Duration;

use nix::sys::termios::{FlushArg, tcflush};
use varek_authority::{MAX_USES, Reply};
use varek_evidence::approval::Shown;
use varek_evidence::{now_ns, to_json};
use varek_policy::{Places, printable};
use varek_warden::{AskId, Pending};

use crate::{print, say, status_of};

/// The bound that an answer gets when only the other one is given.
const USUAL_TIME: Duration = Duration::from_secs(600);
const USUAL_COUNT: u64 = 100;
const WATCH_INTERVAL: Duration = Duration::from_millis(500);
const LONGEST_LINE: u64 = 4096;

#[derive(clap::Args)]
pub struct List {
    /// Prompt for each call as it comes; anything but `y` refuses it
    #[arg(long, conflicts_with = "json")]
    watch: bool,
    /// Print the calls as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Give {
    /// The call, as `varek pending` names it
    id: AskId,
    /// Give repeats of the call the same answer, for this long [default with --count: 10m]
    #[arg(long = "for", value_name = "TIME", value_parser = super::within_a_day)]
    time: Option<Duration>,
    /// Give this many calls in all the same answer [default with --for: 100]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=MAX_USES))]
    count: Option<u64>,
    /// Cover whatever the same rule stops with the same effect, and not only repeats of this call
    #[arg(long)]
    whole_rule: bool,
}

impl List {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let places = Places::discover()?;
        if self.watch {
            return watch(&places);
        }
        let (all, silent) = Pending::all(&places);
        silent.iter().for_each(|run| {
            say(format_args!("run {run} did not say; it may be stopped, or of an older VAREK"))
        });
        match (self.json, &all[..]) {
            (true, _) => print(&(to_json(&all) + "\n"))?,
            (false, []) => say("no call is waiting"),
            (false, _) => print(&String::from_iter(all.iter().map(describe)))?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Give {
    pub fn execute(self, approves: bool) -> anyhow::Result<ExitCode> {
        anyhow::ensure!(self.time != Some(Duration::ZERO), "`--for` needs a time above zero");
        Ok(status_of(self.send(&Places::discover()?, approves)?))
    }

    /// Returns whether the call was still waiting.
    fn send(&self, places: &Places, approves: bool) -> io::Result<bool> {
        let Self { id, time, count, whole_rule } = self;
        let count = count.unwrap_or(if time.is_some() || *whole_rule { USUAL_COUNT } else { 1 });
        let stands_for = time.unwrap_or(USUAL_TIME);
        let done = if approves { "approved" } else { "denied" };
        match id.answer(places, Reply { ask: id.ask, approves, count, stands_for, whole_rule: *whole_rule }) {
            Ok(call) => {
                let bounds = format!(", for {count} calls or {}", humantime::format_duration(stands_for));
                let bounds = if count == 1 { "" } else { &bounds };
                print(&format!("{id} {done}{bounds}: {}\n", calls(&call).join(" and ")))?;
            }
            Err(why) => {
                say(format_args!("{id} was not {done}: {}", printable(why.as_bytes())));
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Ends when its input does.
fn watch(places: &Places) -> anyhow::Result<ExitCode> {
    say("watching for calls that wait; Ctrl-C ends this");
    let mut put = HashSet::new();
    loop {
        let Some(pending) = Pending::all(places).0.into_iter().find(|pending| put.insert(pending.id.clone()))
        else {
            std::thread::sleep(WATCH_INTERVAL);
            continue;
        };
        // What was typed before the question was shown is no answer to it.
        let _ = tcflush(io::stdin(), FlushArg::TCIFLUSH);
        print(&format!("{}approve it, once? [y/N] ", describe(&pending)))?;
        let mut line = Vec::new();
        io::stdin().lock().take(LONGEST_LINE).read_until(b'\n', &mut line)?;
        let approves = matches!(&*line.trim_ascii().to_ascii_lowercase(), b"y" | b"yes");
        Give { id: pending.id, time: None, count: None, whole_rule: false }.send(places, approves)?;
        if !line.ends_with(b"\n") {
            return Ok(ExitCode::SUCCESS);
        }
    }
}

/// Root hears from other users' wardens too, so what they send is escaped again here.
fn describe(pending: &Pending) -> String {
    let waiting = &pending.waiting;
    let mut lines = vec![format!("{}  {}", pending.id, calls(pending).join("\n    and "))];
    lines.extend(waiting.rules.iter().map(|rule| format!("  asked by {}", printable(rule.as_bytes()))));
    let within = waiting.subagents.iter().map(|link| format!(" of {}", printable(link.as_bytes())));
    let left = waiting.until_ns.saturating_sub(now_ns()) / 1_000_000_000;
    lines.push(format!(
        "  process {}{}; refused in {left} s\n",
        waiting.pid,
        String::from_iter(within.rev())
    ));
    lines.join("\n")
}

fn calls(pending: &Pending) -> Vec<String> {
    let call = |Shown { action, effect, object, .. }: &Shown| {
        let how = action
            .strip_prefix("file.")
            .filter(|how| !["open", "symlink"].contains(how))
            .map(|how| format!("({how}) "));
        printable(format!("{} {}{object}", effect.name(), how.unwrap_or_default()).as_bytes())
    };
    pending.waiting.calls.iter().map(call).collect()
}
