//! A container's policy: assembled in its own view of the files, and refused if it needs what no container carries.
//!
//! Whoever writes a container's policy need not be trusted with the node. So it is never read in the node's view.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use varek_daemon::Backend;
use varek_evidence::display_safe;
use varek_plan::{Breaker, FlowPolicy, Plan};
use varek_policy::{Effective, Limits, Network, Placement, Places, Settings, assemble};
use varek_sandbox::filter::Profile;

use super::stage::{CEILING, Names, POLICIES, Stage};
use super::{Order, inside};
use crate::rules::Rules;
use crate::table::Table;
use crate::{Error, Flow, Submission};

/// The policy as far as it can be known before its container exists.
pub fn foresee(stage: &Stage, places: &Places, order: &Order) -> Result<Effective, Error> {
    let sources = varek_policy::Request {
        home: "/home/agent".into(),
        workspace: "/workspace".into(),
        ..sources(stage, places, order)?.0
    };
    let root = File::open(stage.bare_root()).map_err(Error::during("open the staged policy"))?;
    let mut policy = inside::beneath(root.as_fd(), None, || read(&sources, order))?;
    // They may speak of links that only the container has.
    policy.expectations.clear();
    submission(stage, places, order)?;
    Ok(policy)
}

/// With the names of what is staged. It lacks what only the container can say: its command, user and folders.
pub fn sources(
    stage: &Stage,
    places: &Places,
    order: &Order,
) -> Result<(varek_policy::Request, Names), Error> {
    let staged = Path::new(POLICIES);
    let policy: PathBuf = match &order.policy {
        Some(_) => staged.join("policy"),
        None if order.policy_name.contains('/') => {
            return Err(refusal(order, "that is not the name of a pack"));
        }
        None => order.policy_name.clone().into(),
    };
    let ceiling = Path::new("node").join(CEILING);
    let names = stage.names().map_err(Error::during("list the staged policies"))?;
    let request = varek_policy::Request {
        policy: Some(policy),
        // A profile that the command picked would not have been foreseen.
        profiles: vec![OsString::from("none")],
        ceiling: stage.policies().join(&ceiling).exists().then(|| staged.join(ceiling)),
        dry_run: order.dry_run,
        uid: u32::MAX,
        places: Places { packs_dir: staged.join("packs"), policy: None, ..places.clone() },
        protect: vec![staged.into()],
        // The container could exchange a folder for one of its own just while a file was being read.
        texts: Some(stage.texts(&names).map_err(Error::during("read the staged policies"))?),
        ..Default::default()
    };
    Ok((request, names))
}

/// Call this beneath a root that has the staged texts.
pub fn read(sources: &varek_policy::Request, order: &Order) -> Result<Effective, Error> {
    let mut policy = assemble(sources).map_err(|error| refusal(order, error))?;
    if let Some(what) = uncarried(&policy) {
        return Err(not_carried(order, what));
    } else if policy.settings.require_plan && order.plan.is_none() {
        return Err(refusal(order, "`require plan` admits only a container that is given a plan"));
    } else if policy.settings.require_user && order.on_behalf_of.is_none() {
        return Err(refusal(order, "`require on-behalf-of` admits only a container that is given a token"));
    }
    policy.path = display_safe(order.policy_name.as_bytes()).to_string();
    Ok(policy)
}

/// Refused plans are counted together for all containers of one policy, so that a new container gets no new budget.
pub fn submission(stage: &Stage, places: &Places, order: &Order) -> Result<Option<Submission>, Error> {
    let Some(plan) = &order.plan else { return Ok(None) };
    if order.dry_run {
        return Err(refusal(order, "a dry run cannot be held to a plan"));
    }
    let flow = |text: &String| {
        let breaker = Breaker::new(places.state_dir.join("breaker.state"));
        Flow::new(FlowPolicy::read(&stage.file("flow-policy", text)?)?, breaker, order.policy_name.clone())
    };
    let flow = order.flow_policy.as_ref().map(flow).transpose()?;
    Ok(Some(Submission { plan: Plan::read(&stage.file("plan", plan)?)?, hold: true, flow }))
}

/// The container keeps its own network, so the hooks judge every socket, as under `network shared`. Only names need
/// more of the mediator, which must then treat that network as the run's own.
pub fn settle_network(policy: &mut Effective) {
    policy.settings.network = if policy.needs_egress() { Network::Private } else { Network::Shared };
}

/// Refuses a policy that needs the mediator for more than the profile sends there.
pub fn rules(policy: &Effective, places: &Places, order: &Order) -> Result<(Rules, Table), Error> {
    let (mut rules, table) = Rules::new(policy, Backend::Bpf, &places.state_dir)?;
    let table = table.unwrap_or_else(|| Err("there is none".into()));
    let table = table.map_err(|why| not_carried(order, format_args!("a policy without a table: {why}")))?;
    let settings = Settings { network: Network::Shared, ..policy.settings.clone() };
    let placed = varek_solver::place(&policy.enforced, &settings, Some(&table.compiled));
    if placed.placement != Placement::default() {
        let cause = placed.causes.first().map(|&(class, why, rule)| {
            let rule =
                rule.and_then(|id| policy.enforced.0.get(id.layer as usize)?.rules.get(id.index as usize));
            let at = rule.map(|rule| format!(" ({}:{})", rule.origin.file, rule.origin.line));
            format!("{class}: {why}{}", at.unwrap_or_default())
        });
        return Err(not_carried(
            order,
            format_args!("rules that need the mediator for {}", cause.unwrap_or_default()),
        ));
    }
    rules.placement = Profile::placement();
    (rules.recorded.settings, rules.recorded.placement) = (settings, serde_json::json!(rules.placement));
    Ok((rules, table))
}

fn uncarried(policy: &Effective) -> Option<&'static str> {
    let (settings, layers) = (&policy.settings, policy.written());
    let Limits { files, output, tmp, .. } = settings.limits;
    let needs = [
        (!settings.credentials.is_empty(), "`credential` lines, whose stores are the node's"),
        (!settings.subagents.is_empty(), "sub-agents and MCP servers"),
        (layers.rules().any(|rule| rule.options.ask), "`ask` rules"),
        (settings.trust.iter().any(|layer| !layer.is_ceiling && !layer.domains.is_empty()), "`trust spiffe`"),
        (files.is_some(), "`limit files`"),
        (output.is_some(), "`limit output`"),
        (tmp.is_some(), "`limit tmp`"),
    ];
    needs.into_iter().find_map(|(is_needed, what)| is_needed.then_some(what))
}

fn not_carried(order: &Order, what: impl std::fmt::Display) -> Error {
    refusal(order, format_args!("a container does not carry {what}"))
}

fn refusal(order: &Order, why: impl std::fmt::Display) -> Error {
    Error::Unmet(format!("policy {}: {why}", display_safe(order.policy_name.as_bytes())))
}
