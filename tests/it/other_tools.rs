//! Tables that another tool wrote, or writes too. Its commits are written here as the protocol has them.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use accrete::datafusion::arrow::datatypes::{DataType, Field, Schema};
use accrete::datafusion::arrow::json::ReaderBuilder;
use accrete::datafusion::arrow::json::reader::infer_json_schema_from_iterator;
use accrete::datafusion::parquet::arrow::ArrowWriter;
use accrete::strategy::{Append, Merge, OnSchemaChange};
use accrete::{AsOf, Model, VacuumOptions};
use itertools::Itertools;
use serde_json::{Value, json};

use crate::lake::{Lake, lines};

const KEEP_NOTHING: VacuumOptions = VacuumOptions {
    retain: Some(Duration::ZERO),
    dry_run: false,
};

fn log_file(lake: &Lake, version: u64, kind: &str) -> PathBuf {
    (lake.table_folder("t")).join(format!("_delta_log/{version:020}.{kind}"))
}

fn next_version(lake: &Lake) -> u64 {
    let entries = lake.files("t/_delta_log", "json");
    let number = |file: &PathBuf| file.file_stem()?.to_str()?.parse::<u64>().ok();
    (entries.iter().filter_map(number).max()).map_or(0, |last| last + 1)
}

fn write(file: PathBuf, contents: impl AsRef<[u8]>) {
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, contents).unwrap();
}

/// Commits `actions` to the table `t`.
fn commit(lake: &Lake, actions: &[Value]) {
    write(
        log_file(lake, next_version(lake), "json"),
        actions.iter().join("\n"),
    );
}

/// The actions of one kind in the whole log, oldest first.
fn logged(lake: &Lake, kind: &str) -> Vec<Value> {
    let entries = (0..next_version(lake)).map(|version| lake.log_entry("t", version));
    let text = entries.format("\n").to_string();
    let actions = serde_json::Deserializer::from_str(&text).into_iter::<Value>();
    actions
        .filter_map(|it| it.unwrap().get(kind).cloned())
        .collect()
}

fn last(lake: &Lake, kind: &str) -> Value {
    logged(lake, kind).pop().unwrap()
}

/// The latest metadata, without our note of the model's logic.
fn their_metadata(lake: &Lake) -> Value {
    let mut metadata = last(lake, "metaData");
    let properties = metadata["configuration"].as_object_mut().unwrap();
    properties.shift_remove("accrete.logic");
    metadata
}

/// Has another tool set a property of the table `t`.
pub fn set_property(lake: &Lake, name: &str, value: &str) {
    let mut metadata = last(lake, "metaData");
    metadata["configuration"][name] = value.into();
    commit(lake, &[json!({"metaData": metadata})]);
}

fn column(name: &str, data_type: impl Into<Value>) -> Value {
    json!({"name": name, "type": data_type.into(), "nullable": true, "metadata": {}})
}

fn struct_of(fields: &[Value]) -> Value {
    json!({"type": "struct", "fields": fields})
}

fn metadata(fields: &[Value]) -> Value {
    json!({"metaData": {
        "id": "5fba94ed-9794-4965-ba6e-6ee3c0d22af9", "name": "theirs", "description": "Kept by another team",
        "format": {"provider": "parquet", "options": {}}, "schemaString": struct_of(fields).to_string(),
        "partitionColumns": [], "configuration": {"team": "sales"}, "createdTime": 1,
    }})
}

fn protocol(reader: u32, writer: u32) -> Value {
    json!({"protocol": {"minReaderVersion": reader, "minWriterVersion": writer}})
}

fn with_feature(feature: &str, for_readers: bool) -> Value {
    let mut action = protocol(3, 7);
    action["protocol"]["writerFeatures"] = json!([feature]);
    action["protocol"]["readerFeatures"] = Value::from_iter(for_readers.then_some(feature));
    action
}

/// Writes the rows of `query` to `path` in the table's folder, and gives their `add` under the URI `uri`.
async fn data_file(lake: &Lake, path: &str, uri: &str, query: &str) -> Value {
    lake.execute(&format!("copy ({query}) to 'rows.parquet'"))
        .await;
    let bytes = fs::read(lake.folder.path().join("rows.parquet")).unwrap();
    write(lake.table_folder("t").join(path), &bytes);
    json!({"add": {"path": uri, "partitionValues": {}, "size": bytes.len(), "modificationTime": 1, "dataChange": true}})
}

