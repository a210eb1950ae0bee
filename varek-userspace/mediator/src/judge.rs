//! Deciding, certifying and recording. A [`Permit`] is the only way to the descriptors that a call acts on.

use std::os::fd::AsFd;

use crate::claim::Claim;
use nix::Result;
use nix::errno::Errno;
use varek_checker::{Call, Certificate, Certified, Checker};
use varek_common::{Action, flags};
use varek_evidence::approval::Approval;
use varek_evidence::{Decision, Reason};
use varek_policy::{Question, Rule, RuleId, Verdict};
use varek_solver::Solver;

use crate::approval::Content;
use crate::request::Request;
use crate::resolve::Entry;
use crate::subjects::Starting;
use crate::view::{Name, Object};

/// Claims, and the descriptors that they are about.
struct Held<'a, T> {
    claims: &'a [Claim<'a>],
    objects: T,
}

impl<T> Call for Held<'_, T> {
    fn questions(&self) -> impl Iterator<Item = Question<'_>> {
        self.claims.iter().map(|claim| claim.question)
    }
}

pub struct Permit<'a, T> {
    request: &'a Request<'a>,
    certified: Certified<Held<'a, T>>,
    certificates: Vec<Certificate>,
    rules: Vec<Option<RuleId>>,
    /// The claim that starts a sub-agent, and that sub-agent's link.
    launches: Option<(usize, &'a str)>,
    /// An approval, and the claims that needed it.
    approval: Option<Box<(Approval, Vec<usize>)>>,
}

impl<'a, T> Permit<'a, T> {
    /// The rule that allowed each claim.
    pub fn rules(&self) -> impl Iterator<Item = Option<&Rule>> {
        self.rules.iter().map(|rule| self.request.policy.solver.layers().rule((*rule)?))
    }

    pub fn certificates(&self) -> &[Certificate] {
        &self.certificates
    }

    pub fn approved(self, approval: Approval, claims: Vec<usize>) -> Self {
        Self { approval: Some(Box::new((approval, claims))), ..self }
    }

    pub fn starting(self, starting: Option<&'a Starting>) -> Self {
        Self { launches: starting.and_then(|it| Some((it.stage, it.link()?))), ..self }
    }

    /// Performs the call and records how it went.
    pub fn act<R>(self, act: impl FnOnce(T) -> Result<R>) -> Result<R> {
        let Held { claims, objects } = self.certified.into_call();
        let result = act(objects);
        let failure = result.as_ref().err().copied();
        for (index, ((claim, certificate), rule)) in
            claims.iter().zip(&self.certificates).zip(self.rules).enumerate()
        {
            let usual = self.request.decision(claim, Verdict::Satisfied);
            let approval = self.approval.as_deref().filter(|(_, claims)| claims.contains(&index));
            let reason = match (claim.action, failure) {
                _ if claim.is_condition => continue,
                // The path led to nothing, so nothing was opened.
                (Action::Open, Some(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP)) if approval.is_none() => {
                    continue;
                }
                (Action::Open, Some(_)) => Reason::AllowedOpenFailed,
                (Action::Connect, Some(errno)) if errno != Errno::EINPROGRESS => Reason::DialFailed,
                _ => usual.reason,
            };
            let errno = failure.map_or(0, |errno| errno as i32);
            self.request.run.recorder.record(&Decision {
                reason,
                rule,
                certificate: Some(certificate),
                errno,
                approval: approval.map(|(approval, _)| approval),
                launches: self.launches.filter(|(claim, _)| *claim == index).map(|(_, link)| link),
                ..usual
            });
        }
        result
    }
}

/// Why there is no permit. Nothing is recorded until it is passed to [`Request::refuse_with`].
#[derive(Clone, Copy)]
pub struct Refusal<'a> {
    claim: Claim<'a>,
    verdict: Verdict,
    reason: Reason,
    rule: Option<RuleId>,
    errno: Errno,
}

impl<'a> Refusal<'a> {
    pub fn because(self, reason: Reason) -> Self {
        Self { reason, ..self }
    }

    /// A refusal that does not come from the rules.
    fn outright(claim: &Claim<'a>, reason: Reason) -> Box<Self> {
        let verdict = match reason {
            Reason::FragmentEscapeLength | Reason::ResolutionFailed | Reason::CertificateRefused => {
                Verdict::Unknown
            }
            // The record keeps the policy's own verdict.
            Reason::OutsidePlan => Verdict::Satisfied,
            _ => Verdict::Unsatisfied,
        };
        Box::new(Self { claim: *claim, verdict, reason, rule: None, errno: Errno::EACCES })
    }
}

