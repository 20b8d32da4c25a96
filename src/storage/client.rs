//! Builds `object_store`'s clients from options and the environment.

use std::collections::HashMap;
use std::hash::Hash;
use std::str::FromStr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use object_store::ClientConfigKey::{AllowHttp, ProxyUrl};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as S3Key};
use object_store::azure::{AzureConfigKey as AzureKey, MicrosoftAzureBuilder};
use object_store::client::SpawnedReqwestConnector;
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey as GcsKey};
use object_store::{BackoffConfig, ObjectStore, RetryConfig};
use tokio::runtime::Runtime;
use url::Url;

use super::address::{Address, is_name};
use super::failure::{Failures, Service};
use super::location::Bucket;
use super::remote::Remote;
use crate::error::Error;

/// A refused connection fails in a few seconds, and a request that timed out gets one more try.
const RETRIES: RetryConfig = RetryConfig {
    backoff: BackoffConfig {
        init_backoff: Duration::from_millis(200),
        max_backoff: Duration::from_secs(5),
        base: 2.0,
    },
    max_retries: 6,
    retry_timeout: Duration::from_secs(45),
};

/// Connections run on a runtime of their own, since a query's long computations would make them time out.
/// They also outlive the runtime of whichever caller opened them.
static NETWORK: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(4));
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .thread_name("accrete-network")
        .enable_all()
        .build()
});

/// The settings of one store's client. It has no `Debug`, since it holds credentials.
#[derive(Clone)]
pub(crate) enum Client {
    S3(Vec<(S3Key, String)>),
    Gcs(Vec<(GcsKey, String)>),
    Azure(Vec<(AzureKey, String)>),
    Own(Arc<dyn ObjectStore>),
    /// Settings that we cannot honour, and why. They fail only the runs that need them.
    Refused(String),
}

impl Client {
    /// The client for URLs that no scope covers.
    pub(super) fn of_scheme(scheme: &str) -> Result<Self, Error> {
        Ok(match scheme {
            "s3" => Self::S3(Vec::new()),
            "gs" => Self::Gcs(Vec::new()),
            "az" => Self::Azure(Vec::new()),
            "r2" => Self::Refused("r2:// needs a secret of `type: r2` in profiles.yml".into()),
            _ => {
                let scheme = Some(scheme).filter(|it| is_name(it)).unwrap_or("such");
                return Err(Error::unsupported(format!(
                    "{scheme}:// locations are not supported; use s3://, gs://, az:// or a path on a local disk"
                )));
            }
        })
    }

    pub(super) fn connect(self, address: &Address, hidden: &[String]) -> Result<Bucket, String> {
        let env = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        match self {
            Self::S3(given) => s3(s3_options(given, env, address)?, address, hidden),
            Self::Gcs(given) => gcs(gcs_options(given, env)?, address, hidden),
            Self::Azure(given) => azure(azure_options(given, env, address)?, address, hidden),
            Self::Own(store) => Ok(Bucket::new(address.root.clone(), store, None)),
            Self::Refused(cause) => Err(cause),
        }
    }
}

fn s3(options: Options<S3Key>, address: &Address, hidden: &[String]) -> Result<Bucket, String> {
    let secrets = options.values(&S3_LOGIN, S3Key::Client(ProxyUrl));
    let endpoint = options.get(S3Key::Endpoint);
    let failures = Failures::new(Service::S3, address, endpoint, secrets, hidden);
    let builder = (options.0.into_iter()).fold(AmazonS3Builder::new(), |builder, (key, value)| {
        builder.with_config(key, value)
    });
    let store = builder
        .with_bucket_name(address.bucket)
        .with_retry(RETRIES)
        .with_http_connector(connector()?)
        .build();
    let store = store.map_err(|cause| failures.of_settings(&cause))?;
    Ok(Remote::bucket(store, failures))
}

