#!/usr/bin/env python3
"""Checks that each folder of src/ uses only those below it, and that the cluster stays behind its seam."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

SRC = Path(__file__).resolve().parent.parent / "src"

# From the top down, as docs/architecture.md draws them.
LAYERS = [
    *("dbt::report", "dbt::insight", "dbt::run", "dbt::project", "dbt::template", "dbt::wording"),
    *("insight", "engine", "distributed", "drift", "strategy", "ivm", "catalog", "sources"),
    *("write", "exec", "table", "scan", "delta", "prune", "storage"),
    *("task", "phase", "metrics", "arrays", "error", "warning", "figures", "redact", "sql"),
]

# The only files that may name the `cluster` feature or the folder behind it.
SEAM = {"lib.rs", "engine/placement.rs", "cli/services.rs"}


def code(file: Path) -> str:
    """The file without comments, whose links may point anywhere, and without its inline tests."""
    text = re.sub(r"//.*", "", file.read_text())
    return re.split(r"^#\[cfg\(test\)\]\nmod \w+ \{", text, flags=re.MULTILINE)[0]


def paths(text: str) -> Iterator[str]:
    """Every path in `text`, with `a::{b, c}` spelled out as `a::b` and `a::c`."""
    group = re.compile(r"((?:\w+::)+)\{([^{}]*)\}")
    while found := group.search(text):
        items = (found[1] + item.strip() for item in found[2].split(",") if item.strip())
        text = text[: found.start()] + ", ".join(items) + text[found.end() :]
    return iter(re.findall(r"\w+(?:::\w+)+", text))


def layer(path: str) -> str | None:
    return next((name for name in LAYERS if f"{path}::".startswith(f"{name}::")), None)


def faults(file: Path, exported: dict[str, str]) -> Iterator[str]:
    text, name = code(file), file.relative_to(SRC)
    outside = name.parts[0] != "distributed" and name.as_posix() not in SEAM
    if outside and re.search(r'feature = "cluster"|\bdistributed::|\bcrate::cluster\b', text):
        yield f"names the cluster, which only {', '.join(sorted(SEAM))} may"
    module = [part for part in name.with_suffix("").parts if part != "mod"]
    # The binary sees only the public API, and these files only declare modules.
    if module[0] == "cli" or module in (["main"], ["lib"], ["dbt"]):
        return
    own = layer("::".join(module))
    if own is None:
        yield "is in no layer; add its folder to .ci/layers.py and docs/architecture.md"
        return
    for path in sorted(set(paths(text))):
        parts = path.split("::")
        if parts[0] == "crate":
            parts = parts[1:]
        elif ups := parts.count("super"):
            parts = module[:-ups] + parts[ups:]
        else:
            continue
        used = layer(exported.get(parts[0], "::".join(parts)))
        if used and LAYERS.index(used) < LAYERS.index(own):
            yield f"uses {path}, but {used} lies above {own}"


def main() -> int:
    # `crate::Engine` stands for `crate::engine::Engine`.
    ends = ((path.split("::")[-1], path) for path in paths(code(SRC / "lib.rs")))
    exported = {name: path for name, path in ends if not layer(name)}
    files = [file for file in sorted(SRC.rglob("*.rs")) if not {"tests", "tests.rs"} & set(file.relative_to(SRC).parts)]
    found = [f"src/{file.relative_to(SRC)} {fault}" for file in files for fault in faults(file, exported)]
    print("\n".join(found) or f"{len(files)} files keep to their layers")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
