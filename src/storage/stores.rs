//! Which client serves which URL.

use std::collections::HashMap;
use std::fmt;
use std::path::Path as FsPath;
use std::sync::Arc;

use object_store::ObjectStore;
use object_store::aws::AmazonS3ConfigKey;
use object_store::azure::AzureConfigKey;
use object_store::gcp::GoogleConfigKey;
use object_store::path::Path;
use parking_lot::Mutex;

use super::address::{Address, canonical};
use super::location::Bucket;
use super::{Client, Location};
use crate::error::{Error, Result};

/// How to reach the object stores that lakes and source files lie on.
///
/// By default `s3://`, `gs://` and `az://` URLs are reached as `object_store`'s environment
/// variables say. Options given here override those, for the URLs that start with their `scope`. The
/// longest scope wins, and of equal ones the first. Clones share one client for each bucket.
///
/// ```
/// use accrete::object_store::aws::AmazonS3ConfigKey::{AccessKeyId, Endpoint, SecretAccessKey};
/// use accrete::{Engine, Stores};
///
/// let stores = Stores::default().with_s3(
///     "s3://analytics",
///     [(Endpoint, "http://127.0.0.1:9000"), (AccessKeyId, "id"), (SecretAccessKey, "secret")],
/// );
/// let engine = Engine::open_with("s3://analytics/lake", stores)?;
/// # Ok::<(), accrete::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Stores {
    scoped: Vec<(String, Client)>,
    /// Text to keep out of errors, beside the credentials.
    hidden: Vec<String>,
    buckets: Arc<Mutex<HashMap<BucketKey, Arc<Bucket>>>>,
}

/// The position of the scope that applies, and the bucket's URL.
type BucketKey = (Option<usize>, String);

impl fmt::Debug for Stores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stores").finish_non_exhaustive()
    }
}

impl Stores {
    /// Reaches the URLs that start with `scope` through S3's protocol.
    pub fn with_s3(
        self,
        scope: &str,
        options: impl IntoIterator<Item = (AmazonS3ConfigKey, impl Into<String>)>,
    ) -> Self {
        self.with(scope, Client::S3(owned(options)))
    }

    /// Reaches the URLs that start with `scope` as Google Cloud Storage.
    pub fn with_gcs(
        self,
        scope: &str,
        options: impl IntoIterator<Item = (GoogleConfigKey, impl Into<String>)>,
    ) -> Self {
        self.with(scope, Client::Gcs(owned(options)))
    }

    /// Reaches the URLs that start with `scope` as Azure Blob Storage.
    pub fn with_azure(
        self,
        scope: &str,
        options: impl IntoIterator<Item = (AzureConfigKey, impl Into<String>)>,
    ) -> Self {
        self.with(scope, Client::Azure(owned(options)))
    }

    /// Serves `bucket`, a URL of any scheme such as `memory://raw`, from a store of your own.
    pub fn with_store(self, bucket: &str, store: Arc<dyn ObjectStore>) -> Self {
        let scope = format!("{}/", bucket.trim_end_matches('/'));
        self.with(&scope, Client::Own(store))
    }

    pub(crate) fn with(mut self, scope: &str, client: Client) -> Self {
        self.scoped.push((canonical(scope), client));
        self.buckets = Arc::default();
        self
    }

    pub(crate) fn hiding(self, hidden: Vec<String>) -> Self {
        Self { hidden, ..self }
    }

    /// The place that a URL or path names. A relative path starts at `base`. Makes no request.
    pub(crate) fn locate(&self, text: &str, base: &FsPath) -> Result<Location> {
        let Some(address) = Address::parse(text)? else {
            return Location::on_disk(text, base);
        };
        // With the slash, `s3://b/raw` is within the scope `s3://b/raw/`.
        let url = format!("{}/", canonical(text));
        let scopes = self.scoped.iter().map(|(scope, _)| scope).enumerate();
        let position = (scopes.filter(|(_, scope)| url.starts_with(*scope)))
            .rev()
            .max_by_key(|(_, scope)| scope.len())
            .map(|(position, _)| position);
        let key = (position, address.root.clone());
        let mut buckets = self.buckets.lock();
        let bucket = match buckets.get(&key) {
            Some(bucket) => bucket.clone(),
            None => {
                let client = match position {
                    Some(position) => self.scoped[position].1.clone(),
                    None => Client::of_scheme(&address.scheme)?,
                };
                let bucket = client.connect(&address, &self.hidden);
                let bucket = bucket.map_err(|cause| Error::file(&address.root, cause))?;
                buckets.entry(key).or_insert(Arc::new(bucket)).clone()
            }
        };
        let path = Path::parse(address.path).map_err(|cause| Error::file(text, cause))?;
        Ok(Location::in_bucket(bucket, path))
    }

    /// Refuses a URL that holds credentials, so that `text` can be shown afterwards. Tells whether it is a URL.
    pub(crate) fn check(text: &str) -> Result<bool> {
        Ok(Address::parse(text)?.is_some())
    }

    /// The place of a lake, which may be written only if its store honours conditional puts.
    pub(crate) fn lake(&self, text: &str, base: &FsPath) -> Result<Location> {
        if Self::check(text)? && text.contains('?') {
            return Err(Error::Config(
                "the URL of a lake cannot hold a query; give credentials in the options of Stores, or in environment variables".into(),
            ));
        }
        Ok(self.locate(text, base)?.for_commits())
    }
}

fn owned<K>(options: impl IntoIterator<Item = (K, impl Into<String>)>) -> Vec<(K, String)> {
    let options = options.into_iter();
    options.map(|(key, value)| (key, value.into())).collect()
}

#[cfg(test)]
mod tests {
    use object_store::memory::InMemory;

    use super::*;

    #[test]
    fn the_longest_scope_wins_and_a_bucket_has_one_client() {
        let refusing = |cause: &str| Client::Refused(cause.to_owned());
        let stores = Stores::default()
            .with("s3://", refusing("any"))
            .with("s3a://b/raw/", refusing("first"))
            .with("s3://b/raw/", refusing("second"))
            .with_store("s3://b", Arc::new(InMemory::new()));
        let locate = |url| stores.locate(url, FsPath::new("."));
        assert_eq!(locate("s3://b2").unwrap_err().to_string(), "s3://b2: any");
        assert_eq!(
            locate("s3://b/raw").unwrap_err().to_string(),
            "s3://b: first"
        );
        assert_eq!(locate("s3a://b/raw2").unwrap().to_string(), "s3://b/raw2");
        locate("s3://b/other").unwrap();
        assert_eq!(stores.buckets.lock().len(), 1);
    }
}
