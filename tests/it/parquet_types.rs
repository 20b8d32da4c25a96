//! Parquet's logical types, as other tools write them, and the encodings that we write.

use std::fs::File;
use std::sync::Arc;

use accrete::datafusion::parquet::basic::Encoding;
use accrete::datafusion::parquet::column::writer::ColumnWriter;
use accrete::datafusion::parquet::data_type::{ByteArray, ByteArrayType, Int96};
use accrete::datafusion::parquet::file::metadata::{
    KeyValue, PageIndexPolicy, ParquetMetaDataReader,
};
use accrete::datafusion::parquet::file::properties::WriterProperties;
use accrete::datafusion::parquet::file::writer::SerializedFileWriter;
use accrete::datafusion::parquet::schema::parser::parse_message_type;
use serde_json::json;

use crate::support::TestProject;

const DAY_MICROS: i64 = 86_400_000_000;

#[derive(Clone)]
enum Value {
    /// For INT96, the start of that day since 1970. For a double, its bits.
    Number(i64),
    Bytes(Vec<u8>),
}

/// Writes `f.parquet` with a row group of one row for each of `values`, which every leaf gets.
fn write(project: &TestProject, columns: &str, keys: &[(&str, &str)], values: &[Value]) {
    let schema = Arc::new(parse_message_type(&format!("message m {{ {columns} }}")).unwrap());
    let keys = keys.iter().map(|(key, value)| match *key {
        "ARROW:schema" => KeyValue::new(key.to_string(), value.to_string()),
        _ => KeyValue::new(format!("org.apache.spark.{key}"), value.to_string()),
    });
    let properties = WriterProperties::builder().set_key_value_metadata(Some(keys.collect()));
    let file = File::create(project.root().join("f.parquet")).unwrap();
    let mut file = SerializedFileWriter::new(file, schema, Arc::new(properties.build())).unwrap();
    let leaves = file.schema_descr().columns().to_vec();
    for value in values {
        let mut group = file.next_row_group().unwrap();
        for leaf in &leaves {
            let mut column = group.next_column().unwrap().unwrap();
            let (defined, repeated) = (Some(&[leaf.max_def_level()][..]), Some(&[0][..]));
            match (column.untyped(), value.clone()) {
                (ColumnWriter::Int32ColumnWriter(it), Value::Number(n)) => {
                    it.write_batch(&[n as i32], defined, repeated)
                }
                (ColumnWriter::Int64ColumnWriter(it), Value::Number(n)) => {
                    it.write_batch(&[n], defined, repeated)
                }
                (ColumnWriter::DoubleColumnWriter(it), Value::Number(bits)) => {
                    it.write_batch(&[f64::from_bits(bits as u64)], defined, repeated)
                }
                (ColumnWriter::Int96ColumnWriter(it), Value::Number(day)) => it.write_batch(
                    &[Int96::from(vec![0, 0, (day + 2_440_588) as u32])],
                    defined,
                    repeated,
                ),
                (ColumnWriter::ByteArrayColumnWriter(it), Value::Bytes(bytes)) => {
                    it.write_batch(&[bytes.into()], defined, repeated)
                }
                (ColumnWriter::FixedLenByteArrayColumnWriter(it), Value::Bytes(bytes)) => {
                    it.write_batch(&[ByteArray::from(bytes).into()], defined, repeated)
                }
                _ => panic!("the value does not fit {leaf:?}"),
            }
            .unwrap();
            column.close().unwrap();
        }
        group.close().unwrap();
    }
    file.close().unwrap();
}

/// The leaf as a column, in a struct and a map, and in each way to spell a list.
fn everywhere(physical: &str, annotation: &str) -> String {
    let leaf =
        |repetition: &str, name: &str| format!("{repetition} {physical} {name} {annotation};");
    let (optional, required) = (leaf("optional", "x"), leaf("required", "key"));
    format!(
        "{} optional group s {{ {optional} }}
         optional group l (LIST) {{ repeated group list {{ {optional} }} }}
         optional group two (LIST) {{ {} }}
         optional group pairs (LIST) {{ repeated group array {{ {optional} }} }}
         {} repeated group groups {{ {optional} }}
         optional group m (MAP) {{ repeated group key_value {{ {required} {} }} }}",
        leaf("optional", "top"),
        leaf("repeated", "array"),
        leaf("repeated", "bare"),
        leaf("optional", "value"),
    )
}