/// A table of the ids 0 to 9, and its actions.
async fn ten_ids(lake: &Lake, path: &str, uri: &str) -> Vec<Value> {
    let add = data_file(lake, path, uri, "select range as id from range(10)").await;
    vec![protocol(1, 2), metadata(&[column("id", "long")]), add]
}

fn merge(id: i64) -> Model {
    let model = Model::sql("t", format!("select {id}::bigint as id"));
    (model.incremental(Merge::new("id"))).file_sizes(crate::lake::NEVER_SMALL)
}

async fn count(lake: &Lake) -> String {
    lake.rows("select count(id) from t").await.join("")
}

async fn failure(lake: &Lake, sql: &str) -> String {
    lake.engine.execute(sql).await.unwrap_err().to_string()
}

/// Writes `actions` as a Parquet file of the log. Their empty objects are left out, or are maps.
fn write_parquet(file: PathBuf, actions: &[Value]) {
    fn with_maps(field: &Field) -> Field {
        let text = |name, nullable| Field::new(name, DataType::Utf8, nullable);
        match (field.name().as_str(), field.data_type()) {
            (name @ ("partitionValues" | "configuration" | "options" | "tags"), _) => {
                Field::new_map(
                    name,
                    "key_value",
                    text("key", false),
                    text("value", true),
                    false,
                    true,
                )
            }
            (name, DataType::Struct(members)) => Field::new_struct(
                name,
                members.iter().map(|it| with_maps(it)).collect_vec(),
                true,
            ),
            _ => field.clone(),
        }
    }
    let schema = infer_json_schema_from_iterator(actions.iter().map(Ok)).unwrap();
    let schema = Arc::new(Schema::new(
        schema.fields().iter().map(|it| with_maps(it)).collect_vec(),
    ));
    let mut decoder = ReaderBuilder::new(schema.clone()).build_decoder().unwrap();
    decoder.serialize(actions).unwrap();
    let mut writer = ArrowWriter::try_new(Vec::new(), schema, None).unwrap();
    writer.write(&decoder.flush().unwrap().unwrap()).unwrap();
    write(file, writer.into_inner().unwrap());
}

#[tokio::test]
async fn a_path_goes_back_into_the_log_as_it_was_spelt() {
    for (path, uri) in [
        ("city=München/a.parquet", "city=München/a.parquet"),
        ("city=München/a.parquet", "city=M%c3%bcnchen/a.parquet"),
        ("at=1%3A2 [x]/a+b.parquet", "at=1%253A2%20[x]/a%2Bb.parquet"),
    ] {
        let lake = Lake::new();
        let mut actions = ten_ids(&lake, path, uri).await;
        actions[0] = with_feature("deletionVectors", true);
        commit(&lake, &actions);
        set_property(&lake, "delta.enableDeletionVectors", "true");
        // With a vector, then without the file, then from a checkpoint.
        lake.run(&merge(1)).await;
        let optimize = async || {
            lake.engine
                .optimize(&merge(0), &Arc::default())
                .await
                .unwrap()
        };
        optimize().await;
        assert_eq!(count(&lake).await, "10", "{uri}");
        lake.engine.restore("t", AsOf::Version(2)).await.unwrap();
        lake.engine.vacuum("t", KEEP_NOTHING).await.unwrap();
        assert_eq!(count(&lake).await, "10", "{uri}");
        optimize().await;
        assert_eq!(count(&lake).await, "10", "{uri}");
        let paths = [logged(&lake, "add"), logged(&lake, "remove")].concat();
        assert_eq!(paths.iter().filter(|it| it["path"] == uri).count(), 6);
        lake.engine.vacuum("t", KEEP_NOTHING).await.unwrap();
        assert!(!lake.table_folder("t").join(path).exists());
    }
}

#[tokio::test]
async fn deletion_vectors_are_written_only_where_their_owner_allows() {
    let theirs = Lake::new();
    commit(&theirs, &ten_ids(&theirs, "a.parquet", "a.parquet").await);
    let ours = Lake::new();
    ours.execute("create table t as from range(10) r(id)").await;
    set_property(&ours, "delta.enableDeletionVectors", "false");
    for lake in [theirs, ours] {
        let declared = [last(&lake, "protocol"), their_metadata(&lake)];
        lake.run(&merge(1)).await;
        lake.execute("delete from t where id = 2; delete from t where id = 3")
            .await;
        assert_eq!(count(&lake).await, "8");
        assert!(lake.files("t", "bin").is_empty());
        assert_eq!([last(&lake, "protocol"), their_metadata(&lake)], declared);
    }
}

