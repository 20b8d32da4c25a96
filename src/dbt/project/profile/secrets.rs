//! Configures object stores from dbt-duckdb's `secrets`, `filesystems` and older `settings`.
//!
//! An entry with an unsupported field is an error, but only when a URL in its scope is used.

use std::net::IpAddr;

use object_store::ClientConfigKey::{AllowInvalidCertificates, ProxyUrl};
use object_store::aws::AmazonS3ConfigKey as S3Key;
use object_store::gcp::GoogleConfigKey as GcsKey;
use serde_json::{Value as Json, json};

use super::aws;
use super::azure::{adlfs, azure};
use super::fields::{Render, SecretFields, on, value_of};
use crate::dbt::template::Map;
use crate::storage::{Client, Stores};

/// DuckDB's settings, and the fields of a secret for which they are the defaults.
const S3_SETTINGS: [(&str, &str); 9] = [
    ("s3_access_key_id", "key_id"),
    ("s3_secret_access_key", "secret"),
    ("s3_session_token", "session_token"),
    ("s3_region", "region"),
    ("s3_endpoint", "endpoint"),
    ("s3_url_style", "url_style"),
    ("s3_use_ssl", "use_ssl"),
    ("s3_kms_key_id", "kms_key_id"),
    ("s3_requester_pays", "requester_pays"),
];
const AZURE_SETTINGS: [(&str, &str); 5] = [
    ("azure_storage_connection_string", "connection_string"),
    ("azure_account_name", "account_name"),
    ("azure_endpoint", "endpoint"),
    ("azure_credential_chain", "chain"),
    ("azure_http_proxy", "http_proxy"),
];

/// The stores that the target `output` describes.
pub(super) fn stores(output: &Map, render: Render) -> Stores {
    let mut stores = Stores::default();
    let mut lists = Vec::new();
    for list in ["filesystems", "secrets"] {
        lists.push(match output.get(list) {
            None | Some(Json::Null) => Vec::new(),
            Some(Json::Array(entries)) if entries.iter().all(Json::is_object) => entries.clone(),
            Some(_) => {
                let cause = format!("`{list}` in profiles.yml must be a list of mappings");
                return stores.with("", Client::Refused(cause));
            }
        });
    }
    let (mut secrets, filesystems) = (lists.remove(1), lists.remove(0));
    for entry in filesystems.iter().filter_map(Json::as_object) {
        let mut fields = SecretFields::new(entry, render);
        let (scope, client) = match fields.take("fs").as_ref().map(|it| it.as_deref()) {
            Ok(Some("s3" | "s3a")) => ("s3://", s3fs(fields)),
            Ok(Some("gs" | "gcs")) => ("gs://", gcsfs(fields)),
            Ok(Some("az" | "abfs" | "abfss")) => ("az://", adlfs(fields)),
            Ok(_) => continue,
            Err(cause) => ("", Err(cause.clone())),
        };
        stores = stores.with(scope, or_refused(client, "filesystems"));
    }

    let settings = |names: &[(&str, &str)]| -> Map {
        let given = ["config_options", "settings"].into_iter();
        let given = given.filter_map(|group| output.get(group)?.as_object());
        let field = |key: &str| names.iter().find(|it| key.eq_ignore_ascii_case(it.0));
        (given.flatten())
            .filter_map(|(key, value)| Some((field(key)?.1.to_owned(), value.clone())))
            .collect()
    };
    let (s3_defaults, azure_defaults) = (settings(&S3_SETTINGS), settings(&AZURE_SETTINGS));
    if output
        .get("use_credential_provider")
        .is_some_and(Json::is_string)
    {
        secrets.push(json!({"type": "s3", "provider": "credential_chain"}));
    }
    // Of two secrets with one scope, DuckDB takes the first by name.
    secrets.sort_by_cached_key(|it| it["name"].as_str().unwrap_or("_").to_lowercase());
    for entry in secrets.iter().filter_map(Json::as_object) {
        let mut fields = SecretFields::new(entry, render);
        fields.ignore(&["name", "persistent"]);
        let kind = fields.take("type");
        let kind = kind.map(|kind| kind.unwrap_or_default().to_lowercase());
        let scopes = fields.list("scope");
        let (default_scope, client) = match kind.as_deref() {
            Ok("s3") => ("s3://", s3(fields.over(&s3_defaults))),
            Ok("r2") => ("r2://", r2(fields)),
            Ok("gcs") => ("gs://", gcs(fields)),
            Ok("azure") => ("az://", azure(fields)),
            Ok(_) => continue,
            Err(cause) => ("", Err(cause.clone())),
        };
        let client = or_refused(scopes.clone().and(client), "secrets");
        let scopes = scopes.ok().filter(|scopes| !scopes.is_empty());
        for scope in scopes.unwrap_or_else(|| vec![default_scope.to_owned()]) {
            stores = stores.with(&scope, client.clone());
        }
    }

    if !s3_defaults.is_empty() {
        let client = or_refused(s3(SecretFields::new(&s3_defaults, render)), "settings");
        // This is how DuckDB reached Google Cloud Storage before it had secrets.
        let endpoint = s3_defaults.get("endpoint").and_then(Json::as_str);
        if endpoint == Some("storage.googleapis.com") {
            stores = stores.with("gs://", client.clone());
        }
        stores = stores.with("s3://", client);
    }
    if !azure_defaults.is_empty() {
        let client = azure(SecretFields::new(&azure_defaults, render));
        stores = stores.with("az://", or_refused(client, "settings"));
    }
    stores
}

