#!/usr/bin/env python3
"""Times query, seed, snapshot, test and audit beside DuckDB, which runs the SQL that dbt-duckdb would send it.

accrete is timed as a whole process. DuckDB is timed from opening its file to closing it, without Python's start or dbt's.
"""

import argparse
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import duckdb
from models import in_child
from workloads import CHECKSUM, COLUMNS, READS, history, increment

SOURCE = "from 'landing/*.parquet'"
USERS = f"select distinct user_id {SOURCE} where user_id % 1000 > 0"
KINDS = "'view', 'click', 'cart', 'buy', 'refund', 'search', 'login'"
PROCESSES = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
CHECKED = COLUMNS.split(", ")[1:]
PROJECT = {
    "dbt_project.yml": "name: race\ndata_tests: {+severity: warn}\n",
    "models/events.sql": "{{ config(materialized='incremental', unique_key='event_id') }} " + SOURCE,
    "models/users.sql": "{{ config(materialized='table') }} " + USERS,
    "models/tests.yml": f"""models:
- name: events
  columns:
  - name: event_id
    data_tests: [unique: {{name: unique_number}}]
  - name: event_uuid
    data_tests: [unique: {{name: unique_text}}, not_null: {{name: not_null}}]
  - name: kind
    data_tests: [accepted_values: {{name: accepted_values, arguments: {{values: [{KINDS}]}}}}]
  - name: user_id
    data_tests: [relationships: {{name: relationships, arguments: {{to: "ref('users')", field: user_id}}}}]
""",
    "snapshots/both.sql": "".join(
        f"{{% snapshot by_{name} %}} {{{{ config(unique_key='event_id', strategy='{name}', {setting}) }}}}"
        f" {SOURCE} {{% endsnapshot %}}\n"
        for name, setting in {"timestamp": "updated_at='loaded_at'", "check": "check_cols='all'"}.items()
    ),
}


@dataclass(frozen=True)
class Step:
    name: str
    command: list[str]
    sql: str
    check: str = ""  # a query on what the step stored; without one, the step's own output is compared


def query(name: str, sql: str) -> Step:
    return Step(f"query: {name}", ["query", "-o", "csv", sql], f"copy ({sql}) to 'duckdb.csv'")


def test(name: str, sql: str) -> Step:
    return Step(f"test: {name}", ["test", "-s", name], f"select count(*) from ({sql})")


def audit(name: str) -> Step:
    counts = [
        f"(select count(*) from (from {a} except all from {b}))" for a, b in (("new", "events"), ("events", "new"))
    ]
    sql = f"create temp table new as {SOURCE}; select {', '.join(counts)}"
    return Step(f"audit: {name}", ["audit", "-o", "json", "events"], sql)


def snapshot(strategy: str, is_first: bool) -> Step:
    table, at = f"by_{strategy}", "loaded_at" if strategy == "timestamp" else "now()::timestamp"
    changed = "old.dbt_valid_from < new.loaded_at"
    if strategy == "check":
        changed = " or ".join(f"old.{it} != new.{it} or (old.{it} is null) != (new.{it} is null)" for it in CHECKED)
    scd_id = f"md5(coalesce(event_id::varchar, '') || '|' || coalesce({at}::varchar, '')) as dbt_scd_id"
    times = f"{at} as dbt_updated_at, {at} as dbt_valid_from"
    versions = f"select *, {scd_id}, {times}, nullif({at}, {at}) as dbt_valid_to from source"
    sql = f"""begin; create temp table staged as with source as ({SOURCE}), old as (from {table} where dbt_valid_to is null)
        select 'insert' as change, new.* from ({versions}) new left join old on old.event_id = new.event_id
        where old.event_id is null or ({changed})
        union all by name
        select 'update' as change, new.*, old.dbt_scd_id from (select *, {times}, {at} as dbt_valid_to from source) new
        join old on old.event_id = new.event_id where {changed};
        update {table} t set dbt_valid_to = s.dbt_valid_to from staged s
        where s.dbt_scd_id = t.dbt_scd_id and s.change = 'update' and t.dbt_valid_to is null;
        insert into {table} select * exclude (change) from staged where change = 'insert'; commit"""
    if is_first:
        sql = f"create table {table} as with source as ({SOURCE}) {versions}"
    check = f"{CHECKSUM.format(this=table)} group by dbt_valid_to is null"
    return Step(
        f"snapshot by {strategy}: {'first run' if is_first else 'increment'}", ["snapshot", "-s", table], sql, check
    )


UNIQUE = "select {0}, count(*) from events where {0} is not null group by 1 having count(*) > 1"
# dbt finds a seed's types in Python, which is not timed here.
SEED = """create table seeded (event_id integer, event_uuid text, user_id integer, kind text, country text, url text,
    amount double, occurred_at timestamp, event_date date); copy seeded from 'seeds/seeded.csv' (header)"""
