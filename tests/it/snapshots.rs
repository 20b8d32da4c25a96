//! Snapshots through the library, on an injected clock, against a plain list of versions.

use std::collections::BTreeMap;

use accrete::chrono::{NaiveDateTime, TimeDelta};
use accrete::strategy::{CheckColumns, HardDeletes, Key, MetaColumns, OnSchemaChange, Snapshot};
use accrete::{Action, FileSizes, Model, RunOptions};
use itertools::Itertools;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;

use crate::lake::{Lake, TINY, block_on, seeded};

const FAR: &str = "timestamp '9999-12-31'";

fn day(days: i64) -> NaiveDateTime {
    "2024-01-01T00:00:00".parse::<NaiveDateTime>().unwrap() + TimeDelta::days(days)
}

/// A source of `id`, `v` and `at`, which is in days.
fn source(rows: impl IntoIterator<Item = (i64, i64, i64)>) -> String {
    let rows = rows
        .into_iter()
        .chain([(-1, 0, 0)])
        .map(|(id, v, at)| format!("({id}, {v}, timestamp '{}')", day(at)))
        .join(", ");
    format!("select * from (values {rows}) s(id, v, at) where id >= 0")
}

#[derive(Debug, Clone, Copy)]
struct Version {
    id: i64,
    v: i64,
    updated: i64,
    from: i64,
    to: Option<i64>,
    deleted: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    Timestamp,
    Check,
    CheckWithTime,
}

/// One run, a row at a time.
fn advance(
    history: &mut Vec<Version>,
    kind: Kind,
    deletes: HardDeletes,
    rows: &BTreeMap<i64, (i64, i64)>,
    now: i64,
) {
    for open in (0..history.len())
        .filter(|&old| history[old].to.is_none())
        .collect_vec()
    {
        let old = history[open];
        if !rows.contains_key(&old.id) && !old.deleted && deletes != HardDeletes::Ignore {
            let end = now.max(old.from);
            history[open].to = Some(end);
            history.extend((deletes == HardDeletes::NewRecord).then_some(Version {
                updated: now,
                from: end,
                deleted: true,
                ..old
            }));
        }
    }
    for (&id, &(v, at)) in rows {
        let time = if kind == Kind::Check { now } else { at };
        if let Some(old) = history
            .iter_mut()
            .find(|old| old.id == id && old.to.is_none())
        {
            if !old.deleted
                && (if kind == Kind::Timestamp {
                    time <= old.updated
                } else {
                    v == old.v
                })
            {
                continue;
            }
            old.to = Some(time.max(old.from));
        }
        let from = history
            .iter()
            .filter(|old| old.id == id)
            .filter_map(|old| old.to)
            .fold(time, i64::max);
        history.push(Version {
            id,
            v,
            updated: time,
            from,
            to: None,
            deleted: false,
        });
    }
}

/// The stored versions as `id|v|from|to`, once it is known that those of a key do not overlap.
async fn stored(lake: &Lake, more: &str) -> Vec<String> {
    let end = |of: &str| format!("coalesce({of}.dbt_valid_to, {FAR})");
    // A version that lasts at all overlaps itself, and must overlap no other.
    let pairs = format!(
        "select a.id from s a join s b on a.id = b.id where a.dbt_valid_from < {} and b.dbt_valid_from < {}",
        end("b"),
        end("a")
    );
    assert_eq!(
        lake.rows(&pairs).await,
        lake.rows(&format!(
            "select id from s where dbt_valid_from <> {}",
            end("s")
        ))
        .await
    );
    let days = |time: &str| format!("datediff('day', timestamp '2024-01-01', {time})");
    lake.rows(&format!(
        "select id, v, {}, {}{more} from s",
        days("dbt_valid_from"),
        days(&format!("nullif(dbt_valid_to, {FAR})"))
    ))
    .await
}

fn line(id: i64, v: i64, from: i64, to: Option<i64>) -> String {
    format!(
        "{id}|{v}|{from}|{}",
        to.map_or("NULL".into(), |to| to.to_string())
    )
}

fn with_end(snapshot: Snapshot, far: bool) -> Snapshot {
    if far {
        snapshot.valid_to_current("date '9999-12-31'")
    } else {
        snapshot
    }
}

