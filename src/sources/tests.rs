//! Files that are read in tiny chunks on several threads must give what they give in one piece.

use std::sync::Arc;

use datafusion::arrow::array::StructArray;
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::execution::runtime_env::RuntimeEnv;
use fastrand::Rng;
use itertools::Itertools;

use super::csv::Csv;
use super::format::Format;
use super::input::TextFile;
use super::json::Json;
use super::options::Options;
use super::parallel::{ParallelReader, Settings};
use super::sample::Sample;
use super::scan::TextFormat;
use super::{Base, SourceTyping, listing};
use crate::exec::memory::Budget;
use crate::sql::{Literal, type_name};
use crate::storage::{Meter, Stores};

/// Each row as text, or the error.
type Outcome = Result<Vec<String>, String>;

const WHOLE: usize = 1 << 20;

/// Runs `work` where it may block, on a file of these bytes and the format that is inferred for it.
async fn inferred<F: TextFormat, T: Send + 'static>(
    bytes: &[u8],
    options: Options,
    work: impl FnOnce(&[&TextFile], crate::error::Result<F>) -> T + Send + 'static,
) -> T {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("f"), bytes).unwrap();
    let base = Base {
        dir: folder.path(),
        stores: &Stores::default(),
    };
    let source = listing::single_file("f", &base).await.unwrap().unwrap();
    let infer = move || {
        let (meter, mut typing) = (Arc::new(Meter::default()), SourceTyping::default());
        let files = [TextFile::new(source, None, &meter)];
        let (chosen, mut sample) = Sample::plan(&files, &options, &typing);
        work(
            &chosen,
            F::infer(&chosen, &mut sample, options, &mut typing, &meter),
        )
    };
    tokio::task::spawn_blocking(infer).await.unwrap()
}

/// The outcome for each size of chunk.
async fn read<F: TextFormat>(
    bytes: &[u8],
    options: Options,
    sizes: [usize; 3],
    longest_record: usize,
) -> [Outcome; 3] {
    let work = move |chosen: &[&TextFile], format: crate::error::Result<F>| {
        sizes.map(|chunk_bytes| {
            let format = format.as_ref().map_err(ToString::to_string)?;
            let (fields, mut rows) = (format.fields(), Vec::new());
            let settings = Settings {
                chunk_bytes,
                threads: 3,
                batch_rows: if chunk_bytes == WHOLE { 8192 } else { 3 },
                record_bytes: 10,
                longest_record,
                time: Default::default(),
                bytes_scanned: Default::default(),
            };
            let account = Budget::new(&Arc::new(RuntimeEnv::default())).account("test");
            let columns = (0..fields.len()).collect_vec();
            let mut reader = ParallelReader::new(format, &columns, chosen, settings, account);
            while let Some((_, batches)) = reader.next().map_err(|it| it.to_string())? {
                for (columns, count) in batches {
                    let batch = StructArray::new(fields.clone().into(), columns, None);
                    rows.extend((0..count).map(|row| array_value_to_string(&batch, row).unwrap()));
                }
            }
            Ok(rows)
        })
    };
    inferred(bytes, options, work).await
}

fn options(format: Format, given: &[(&str, &str)]) -> Options {
    let literal = |value: &str| match value.parse::<u64>() {
        Ok(_) => Literal::Number(value.into()),
        Err(_) => Literal::Text(value.into()),
    };
    let given = given
        .iter()
        .map(|(name, value)| (name.to_string(), literal(value)));
    Options::parse(format, &given.collect_vec()).unwrap()
}

/// Spoils a third of the files at one byte, and compares the outcomes. Tells whether they are rows.
async fn agree<F: TextFormat>(
    random: &mut Rng,
    text: String,
    rows: usize,
    options: Options,
) -> bool {
    let (mut bytes, is_spoiled) = (text.into_bytes(), random.u8(..3) == 0);
    if is_spoiled {
        let at = random.usize(bytes.len() / 2..bytes.len());
        bytes[at] = *random.choice(b"\",\n}]x\xff").unwrap();
    }
    let sizes = [WHOLE, random.usize(8..40), random.usize(40..400)];
    let [whole, tiny, small] = read::<F>(&bytes, options, sizes, WHOLE).await;
    let shown = String::from_utf8_lossy(&bytes);
    assert_eq!(tiny, whole, "{sizes:?} {shown:?}");
    assert_eq!(small, whole, "{sizes:?} {shown:?}");
    if !is_spoiled {
        assert_eq!(whole.as_ref().map(Vec::len), Ok(rows), "{shown:?}");
    }
    whole.is_ok()
}

