"""One step of one library peer, run in the project's folder: peer.py ENGINE WORKLOAD STEP.

Prints JSON. The clock covers opening the table, the work and the commit, but not Python's start or imports.
"""

import importlib.util
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import duckdb
from workloads import CHECKSUM, COLUMNS, READS, WORKLOADS, Workload

SOURCE = f"select {COLUMNS} from 'landing/*.parquet'"
QUERIES = {"checksum": CHECKSUM, **READS}


def sql_step(db: duckdb.DuckDBPyConnection, workload: Workload, step: str) -> list:
    if step in QUERIES:
        return db.sql(QUERIES[step].format(this="events")).fetchall()
    if step == "full":
        db.sql(f"create table events as {SOURCE}")
        return []
    db.sql("begin")
    db.sql(f"create temp table batch as {SOURCE} where {workload.filter.format(this='events')}")
    if workload.key:
        db.sql(
            f"merge into events using batch on events.{workload.key} = batch.{workload.key}"
            " when matched then update when not matched then insert"
        )
    else:
        if workload.strategy == "insert_overwrite":
            db.sql("delete from events where event_date in (select distinct event_date from batch)")
        db.sql("insert into events from batch")
    db.sql("commit")
    return []


def native(workload: Workload, step: str) -> Callable[[], list]:
    def run() -> list:
        with duckdb.connect("race.duckdb") as db:
            return sql_step(db, workload, step)

    return run


def ducklake(workload: Workload, step: str) -> Callable[[], list]:
    package = importlib.util.find_spec("duckdb_extension_ducklake")
    assert package and package.origin, "run install-peers first"
    extension = next(Path(package.origin).parent.rglob("ducklake.duckdb_extension"))
    db = duckdb.connect()
    db.sql(f"load '{extension}'")

    def run() -> list:
        with db:
            db.sql("attach 'ducklake:race.ducklake' as lake (data_path 'lake/'); use lake")
            return sql_step(db, workload, step)

    return run


def delta_rs(workload: Workload, step: str) -> Callable[[], list]:
    """DuckDB selects the batch and delta-rs writes it, as the two are commonly paired."""
    import pyarrow as pa
    import pyarrow.compute as pc
    from deltalake import DeltaTable, QueryBuilder, write_deltalake

    overwrite = workload.strategy == "insert_overwrite"

    def run() -> list:
        if step == "full":
            rows = duckdb.connect().sql(SOURCE).to_arrow_reader()
            write_deltalake("lake", rows, partition_by=["event_date"] if overwrite else None)
            return []
        table = DeltaTable("lake")
        if step in QUERIES:
            result = QueryBuilder().register("events", table).execute(QUERIES[step].format(this="events"))
            return [list(row.values()) for row in pa.table(result.read_all()).to_pylist()]
        files = pa.table(table.get_add_actions(flatten=True))
        column, statistic = ("event_date", "partition") if overwrite else ("loaded_at", "max")
        marks = pa.table({column: files[f"{statistic}.{column}"]})
        if not overwrite:  # the log's maximum is cut to milliseconds, so it can only narrow the search
            exact = f"select max(loaded_at) as loaded_at from events where loaded_at >= '{pc.max(marks[column])}'"
            marks = pa.table(QueryBuilder().register("events", table).execute(exact).read_all())
        db = duckdb.connect()
        db.register("marks", marks)
        batch = db.sql(f"{SOURCE} where {workload.filter.format(this='marks')}").to_arrow_table()
        if not batch.num_rows:
            return []
        if workload.key:
            on = f"t.{workload.key} = s.{workload.key}"
            merge = table.merge(batch, on, source_alias="s", target_alias="t", streamed_exec=False)
            merge.when_matched_update_all().when_not_matched_insert_all().execute()
        elif overwrite:
            first = pc.min(batch["event_date"]).as_py()
            write_deltalake(table, batch, mode="overwrite", predicate=f"event_date >= '{first}'")
        else:
            write_deltalake(table, batch, mode="append")
        return []

    return run


def copy(workload: Workload, step: str) -> Callable[[], list]:
    """A yardstick, not a rival: DuckDB decodes the newest file and encodes it as Parquet again."""
    newest = max(Path("landing").iterdir(), key=lambda path: path.name)
    source = SOURCE if step == "full" else f"from '{newest}'"
    db = duckdb.connect()

    def run() -> list:
        db.sql(f"copy ({source}) to 'copy.parquet'")
        return []

    return run


if __name__ == "__main__":
    engine, name, step = sys.argv[1:]
    prepare = {"duckdb": native, "ducklake": ducklake, "delta-rs": delta_rs, "copy": copy}[engine]
    work = prepare(WORKLOADS[name], step)
    started = time.perf_counter()
    rows = work()
    print("\n" + json.dumps({"seconds": time.perf_counter() - started, "rows": rows}, default=str))
