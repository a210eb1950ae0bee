//! `varek grant`.

use std::ffi::OsString;
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use varek_authority::{Listed, MAX_USES, Store};
use varek_evidence::approval::{
    ABSENT, Effect, GRANT_FORMAT, Principals, Terms, file_version, policy_digest,
};
use varek_evidence::{SigningKey, display_path, display_safe, now_ns, to_json, utc};
use varek_policy::{Access, Places, Probe, assemble};
use varek_solver::Solver;

use crate::policy::{Selection, probe};
use crate::{print, say, status_of};

const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);
const SECOND: u64 = 1_000_000_000;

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
        let (probe, links) =
            probe(named.map_or(Access::Write, |&(_, access)| access), target, &self.arguments, &request)?;
        let text =
            |bytes: &[u8]| String::from_utf8(bytes.into()).ok().context("a grant can name only UTF-8 text");
        let (mut resource, mut arguments) = (probe.object(), None);
        let is_folder = matches!(probe, Probe::Open { .. }) && target.as_encoded_bytes().ends_with(b"/");
        match &probe {
            Probe::Open { path, .. } if is_folder => {
                resource = format!("{}/", text(path)?.trim_end_matches('/'))
            }
            Probe::Open { path, .. } => resource = text(path)?,
            Probe::Unix { path } => resource = format!("unix:{}", text(path)?),
            Probe::Exec { path, argv } => {
                resource = text(path)?;
                let given = argv[1..].iter().map(|argument| text(argument)).collect::<Result<Vec<_>, _>>()?;
                let name = text(Path::new(target).file_name().unwrap_or_default().as_encoded_bytes())?;
                arguments = (!given.is_empty()).then(|| [vec![name], given].concat());
            }
            _ => {}
        }

        let subject =
            policy.subjects().filter(|(name, _)| name.is_none() || *name == self.subagent.as_deref());
        let solver = Solver::new(subject.last().map_or(&policy.enforced, |(_, layers)| layers).clone());
        ensure!(
            solver.approved().is_some(),
            "{} has no `ask` rule; give the run's --policy and --rule",
            policy.path
        );
        if let Some(link) = links.iter().find(|link| solver.may_write(link.as_os_str().as_encoded_bytes())) {
            let (link, real) = (display_path(link), display_safe(&resource));
            bail!("an agent could have made the link {link}; name {real} if you mean it");
        }
        if let Some(name) = &self.subagent {
            ensure!(
                policy.settings.subagents.iter().any(|it| it.name == *name),
                "the policy has no such sub-agent"
            );
        }
        if !is_folder && !solver.decide(&probe.question()).asks() {
            say("note: no `ask` rule stops just that call; `varek why` says what decides it");
        }
        let is_file = !is_folder && matches!(probe, Probe::Open { .. } | Probe::Exec { .. });
        ensure!(self.version.is_none() || is_file, "`--version` is for one file");
        ensure!(
            self.version.is_none() || !solver.may_write(resource.as_bytes()),
            "the run can change that file without asking, so no version of it can be relied on"
        );

        let operator = varek_warden::operator().uid;
        let principal = self.principal.clone().unwrap_or_else(|| format!("uid:{operator}"));
        ensure!(
            Principals::is_well_formed(&principal),
            "a principal is uid:N, run: and all 32 digits, user:https://ISSUER#SUBJECT, or spiffe://DOMAIN/PATH"
        );
        ensure!(
            (Duration::from_secs(1)..=LONGEST).contains(&self.lasts),
            "a grant lasts from 1s to 366 days"
        );
        let begins = self.from.unwrap_or_else(SystemTime::now).duration_since(UNIX_EPOCH)?;
        let expires = (begins + self.lasts).as_secs();
        ensure!(expires > now_ns() / SECOND, "that grant would have expired already");
        ensure!(expires < u64::MAX / SECOND, "`--from` is too far ahead");
        Ok(Terms {
            varek_grant: GRANT_FORMAT,
            id: String::new(),
            principal,
            subagent: self.subagent.clone(),
            effect,
            version: self.version.as_ref().map(|given| version(given, &resource)).transpose()?,
            resource,
            arguments,
            policy: policy_digest(&policy.sha256, &policy.enforced),
            not_before: begins.as_secs(),
            expires,
            epoch: 0,
            uses: self.uses,
            issued_by_uid: operator,
        })
    }
}

fn version(given: &str, path: &str) -> anyhow::Result<String> {
    let given = given.to_ascii_lowercase();
    let digits = given.strip_prefix("sha256:").unwrap_or(&given);
    if given == ABSENT || (digits.len() == 64 && digits.bytes().all(|digit| digit.is_ascii_hexdigit())) {
        return Ok(digits.into());
    }
    ensure!(given == "current", "a version is 64 hex digits, `current` or `absent`");
    match std::fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(ABSENT.into()),
        Ok(found) if !found.is_file() => bail!("only a regular file has a version"),
        _ => File::open(path)
            .and_then(file_version)
            .with_context(|| format!("cannot read {}", display_safe(path))),
    }
}

fn line(Listed { grant, spent, revoked }: &Listed) -> String {
    let (terms, now) = (&grant.terms, now_ns() / SECOND);
    let time = |seconds: u64| utc(seconds.saturating_mul(SECOND));
    let state = match () {
        _ if *revoked => "revoked".into(),
        _ if *spent >= terms.uses => "spent".into(),
        _ if terms.expires <= now => "expired".into(),
        _ if terms.not_before > now => format!("from {}", time(terms.not_before)),
        _ => format!("until {}", time(terms.expires)),
    };
    let holder = terms.subagent.iter().fold(terms.principal.clone(), |of, name| format!("{name} of {of}"));
    let call = [&terms.resource].into_iter().chain(terms.arguments.iter().flatten().skip(1));
    let call = call.fold(terms.effect.name().to_owned(), |line, word| line + " " + word);
    display_safe(format!("{}  {spent}/{} used, {state}  {holder}  {call}", terms.id, terms.uses)) + "\n"
}
