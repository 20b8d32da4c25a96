"""Checks that delta-rs, DuckDB and Polars read accrete's tables, and that accrete reads theirs.

Usage: other_readers.py PATH_TO_ACCRETE
"""

import importlib.util
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import duckdb
import polars as pl
import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder, write_deltalake

ROWS = """
    select range as id, {run} as run, md5(range::varchar) as hash, 'kind ' || range % 5 as kind,
           nullif(range % 7, 0)::smallint as small, (range * 0.37)::decimal(12, 2) as price,
           (range * 0.37)::decimal(30, 2) as wide, range / 3 as ratio, range % 2 = 0 as even,
           date '2024-01-01' + (range // 1000)::int as day,
           timestamp '2024-01-01' + to_microseconds(range * 1000001) as zoneless,
           timestamptz '2024-01-01 00:00:00+00' + to_microseconds(range) as instant,
           {{'tags': ['a', range::varchar], 'n': range}} as nested, map(['k'], [range]) as pairs
    from range({start}, {stop}, {step})
"""
FILTERS = [
    "true",
    "zoneless >= timestamp '2024-01-01 08:19:59.029999'",
    "price = 3.70 or wide > 11099 and wide < 11200 or wide > 38849",
    "hash > 'fff'",
    "small is null and day = date '2024-01-03'",
]


def connect() -> duckdb.DuckDBPyConnection:
    package = importlib.util.find_spec("duckdb_extension_delta")
    assert package and package.origin
    extension = next(Path(package.origin).parent.rglob("delta.duckdb_extension"))
    db = duckdb.connect()
    db.sql(f"load '{extension}'; set TimeZone = 'UTC'")
    return db


def readers(db: duckdb.DuckDBPyConnection, table: Path) -> dict[str, Callable[[str], pa.Table]]:
    def delta_rs(where: str) -> pa.Table:
        builder = QueryBuilder().register("t", DeltaTable(table))
        return pa.table(builder.execute(f"select * from t where {where}").read_all())

    def polars(where: str) -> pa.Table:
        return pl.scan_delta(str(table)).filter(pl.sql_expr(where)).collect().to_arrow()

    def duck(where: str) -> pa.Table:
        return db.sql(f"from delta_scan('{table}') where {where}").to_arrow_table()

    return {"delta-rs": delta_rs, "DuckDB": duck, "Polars": polars}


def they_read_ours(accrete: str, root: Path) -> None:
    """Enough merges for deletion vectors, compaction and a checkpoint; then restores and a vacuum."""
    db = connect()
    (root / "models").mkdir()
    (root / "dbt_project.yml").write_text("name: shop\n")
    config = "{{ config(materialized='incremental', unique_key='id', cluster_by='zoneless') }}"
    (root / "models/t.sql").write_text(f"{config} select * from 'batch.parquet'")
    db.sql(f"create table expected as {ROWS.format(run=0, start=0, stop=0, step=1)}")
    for run in range(20):
        # A table of under 100,000 rows would be rewritten, and get no deletion vectors.
        rows = ROWS.format(run=run, start=run, stop=105000 + run * 50, step=1 + run * 101)
        db.sql(f"copy ({rows}) to '{root}/batch.parquet'")
        db.sql(f"delete from expected where id in (select id from ({rows})); insert into expected {rows}")
        subprocess.run([accrete, "run"], cwd=root, check=True, capture_output=True)
    for command in (["restore", "t", "--to", "3"], ["restore", "t", "--to", "19"], ["vacuum", "--retain", "0s"]):
        subprocess.run([accrete, *command], cwd=root, check=True, capture_output=True)
    table = root / "lake/shop/main/t"
    assert list(table.glob("*.bin")) and list(table.glob("_delta_log/*.checkpoint.parquet"))
    for name, read in readers(db, table).items():
        for where in FILTERS:
            got = sorted(read(where).to_pylist(), key=lambda row: row["id"])
            want = db.sql(f"from expected where {where} order by id").to_arrow_table().to_pylist()
            assert want and len(got) == len(want), (name, where, len(got), len(want))
            for got_row, want_row in zip(got, want, strict=True):
                assert got_row == want_row, (name, where, got_row, want_row)