FIRST_DAY = [
    query("totals", READS["read_scan"].format(this="events")),
    query("one row", "from events where event_id = 1234"),
    query("a month as CSV", "from events where event_date < date '2025-02-01'"),
    Step(
        "seed",
        ["seed"],
        SEED,
        CHECKSUM.format(this="(select * replace (amount::decimal(12, 2) as amount) from seeded)"),
    ),
    test("unique_number", UNIQUE.format("event_id")),
    test("unique_text", UNIQUE.format("event_uuid")),
    test("not_null", "select event_uuid from events where event_uuid is null"),
    test("accepted_values", f"from (select kind, count(*) from events group by 1) where kind not in ({KINDS})"),
    test(
        "relationships",
        "select a.user_id from (from events where user_id is not null) a left join users b on a.user_id = b.user_id"
        " where b.user_id is null",
    ),
    audit("no drift"),
    snapshot("timestamp", True),
    snapshot("check", True),
]
SECOND_DAY = [audit("a day behind"), snapshot("timestamp", False), snapshot("check", False)]


def generate(data: Path, rows: int) -> None:
    """The source on two days, of which the second has new rows and corrections, and a tenth of it as a seed."""
    history(data / "first", rows)
    changes, first = increment(data, rows, "scattered", 1), f"'{data}/first/*.parquet'"
    if not (data / "seeded.csv").exists():
        (data / "second").mkdir(exist_ok=True)
        in_child(f"""
            copy (from {first} where event_id not in (select event_id from '{changes}') union all from '{changes}'
                order by event_id) to '{data}/second/0.parquet';
            copy (select * exclude (loaded_at) replace (date_trunc('second', occurred_at) as occurred_at) from {first}
                where event_id % 10 = 0) to '{data}/seeded.csv'""")


def accrete(args: argparse.Namespace, command: list[str]) -> None:
    with open("accrete.out", "w") as out:
        done = subprocess.run([args.accrete, *command], stdout=out, stderr=subprocess.PIPE, text=True, check=False)
    # An audit that finds drift fails.
    if done.returncode and command[0] != "audit":
        sys.exit(f"accrete {' '.join(command)} failed: {done.stderr}")


def duck(sql: str) -> list[tuple]:
    with duckdb.connect("race.duckdb") as db:
        return db.execute(f"set enable_progress_bar = false; {sql}").fetchall()


def agrees(args: argparse.Namespace, step: Step, theirs: list[tuple]) -> bool:
    if step.command[0] == "test":
        return theirs == [(json.loads(Path("target/run_results.json").read_text())["results"][0]["failures"],)]
    if step.command[0] == "audit":
        found = Counter({it["kind"]: it["rows"] for it in json.loads(Path("accrete.out").read_text())[0]["findings"]})
        return theirs == [(found["never_selected"] + found["changed"], found.total() - found["never_selected"])]
    if step.check:
        accrete(args, query("", step.check).command)
        duck(query("", step.check).sql)
    return sorted(Path("accrete.out").read_text().splitlines()) == sorted(Path("duckdb.csv").read_text().splitlines())


def race(args: argparse.Namespace, data: Path) -> dict[str, tuple[float, float]]:
    """Each step's seconds in accrete and in DuckDB, in a new project."""
    root, seconds = args.work / "run", {}
    shutil.rmtree(root, ignore_errors=True)
    for name, text in PROJECT.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    os.chdir(root)
    Path("seeds").mkdir()
    os.link(data / "seeded.csv", "seeds/seeded.csv")
    clock = (lambda: sum(sum(resource.getrusage(it)[:2]) for it in PROCESSES)) if args.cpu else time.perf_counter
    for day, steps in {"first": FIRST_DAY, "second": SECOND_DAY}.items():
        shutil.rmtree("landing", ignore_errors=True)
        shutil.copytree(data / day, "landing", copy_function=os.link)
        if day == "first":
            accrete(args, ["run"])
            duck(f"create table events as {SOURCE}; create table users as {USERS}")
        for step in (it for it in steps if re.search(args.k, it.name)):
            started = clock()
            accrete(args, step.command)
            between = clock()
            theirs = duck(step.sql)
            seconds[step.name] = (between - started, clock() - between)
            if not agrees(args, step, theirs):
                sys.exit(f"{step.name}: the answers differ; see {root}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accrete", default="target/release/accrete", type=os.path.abspath)
    parser.add_argument("--rows", type=int, nargs="+", default=[3_650, 1_825_000])
    parser.add_argument("--runs", type=int, default=2, help="the fastest counts")
    parser.add_argument("--cpu", action="store_true", help="count CPU time, which a busy machine disturbs less")
    parser.add_argument("-k", default="", help="only steps whose name matches this pattern")
    parser.add_argument(
        "--work", type=lambda it: Path(it).resolve(), default=f"{tempfile.gettempdir()}/accrete-commands"
    )
    args = parser.parse_args()
    table: dict[str, list[str]] = {}
    for rows in args.rows:
        generate(args.work / str(rows), rows)
        runs = [race(args, args.work / str(rows)) for _ in range(args.runs)]
        for name in runs[0]:
            ours, theirs = (min(run[name][engine] for run in runs) for engine in (0, 1))
            table.setdefault(name, []).extend([f"{ours * 1000:,.0f}", f"{theirs * 1000:,.0f}", f"{theirs / ours:.1f}x"])
    print("| Command |" + "".join(f" {rows:,} rows: accrete, ms | DuckDB, ms | Speed |" for rows in args.rows))
    print("|---" * (1 + 3 * len(args.rows)) + "|")
    for name, cells in table.items():
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
