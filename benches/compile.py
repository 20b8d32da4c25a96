#!/usr/bin/env python3
"""Generates a dbt project, times `compile` under accrete and under dbt, and checks that both give the same SQL.

Run it with the Python that benches/race/install-peers sets up, which has dbt beside it.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LAYERS = ["staging", "intermediate", "marts", "reports"]
MODELS_PER_FOLDER = 25

PROJECT = """\
name: generated
profile: generated
vars: {first_day: '2024-01-01', kinds: [card, cash, coupon]}
models:
  generated:
    intermediate: {+schema: work}
    marts: {+materialized: table, +tags: [daily]}
"""

PROFILES = "generated: {target: dev, outputs: {dev: {type: duckdb, path: dev.duckdb, threads: 2}}}\n"

MACROS = """\
{% macro dollars(column, digits=2) %}{{ return(adapter.dispatch('dollars')(column, digits)) }}{% endmacro %}

{% macro default__dollars(column, digits) %}round({{ column }} / 100, {{ digits }}){% endmacro %}

{% macro totals_by(column, values) %}
  {%- set parts = [] %}
  {%- for value in values %}
    {%- do parts.append("sum(amount) filter (" ~ column ~ " = '" ~ value ~ "') as " ~ value ~ "_amount") %}
  {%- endfor %}
  {{- parts | join(', ') }}
{%- endmacro %}
"""

STAGING = """\
select id, kind, {{ dollars('amount') }} as amount, updated_at
from {{ source('raw', 'TABLE') }}
where updated_at >= '{{ var("first_day") }}'
"""

DERIVED = """\
with inputs as (
  {% for input in [INPUTS] %}
  select id, kind, amount, updated_at from {{ input }} {% if not loop.last %}union all{% endif %}
  {% endfor %}
)
select id, min(kind) as kind, sum(amount) as amount, max(updated_at) as updated_at,
  {{ totals_by('kind', var('kinds')) }}
from inputs
{% if is_incremental() %} where updated_at > (select max(updated_at) from {{ this }}) {% endif %}
group by id
"""

INCREMENTAL = "{{ config(materialized='incremental', unique_key='id') }}\n"

ENTRY = """\
  - name: {name}
    description: One row for each id.
    columns:
      - name: id
        description: The key.
        data_tests: [unique, not_null]
"""

ACCEPTED = """\
      - name: kind
        data_tests:
          - accepted_values:
              arguments: {values: [card, cash, coupon]}
"""


def project_files(models: int) -> dict[str, str]:
    """Four layers of models, each reading up to three of the layer before, with two or three tests apiece."""
    chance = random.Random(0)
    files = {"dbt_project.yml": PROJECT, "profiles.yml": PROFILES, "macros/money.sql": MACROS}
    sources = "sources:\n  - name: raw\n    config: {meta: {external_location: 'raw/{name}.parquet'}}\n    tables:\n"
    before: list[str] = []
    for depth, layer in enumerate(LAYERS):
        names = [f"{layer}_{number}" for number in range(depth, models, len(LAYERS))]
        for position, name in enumerate(names):
            folder = f"models/{layer}/part_{position // MODELS_PER_FOLDER}"
            if before:
                inputs = ", ".join(f"ref('{parent}')" for parent in chance.sample(before, min(3, len(before))))
                sql = (INCREMENTAL if position % 5 == 0 else "") + DERIVED.replace("INPUTS", inputs)
            else:
                sql = STAGING.replace("TABLE", f"table_{position}")
                sources += f"      - name: table_{position}\n"
            files[f"{folder}/{name}.sql"] = sql
            entry = ENTRY.format(name=name) + (ACCEPTED if position % 4 == 0 else "")
            files[f"{folder}/schema.yml"] = files.get(f"{folder}/schema.yml", "models:\n") + entry
        before = names
    return files | {"models/sources.yml": sources}


def compile_once(program: str, root: Path) -> float:
    """Seconds for the whole process."""
    started = time.perf_counter()
    done = subprocess.run(
        [program, "compile", "--quiet"],
        cwd=root,
        env=os.environ | {"DO_NOT_TRACK": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\n{program} did not compile the project")
    return seconds


def compiled(root: Path) -> dict[str, list[str]]:
    """The words of each model's SQL by id. Tests count by id alone, since each tool words its own."""
    nodes = json.loads((root / "target/manifest.json").read_text())["nodes"]
    return {key: node["compiled_code"].split() if key.startswith("model.") else [] for key, node in nodes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accrete", default="target/release/accrete", type=os.path.abspath)
    parser.add_argument("--dbt", default=str(Path(sys.executable).with_name("dbt")))
    parser.add_argument("--models", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    args = parser.parse_args()

    programs = {"accrete": args.accrete, "dbt": args.dbt}
    seconds: dict[tuple[str, str], list[float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        roots = {tool: Path(folder, tool) for tool in programs}
        for path, text in project_files(args.models).items():
            for root in roots.values():
                (root / path).parent.mkdir(parents=True, exist_ok=True)
                (root / path).write_text(text)
        for _ in range(args.rounds):
            for tool, program in programs.items():
                shutil.rmtree(roots[tool] / "target", ignore_errors=True)
                # The second time, dbt reuses what it parsed.
                for case in ("no target/", "again"):
                    seconds.setdefault((case, tool), []).append(compile_once(program, roots[tool]))
        ours, theirs = compiled(roots["accrete"]), compiled(roots["dbt"])
    if differing := sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)):
        sys.exit(f"the tools disagree on {len(differing)} nodes, such as {differing[0]}")

    print(f"{args.models:,} models and {len(ours) - args.models:,} tests: median seconds\n")
    print("| compile | accrete | dbt | ratio |\n|---|---|---|---|")
    for case in ("no target/", "again"):
        fast, slow = (statistics.median(seconds[case, tool]) for tool in programs)
        print(f"| {case} | {fast:.3f} | {slow:.1f} | {slow / fast:.0f} |")


if __name__ == "__main__":
    main()
