//! AWS Secrets Manager: `GetSecretValue`, signed with Signature Version 4.

use std::collections::HashMap;

use base64::Engine;
use ring::hmac;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use time::OffsetDateTime;
use zeroize::Zeroizing;

use super::{Secret, Stores};
use crate::{Failure, sha256};

const INSTANCE_METADATA: &str = "http://169.254.169.254";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Keys {
    access_key_id: String,
    secret_access_key: Secret,
    token: Option<Secret>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Answer {
    secret_string: Option<Secret>,
    secret_binary: Option<Secret>,
}

/// `reference` is `ARN` or `ARN#FIELD`.
pub async fn read(stores: &mut Stores, reference: &str) -> Result<Secret, Failure> {
    let (arn, field) = reference.split_once('#').unzip();
    let whole = read_whole(stores, arn.unwrap_or(reference)).await?;
    match (serde_json::from_str::<Map<String, Value>>(&whole), field) {
        (Err(_), None) => Ok(whole),
        (Err(_), Some(_)) => Err("the secret is not a JSON object, so it has no fields".into()),
        // The other fields are secrets too, and not this server's.
        (Ok(_), None) => {
            Err("the secret is a JSON object; name one of its fields, as in aws-sm:ARN#FIELD".into())
        }
        (Ok(fields), Some(field)) => {
            let mut texts: HashMap<String, Secret> = fields
                .into_iter()
                .filter_map(|(name, value)| Some((name, serde_json::from_value(value).ok()?)))
                .collect();
            Ok(texts.remove(field).ok_or_else(|| format!("the secret has no text field `{field}`"))?)
        }
    }
}

async fn read_whole(stores: &mut Stores, arn: &str) -> Result<Secret, Failure> {
    let conf = stores.conf()?;
    let own_region = arn.strip_prefix("arn:").and_then(|rest| rest.split(':').nth(2));
    let region = own_region.or(conf.get("aws_region")).ok_or_else(|| conf.missing("aws_region"))?;
    // It becomes part of a host's name.
    if region.is_empty() || !region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        return Err(format!("{region:?} is not a region").into());
    }
    let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
    let standard = format!("https://secretsmanager.{region}.{domain}");
    let client = stores.client(conf.get("aws_endpoint").unwrap_or(&standard), conf.file("aws_ca"))?;
    let (keys, body, now) = (keys(stores).await?, json!({ "SecretId": arn }).to_string(), timestamp());

    let mut headers = vec![
        ("content-type", "application/x-amz-json-1.1"),
        ("host", &client.authority),
        ("x-amz-date", &now),
        ("x-amz-target", "secretsmanager.GetSecretValue"),
    ];
    headers.extend(keys.token.as_ref().map(|token| ("x-amz-security-token", token.as_str())));
    headers.sort_unstable();
    let scope = [&now[..8], region, "secretsmanager", "aws4_request"];
    let signed = authorization(&keys, scope, &now, &format!("POST\n{}/\n", client.base), &headers, &body);
    let mut request = client.request("POST", "/").header("authorization", signed);
    for (name, value) in headers.into_iter().filter(|(name, _)| *name != "host") {
        request = request.header(name, value);
    }
    let reply = client.send(request, body).await?;
    if !reply.status.is_success() {
        // The message beside it can repeat the session's token.
        let kind = reply.json::<Value>().map(|error| error["__type"].to_string()).unwrap_or_default();
        return Err(format!("Secrets Manager answered {} {kind}", reply.status).into());
    }
    match reply.json()? {
        Answer { secret_string: Some(text), .. } => Ok(text),
        Answer { secret_binary: Some(encoded), .. } => {
            let bytes = base64::engine::general_purpose::STANDARD.decode(encoded.as_str()).ok();
            Ok(bytes.and_then(|bytes| String::from_utf8(bytes).ok()).ok_or("the secret is not text")?.into())
        }
        _ => Err("the secret has no value".into()),
    }
}

fn timestamp() -> String {
    let now = OffsetDateTime::now_utc();
    let ((year, month, day), (hour, minute, second)) = (now.to_calendar_date(), now.to_hms());
    format!("{year:04}{:02}{day:02}T{hour:02}{minute:02}{second:02}Z", u8::from(month))
}

