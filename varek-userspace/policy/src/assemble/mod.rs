//! From what the user asked for to the layers of one run.

mod asks;
mod bounds;
mod derive;
mod egress;
mod escapes;
mod held;
mod keys;
mod keystone;
mod subjects;
mod trust;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::shown;
use crate::files::sha256_hex;
use crate::links::{Resolver, as_bytes, resolve};
use crate::lint::{self, Severity};
use crate::load::{Loader, Site, Source, builtin, command};
use crate::places::{absolute, host_ceiling};
use crate::syntax::{Document, Import};
use crate::{
    Confined, Credential, Error, Expectation, Layer, Layers, Places, Proxy, Role, Rule, Settings, Verb,
};

/// The cache of a user without a home. It is in the run's own `/tmp`, so it is not kept.
const PASSING_CACHE: &str = "/tmp/.cache";
const MAX_NOTICES: usize = 10;

#[derive(Clone, Debug, Default)]
pub struct Request {
    /// A file, or the name of a pack. Without it: the configured policy, or else the baseline.
    pub policy: Option<PathBuf>,
    /// Names or files. `none` stops one being picked from the command.
    pub profiles: Vec<OsString>,
    /// Lines that go in front of the policy.
    pub rules: Vec<OsString>,
    /// Besides the host's.
    pub ceiling: Option<PathBuf>,
    pub command: Vec<OsString>,
    pub dry_run: bool,
    /// The agent's user and home.
    pub uid: u32,
    pub home: PathBuf,
    /// It may be spelt through links, as `$PWD` is; they can then be looked up.
    pub workspace: PathBuf,
    /// The agent's `PATH`.
    pub path: OsString,
    pub places: Places,
    /// Further files for the keystone: this run's own stream, anchor and key.
    pub protect: Vec<PathBuf>,
    /// The caller's variables that are set, by name. A profile's API keys among them become credentials.
    pub variables: Vec<OsString>,
    /// Those of them that hold a URL, with its `host:port`.
    pub addresses: Vec<(OsString, String)>,
    /// Those that `--env` names. A key among them is meant to reach the agent as it is.
    pub given_variables: Vec<OsString>,
    /// If given, every policy, ceiling, pack and include comes from here, and no file is read.
    pub texts: Option<crate::Texts>,
}

#[derive(Clone, Debug)]
pub struct Effective {
    /// The keystone, the ceilings, then the policy. In a dry run the last refuses only credentials.
    pub enforced: Arc<Layers>,
    /// In a dry run, the layers that a real one would enforce.
    pub shadow: Option<Arc<Layers>>,
    /// The confined sub-agents, in the order of their declarations.
    pub confined: Vec<Confined>,
    pub settings: Settings,
    pub expectations: Vec<Expectation>,
    /// The policy's file, or a name such as `baseline`.
    pub path: String,
    /// Of the policy's own bytes, in hex.
    pub sha256: String,
    /// The profiles in force, by name.
    pub profiles: Vec<String>,
    /// The caller's variables that the agent keeps, and those that it is given.
    pub keep_env: Vec<OsString>,
    pub set_env: Vec<(OsString, OsString)>,
    /// What stays the host's beneath `/tmp` and `/dev/shm`. Each exists, or is one of `folders`.
    pub host_tmp: Vec<PathBuf>,
    /// To be made before the run, as the agent's user.
    pub folders: Vec<PathBuf>,
    /// What the user should hear before the run, a line each, safe to print.
    pub notices: Vec<String>,
    resolving: egress::Resolving,
    /// The rules of a held plan, for each subject.
    held: Vec<Vec<Rule>>,
}

impl Effective {
    /// The agent's layers, then each confined sub-agent's with its name. A subject's number is its place here.
    pub fn subjects(&self) -> impl Iterator<Item = (Option<&str>, &Arc<Layers>)> {
        let confined = self.confined.iter().map(|subject| (Some(subject.name.as_str()), &subject.layers));
        [(None, &self.enforced)].into_iter().chain(confined)
    }

    /// The agent's layers as they were written. A dry run enforces others.
    pub fn written(&self) -> &Arc<Layers> {
        self.shadow.as_ref().unwrap_or(&self.enforced)
    }

    /// Whether any subject's verdicts depend on names.
    pub fn needs_egress(&self) -> bool {
        let mut all = self.subjects().map(|(_, layers)| layers).chain(&self.shadow);
        all.any(|layers| layers.need_egress(&self.settings))
    }