fn gcs(options: Options<GcsKey>, address: &Address, hidden: &[String]) -> Result<Bucket, String> {
    let secrets = options.values(&GCS_LOGIN, GcsKey::Client(ProxyUrl));
    let endpoint = options.get(GcsKey::BaseUrl);
    let failures = Failures::new(Service::Gcs, address, endpoint, secrets, hidden);
    let builder = (options.0.into_iter())
        .fold(GoogleCloudStorageBuilder::new(), |builder, (key, value)| {
            builder.with_config(key, value)
        });
    let store = builder
        .with_bucket_name(address.bucket)
        .with_retry(RETRIES)
        .with_http_connector(connector()?)
        .build();
    let store = store.map_err(|cause| failures.of_settings(&cause))?;
    Ok(Remote::bucket(store, failures))
}

fn azure(
    options: Options<AzureKey>,
    address: &Address,
    hidden: &[String],
) -> Result<Bucket, String> {
    let secrets = options.values(&AZURE_LOGIN, AzureKey::Client(ProxyUrl));
    let endpoint = options.get(AzureKey::Endpoint);
    let failures = Failures::new(Service::Azure, address, endpoint, secrets, hidden);
    let builder = (options.0.into_iter())
        .fold(MicrosoftAzureBuilder::new(), |builder, (key, value)| {
            builder.with_config(key, value)
        });
    let store = builder
        .with_container_name(address.bucket)
        .with_retry(RETRIES)
        .with_http_connector(connector()?)
        .build();
    let store = store.map_err(|cause| failures.of_settings(&cause))?;
    Ok(Remote::bucket(store, failures))
}

fn connector() -> Result<SpawnedReqwestConnector, String> {
    let runtime = NETWORK.as_ref().map_err(ToString::to_string)?;
    Ok(SpawnedReqwestConnector::new(runtime.handle().clone()))
}

const S3_LOGIN: [S3Key; 4] = [
    S3Key::AccessKeyId,
    S3Key::SecretAccessKey,
    S3Key::Token,
    S3Key::SkipSignature,
];

fn s3_options(
    given: Vec<(S3Key, String)>,
    env: impl Iterator<Item = (String, String)>,
    address: &Address,
) -> Result<Options<S3Key>, String> {
    use S3Key::{DefaultRegion, Endpoint, Region, S3Endpoint, VirtualHostedStyleRequest};
    let groups: [&[S3Key]; 3] = [&S3_LOGIN, &[Endpoint, S3Endpoint], &[Region, DefaultRegion]];
    let mut options = Options::new(given, env.filter(|it| it.0.starts_with("AWS_")), &groups)?;
    options.check_names(&[Region, DefaultRegion])?;
    if let Some(endpoint) = options.0.remove(&S3Endpoint) {
        options.0.insert(Endpoint, endpoint);
    }
    options.0.retain(|_, value| !value.is_empty());
    if let Some(endpoint) = options.0.get_mut(&Endpoint) {
        *endpoint = endpoint.replace("{bucket}", address.bucket);
    }
    // `object_store` would send every bucket's requests to the bare endpoint.
    if let Some(mut url) = options.endpoint(Endpoint, S3Key::Client(AllowHttp))?
        && options.is_on(VirtualHostedStyleRequest)
    {
        let (host, bucket) = (url.host_str().unwrap_or_default(), address.bucket);
        if !format!("{host}.").starts_with(&format!("{bucket}.")) {
            url.set_host(Some(&format!("{bucket}.{host}"))).map_err(
                |_| "this endpoint cannot have the bucket in its host; use `url_style: path`",
            )?;
            options.set_url(Endpoint, &url);
        }
    }
    Ok(options)
}

const GCS_LOGIN: [GcsKey; 4] = [
    GcsKey::ServiceAccount,
    GcsKey::ServiceAccountKey,
    GcsKey::ApplicationCredentials,
    GcsKey::SkipSignature,
];

fn gcs_options(
    given: Vec<(GcsKey, String)>,
    env: impl Iterator<Item = (String, String)>,
) -> Result<Options<GcsKey>, String> {
    let env = env.filter(|(name, _)| name.starts_with("GOOGLE_") || name == "SERVICE_ACCOUNT");
    let mut options = Options::new(given, env, &[&GCS_LOGIN])?;
    options.endpoint(GcsKey::BaseUrl, GcsKey::Client(AllowHttp))?;
    Ok(options)
}