fn or_refused(client: Result<Client, String>, list: &str) -> Client {
    client.unwrap_or_else(|cause| Client::Refused(format!("in `{list}` of profiles.yml: {cause}")))
}

fn s3(mut fields: SecretFields) -> Result<Client, String> {
    let mut options = fields.options(&[
        ("key_id", S3Key::AccessKeyId),
        ("secret", S3Key::SecretAccessKey),
        ("session_token", S3Key::Token),
        ("region", S3Key::Region),
        ("requester_pays", S3Key::RequestPayer),
        ("http_proxy", S3Key::Client(ProxyUrl)),
    ])?;
    if let Some(key) = fields.take("kms_key_id")? {
        for (name, value) in [
            ("server_side_encryption", "aws:kms"),
            ("sse_kms_key_id", &key),
        ] {
            options.extend(name.parse().map(|key| (key, value.to_owned())));
        }
    }
    if fields.flag("verify_ssl")? == Some(false) {
        options.push(on(S3Key::Client(AllowInvalidCertificates)));
    }
    let endpoint = fields.endpoint("endpoint")?;
    let is_virtual = match fields.take("url_style")?.as_deref() {
        Some("path") => Some(false),
        Some("vhost") => Some(true),
        Some(_) => return Err("`url_style` must be path or vhost".into()),
        // DuckDB defaults to virtual-hosted style, which works only for a host with subdomains.
        None => endpoint.as_deref().map(has_subdomains),
    };
    options.extend(is_virtual.map(|it| (S3Key::VirtualHostedStyleRequest, it.to_string())));
    let endpoint = endpoint.map(|url| match url.as_str() {
        // DuckDB's default endpoint means the region's. An empty one says so, and overrides the environment.
        "https://s3.amazonaws.com" => String::new(),
        // DuckDB puts the bucket before a host even if that starts with the same name.
        _ if is_virtual == Some(true) && has_subdomains(&url) => {
            url.replacen("://", "://{bucket}.", 1)
        }
        _ => url,
    });
    options.extend(endpoint.map(|url| (S3Key::Endpoint, url)));
    let has_key = options.iter().any(|(key, _)| *key == S3Key::AccessKeyId);
    match fields
        .take("provider")?
        .as_deref()
        .map(str::to_lowercase)
        .as_deref()
    {
        None | Some("config") if has_key || aws::has_key_in_environment() => {}
        None | Some("config") => options.push(on(S3Key::SkipSignature)),
        Some("credential_chain") => {
            let (chain, profile) = (fields.take("chain")?, fields.take("profile")?);
            if !has_key {
                aws::follow_chain(chain.as_deref(), profile, &mut options)?;
            }
        }
        Some(_) => return Err("`provider` must be config or credential_chain".into()),
    }
    // These change nothing here: URLs are always taken literally, and credentials always renewed.
    fields.ignore(&["url_compatibility_mode", "refresh", "validation"]);
    fields.finish(Client::S3(options))
}