#[tokio::test]
async fn a_restore_leaves_the_owners_properties() {
    let lake = Lake::new();
    lake.execute("create table t as from range(10) r(id)").await;
    lake.run(&merge(1)).await;
    lake.execute("delete from t where id < 8").await;
    set_property(&lake, "delta.enableDeletionVectors", "false");
    let refusal = lake
        .engine
        .restore("t", AsOf::Version(1))
        .await
        .unwrap_err();
    assert!(refusal.to_string().contains("switched off"), "{refusal}");
    lake.engine.restore("t", AsOf::Version(0)).await.unwrap();
    assert_eq!(count(&lake).await, "10");
    let properties = &last(&lake, "metaData")["configuration"];
    assert_eq!(properties["delta.enableDeletionVectors"], "false");
}

#[tokio::test]
async fn a_rule_that_we_would_break_is_refused_by_name() {
    let required = json!({"name": "zip", "type": "long", "nullable": false, "metadata": {}});
    let list = |item: Value, nulls: bool| json!({"type": "array", "elementType": item, "containsNull": nulls});
    let map = json!({"type": "map", "keyType": "string", "valueType": "long", "valueContainsNull": false});
    let noted =
        |key: &str| json!({"name": "x", "type": "long", "nullable": true, "metadata": {key: "1"}});
    let nested = struct_of(std::slice::from_ref(&required));
    let columns = [
        (required, "NOT NULL for \"zip\""),
        (column("x", nested.clone()), "NOT NULL for \"x.zip\""),
        (column("x", list(nested, true)), "NOT NULL for \"x.zip\""),
        (
            column("x", list("long".into(), false)),
            "NOT NULL for the values in \"x\"",
        ),
        (column("x", map), "NOT NULL for the values in \"x\""),
        (column("x", "void"), "void"),
        (
            column("x", struct_of(&[noted("delta.invariants")])),
            "invariants",
        ),
        (noted("delta.generationExpression"), "generatedColumns"),
        (noted("delta.identity.start"), "identityColumns"),
    ];
    let columns = columns.map(|(it, words)| (metadata(&[column("id", "long"), it]), words));
    let properties = [
        ("delta.appendOnly", "appendOnly"),
        ("delta.enableChangeDataFeed", "changeDataFeed"),
        ("delta.constraints.positive", "checkConstraints"),
    ];
    let properties = properties.map(|(property, words)| {
        let mut action = metadata(&[column("id", "long")]);
        action["metaData"]["configuration"][property] = "true".into();
        (action, words)
    });
    let features = [
        "rowTracking",
        "domainMetadata",
        "inCommitTimestamp",
        "allowColumnDefaults",
        "icebergCompatV2",
    ];
    let features = features.map(|feature| (with_feature(feature, false), feature));
    let cases = columns.into_iter().chain(properties).chain(features);
    for (action, words) in cases.chain([(protocol(1, 8), "writer version 8")]) {
        let lake = Lake::new();
        commit(&lake, &ten_ids(&lake, "a.parquet", "a.parquet").await);
        commit(&lake, &[action]);
        let message = failure(&lake, "insert into t (id) values (1)").await;
        assert!(message.contains(words), "{words}: {message}");
        assert_eq!(count(&lake).await, "10");
    }
}

#[tokio::test]
async fn a_protocol_is_never_lowered() {
    let lake = Lake::new();
    commit(&lake, &ten_ids(&lake, "a.parquet", "a.parquet").await);
    commit(&lake, &[protocol(2, 5)]);
    lake.execute("alter table t add column seen timestamp")
        .await;
    let raised = last(&lake, "protocol");
    assert_eq!(
        raised["readerFeatures"],
        json!(["columnMapping", "timestampNtz"])
    );
    assert_eq!(raised["writerFeatures"].as_array().unwrap().len(), 7);
    commit(&lake, &[protocol(4, 8)]);
    assert!(failure(&lake, "from t").await.contains("reader version 4"));
}

