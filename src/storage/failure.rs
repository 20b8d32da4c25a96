//! Turns a failed request into a message that names the place, the cause and the way out.
//!
//! `object_store` quotes the whole answer, in which S3 repeats the key's id and the session token.
//! It keeps the status and body private, so they are read from that text.

use std::error::Error as _;

use object_store::Error;
use object_store::client::HttpError;
use object_store::path::Path;

use super::address::Address;

/// In the text of an error, these tell that it came from asking for credentials.
const TOKEN_REQUESTS: [&str; 6] = [
    "/latest/api/token",
    "/latest/meta-data/",
    "169.254.170.",
    "://sts.",
    "token request",
    "'az account get-access-token'",
];

#[derive(Clone, Copy)]
pub(super) enum Service {
    S3,
    Gcs,
    Azure,
}

impl Service {
    fn name(self) -> &'static str {
        match self {
            Self::S3 => "S3",
            Self::Gcs => "GCS",
            Self::Azure => "Azure",
        }
    }

    fn prefix(self) -> &'static str {
        match self {
            Self::S3 => "AWS",
            Self::Gcs => "GOOGLE",
            Self::Azure => "AZURE",
        }
    }

    fn login(self) -> &'static str {
        match self {
            Self::S3 => "the options of Stores, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            Self::Gcs => "the options of Stores, or GOOGLE_APPLICATION_CREDENTIALS",
            Self::Azure => "the options of Stores, or AZURE_STORAGE_ACCOUNT_KEY",
        }
    }
}

/// Rewords the errors of one bucket's client.
pub(super) struct Failures {
    service: Service,
    pub root: String,
    endpoint: Option<String>,
    hidden: Vec<String>,
}

impl Failures {
    pub fn new(
        service: Service,
        address: &Address,
        endpoint: Option<&str>,
        mut secrets: Vec<String>,
        hidden: &[String],
    ) -> Self {
        secrets.extend_from_slice(hidden);
        secrets.retain(|secret| !["", "true", "false"].contains(&secret.as_str()));
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Self {
            service,
            root: address.root.clone(),
            endpoint: endpoint.map(str::to_owned),
            hidden: secrets,
        }
    }

    /// Why no client could be built.
    pub fn of_settings(&self, error: &Error) -> String {
        // A parser's message may quote the key.
        let cause = match error.to_string().contains("Unable to decode") {
            true => "the key is not a valid one".into(),
            false => self.hide(&root_cause(error)),
        };
        let login = self.service.login();
        format!("the settings for this store cannot work ({cause}); check {login}")
    }

    /// `error` with a clearer message. It keeps its variant, which callers match on.
    pub fn of_request(&self, path: Option<&Path>, error: Error) -> Error {
        let path = format!("{}/{}", self.root, path.map_or("", Path::as_ref));
        let text = error.to_string();
        let status = between(&text, "status code: ", ":");
        let code = between(&text, "<Code>", "</Code>");
        let message = between(&text, "<Message>", "</Message>").and_then(|it| it.lines().next());
        let detail = self.hide(&match (status, code, message) {
            (Some(_), Some(code), Some(message)) => format!("{code}: {message}"),
            (Some(status), ..) => status.to_owned(),
            _ => root_cause(&error),
        });
        let store = self.hide(self.endpoint.as_deref().unwrap_or(self.service.name()));
        let (login, prefix) = (self.service.login(), self.service.prefix());
        let is_transport = std::iter::successors(error.source(), |cause| (*cause).source())
            .any(|cause| cause.is::<HttpError>());
        let cause = match (status.and_then(|it| it.get(..3)), &error) {
            (_, Error::Generic { .. }) if TOKEN_REQUESTS.iter().any(|it| text.contains(it)) => {
                format!(
                    "no credentials could be had ({detail}); set {login}, or for a public bucket {prefix}_SKIP_SIGNATURE=true"
                )
            }
            // As "not found", this would pass for a table that is yet to be built.
            _ if matches!(code, Some("NoSuchBucket" | "ContainerNotFound")) => {
                format!("{store} has no such bucket; check its name, or create it")
            }
            (Some("401" | "403"), _) | (_, Error::PermissionDenied { .. }) => {
                let cause =
                    format!("access is denied ({detail}); check {login}, and what they may do");
                let source = cause.into();
                return Error::PermissionDenied { path, source };
            }
            (_, Error::NotFound { .. }) => {
                let source = detail.into();
                return Error::NotFound { path, source };
            }
            (_, Error::AlreadyExists { .. }) => {
                let source = detail.into();
                return Error::AlreadyExists { path, source };
            }
            (_, Error::Precondition { .. }) => {
                let source = detail.into();
                return Error::Precondition { path, source };
            }
            (_, Error::NotModified { .. }) => {
                let source = detail.into();
                return Error::NotModified { path, source };
            }
            _ if text.contains("redirect without LOCATION") => {
                "the bucket lies in another region; set the secret's `region`, or AWS_REGION".into()
            }
            (None, _) if is_transport => format!(
                "no answer from {store} ({detail}); check the endpoint and the network, or on a slow one raise {prefix}_TIMEOUT"
            ),
            _ => format!("the request to {store} failed ({detail})"),
        };
        Error::Generic {
            store: self.service.name(),
            source: format!("{path}: {cause}").into(),
        }
    }

    fn hide(&self, text: &str) -> String {
        (self.hidden.iter()).fold(text.to_owned(), |text, secret| {
            text.replace(secret, "*****")
        })
    }
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> Option<&'a str> {
    Some(text.split_once(start)?.1.split_once(end)?.0)
}

fn root_cause(error: &Error) -> String {
    let first: &dyn std::error::Error = error;
    let causes = std::iter::successors(Some(first), |cause| (*cause).source());
    causes.last().unwrap_or(first).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_metadata_service_means_that_there_are_no_credentials() {
        let address = Address::parse("s3://b").unwrap().unwrap();
        let failures = Failures::new(Service::S3, &address, None, Vec::new(), &[]);
        let error = Error::Generic {
            store: "S3",
            source: "Error performing PUT http://host/latest/api/token in 9s - HTTP error".into(),
        };
        let message = failures.of_request(Some(&"a".into()), error).to_string();
        assert!(message.contains("s3://b/a: no credentials"), "{message}");
        assert!(message.contains("AWS_SKIP_SIGNATURE"));
    }
}