/// What a call wants of an object that exists.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Lookup,
    /// An open or truncation under this flag word.
    Content(u32),
    /// Asking whether an open with this word would succeed.
    Probe(u32),
    Metadata,
}

impl Use {
    fn word(self) -> Option<u32> {
        match self {
            Self::Lookup => None,
            Self::Content(word) | Self::Probe(word) => Some(word),
            Self::Metadata => Some(flags::CHANGE_METADATA),
        }
    }

    fn changes(self) -> bool {
        self == Self::Metadata || matches!(self, Self::Content(word) if word & flags::CHANGING != 0)
    }
}

impl<'a> Request<'a> {
    /// By the rules alone: nobody is asked.
    pub fn try_permit<T>(
        &'a self,
        claims: &'a [Claim<'a>],
        objects: T,
    ) -> std::result::Result<Permit<'a, T>, Box<Refusal<'a>>> {
        self.certify((&self.policy.solver, &self.policy.checker), claims, objects)
    }

    /// Has the solver decide every claim, in order, and the checker accept its certificates.
    pub fn certify<T>(
        &'a self,
        (solver, checker): (&Solver, &Checker),
        claims: &'a [Claim<'a>],
        objects: T,
    ) -> std::result::Result<Permit<'a, T>, Box<Refusal<'a>>> {
        if !self.run.recorder.is_open() {
            return Err(Refusal::outright(&claims[0], Reason::Revoked));
        }
        let (mut certificates, mut rules) =
            (Vec::with_capacity(claims.len()), Vec::with_capacity(claims.len()));
        for claim in claims {
            let ruling = solver.decide(&claim.question);
            if ruling.verdict != Verdict::Satisfied {
                return Err(self.refusal(claim, ruling.verdict, ruling.rule));
            }
            certificates.push(ruling.certificate);
            rules.push(ruling.rule);
        }
        match checker.certify(Held { claims, objects }, &certificates) {
            Ok(certified) => {
                Ok(Permit { request: self, certified, certificates, rules, launches: None, approval: None })
            }
            Err(_) => Err(Refusal::outright(&claims[0], Reason::CertificateRefused)),
        }
    }

    /// As [`Self::try_permit`], with an approval sought or a refusal recorded.
    pub fn permit<T>(&'a self, claims: &'a [Claim<'a>], objects: T) -> Result<Permit<'a, T>> {
        if self.policy.solver.approved().is_some() {
            return self.permit_or_ask(claims, objects);
        }
        self.try_permit(claims, objects).map_err(|refusal| self.refuse_with(&refusal))
    }

    /// Decides the use of an existing object, and acts on it.
    pub fn use_object<R>(
        &self,
        action: Action,
        target: &[u8],
        object: &Object,
        wanted: Use,
        act: impl FnOnce(&Object) -> Result<R>,
    ) -> Result<R> {
        if wanted.changes() {
            self.ensure_waiting()?;
        }
        if let Some(reason) = self.exemption(action, object, wanted) {
            return self.use_exempt(action, target, object, wanted, reason, act);
        }
        let claim = self.file_claim(action, target, &object.name, wanted.word())?;
        let claims = [claim.about(Content::Held(object.fd.as_fd()))];
        let is_shared = || wanted.changes() && self.run.has_foreign_links(object);
        // Nobody is asked about what would fail anyway.
        let is_vain = self.asks(&claims[0].question) && is_shared();
        let permit = (!is_vain).then(|| self.permit(&claims, object)).transpose()?.filter(|_| !is_shared());
        let permit = permit.ok_or_else(|| self.refuse(&claims[0], Reason::ForeignHardLink))?;
        // `touch /dev/null` is common, and harmless.
        if wanted == Use::Metadata && action != Action::Utime {
            self.spare_host_device(&claims[0], &object.status, object)?;
        }
        permit.act(act)
    }

    /// Why no rule is needed, if none is.
    fn exemption(&self, action: Action, object: &Object, wanted: Use) -> Option<Reason> {
        let inherited = |word| self.run.view.was_inherited(&object.status, word);
        match object.name {
            Name::Path(_) => None,
            _ if !wanted.word().is_none_or(flags::decidable) => None,
            _ if !action.is_lookup() && !self.may_reopen(object) => None,
            _ if wanted != Use::Metadata && inherited(wanted.word()) => Some(Reason::InheritedDescriptor),
            // The other end of an inherited pipe is not the agent's to open, nor a read-only memfd its to change.
            Name::Nameless(_) if action.is_lookup() || !inherited(None) || inherited(wanted.word()) => {
                Some(Reason::NamelessObject)
            }
            _ => None,
        }
    }

    fn use_exempt<R>(
        &self,
        action: Action,
        target: &[u8],
        object: &Object,
        wanted: Use,
        reason: Reason,
        act: impl FnOnce(&Object) -> Result<R>,
    ) -> Result<R> {
        let claim = Claim::on_file(action, target, &object.name, wanted.word());
        if !self.run.recorder.is_open() {
            return Err(self.refuse(&claim, Reason::Revoked));
        }
        let result = act(object);
        // An `fstat` of a pipe or a terminal touches nothing that a policy speaks of.
        if !action.is_lookup() {
            let errno = result.as_ref().err().map_or(0, |&errno| errno as i32);
            self.run.recorder.record(&Decision {
                reason,
                errno,
                ..self.decision(&claim, Verdict::Satisfied)
            });
        }
        result
    }

    /// The claim that a name may be opened under `word`, or looked up for `None`.
    pub fn file_claim<'c>(
        &self,
        action: Action,
        target: &'c [u8],
        name: &'c Name,
        word: Option<u32>,
    ) -> Result<Claim<'c>> {
        self.named(Claim::on_file(action, target, name, word), name)
    }

    /// The claim that a name may be made, removed or replaced.
    pub fn entry_claim<'c>(
        &self,
        action: Action,
        target: &'c [u8],
        entry: &'c Entry,
        word: u32,
    ) -> Result<Claim<'c>> {
        Ok(self.file_claim(action, target, &entry.name, Some(word))?.about(Content::Named(entry.at())))
    }

    /// Refuses a claim unless its object has a path in the run, for rules speak of nothing else.
    pub fn named<'c>(&self, claim: Claim<'c>, name: &Name) -> Result<Claim<'c>> {
        let reason = match name {
            Name::Path(_) => return Ok(claim),
            Name::Nameless(_) if matches!(claim.action, Action::Exec | Action::Map) => Reason::NamelessLaunch,
            Name::Nameless(_) | Name::Foreign(_) => Reason::ResolutionFailed,
            Name::TooLong => Reason::FragmentEscapeLength,
        };
        Err(self.refuse(&claim, reason))
    }

    /// Records a refusal that does not come from the rules, and returns the caller's error.
    pub fn refuse(&self, claim: &Claim, reason: Reason) -> Errno {
        self.refuse_with(&Refusal::outright(claim, reason))
    }

    /// Records a call that goes on without a rule.
    pub fn record_exempt(&self, claim: &Claim, reason: Reason) {
        self.run.recorder.record(&Decision { reason, ..self.decision(claim, Verdict::Satisfied) });
    }

    pub fn refuse_with(&self, refusal: &Refusal) -> Errno {
        let Refusal { claim, verdict, reason, rule, errno } = *refusal;
        self.run.recorder.record(&Decision {
            reason,
            rule,
            allowed: false,
            errno: errno as i32,
            ..self.decision(&claim, verdict)
        });
        errno
    }

    pub fn refusal(&self, claim: &Claim<'a>, verdict: Verdict, rule: Option<RuleId>) -> Box<Refusal<'a>> {
        if !claim.is_condition && self.policy.solver.is_outside_plan(&claim.question) {
            return Refusal::outright(claim, Reason::OutsidePlan);
        }
        let usual = || Reason::usual(claim.action, verdict, claim.resolved, claim.flags);
        let by_rule = || Reason::of_rule(self.policy.solver.layers(), rule).unwrap_or_else(usual);
        let (reason, errno) = claim.failure.unwrap_or_else(|| (by_rule(), Errno::EACCES));
        Box::new(Refusal { claim: *claim, verdict, reason, rule, errno })
    }

    fn decision<'c>(&'c self, claim: &Claim<'c>, verdict: Verdict) -> Decision<'c> {
        let (argv, first) = match claim.question {
            Question::Exec { argv, first, .. } => (argv, first),
            _ => (&[][..], false),
        };
        Decision {
            pid: self.call.tid,
            subject: self.actor.subject,
            obo: &self.actor.obo,
            target: if claim.target.is_empty() { claim.resolved } else { claim.target },
            argv,
            candidates: if let Question::Dial { names, .. } = claim.question { names } else { &[] },
            first,
            replaces: claim.replaces,
            latency_us: self.began.elapsed().as_micros().try_into().unwrap_or(u32::MAX),
            ..Decision::new(claim.action, claim.resolved, claim.flags, verdict)
        }
    }
}
