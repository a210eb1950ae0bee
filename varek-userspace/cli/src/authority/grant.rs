//! `varek grant`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use varek_authority::{Draft, Listed, MAX_USES, Standing, Store};
use varek_evidence::approval::{Effect, Terms};
use varek_evidence::{SigningKey, display_path, display_safe, to_json, utc};
use varek_policy::{Access, Places, Probe, assemble, resolve, way_to};

use crate::policy::{Selection, probe};
use crate::{print, say, status_of};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[arg(required = true, ignore_case = true, value_parser = effects())]
    effect: Option<Effect>,
    /// A path (ending in `/` for all beneath it), a program, HOST:PORT, unix:PATH, "METHOD URL", or an MCP server's URL
    #[arg(required = true)]
    target: Option<OsString>,
    /// A program's exact arguments [default: any], or an MCP call's method and name
    arguments: Vec<OsString>,
    /// Whose runs may use it: uid:N, run:ID, user:ISSUER#SUBJECT or a SPIFFE ID [default: yours]
    #[arg(long, value_name = "NAME")]
    principal: Option<String>,
    /// Make it out to this sub-agent, in place of the agent
    #[arg(long, value_name = "NAME")]
    subagent: Option<String>,
    /// Hold only for runs that work in or beneath this folder [default: for `exec` the current one, else any]
    #[arg(long, value_name = "FOLDER")]
    workspace: Option<PathBuf>,
    /// Hold only while the file has this SHA-256; or `current`, or `absent`
    #[arg(long, value_name = "HEX")]
    version: Option<String>,
    /// When it begins, in UTC, such as 2030-01-31T09:00:00Z [default: now]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_rfc3339_weak)]
    from: Option<SystemTime>,
    /// How long it lasts
    #[arg(long = "for", value_name = "TIME", default_value = "1h", value_parser = humantime::parse_duration)]
    lasts: Duration,
    /// How many calls it answers
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=MAX_USES))]
    uses: u64,
    /// The key of the runs that will use it, if that is not the host's
    #[arg(long, value_name = "FILE")]
    sign_key: Option<PathBuf>,
    /// Print the signed grant, and not only its id
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    selection: Selection,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the grants
    List {
        /// Print them as JSON
        #[arg(long)]
        json: bool,
    },
    /// Withdraw one grant, or all so far
    Revoke {
        /// As `varek grant list` shows it
        #[arg(required_unless_present = "all")]
        id: Option<String>,
        /// Begin a new epoch, in which no earlier grant holds
        #[arg(long, conflicts_with = "id")]
        all: bool,
    },
}

fn effects() -> impl TypedValueParser<Value = Effect> {
    let named =
        |name: String| Effect::ALL.into_iter().find(|effect| effect.name().eq_ignore_ascii_case(&name));
    PossibleValuesParser::new(Effect::ALL.map(Effect::name))
        .try_map(move |name| named(name).ok_or("unknown effect"))
}

impl Args {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let places = Places::discover()?;
        let store = Store::within(&places.state_dir);
        match &self.command {
            Some(Command::List { json: true }) => print(&(to_json(&store.list()?) + "\n"))?,
            Some(Command::List { .. }) => print(&String::from_iter(store.list()?.iter().map(line)))?,
            Some(Command::Revoke { id: None, .. }) => {
                print(&format!("epoch {} has begun, and no earlier grant holds\n", store.revoke_all()?))?;
            }
            Some(Command::Revoke { id: Some(id), .. }) if store.revoke(id)? => {
                print(&format!("{id} revoked\n"))?
            }
            Some(Command::Revoke { .. }) => {
                say("no grant has that id; `varek grant list` shows them");
                return Ok(status_of(false));
            }
            None => {
                let key = SigningKey::load_or_create(self.sign_key.as_ref().unwrap_or(&places.key))?;
                let grant = store.issue(self.terms()?, &key)?;
                say(line(&Listed { grant: grant.clone(), spent: 0, revoked: false }).trim_end());
                print(&(if self.json { to_json(&grant) } else { grant.terms.id } + "\n"))?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    fn terms(&self) -> anyhow::Result<Terms> {
        let (effect, target) =
            self.effect.zip(self.target.as_ref()).context("name an effect and a target")?;
        let request = self.selection.clone().usual_request()?;
        let policy = assemble(&request)?;
        let named = Access::NAMED.iter().find(|(name, _)| *name == effect.name());
        let (call, links) =
            probe(named.map_or(Access::Write, |&(_, access)| access), target, &self.arguments, &request)?;
        let operator = varek_warden::operator().uid;
        // The same command does something else in another project.
        let here = (effect == Effect::Exec).then(|| resolve(&request.workspace));
        let workspace = self.workspace.as_deref().map(real_folder).transpose()?.or(here);
        let draft = Draft {
            effect,
            is_folder: matches!(call, Probe::Open { .. }) && target.as_encoded_bytes().ends_with(b"/"),
            call,
            links,
            principal: self.principal.clone().unwrap_or_else(|| format!("uid:{operator}")),
            subagent: self.subagent.clone(),
            workspace,
            version: self.version.clone(),
            from: self.from.unwrap_or_else(SystemTime::now),
            lasts: self.lasts,
            uses: self.uses,
            issued_by_uid: operator,
        };
        let (terms, is_asked) = draft.terms(&policy)?;
        if !is_asked {
            say("note: no `ask` rule stops just that call; `varek why` says what decides it");
        }
        Ok(terms)
    }
}

fn real_folder(given: &Path) -> anyhow::Result<PathBuf> {
    match &way_to(&std::path::absolute(given)?)[..] {
        [real] if real.is_dir() => Ok(real.clone()),
        [link, .., real] => anyhow::bail!(
            "an agent could have made the link {}; give --workspace {} if you mean it",
            display_path(link),
            display_path(real)
        ),
        _ => anyhow::bail!("{} is not a folder", display_path(given)),
    }
}

fn line(listed: &Listed) -> String {
    let (terms, spent) = (&listed.grant.terms, listed.spent);
    let time = |seconds: u64| utc(seconds.saturating_mul(1_000_000_000));
    let state = match listed.standing() {
        Standing::Revoked => "revoked".into(),
        Standing::Spent => "spent".into(),
        Standing::Expired => "expired".into(),
        Standing::Early => format!("from {}", time(terms.not_before)),
        Standing::Live => format!("until {}", time(terms.expires)),
    };
    let holder = terms.subagent.iter().fold(terms.principal.clone(), |of, name| format!("{name} of {of}"));
    let call = [&terms.resource].into_iter().chain(terms.arguments.iter().flatten().skip(1));
    let call = call.fold(terms.effect.name().to_owned(), |line, word| line + " " + word);
    let call = terms.workspace.iter().fold(call, |call, folder| format!("{call}  in {folder}"));
    display_safe(format!("{}  {spent}/{} used, {state}  {holder}  {call}", terms.id, terms.uses)) + "\n"
}
