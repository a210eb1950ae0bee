//! `varek why`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{anyhow, bail};
use clap::builder::PossibleValuesParser;
use serde_json::json;
use varek_policy::{Access, Lookups, Probe, Request, Verdict, assemble, way_to};
use varek_solver::Solver;

use super::{Adviser, Selection, answer, cite, rule_at, rule_json};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// The open's flag word, such as 0x401 [default: 0x0 to read, 0x241 to write]
    #[arg(long, value_name = "WORD", value_parser = flag_word)]
    flags: Option<u32>,
    /// Ask for this confined sub-agent
    #[arg(long, visible_alias = "for", value_name = "NAME")]
    subagent: Option<String>,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
    #[arg(ignore_case = true, value_parser = accesses())]
    access: String,
    /// A path, a program, HOST:PORT, unix:PATH, "METHOD URL", or an MCP server's URL
    target: OsString,
    /// A program's arguments, or an MCP call's method and name; put `--` before any that start with a dash
    arguments: Vec<OsString>,
}

fn accesses() -> PossibleValuesParser {
    PossibleValuesParser::new(Access::NAMED.iter().map(|&(name, _)| name))
}

fn flag_word(text: &str) -> Result<u32, std::num::ParseIntError> {
    u32::from_str_radix(text.trim_start_matches("0x"), 16)
}

impl Args {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let request = self.selection.clone().usual_request()?;
        let policy = assemble(&request)?;
        policy.notices.iter().for_each(crate::say);
        let subject = policy.subjects().find(|(name, _)| *name == self.subagent.as_deref());
        let (_, layers) = subject.ok_or_else(|| anyhow!("the policy confines no sub-agent of that name"))?;
        let asked = self.probe(&request)?;
        let solver = Solver::new(layers.clone());
        let approved = solver.approved().unwrap_or(&solver);
        let refused = |probe: &Probe| approved.decide(&probe.question()).verdict != Verdict::Satisfied;
        let probe = asked.connection().filter(refused).unwrap_or(asked.as_decided(&policy.settings, layers));
        let ruling = solver.probe(&probe);
        let passes = matches!(probe, Probe::Lookup { .. }) && policy.settings.lookups == Lookups::Pass;
        let (verdict, rule) =
            if passes { (Verdict::Satisfied, None) } else { (ruling.verdict, rule_at(layers, ruling.rule)) };
        let allowed = verdict == Verdict::Satisfied;
        let adviser = Adviser::new(&request, layers)?;
        let advice = adviser.option_for(&probe, self.subagent.as_deref()).filter(|_| !allowed);
        let object = asked.object();

        let access = self.access.to_ascii_lowercase();
        let mut lines = vec![format!("{verdict} {access} {object}")];
        lines.push(match rule {
            Some((_, origin)) => format!("  by {}", cite(origin)),
            None if passes => "  `lookups pass` leaves every lookup undecided".into(),
            None => "  no rule allows it".into(),
        });
        lines.extend(
            ruling.asks().then(|| "  the call waits for `varek approve`, unless a grant answers".into()),
        );
        if probe != asked {
            lines.push(match probe {
                Probe::Host { .. } => format!("  decided as the connection to {}", probe.object()),
                Probe::Mcp(_) => "  a POST there is an MCP call; ask `why mcp URL METHOD [NAME]`".into(),
                _ => "  no MCP rule names this URL, so the call is decided as a POST".into(),
            });
        }
        lines.extend(advice.iter().map(|option| format!("  to allow it: {option}")));
        let json = self.json.then(|| {
            json!({
                "verdict": verdict.to_string(), "access": access, "object": object,
                "rule": rule.map(rule_json), "asks": ruling.asks(), "to_allow": advice,
            })
        });
        answer(allowed, &lines, json)
    }

    fn probe(&self, request: &Request) -> anyhow::Result<Probe> {
        let named = Access::NAMED.iter().find(|(name, _)| self.access.eq_ignore_ascii_case(name));
        let &(_, access) = named.ok_or_else(|| anyhow!("unknown kind of access"))?;
        let (mut probe, _) = probe(access, &self.target, &self.arguments, request)?;
        match (&mut probe, self.flags) {
            (Probe::Open { flags, .. }, Some(given)) => *flags = given,
            (_, Some(_)) => bail!("--flags applies only to `read` and `write`"),
            _ => {}
        }
        Ok(probe)
    }
}

/// The call that a command line names, with its path resolved as a run from this folder would; and the links that
/// led there.
pub fn probe(
    access: Access,
    target: &OsStr,
    arguments: &[OsString],
    request: &Request,
) -> anyhow::Result<(Probe, Vec<PathBuf>)> {
    let mut way = Vec::new();
    let arguments: Vec<_> = arguments.iter().map(|argument| argument.as_bytes().to_vec()).collect();
    let mut probe = Probe::new(access, target.as_bytes(), &arguments).map_err(|reason| anyhow!(reason))?;
    if let Some(path) = probe.path_mut() {
        let name = Path::new(OsStr::from_bytes(path));
        anyhow::ensure!(!path.is_empty(), "the target is empty");
        let absolute = match name.strip_prefix("~") {
            Ok(rest) => request.home.join(rest),
            Err(_) if access == Access::Exec && !path.contains(&b'/') => {
                varek_sandbox::find_program(name.as_os_str(), &request.path, &request.workspace)?
            }
            Err(_) => request.workspace.join(name),
        };
        way = way_to(&absolute);
        *path = way.pop().unwrap_or(absolute).into_os_string().into_vec();
    }
    Ok((probe, way))
}
