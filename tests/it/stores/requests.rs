//! What is asked of an object store, and what is said when it fails.

use std::sync::Arc;

use accrete::object_store::aws::AmazonS3ConfigKey as S3Key;
use accrete::object_store::azure::AzureConfigKey as AzureKey;
use accrete::object_store::gcp::GoogleConfigKey as GcsKey;
use accrete::strategy::Merge;
use accrete::{Engine, Meter, Model, Stores};

use super::mock::{Mock, error};
use super::{GCS_KEY, KEY_ID, SECRET, ids, s3_options};
use crate::lake::lines;

async fn rows(engine: &Engine, query: &str) -> Vec<String> {
    lines(engine.query(query).await.unwrap()).await
}

/// The message with which `sql` fails, which holds each of `words` and no credential.
async fn refusal(engine: &Engine, sql: &str, words: &[&str]) {
    let error = engine.execute(sql).await.unwrap_err();
    let message = error.to_string();
    assert!(words.iter().all(|it| message.contains(it)), "{message}");
    let shown = format!("{message} {error:?} {engine:?}");
    assert!(
        ![KEY_ID, SECRET, "hunter2"]
            .iter()
            .any(|it| shown.contains(it)),
        "{shown}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn listings_start_at_the_fixed_part_of_a_glob() {
    let mock = Mock::start();
    for day in 0..20 {
        mock.put(&format!("b/raw/day-{day:02}.csv"), "id\n1\n");
        mock.put(&format!("b/tree/{day}/a.csv"), "id\n1\n");
    }
    let engine = mock.engine();
    // The mock's pages hold four names.
    for (glob, count, prefix, pages) in [
        ("raw/day-1*.csv", "10", "raw/day-1", 3),
        ("tree/**/a.csv", "20", "tree/", 5),
        ("ra?/day-07.csv", "1", "ra", 1),
    ] {
        let query = format!("select count(*) from 's3://b/{glob}'");
        assert_eq!(rows(&engine, &query).await, [count]);
        let requests = mock.requests();
        let listed = requests.iter().filter_map(|it| it.query.get("prefix"));
        assert_eq!(listed.collect::<Vec<_>>(), vec![prefix; pages]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_markers_of_folders_are_no_files() {
    let mock = Mock::start();
    let engine = mock.engine();
    let copy = "copy (select 1 as id) to 's3://b/raw/t.parquet/part.parquet'";
    engine.execute(copy).await.unwrap();
    for marker in [
        "b/raw/",
        "b/raw/empty/",
        "b/raw/t.parquet/",
        "b/raw/t.parquet",
    ] {
        mock.put(marker, "");
    }
    for path in [
        "",
        "/raw",
        "/raw/**",
        "/raw/t.parquet",
        "/raw/t.parquet/*",
        "/raw/*/*",
    ] {
        let query = format!("from read_parquet('s3://b{path}')");
        assert_eq!(rows(&engine, &query).await, ["1"], "{path}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn near_ranges_are_one_request_and_the_meter_counts_what_travels() {
    let mock = Mock::start();
    let engine = mock.engine();
    let columns = "range as a, md5(range::varchar) as b, range * 3 as c";
    let copy = format!("copy (select {columns} from range(9000)) to 's3://b/f.parquet'");
    engine.execute(&copy).await.unwrap();
    mock.requests();
    let meter = Arc::<Meter>::default();
    let query = "select sum(a + c) from 's3://b/f.parquet'";
    let found = lines(engine.query_with(query, &meter).await.unwrap()).await;
    assert_eq!(found, ["161982000"]);
    let requests = mock.requests();
    let lengths = requests.iter().filter_map(|request| {
        let (first, last) = request.headers.get("range")?["bytes=".len()..].split_once('-')?;
        Some(last.parse::<u64>().unwrap() + 1 - first.parse::<u64>().unwrap())
    });
    let lengths: Vec<_> = lengths.collect();
    // Only a request that spans the column in between is so long.
    assert!(lengths.iter().any(|length| *length > 250_000));
    assert_eq!(meter.bytes_read(), lengths.iter().sum::<u64>());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_cut_short_is_named_by_its_url() {
    let mock = Mock::start();
    mock.engine().run(&ids("t", "100", 0)).await.unwrap();
    for (_, file) in (mock.state.lock().files.iter_mut()).filter(|it| it.0.ends_with(".parquet")) {
        file.truncate(100);
    }
    refusal(&mock.engine(), "from t", &["s3://b/lake/lake/main/t/part-"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn failures_name_the_place_and_the_way_out_but_no_credential() {
    let mock = Mock::start();
    let engine = mock.engine();
    let statements = [
        ("from t", "s3://b/lake"),
        ("create table t as select 1 as id", "s3://b/lake"),
        ("from 's3://b/raw/a.csv'", "s3://b/raw"),
        ("from 's3://b/raw/a*.csv'", "s3://b/raw"),
        ("copy (select 1) to 's3://b/out.csv'", "s3://b/out.csv"),
    ];
    // As S3's does, the answer repeats what was sent.
    let denial = format!(
        "<Error><Code>SignatureDoesNotMatch</Code><Message>Not {SECRET}.</Message><AWSAccessKeyId>{KEY_ID}</AWSAccessKeyId></Error>"
    );
    for (answer, words) in [
        (Some((403, denial)), ["denied", "AWS_ACCESS_KEY_ID"]),
        (error(404, "NoSuchBucket"), ["no such bucket", "create it"]),
        (Some((301, String::new())), ["another region", "AWS_REGION"]),
    ] {
        mock.fault(move |_| answer.clone());
        for (sql, place) in statements {
            refusal(&engine, sql, &[place, words[0], words[1]]).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_store_that_gives_no_answer_is_given_up() {
    // It keeps its port, and hangs up on every caller.
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().for_each(drop));
    let stores = Stores::default().with_s3("s3://", s3_options(&endpoint));
    let engine = Engine::open_with("s3://b/lake", stores).unwrap();
    let words = [
        "s3://b/lake",
        "no answer from",
        &endpoint,
        "check the endpoint",
    ];
    refusal(&engine, "from t", &words).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_passing_failure_is_retried() {
    let mock = Mock::start();
    mock.put("b/a.csv", "id\n1\n");
    let mut requests = 0;
    mock.fault(move |_| {
        requests += 1;
        error(503, "SlowDown").filter(|_| requests <= 2)
    });
    assert_eq!(rows(&mock.engine(), "from 's3://b/a.csv'").await, ["1"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upload_whose_part_fails_is_aborted() {
    let mock = Mock::start();
    let (aborted, mut wait) = tokio::sync::mpsc::unbounded_channel();
    mock.fault(move |request| match request.method.as_str() {
        "POST" => Some((200, "<Result><UploadId>7</UploadId></Result>".into())),
        "DELETE" => aborted
            .send(request.query["uploadId"].clone())
            .ok()
            .and(None),
        _ => error(400, "InvalidPart"),
    });
    let copy = "copy (select repeat('x', 100000) || range as x from range(120))
        to 's3://b/big.parquet' (compression uncompressed)";
    refusal(&mock.engine(), copy, &["s3://b/big.parquet", "InvalidPart"]).await;
    let upload = tokio::time::timeout(std::time::Duration::from_secs(60), wait.recv());
    assert_eq!(upload.await.unwrap().unwrap(), "7");
}

#[tokio::test(flavor = "multi_thread")]
async fn urls_that_cannot_work_are_refused_before_any_request() {
    let mock = Mock::start();
    let engine = mock.engine();
    for (url, cause) in [
        ("s3://id:hunter2@b/a.csv", "holds a login"),
        ("s3://b/a.csv?s3_secret_access_key=hunter2", "a query"),
        ("s3://b*/a.csv", "bucket's name"),
        ("s3://b/raw/../a.csv", ".."),
        ("https://id:hunter2@b/a.csv", "holds a login"),
        (
            "ftp://b/a.csv?hunter2",
            "ftp:// locations are not supported",
        ),
    ] {
        refusal(&engine, &format!("from '{url}'"), &[cause]).await;
    }
    assert!(mock.requests().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lake_on_gcs_commits_with_its_own_condition() {
    let mock = Mock::start();
    let options = [
        (GcsKey::BaseUrl, mock.endpoint.as_str()),
        (GcsKey::ServiceAccountKey, GCS_KEY),
    ];
    let stores = Stores::default().with_gcs("gs://", options);
    let engine = Engine::open_with("gcs://b/lake", stores).unwrap();
    let merge = |range, v| -> Model { ids("t", range, v).incremental(Merge::new("id")) };
    engine.run(&merge("0, 10", 0)).await.unwrap();
    engine.run(&merge("9, 11", 1)).await.unwrap();
    let totals = "select count(*), sum(v) from 'gs://b/lake/lake/main/t'";
    assert_eq!(rows(&engine, totals).await, ["11|2"]);
    let mut commits = mock.requests();
    commits.retain(|it| it.method == "PUT" && it.path.contains("_delta_log"));
    let conditions = commits
        .iter()
        .map(|it| &it.headers["x-goog-if-generation-match"]);
    assert_eq!(conditions.collect::<Vec<_>>(), ["0", "0"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn each_scope_has_its_own_service_and_credentials() {
    let mock = Mock::start();
    mock.put("b/a.csv", "id\n1\n");
    mock.put("b/private/a.csv", "id\n2\n");
    mock.put("c/a.csv", "id\n3\n");
    let private = s3_options(&mock.endpoint)
        .into_iter()
        .chain([(S3Key::AccessKeyId, "other")]);
    let azure = [
        (AzureKey::Endpoint, mock.endpoint.as_str()),
        (AzureKey::AccountName, "me"),
        (AzureKey::SasKey, "sv=1&sig=hunter2"),
    ];
    let stores = Stores::default()
        .with_s3("s3://", s3_options(&mock.endpoint))
        .with_s3("s3://b/private/", private)
        .with_azure("az://", azure);
    assert!(!format!("{stores:?}").contains(SECRET));
    let engine = Engine::open_with("s3://b/lake", stores).unwrap();
    for (url, id, sign) in [
        ("s3a://b/a.csv", "1", KEY_ID),
        ("s3://b/private/a.csv", "2", "Credential=other/"),
        ("azure://c/a.csv", "3", "hunter2"),
        ("abfss://c@me.dfs.core.windows.net/a.csv", "3", "hunter2"),
        ("az://me.blob.core.windows.net/c/a.csv", "3", "hunter2"),
    ] {
        assert_eq!(rows(&engine, &format!("from '{url}'")).await, [id]);
        assert!(
            mock.requests()
                .iter()
                .all(|it| format!("{it:?}").contains(sign))
        );
    }
    let elsewhere = "from 'abfss://c@you.dfs.core.windows.net/a.csv'";
    refusal(&engine, elsewhere, &["another storage account"]).await;
    mock.fault(|_| error(404, "ContainerNotFound"));
    refusal(
        &engine,
        "from 'az://c/*.csv'",
        &["az://c", "no such bucket"],
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_latest_version_is_found_where_listings_fall_short() {
    let mock = Mock::start();
    let engine = mock.engine();
    let merge = |range| -> Model { ids("t", range, 0).incremental(Merge::new("id")) };
    engine.run(&merge("0, 2")).await.unwrap();
    engine.run(&merge("2, 4")).await.unwrap();
    engine.optimize(&merge("0"), &Arc::default()).await.unwrap();
    engine.run(&merge("4, 6")).await.unwrap();
    mock.put("b/lake/lake/main/t/_accrete/head.json", r#"{"version":1}"#);
    for ignored in ["start-after", "prefix"] {
        mock.fault(move |request| {
            let is_log = (request.query.get("prefix")).is_some_and(|it| it.contains("_delta_log"));
            let nothing = "<ListBucketResult></ListBucketResult>";
            (is_log && request.query.contains_key(ignored)).then(|| (200, nothing.into()))
        });
        assert_eq!(rows(&engine, "select count(*) from t").await, ["6"]);
    }
}
