//! `varek why`.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{anyhow, bail};
use clap::builder::PossibleValuesParser;
use serde_json::json;
use varek_policy::{Access, Lookups, Probe, Request, Verdict, assemble, printable, resolve};
use varek_solver::Solver;

use super::{Adviser, Selection, answer, cite, rule_at, rule_json};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// The open's flag word, such as 0x401 [default: 0x0 to read, 0x241 to write]
    #[arg(long, value_name = "WORD", value_parser = flag_word)]
    flags: Option<u32>,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
    #[arg(ignore_case = true, value_parser = accesses())]
    access: String,
    /// A path, a program, ADDRESS:PORT or unix:PATH
    target: OsString,
    /// A program's arguments; put `--` before any that start with a dash
    arguments: Vec<OsString>,
}

fn accesses() -> PossibleValuesParser {
    let named = Access::NAMED.iter().map(|&(name, _)| name.into());
    PossibleValuesParser::new(named.chain([clap::builder::PossibleValue::new("request").hide(true)]))
}

fn flag_word(text: &str) -> Result<u32, std::num::ParseIntError> {
    u32::from_str_radix(text.trim_start_matches("0x"), 16)
}

impl Args {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let request = self.selection.clone().usual_request()?;
        let policy = assemble(&request)?;
        policy.notices.iter().for_each(crate::say);
        let probe = self.probe(&request)?;
        let ruling =
            probe.as_ref().map(|probe| Solver::new(policy.enforced.clone()).decide(&probe.question()));
        let passes = matches!(probe, Some(Probe::Lookup { .. })) && policy.settings.lookups == Lookups::Pass;
        let (verdict, rule) = match ruling {
            _ if passes => (Verdict::Satisfied, None),
            Some(ruling) => (ruling.verdict, rule_at(&policy.enforced, ruling.rule)),
            None => (Verdict::Unknown, None),
        };
        let allowed = verdict == Verdict::Satisfied;
        let adviser = Adviser::new(&request, &policy.enforced)?;
        let advice = probe.as_ref().filter(|_| !allowed).and_then(|probe| adviser.option_for(probe));
        let object = probe.as_ref().map_or_else(|| printable(self.target.as_bytes()), Probe::object);

        let access = self.access.to_ascii_lowercase();
        let mut lines = vec![format!("{verdict} {access} {object}")];
        lines.push(match rule {
            Some((_, origin)) => format!("  by {}", cite(origin)),
            None if passes => "  `lookups pass` leaves every lookup undecided".into(),
            None if probe.is_none() => "  this version decides connections by address, not by name".into(),
            None => "  no rule allows it".into(),
        });
        lines.extend(advice.iter().map(|option| format!("  to allow it: {option}")));
        let json = self.json.then(|| {
            json!({
                "verdict": verdict.to_string(), "access": access, "object": object,
                "rule": rule.map(rule_json), "to_allow": advice,
            })
        });
        answer(allowed, &lines, json)
    }

    /// `None` for a host that is given by name.
    fn probe(&self, request: &Request) -> anyhow::Result<Option<Probe>> {
        let Some(&(_, access)) =
            Access::NAMED.iter().find(|(name, _)| self.access.eq_ignore_ascii_case(name))
        else {
            bail!("`request` is not supported by this version; ask about `connect ADDRESS:PORT`");
        };
        let target = self.target.as_bytes();
        let is_name = target.first().is_some_and(u8::is_ascii_alphabetic) && !target.starts_with(b"unix:");
        if access == Access::Connect && is_name && !target.windows(2).any(|pair| pair == b"::") {
            return Ok(None);
        }
        let arguments: Vec<_> = self.arguments.iter().map(|argument| argument.as_bytes().to_vec()).collect();
        let mut probe = Probe::new(access, target, &arguments).map_err(|reason| anyhow!(reason))?;
        if let Some(path) = probe.path_mut() {
            let name = Path::new(std::ffi::OsStr::from_bytes(path));
            anyhow::ensure!(!path.is_empty(), "the target is empty");
            let absolute = match name.strip_prefix("~") {
                Ok(rest) => request.home.join(rest),
                Err(_) if access == Access::Exec && !path.contains(&b'/') => {
                    varek_sandbox::find_program(name.as_os_str(), &request.path, &request.workspace)?
                }
                Err(_) => request.workspace.join(name),
            };
            *path = resolve(&absolute).into_os_string().into_vec();
        }
        match (&mut probe, self.flags) {
            (Probe::Open { flags, .. }, Some(given)) => *flags = given,
            (_, Some(_)) => bail!("--flags applies only to `read` and `write`"),
            _ => {}
        }
        Ok(Some(probe))
    }
}
