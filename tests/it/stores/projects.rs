//! Projects on object stores, configured by dbt-duckdb's profiles and by the environment.

use serde_json::json;

use super::mock::{Mock, error};
use super::{BUCKET, GCS_KEY, KEY_ID, SECRET, s3_server};
use crate::support::{Ran, TestProject};

/// A project whose target has these further `fields`. `HOST` in them stands for that of `endpoint`.
struct Shop {
    project: TestProject,
    endpoint: String,
}

impl Shop {
    fn new(endpoint: &str, fields: &str) -> Self {
        let shop = Self {
            project: TestProject::new(&[("dbt_project.yml", "name: shop\nprofile: shop\n")]),
            endpoint: endpoint.to_owned(),
        };
        shop.configure(fields);
        shop
    }

    fn configure(&self, fields: &str) {
        let fields = fields.replace("HOST", self.endpoint.trim_start_matches("http://"));
        let target = format!("{{type: duckdb, path: shop.duckdb, {fields}}}");
        let profile = format!("shop: {{target: dev, outputs: {{dev: {target}}}}}");
        self.project.write("profiles.yml", profile);
    }

    /// Runs with `env`, and none of the developer's own cloud settings. Whatever the profile fails
    /// to set, there are credentials, and requests go to `endpoint`.
    fn run(&self, args: &[&str], env: &[(&str, &str)]) -> Ran {
        let mut command = self.project.command(args);
        for (name, _) in std::env::vars_os() {
            let is_cloud = |prefix: &&str| name.to_string_lossy().starts_with(prefix);
            if ["AWS_", "GOOGLE_", "AZURE_", "SERVICE_ACCOUNT"]
                .iter()
                .any(is_cloud)
            {
                command.env_remove(name);
            }
        }
        let nowhere = format!("{}/unconfigured", self.endpoint);
        let fallbacks = [
            "AWS_ENDPOINT",
            "AWS_METADATA_ENDPOINT",
            "GOOGLE_BASE_URL",
            "AZURE_ENDPOINT",
            "IDENTITY_ENDPOINT",
        ];
        command.envs(fallbacks.map(|name| (name, &nowhere)));
        command.envs([
            ("AWS_ACCESS_KEY_ID", "env"),
            ("AWS_SECRET_ACCESS_KEY", "env-secret"),
            ("GOOGLE_SERVICE_ACCOUNT_KEY", GCS_KEY),
            ("AZURE_STORAGE_ACCOUNT_NAME", "env"),
            ("AZURE_STORAGE_ACCOUNT_KEY", "a2V5"),
        ]);
        Ran::of(command.envs(env.iter().copied()))
    }

    fn query(&self, sql: &str, env: &[(&str, &str)]) -> Ran {
        self.run(&["query", sql, "--output", "csv"], env)
    }
}

fn build_and_read_back(endpoint: &str) {
    let root = format!("s3://{BUCKET}/{}", uuid::Uuid::new_v4());
    let shop = Shop::new(
        endpoint,
        &format!(
            "lake: '{root}/lake', external_root: '{root}/out', extensions: [httpfs], secrets: [{{
                type: s3, region: us-east-1, endpoint: 'HOST', url_style: path, use_ssl: false,
                key_id: \"{{{{ env_var('KEY_ID') }}}}\", secret: \"{{{{ env_var('DBT_ENV_SECRET_KEY') }}}}\"}}]"
        )
        .replace('\n', " "),
    );
    let sources = format!(
        "sources: [{{name: raw, tables: [{{name: orders, config: {{meta: {{external_location: '{root}/raw/*.csv'}}}}}}]}}]"
    );
    shop.project.write("models/sources.yml", sources);
    shop.project.write(
        "models/orders.sql",
        "{{ config(materialized='incremental', incremental_strategy='merge', unique_key='id') }} from {{ source('raw', 'orders') }}
         {% if is_incremental() %} where day > (select max(day) from {{ this }}) {% endif %}",
    );
    let report = "{{ config(materialized='external') }} from {{ ref('orders') }}";
    shop.project.write("models/report.sql", report);
    let theirs = format!("{endpoint}/theirs");
    // The environment's token and endpoint belong to other credentials.
    let env = [
        ("KEY_ID", KEY_ID),
        ("DBT_ENV_SECRET_KEY", SECRET),
        ("AWS_SESSION_TOKEN", "theirs"),
        ("AWS_ENDPOINT_URL_S3", theirs.as_str()),
    ];
    let mut shown = String::new();
    for (day, rows) in [(1, "(1, 1), (2, 1)"), (2, "(2, 2), (3, 2)")] {
        let copy = format!("copy (from (values {rows}) t(id, day)) to '{root}/raw/{day}.csv'");
        let land = format!("{{% macro land() %}}{{% do run_query(\"{copy}\") %}}{{% endmacro %}}");
        shop.project.write("macros/land.sql", land);
        shop.run(&["run-operation", "land"], &env).exits(0);
        shown += &shop.run(&["build", "--debug"], &env).exits(0).stderr;
    }
    let figures = &shop.project.result("orders")["adapter_response"];
    assert_eq!(
        json!([figures["rows_inserted"], figures["rows_updated"]]),
        json!([1, 1])
    );
    let read = shop.query(
        &format!("from '{root}/out/report.parquet' order by id"),
        &env,
    );
    assert_eq!(read.exits(0).stdout, "id,day\n1,1\n2,2\n3,2\n");
    assert!(!shop.project.root().join("lake").exists());

    shown += &shop.run(&["debug"], &env).exits(0).stdout;
    assert!(shown.contains(&format!("{root}/lake")));
    let files = walkdir::WalkDir::new(shop.project.root().join("target")).into_iter();
    shown.extend(files.filter_map(|file| std::fs::read_to_string(file.unwrap().path()).ok()));
    assert!(!shown.contains(SECRET) && !shown.contains(KEY_ID));

    if s3_server().is_some_and(|server| server == endpoint) {
        let reader = [
            ("KEY_ID", "reader-key-id"),
            ("DBT_ENV_SECRET_KEY", "reader-secret"),
        ];
        let count = shop.query("select count(*) as n from orders", &reader);
        assert_eq!(count.exits(0).stdout, "n\n3\n");
        let refused = shop.run(&["run", "--full-refresh"], &reader);
        refused.exits(1).says(&[&root, "denied"]);
    }
}

