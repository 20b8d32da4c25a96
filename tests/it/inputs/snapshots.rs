//! A snapshot that reads its inputs' changes, against one that compares its whole source.

use accrete::chrono::{NaiveDateTime, TimeDelta};
use accrete::strategy::{CheckColumns, HardDeletes, Merge, RefreshMode, Snapshot};
use accrete::{Action, FileSizes, Model};

use crate::lake::{Lake, TINY};

#[tokio::test]
async fn its_rows_are_those_of_the_full_comparison() {
    use HardDeletes::*;
    let timestamp = || Snapshot::timestamp("id", "at");
    let check = || Snapshot::check("id", CheckColumns::All);
    let joined = "select t.*, name from t join d using (v) where v < 4";
    let cases = [
        (timestamp(), "from t"),
        (timestamp().hard_deletes(NewRecord), joined),
        (check().hard_deletes(Invalidate), "from t where v <> 2"),
        (check().hard_deletes(NewRecord), joined),
        (check(), "select v as id, count(*) as n from t group by v"),
        (
            check().hard_deletes(Invalidate),
            "from t where v >= (select avg(v) from t)",
        ),
        (Snapshot::changes("id", "at"), "from t"),
    ];
    for (seed, (settings, query)) in cases.into_iter().enumerate() {
        let (lake, mut random) = (Lake::new(), fastrand::Rng::with_seed(seed as u64));
        let time = |days: i64| NaiveDateTime::default() + TimeDelta::days(20_000 + days);
        let rows = format!(
            "select range as id, range % 5 as v, timestamp '{}' as at from range(20)",
            time(0)
        );
        lake.execute(&format!("create table t as {rows}")).await;
        (lake.execute("create table d as select range as v, 'a' as name from range(5)")).await;
        let model = |name: &str, mode| {
            let model = Model::sql(name, query).snapshot(settings.clone());
            model.file_sizes(TINY).refresh_mode(mode)
        };
        for step in 1..8 {
            lake.set_clock(time(step));
            lake.run(&model("follows", RefreshMode::Incremental)).await;
            lake.run(&model("whole", RefreshMode::Full)).await;
            assert_eq!(
                lake.rows("from follows").await,
                lake.rows("from whole").await,
                "{query}, step {step}"
            );
            // Each time is new, and some lie before the stored ones.
            let at = time(random.i64(-3..step)) + TimeDelta::minutes(step);
            let (id, v) = (random.u32(..7), random.u32(..5));
            let mut statements = vec![
                format!("delete from t where id % 7 = {id}"),
                format!(
                    "insert into t select {id} + 7 * range, {v}, timestamp '{at}' from range({})",
                    step % 3
                ),
            ];
            statements.extend(
                (step % 2 == 0).then(|| format!("update d set name = '{step}' where v = {v}")),
            );
            lake.execute(&statements.join(";")).await;
        }
    }
}

#[tokio::test]
async fn it_reads_what_changed_and_still_refuses_a_repeated_key() {
    let lake = Lake::new();
    let sizes = FileSizes {
        row_group_rows: 8192,
        page_rows: 1024,
        ..FileSizes::default()
    };
    // Unlike a statement, a model gives its table deletion vectors.
    let load = async |rows: &str| {
        let model = Model::sql(
            "t",
            format!("select id::bigint as id, v::ubigint as v from ({rows}) r(id, v)"),
        );
        lake.run(&model.incremental(Merge::new("id")).file_sizes(sizes))
            .await;
    };
    load("select range, hash(range) from range(120000)").await;
    let settings = Snapshot::check("id", CheckColumns::All).hard_deletes(HardDeletes::Invalidate);
    let model = Model::sql("s", "from t")
        .snapshot(settings)
        .file_sizes(sizes);
    let whole = lake.run(&model).await.figures.bytes_read;
    let outcome = lake.run(&model).await;
    assert_eq!(
        (outcome.action, outcome.figures.files_read),
        (Action::Unchanged, 0)
    );

    load("select 5, 0").await;
    lake.execute("delete from t where id = 6").await;
    let outcome = lake.run(&model).await;
    assert!(
        outcome.figures.bytes_read < whole / 2 && outcome.warnings.is_empty(),
        "{outcome:?}"
    );
    let closed = "select id from s where dbt_valid_to is not null";
    assert_eq!(lake.rows(closed).await, ["5", "6"]);
    lake.execute("insert into t values (90000, 1)").await;
    assert!(lake.refusal(&model).await.contains("id = 90000"));
}

#[tokio::test]
async fn a_change_to_its_settings_or_its_table_is_not_missed() {
    let lake = Lake::new();
    lake.execute("create table t as from (values (1), (2)) r(id)")
        .await;
    let check = Snapshot::check("id", CheckColumns::All);
    let open = async |settings: &Snapshot| {
        lake.run(&Model::sql("s", "from t").snapshot(settings.clone()))
            .await;
        lake.rows("select id from s where dbt_valid_to is null")
            .await
    };
    open(&check).await;
    lake.execute("delete from s where id = 1").await;
    assert_eq!(open(&check).await, ["1", "2"]);
    lake.execute("delete from t where id = 2; insert into t values (3)")
        .await;
    assert_eq!(open(&check).await, ["1", "2", "3"]);
    assert_eq!(
        open(&check.hard_deletes(HardDeletes::Invalidate)).await,
        ["1", "3"]
    );
}
