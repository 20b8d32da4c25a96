//! Runs plans on Apache Ballista, behind the traits of `exec::workers`. Only with the `cluster` feature.
//!
//! - `driver` decides which plans are worth sending, submits them as jobs and collects the results.
//! - `plan` turns a physical plan into one that Ballista can cut into stages.
//! - `wire` serializes our scans, writes and functions.
//! - `service` runs Ballista's scheduler and executor.

mod driver;
mod failure;
mod peers;
mod plan;
mod service;
mod settings;
mod site;
mod wire;

use std::fmt;

use url::Url;

pub(crate) use driver::Driver;
pub use service::{Executor, Scheduler};
use site::Site;
pub(crate) use wire::record_recipes;

use crate::error::{Error, Result};

/// Ballista's usual port for a scheduler.
const PORT: u16 = 50050;
/// A few seconds' work for one machine, which is several times the latency that a merge's jobs add.
const THRESHOLD: u64 = 2_000_000_000;

/// Where a scheduler listens, and which work is worth sending there. It displays as its URL.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cluster {
    host: String,
    port: u16,
    threshold: u64,
}

impl Cluster {
    /// The scheduler at `host`, `host:port` or `http://host:port`. The port is 50050 by default.
    pub fn new(url: &str) -> Result<Self> {
        let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
        let refuse = |text: &str, cause: &str| {
            Error::Config(format!(
                "the cluster{text} {cause}; name its scheduler as in http://10.0.0.5:50050"
            ))
        };
        // The text may hold a password.
        if url.contains(['@', '?', '#']) {
            return Err(refuse(
                "",
                "has a login or a query, and Ballista takes neither",
            ));
        }
        let refuse = |cause: &str| refuse(&format!(" \"{url}\""), cause);
        if !["http", "df"].contains(&scheme.to_lowercase().as_str()) {
            return Err(refuse("must be reached by plain http"));
        }
        // With `http`, `Url` would drop `:80` as the default port.
        let parsed = Url::parse(&format!("df://{rest}"))
            .map_err(|cause| refuse(&format!("is no URL ({cause})")))?;
        let is_name =
            |host: &&str| host.parse::<u64>().is_err() && !["true", "false"].contains(host);
        match parsed.host_str().filter(is_name) {
            Some(host) if ["", "/"].contains(&parsed.path()) => Ok(Self {
                host: host.to_owned(),
                port: parsed.port().unwrap_or(PORT),
                threshold: THRESHOLD,
            }),
            _ => Err(refuse("is not a host, with or without a port")),
        }
    }

    /// Keeps a plan in process if it decodes less than this, after pruning. The default is 2 GB, and
    /// 0 forces every write onto the cluster, for tests.
    pub fn with_threshold(self, bytes: u64) -> Self {
        Self {
            threshold: bytes,
            ..self
        }
    }
}

impl fmt::Display for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http://{}:{}", self.host, self.port)
    }
}