#[tokio::test]
async fn new_columns_leave_what_the_owner_said_of_the_others() {
    let noted = |mut field: Value| {
        field["metadata"] = json!({"comment": "As agreed", "pii": {"level": 2}});
        field
    };
    let member = noted(column("zip", "long"));
    let list = json!({"type": "array", "elementType": struct_of(&[member, column("v", "variant")]), "containsNull": true});
    let fields = [
        noted(column("id", "long")),
        column("doc", "variant"),
        noted(column("places", list)),
    ];
    let lake = Lake::new();
    commit(
        &lake,
        &[with_feature("variantType", true), metadata(&fields)],
    );
    lake.execute("alter table t add column a bigint").await;
    let model = Model::sql("t", "select 1::bigint as id, 'x' as b").incremental(Append);
    lake.run(&model.on_schema_change(OnSchemaChange::AppendNewColumns))
        .await;
    let all = [&fields[..], &[column("a", "long"), column("b", "string")]].concat();
    assert_eq!(their_metadata(&lake), metadata(&all)["metaData"]);
    assert_eq!(lake.rows("select id, doc, b from t").await, ["1|NULL|x"]);

    lake.run(&Model::sql("t", "select 'one' as id")).await;
    let mut retyped = column("id", "string");
    retyped["metadata"]["comment"] = "As agreed".into();
    assert_eq!(their_metadata(&lake), metadata(&[retyped])["metaData"]);
}

#[tokio::test]
async fn a_checkpoint_of_ours_keeps_the_transactions_of_a_stream() {
    let lake = Lake::new();
    commit(&lake, &ten_ids(&lake, "a.parquet", "a.parquet").await);
    commit(
        &lake,
        &[json!({"txn": {"appId": "their-stream", "version": 41}})],
    );
    lake.run(&merge(10)).await;
    lake.engine
        .optimize(&merge(0), &Arc::default())
        .await
        .unwrap();
    fs::copy(
        log_file(&lake, 3, "checkpoint.parquet"),
        lake.folder.path().join("c.parquet"),
    )
    .unwrap();
    let query = "select txn.appId, txn.version from 'c.parquet' where txn is not null";
    assert_eq!(lake.rows(query).await, ["their-stream|41"]);
}

#[tokio::test]
async fn a_vacuum_takes_our_uncommitted_vectors_and_no_others() {
    let lake = Lake::new();
    lake.execute("create table t as from range(10) r(id)").await;
    lake.run(&merge(1)).await;
    // As if the run had died before its commit.
    fs::remove_file(log_file(&lake, 1, "json")).unwrap();
    fs::remove_file(lake.table_folder("t").join("_accrete/head.json")).unwrap();
    let theirs = format!("deletion_vector_{}.bin", uuid::Uuid::new_v4());
    let theirs = lake.table_folder("t").join(theirs);
    write(theirs.clone(), "x");
    assert_eq!(lake.files("t", "bin").len(), 2);
    lake.engine.vacuum("t", KEEP_NOTHING).await.unwrap();
    assert_eq!(lake.files("t", "bin"), [theirs]);
}

#[tokio::test]
async fn a_v2_checkpoint_needs_its_sidecars() {
    let id = "80a083e8-7026-4e79-81be-64bd76c43a11";
    for kind in [
        "checkpoint.parquet".to_owned(),
        format!("checkpoint.{id}.parquet"),
        format!("checkpoint.{id}.json"),
    ] {
        let lake = Lake::new();
        let mut actions = ten_ids(&lake, "ü.parquet", "ü.parquet").await;
        let sidecar = lake
            .table_folder("t")
            .join("_delta_log/_sidecars/s.parquet");
        write_parquet(sidecar.clone(), &actions.split_off(2));
        actions[0] = with_feature("v2Checkpoint", true);
        actions.push(json!({"checkpointMetadata": {"version": 5, "tags": {"numOfAddFiles": "1"}}}));
        actions.push(
            json!({"sidecar": {"path": "s.parquet", "sizeInBytes": 1, "modificationTime": 1}}),
        );
        let checkpoint = |actions: &[Value]| match kind.ends_with("json") {
            true => write(log_file(&lake, 5, &kind), actions.iter().join("\n")),
            false => write_parquet(log_file(&lake, 5, &kind), actions),
        };
        checkpoint(&actions);
        assert_eq!(count(&lake).await, "10", "{kind}");
        fs::remove_dir_all(sidecar.parent().unwrap()).unwrap();
        let message = failure(&lake, "from t").await;
        assert!(message.contains("_sidecars/s.parquet"), "{message}");
        checkpoint(&actions[..3]);
        let message = failure(&lake, "from t").await;
        assert!(message.contains("0 of its 1 files"), "{message}");
    }
}