const AZURE_LOGIN: [AzureKey; 8] = [
    AzureKey::AccessKey,
    AzureKey::SasKey,
    AzureKey::Token,
    AzureKey::ClientSecret,
    AzureKey::FederatedTokenFile,
    AzureKey::FabricSessionToken,
    AzureKey::UseAzureCli,
    AzureKey::SkipSignature,
];

fn azure_options(
    given: Vec<(AzureKey, String)>,
    env: impl Iterator<Item = (String, String)>,
    address: &Address,
) -> Result<Options<AzureKey>, String> {
    use AzureKey::{AccountName, Endpoint, UseEmulator, UseFabricEndpoint};
    let names_account = given.iter().any(|(key, _)| *key == AccountName);
    let env = env.filter(|(name, _)| name.starts_with("AZURE_") || name == "IDENTITY_ENDPOINT");
    let mut options = Options::new(given, env, &[&AZURE_LOGIN, &[Endpoint, UseEmulator]])?;
    options.check_names(&[AccountName])?;
    let has_endpoint = (options.endpoint(Endpoint, AzureKey::Client(AllowHttp))?).is_some();
    if let Some((account, service)) = address.account {
        let other = options.0.insert(AccountName, account.to_owned());
        if (names_account || has_endpoint) && other.is_some_and(|other| other != account) {
            return Err(
                "the credentials that apply are those of another storage account; give each account's secret a `scope`".into(),
            );
        }
        if service.contains("fabric") {
            options.0.insert(UseFabricEndpoint, true.to_string());
        }
    }
    if options.get(AccountName).is_none() && !options.is_on(UseEmulator) {
        return Err(
            "no storage account is named; set AZURE_STORAGE_ACCOUNT_NAME, or give one to Stores::with_azure".into(),
        );
    }
    Ok(options)
}

/// Options of one service, checked where `object_store` would panic on a bad one.
struct Options<K>(HashMap<K, String>);

impl<K: Copy + Eq + Hash + FromStr + AsRef<str>> Options<K> {
    /// `given` over `env`. If any key of a group is given, the environment supplies none of that
    /// group: its session token does not go with another key, and its endpoint must not win.
    fn new(
        given: Vec<(K, String)>,
        env: impl Iterator<Item = (String, String)>,
        groups: &[&[K]],
    ) -> Result<Self, String> {
        let is_given = |group: &&&[K]| given.iter().any(|(key, _)| group.contains(key));
        let taken: Vec<K> = (groups.iter().filter(is_given))
            .flat_map(|group| group.iter().copied())
            .collect();
        let env = env
            .filter_map(|(name, value)| Some((name.to_lowercase().parse().ok()?, value)))
            .filter(|(key, value)| !taken.contains(key) && !value.trim().is_empty());
        let all = env.chain(given);
        let options: HashMap<K, String> =
            all.map(|(key, value)| (key, value.trim().into())).collect();
        let is_document =
            |value: &str| value.starts_with(['{', '-']) && value.ends_with(['}', '-']);
        for (key, value) in &options {
            if value.contains(char::is_control) && !is_document(value) {
                return Err(format!("`{}` holds a control character", key.as_ref()));
            }
        }
        Ok(Self(options))
    }

    fn get(&self, key: K) -> Option<&str> {
        self.0.get(&key).map(String::as_str)
    }

    fn is_on(&self, key: K) -> bool {
        let words = ["1", "true", "on", "yes", "y"];
        (self.get(key)).is_some_and(|value| words.contains(&value.to_lowercase().as_str()))
    }

    /// The values to mask in errors.
    fn values(&self, login: &[K], proxy: K) -> Vec<String> {
        let keys = login.iter().chain([&proxy]);
        keys.filter_map(|key| self.0.get(key).cloned()).collect()
    }

    /// Checks values that become part of a host.
    fn check_names(&self, keys: &[K]) -> Result<(), String> {
        let is_bad = |key: &&K| self.get(**key).is_some_and(|value| !is_name(value));
        match keys.iter().find(is_bad) {
            Some(key) => Err(format!("`{}` is not a valid name", key.as_ref())),
            None => Ok(()),
        }
    }

