"""Writes DuckDB's answer under each query in the .sql files of this folder."""

from pathlib import Path

import duckdb

HERE = Path(__file__).parent
ANSWER = "--> "


def answer(connection: duckdb.DuckDBPyConnection, query: str) -> str:
    """The columns as `name: TYPE`, then each row, all separated by ` | `."""
    try:
        result = connection.sql(query)
        rows = connection.sql(f"select columns(*)::varchar from ({query}\n)").fetchall()
    except duckdb.Error:
        return "error"
    header = "; ".join(f"{name}: {kind}" for name, kind in zip(result.columns, result.types))
    lines = ["; ".join("NULL" if cell is None else cell for cell in row) for row in rows]
    _, order, keys = query.rpartition("order by")
    ordered = order and keys.count("(") == keys.count(")")
    return " | ".join([header, *(lines if ordered else sorted(lines))])


def main() -> None:
    connection = duckdb.connect()
    connection.execute("set timezone = 'UTC'")
    for line in (HERE / "tables.txt").read_text().splitlines():
        name, query = line.split(" = ", 1)
        connection.execute(f"create table {name} as {query}")
    for path in sorted(HERE.glob("*.sql")):
        lines = []
        for line in path.read_text().splitlines():
            if not line.startswith(ANSWER):
                lines.append(line)
            if line and not line.startswith("--"):
                lines.append(ANSWER + answer(connection, line))
        path.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
