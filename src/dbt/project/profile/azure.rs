//! Azure's settings, as DuckDB's secrets and fsspec's `adlfs` spell them.

use object_store::ClientConfigKey::ProxyUrl;
use object_store::azure::AzureConfigKey as AzureKey;

use super::fields::{SecretFields, on, value_of};
use crate::storage::Client;

pub(super) fn azure(mut fields: SecretFields) -> Result<Client, String> {
    let mut options = fields.options(&[
        ("account_name", AzureKey::AccountName),
        ("tenant_id", AzureKey::AuthorityId),
        ("client_id", AzureKey::ClientId),
        ("client_secret", AzureKey::ClientSecret),
        ("access_token", AzureKey::Token),
        ("object_id", AzureKey::ObjectId),
        ("resource_id", AzureKey::MsiResourceId),
        ("http_proxy", AzureKey::Client(ProxyUrl)),
    ])?;
    // In DuckDB, `endpoint` is the part of the host after the account name.
    if let Some(suffix) = fields.take("endpoint")? {
        options.push((
            AzureKey::Endpoint,
            match value_of(&options, AzureKey::AccountName) {
                _ if suffix.contains("://") => suffix,
                Some(account) => {
                    format!("https://{account}.{}", suffix.replacen("dfs.", "blob.", 1))
                }
                None => return Err("`endpoint` needs `account_name`".into()),
            },
        ));
    }
    let (text, chain) = (fields.take("connection_string")?, fields.take("chain")?);
    let provider = fields.take("provider")?.map(|it| it.to_lowercase());
    match (provider.as_deref(), text, chain) {
        (None | Some("config"), Some(text), _) => options.extend(connection_string(&text)?),
        (None | Some("config"), None, None) => options.push(on(AzureKey::SkipSignature)),
        (None | Some("credential_chain"), None, chain) => {
            let links = chain.as_deref().unwrap_or("default").split(';');
            // Only `cli` needs an option. `object_store` tries the other steps by itself.
            let is_first = |link: &&str| link.trim() != "env" || std::env::var_os("AZURE_CLIENT_ID").is_some();
            if links.into_iter().find(is_first).map(str::trim) == Some("cli") {
                options.push(on(AzureKey::UseAzureCli));
            }
        }
        (Some("service_principal" | "access_token" | "managed_identity"), None, None) => {}
        _ => return Err("`provider` must be config (for a `connection_string`), credential_chain (for a `chain`), service_principal, access_token or managed_identity".into()),
    }
    fields.finish(Client::Azure(options))
}

fn connection_string(text: &str) -> Result<Vec<(AzureKey, String)>, String> {
    let (mut options, mut protocol, mut suffix) = (Vec::new(), "https", None);
    for part in text.split(';').filter(|part| !part.trim().is_empty()) {
        let (name, value) = part.trim().split_once('=').unwrap_or_default();
        match name.to_lowercase().as_str() {
            "accountname" => options.push((AzureKey::AccountName, value.to_owned())),
            "accountkey" => options.push((AzureKey::AccessKey, value.to_owned())),
            "sharedaccesssignature" => options.push((AzureKey::SasKey, value.to_owned())),
            "blobendpoint" => options.push((AzureKey::Endpoint, value.to_owned())),
            "usedevelopmentstorage" => options.push((AzureKey::UseEmulator, value.to_owned())),
            "defaultendpointsprotocol" => protocol = value,
            "endpointsuffix" => suffix = Some(value),
            "queueendpoint" | "tableendpoint" | "fileendpoint" => {}
            // Do not quote the part's name: in a malformed string it may be the start of a key.
            _ => return Err("`connection_string` has a part other than AccountName, AccountKey, SharedAccessSignature, \
                DefaultEndpointsProtocol, EndpointSuffix, UseDevelopmentStorage and the services' endpoints".into()),
        }
    }
    let account = value_of(&options, AzureKey::AccountName);
    match (account, value_of(&options, AzureKey::Endpoint)) {
        (Some(account), None) => {
            let suffix = suffix.unwrap_or("core.windows.net");
            let endpoint = format!("{protocol}://{account}.blob.{suffix}");
            options.push((AzureKey::Endpoint, endpoint));
        }
        // A connection string for a shared access signature names the account only in its endpoint.
        (None, Some(endpoint)) => {
            let account = endpoint.split(['/', '.', ':']).nth(3).unwrap_or_default();
            options.push((AzureKey::AccountName, account.to_owned()));
        }
        _ => {}
    }
    let logins = [AzureKey::AccessKey, AzureKey::SasKey, AzureKey::UseEmulator];
    if !options.iter().any(|(key, _)| logins.contains(key)) {
        options.push(on(AzureKey::SkipSignature));
    }
    Ok(options)
}

pub(super) fn adlfs(mut fields: SecretFields) -> Result<Client, String> {
    let mut options = fields.options(&[
        ("account_name", AzureKey::AccountName),
        ("account_key", AzureKey::AccessKey),
        ("sas_token", AzureKey::SasKey),
        ("tenant_id", AzureKey::AuthorityId),
        ("client_id", AzureKey::ClientId),
        ("client_secret", AzureKey::ClientSecret),
    ])?;
    if let Some(text) = fields.take("connection_string")? {
        options.extend(connection_string(&text)?);
    }
    if fields.flag("anon")? == Some(true) {
        options.push(on(AzureKey::SkipSignature));
    }
    fields.finish(Client::Azure(options))
}