    fn resolve_if_needed(&mut self, request: &Request, site: &Site) -> Result<(), Error> {
        if self.needs_egress() {
            self.resolving = egress::Resolving::new(request, site, self)?;
            let confined = self.confined.iter_mut().map(|subject| &mut subject.layers);
            for layers in confined.chain(&mut self.shadow).chain([&mut self.enforced]) {
                Arc::make_mut(layers).0.iter_mut().for_each(|layer| self.resolving.extend(layer));
            }
        }
        Ok(())
    }
}

pub fn assemble(request: &Request) -> Result<Effective, Error> {
    let site = Site::of(request)?;
    let workspace = absolute(&request.workspace)?;
    let mut resolver = Resolver::default();
    let mut derive = |rules: &mut Vec<Rule>| {
        derive::derive(rules, &site, request.uid == 0, Some(as_bytes(&workspace)), &mut resolver)
    };

    let mut loader = Loader::new(&site);
    let (mut policy, path, sha256) = read_policy(request, &mut loader)?;
    policy.check_coherence()?;
    let mut notices = surprises(&policy.rules);
    subjects::check_policy(request, &site, &policy, &mut notices)?;
    let mut key_notices = Vec::new();
    let mut settings = keys::hide(request, &mut loader, &mut policy, &mut key_notices)?;
    let mut derived = derive(&mut policy.rules);
    notices.append(&mut derived.notices);
    let (mut files, mut expectations) = (loader.files, std::mem::take(&mut policy.expectations));

    let mut layers = Vec::new();
    for file in host_ceiling()?.into_iter().chain(request.ceiling.clone()) {
        let (mut loader, mut ceiling) = (Loader::new(&site), Document::default());
        loader.read(&Source::File(file.clone()), Import::File, &mut ceiling)?;
        subjects::check_ceiling(&ceiling)?;
        notices.extend(derive(&mut ceiling.rules).notices);
        let overruled = bounds::bound(&mut settings, ceiling.settings());
        notices
            .extend(overruled.iter().map(|line| format!("the ceiling {} overrules `{line}`", shown(&file))));
        // A ceiling promises only that things are refused; what is allowed is up to each policy beneath it.
        expectations
            .extend(ceiling.expectations.into_iter().filter(|expectation| expectation.verb == Verb::Deny));
        files.append(&mut loader.files);
        layers.push(Layer { role: Role::Ceiling, rules: ceiling.rules });
    }

    let inspects_all =
        |proxy: Option<&Proxy>| proxy.is_some_and(|proxy| proxy.inspect && proxy.only.is_empty());
    if inspects_all(settings.proxy.as_ref()) && !inspects_all(policy.declared.proxy().as_ref()) {
        egress::allow_all_requests(&site, &mut policy)?;
    }

    let mut keystone = Document::default();
    let mut lines = keystone::lines(request, &site, &files, &settings, &mut resolver)?;
    lines.text += builtin::text("keystone").unwrap_or_default();
    Loader::new(&site).read_lines("keystone", lines, &mut keystone)?;
    layers.insert(0, Layer { role: Role::Keystone, rules: keystone.rules });

    layers.push(Layer { role: Role::Policy, rules: policy.rules });
    let (real, confined) = subjects::divide(layers, &settings);
    let lenient = request.dry_run.then(|| outer_bounds(request, &real).map(Arc::new)).transpose()?;

    for path in expectations.iter_mut().filter_map(|expectation| expectation.probe.path_mut()) {
        *path = resolver.walk(path).end;
    }
    for Expectation { probe, .. } in &mut expectations {
        *probe = probe.as_decided(&settings, &real);
    }
    let hidden = settings.credentials.iter().flat_map(Credential::variables).map(OsString::from);
    let hidden: Vec<_> = hidden.collect();
    loader.needs.keep_env.retain(|name| !hidden.contains(name));
    let mut folders = loader.needs.folders;
    folders.retain(|folder| !folder.starts_with(PASSING_CACHE));
    derived.host_tmp.extend(folders.iter().chain([&site.workspace]).cloned());
    if notices.len() > MAX_NOTICES {
        let more = notices.split_off(MAX_NOTICES).len();
        notices.push(format!("and {more} more notices"));
    }
    // That the agent holds a real key is never among those cut off.
    notices.splice(..0, key_notices);
    let mut effective = Effective {
        shadow: lenient.is_some().then(|| real.clone()),
        enforced: lenient.unwrap_or(real),
        confined,
        settings,
        expectations,
        path,
        sha256,
        profiles: loader.profiles,
        keep_env: loader.needs.keep_env,
        set_env: loader.needs.set_env,
        host_tmp: outermost(derived.host_tmp),
        folders,
        notices,
        resolving: egress::Resolving::default(),
        held: Vec::new(),
    };
    effective.resolve_if_needed(request, &site)?;
    Ok(effective)
}

