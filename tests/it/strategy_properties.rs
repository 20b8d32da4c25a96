//! Each strategy against a plain list of rows, over random sequences of loads.

use std::sync::Arc;

use accrete::datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use accrete::strategy::{
    Append, DeleteInsert, InsertOverwrite, Key, Merge, NullKeys, OutsidePredicates, PartitionBy,
    UpdateColumns,
};
use accrete::{Error, Model};
use itertools::Itertools;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::lake::{Lake, TINY, block_on, seeded};

/// The columns `a`, `b`, `n` and `v`.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Row {
    a: Option<i64>,
    b: Option<&'static str>,
    n: Option<i64>,
    v: i64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum KeyForm {
    Column,
    List,
    Expression,
}

#[derive(Debug, Clone, Copy)]
struct Matching {
    form: KeyForm,
    null_keys: NullKeys,
    /// Whether stored rows must have `n > 0` to match, and what happens to the others.
    predicate: Option<OutsidePredicates>,
}

#[derive(Debug, Clone)]
enum Kind {
    Append,
    DeleteInsert(Matching),
    Merge {
        matching: Matching,
        keep_v: bool,
        only_greater_v: bool,
        latest_by_n: bool,
    },
    Overwrite {
        interval: i64,
        by_b_too: bool,
    },
    OverwriteListed(Vec<Option<i64>>),
}