#[test]
fn each_type_has_its_value_at_any_depth() {
    let (number, bytes) = (Value::Number, |it: &[u8]| Value::Bytes(it.to_vec()));
    let interval = [14_u32, 2, 3_500].map(u32::to_le_bytes).concat();
    let legacy = &[("version", "2.4.8")][..];
    let project = TestProject::new(&[]);
    for (physical, annotation, keys, value, expected) in [
        (
            "fixed_len_byte_array(12)",
            "(INTERVAL)",
            &[][..],
            bytes(&interval),
            "INTERVAL 1 year 2 months 2 days 00:00:03.5",
        ),
        (
            "int96",
            "",
            &[],
            number(2_932_896),
            "TIMESTAMP 9999-12-31 00:00:00",
        ),
        (
            "binary",
            "(ENUM)",
            &[],
            bytes("grün".as_bytes()),
            "VARCHAR grün",
        ),
        ("binary", "(JSON)", &[], bytes(b"[1]"), "JSON [1]"),
        ("binary", "(BSON)", &[], bytes(b"\x05"), "BLOB \\x05"),
        (
            "fixed_len_byte_array(16)",
            "(UUID)",
            &[],
            bytes(&[0xab; 16]),
            "VARCHAR abababab-abab-abab-abab-abababababab",
        ),
        (
            "fixed_len_byte_array(2)",
            "(FLOAT16)",
            &[],
            bytes(&[0, 0x3e]),
            "FLOAT 1.5",
        ),
        (
            "fixed_len_byte_array(20)",
            "(DECIMAL(5,2))",
            &[],
            bytes(&[0xff; 20]),
            "DECIMAL(5,2) -0.01",
        ),
        (
            "int64",
            "(TIME(MICROS,true))",
            &[],
            number(28_800_000_000),
            "VARCHAR 08:00:00+00",
        ),
        (
            "int64",
            "(TIME(MICROS,true))",
            &[("ARROW:schema", "")],
            number(28_800_000_000),
            "TIME 08:00:00",
        ),
        (
            "int64",
            "(TIME(NANOS,false))",
            &[],
            number(1),
            "TIME 00:00:00.000000001",
        ),
        (
            "int32",
            "(TIME(MILLIS,false))",
            &[],
            number(1),
            "TIME 00:00:00.001",
        ),
        (
            "int64",
            "(TIMESTAMP(MILLIS,false))",
            &[],
            number(i64::MAX),
            "TIMESTAMP infinity",
        ),
        (
            "int64",
            "(INTEGER(64,false))",
            &[],
            number(-1),
            "UBIGINT 18446744073709551615",
        ),
        (
            "int32",
            "(DATE)",
            legacy,
            number(-719_164),
            "DATE 0001-01-01",
        ),
        (
            "int96",
            "",
            legacy,
            number(-719_164),
            "TIMESTAMP 0001-01-01 00:00:00",
        ),
    ] {
        write(&project, &everywhere(physical, annotation), keys, &[value]);
        let places = [
            "top",
            "s.x",
            "l[1]",
            "two[1]",
            "pairs[1].x",
            "bare[1]",
            "groups[1].x",
            "map_keys(m)[1]",
            "map_values(m)[1]",
        ];
        let shown = places
            .map(|it| format!("typeof({it}) || ' ' || {it}::text"))
            .join(", ");
        let rows = project.rows(&format!("select {shown} from 'f.parquet'"));
        assert_eq!(
            rows,
            json!([places.map(|_| expected)]),
            "{physical} {annotation}"
        );
    }
}

#[test]
fn nans_are_equal_and_greatest_whatever_their_bits() {
    let project = TestProject::new(&[]);
    let nan = f64::NAN.to_bits();
    let values = [nan, nan | (1 << 63), nan | 1].map(|bits| Value::Number(bits as i64));
    write(&project, &everywhere("double", ""), &[], &values);
    let sql =
        "select count(*) from 'f.parquet' where top > 0 and s.x > 0 and l[1] = 'nan' group by top";
    assert_eq!(project.rows(sql), json!([[3]]));
}

