//! dbt's package hub, and downloads.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use indexmap::IndexMap;
use itertools::Itertools;
use semver::Version;
use serde::Deserialize;
use serde_json::Value as Json;

use super::spec::PackageUrl;
use super::version::{VersionRange, parse_version};
use crate::dbt::project::yaml;
use crate::dbt::template::DBT_VERSION;
use crate::error::{Error, Result};

const ATTEMPTS: u32 = 3;

/// What the hub says of one package.
#[derive(Deserialize)]
pub(super) struct HubListing {
    #[serde(default)]
    versions: IndexMap<String, Release>,
    redirectnamespace: Option<String>,
    redirectname: Option<String>,
}

#[derive(Clone, Deserialize)]
pub(super) struct Release {
    /// The name of its project.
    pub name: String,
    #[serde(default)]
    pub packages: Vec<Json>,
    pub downloads: Downloads,
    require_dbt_version: Option<Json>,
}

#[derive(Clone, Deserialize)]
pub(super) struct Downloads {
    pub tarball: String,
}

impl HubListing {
    /// The new name of `package`, if it has been renamed.
    pub fn moved(&self, package: &str) -> Option<String> {
        let (owner, name) = package.split_once('/')?;
        let owner = self.redirectnamespace.as_deref().unwrap_or(owner);
        let moved = format!("{owner}/{}", self.redirectname.as_deref().unwrap_or(name));
        (moved != package).then_some(moved)
    }

    /// The releases that are compatible with our dbt version, oldest first.
    pub fn releases(&self) -> Vec<(Version, &str, &Release)> {
        let releases = self.versions.iter().filter(|(_, release)| release.suits());
        let releases =
            releases.filter_map(|(text, it)| Some((parse_version(text)?, text.as_str(), it)));
        releases.sorted_by(|a, b| a.0.cmp(&b.0)).collect()
    }

    /// The release `version`, compatible or not, with its number as the hub spells it.
    pub fn release(&self, version: &str) -> Option<(&str, &Release)> {
        let wanted = parse_version(version)?;
        let mut releases = self.versions.iter().map(|(text, it)| (text.as_str(), it));
        releases.find(|(text, _)| parse_version(text).as_ref() == Some(&wanted))
    }
}

impl Release {
    /// Whether it is compatible with our dbt version.
    pub fn suits(&self) -> bool {
        let range = yaml::texts(self.require_dbt_version.as_ref());
        let range = range.and_then(|texts| VersionRange::parse(&texts));
        parse_version(DBT_VERSION).is_none_or(|ours| range.unwrap_or_default().allows(&ours))
    }
}

pub(super) struct Hub {
    url: String,
    /// Made at the first request, since most of its cost is reading certificates.
    client: Option<reqwest::Client>,
    listings: HashMap<String, Arc<HubListing>>,
}

impl Hub {
    pub fn new(url: Option<String>) -> Self {
        let url = url.or_else(|| std::env::var("DBT_PACKAGE_HUB_URL").ok());
        let url = url.filter(|url| !url.is_empty());
        Self {
            url: url.unwrap_or_else(|| "https://hub.getdbt.com".to_owned()),
            client: None,
            listings: HashMap::new(),
        }
    }

    pub async fn listing(&mut self, package: &str) -> Result<Arc<HubListing>> {
        if let Some(listing) = self.listings.get(package) {
            return Ok(listing.clone());
        }
        let url = format!("{}/api/v1/{package}.json", self.url.trim_end_matches('/'));
        let url = PackageUrl::new(&url, &url);
        let Some(bytes) = self.get(&url).await? else {
            return Err(Error::NotFound(format!(
                "the hub has no package {package} at {}; check its name",
                url.label
            )));
        };
        let listing: Arc<HubListing> = serde_json::from_slice(&bytes).map_err(|cause| {
            Error::file(
                &url.label,
                format!("this is not a package's listing: {cause}"),
            )
        })?;
        self.listings.insert(package.to_owned(), listing.clone());
        Ok(listing)
    }

    pub async fn download(&mut self, url: &PackageUrl) -> Result<Bytes> {
        let bytes = self.get(url).await?;
        bytes.ok_or_else(|| Error::file(&url.label, "the server has no such file (404)"))
    }

    /// `None` if the server says that there is no such thing.
    async fn get(&mut self, url: &PackageUrl) -> Result<Option<Bytes>> {
        let fail = |error: reqwest::Error| {
            let error = error.without_url();
            let first: &dyn std::error::Error = &error;
            let causes = std::iter::successors(Some(first), |cause| cause.source()).join(": ");
            Error::file(
                &url.label,
                format!("cannot download this: {}", url.scrub(&causes)),
            )
        };
        let client = match &self.client {
            Some(client) => client.clone(),
            None => {
                let client = reqwest::Client::builder()
                    .user_agent(concat!("accrete/", env!("CARGO_PKG_VERSION")))
                    .connect_timeout(Duration::from_secs(15))
                    .read_timeout(Duration::from_secs(60));
                self.client.insert(client.build().map_err(fail)?).clone()
            }
        };
        let mut attempt = 1;
        loop {
            let request = async {
                let response = client.get(&url.value).send().await?;
                response.error_for_status()?.bytes().await
            };
            let error = match request.await {
                Ok(bytes) => return Ok(Some(bytes)),
                Err(error) => error,
            };
            let status = error.status();
            if status == Some(reqwest::StatusCode::NOT_FOUND) {
                return Ok(None);
            }
            let may_pass = !error.is_builder() && status.is_none_or(|it| it.is_server_error());
            if !may_pass || attempt == ATTEMPTS {
                return Err(fail(error));
            }
            tokio::time::sleep(Duration::from_millis(200) * attempt).await;
            attempt += 1;
        }
    }
}
