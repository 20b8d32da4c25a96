//! Masks secrets in text. An error must do so before it cuts a quotation short, since half a secret
//! can no longer be recognized.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};

/// Starts the name of each environment variable that holds a secret.
pub(crate) const SECRET_PREFIX: &str = "DBT_ENV_SECRET";
/// Stands in a secret's place, as in dbt.
pub(crate) const MASK: &str = "*****";

/// The values of the secret variables, the longest first, since one may hold another.
pub(crate) static SECRETS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let secrets =
        std::env::vars_os().filter(|(name, _)| is_secret_variable(&name.to_string_lossy()));
    let values = secrets.map(|(_, value)| value.to_string_lossy().trim().to_owned());
    let mut values: Vec<_> = values.filter(|value| !value.is_empty()).collect();
    values.sort_by_key(|value| std::cmp::Reverse(value.len()));
    values
});

/// `scheme://login@`. A quote ends a URL in SQL, unless it stands within a word. A password may
/// hold a slash, as AWS's keys do, unless what precedes that is a port.
static LOGIN: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(
        r#"(?x)
        (?<scheme>[a-zA-Z0-9]*)://
        (?<login>
            (?:[^/\s'"]|'+[a-zA-Z0-9])*
          | [^/\s'":@]*:[0-9]*(?:[^0-9/\s'"@][^\s'"@]*)
          | [^/\s'":@]+:/[^\s'"@]*
        )@"#,
    )
    .ok()
});

/// The values of a signed URL's parameters, and the password of a connection string. Braces are
/// left, for a URL that is shown with its Jinja, and so is mere punctuation, as in `like '%?key=%'`.
static PARAMETER: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(
        r#"(?x)
        ([?&](?:amp;)?(?i-u:[\w-]*(?:token|key|key_?id|accessid|sig|signature|secret|password|passwd|pwd|credential|auth))=)
        [^&\s{}<>'"\\]* [^[:punct:]\s] [^&\s{}<>'"\\]*
        | ((?:(?:host|dbname)=[^'"\n]*\ password|AccountKey|SharedAccessSignature)=)[^;\s{}<>'"\\]+"#,
    )
    .ok()
});

/// Whether the environment variable `name` holds a secret. Windows ignores the case of names.
pub(crate) fn is_secret_variable(name: &str) -> bool {
    name.to_uppercase().starts_with(SECRET_PREFIX)
}

/// `text` without the values of `DBT_ENV_SECRET*` variables, and without the logins and tokens of URLs.
pub(crate) fn without_secrets(text: &str) -> String {
    let masked = (SECRETS.iter()).fold(text.to_owned(), |text, value| text.replace(value, MASK));
    without_credentials(&masked).into_owned()
}

/// `text` without the logins and tokens of URLs.
pub(crate) fn without_credentials(text: &str) -> Cow<'_, str> {
    // With these checks, most runs never build the patterns.
    let has_login = text.contains('@') && text.contains("://");
    let has_parameter = text.contains('=')
        && ["?", " password=", "AccountKey=", "SharedAccessSignature="]
            .iter()
            .any(|mark| text.contains(mark));
    let mut text = Cow::Borrowed(text);
    if has_login {
        let Some(pattern) = &*LOGIN else {
            return MASK.into();
        };
        text = pattern
            .replace_all(&text, without_login)
            .into_owned()
            .into();
    }
    if has_parameter {
        let Some(pattern) = &*PARAMETER else {
            return MASK.into();
        };
        text = pattern.replace_all(&text, "$1$2").into_owned().into();
    }
    text
}

fn without_login(found: &Captures) -> String {
    let (scheme, login) = (&found["scheme"], &found["login"]);
    // A login with no password is no secret in `ssh://git@host` or `abfss://container@account`.
    let may_be_token = ["http", "https", "s3", "s3a", "s3n", "gs", "gcs"]
        .iter()
        .any(|it| scheme.eq_ignore_ascii_case(it));
    let is_secret = (may_be_token || login.contains(':')) && !scheme.eq_ignore_ascii_case("file");
    match is_secret && !login.contains("{{") {
        true => format!("{scheme}://"),
        false => found[0].to_owned(),
    }
}
