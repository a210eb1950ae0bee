//! What a layer's lines need of each other. It is checked at the end, since `--rule` lines come first.

use super::Document;
use crate::{Error, Kind, Origin, server_url};

impl Origin {
    pub(crate) fn error(&self, reason: impl std::fmt::Display) -> Error {
        Error::Text(format!("{}:{}: {reason}", self.file, self.line))
    }
}

impl Document {
    pub fn check_coherence(&self) -> Result<(), Error> {
        self.check_proxy()?;
        let declared = &self.declared;
        for rule in &self.rules {
            let origin = &rule.origin;
            let precedes = |other: &Origin| other.file != origin.file || other.line < origin.line;
            if let Some(name) = &rule.options.subject {
                let mut known = declared.subagents.iter();
                if !known.any(|(known, at)| known.name == *name && known.confined && precedes(at)) {
                    return Err(origin.error(format!(
                        "`for={name}` needs an earlier `mcp server {name}`, or a rule with `subagent={name} confined`"
                    )));
                }
            }
            let Some(used) = &rule.options.credential else { continue };
            let name = &used.name;
            let found = declared.credentials.iter().find(|(known, at)| known.name == *name && precedes(at));
            let (credential, _) = found.ok_or_else(|| {
                origin.error(format!("declare `credential {name} from ...` before this rule"))
            })?;
            if let Some(audience) = &credential.audience {
                let is_bearer = used.header.eq_ignore_ascii_case("authorization")
                    && used.scheme.as_ref().is_some_and(|scheme| scheme.eq_ignore_ascii_case("bearer"));
                if rule.kind != Kind::Mcp || rule.options.url != server_url(audience).ok() || !is_bearer {
                    return Err(origin.error(format!(
                        "`{name}` goes only to MCP calls at its audience, {audience}, as `Authorization:Bearer`"
                    )));
                }
            }
        }
        Ok(())
    }

    fn check_proxy(&self) -> Result<(), Error> {
        let declared = &self.declared;
        let proxy = declared.proxy();
        if let (None, Some(origin)) = (&proxy, &declared.proxy_detail) {
            return Err(origin.error("this line needs `proxy on` or `proxy inspect`"));
        }
        let Some(proxy) = proxy.filter(|proxy| proxy.inspect) else {
            let passed = declared.passthrough.iter().map(|(_, origin)| origin);
            let first = passed.chain(declared.servers.iter().map(|(origin, _)| origin)).next();
            return first.map_or(Ok(()), |origin| Err(origin.error("this line needs `proxy inspect`")));
        };
        for (origin, server) in &declared.servers {
            let (host, port) = (&server.host, server.port);
            if !proxy.ports.contains(&port) {
                return Err(origin.error(format!("port {port} is not proxied; add it to `proxy ports`")));
            } else if proxy.passthrough.contains(host) {
                return Err(origin.error(format!("{host} is passed through, so its requests are never seen")));
            }
        }
        Ok(())
    }
}