#[tokio::test(flavor = "multi_thread")]
async fn csv_gives_the_same_rows_and_errors_wherever_it_is_split() {
    let (mut random, mut read) = (Rng::with_seed(3), 0);
    let texts = [
        "",
        "Zoë",
        "5\" nail",
        "\"\"",
        " \"a,b\" ",
        "\"\n\"",
        "\"\"\"\r\n\"\"\"",
        "\"x\n7,y,8\n9,z,\"",
        "\"\n1,a,2\n3,b,4\n5,c,6\n7,d,8\n9,e,10\n11,f,12\n\"",
    ];
    for _ in 0..150 {
        let (end, rows) = (
            random.choice(["\n", "\r\n", "\r"]).unwrap(),
            random.usize(4..30),
        );
        let mut given = vec![
            ("sample_size", "2"),
            ("delim", ","),
            ("header", "true"),
            ("skip", "1"),
        ];
        let mut texts = texts.to_vec();
        if random.bool() {
            given.push(("escape", "\\"));
            texts.push("\"\\\"\n\\\\\"");
        }
        let mut text = format!("a \"title{end}id,text,n{end}0,first,0.5");
        for id in 1..rows {
            let gap = end.repeat(1 + usize::from(random.u8(..8) == 0));
            text += &format!("{gap}{id},{},\"{id}\"", random.choice(&texts).unwrap());
        }
        text += &end.repeat(random.usize(..2));
        let options = options(Format::Csv, &given);
        read += usize::from(agree::<Csv>(&mut random, text, rows, options).await);
    }
    assert!((100..145).contains(&read), "{read}");
}

#[tokio::test(flavor = "multi_thread")]
async fn json_gives_the_same_rows_and_errors_wherever_it_is_split() {
    let (mut random, mut read) = (Rng::with_seed(4), 0);
    let first = r#"{"id":0,"text":"a","items":[{"id":1}],"flag":true}"#;
    let members = [
        r#""text":"}{},{} ,{""#,
        r#""text":"\ud83d\ude00é\"}\n{""#,
        r#""TEXT":null,"flag":false"#,
        r#""items":[{"id":1},{"id":2},{},null,{"id":3},{"id":4},{"id":5},{"id":6}]"#,
        "\"items\" : [\r\n{\n}\r\n,\n{\"id\":12345}\n]",
    ];
    for _ in 0..150 {
        let rows = random.usize(4..30);
        let layouts = [
            ("", "\n", "\n"),
            ("", "", ""),
            ("[", ",", "]"),
            ("\n[\r\n", "\n,\r\n ", "\n]\n\n"),
        ];
        let (open, between, close) = random.choice(layouts).unwrap();
        let record = |id| format!("{{\"id\":{id},{}}}", random.choice(members).unwrap());
        let text = format!(
            "{open}{first}{between}{}{close}",
            (1..rows).map(record).join(between)
        );
        let options = options(Format::Json, &[("sample_size", "1")]);
        read += usize::from(agree::<Json>(&mut random, text, rows, options).await);
    }
    assert!((90..140).contains(&read), "{read}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_quote_that_is_never_closed_takes_bounded_memory() {
    let text = format!("a,b\n1,2\n3,\"4\n{}", "5,6\n".repeat(1000));
    let options = options(Format::Csv, &[("sample_size", "1")]);
    let [whole, _, small] = read::<Csv>(text.as_bytes(), options, [WHOLE, 8, 100], 1000).await;
    assert!(
        whole
            .unwrap_err()
            .contains("line 3: a quote is never closed")
    );
    assert!(
        small
            .unwrap_err()
            .contains("line 3: this record is longer than")
    );
}

/// The last column's type, or the error, for `usual` rows around one that is `odd`.
async fn type_with<F: TextFormat>(format: Format, head: &str, usual: &str, odd: &str) -> String {
    // It lies in the second of two chunks that are checked at the same time.
    let text = [head, &usual.repeat(700_000 / usual.len()), odd, usual].concat();
    let last_type = |_: &[&TextFile], format: crate::error::Result<F>| match format {
        Ok(format) => type_name(format.fields().last().unwrap().data_type()),
        Err(error) => error.to_string(),
    };
    inferred(text.as_bytes(), options(format, &[]), last_type).await
}

#[tokio::test(flavor = "multi_thread")]
async fn one_odd_record_among_many_decides_the_type() {
    let long = "x".repeat(300);
    for (usual, odd, expected) in [
        ("1", "1", "bigint"),
        ("1", "1.5", "double"),
        ("", "1", "bigint"),
        ("F", "T", "boolean"),
        ("1", "1,2", "line 4576: expected 2 fields"),
    ] {
        let [usual, odd] = [usual, odd].map(|value| format!("\"\n{long}\",{value}\n"));
        let found = type_with::<Csv>(Format::Csv, "a,b\n", &usual, &odd).await;
        assert!(found.contains(expected), "{found}");
    }
    for (usual, odd, expected) in [
        ("[1]", "[1,1.5]", "double[]"),
        ("null", "true", "boolean"),
        ("{\"x\":1}", "{\"X\":1,\"y\":true}", "y boolean"),
        ("1", "[1]", "varchar"),
        ("1", "1,\"c\":\"2024-01-31\"", "date"),
    ] {
        let [usual, odd] =
            [usual, odd].map(|value| format!("{{\"a\":\"{long}\",\"b\":{value}}}\n"));
        let found = type_with::<Json>(Format::Json, "", &usual, &odd).await;
        assert!(found.contains(expected), "{found}");
    }
}