def we_read_theirs(accrete: str, root: Path) -> None:
    """delta-rs cuts timestamps in its statistics, and keeps partition values out of the files."""
    db = connect()
    db.sql(f"create table expected as {ROWS.format(run=0, start=0, stop=30000, step=1)}")
    write_deltalake(root / "theirs", db.sql("from expected").to_arrow_table(), partition_by=["kind", "small"])
    DeltaTable(root / "theirs").delete("id % 11 = 0")
    db.sql("delete from expected where id % 11 = 0")
    for where in [*FILTERS, "kind = 'kind 2'", "zoneless >= (select max(zoneless) from {t})"]:
        query = "select id, kind, small from {t} where " + where + " order by id"
        argv = [accrete, "query", query.format(t="delta_scan('theirs')"), "--output", "json"]
        got = json.loads(subprocess.run(argv, cwd=root, check=True, capture_output=True).stdout)
        assert got and got == db.sql(query.format(t="expected")).to_arrow_table().to_pylist(), where


def we_share_a_table(accrete: str, root: Path) -> None:
    """delta-rs writes between our runs, and everyone reads what restore and vacuum leave."""
    (root / "models").mkdir()
    (root / "dbt_project.yml").write_text("name: shop\n")
    config = "{{ config(materialized='incremental', unique_key='id', deletion_vectors=false) }}"
    rows = (
        "select range as id, {{ var('v', 0) }}::bigint as v from range({{ var('v', 0) }}, 100, {{ var('v', 0) + 1 }})"
    )
    (root / "models/t.sql").write_text(f"{config} {rows}")
    table, db = root / "lake/shop/main/t", connect()
    expected: dict[int, int] = {}

    def ours(*args: str) -> str:
        return subprocess.run([accrete, *args], cwd=root, check=True, capture_output=True, text=True).stdout

    def merge(v: int) -> None:
        ours("run", "--vars", f"{{v: {v}}}")
        expected.update(dict.fromkeys(range(v, 100, v + 1), v))

    def check() -> None:
        found = {name: read("true").to_pylist() for name, read in readers(db, table).items()}
        found["accrete"] = json.loads(ours("query", "from t", "--output", "json"))
        for name, got in found.items():
            assert sorted((row["id"], row["v"]) for row in got) == sorted(expected.items()), name

    merge(0)
    write_deltalake(table, pa.table({"id": [200, 201], "v": [-1, -1]}), mode="append")
    DeltaTable(table).delete("id % 10 = 0 and id < 200")
    expected = {key: v for key, v in expected.items() if key % 10} | {200: -1, 201: -1}
    theirs, then = DeltaTable(table).version(), dict(expected)
    merge(4)
    DeltaTable(table).optimize.compact()
    DeltaTable(table).create_checkpoint()
    merge(6)
    check()
    ours("restore", "t", "--to", str(theirs))
    expected = then
    check()
    ours("vacuum", "--retain", "0s")
    assert {str(file) for file in table.glob("*.parquet")} == set(DeltaTable(table).file_uris())
    check()
    history = json.loads(ours("history", "t", "--output", "json"))
    assert [row["version"] for row in history] == [commit["version"] for commit in DeltaTable(table).history()]
    DeltaTable(table).alter.set_table_properties({"delta.logRetentionDuration": "interval 0 seconds"})
    DeltaTable(table).create_checkpoint()
    DeltaTable(table).cleanup_metadata()
    assert not (table / "_delta_log" / f"{0:020}.json").exists()
    merge(8)
    ours("vacuum", "--retain", "0s")
    check()
    DeltaTable(table).alter.add_constraint({"positive": "id >= 0"})
    refused = subprocess.run([accrete, "run"], cwd=root, check=False, capture_output=True, text=True)
    assert refused.returncode == 1 and "checkConstraints" in refused.stderr, refused.stderr


def main() -> None:
    checks = [they_read_ours, we_read_theirs, we_share_a_table]
    for check in checks:
        with tempfile.TemporaryDirectory() as folder:
            check(str(Path(sys.argv[1]).resolve()), Path(folder))
    print(f"{len(checks)} passed, 0 failed")


if __name__ == "__main__":
    main()