fn r2(mut fields: SecretFields) -> Result<Client, String> {
    let account = fields.take("account_id")?;
    let endpoint = account.map(|account| format!("{account}.r2.cloudflarestorage.com"));
    if endpoint.is_none() && !fields.has("endpoint") {
        return Err("a secret of `type: r2` needs `account_id`".into());
    }
    s3(fields.or(json!({"endpoint": endpoint, "region": "auto", "url_style": "path"})))
}

/// DuckDB reaches Google's storage through S3's protocol, with an HMAC key.
fn gcs(mut fields: SecretFields) -> Result<Client, String> {
    if fields.has("key_id") || fields.has("endpoint") {
        let endpoint = "storage.googleapis.com";
        return s3(fields.or(json!({"endpoint": endpoint, "region": "auto", "url_style": "path"})));
    }
    fields.ignore(&["provider", "region"]);
    fields.finish(Client::Gcs(Vec::new()))
}

fn s3fs(mut fields: SecretFields) -> Result<Client, String> {
    fields.flatten("client_kwargs");
    let mut options = fields.options(&[
        ("key", S3Key::AccessKeyId),
        ("aws_access_key_id", S3Key::AccessKeyId),
        ("secret", S3Key::SecretAccessKey),
        ("aws_secret_access_key", S3Key::SecretAccessKey),
        ("token", S3Key::Token),
        ("aws_session_token", S3Key::Token),
        ("region_name", S3Key::Region),
        ("requester_pays", S3Key::RequestPayer),
    ])?;
    let has_key = value_of(&options, S3Key::AccessKeyId).is_some();
    options.extend((fields.endpoint("endpoint_url")?).map(|url| (S3Key::Endpoint, url)));
    let profile = fields.take("profile")?;
    if fields.flag("anon")? == Some(true) {
        options.push(on(S3Key::SkipSignature));
    } else if !has_key {
        aws::follow_chain(None, profile, &mut options)?;
    }
    fields.finish(Client::S3(options))
}

fn gcsfs(mut fields: SecretFields) -> Result<Client, String> {
    fields.ignore(&["project", "access"]);
    let mut options = fields.options(&[("endpoint_url", GcsKey::BaseUrl)])?;
    if let Some(key) = fields.document("token")? {
        options.push((GcsKey::ServiceAccountKey, key));
    }
    match fields.take("token")?.as_deref() {
        None | Some("google_default" | "cloud") => {}
        Some("anon") => options.push(on(GcsKey::SkipSignature)),
        Some(file) if std::path::Path::new(file).is_file() => {
            options.push((GcsKey::ApplicationCredentials, file.to_owned()));
        }
        Some(_) => {
            return Err("`token` must be anon, google_default, cloud, a key or its file".into());
        }
    }
    fields.finish(Client::Gcs(options))
}

/// False for an IP address, or a bare name such as `localhost`.
fn has_subdomains(endpoint: &str) -> bool {
    let url = url::Url::parse(endpoint).ok();
    let host = url.as_ref().and_then(|url| url.host_str());
    host.is_some_and(|host| host.contains('.') && host.parse::<IpAddr>().is_err())
}