/// The layers with their policy replaced by one that refuses only credentials: what a dry run enforces, and what no
/// advice may propose to open.
pub fn outer_bounds(request: &Request, layers: &Layers) -> Result<Layers, Error> {
    let (site, mut lenient) = (Site::of(request)?, Document::default());
    Loader::new(&site).read(&Source::BuiltIn("dry-run"), Import::File, &mut lenient)?;
    derive::derive(&mut lenient.rules, &site, request.uid == 0, None, &mut Resolver::default());
    let outer = layers.0.iter().filter(|layer| layer.role != Role::Policy).cloned();
    Ok(Layers(outer.chain([Layer { role: Role::Policy, rules: lenient.rules }]).collect()))
}

impl Site {
    pub(crate) fn of(request: &Request) -> Result<Self, Error> {
        let workspace = resolve(&absolute(&request.workspace)?);
        let home = resolve(&Path::new("/").join(&request.home));
        let cache = if home.is_dir() && home.parent().is_some() {
            home.join(".cache/varek").join(&sha256_hex(as_bytes(&workspace))[..24])
        } else {
            PASSING_CACHE.into()
        };
        Ok(Self {
            home,
            workspace,
            cache,
            path: request.path.clone(),
            packs_dir: request.places.packs_dir.clone(),
            texts: request.texts.clone(),
        })
    }
}

/// The file that holds the request's policy, unless that is built in.
pub fn policy_file(request: &Request) -> Result<Option<PathBuf>, Error> {
    match source(request)? {
        Source::BuiltIn(_) => Ok(None),
        Source::File(file) => absolute(&file).map(Some),
    }
}

fn source(request: &Request) -> Result<Source, Error> {
    match request.policy.as_ref().or(request.places.policy.as_ref()) {
        Some(name) => Source::named(name.as_os_str(), &request.places.packs_dir),
        None => Ok(Source::BuiltIn("baseline")),
    }
}

/// The `--rule` lines, the policy and its profiles, with the policy's name and digest.
fn read_policy(request: &Request, loader: &mut Loader) -> Result<(Document, String, String), Error> {
    let packs_dir = &request.places.packs_dir;
    let mut document = Document::default();
    let lines = request.rules.join("\n".as_ref());
    loader.read_text("--rule".into(), None, lines.as_encoded_bytes(), &mut document)?;
    let mut front = document.rules.len();

    let source = source(request)?;
    let sha256 = sha256_hex(&loader.read(&source, Import::File, &mut document)?);

    let mut add_profile = |loader: &mut Loader, profile: Source| {
        let start = document.rules.len();
        loader.read(&profile, Import::Profile, &mut document)?;
        if let Some(rule) = document.rules[start..].iter().find(|rule| rule.options.ask) {
            // In front of the policy it would put the policy's denies to a person.
            let why = "a profile's `ask` would stand behind the policy's allows; put it in the policy or a `--rule`";
            return Err(rule.origin.error(why));
        }
        // Behind the policy's allows, the denies with which a profile opens would never be reached.
        let denies = document.rules[start..].iter().take_while(|rule| rule.verb == Verb::Deny).count();
        document.rules[front..start + denies].rotate_right(denies);
        front += denies;
        Ok(())
    };
    for name in request.profiles.iter().filter(|name| *name != "none") {
        let known = loader.profiles.len();
        add_profile(loader, Source::named(name, packs_dir)?)?;
        if loader.profiles.len() == known {
            let name = shown(name.as_ref());
            return Err(Error::Refused(format!("{name}:1: a profile needs a `#@ profile NAME` line")));
        }
    }
    let may_pick =
        loader.has_baseline && !loader.has_agent_profile && !request.profiles.contains(&"none".into());
    if let Some(name) = command::profile_for(&request.command).filter(|_| may_pick) {
        add_profile(loader, Source::BuiltIn(name))?;
    }
    let path = match source {
        Source::BuiltIn(name) => name.into(),
        Source::File(file) => shown(&absolute(&file)?),
    };
    Ok((document, path, sha256))
}

fn surprises(rules: &[Rule]) -> Vec<String> {
    let grave = lint::lint(rules).into_iter().filter(|warning| warning.severity == Severity::Ineffective);
    grave.map(|warning| warning.to_string()).collect()
}

/// Of sorted paths, those in the private folders that no other holds.
fn outermost(sorted: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    let mut paths: Vec<_> = sorted.into_iter().filter(|path| derive::is_private(as_bytes(path))).collect();
    paths.dedup_by(|inner, outer| inner.starts_with(outer));
    paths
}