    /// The endpoint, if there is one. Whoever writes `http://` in it means to allow that.
    fn endpoint(&mut self, key: K, allow_http: K) -> Result<Option<Url>, String> {
        let Some(text) = self.get(key) else {
            return Ok(None);
        };
        let is_plain = |url: &Url| {
            matches!(url.scheme(), "http" | "https")
                && !url.authority().contains('@')
                && url.query().or(url.fragment()).is_none()
        };
        let url = Url::parse(text).ok().filter(is_plain).ok_or_else(|| {
            let name = key.as_ref();
            format!("`{name}` must be a URL such as https://host:port, with no login or query")
        })?;
        if url.scheme() == "http" {
            self.0.entry(allow_http).or_insert(true.to_string());
        }
        self.set_url(key, &url);
        Ok(Some(url))
    }

    fn set_url(&mut self, key: K, url: &Url) {
        (self.0).insert(key, url.as_str().trim_end_matches('/').to_owned());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn s3(given: &[(S3Key, &str)], env: &[(&str, &str)]) -> Result<Options<S3Key>, String> {
        let given = given.iter().map(|(key, value)| (*key, value.to_string()));
        let env = env.iter().map(|it| (it.0.to_owned(), it.1.to_owned()));
        s3_options(
            given.collect(),
            env,
            &Address::parse("s3://b").unwrap().unwrap(),
        )
    }

    #[test]
    fn given_options_never_mix_with_the_environments_of_their_kind() {
        let env = [
            ("AWS_ENDPOINT_URL_S3", "https://theirs.test"),
            ("AWS_SESSION_TOKEN", "theirs"),
            ("AWS_REGION", "eu-west-1"),
            ("REGION", "elsewhere"),
        ];
        let given = [
            (S3Key::Endpoint, "http://ours.test/"),
            (S3Key::AccessKeyId, "ours\n"),
        ];
        let options = s3(&given, &env).unwrap();
        assert_eq!(options.get(S3Key::Endpoint), Some("http://ours.test"));
        assert_eq!(options.get(S3Key::AccessKeyId), Some("ours"));
        assert_eq!(options.get(S3Key::Region), Some("eu-west-1"));
        assert_eq!(options.get(S3Key::Token), None);
        assert!(options.is_on(S3Key::Client(AllowHttp)));
        let options = s3(&[], &env).unwrap();
        assert_eq!(options.get(S3Key::Endpoint), Some("https://theirs.test"));
    }

    #[test]
    fn an_endpoint_may_name_the_buckets_place_or_be_the_default() {
        let env = [("AWS_ENDPOINT_URL", "https://dev.example")];
        let endpoint = |given| {
            let options = s3(&[(S3Key::Endpoint, given)], &env).unwrap();
            options.get(S3Key::Endpoint).map(str::to_owned)
        };
        assert_eq!(endpoint(""), None);
        let prefixed = endpoint("https://{bucket}.b.example").unwrap();
        assert_eq!(prefixed, "https://b.b.example");
    }

    #[test]
    fn a_virtual_host_names_the_bucket_once() {
        for endpoint in ["https://store.test", "https://b.store.test"] {
            let given = [
                (S3Key::Endpoint, endpoint),
                (S3Key::VirtualHostedStyleRequest, "true"),
            ];
            let options = s3(&given, &[]).unwrap();
            assert_eq!(options.get(S3Key::Endpoint), Some("https://b.store.test"));
        }
    }

    #[test]
    fn values_that_cannot_go_into_a_request_are_refused_unseen() {
        for option in [
            (S3Key::Endpoint, "hunter2:9000"),
            (S3Key::Endpoint, "https://me:hunter2@store.test"),
            (S3Key::Region, "hunter2.test/"),
            (S3Key::Token, "hunter2\nx"),
        ] {
            let cause = s3(&[option], &[]).err().unwrap();
            assert!(cause.contains(option.0.as_ref()) && !cause.contains("hunter2"));
        }
    }
}
