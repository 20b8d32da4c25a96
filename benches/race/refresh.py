#!/usr/bin/env python3
"""Times whole builds of a project of plain queries after small changes, against DuckDB building it anew, and compares the rows."""

import argparse
import json
import os
import re
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import duckdb
import pyarrow as pa
import yaml
from deltalake import DeltaTable, QueryBuilder
from models import generate, named_queries, run
from results import agree

HERE = Path(__file__).resolve().parent
SHARE = 0.001
TESTS = {
    "unique": "select {0} from {this} where {0} is not null group by 1 having count(*) > 1",
    "not_null": "select {0} from {this} where {0} is null",
    "accepted_values": "select {0} from {this} group by 1 having not list_contains(string_split('{1}', ','), {0})",
    "relationships": "select c.{0} from {this} c left join {1} p on c.{0} = p.{0} where c.{0} is not null and p.{0} is null",
}


@dataclass
class Project:
    """In a query, `{name}` stands for another model or for one of `files`."""

    queries: dict[str, str]
    files: dict[str, str]
    loaders: dict[str, str] = field(default_factory=dict)  # models that take in the changes, untimed

    def tests(self, name: str) -> list[list[str]]:
        line = re.match(r"-- tests: (.*)", self.queries[name])
        return [test.split() for test in line[1].split(";")] if line else []

    def write(self, root: Path, materialized: str) -> None:
        (root / "models").mkdir(parents=True)
        (root / "dbt_project.yml").write_text(f"name: race\nmodels: {{race: {{+materialized: {materialized}}}}}\n")
        names = {name: f"{{{{ ref('{name}') }}}}" for name in self.queries | self.loaders}
        names |= {name: f"{{{{ source('raw', '{name}') }}}}" for name in self.files}
        for name, sql in ({name: sql.format(**names) for name, sql in self.queries.items()} | self.loaders).items():
            (root / f"models/{name}.sql").write_text(sql)
        tables = [{"name": name, "config": {"external_location": glob}} for name, glob in self.files.items()]
        models = [
            {"name": name, "data_tests": [generic_test(*test) for test in self.tests(name)]} for name in self.queries
        ]
        (root / "models/schema.yml").write_text(
            yaml.safe_dump({"sources": [{"name": "raw", "tables": tables}], "models": models})
        )

    def build_in(self, db: duckdb.DuckDBPyConnection) -> dict[str, float]:
        names = {name: name for name in self.queries | self.loaders} | {
            name: f"'{glob}'" for name, glob in self.files.items()
        }
        seconds = {"tests": 0.0}
        for name, sql in self.queries.items():
            started = time.perf_counter()
            db.sql(f"create or replace table {name} as\n{sql.format(**names)}")
            seconds[name] = time.perf_counter() - started
            for kind, *words in self.tests(name):
                assert db.sql(f"select count(*) from ({TESTS[kind].format(*words, this=name)})").fetchall() == [(0,)]
            seconds["tests"] += time.perf_counter() - started - seconds[name]
        return seconds


def generic_test(kind: str, column: str, other: str = "") -> dict:
    more: dict[str, dict] = {
        "accepted_values": {"values": other.split(",")},
        "relationships": {"to": f"ref('{other}')", "field": column},
    }
    return {kind: {"arguments": {"column_name": column} | more.get(kind, {})}}


