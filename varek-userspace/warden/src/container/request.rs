//! A container, as the request that a run would be.

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Instant;

use varek_daemon::Backend;
use varek_sandbox::{Account, Identity};

use super::config::{self, unfit};
use super::life::Claimed;
use super::stage::{CEILING, NODE_CONFIG};
use super::{inside, terms};
use crate::identity::{Proof, Proofs, Zeroizing};
use crate::{Choice, Error, Gate, Request};

impl Claimed {
    /// Reads the policy and decides the plan where the container will use them, so that rules follow its own links.
    pub fn request(&self, root: &OwnedFd) -> Result<Request, Error> {
        let (Self { stage, order, places, .. }, began) = (self, Instant::now());
        let config::Process { user, args, cwd, .. } = &self.config.process;
        let submission = terms::submission(stage, places, order)?;
        let (mut sources, staged) = terms::sources(stage, places, order)?;
        (sources.command, sources.workspace) = (args.iter().map(OsString::from).collect(), cwd.clone());
        (sources.uid, sources.path) = (user.uid, self.variable("PATH").unwrap_or_default());
        let groups = user.additional_gids.clone().unwrap_or_default();
        let identity = Identity { uid: user.uid, gid: user.gid, groups };
        let (root, init) = (root.as_fd(), self.init.handle());
        inside::beneath(root, Some(init), inside::fix_mounts)?;
        let (mut policy, mut gate, own_server) = inside::as_user(root, init, &identity, || {
            let ceiling = Path::new(NODE_CONFIG).join(CEILING);
            if ceiling.symlink_metadata().is_ok() {
                return Err(unfit(format_args!("have no {} of its own", ceiling.display())));
            }
            sources.home = self.variable("HOME").map_or_else(|| inside::home_of(user.uid), Into::into);
            staged.ensure_in_sight()?;
            let mut policy = terms::read(&sources, order)?;
            let gate = Gate::decide(submission, &sources, &mut policy)?;
            Ok((policy, gate, inside::name_server()))
        })?;
        terms::settle_network(&mut policy);
        // A server of the container's choice could give a ceiling's names any address. In the container's network,
        // the loopback is not the node's.
        let nodes_server = || inside::name_server().filter(|server| !server.ip().is_loopback());
        let dns_server =
            order.dns_server.or(own_server.filter(|_| sources.ceiling.is_none())).or_else(nodes_server);
        if dns_server.is_none() && (policy.needs_egress() || order.on_behalf_of.is_some()) {
            return Err(Error::Unmet(
                "no name server is known for this container; give `--dns-server`".into(),
            ));
        }
        gate.iter_mut().try_for_each(Gate::count)?;

        let trust_bundle =
            order.trust_bundle.as_ref().map(|pem| stage.file("trust-bundle", pem)).transpose()?;
        let mut evidence = varek_evidence::Options::new(&places.log_dir, &places.key);
        evidence.anchor = places.anchor.clone();
        let account = Account {
            identity,
            name: user.uid.to_string(),
            home: sources.home.clone(),
            shell: "/bin/sh".into(),
        };
        let mut request = Request {
            sources,
            policy,
            gate,
            account,
            backend: Choice::Only(Backend::Bpf),
            keep: Vec::new(),
            set: self.variables().map(|(name, value)| (name.into(), value.into())).collect(),
            egress: varek_egress::Options { dns_server, trust_bundle, ..Default::default() },
            evidence,
            asking: Default::default(),
            principal: Default::default(),
            began,
            workspace_mode: Default::default(),
        };
        self.identify(&mut request)?;
        if let Some(gate) = &request.gate {
            gate.exit_code().map(|code| gate.record_refusal(&request, code)).transpose()?;
            gate.ensure_passed()?;
        }
        Ok(request)
    }

    /// The issuer is reached through the container's network, as its policy's other hosts are.
    fn identify(&self, request: &mut Request) -> Result<(), Error> {
        let token = self.order.on_behalf_of.clone().map(|token| Proof::Held(Zeroizing::new(token.into())));
        request.principal =
            Proofs { token, ..Proofs::default() }.verify(&request.policy.settings, &request.egress)?;
        let Some(user) = &request.principal.user else { return Ok(()) };
        request.egress.user_token_sha256 = Some(user.token_sha256.clone());
        let config::Process { args, env, .. } = &self.config.process;
        match args.iter().chain(env.iter().flatten()).any(|text| user.has_token_in(text.as_bytes())) {
            true => Err(unfit("not have its user's token in an argument or a variable")),
            false => Ok(()),
        }
    }

    fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        self.config.process.env.iter().flatten().filter_map(|pair| pair.split_once('='))
    }

    fn variable(&self, wanted: &str) -> Option<OsString> {
        self.variables()
            .filter(|(name, value)| *name == wanted && !value.is_empty())
            .last()
            .map(|(_, it)| it.into())
    }
}
