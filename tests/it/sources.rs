//! Source files as users save them: the right values, or a message that names the cause.

mod changing;
mod csv;
mod folders;
mod remembered;

use std::fs;

use accrete::{Engine, Model, Outcome, Result};
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::dataframe::DataFrameWriteOptions;
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use tempfile::TempDir;

/// A folder of files, and an engine whose relative paths start there.
struct Folder {
    dir: TempDir,
    engine: Engine,
}

impl Folder {
    fn with(files: &[(&str, &str)]) -> Self {
        let dir = TempDir::new().unwrap();
        let lake = dir.path().join("lake");
        let engine = Engine::open(lake.to_str().unwrap())
            .unwrap()
            .with_defaults("db", "main")
            .with_base_dir(dir.path());
        let folder = Self { dir, engine };
        files
            .iter()
            .for_each(|(name, text)| folder.write(name, text));
        folder
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let path = self.dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    async fn write_parquet(&self, name: &str, sql: &str) {
        let (rows, path) = (
            self.engine.query(sql).await.unwrap(),
            self.dir.path().join(name),
        );
        rows.write_parquet(path.to_str().unwrap(), DataFrameWriteOptions::new(), None)
            .await
            .unwrap();
    }

    /// The names and types of the columns, then the rows, on one line.
    async fn read(&self, sql: &str) -> Result<String> {
        let frame = self.engine.query(sql).await?;
        let mut lines = vec![
            frame
                .schema()
                .fields()
                .iter()
                .map(|f| format!("{} {}", f.name(), f.data_type()))
                .join(", "),
        ];
        for batch in frame.collect().await? {
            for row in 0..batch.num_rows() {
                let mut cells = batch
                    .columns()
                    .iter()
                    .map(|column| match column.is_null(row) {
                        true => "NULL".into(),
                        false => array_value_to_string(column, row).unwrap(),
                    });
                lines.push(cells.join("|"));
            }
        }
        Ok(lines.join("; "))
    }

    async fn gives(&self, sql: &str, expected: &str) {
        assert_eq!(self.read(sql).await.unwrap(), expected, "{sql}");
    }

    async fn refuses(&self, sql: &str, words: &[&str]) {
        let error = self.read(sql).await.unwrap_err().to_string();
        assert!(
            words.iter().all(|word| error.contains(word)),
            "{sql}: {error}"
        );
    }

    async fn build(&self, sql: &'static str) -> Outcome {
        let model = Model::new(
            "built",
            move |context| async move { context.sql(sql).await },
        );
        self.engine.run(&model).await.unwrap()
    }
}

const CLEAN: &str = "id Int64, name Utf8View, price Float64, day Date32; 1|a, b|1.5|2024-01-02; 2|Zoë|NULL|2024-03-25";

#[tokio::test]
async fn damaged_files_and_wrong_options_are_named() {
    let folder = Folder::with(&[
        ("wide.csv", "id,name,note\n1,a,\n2,Smith, J,\n"),
        ("empty.csv", ""),
        ("plain.csv.gz", "a\n1\n"),
        ("cut.jsonl", "{\"a\": 1}\n{\"a\": "),
        ("twice.jsonl", "{\"a\": 1}\n\n{\"a\": 1, \"A\": 2}\n"),
        ("scalars.json", "[1, 2]"),
        ("ok.csv", "a\n1\n"),
    ]);
    folder.write("latin.csv", b"a,b\n1,x\n2,Zo\xeb\n");
    folder.write("latin.jsonl", b"{\"a\": \"Zo\xeb\"}\n");
    let cases: &[(&str, &[&str])] = &[
        ("'wide.csv'", &["wide.csv", "line 3", "found 4"]),
        ("'empty.csv'", &["empty.csv", "columns="]),
        ("'plain.csv.gz'", &["plain.csv.gz", "gzip"]),
        ("'latin.csv'", &["latin.csv", "line 3", "UTF-8"]),
        ("'latin.jsonl'", &["latin.jsonl", "UTF-8"]),
        ("'cut.jsonl'", &["cut.jsonl", "line 2"]),
        ("'twice.jsonl'", &["twice.jsonl", "line 3", "twice"]),
        ("'scalars.json'", &["scalars.json", "object"]),
        ("'raw/*.csv'", &["raw/*.csv", "no file matches"]),
        ("'gone.parquet'", &["gone.parquet", "no such file"]),
        (
            "read_csv('ok.csv', ignore_errors=true)",
            &["`ignore_errors`"],
        ),
        (
            "read_csv('ok.csv', delim='ab')",
            &["`delim`", "one ASCII character"],
        ),
        (
            "read_csv('ok.csv', types={'b': 'int'})",
            &["ok.csv", "no column `b`"],
        ),
        ("read_csv('')", &["path", "is empty"]),
        ("delta_scan('.')", &["not a Delta table"]),
    ];
    for (source, words) in cases {
        folder.refuses(&format!("from {source}"), words).await;
    }
}

#[tokio::test]
async fn a_value_beyond_the_sample_is_never_bent_to_fit() {
    for late in ["1.5", "02134", "99999999999999999999"] {
        let folder = Folder::with(&[("f.csv", &format!("a,b\n1,1\n2,2\n3,{late}\n"))]);
        folder
            .refuses(
                "from read_csv('f.csv', sample_size=2)",
                &["f.csv", "line 4", late, "sample_size=-1"],
            )
            .await;
        folder
            .gives(
                "select a from read_csv('f.csv', sample_size=2)",
                "a Int64; 1; 2; 3",
            )
            .await;
        assert!(folder.read("from 'f.csv'").await.unwrap().ends_with(late));
    }
    let folder = Folder::with(&[
        ("n.jsonl", "{\"a\": 1}\n{\"a\": 1.5}\n"),
        ("k.jsonl", "{\"a\": 1}\n{\"b\": 1}\n"),
    ]);
    folder
        .refuses(
            "from read_json('n.jsonl', sample_size=1)",
            &["line 2", "'1.5'"],
        )
        .await;
    folder
        .refuses(
            "from read_json('k.jsonl', sample_size=1)",
            &["line 2", "'b'"],
        )
        .await;
}

#[tokio::test]
async fn json_in_any_layout_reads_like_the_clean_csv() {
    let first = r#"{"id": 1, "name": "a, b", "price": 1.5, "day": "2024-01-02"}"#;
    let second = r#"{"Day": "2024-03-25", "ID": 2, "name": "Zo\u00eb"}"#;
    for text in [
        format!("{first}\n{second}\n"),
        format!("\u{feff}{first}\r\n\r\n{second}"),
        format!(" [\n{first},\n{second}\n]\n"),
        format!("{first}{second}").replace(", \"", ",\n \""),
    ] {
        Folder::with(&[("f.json", &text)])
            .gives("from 'f.json'", CLEAN)
            .await;
    }
}

#[tokio::test]
async fn json_keeps_nested_values_long_numbers_and_strings_of_digits() {
    let folder = Folder::with(&[(
        "f.jsonl",
        r#"{"n": 123456789012345678901, "s": "7", "mixed": 1.50, "o": {"x": 1, "l": [{"t": "a"}, null]}}
           {"n": 1, "s": "8", "mixed": {"k": true}, "o": null}
           {"o": {"X": 2.5, "l": []}}"#,
    )]);
    let scalars = "n Decimal128(38, 0), s Utf8View, mixed Utf8View; 123456789012345678901|7|1.50; 1|8|{\"k\": true}; NULL|NULL|NULL";
    folder
        .gives("select n, s, mixed from 'f.jsonl'", scalars)
        .await;
    folder.build("from 'f.jsonl'").await;
    let nested = folder.read("select o from built").await.unwrap();
    assert!(
        nested.ends_with("; {x: 1.0, l: [{t: a}, ]}; NULL; {x: 2.5, l: []}"),
        "{nested}"
    );
    folder
        .gives(
            "from read_json('f.jsonl', columns={'s': 'int'})",
            "s Int32; 7; 8; NULL",
        )
        .await;
}

#[tokio::test]
async fn long_and_compressed_files_are_read_whole() {
    let csv = format!(
        "n,pad\n{}",
        (0..9000).map(|n| format!("{n},\"é\nxxxx\"\n")).join("")
    );
    let json = format!(
        "[{}]",
        (0..9000).map(|n| format!("{{\"n\": {n}}}")).join(",\n")
    );
    let folder = Folder::with(&[]);
    for (name, text, compression) in [
        ("f.csv", &csv, FileCompressionType::UNCOMPRESSED),
        ("f.csv.gz", &csv, FileCompressionType::GZIP),
        ("f.json.zst", &json, FileCompressionType::ZSTD),
    ] {
        let packed = compression
            .convert_to_compress_stream(stream::iter([Ok(text.clone().into())]).boxed())
            .unwrap();
        folder.write(name, packed.try_collect::<Vec<_>>().await.unwrap().concat());
        folder
            .gives(
                &format!("select count(*) as c, max(n) as m from '{name}'"),
                "c Int64, m Int64; 9000|8999",
            )
            .await;
        folder
            .gives(&format!("select n from '{name}' limit 1"), "n Int64; 0")
            .await;
    }
}

#[tokio::test]
async fn globs_and_folders_find_data_files_in_name_order() {
    let folder = Folder::with(&[
        ("raw/b/c/3.csv", "n\n3\n"),
        ("raw/b/2.csv", "n\n2\n"),
        ("raw/_1.csv", "n\n1\n"),
        ("raw/{x}/4.csv", "n\n4\n"),
        ("raw/_SUCCESS", "done"),
        ("raw/b/.2.csv.crc", "crc"),
        ("raw/_temporary/9.csv", "n\n9\n"),
        ("raw/README.md", "notes"),
    ]);
    for (source, rows) in [
        ("'raw/**/*.csv'", "1; 2; 3; 4"),
        ("'raw/**/**/*.csv'", "1; 2; 3; 4"),
        ("'raw/'", "1; 2; 3; 4"),
        ("read_csv('raw')", "1; 2; 3; 4"),
        ("'raw/*/*.csv'", "2; 4"),
        ("'raw/*/c/3.csv'", "3"),
        ("'raw/{x}*/*.csv'", "4"),
        ("read_csv('raw/b/*')", "2"),
    ] {
        folder
            .gives(&format!("from {source}"), &format!("n Int64; {rows}"))
            .await;
    }
}

#[tokio::test]
async fn hive_folders_give_typed_columns_and_prune_every_format() {
    let folder = Folder::with(&[]);
    for (n, path) in [
        "n=1/day=2024-01-01/s=a%2Fb",
        "n=2/day=2024-01-02/s=01",
        "n=3/day=NULL/s=__HIVE_DEFAULT_PARTITION__",
    ]
    .iter()
    .enumerate()
    {
        folder.write(&format!("t/{path}/f.csv"), format!("v\n{n}\n"));
        folder.write(&format!("t/{path}/f.jsonl"), format!("{{\"v\": {n}}}"));
        folder
            .write_parquet("f.parquet", &format!("select cast({n} as bigint) as v"))
            .await;
        folder.write(
            &format!("t/{path}/f.parquet"),
            fs::read(folder.dir.path().join("f.parquet")).unwrap(),
        );
    }
    for sql in [
        "select * from read_csv('t') where day > date '2024-01-01'",
        "select * from read_json('t') where day > date '2024-01-01'",
        "select * from read_parquet('t') where day > date '2024-01-01'",
    ] {
        let all = sql.split(" where").next().unwrap();
        let expected = "v Int64, day Date32, n Int64, s Utf8View; 0|2024-01-01|1|a/b; 1|2024-01-02|2|01; 2|NULL|3|NULL";
        folder.gives(&format!("{all} order by v"), expected).await;
        let plain = all.replace(')', ", hive_partitioning=false) order by v");
        folder.gives(&plain, "v Int64; 0; 1; 2").await;
        assert_eq!(folder.build(sql).await.figures.files_read, 1, "{sql}");
        folder.gives("select v from built", "v Int64; 1").await;
    }
    folder.refuses("from 't/'", &["one format"]).await;
}

#[tokio::test]
async fn a_delta_table_is_read_through_its_log_only() {
    let folder = Folder::with(&[]);
    folder.build("select 'old' as v").await;
    folder.build("select 'new' as v").await;
    folder
        .gives("from 'lake/db/main/built'", "v Utf8View; new")
        .await;
    folder
        .gives("from delta_scan('lake/db/main/built')", "v Utf8View; new")
        .await;
    for source in [
        "'lake/db/main/built/*.parquet'",
        "'lake/**/*.parquet'",
        "read_parquet('lake/db/main/built')",
    ] {
        folder
            .refuses(&format!("from {source}"), &["Delta", "delta_scan("])
            .await;
    }
}
