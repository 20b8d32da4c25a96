"""Fills in DuckDB's answers in sqllogictest files. README.md in this folder describes them."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import duckdb

SETUP = Path(__file__).with_name("setup.slt")
ONLY_OURS = "onlyif accrete"
OTHER_SPELLING = "# duckdb: "
CHECK_NAMES = "# check names"
RECORDED = ("# types: ", "# names: ")
ESCAPES = str.maketrans({"\t": "\\t", "\n": "\\n", "\r": "\\r", "\0": "\\0"})


def cell(value: str | None) -> str:
    if value is None:
        return "NULL"
    text = value.translate(ESCAPES) or "(empty)"
    # Editors strip the ends of lines, and a line of spaces would end the record.
    return text[:-1] + "\\s" if text.endswith(" ") else text


def letter(sql_type: str) -> str:
    if sql_type.endswith(("INT", "INTEGER")):
        return "I"
    is_real = sql_type in ("FLOAT", "DOUBLE") or sql_type.startswith("DECIMAL")
    return "R" if is_real and not sql_type.endswith("]") else "T"


def is_ordered(sql: str) -> bool:
    """Whether an `order by` stands outside all brackets."""
    _, found, keys = sql.lower().rpartition("order by")
    return bool(found) and keys.count("(") == keys.count(")")


class Recorder:
    """One file's database."""

    def __init__(self) -> None:
        self.db = duckdb.connect()
        self.db.execute("set timezone = 'UTC'; set autoinstall_known_extensions = false")
        self.check_names = False
        self.rewrite(SETUP.read_text(encoding="utf-8"))

    def rewrite(self, text: str) -> str:
        self.check_names = CHECK_NAMES in text.splitlines()
        blocks = (block.strip("\n").split("\n") for block in text.split("\n\n") if block.strip())
        records = (record for block in blocks for record in self.records(block))
        return "\n\n".join("\n".join(record) for record in records) + "\n"

    def records(self, block: list[str]) -> Iterator[list[str]]:
        start = next((i for i, line in enumerate(block) if not line.startswith("#")), len(block))
        notes = [line for line in block[:start] if not line.startswith(RECORDED)]
        body = block[start:]
        other = next((n.removeprefix(OTHER_SPELLING) for n in notes if n.startswith(OTHER_SPELLING)), None)
        if not body or (body[0] == ONLY_OURS and other is None):
            yield block
        elif body[0] == "statement ok":
            self.db.execute("\n".join(body[1:]))
            yield block
        elif body[0] == ONLY_OURS or body[0].split()[0] == "query":
            header, *lines = body[1:] if body[0] == ONLY_OURS else body
            sql = lines[: lines.index("----")] if "----" in lines else lines
            yield notes + self.answer(header, "\n".join(sql), other)
        else:
            if notes:
                yield notes
            yield from map(self.shorthand, body)

    def shorthand(self, line: str) -> list[str]:
        if line.startswith("#"):
            return [line]
        if " =!> " in line:
            sql, message = line.split(" =!> ", 1)
            return [ONLY_OURS, f"query error {message}", sql]
        if " ==> " in line:
            sql, other = line.split(" ==> ", 1)
            return [OTHER_SPELLING + other, *self.answer("query", sql, other)]
        return self.answer("query", line, None)

    def answer(self, header: str, sql: str, other: str | None) -> list[str]:
        condition = [] if other is None else [ONLY_OURS]
        try:
            result = self.db.sql(other or sql)
            names, types = result.columns, [str(kind) for kind in result.types]
            rows = result.project("columns(*)::varchar").fetchall()
        except duckdb.Error as error:
            if header.startswith("query error"):
                return [*condition, header, sql]
            print(f"DuckDB refuses: {sql}\n    {str(error).splitlines()[0]}", file=sys.stderr)
            return [*condition, "query error", sql]
        lines = ["\t".join(map(cell, row)) for row in rows]
        keep_order = len(lines) < 2 or is_ordered(sql)
        return [
            *(["# names: " + "; ".join(names)] if self.check_names else []),
            "# types: " + "; ".join(types),
            *condition,
            "query " + "".join(map(letter, types)) + ("" if keep_order else " rowsort"),
            sql,
            "----",
            *(lines if keep_order else sorted(lines)),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    for path in parser.parse_args().files:
        if not path.samefile(SETUP):
            path.write_text(Recorder().rewrite(path.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
