"""Rewrites the answers in answers.txt with those of dbt's own Jinja. Needs dbt-core."""

import itertools
from pathlib import Path

from dbt.clients.jinja import get_rendered
from dbt.context.base import BaseContext, get_context_modules

NAMES = "tojson fromjson toyaml fromyaml set_strict zip_strict local_md5 diff_of_two_dicts"
context = {name: getattr(BaseContext, name) for name in NAMES.split()}
context |= {"set": set, "zip": zip, "modules": get_context_modules() | {"itertools": itertools}}

path = Path(__file__).with_name("answers.txt")
lines = []
for line in path.read_text().splitlines():
    if line.startswith("-->"):
        continue
    lines.append(line)
    if line and not line.startswith("# "):
        try:
            answer = get_rendered(line.replace("⏎", "\n"), context).replace("\n", "⏎")
        except Exception:  # noqa: BLE001 (a template can raise anything)
            answer = "error"
        lines.append(f"--> {answer}".rstrip())
path.write_text("\n".join(lines) + "\n")
