//! Merges by keys with no locality: with the index, without it, and with it harmed.

use std::fs;
use std::path::PathBuf;

use accrete::strategy::{DeleteInsert, Key, Merge, NullKeys, UpdateColumns};
use accrete::{Action, FileSizes, Model};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::lake::{Lake, block_on, seeded};

const SIZES: FileSizes = FileSizes {
    file_rows: 3000,
    row_group_rows: 1000,
    page_rows: 100,
};

fn indexes(lake: &Lake, table: &str) -> Vec<PathBuf> {
    lake.files(&format!("{table}/_accrete/keys"), "idx")
}

fn rows(from: u32, to: u32, step: u32) -> String {
    format!(
        "select nullif(md5(range::text), md5('7')) as id, nullif(range % 3, 0) as part, {step} as v, {from} as born from range({from}, {to}, {step})"
    )
}

#[derive(Debug, Clone, Copy)]
enum Harm {
    Delete,
    Cut,
    FlipByte,
    Zero,
    Swap,
}

fn harm(files: &[PathBuf], how: Harm, which: Index, place: Index) {
    let Some(file) = files.get(which.index(files.len().max(1))) else {
        return;
    };
    let mut bytes = fs::read(file).unwrap();
    let place = place.index(bytes.len().max(1));
    match how {
        Harm::Delete => return fs::remove_file(file).unwrap(),
        Harm::Cut => bytes.truncate(place),
        Harm::FlipByte => bytes
            .iter_mut()
            .skip(place)
            .step_by(97)
            .for_each(|byte| *byte ^= 1),
        Harm::Zero => bytes[place..].fill(0),
        Harm::Swap => bytes = fs::read(&files[0]).unwrap(),
    }
    fs::write(file, bytes).unwrap();
}

proptest! {
    #![proptest_config(seeded(8))]

    #[test]
    fn results_are_the_same_whatever_becomes_of_the_index(
        key in select(vec![vec!["id"], vec!["part", "ID"]]),
        strategy in 0..3,
        loads in vec((0..6000u32, 2..40u32, proptest::option::of(select(vec![Harm::Delete, Harm::Cut, Harm::FlipByte, Harm::Zero, Harm::Swap])), any::<[Index; 2]>()), 2..5),
    ) {
        block_on(async {
            let lake = Lake::new();
            let key = Key::new(key).null_keys(NullKeys::Match);
            let run = async |query: String| {
                for (table, indexed) in [("indexed", true), ("plain", false)] {
                    let model = Model::sql(table, &query).key_index(indexed).file_sizes(SIZES);
                    lake.run(&match strategy {
                        0 => model.incremental(Merge::new(key.clone())),
                        1 => model.incremental(Merge::new(key.clone()).update(UpdateColumns::Except(vec!["born".into()]))),
                        _ => model.incremental(DeleteInsert::new(key.clone())),
                    })
                    .await;
                }
                assert_eq!(lake.rows("from indexed").await, lake.rows("from plain").await);
            };
            run(rows(0, 6000, 1)).await;
            assert_eq!((indexes(&lake, "indexed").len(), indexes(&lake, "plain").len()), (2, 0));
            for (from, step, how, [which, place]) in loads {
                how.into_iter().for_each(|how| harm(&indexes(&lake, "indexed"), how, which, place));
                run(rows(from, 6500, step)).await;
            }
        });
    }
}

#[tokio::test]
async fn the_index_spares_the_keys_and_is_built_again_a_file_a_run() {
    let lake = Lake::new();
    let model = |from, to, step| {
        Model::sql("t", rows(from, to, step))
            .incremental(Merge::new("id"))
            .file_sizes(SIZES)
    };
    lake.run(&model(10, 9010, 1)).await;
    let merged = lake.run(&model(10, 9010, 500)).await.figures;
    assert_eq!((merged.rows_updated, merged.files_read), (18, 0));
    assert!(merged.bytes_read < 9000 * 8, "{merged:?}");

    indexes(&lake, "t")
        .iter()
        .for_each(|file| fs::remove_file(file).unwrap());
    assert_eq!(
        lake.run(&model(11, 9010, 500)).await.figures.rows_updated,
        18
    );
    assert_eq!(indexes(&lake, "t").len(), 1);

    lake.run(&Model::sql("t", rows(10, 9010, 1)).file_sizes(SIZES))
        .await;
    assert_eq!(
        lake.engine
            .optimize(&model(0, 0, 1), &Default::default())
            .await
            .unwrap()
            .action,
        Action::Unchanged
    );
    assert_eq!(lake.run(&model(12, 9010, 500)).await.figures.files_read, 0);
}
