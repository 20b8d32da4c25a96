//! URLs such as `s3://bucket/folder`. As in DuckDB, the path is taken as it is spelled, with no `%` escapes.

use std::sync::LazyLock;

use regex::Regex;

use crate::error::{Error, Result};

/// A `?` is a wildcard, unless the parameters of a signed URL or of DuckDB's S3 URLs follow it.
static QUERY: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(r"(?i)\?(.*&)?(sig|signature|(access_)?token|s3_\w+|x-(amz|goog)-[\w-]+)=").ok()
});

const AZURE_HOSTS: [&str; 4] = [
    "blob.core.windows.net",
    "dfs.core.windows.net",
    "blob.fabric.microsoft.com",
    "dfs.fabric.microsoft.com",
];

/// A URL that holds no credentials.
#[derive(Debug, PartialEq)]
pub(super) struct Address<'a> {
    pub scheme: String,
    /// The URL up to and including the bucket.
    pub root: String,
    pub bucket: &'a str,
    /// Azure's `<account>.<service>` host, split there.
    pub account: Option<(&'a str, &'a str)>,
    pub path: &'a str,
}

impl<'a> Address<'a> {
    /// `None` for a path on the local disk. An error never quotes `text`, which may hold a password.
    pub fn parse(text: &'a str) -> Result<Option<Self>> {
        let Some((scheme, rest)) = split_scheme(text).filter(|it| it.0 != "file") else {
            return Ok(None);
        };
        let refuse = |cause: &str| Err(Error::Config(format!("this {scheme}:// URL {cause}")));
        let (host, below) = rest.split_once('/').unwrap_or((rest, ""));
        let azure = |host: &'a str| {
            let parts = host.split_once('.');
            parts.filter(|(_, service)| scheme == "az" && AZURE_HOSTS.contains(service))
        };
        let (bucket, account, path) = match (host.split_once('@'), azure(host)) {
            (Some((container, host)), _) if azure(host).is_some() => {
                (container, azure(host), below)
            }
            (None, Some(account)) => {
                let (container, path) = below.split_once('/').unwrap_or((below, ""));
                (container, Some(account), path)
            }
            _ => (host, None, below),
        };
        if bucket.contains(['@', ':']) || QUERY.as_ref().is_some_and(|it| it.is_match(rest)) {
            return refuse(
                "holds a login, a port or a query; give credentials and endpoints \
                 in the options of Stores, or in environment variables",
            );
        }
        if !is_name(bucket) || account.is_some_and(|(name, _)| !is_name(name)) {
            return refuse("does not start with a bucket's name, which cannot hold wildcards");
        }
        let root = rest[..rest.len() - path.len()].trim_end_matches('/');
        Ok(Some(Self {
            root: format!("{scheme}://{root}"),
            scheme,
            bucket,
            account,
            path,
        }))
    }
}

/// `url` with the usual spelling of its scheme.
pub(super) fn canonical(url: &str) -> String {
    split_scheme(url).map_or_else(
        || url.to_owned(),
        |(scheme, rest)| format!("{scheme}://{rest}"),
    )
}

/// Whether `text` can stand in a host or as one segment of a path.
pub(super) fn is_name(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-$".contains(c);
    text.chars().all(is_plain) && text.contains(|c: char| c.is_ascii_alphanumeric())
}

fn split_scheme(url: &str) -> Option<(String, &str)> {
    let (scheme, rest) = url.trim_start().split_once("://")?;
    let scheme = match scheme.to_lowercase().as_str() {
        "s3a" | "s3n" => "s3".to_owned(),
        "gcs" => "gs".to_owned(),
        "abfs" | "abfss" | "azure" => "az".to_owned(),
        other => other.to_owned(),
    };
    Some((scheme, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_names_its_bucket_and_path() {
        for (url, root, bucket, account, path) in [
            ("s3a://b/x y/50%/a@b", "s3://b", "b", None, "x y/50%/a@b"),
            ("GCS://b.c", "gs://b.c", "b.c", None, ""),
            ("azure://c/da?=1/*", "az://c", "c", None, "da?=1/*"),
            (
                "abfss://c@me.dfs.core.windows.net/x",
                "az://c@me.dfs.core.windows.net",
                "c",
                Some("me"),
                "x",
            ),
            (
                "az://me.blob.core.windows.net/c/x",
                "az://me.blob.core.windows.net/c",
                "c",
                Some("me"),
                "x",
            ),
        ] {
            let found = Address::parse(url).unwrap().unwrap();
            let name = found.account.map(|it| it.0);
            assert_eq!(
                (found.root.as_str(), found.bucket, name, found.path),
                (root, bucket, account, path)
            );
        }
        assert_eq!(Address::parse("file:///x").unwrap(), None);
    }

    #[test]
    fn credentials_in_a_url_are_refused_unseen() {
        for url in [
            "s3://id:hunter2@b/x",
            "s3://id:hunter2/+a@b/x",
            "s3://hunter2@b/x",
            "s3://b/x.csv?s3_secret_access_key=hunter2",
            "az://c/x?sv=1&sig=hunter2",
            "az://c?sv=hunter2",
            "az://hunter2@elsewhere.example/x",
            "s3://",
            "s3://../hunter2",
        ] {
            let error = Address::parse(url).unwrap_err().to_string();
            assert!(!error.contains("hunter2"), "{error}");
        }
    }
}