proptest! {
    #![proptest_config(seeded(20))]

    #[test]
    fn versions_equal_the_plain_way_and_never_overlap(
        kind in select(vec![Kind::Timestamp, Kind::Check, Kind::CheckWithTime]),
        deletes in select(vec![HardDeletes::Ignore, HardDeletes::Invalidate, HardDeletes::NewRecord]),
        far in any::<bool>(),
        loads in vec((btree_map(0..14i64, (0..3i64, -12..4i64), 0..14), 0..6i64), 2..6),
    ) {
        block_on(async {
            let lake = Lake::new();
            let check = Snapshot::check("id", CheckColumns::Only(vec!["V".into()]));
            let snapshot = match kind {
                Kind::Timestamp => Snapshot::timestamp("id", "at"),
                Kind::Check => check,
                Kind::CheckWithTime => check.updated_at("at"),
            };
            let snapshot = with_end(snapshot.hard_deletes(deletes), far);
            let (mut history, mut now) = (Vec::new(), 20);
            for (rows, wait) in loads {
                now += wait;
                lake.set_clock(day(now));
                let rows: BTreeMap<_, _> = rows.into_iter().map(|(id, (v, age))| (id, (v, now + age))).collect();
                let model = Model::sql("s", source(rows.iter().map(|(&id, &(v, at))| (id, v, at))));
                let model = model.snapshot(snapshot.clone()).file_sizes(TINY);
                lake.run(&model).await;
                advance(&mut history, kind, deletes, &rows, now);
                let marks = if deletes == HardDeletes::NewRecord { ", dbt_is_deleted = 'True'" } else { ", false" };
                let expected = history.iter().map(|old| format!("{}|{}", line(old.id, old.v, old.from, old.to), old.deleted));
                assert_eq!(stored(&lake, marks).await, expected.sorted().collect_vec());
                assert_eq!(lake.run(&model).await.action, Action::Unchanged);
            }
        });
    }

    #[test]
    fn a_log_gives_the_same_chain_in_any_order(loads in vec(vec((0..5i64, 0..15i64), 0..16), 1..5), far in any::<bool>()) {
        block_on(async {
            let lake = Lake::new();
            let mut all = Vec::new();
            for load in loads {
                let model = Model::sql("s", source(load.iter().map(|&(id, at)| (id, at * 10, at))));
                let model = model.snapshot(with_end(Snapshot::changes("id", "at"), far)).file_sizes(TINY);
                lake.run(&model).await;
                all.extend(load);
                let next = |id, at| all.iter().filter(|other| other.0 == id && other.1 > at).map(|other| other.1).min();
                let expected = all.iter().unique().map(|&(id, at)| line(id, at * 10, at, next(id, at)));
                assert_eq!(stored(&lake, "").await, expected.sorted().collect_vec());
                assert_eq!(lake.run(&model).await.action, Action::Unchanged);
            }
        });
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_parquet_source_is_read_whole_only_where_it_changed() {
    let lake = Lake::new();
    let snapshots = [
        Snapshot::timestamp(Key::new(["id", "part"]), "at"),
        Snapshot::check("id", CheckColumns::Only(vec!["v".into()]))
            .hard_deletes(HardDeletes::NewRecord),
    ];
    // The second run changes only keys without a NULL, the third all kinds, and the last none.
    for (run, ids) in [
        "range < 0",
        "range in (1, 2, 14)",
        "range % 997 = 0",
        "range % 997 = 0",
    ]
    .iter()
    .enumerate()
    {
        let version = format!("if({ids}, {}, 0)", run.min(2));
        lake.set_clock(day(run as i64));
        lake.execute(&format!(
            "copy (select range as id, nullif(range % 3, 0) as part, {version} as v, date '2020-01-01' + {version} as at, \
             sha256(range::text) || sha256((-range)::text) as wide from range({}, 10000)) to 's.parquet'",
            run.min(2) / 2 * 5,
        ))
        .await;
        for (at, snapshot) in snapshots.iter().enumerate() {
            let mut read = Vec::new();
            // A limit keeps the source from being read twice.
            for (name, end) in [("twice", ""), ("once", "limit 10000")] {
                let model = Model::sql(
                    format!("{name}{at}").as_str(),
                    format!("from 's.parquet' where id <> 7 {end}"),
                );
                read.push(
                    lake.run(&model.snapshot(snapshot.clone()))
                        .await
                        .figures
                        .bytes_read,
                );
            }
            let sums =
                |name| format!("select count(*), sum(hash(t::text)::hugeint) from {name}{at} t");
            assert_eq!(
                lake.rows(&sums("twice")).await,
                lake.rows(&sums("once")).await
            );
            assert!(run < 3 || read[0] * 4 < read[1], "{read:?}");
        }
    }
}

#[tokio::test]
async fn ids_are_dbts() {
    let lake = Lake::new();
    let snapshot =
        Snapshot::timestamp(Key::new(["id", "part"]), "at").hard_deletes(HardDeletes::NewRecord);
    let row = "select 7 as id, null::text as part, timestamp '2024-03-09 13:00:00.250' as at";
    lake.run(&Model::sql("s", row).snapshot(snapshot.clone()))
        .await;
    lake.set_clock(day(100));
    lake.run(&Model::sql("s", format!("{row} where false")).snapshot(snapshot))
        .await;
    let first = "md5('7||2024-03-09 13:00:00.25')";
    let expected = lake
        .rows(&format!(
            "select {first} union all select md5({first} || '|2024-04-10 00:00:00')"
        ))
        .await;
    assert_eq!(lake.rows("select dbt_scd_id from s").await, expected);
}

#[tokio::test]
async fn nothing_erases_history() {
    let lake = Lake::new();
    let model = |query| {
        Model::sql("s", query)
            .snapshot(Snapshot::check("id", CheckColumns::All))
            .on_schema_change(OnSchemaChange::SyncAllColumns)
    };
    lake.run(&model("select 1 as id, 'a' as old")).await;
    assert_eq!(
        lake.run(&model("select 1 as id")).await.action,
        Action::Unchanged
    );
    let refresh = RunOptions {
        full_refresh: true,
        ..RunOptions::default()
    };
    lake.engine
        .run_with(&model("select 1 as id, null::int as new"), refresh)
        .await
        .unwrap();
    let error = lake.error(&Model::sql("s", "select 1 as id")).await;
    assert!(
        matches!(error, accrete::Error::HistoryLoss { .. }),
        "{error}"
    );
    assert_eq!(
        lake.rows("select old, new, dbt_valid_to is null from s")
            .await,
        ["NULL|NULL|true", "a|NULL|false"]
    );
}

#[tokio::test]
async fn the_end_of_open_versions_can_be_set_but_not_changed() {
    let lake = Lake::new();
    let model = |at, end: Option<&str>| {
        let snapshot = Snapshot::timestamp("id", "at");
        Model::sql("s", source([(1, at, at)]))
            .snapshot(end.into_iter().fold(snapshot, Snapshot::valid_to_current))
    };
    lake.run(&model(1, None)).await;
    lake.run(&model(2, Some(FAR))).await;
    for end in [None, Some("date '2999-01-01'")] {
        assert!(
            lake.refusal(&model(3, end))
                .await
                .contains("dbt_valid_to_current = 9999-12-31")
        );
    }
    assert_eq!(stored(&lake, "").await, ["1|1|1|2", "1|2|2|NULL"]);
}

#[tokio::test]
async fn closed_history_is_not_read() {
    let lake = Lake::new();
    let sizes = FileSizes {
        page_rows: 500,
        ..FileSizes::default()
    };
    let mut read = Vec::new();
    for run in 0..10 {
        lake.set_clock(day(run));
        let model = Model::sql(
            "s",
            format!("select md5(range::text) as id, {run} as v from range(2000)"),
        );
        let snapshot =
            Snapshot::check("id", CheckColumns::All).hard_deletes(HardDeletes::Invalidate);
        read.push(
            lake.run(&model.snapshot(snapshot).file_sizes(sizes))
                .await
                .figures
                .files_read,
        );
    }
    assert_eq!(read[1..], [1; 9]);
}

#[tokio::test]
async fn upkeep_keeps_closed_versions_apart_from_open_ones() {
    let lake = Lake::new();
    let sizes = FileSizes {
        file_rows: 40_000,
        row_group_rows: 4000,
        page_rows: 100,
    };
    let mut read = Vec::new();
    for run in 0..27 {
        // Each run changes another quarter of the keys.
        let query =
            format!("select md5(range::text) as id, ({run} + range) // 4 as v from range(800)");
        let model = Model::sql("s", query).snapshot(Snapshot::check("id", CheckColumns::All));
        lake.set_clock(day(run));
        read.push(lake.run(&model.file_sizes(sizes)).await.figures.files_read);
    }
    assert!(
        read[5..].iter().any(|files| *files > 8),
        "no upkeep: {read:?}"
    );
    assert_eq!(read[20..].iter().min(), Some(&4), "{read:?}");
}

#[tokio::test]
async fn bad_input_is_refused_and_changes_nothing() {
    let lake = Lake::new();
    let timestamp = || Snapshot::timestamp("id", "at");
    lake.run(&Model::sql("s", source([(1, 1, 1)])).snapshot(timestamp()))
        .await;
    let renamed = MetaColumns {
        valid_to: "until".into(),
        ..MetaColumns::default()
    };
    let cases = [
        (
            source([(4711, 1, 2), (4711, 1, 3)]),
            timestamp(),
            "id = 4711",
        ),
        (
            source([(1, 2, 2)]),
            timestamp().meta_columns(renamed),
            "lacks the snapshot columns until",
        ),
        (
            source([(1, 2, 2)]),
            timestamp().hard_deletes(HardDeletes::NewRecord),
            "lacks the snapshot columns dbt_is_deleted",
        ),
        (
            source([(1, 2, 2)]),
            Snapshot::timestamp("id", "when"),
            "updated_at \"when\"",
        ),
        (
            source([(1, 2, 2)]),
            Snapshot::check("id", CheckColumns::Only(vec!["w".into()])),
            "check_cols \"w\"",
        ),
        (
            source([(1, 2, 2), (1, 3, 2)]),
            Snapshot::changes("id", "at"),
            "at the same time",
        ),
        (
            "select 1 as id, 1 as v, null::timestamp as at".into(),
            Snapshot::changes("id", "at"),
            "updated_at is NULL",
        ),
        (
            "select 1 as id, 1 as v, now()::timestamp as at, 'x' as dbt_scd_id".into(),
            timestamp(),
            "adds itself",
        ),
    ];
    for (query, snapshot, words) in cases {
        let message = lake
            .refusal(&Model::sql("s", query).snapshot(snapshot))
            .await;
        assert!(message.contains(words), "{message}");
    }
    assert_eq!(lake.files("s", "parquet").len(), 1);
}