def land_shop(db: duckdb.DuckDBPyConnection, lines: int, step: int) -> None:
    """Step 0 is a year. Each later one adds orders, updates and deletes recent ones, moves customers and exports the products again."""
    orders, people, new = lines // 3, lines // 20, int(lines // 3 * SHARE)
    start, end = (0, orders) if step == 0 else (orders + (step - 1) * new, orders + step * new)
    at = f"timestamp '2025-01-01' + to_seconds(i * 31536000 // {orders})"
    now = f"timestamp '2026-01-02' + interval {step} day"
    changed = f"select distinct {start} - 1 - (hash(range, {step}) % {20 * new})::bigint from range({new // 2 if step else 0})"
    moved = f"select distinct (hash(range, {step}) % {people})::bigint from range({int(people * SHARE)})"
    files = {
        "orders": f"""select i as order_id, (hash(i) % {people})::bigint as customer_id, {at} as ordered_at, {now} as updated_at,
            ['placed', 'shipped', 'shipped', 'shipped', 'returned'][1 + (hash(i, {step}, 1) % 5)::int] as status,
            if(i < {start} and hash(i, {step}, 2) % 20 = 0, 'delete', 'upsert') as op from (from range({start}, {end}) union all {changed}) t(i)""",
        "items": f"""select i // 3 as order_id, i % 3 as line, (hash(i, 3) % 20000)::bigint as product_id, 1 + (hash(i, 4) % 9)::int as quantity,
            (5 + hash(i, 5) % 20000 * 0.01)::decimal(10, 2) as price from range({3 * start}, {3 * end}) t(i)""",
        "customers": f"""select i as customer_id, 'Customer ' || i as name, 'R' || hash(i, {step}, 6) % 12 as region, {now} as updated_at
            from ({moved if step else f"from range({people})"}) t(i)""",
    }
    for name, query in files.items():
        Path(name).mkdir(exist_ok=True)
        db.sql(f"copy ({query}) to '{name}/{step:03}.parquet'")
    db.sql(f"""copy (select i as product_id, 'Product ' || i as title, 'K' || hash(i, i < {step // 2}) % 40 as category,
        (1 + hash(i, 7) % 400 * 0.01)::decimal(10, 2) as cost from range(20000) t(i)) to 'products.csv'""")


def shop(file: Path) -> Project:
    files = {f"raw_{name}": f"{name}/*.parquet" for name in ("orders", "items", "customers")} | {
        "raw_products": "products.csv"
    }
    return Project(named_queries(file), files)


def tpch(data: Path) -> Project:
    """As in TPC-H's own refresh, each step adds orders with their lines and deletes as many of the lowest keys."""
    tables = [folder.name for folder in data.iterdir() if folder.is_dir()]
    loaders = {
        name: f"{{{{ config(materialized='incremental') }}}} from '{data / name}/*.parquet' {{% if is_incremental() %}} where false {{% endif %}}"
        for name in tables
    }
    for name, key in {"orders": "o_orderkey", "lineitem": "l_orderkey"}.items():
        loaders[
            name
        ] = f"""{{{{ config(materialized='incremental', post_hook="delete from {{{{ this }}}} where {key} <= {{{{ var('gone') }}}}") }}}}
            from '{data / name}/*.parquet' where {key} <= {{{{ var('upto') }}}} {{% if is_incremental() %}} and {key} > (select max({key}) from {{{{ this }}}}) {{% endif %}}"""
    queries = {}
    for name, sql in named_queries(data / "queries.sql").items():
        used = [
            f"{table} as not materialized (from {{{table}_now}})" for table in tables if re.search(rf"\b{table}\b", sql)
        ]
        queries[name] = f"with {', '.join(used)} select * from (\n{sql}\n)"
    return Project(queries, {}, {f"{name}_now": sql for name, sql in loaders.items()})


def load_tpch(db: duckdb.DuckDBPyConnection, data: Path, step: int) -> str:
    """Brings DuckDB's tables to the step, and returns the vars that bring accrete's there."""
    (top,) = db.sql(f"select max(o_orderkey) from '{data}/orders/*.parquet'").fetchall()[0]
    gone, upto = int(top * SHARE * step), int(top * (1 - SHARE * (20 - step)))
    for table in (folder.name for folder in data.iterdir() if folder.is_dir()):
        key = {"orders": "o_orderkey", "lineitem": "l_orderkey"}.get(table)
        if key or step == 0:
            db.sql(
                f"create or replace table {table}_now as from '{data / table}/*.parquet'"
                + (f" where {key} > {gone} and {key} <= {upto}" if key else "")
            )
    return json.dumps({"gone": gone, "upto": upto})


