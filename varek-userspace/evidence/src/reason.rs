//! Why a call was allowed or refused: a record's `rule` word.

use varek_common::{Action, MAX_PATH, flags};
use varek_policy::{Layers, Role, RuleId, Verdict};

/// What a reason claims, and so what the audit demands of a record that gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ground {
    Refused,
    /// The rules allow the call; the record carries a certificate.
    Certified,
    /// No rule is needed. The audit checks that the record fits the exemption.
    Exempt,
}

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident => $name:literal, $ground:ident;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Reason {
            $($(#[$doc])* $variant,)*
        }

        impl Reason {
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }

            pub const fn ground(self) -> Ground {
                match self {
                    $(Self::$variant => Ground::$ground,)*
                }
            }
        }
    };
}

reasons! {
    /// A deny rule holds.
    PolicyMatch => "policy_match", Refused;
    /// No rule holds.
    DefaultDenyUnknown => "default_deny_unknown", Refused;
    FragmentEscapeFlags => "fragment_escape_flags", Refused;
    FragmentEscapeLength => "fragment_escape_length", Refused;
    CertificateRefused => "certificate_refused", Refused;
    /// The keystone, or another object that no policy can open.
    ProtectedObject => "protected_object", Refused;
    ResolutionFailed => "resolution_failed", Refused;
    Revoked => "revoked", Refused;
    /// A change to a file with hard links that the run did not make.
    ForeignHardLink => "foreign_hard_link", Refused;
    /// The new name would give the object rights that it lacked.
    RightsGained => "rights_gained", Refused;
    /// The rules differ beneath a folder's two names. The caller gets `EXDEV` and copies.
    FolderRulesDiffer => "folder_rules_differ", Refused;
    /// A symbolic link at this name would lead round the rules beneath it.
    SymlinkRulesDiffer => "symlink_rules_differ", Refused;
    /// The kernel launched something other than what was decided, and the process was killed.
    LaunchMismatch => "launch_mismatch", Refused;
    /// A launch or executable mapping of an object with no path.
    NamelessLaunch => "nameless_launch", Refused;
    /// A hook met a call that only the mediator can decide, without its grant.
    NoGrant => "no_grant", Refused;
    /// There was no room to record the call.
    RingFull => "ring_full", Refused;
    /// A form of call that is always refused, such as a source route.
    UnsupportedCall => "unsupported_call", Refused;
    /// The policy allows the call, and no step of the held plan covers it.
    OutsidePlan => "outside_plan", Refused;
    /// DNS of the agent's own, or a name past its budget.
    DnsRefused => "dns_refused", Refused;
    MaxBody => "max_body", Refused;
    /// A greeting, target or framing that the proxy does not pass on.
    MalformedRequest => "malformed_request", Refused;
    /// The request names another host than its connection does.
    HostMismatch => "host_mismatch", Refused;
    /// The header does not hold just the placeholder, or a token is not for this server.
    CredentialRefused => "credential_refused", Refused;
    /// The server's certificate does not verify.
    ServerUnverified => "server_unverified", Refused;
    /// One of the proxy's limits on connections or time.
    ProxyLimit => "proxy_limit", Refused;
    /// A sub-agent cannot start as it was launched: from several threads, or with code named in its environment.
    SubagentRefused => "subagent_refused", Refused;
    /// An `ask` rule holds, no grant does, and the call could not wait.
    ApprovalNeeded => "approval_needed", Refused;
    ApprovalDenied => "approval_denied", Refused;
    ApprovalTimeout => "approval_timeout", Refused;
    /// The caller left, or was ended, while it waited.
    ApprovalAbandoned => "approval_abandoned", Refused;
    /// Too many calls were waiting for an answer already.
    ApprovalLimit => "approval_limit", Refused;
    GrantStoreUnreadable => "grant_store_unreadable", Refused;

    /// A hook found the call in the checked table.
    KernelTableAllow => "kernel_table_allow", Certified;
    ResolvedFdInjection => "resolved_fd_injection", Certified;
    AllowedOpenFailed => "allowed_open_failed", Certified;
    OpenNotFound => "open_not_found", Certified;
    MetadataAnswered => "metadata_answered", Certified;
    MetadataNotFound => "metadata_not_found", Certified;
    ChangeDone => "change_done", Certified;
    ExecAllowed => "exec_allowed", Certified;
    MapAllowed => "map_allowed", Certified;
    DialedFdInjection => "dialed_fd_injection", Certified;
    DialFailed => "dial_failed", Certified;
    SendAllowed => "send_allowed", Certified;
    BindAllowed => "bind_allowed", Certified;
    ProxyDialed => "proxy_dialed", Certified;
    RequestAllowed => "request_allowed", Certified;
    McpAllowed => "mcp_allowed", Certified;

    /// The run's first launch. The audit still checks that no layer refuses it.
    BootstrapExecAllow => "bootstrap_exec_allow", Exempt;
    /// An object that the run's start lists as inherited, used with no more access than it came with.
    InheritedDescriptor => "inherited_descriptor", Exempt;
    /// A pipe, socket, memfd or deleted file. `resolved` must not start with `/`.
    NamelessObject => "nameless_object", Exempt;
    /// One of the run's own sockets: a Unix one, or a local address in its private network.
    OwnSocket => "own_socket", Exempt;
    /// A connect or send to the stub resolver, 127.53.53.53:53.
    DnsStub => "dns_stub", Exempt;
    /// A connect on a proxied port, handed to the proxy, which decides it by name.
    ProxyHandoff => "proxy_handoff", Exempt;
}

impl Reason {
    /// The reason for a refusal by this rule, where that says more than [`Reason::usual`].
    pub fn of_rule(layers: &Layers, rule: Option<RuleId>) -> Option<Self> {
        match layers.0.get(rule?.layer as usize)?.role {
            Role::Keystone => Some(Self::ProtectedObject),
            _ => layers.rule(rule?)?.options.ask.then_some(Self::ApprovalNeeded),
        }
    }

    /// The reason when the mediator follows the rules and nothing else intervenes.
    pub fn usual(action: Action, verdict: Verdict, resolved: &[u8], word: u32) -> Self {
        match verdict {
            Verdict::Unsatisfied => Self::PolicyMatch,
            Verdict::Unknown if resolved.len() > MAX_PATH => Self::FragmentEscapeLength,
            Verdict::Unknown if !flags::decidable(word) => Self::FragmentEscapeFlags,
            Verdict::Unknown => Self::DefaultDenyUnknown,
            Verdict::Satisfied => match action {
                Action::Open => Self::ResolvedFdInjection,
                Action::Exec => Self::ExecAllowed,
                Action::Map => Self::MapAllowed,
                Action::Connect => Self::DialedFdInjection,
                Action::Send => Self::SendAllowed,
                Action::Bind => Self::BindAllowed,
                Action::Proxy => Self::ProxyDialed,
                Action::Request => Self::RequestAllowed,
                Action::Mcp => Self::McpAllowed,
                _ if action.is_lookup() => Self::MetadataAnswered,
                _ => Self::ChangeDone,
            },
        }
    }
}