#[test]
fn spark_says_which_calendar_it_wrote() {
    let project = TestProject::new(&[]);
    // 1 January 1000 in the Julian calendar.
    let (day, old, new) = (-354_280, "1000-01-01", "1000-01-06");
    for (keys, date, int96) in [
        (&[][..], new, new),
        (&[("version", "2.4.8")], old, old),
        (&[("version", "3.0.3")], new, old),
        (&[("version", "10.0.0")], new, new),
        (&[("version", "3.5.6"), ("legacyDateTime", "")], old, new),
        (&[("version", "3.5.6"), ("legacyINT96", "")], new, old),
    ] {
        write(
            &project,
            "required int32 d (DATE); required int96 t;",
            keys,
            &[Value::Number(day)],
        );
        assert_eq!(
            project.rows("select d, t::date from 'f.parquet'"),
            json!([[date, int96]]),
            "{keys:?}"
        );
    }
    // Midnight there was at 8:00 UTC to the old calendar, and is at 7:52:58 by local mean time.
    let keys = [("legacyDateTime", ""), ("timeZone", "America/Los_Angeles")];
    let midnight = Value::Number(day * DAY_MICROS + DAY_MICROS / 3);
    write(
        &project,
        "required int64 t (TIMESTAMP(MICROS,true));",
        &keys,
        &[midnight],
    );
    assert_eq!(
        project.rows("select t::text from 'f.parquet'"),
        json!([["1000-01-01 07:52:58+00"]])
    );
}

#[test]
fn statistics_in_the_legacy_calendar_prune_no_row() {
    let project = TestProject::new(&[]);
    for (column, step) in [
        ("int32 d (DATE)", 1),
        ("int64 d (TIMESTAMP(MICROS,true))", DAY_MICROS),
    ] {
        let days =
            [-719_164, -354_280, -141_428, -141_427, 19_724].map(|day| Value::Number(day * step));
        write(
            &project,
            &format!("required {column};"),
            &[("version", "2.4.8")],
            &days,
        );
        for day in [
            "0001-01-01",
            "1000-01-01",
            "1582-10-04",
            "1582-10-15",
            "2024-01-02",
        ] {
            let found = project.rows(&format!(
                "select d::date from 'f.parquet' where d = '{day}'"
            ));
            assert_eq!(found, json!([[day]]));
        }
        let least = project.rows("select (select min(d) from 'f.parquet')::date");
        assert_eq!(least, json!([["0001-01-01"]]));
    }
}

#[test]
fn a_variant_is_refused_only_when_it_is_read() {
    let project = TestProject::new(&[]);
    let columns = "required binary name (STRING); required group v (VARIANT) { required binary metadata; required binary value; }";
    write(&project, columns, &[], &[Value::Bytes(b"a".to_vec())]);
    assert_eq!(project.rows("select name from 'f.parquet'"), json!([["a"]]));
    (project.run(&["query", "from 'f.parquet'"]))
        .exits(1)
        .says(&["f.parquet", "\"v\"", "VARIANT"]);
}

fn encodings(file: &std::path::Path) -> Vec<Encoding> {
    let footer = ParquetMetaDataReader::new()
        .parse_and_finish(&File::open(file).unwrap())
        .unwrap();
    let chunks = footer.row_groups().iter().flat_map(|group| group.columns());
    chunks.flat_map(|chunk| chunk.encodings()).collect()
}

#[test]
fn text_is_written_in_encodings_that_spark_reads() {
    let rows = "select md5(range::text) as hash, '/item/' || range as path, [hash] as nested,
        case when range < 20000 then 'same' else repeat(hash, 8) end as overflows from range(30000)";
    let project = TestProject::new(&[
        (
            "models/t.sql",
            &format!("{{{{ config(materialized='table') }}}} {rows}"),
        ),
        (
            "models/e.sql",
            "{{ config(materialized='external') }} from {{ ref('t') }}",
        ),
    ]);
    project.ok(&["run"]);
    let files = project.lake_files().into_iter().map(|(path, _)| path);
    let files = files.filter(|path| path.extension().is_some_and(|it| it == "parquet"));
    let files: Vec<_> = files.chain([project.root().join("e.parquet")]).collect();
    assert!(files.len() > 1);
    for file in files {
        let plain = [Encoding::PLAIN, Encoding::RLE, Encoding::RLE_DICTIONARY];
        assert!(
            encodings(&file).iter().all(|it| plain.contains(it)),
            "{file:?}"
        );
    }
}

