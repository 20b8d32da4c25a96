#!/usr/bin/env python3
"""Builds TPC-H's 22 queries as auto models, refreshes the orders as TPC-H does, and tells which stay incremental.

A refresh adds 0.1% of the orders with their line items, and deletes as many old ones. An audit then compares each table with
its rebuild. The data and the queries come from DuckDB: pip install duckdb==1.5.5 duckdb-extension-tpch==1.5.5
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

import duckdb
import duckdb_extension_tpch

REFRESHED = {"orders": "o_orderkey", "lineitem": "l_orderkey"}
TABLES = ["customer", "nation", "part", "partsupp", "region", "supplier", *REFRESHED]


def generate(root: Path, scale: float) -> tuple[list[int], list[int]]:
    """Writes the data and the project. Returns the keys of the orders to add, and of those to delete."""
    db = duckdb.connect()
    db.load_extension(str(next(Path(duckdb_extension_tpch.__file__).parent.rglob("tpch.duckdb_extension"))))
    db.sql(f"call dbgen(sf = {scale})")
    for table in TABLES:
        db.sql(f"copy {table} to '{root / table}.parquet'")
    (root / "models").mkdir()
    (root / "dbt_project.yml").write_text("name: tpch\n")
    (root / "macros").mkdir()
    (root / "macros/run.sql").write_text("{% macro run(sql) %}{% do run_query(sql) %}{% endmacro %}")
    for number, query in db.sql("select query_nr, query from tpch_queries()").fetchall():
        (root / f"models/q{number:02}.sql").write_text("{{ config(materialized='materialized_view') }}\n" + query)
    # As in TPC-H's own refresh, both sets lie among the lowest keys.
    keys = [key for (key,) in db.sql(f"select o_orderkey from orders order by 1 limit {int(3000 * scale)}").fetchall()]
    return keys[::2], keys[1::2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accrete", default="target/release/accrete", type=os.path.abspath)
    parser.add_argument("--scale", type=float, default=1.0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)

        def accrete(*words: str) -> None:
            done = subprocess.run([args.accrete, *words], cwd=root, capture_output=True, text=True, check=False)
            if done.returncode:
                raise SystemExit(done.stdout + done.stderr)

        def execute(sql: str) -> None:
            accrete("run-operation", "run", "--args", json.dumps({"sql": sql}))

        def run(*flags: str) -> dict[str, dict]:
            accrete("run", "--threads", "1", *flags)
            results = json.loads((root / "target/run_results.json").read_text())["results"]
            return {result["unique_id"].split(".")[-1]: result for result in results}

        added, deleted = (", ".join(map(str, keys)) for keys in generate(root, args.scale))
        for table in TABLES:
            if table not in REFRESHED:
                execute(f"create table {table} as from '{table}.parquet'")
        # Selecting the doomed orders again starts the tables' deletion vectors, without which a delete rewrites whole files.
        for table, key in REFRESHED.items():
            (root / f"models/{table}.sql").write_text(
                f"{{{{ config(materialized='incremental', incremental_strategy='delete+insert', unique_key='{key}') }}}} "
                f"from '{table}.parquet' where {key} "
                f"{{% if is_incremental() %}} in ({added}, {deleted}) {{% else %}} not in ({added}) {{% endif %}}"
            )
        inputs, queries = ("--select", *REFRESHED), ("--exclude", *REFRESHED)
        run(*inputs)
        run(*queries)
        run(*inputs)
        for table, key in REFRESHED.items():
            execute(f"delete from {table} where {key} in ({deleted})")
        refreshes = run(*queries)
        accrete("audit", *queries)
        rebuilds = run("--full-refresh", *queries)

    print("| Query | Refresh | ms | Rebuild, ms | Gain |\n|---|---|---|---|---|")
    for name, refresh in sorted(refreshes.items()):
        own, whole = refresh["execution_time"], rebuilds[name]["execution_time"]
        print(f"| {name} | {refresh['message']} | {own * 1000:.0f} | {whole * 1000:.0f} | {whole / own:.1f}x |")


if __name__ == "__main__":
    main()
