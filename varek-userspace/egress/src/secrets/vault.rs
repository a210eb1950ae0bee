//! HashiCorp Vault: KV 1 and 2, and secrets under lease.

use std::sync::Arc;

use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use zeroize::Zeroizing;

use super::client::{Client, Reply};
use super::{Secret, Stores};
use crate::Failure;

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

    /// Reads `/v1/PATH`. A lease comes back even when the field does not, so that it can be revoked.
    pub async fn read(self: Arc<Self>, path: &str, field: &str) -> (Result<Secret, Failure>, Option<Lease>) {
        let reply = self.call("GET", path.trim_start_matches('/'), String::new()).await;
        let Answer { mut data, lease_id: id, lease_duration: seconds, renewable } =
            match reply.and_then(|reply| reply.json()) {
                Ok(answer) => answer,
                Err(error) => return (Err(error), None),
            };
        if data["data"].is_object() && data["metadata"].is_object() {
            data = data["data"].take();
        }
        let value = match data.get_mut(field).map(Value::take) {
            Some(Value::String(text)) => Ok(Zeroizing::new(text)),
            _ => Err(format!("Vault's secret at {path} has no text field `{field}`").into()),
        };
        // KV 1 gives a duration as a hint, but no lease.
        (value, (!id.is_empty()).then(|| Lease { vault: self, id, seconds, renewable }))
    }

    async fn call(&self, method: &str, path: &str, body: String) -> Result<Reply, Failure> {
        let request = self.client.request(method, &format!("/v1/{path}"));
        let request = request.header("x-vault-token", self.token.as_str()).header("x-vault-request", "true");
        let reply = self.client.send(request, body).await?;
        let advice = match reply.status {
            status if status.is_success() => return Ok(reply),
            StatusCode::FORBIDDEN => "; check the token and its policy",
            StatusCode::NOT_FOUND => "; a KV 2 path has `data/` after its mount",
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
