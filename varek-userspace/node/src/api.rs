//! Reading one object from the API server, from any thread.

use std::sync::Arc;
use std::time::Instant;

use kube::Client;
use serde::de::DeserializeOwned;
use tokio::runtime::{Builder, Handle};

use crate::Error;
use crate::annotations::is_name;
use crate::transport::Transport;

#[derive(Clone, Copy)]
pub struct Kind {
    name: &'static str,
    group: &'static str,
    plural: &'static str,
    /// What to do when the node may not read it.
    access: &'static str,
}

const CHART_ROLE: &str = "give the node the chart's ClusterRole";
const VAREK_GROUP: &str = "/apis/varek.dev/v1alpha1";
pub const POD: Kind = Kind { name: "Pod", group: "/api/v1", plural: "pods", access: CHART_ROLE };
pub const POLICY: Kind =
    Kind { name: "VarekPolicy", group: VAREK_GROUP, plural: "varekpolicies", access: CHART_ROLE };
pub const PLAN: Kind =
    Kind { name: "VarekPlan", group: VAREK_GROUP, plural: "varekplans", access: CHART_ROLE };
pub const SECRET: Kind = Kind {
    name: "Secret",
    group: "/api/v1",
    plural: "secrets",
    access: "list the namespace in the chart's onBehalfOf.namespaces",
};

pub struct Api {
    client: Client,
    runtime: Handle,
}

impl Api {
    /// Nothing is sent yet.
    pub fn new(transport: Transport) -> Result<Self, Error> {
        let runtime = Builder::new_current_thread().enable_io().enable_time().build().map_err(unusable)?;
        let transport = Arc::new(transport);
        let service = tower::service_fn(move |request| transport.clone().send(request));
        let client = runtime.block_on(async { Client::new(service, "") });
        let handle = runtime.handle().clone();
        std::thread::Builder::new()
            .spawn(move || runtime.block_on(std::future::pending::<()>()))
            .map_err(unusable)?;
        Ok(Self { client, runtime: handle })
    }

    pub fn get<T: DeserializeOwned>(
        &self,
        kind: Kind,
        namespace: &str,
        name: &str,
        deadline: Instant,
    ) -> Result<T, Error> {
        let fail = |why: String| Error::Read { object: format!("{} {namespace}/{name}", kind.name), why };
        if !is_name(namespace) || !is_name(name) {
            return Err(fail("no object can have that name".into()));
        }
        let request =
            kube::core::Request::new(format!("{}/namespaces/{namespace}/{}", kind.group, kind.plural));
        let request = request.get(name, &Default::default()).map_err(|error| fail(error.to_string()))?;
        let answer =
            async { tokio::time::timeout_at(deadline.into(), self.client.request_text(request)).await };
        match self.runtime.block_on(answer) {
            // The parser's message could quote a Secret.
            Ok(Ok(text)) => {
                serde_json::from_str(&text).map_err(|_| fail("it has not the form of its kind".into()))
            }
            Ok(Err(kube::Error::Api(status))) => Err(fail(match status.code {
                404 => "there is none; create it".into(),
                403 => format!("the node may not; {}", kind.access),
                code => format!("the API server answers {code}: {}", status.message),
            })),
            Ok(Err(error)) => Err(fail(format!("the API server cannot be reached: {}", root_cause(&error)))),
            Err(_) => Err(fail("the API server did not answer in time".into())),
        }
    }
}

fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(cause) = error.source() {
        error = cause;
    }
    error.to_string()
}

fn unusable(error: impl std::fmt::Display) -> Error {
    Error::Client(error.to_string())
}
