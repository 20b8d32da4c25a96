#!/usr/bin/env python3
"""Builds TPC-DS or TPC-H as plain tables, changes the facts, and tells which queries stay incremental and what that saves.

Each step inserts the next 0.1% of each fact table's tickets, orders or weeks, and deletes as many of the oldest. An audit then
compares each table with its rebuild.
"""

import argparse
import json
import math
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import duckdb
from models import generate, named_queries, run

SHARE = 0.001
FACTS = {
    "store_sales": "ss_ticket_number",
    "store_returns": "sr_ticket_number",
    "catalog_sales": "cs_order_number",
    "catalog_returns": "cr_order_number",
    "web_sales": "ws_order_number",
    "web_returns": "wr_order_number",
    "inventory": "inv_date_sk",
    "orders": "o_orderkey",
    "lineitem": "l_orderkey",
}


def loader(folder: Path, step: int, steps: int) -> str:
    """The model that brings a table to the step."""
    files = f"'{folder}/*.parquet'"
    if folder.name not in FACTS:
        return f"from {files}"
    key = FACTS[folder.name]
    keys = [value for (value,) in duckdb.sql(f"select distinct {key} from {files} order by 1").fetchall()]
    stride = max(1, int(len(keys) * SHARE))
    first, last = keys[stride * step], keys[-1 - stride * (steps - step)]
    return f"""{{{{ config(materialized='incremental', post_hook="delete from {{{{ this }}}} where {key} < {first}") }}}}
        from {files} where {key} <= {last} {{% if is_incremental() %}} and {key} > (select max({key}) from {{{{ this }}}}) {{% endif %}}"""


def accrete(args: argparse.Namespace, *words: str) -> dict[str, dict]:
    """Each node's result."""
    status, _, printed = run([args.accrete, *words, "--threads", "1"], Path.cwd(), 3600)
    if status:
        sys.exit(f"{printed[-1500:]}\naccrete {words[0]} failed")
    results = json.loads(Path("target/run_results.json").read_text())["results"]
    return {result["unique_id"].split(".")[-1]: result for result in results}


def path_of(result: dict) -> str:
    message = result["message"]
    return next((path for path in ("unchanged", "rebuilt", "built") if message.startswith(path)), "incremental")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", default="tpcds", choices=["tpcds", "tpch"])
    parser.add_argument("--accrete", default="target/release/accrete", type=os.path.abspath)
    parser.add_argument("--ducklake-python", default=str(Path(sys.prefix).with_name("ducklake") / "bin/python"))
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--steps", type=int, default=2, help="their mean is reported")
    parser.add_argument("--refresh-mode", default="auto", choices=["auto", "incremental"])
    parser.add_argument("-k", default="", help="only queries whose name matches this pattern")
    parser.add_argument("--work", type=os.path.abspath, default=Path(tempfile.gettempdir()) / "accrete-models")
    args = parser.parse_args()
    args.work = Path(args.work)
    data, root = generate(args, args.suite), args.work / "maintained"
    queries = {name: sql for name, sql in named_queries(data / "queries.sql").items() if re.search(args.k, name)}
    words = set(re.findall(r"\w+", " ".join(queries.values())))
    tables = [folder for folder in data.iterdir() if folder.is_dir() and folder.name in words]
    shutil.rmtree(root, ignore_errors=True)
    (root / "models").mkdir(parents=True)
    os.chdir(root)
    Path("dbt_project.yml").write_text("name: race\nmodels: {race: {+materialized: table}}\n")
    for name, sql in queries.items():
        Path(f"models/{name}.sql").write_text(sql)

    runs = []
    for step in range(args.steps + 1):
        for table in tables:
            Path(f"models/{table.name}.sql").write_text(loader(table, step, args.steps))
        accrete(args, "run", "--exclude", *queries)
        runs.append(accrete(args, "run", "--refresh-mode", args.refresh_mode, "--select", *queries))
    _, _, printed = run([args.accrete, "--quiet", "audit", "--output", "json", *queries], root, 3600)
    audits = {
        audit["model"]: audit["status"] for audit in json.JSONDecoder().raw_decode(printed, printed.index("["))[0]
    }
    rebuilds = accrete(args, "run", "--refresh-mode", "full", "--select", *queries)

    print("| Query | Paths | Refresh, ms | Rebuild, ms | Gain | Audit |\n|---|---|---|---|---|---|")
    gains, rebuilt = {}, []
    for name in queries:
        paths = [path_of(results[name]) for results in runs[1:]]
        rebuilt += [] if set(paths) <= {"incremental", "unchanged"} else [name]
        own = sum(results[name]["execution_time"] for results in runs[1:]) / args.steps
        whole = rebuilds[name]["execution_time"]
        gains[name] = whole / own
        times = f"{own * 1000:.0f} | {whole * 1000:.0f} | {gains[name]:.1f}x"
        print(f"| {name} | {', '.join(paths)} | {times} | {audits.get(name)} |")
    unequal = [name for name in queries if audits.get(name) != "equal"]
    mean, worst = math.exp(sum(map(math.log, gains.values())) / len(gains)), min(gains, key=gains.__getitem__)
    print(
        f"\n{len(queries) - len(rebuilt)} of {len(queries)} stayed incremental, "
        f"and {sum(gain >= 2 for gain in gains.values())} took at most half the time of their rebuild. "
        f"The gain's geometric mean is {mean:.2f}x, and the lowest is {gains[worst]:.2f}x in {worst}. "
        f"The audit differs in {unequal or 'none'}."
    )
    return int(bool(unequal))


if __name__ == "__main__":
    sys.exit(main())
