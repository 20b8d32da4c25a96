"""Compares the rows that the random queries gave with DuckDB's. sql/README.md tells how to run it."""

import argparse
import json
import sys
from pathlib import Path

import duckdb


def answer(db: duckdb.DuckDBPyConnection, sql: str, ordered: bool) -> list[str]:
    rows = ["|".join("NULL" if cell is None else str(cell) for cell in row) for row in db.sql(sql).fetchall()]
    return rows if ordered else sorted(rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="the file that QUERY_LOG named")
    records = [json.loads(line) for line in parser.parse_args().log.read_text(encoding="utf-8").splitlines()]
    db, tables, wrong = duckdb.connect(), None, 0
    for record in records:
        if record["tables"] != tables:
            db, tables = duckdb.connect(), record["tables"]
            db.execute(";".join(tables))
        expected = answer(db, record["sql"], record["ordered"])
        if expected != record["rows"]:
            wrong += 1
            print(f"seed {record['seed']}:\n{record['sql']}\n  accrete: {record['rows']}\n  DuckDB: {expected}\n")
    print(f"{len(records) - wrong} same, {wrong} different")
    return int(wrong > 0 or not records)


if __name__ == "__main__":
    sys.exit(main())