def accrete(args: argparse.Namespace, *words: str) -> dict[str, float]:
    started = time.perf_counter()
    status, _, printed = run([args.accrete, *words], Path.cwd(), 3600)
    seconds = {"whole": time.perf_counter() - started, "tests": 0.0}
    if status:
        sys.exit(f"{printed[-1500:]}\naccrete {words[0]} failed")
    for result in json.loads(Path("target/run_results.json").read_text())["results"]:
        kind, _, name = result["unique_id"].split(".")[:3]
        name = "tests" if kind == "test" else name
        seconds[name] = seconds.get(name, 0) + result["execution_time"]
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suite", nargs="?", default=str(HERE / "shop.sql"), help="tpch, or a file of queries over the shop's data"
    )
    parser.add_argument("--accrete", default="target/release/accrete", type=os.path.abspath)
    parser.add_argument("--ducklake-python", default=str(Path(sys.prefix).with_name("ducklake") / "bin/python"))
    parser.add_argument("--materialized", default="table", choices=["table", "materialized_view"])
    parser.add_argument("--rows", type=int, default=10_000_000, help="the shop's order lines")
    parser.add_argument("--scale", type=float, default=3.0, help="of TPC-H")
    parser.add_argument("--steps", type=int, default=4, help="changes of 0.1%% each; their mean is reported")
    parser.add_argument(
        "--faster", type=float, default=0, help="fail if a refresh is under this multiple of DuckDB's speed"
    )
    parser.add_argument("--first", type=float, default=0, help="the same for the first build")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "accrete-models")
    args = parser.parse_args()
    data = generate(args, "tpch") if args.suite == "tpch" else None
    project = tpch(data) if data else shop(Path(args.suite))
    root = args.work / "refresh"
    shutil.rmtree(root, ignore_errors=True)
    project.write(root, args.materialized)
    os.chdir(root)
    db = duckdb.connect("peer.duckdb")
    db.sql("set enable_progress_bar = false")

    ours, theirs, build = [], [], ["build", "--threads", "1"]
    for step in range(args.steps + 1):
        if data:
            variables = ["--vars", load_tpch(db, data, step)]
            accrete(args, "run", *variables, "--select", *project.loaders)
            build = ["build", "--threads", "1", *variables, "--select", *project.queries]
        else:
            land_shop(db, args.rows, step)
        db.sql("checkpoint")
        os.sync()
        ours.append(accrete(args, *build))
        seconds = project.build_in(db)
        theirs.append(seconds | {"whole": sum(seconds.values())})
    idle = accrete(args, *build)["whole"]

    def mean(runs: list[dict[str, float]], name: str) -> float:
        return sum(seconds[name] for seconds in runs[1:]) / args.steps

    print("| | accrete, first build | accrete, refresh | DuckDB | refresh against DuckDB |\n|---|---|---|---|---|")
    wrong = []
    for name in [*project.queries, *([] if data else ["tests"]), "whole"]:
        print(
            f"| {name} | {ours[0][name]:.3f} | {mean(ours, name):.3f} | {mean(theirs, name):.3f} | {mean(theirs, name) / mean(ours, name):.2f}x |"
        )
        if name in project.queries:
            db.register(
                "ours",
                pa.table(
                    QueryBuilder()
                    .register("t", DeltaTable(f"lake/race/main/{name}"))
                    .execute("select * from t")
                    .read_all()
                ),
            )
            wrong += [] if agree(db, "ours", name) else [name]
    faster, first = mean(theirs, "whole") / mean(ours, "whole"), theirs[0]["whole"] / ours[0]["whole"]
    print(
        f"\nrefresh {faster:.2f}x DuckDB, first build {first:.2f}x, nothing new {idle:.2f} s, other rows in {wrong or 'none'}"
    )
    return int(bool(wrong) or faster < args.faster or first < args.first)


if __name__ == "__main__":
    sys.exit(main())
