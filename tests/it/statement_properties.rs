//! Random scripts against a plain list of rows.

use accrete::Model;
use itertools::Itertools;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::lake::{Lake, TINY, block_on, seeded};

/// The columns `k` and `v`.
type Row = (Option<i64>, i64);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Then {
    Update,
    Delete,
    Nothing,
}

#[derive(Debug, Clone)]
enum Edit {
    Insert(Vec<Row>),
    AddWhereKeyBelow(i64),
    DeleteKeys(Vec<Row>),
    UpdateFrom(Vec<Row>),
    Merge {
        source: Vec<Row>,
        /// For a pair whose source has the greater `v`, and for any other.
        matched: (Then, Then),
        inserts: bool,
        /// For a row that the source lacks, and whose `v` is even.
        by_source: Then,
    },
}

fn values(rows: &[Row]) -> String {
    let key = |key: Option<i64>| key.map_or("null".to_owned(), |key| key.to_string());
    let rows = rows
        .iter()
        .map(|(k, v)| format!("({}::bigint, {v}::bigint)", key(*k)));
    format!("(values {}) s(k, v)", rows.format(", "))
}

impl Edit {
    fn sql(&self) -> String {
        let then = |then: &Then, value: &str| match then {
            Then::Update => format!("update set v = {value}"),
            Then::Delete => "delete".to_owned(),
            Then::Nothing => "do nothing".to_owned(),
        };
        match self {
            Self::Insert(rows) => format!("insert into t select * from {}", values(rows)),
            Self::AddWhereKeyBelow(bound) => format!("update t set v = v + 1 where k < {bound}"),
            Self::DeleteKeys(rows) => {
                format!("delete from t where k in (select k from {})", values(rows))
            }
            Self::UpdateFrom(rows) => {
                format!("update t set v = s.v from {} where t.k = s.k", values(rows))
            }
            Self::Merge {
                source,
                matched,
                inserts,
                by_source,
            } => format!(
                "merge into t using {} on t.k = s.k when matched and s.v > t.v then {} when matched then {} \
                 when not matched then {} when not matched by source and v % 2 = 0 then {}",
                values(source),
                then(&matched.0, "s.v"),
                then(&matched.1, "t.v + s.v"),
                if *inserts { "insert *" } else { "do nothing" },
                then(by_source, "v + 3"),
            ),
        }
    }

    /// What becomes of one stored row, once for each source row that acts on it. `None` deletes it.
    fn fates(&self, (key, stored): Row) -> Vec<Option<i64>> {
        let matching = |source: &[Row]| {
            let rows = source.iter().filter(|row| key.is_some() && row.0 == key);
            rows.map(|row| row.1).collect_vec()
        };
        let fate = |then: Then, value| {
            (then != Then::Nothing).then(|| (then == Then::Update).then_some(value))
        };
        match self {
            Self::Insert(_) => Vec::new(),
            Self::AddWhereKeyBelow(bound) => {
                Vec::from_iter(key.filter(|key| key < bound).map(|_| Some(stored + 1)))
            }
            Self::DeleteKeys(rows) => matching(rows).iter().map(|_| None).collect(),
            Self::UpdateFrom(rows) => matching(rows).into_iter().map(Some).collect(),
            Self::Merge {
                source, by_source, ..
            } if matching(source).is_empty() => {
                Vec::from_iter(fate(*by_source, stored + 3).filter(|_| stored % 2 == 0))
            }
            Self::Merge {
                source, matched, ..
            } => {
                let fates = matching(source)
                    .into_iter()
                    .filter_map(|new| match new > stored {
                        true => fate(matched.0, new),
                        false => fate(matched.1, stored + new),
                    });
                fates.collect()
            }
        }
    }

    /// The next rows, with `counts` of those inserted, updated and deleted raised. `None` if source rows disagree.
    fn apply(&self, stored: &[Row], counts: &mut [u64; 3]) -> Option<Vec<Row>> {
        let is_new = |row: &&Row| row.0.is_none() || stored.iter().all(|old| old.0 != row.0);
        let mut next = match self {
            Self::Insert(rows) => rows.clone(),
            Self::Merge {
                source,
                inserts: true,
                ..
            } => source.iter().filter(is_new).copied().collect(),
            _ => Vec::new(),
        };
        counts[0] += next.len() as u64;
        for &row in stored {
            match self.fates(row).into_iter().unique().at_most_one().ok()? {
                None => next.push(row),
                Some(Some(value)) => {
                    counts[1] += 1;
                    next.push((row.0, value));
                }
                Some(None) => counts[2] += 1,
            }
        }
        Some(next)
    }
}

fn rows(most: usize) -> impl Strategy<Value = Vec<Row>> {
    vec(
        (proptest::option::weighted(0.9, 0..40i64), 0..6i64),
        1..most,
    )
}

fn edit() -> impl Strategy<Value = Edit> {
    let then = || select(vec![Then::Update, Then::Delete, Then::Nothing]);
    let merge = (rows(8), (then(), then()), any::<bool>(), then());
    prop_oneof![
        1 => rows(12).prop_map(Edit::Insert),
        1 => (0..40i64).prop_map(Edit::AddWhereKeyBelow),
        1 => rows(8).prop_map(Edit::DeleteKeys),
        1 => rows(8).prop_map(Edit::UpdateFrom),
        3 => merge.prop_map(|(source, matched, inserts, by_source)| Edit::Merge { source, matched, inserts, by_source }),
    ]
}

/// Runs each script as the hook of a model that adds nothing, so that files stay tiny and may have deletion vectors.
async fn check(first: Vec<Row>, scripts: Vec<Vec<Edit>>, vectors: bool) {
    let lake = Lake::new();
    let model = |query: String| {
        let model = Model::sql("t", query).incremental(accrete::strategy::Append);
        model
            .cluster_by(["k"])
            .file_sizes(TINY)
            .deletion_vectors(vectors)
    };
    let mut version = lake
        .run(&model(format!("from {}", values(&first))))
        .await
        .version;
    let mut stored = first;
    for script in scripts {
        let (sql, mut counts) = (script.iter().map(Edit::sql).join(";\n"), [0; 3]);
        let expected =
            (script.iter()).try_fold(stored.clone(), |rows, edit| edit.apply(&rows, &mut counts));
        let text = sql.clone();
        let hooked = model("select * from t where false".to_owned()).pre_hook(move |context| {
            let sql = text.clone();
            async move { context.connection().execute(&sql).await.map(drop) }
        });
        match (lake.engine.run(&hooked).await, expected) {
            (Ok(outcome), Some(rows)) => {
                let done = outcome.figures;
                assert_eq!(
                    [done.rows_inserted, done.rows_updated, done.rows_deleted],
                    counts,
                    "{sql}"
                );
                assert!(outcome.version <= version.map(|last| last + 1), "{sql}");
                (stored, version) = (rows, outcome.version);
            }
            (Err(error), None) => {
                assert!(error.to_string().contains("with k = "), "{sql}: {error}")
            }
            (ran, expected) => panic!("{sql}: {ran:?}, but expected {expected:?}"),
        }
        let line = |(k, v): &Row| format!("{}|{v}", k.map_or("NULL".to_owned(), |k| k.to_string()));
        assert_eq!(
            lake.rows("from t").await,
            stored.iter().map(line).sorted().collect_vec(),
            "{sql}"
        );
    }
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn scripts_do_what_a_list_of_rows_does(first in rows(60), scripts in vec(vec(edit(), 1..4), 1..4), vectors: bool) {
        block_on(check(first, scripts, vectors));
    }
}
