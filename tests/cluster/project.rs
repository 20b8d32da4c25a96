//! A dbt project on a cluster, through the command.

use std::path::Path;

use serde_json::Value;

use crate::relay::{Meddling, Relay};
use crate::services::{KEY_ID, SECRET, Services, accrete, s3_server};

/// What a command that must succeed prints, on stdout and then on stderr.
fn ok(folder: &Path, args: &[&str]) -> String {
    let output = accrete(args).current_dir(folder).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "{text}");
    text
}

#[test]
fn a_target_names_its_cluster_and_no_credential_goes_there() {
    let (services, folder) = (Services::start(), tempfile::tempdir().unwrap());
    let (relay, folder) = (
        Relay::to(&services.scheduler.name, Meddling::None),
        folder.path(),
    );
    let (lake, endpoint) = match s3_server() {
        Some(endpoint) => (format!("s3://accrete/{}", uuid::Uuid::new_v4()), endpoint),
        None => ("lake".into(), "http://127.0.0.1:1".into()),
    };
    let profile = format!(
        "shop: {{target: dev, outputs: {{dev: {{type: duckdb, lake: '{lake}', cluster: 'http://{}',
           secrets: [{{type: s3, key_id: {KEY_ID}, secret: {SECRET}, endpoint: '{}', use_ssl: false, url_style: path}}]}}}}}}",
        relay.name,
        endpoint.trim_start_matches("http://"),
    );
    std::fs::create_dir(folder.join("models")).unwrap();
    for (file, text) in [
        (
            "dbt_project.yml",
            "name: shop\nprofile: shop\nmodels: {+materialized: table, +refresh_mode: full}",
        ),
        ("profiles.yml", &profile),
        ("models/a.sql", "from range(100) t(id)"),
        (
            "models/b.sql",
            "select sum(id) as total from {{ ref('a') }}",
        ),
    ] {
        std::fs::write(folder.join(file), text).unwrap();
    }
    let tasks = || {
        let results = std::fs::read(folder.join("target/run_results.json")).unwrap();
        serde_json::from_slice::<Value>(&results).unwrap()["results"][1]["adapter_response"]["cluster_tasks"].clone()
    };

    ok(folder, &["build"]);
    assert_eq!((tasks(), relay.seen()), (Value::Null, String::new()));
    assert!(ok(folder, &["explain", "b"]).contains("Runs        in this process"));
    let told = ok(folder, &["explain", "b", "--cluster-threshold", "0"]);
    assert!(
        told.contains(&format!(
            "Runs        on the cluster at http://{}",
            relay.name
        )),
        "{told}"
    );
    ok(
        folder,
        &["build", "--cluster-threshold", "0", "--cluster", "none"],
    );
    assert_eq!(relay.seen(), "");

    assert!(ok(folder, &["build", "--cluster-threshold", "0"]).contains(" executor"));
    assert!(tasks().is_object());
    assert!(ok(folder, &["query", "from b"]).contains("4950"));
    let seen = relay.seen();
    assert!(seen.contains("/main/a/part-"));
    assert!(!seen.contains(SECRET) && !seen.contains(KEY_ID));
}