type KeyValue = (Option<i64>, Option<&'static str>);

impl Matching {
    fn key(self) -> Key {
        let key = match self.form {
            KeyForm::Column => Key::from("a"),
            KeyForm::List => Key::new(["A", "b"]),
            KeyForm::Expression => Key::from("abs(a)"),
        };
        let predicates = self
            .predicate
            .iter()
            .map(|_| "DBT_INTERNAL_DEST.n > 0".to_owned())
            .collect();
        key.null_keys(self.null_keys)
            .predicates(predicates)
            .outside_predicates(self.predicate.unwrap_or_default())
    }

    fn value(self, row: &Row) -> KeyValue {
        match self.form {
            KeyForm::Column => (row.a, None),
            KeyForm::List => (row.a, row.b),
            KeyForm::Expression => (row.a.map(i64::abs), None),
        }
    }

    fn is_null(self, row: &Row) -> bool {
        self.value(row) == (None, None)
    }

    fn same(self, left: &Row, right: &Row) -> bool {
        self.value(left) == self.value(right)
            && !(self.is_null(left) && self.null_keys == NullKeys::Append)
    }

    fn visible(self, stored: &Row) -> bool {
        self.predicate.is_none() || stored.n.is_some_and(|n| n > 0)
    }

    fn refuses_hidden(self) -> bool {
        self.predicate == Some(OutsidePredicates::Error)
    }

    fn nulls_meet(self, stored: &[Row], batch: &[Row]) -> bool {
        let met = |row: &Row| self.is_null(row) && (self.visible(row) || self.refuses_hidden());
        self.null_keys == NullKeys::Error
            && batch.iter().any(|row| self.is_null(row))
            && stored.iter().any(met)
    }
}

impl Kind {
    fn model(&self) -> Model {
        let model = Model::sql("t", "select * from batch");
        match self.clone() {
            Self::Append => model.incremental(Append),
            Self::DeleteInsert(matching) => model.incremental(DeleteInsert::new(matching.key())),
            Self::Merge {
                matching,
                keep_v,
                only_greater_v,
                latest_by_n,
            } => {
                let mut merge = Merge::new(matching.key());
                if keep_v {
                    merge = merge.update(UpdateColumns::Except(vec!["V".into()]));
                }
                if only_greater_v {
                    merge = merge.update_condition("DBT_INTERNAL_SOURCE.v > DBT_INTERNAL_DEST.v");
                }
                if latest_by_n {
                    merge = merge.keep_latest_by("n");
                }
                model.incremental(merge)
            }
            Self::Overwrite { interval, by_b_too } => {
                let by = [PartitionBy::range("a", 1, interval)]
                    .into_iter()
                    .chain(by_b_too.then(|| PartitionBy::column("b")));
                model.incremental(InsertOverwrite::new(by.collect()))
            }
            Self::OverwriteListed(listed) => {
                let listed = listed
                    .iter()
                    .map(|n| n.map_or("null".into(), |n| n.to_string()))
                    .collect();
                model.incremental(
                    InsertOverwrite::new(vec![PartitionBy::column("n")]).partitions(listed),
                )
            }
        }
    }

    /// The table after a run, or `None` if the run must fail.
    fn apply(&self, stored: Option<&[Row]>, batch: &[Row]) -> Option<Vec<Row>> {
        let replace = |retires: &dyn Fn(&Row) -> bool| {
            Some(
                stored
                    .unwrap_or_default()
                    .iter()
                    .filter(|row| !retires(row))
                    .chain(batch)
                    .copied()
                    .collect(),
            )
        };
        match self {
            Self::Append => replace(&|_| false),
            &Self::DeleteInsert(matching) => {
                let matched = |old: &Row| batch.iter().any(|new| matching.same(old, new));
                let stored = stored.unwrap_or_default();
                let split = stored
                    .iter()
                    .any(|old| matched(old) && !matching.visible(old));
                (!(split && matching.refuses_hidden() || matching.nulls_meet(stored, batch)))
                    .then_some(())?;
                replace(&|old| matched(old) && matching.visible(old))
            }
            &Self::Merge {
                matching,
                keep_v,
                only_greater_v,
                latest_by_n,
            } => {
                let batch = one_per_key(matching, latest_by_n, batch)?;
                let stored = stored.unwrap_or_default();
                (!matching.nulls_meet(stored, &batch)).then_some(())?;
                let mut table = stored.to_vec();
                for new in batch {
                    let found = (0..stored.len())
                        .filter(|&old| matching.same(&stored[old], &new))
                        .collect_vec();
                    let visible = found
                        .iter()
                        .copied()
                        .filter(|&old| matching.visible(&stored[old]))
                        .collect_vec();
                    if visible.is_empty() {
                        (found.is_empty() || !matching.refuses_hidden()).then_some(())?;
                        table.push(new);
                    }
                    for old in visible {
                        if (!only_greater_v || new.v > stored[old].v)
                            && (!latest_by_n || new.n >= stored[old].n)
                        {
                            table[old] = Row {
                                v: if keep_v { stored[old].v } else { new.v },
                                ..new
                            };
                        }
                    }
                }
                Some(table)
            }
            &Self::Overwrite { interval, by_b_too } => {
                let partition = |row: &Row| {
                    (
                        row.a.map(|a| (a - 1).div_euclid(interval)),
                        row.b.filter(|_| by_b_too),
                    )
                };
                replace(&|old| batch.iter().any(|new| partition(old) == partition(new)))
            }
            Self::OverwriteListed(listed) => {
                (stored.is_none() || batch.iter().all(|row| listed.contains(&row.n)))
                    .then_some(())?;
                replace(&|old| listed.contains(&old.n))
            }
        }
    }

    /// `batch` without most of what would make the run fail.
    fn tidy(&self, batch: Vec<Row>) -> Vec<Row> {
        match self {
            Self::Merge {
                matching,
                latest_by_n: false,
                ..
            } => batch
                .into_iter()
                .unique_by(|row| matching.value(row))
                .collect(),
            Self::OverwriteListed(listed) => batch
                .into_iter()
                .filter(|row| listed.contains(&row.n))
                .collect(),
            _ => batch,
        }
    }
}

fn one_per_key(matching: Matching, latest_by_n: bool, batch: &[Row]) -> Option<Vec<Row>> {
    let mut kept: Vec<Row> = Vec::new();
    for &row in batch {
        match kept.iter_mut().find(|other| matching.same(other, &row)) {
            None => kept.push(row),
            Some(_)
                if !latest_by_n
                    || matching.is_null(&row) && matching.null_keys == NullKeys::Error =>
            {
                return None;
            }
            Some(other) => {
                *other = std::cmp::max_by_key(*other, row, |row| (row.n, row.a, row.b, row.v))
            }
        }
    }
    Some(kept)
}

fn rows() -> impl Strategy<Value = Vec<Row>> {
    let a = proptest::option::weighted(0.96, -8..30i64);
    let b = select(vec![
        None,
        Some(""),
        Some("x"),
        Some("a text too long to be inlined"),
    ]);
    let n = proptest::option::weighted(0.95, prop_oneof![1 => Just(0), 15 => 1..4i64]);
    vec(
        (a, b, n, 0..50i64).prop_map(|(a, b, n, v)| Row { a, b, n, v }),
        0..40,
    )
}

fn matching() -> impl Strategy<Value = Matching> {
    let form = select(vec![KeyForm::Column, KeyForm::List, KeyForm::Expression]);
    let null_keys = select(vec![NullKeys::Error, NullKeys::Match, NullKeys::Append]);
    let predicate = select(vec![
        None,
        None,
        Some(OutsidePredicates::Error),
        Some(OutsidePredicates::Insert),
    ]);
    (form, null_keys, predicate).prop_map(|(form, null_keys, predicate)| Matching {
        form,
        null_keys,
        predicate,
    })
}

fn merge() -> impl Strategy<Value = Kind> {
    let rare = || proptest::bool::weighted(0.3);
    (matching(), rare(), rare(), rare()).prop_map(
        |(matching, keep_v, only_greater_v, latest_by_n)| Kind::Merge {
            matching,
            keep_v,
            only_greater_v,
            latest_by_n,
        },
    )
}

fn overwrite() -> impl Strategy<Value = Kind> {
    prop_oneof![
        2 => (1..12i64, any::<bool>()).prop_map(|(interval, by_b_too)| Kind::Overwrite { interval, by_b_too }),
        1 => vec(proptest::option::of(0..4i64), 1..4).prop_map(Kind::OverwriteListed),
    ]
}

#[derive(Debug, Clone)]
struct Scenario {
    kind: Kind,
    cluster_by: Vec<&'static str>,
    deletion_vectors: bool,
    /// Rows that the table has from before it was incremental, repeated keys and all.
    inherited: Option<Vec<Row>>,
    /// Each batch, and whether it is tidied first.
    loads: Vec<(Vec<Row>, bool)>,
}

fn scenario(kind: impl Strategy<Value = Kind>) -> impl Strategy<Value = Scenario> {
    let cluster_by = select(vec![vec![], vec!["a"], vec!["b", "a desc"], vec!["v"]]);
    let loads = vec((rows(), proptest::bool::weighted(0.85)), 2..6);
    (
        kind,
        cluster_by,
        proptest::bool::weighted(0.8),
        proptest::option::weighted(0.3, rows()),
        loads,
    )
        .prop_map(
            |(kind, cluster_by, deletion_vectors, inherited, loads)| Scenario {
                kind,
                cluster_by,
                deletion_vectors,
                inherited,
                loads,
            },
        )
}

fn load(lake: &Lake, rows: &[Row]) {
    let numbers = |value: fn(&Row) -> Option<i64>| {
        Arc::new(rows.iter().map(value).collect::<Int64Array>()) as ArrayRef
    };
    let b = Arc::new(rows.iter().map(|row| row.b).collect::<StringArray>()) as ArrayRef;
    let columns = [
        ("a", numbers(|row| row.a)),
        ("b", b),
        ("n", numbers(|row| row.n)),
        ("v", numbers(|row| Some(row.v))),
    ];
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let half = rows.len() / 2;
    lake.engine
        .register_batches(
            "batch",
            vec![batch.slice(0, half), batch.slice(half, rows.len() - half)],
        )
        .unwrap();
}

fn lines(rows: &[Row]) -> Vec<String> {
    let number = |value: Option<i64>| value.map_or("NULL".into(), |value| value.to_string());
    let line = |row: &Row| {
        format!(
            "{}|{}|{}|{}",
            number(row.a),
            row.b.unwrap_or("NULL"),
            number(row.n),
            row.v
        )
    };
    rows.iter().map(line).sorted().collect()
}

async fn play(scenario: Scenario) {
    let Scenario {
        kind,
        cluster_by,
        deletion_vectors,
        inherited: mut table,
        loads,
    } = scenario;
    let lake = Lake::new();
    if let Some(rows) = &table {
        load(&lake, rows);
        lake.run(&Model::sql("t", "from batch").file_sizes(TINY))
            .await;
    }
    let model = kind
        .model()
        .cluster_by(cluster_by)
        .deletion_vectors(deletion_vectors)
        .file_sizes(TINY);
    for (batch, tidy) in loads {
        let batch = if tidy { kind.tidy(batch) } else { batch };
        load(&lake, &batch);
        let files = lake.files("t", "parquet");
        match (
            lake.engine.run(&model).await,
            kind.apply(table.as_deref(), &batch),
        ) {
            (Ok(outcome), Some(expected)) => {
                let before = table.replace(expected.clone()).unwrap_or_default().len() as u64;
                assert_eq!(
                    before + outcome.figures.rows_inserted - outcome.figures.rows_deleted,
                    expected.len() as u64
                );
            }
            (
                Err(
                    Error::DuplicateKey { .. }
                    | Error::NullKey { .. }
                    | Error::PartialPartition { .. }
                    | Error::Rows(_),
                ),
                None,
            ) => assert_eq!(lake.files("t", "parquet"), files),
            (got, expected) => panic!("got {got:?}, expected {expected:?}"),
        }
        if let Some(expected) = &table {
            assert_eq!(lake.rows("select a, b, n, v from t").await, lines(expected));
        }
    }
    assert!(deletion_vectors || lake.files("t", "bin").is_empty());
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn merge_equals_the_plain_way(scenario in scenario(merge())) {
        block_on(play(scenario));
    }

    #[test]
    fn delete_insert_equals_the_plain_way(scenario in scenario(matching().prop_map(Kind::DeleteInsert))) {
        block_on(play(scenario));
    }

    #[test]
    fn insert_overwrite_equals_the_plain_way(scenario in scenario(overwrite())) {
        block_on(play(scenario));
    }
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn append_equals_the_plain_way(scenario in scenario(Just(Kind::Append))) {
        block_on(play(scenario));
    }
}