#[test]
fn a_project_runs_on_s3_with_a_dbt_duckdb_secret_that_is_never_shown() {
    let mock = Mock::start();
    build_and_read_back(&mock.endpoint);
    let stored = mock
        .state
        .lock()
        .files
        .values()
        .flatten()
        .copied()
        .collect::<Vec<_>>();
    let stored = String::from_utf8_lossy(&stored);
    assert!(!stored.contains(SECRET) && !stored.contains(KEY_ID));
    assert!(!format!("{:?}", mock.requests()).contains("theirs"));
    s3_server().inspect(|endpoint| build_and_read_back(endpoint));
}

#[test]
fn each_way_to_configure_a_store_reaches_it_as_that_login() {
    let mock = Mock::start();
    mock.put("b/a.csv", "id\n1\n");
    let shop = Shop::new(&mock.endpoint, "");
    let credentials = "[default]\naws_access_key_id = usual\naws_secret_access_key = s\n\n[work]\naws_access_key_id=work\naws_secret_access_key=s\n";
    shop.project.write("../.aws/credentials", credentials);
    shop.project
        .write("../.aws/config", "[profile work]\nregion = eu-north-1\n");
    let at = "endpoint: 'HOST', use_ssl: false";
    let key = "key_id: me, secret: s";
    let endpoint = mock.endpoint.as_str();
    let aws = [("AWS_ENDPOINT", endpoint)];
    let azure = [("AZURE_ENDPOINT", endpoint)];
    let none = &[][..];
    // The scheme, the target's fields, the environment, and what each request then carries.
    let cases = [
        ("s3", String::new(), &aws[..], "Credential=env/"),
        ("az", String::new(), &azure[..], "SharedKey env:"),
        ("gs", String::new(), &[("GOOGLE_BASE_URL", endpoint)][..], "unsigned"),
        ("s3", format!("secrets: [{{type: s3, {at}, {key}, session_token: t0ken}}]"), &aws[..], "t0ken"),
        ("s3", format!("secrets: [{{type: s3, {at}}}]"), none, "Credential=env/"),
        ("s3", "filesystems: [{fs: s3, anon: true, endpoint_url: 'http://HOST'}]".into(), none, "unsigned"),
        ("s3", format!("secrets: [{{type: s3, {at}, provider: credential_chain, chain: 'config;env'}}]"), none, "Credential=usual/"),
        ("s3", "use_credential_provider: aws".into(), &aws[..], "Credential=env/"),
        ("s3", format!("secrets: [{{type: s3, {at}, provider: credential_chain, profile: work}}]"), &aws[..], "/eu-north-1/"),
        ("s3", format!("secrets: [{{type: s3, odd: 1}}, {{TYPE: S3, {at}, {key}, scope: [s3://a, s3://b]}}]"), none, "Credential=me/"),
        ("s3", "settings: {s3_endpoint: 'HOST', s3_use_ssl: false, s3_access_key_id: old, s3_secret_access_key: s}".into(), none, "Credential=old/"),
        ("s3", "filesystems: [{fs: s3, anon: false, key: fs, secret: s, client_kwargs: {endpoint_url: 'http://HOST'}}]".into(), none, "Credential=fs/"),
        ("r2", format!("secrets: [{{type: r2, account_id: a, {at}, {key}}}]"), none, "/auto/"),
        ("gs", format!("secrets: [{{type: gcs, {at}, {key}}}]"), none, "Credential=me/"),
        ("gcs", "filesystems: [{fs: gcs, project: p, token: anon, endpoint_url: 'http://HOST'}]".into(), none, "unsigned"),
        ("az", "secrets: [{type: azure, connection_string: 'AccountName=me;AccountKey=a2V5;BlobEndpoint=http://HOST;'}]".into(), &azure[..], "SharedKey me:"),
        ("abfss", "settings: {azure_storage_connection_string: 'BlobEndpoint=http://HOST;SharedAccessSignature=sv=1&sig=s1gn'}".into(), &azure[..], "s1gn"),
        ("az", "secrets: [{type: azure, provider: access_token, access_token: t, account_name: me, endpoint: 'http://HOST'}]".into(), none, "Bearer t"),
    ];
    for (scheme, fields, env, sign) in cases {
        shop.configure(&fields);
        let read = shop.query(&format!("from '{scheme}://b/a.csv'"), env);
        assert_eq!(read.stdout, "id\n1\n", "{fields}: {}", read.stderr);
        for request in mock.requests() {
            let is_signed = request.headers.contains_key("authorization");
            let carries = format!("{request:?} {}", if is_signed { "" } else { "unsigned" });
            assert!(carries.contains(sign), "{fields}: {carries}");
        }
    }
}

