//! The step of AWS's credential chain that `object_store` lacks: the files under `~/.aws`.

use std::collections::HashMap;
use std::path::PathBuf;

use object_store::aws::AmazonS3ConfigKey as Key;

use super::fields::value_of;

/// The steps of the chain that this file or `object_store` supports.
const LINKS: [&str; 5] = ["env", "config", "sts", "web_identity", "instance"];
/// An AWS profile with one of these keys needs more than its access keys, such as assuming a role.
const UNSUPPORTED: [&str; 5] = [
    "role_arn",
    "sso_session",
    "sso_start_url",
    "credential_process",
    "services",
];
const WAY_OUT: &str = "export its keys with `aws configure export-credentials --format env`";

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub(super) fn has_key_in_environment() -> bool {
    variable("AWS_ACCESS_KEY_ID").is_some()
}

/// Fills in from the AWS profile whatever `options` and the environment leave unset.
pub(super) fn follow_chain(
    chain: Option<&str>,
    profile: Option<String>,
    options: &mut Vec<(Key, String)>,
) -> Result<(), String> {
    let links: Vec<_> = chain.map_or(LINKS.into(), |it| it.split(';').map(str::trim).collect());
    let position = |link| links.iter().position(|it| *it == link);
    if !links.iter().any(|link| LINKS.contains(link)) {
        let links = LINKS.join(", ");
        return Err(format!(
            "`chain` has none of {links}; add env, and {WAY_OUT}"
        ));
    }
    let Some(config) = position("config") else {
        return Ok(());
    };
    let env_is_first = profile.is_none() && position("env").is_some_and(|env| env < config);
    let named = profile.or_else(|| variable("AWS_PROFILE"));
    let name = named.as_deref().unwrap_or("default");
    let mut found = section("AWS_CONFIG_FILE", "config", name);
    found.extend(section("AWS_SHARED_CREDENTIALS_FILE", "credentials", name));
    if !(env_is_first && has_key_in_environment()) {
        if named.is_some() && found.is_empty() {
            return Err(format!("there is no AWS profile `{name}` under ~/.aws"));
        }
        if let Some(key) = UNSUPPORTED.iter().find(|key| found.contains_key(**key)) {
            return Err(format!(
                "the AWS profile `{name}` has `{key}`, which is not supported; {WAY_OUT}, and name no `profile`"
            ));
        }
        for key in [Key::AccessKeyId, Key::SecretAccessKey, Key::Token] {
            options.extend(found.remove(key.as_ref()).map(|value| (key, value)));
        }
    }
    for (name, key, variables) in [
        (
            "region",
            Key::Region,
            &["AWS_REGION", "AWS_DEFAULT_REGION"][..],
        ),
        (
            "endpoint_url",
            Key::Endpoint,
            &["AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"],
        ),
    ] {
        if value_of(options, key).is_none() && variables.iter().all(|it| variable(it).is_none()) {
            options.extend(found.remove(name).map(|value| (key, value)));
        }
    }
    Ok(())
}

/// The settings of `profile` in `~/.aws/<file>`, or in the file that the environment variable `moved_by` names.
fn section(moved_by: &str, file: &str, profile: &str) -> HashMap<String, String> {
    let usual = || Some(std::env::home_dir()?.join(".aws").join(file));
    let path = variable(moved_by).map(PathBuf::from).or_else(usual);
    let text = path.and_then(|path| std::fs::read_to_string(path).ok());
    let (mut settings, mut is_inside) = (HashMap::new(), false);
    let mut is_nested = false;
    for line in text.unwrap_or_default().lines() {
        // The indented lines under `dynamodb =` are that service's.
        if is_nested && line.starts_with([' ', '\t']) {
            continue;
        }
        let line = line.trim();
        is_nested = line.split_once('=').is_some_and(|it| it.1.is_empty());
        if let Some((header, _)) = line.strip_prefix('[').and_then(|it| it.split_once(']')) {
            is_inside = header.trim().trim_start_matches("profile ").trim() == profile;
        } else if is_inside && let Some((key, value)) = line.split_once('=') {
            settings.insert(key.trim().to_lowercase(), value.trim().to_owned());
        }
    }
    settings
}
