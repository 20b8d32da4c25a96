"""Checks in the system calls of a merge that a power cut cannot leave a log entry without its files.

Usage: sync_order.py PATH_TO_ACCRETE PATH_TO_STRACE
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = """{{ config(materialized='incremental', unique_key='id') }}
select range as id from range({{ 5 if is_incremental() else 100 }})"""
CALL = re.compile(r"(\d+) +(.*)")


def events(trace: str) -> list[tuple[int, int, str, list[str]]]:
    """Each successful call: the lines on which it began and ended, its name, and the paths in it."""
    begun: dict[str, tuple[int, str]] = {}
    found = []
    for end, (thread, text) in enumerate(CALL.findall(trace)):
        if text.endswith("<unfinished ...>"):
            begun[thread] = (end, text)
            continue
        start, call = begun.pop(thread) if text.startswith("<...") else (end, text)
        if text.endswith("= 0"):
            paths = re.findall(r'"(/[^"]*)"', call) or re.findall(r"<(/[^>]*)>", call)
            found.append((start, end, "sync" if "sync" in call.split("(")[0] else "name", paths))
    return found


def main() -> None:
    accrete, strace = str(Path(sys.argv[1]).resolve()), sys.argv[2]
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder).resolve()
        (root / "models").mkdir()
        (root / "dbt_project.yml").write_text("name: shop\n")
        (root / "models/t.sql").write_text(MODEL)
        subprocess.run([accrete, "run"], cwd=root, check=True, capture_output=True)
        watch = [strace, "-f", "-y", "-o", "trace", "-e", "trace=/^(fsync|fdatasync|rename.*|link.*)$"]
        subprocess.run([*watch, accrete, "run"], cwd=root, check=True, capture_output=True)
        calls = events((root / "trace").read_text())

    def synced(path: str, after: int, before: float) -> bool:
        syncs = (call for call in calls if call[2:] == ("sync", [path]))
        return any(after < start and end < before for start, end, _, _ in syncs)

    names = [call for call in calls if call[2] == "name"]
    [entry] = [call for call in names if call[3][1].endswith("00000000000000000001.json")]
    files = [call for call in names if call[3][1].endswith((".parquet", ".bin"))]
    assert len(files) == 2, calls
    for start, end, _, (draft, name) in [*files, entry]:
        assert synced(draft, -1, start), f"{name} got its name before its bytes were synced"
        before = float("inf") if name == entry[3][1] else entry[0]
        assert synced(str(Path(name).parent), end, before), f"the name of {name} was not synced in time"
    print("1 passed, 0 failed")


if __name__ == "__main__":
    main()