#[test]
fn settings_that_cannot_be_honoured_fail_only_the_runs_that_need_them() {
    let mock = Mock::start();
    let shop = Shop::new(&mock.endpoint, "");
    shop.project
        .write("../.aws/config", "[default]\nrole_arn = hunter2\n");
    for (fields, named) in [
        (
            "secrets: [{type: s3, assume_role_arn: hunter2}]",
            "`assume_role_arn`",
        ),
        ("secrets: [{type: s3, provider: hunter2}]", "`provider`"),
        (
            "secrets: [{type: s3, provider: credential_chain, chain: sso}]",
            "`chain`",
        ),
        (
            "secrets: [{type: s3, provider: credential_chain, chain: config}]",
            "`role_arn`",
        ),
        (
            "secrets: [{type: s3, key_id: a, secret: 'hunter2{{'}]",
            "`secret`",
        ),
        (
            "secrets: [{type: s3, endpoint: 'me:hunter2@HOST'}]",
            "endpoint",
        ),
        (
            "filesystems: [{fs: s3, anon: true, config_kwargs: {proxies: hunter2}}]",
            "`config_kwargs`",
        ),
        ("secrets: {type: s3, secret: hunter2}", "list of mappings"),
        (
            "secrets: [{type: s3, endpoint: \"{{ env_var('UNSET') }}\"}]",
            "UNSET",
        ),
    ] {
        shop.configure(fields);
        let refused = shop.query("from 's3://b/a.csv'", &[]).exits(1);
        assert!(!refused.says(&["s3://b", named]).stderr.contains("hunter2"));
    }
    shop.query("select 1", &[]).exits(0);
    for lake in ["s3://id:hunter2@b/lake", "az://c/lake?se=hunter2", "s3://"] {
        let refused = shop
            .run(&["debug", "--lake", lake], &[])
            .exits(2)
            .says(&["URL"]);
        assert!(!(refused.stderr + &refused.stdout).contains("hunter2"));
    }
    assert!(mock.requests().is_empty());
}

#[test]
fn a_refused_login_is_named_and_a_secret_endpoint_is_not() {
    let mock = Mock::start();
    mock.fault(|_| error(400, "Nothing"));
    let shop = Shop::new(
        &mock.endpoint,
        "secrets: [{type: azure, provider: service_principal, tenant_id: t, client_id: c, client_secret: hunter2}]",
    );
    let env = [
        ("ACCRETE_LAKE", "az://c/lake"),
        ("AZURE_AUTHORITY_HOST", mock.endpoint.as_str()),
    ];
    let words = ["az://c/lake", "no credentials", "AZURE_STORAGE_ACCOUNT_KEY"];
    let failed = shop.query("from t", &env).exits(1).says(&words);
    assert!(!failed.stderr.contains("hunter2"));

    shop.configure(
        "secrets: [{type: s3, use_ssl: false, endpoint: \"{{ env_var('DBT_ENV_SECRET_AT') }}\"}]",
    );
    let host = mock.endpoint.trim_start_matches("http://");
    let failed = shop.query("from 's3://b/*.csv'", &[("DBT_ENV_SECRET_AT", host)]);
    assert!(!failed.exits(1).says(&["Nothing"]).stderr.contains(host));
}