/// `start` holds the method, the path and the query, a line each. `headers` are in order.
fn authorization(
    keys: &Keys,
    scope: [&str; 4],
    now: &str,
    start: &str,
    headers: &[(&str, &str)],
    body: &str,
) -> String {
    let lines: String = headers.iter().map(|(name, value)| format!("{name}:{value}\n")).collect();
    let names = headers.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(";");
    let request = sha256(format!("{start}\n{lines}\n{names}\n{}", sha256(body.as_bytes())).as_bytes());
    let text = format!("AWS4-HMAC-SHA256\n{now}\n{}\n{request}", scope.join("/"));
    let first = Zeroizing::new([b"AWS4", keys.secret_access_key.as_bytes()].concat());
    let signature = scope.into_iter().chain([text.as_str()]).fold(first, |key, part| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), part.as_bytes()).as_ref().to_vec().into()
    });
    let (id, scope, signature) = (&keys.access_key_id, scope.join("/"), hex::encode(&*signature));
    format!("AWS4-HMAC-SHA256 Credential={id}/{scope}, SignedHeaders={names}, Signature={signature}")
}

/// From the configured file, else the configured metadata service, else the environment.
async fn keys(stores: &mut Stores) -> Result<Keys, Failure> {
    let conf = stores.conf()?;
    if let Some(path) = conf.file("aws_credentials_file") {
        let text = stores.read_secret(&path)?;
        let lacking = || format!("{} has no keys in its [default] profile", path.display()).into();
        return named_keys(|name| default_profile(&text, name)).ok_or_else(lacking);
    }
    match conf.get("aws_imds").map(str::to_lowercase).as_deref() {
        None | Some("off" | "no" | "false") => named_keys(|name| std::env::var(name).ok()).ok_or_else(|| {
            format!("there are no AWS keys in the environment; {}", conf.missing("aws_credentials_file"))
                .into()
        }),
        Some("on" | "yes" | "true") => role_keys(stores, INSTANCE_METADATA).await,
        Some(url) => role_keys(stores, url).await,
    }
}

fn named_keys(get: impl Fn(&str) -> Option<String>) -> Option<Keys> {
    // As for AWS's own tools, an empty value is none.
    let get = |name| get(name).filter(|value| !value.is_empty());
    Some(Keys {
        access_key_id: get("AWS_ACCESS_KEY_ID")?,
        secret_access_key: get("AWS_SECRET_ACCESS_KEY")?.into(),
        token: get("AWS_SESSION_TOKEN").map(Zeroizing::new),
    })
}

fn default_profile(text: &str, wanted: &str) -> Option<String> {
    let mut inside = true;
    text.lines().map(str::trim).find_map(|line| {
        if let Some(section) = line.strip_prefix('[') {
            inside = section.split(']').next().map(str::trim) == Some("default");
        }
        let (key, value) = line.split_once('=')?;
        (inside && key.trim().eq_ignore_ascii_case(wanted)).then(|| value.trim().to_owned())
    })
}

/// The instance's role, through version 2 of the metadata service.
async fn role_keys(stores: &mut Stores, url: &str) -> Result<Keys, Failure> {
    const ROLES: &str = "/latest/meta-data/iam/security-credentials/";
    let client =
        if url == INSTANCE_METADATA { stores.any_client(url, None) } else { stores.client(url, None) }?;
    let ask = async |method, path: &str, header, value: &[u8]| {
        let reply = client.send(client.request(method, path).header(header, value), String::new()).await?;
        match reply.status.is_success() {
            true => Ok(reply),
            false => Err(Failure::from(format!("the metadata service answered {} for {path}", reply.status))),
        }
    };
    let token = ask("PUT", "/latest/api/token", "x-aws-ec2-metadata-token-ttl-seconds", b"60").await?.body;
    let roles = ask("GET", ROLES, "x-aws-ec2-metadata-token", &token).await?.body;
    let role = str::from_utf8(&roles)?.lines().next().ok_or("this instance has no role")?;
    ask("GET", &format!("{ROLES}{role}"), "x-aws-ec2-metadata-token", &token).await?.json()
}

/// `get-vanilla`, from AWS's test suite for Signature Version 4.
#[test]
fn the_signature_matches_the_published_example() {
    let secret_access_key = "wJalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY".to_owned().into();
    let keys = Keys { access_key_id: "AKIDEXAMPLE".into(), secret_access_key, token: None };
    let (now, scope) = ("20150830T123600Z", ["20150830", "us-east-1", "service", "aws4_request"]);
    let headers = [("host", "example.amazonaws.com"), ("x-amz-date", now)];
    assert_eq!(
        authorization(&keys, scope, now, "GET\n/\n", &headers, ""),
        "AWS4-HMAC-SHA256 Credential=AKIDEXAMPLE/20150830/us-east-1/service/aws4_request, \
         SignedHeaders=host;x-amz-date, \
         Signature=5fa00fa31553b73ebf1942676e86291e8372ff2a2260956d9b8aae1d763fbf31"
    );
}
