"""Writes the lake of a project in this folder, and records what accrete answers about it.

Usage: write.py PATH_TO_ACCRETE FOLDER

Run it once, on a copy of the last project, when the format's version rises. A lake that is here is never written again.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

YEARS = ["--event-time-start", "2020-01-01", "--event-time-end", "2023-01-01"]


def build(step: int) -> list[str]:
    return ["build", "--exclude", "tried", "--vars", f"{{step: {step}}}", *YEARS]


STEPS = [
    build(0),
    build(1),
    ["vacuum", "--retain", "0s", "--select", "typed"],
    ["optimize", "--select", "typed"],
    build(2),
    build(3),
    ["restore", "keyed", "--to", "2"],
    build(4),
    ["run", "--select", "tried", "--empty"],
    ["run-operation", "define"],
]
KEYED = "select step, count(*) as n, md5(string_agg(id order by id)) as ids from keyed group by all order by all"
QUESTIONS = [
    *(["query", KEYED, "--as-of", str(version)] for version in range(6)),
    *(["query", f"from {name} order by 1, 2"] for name in ["typed", "yearly", "versions"]),
    ["query", "select note, count(*) as n from keyed group by all order by all"],
    ["query", "from once_a_table", "--vars", "{step: 7}"],
    ["query", "from doubled"],
    ["query", "select schema_name from information_schema.schemata where schema_name = 'empty'"],
    ["history", "keyed"],
    ["history", "typed"],
    ["history", "once_a_table"],
]


def main() -> None:
    accrete, folder = Path(sys.argv[1]).resolve(), Path(sys.argv[2])
    if (folder / "lake").exists():
        sys.exit(f"{folder} has its lake already")
    for step in STEPS:
        subprocess.run([accrete, *step], cwd=folder, check=True)
    answers = []
    for question in QUESTIONS:
        args = [*question, "--output", "json"]
        rows = json.loads(subprocess.run([accrete, *args], cwd=folder, check=True, stdout=subprocess.PIPE).stdout)
        answers.append(json.dumps({"args": args, "rows": rows}, ensure_ascii=False))
    (folder / "answers.json").write_text("[\n" + ",\n".join(answers) + "\n]\n")
    shutil.rmtree(folder / "target")


if __name__ == "__main__":
    main()