#[test]
fn page_statistics_lead_only_to_the_start_of_a_page_of_deltas() {
    // The filter gives batches of uneven sizes.
    let model = "{{ config(materialized='table') }}
        select range as id, case when range % 5 > 0 then range end as sparse, repeat(md5(range::text), 3) as long,
            repeat('a', 90) || (100000 + range) as sorted
        from range(50000) where range % 7 > 0";
    let project = TestProject::new(&[("models/t.sql", model)]);
    project.ok(&["run"]);
    let files = project.lake_files();
    let mut paths = files.iter().map(|(path, _)| path);
    let file = paths.find(|path| path.extension().is_some_and(|it| it == "parquet"));
    let footer = ParquetMetaDataReader::new()
        .with_page_index_policy(PageIndexPolicy::Optional)
        .parse_and_finish(&File::open(file.unwrap()).unwrap())
        .unwrap();
    let chunks = footer.row_group(0).columns().iter();
    let starts = chunks
        .zip(&footer.offset_index().unwrap()[0])
        .map(|(chunk, pages)| {
            let starts = pages.page_locations().iter().map(|it| it.first_row_index);
            chunk
                .column_index_offset()
                .map(|_| starts.collect::<Vec<_>>())
        });
    let aligned = Some(vec![0, 16_384, 32_768]);
    assert_eq!(
        starts.collect::<Vec<_>>(),
        [aligned.clone(), aligned.clone(), None, aligned]
    );
    let found = project.rows("select id from t where long = repeat(md5('40000'), 3)");
    assert_eq!(found, json!([[40000]]));
    project.ok(&["optimize"]);
    assert_eq!(project.lake_files(), files);
}

#[test]
fn optimize_rewrites_files_that_spark_misreads() {
    let model = "{{ config(materialized='incremental') }} select 'a' as name";
    optimize_rewrites(TestProject::new(&[("models/t.sql", model)]));
    let seed = TestProject::new(&[("seeds/t.csv", "name\na\n")]);
    seed.ok(&["optimize"]);
    optimize_rewrites(seed);
}

fn optimize_rewrites(project: TestProject) {
    project.ok(&["build"]);
    let schema =
        Arc::new(parse_message_type("message m { required binary name (STRING); }").unwrap());
    let properties = WriterProperties::builder()
        .set_dictionary_enabled(false)
        .set_encoding(Encoding::DELTA_LENGTH_BYTE_ARRAY);
    let mut old =
        SerializedFileWriter::new(Vec::new(), schema, Arc::new(properties.build())).unwrap();
    let mut group = old.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    let names = column.typed::<ByteArrayType>();
    names.write_batch(&["b".into()], None, None).unwrap();
    column.close().unwrap();
    group.close().unwrap();
    let old = old.into_inner().unwrap();
    // The only file of a table of its own, so that nothing else is untidy.
    let entry = "lake/shop/main/t/_delta_log/00000000000000000000.json";
    let first = project.read(entry);
    let declared = first
        .lines()
        .filter(|line| line.starts_with("{\"protocol\"") || line.starts_with("{\"metaData\""));
    let add = json!({"add": {"path": "old.parquet", "size": old.len(), "partitionValues": {}, "modificationTime": 1, "dataChange": true}});
    std::fs::remove_dir_all(project.root().join("lake/shop/main/t")).unwrap();
    project.write(
        entry,
        format!("{}\n{add}\n", declared.collect::<Vec<_>>().join("\n")),
    );
    project.write("lake/shop/main/t/old.parquet", old);

    project.ok(&["optimize"]);
    std::fs::remove_file(project.root().join("lake/shop/main/t/old.parquet")).unwrap();
    assert_eq!(project.rows("from t"), json!([["b"]]));
    let files = project.lake_files();
    project.ok(&["optimize"]);
    assert_eq!(project.lake_files(), files);
}
