//! HashiCorp Vault: KV 1 and 2, and secrets under lease.

use std::collections::HashMap;
use std::sync::Arc;

use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use zeroize::Zeroizing;

use super::client::{Client, Reply};
use super::{Secret, Stores};
use crate::Failure;

/// The fields of a secret that are text.
pub type Fields = HashMap<String, Secret>;

pub struct Vault {
    client: Client,
    token: Secret,
}

pub struct Lease {
    vault: Arc<Vault>,
    id: String,
    pub seconds: u64,
    pub renewable: bool,
}

#[derive(Deserialize)]
struct Answer {
    #[serde(default)]
    data: Value,
    #[serde(default)]
    lease_id: String,
    #[serde(default)]
    lease_duration: u64,
    #[serde(default)]
    renewable: bool,
}

impl Vault {
    pub fn open(stores: &mut Stores) -> Result<Arc<Self>, Failure> {
        let conf = stores.conf()?;
        let address = conf.get("vault_addr").ok_or_else(|| conf.missing("vault_addr"))?;
        let token = conf.file("vault_token_file").ok_or_else(|| conf.missing("vault_token_file"))?;
        let token = Zeroizing::new(stores.read_secret(&token)?.trim().to_owned());
        Ok(Arc::new(Self { client: stores.client(address, conf.file("vault_ca"))?, token }))
    }

    /// Reads `/v1/PATH`: its fields, and its lease if it has one.
    pub async fn read(self: Arc<Self>, path: &str) -> Result<(Fields, Option<Lease>), Failure> {
        let Answer { mut data, lease_id: id, lease_duration: seconds, renewable } =
            self.call("GET", path, String::new()).await?.json()?;
        if data["data"].is_object() && data["metadata"].is_object() {
            data = data["data"].take();
        }
        let text = |(name, value): (&String, &mut Value)| match value.take() {
            Value::String(text) => Some((name.clone(), Zeroizing::new(text))),
            _ => None,
        };
        let fields = data.as_object_mut().into_iter().flatten().filter_map(text).collect();
        // KV 1 gives a duration as a hint, but no lease.
        Ok((fields, (!id.is_empty()).then(|| Lease { vault: self, id, seconds, renewable })))
    }

    async fn call(&self, method: &str, path: &str, body: String) -> Result<Reply, Failure> {
        let request = self.client.request(method, &format!("/v1/{path}"));
        let request = request.header("x-vault-token", self.token.as_str()).header("x-vault-request", "true");
        let reply = self.client.send(request, body).await?;
        let advice = match reply.status {
            status if status.is_success() => return Ok(reply),
            StatusCode::FORBIDDEN => "; check the token and its policy",
            StatusCode::NOT_FOUND => "; a KV 2 path has `data/` after its mount",
            StatusCode::TEMPORARY_REDIRECT => "; set `vault_addr` to the active node",
            _ => "",
        };
        Err(format!("Vault answered {} for {path}{advice}", reply.status).into())
    }
}

impl Lease {
    /// The seconds that the lease now has.
    pub async fn renew(&self) -> Result<u64, Failure> {
        let body = json!({ "lease_id": self.id, "increment": self.seconds }).to_string();
        Ok(self.vault.call("PUT", "sys/leases/renew", body).await?.json::<Answer>()?.lease_duration)
    }

    pub async fn revoke(&self) -> Result<(), Failure> {
        self.vault
            .call("PUT", "sys/leases/revoke", json!({ "lease_id": self.id }).to_string())
            .await
            .map(drop)
    }
}