#[tokio::test]
async fn a_checkpoint_in_parts_counts_once_it_is_whole() {
    let lake = Lake::new();
    let mut actions = ten_ids(&lake, "ü.parquet", "ü.parquet").await;
    commit(&lake, &actions);
    commit(&lake, &[json!({"commitInfo": {}})]);
    let part = |part: u32| {
        log_file(
            &lake,
            1,
            &format!("checkpoint.{part:010}.{:010}.parquet", 2),
        )
    };
    write_parquet(part(1), &actions[..2]);
    assert_eq!(count(&lake).await, "10");
    actions[2]["add"]["stats_parsed"] =
        json!({"numRecords": 10, "minValues": {"id": 0}, "maxValues": {"id": 9}});
    write_parquet(part(2), &actions[2..]);
    fs::remove_file(log_file(&lake, 0, "json")).unwrap();
    let pruned = lake.run(&Model::sql("none", "from t where id > 9")).await;
    assert_eq!(
        (pruned.figures.files_read, pruned.figures.files_total),
        (0, 1)
    );
    lake.run(&merge(3)).await;
    assert_eq!(count(&lake).await, "10");
    assert!(
        lake.log_entry("t", 2)
            .contains(r#"{"remove":{"path":"ü.parquet""#)
    );
}

#[tokio::test]
async fn versions_before_a_clean_up_are_gone_and_the_log_is_sound() {
    let lake = Lake::new();
    for id in 0..4 {
        lake.run(&merge(id)).await;
    }
    lake.engine
        .optimize(&merge(0), &Arc::default())
        .await
        .unwrap();
    lake.run(&merge(4)).await;
    let as_of = async |version| {
        let meter = Arc::default();
        lake.engine
            .query_as_of("from t", AsOf::Version(version), &meter)
            .await
    };
    // Entries go in any order, and some tools take the checkpoint's own.
    for gone in [1, 0, 4] {
        fs::remove_file(log_file(&lake, gone, "json")).unwrap();
        for version in 0..4 {
            let message = as_of(version).await.unwrap_err().to_string();
            assert!(
                message.contains("the oldest version left is 4"),
                "{message}"
            );
            assert!(!message.contains("delete"), "{message}");
        }
        assert_eq!(lines(as_of(4).await.unwrap()).await.len(), 4);
        let history = lake.engine.history("t", 9).await.unwrap();
        assert!(history.iter().all(|it| it.is_kept == (it.number >= 4)));
    }
    lake.engine.vacuum("t", KEEP_NOTHING).await.unwrap();
    assert_eq!(count(&lake).await, "5");
}

#[tokio::test]
async fn bounds_that_other_writers_cut_prune_no_row() {
    for (values, min, max) in [
        (["ab", "ab😀z"], "ab", "ab\u{fffd}"),
        (["ab", "abéz"], "ab", "ab\u{7f}"),
        (["ab", "ab😀"], "ab", "ab?"),
        (["abé", "b"], "ab\u{fffd}", "b"),
        (["a😀", "aｚ"], "a😀", "aｚ"),
        (["a", "\u{10ffff}z"], "a", "\u{10ffff}"),
        (["a", "abc"], "a", "ab"),
    ] {
        let lake = Lake::new();
        let rows = format!("select unnest(['{}']) as s", values.join("', '"));
        let mut add = data_file(&lake, "a.parquet", "a.parquet", &rows).await;
        let stats = json!({"numRecords": 2, "minValues": {"s": min}, "maxValues": {"s": max}});
        add["add"]["stats"] = stats.to_string().into();
        commit(
            &lake,
            &[protocol(1, 2), metadata(&[column("s", "string")]), add],
        );
        for value in values {
            assert_eq!(
                lake.rows(&format!("from t where s = '{value}'")).await,
                [value]
            );
        }
        let below = lake.run(&Model::sql("none", "from t where s < 'A'")).await;
        assert_eq!(below.figures.files_read, 0);
    }
}
