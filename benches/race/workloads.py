"""The race's data and models: a year of events, then one increment a day."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

DAYS = 365
COLUMNS = "event_id, event_uuid, user_id, kind, country, url, amount, occurred_at, event_date, loaded_at"
HIGH_WATER = "loaded_at > (select max(loaded_at) from {this})"
LAST_DAYS = "event_date >= (select max(event_date) - 2 from {this})"
CHECKSUM = (
    "select count(*) as n, count(distinct event_id) as ids, cast(sum(amount) * 100 as bigint) as cents,"
    " cast(sum(user_id % 1000 * length(url)) as bigint) as mix from {this}"
)
READS = {
    "read_scan": "select kind, count(*) as n, sum(amount) as total from {this} group by kind",
    "read_week": "select kind, count(*) as n, sum(amount) as total from {this}"
    " where event_date between date '2025-06-01' and date '2025-06-07' group by kind",
}


@dataclass(frozen=True)
class Workload:
    strategy: str
    updates: str  # which old rows an increment corrects: none, recent or scattered
    key: str | None = None
    filter: str = HIGH_WATER
    cluster_by: str = "occurred_at"


WORKLOADS = {
    "append": Workload("append", "none"),
    "merge_recent": Workload("merge", "recent", "event_id"),
    "merge_scattered": Workload("merge", "scattered", "event_id"),
    "merge_uuid": Workload("merge", "recent", "event_uuid"),
    "overwrite": Workload("insert_overwrite", "none", filter=LAST_DAYS),
    # Only on request: the peers do not sort, and a cluster must shuffle every row.
    "shuffle": Workload("append", "none", cluster_by="user_id"),
}


def _events(ids: str, per_day: int, revision: int, loaded_at: str) -> str:
    return f"""
        select i as event_id, md5(i::varchar)::uuid::varchar as event_uuid,
               (hash(i, 1) % 2000000)::bigint as user_id,
               ['view','click','cart','buy','refund','search','login','share'][1 + (hash(i, 2, {revision}) % 8)::int] as kind,
               'C' || (hash(i, 3) % 60) as country,
               '/shop/' || (hash(i, 4) % 40) || '/item/' || (hash(i, 5) % 5000) as url,
               ((hash(i, 6, {revision}) % 50000) * 0.01)::decimal(12, 2) as amount,
               timestamp '2025-01-01' + to_microseconds((i * (86400e6 / {per_day}))::bigint + 1) as occurred_at,
               date '2025-01-01' + (i // {per_day})::int as event_date,
               {loaded_at} as loaded_at
        from ({ids}) ids(i)"""


def _write(query: str, path: Path) -> Path:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        sql = f"copy (select {COLUMNS} from ({query})) to '{partial}' (format parquet)"
        # In its own process: a child inherits its parent's peak memory, which would blur every later reading.
        subprocess.run(
            [sys.executable, "-c", "import duckdb, sys; duckdb.execute(sys.argv[1])", sql],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        partial.rename(path)
    return path


def history(data: Path, rows: int) -> list[Path]:
    """Files of 30 days each, in time order."""
    per_day = rows // DAYS
    files = []
    for day in range(0, DAYS, 30):
        ids = f"from range({day * per_day}, {min(day + 30, DAYS) * per_day})"
        files.append(_write(_events(ids, per_day, 0, "occurred_at"), data / f"history-{day:03}.parquet"))
    return files


def increment(data: Path, rows: int, updates: str, day: int) -> Path:
    """A day of new rows, plus corrections numbering up to 30% of a day."""
    per_day = rows // DAYS
    start = (DAYS + day - 1) * per_day
    ids = f"from range({start}, {start + per_day})"
    if updates != "none":
        span = 3 * per_day if updates == "recent" else start
        ids += f" union select {start} - 1 - (hash(range, {day}) % {span})::bigint from range({per_day * 3 // 10})"
        ids += " order by 1"
    loaded_at = f"timestamp '2025-01-01' + interval {DAYS + day} days"
    return _write(_events(ids, per_day, day, loaded_at), data / f"{updates}-{day:03}.parquet")


def write_project(root: Path, workload: Workload, engine: str) -> None:
    """An ordinary dbt project. Neither engine is told where the changed keys lie."""
    config: dict[str, object] = {"materialized": "incremental", "incremental_strategy": workload.strategy}
    if workload.key:
        config["unique_key"] = workload.key
    if workload.strategy != "insert_overwrite":
        config["cluster_by"] = [workload.cluster_by]
    elif engine == "dbt":  # dbt-duckdb has no insert_overwrite; this is its equivalent
        config |= {"incremental_strategy": "delete+insert", "unique_key": "event_date"}
    else:
        config["partition_by"] = "event_date"
    files = {
        "dbt_project.yml": "name: race\nprofile: race\nflags: {send_anonymous_usage_stats: false}\n",
        "profiles.yml": "race: {target: dev, outputs: {dev: {type: duckdb, path: race.duckdb}}}\n",
        "models/sources.yml": "sources: [{name: raw, tables: [{name: landed,"
        " config: {meta: {external_location: 'landing/*.parquet'}}}]}]\n",
        "models/events.sql": "{{ config(" + ", ".join(f"{k}={v!r}" for k, v in config.items()) + ") }}\n"
        f"select {COLUMNS} from " + "{{ source('raw', 'landed') }}\n"
        "{% if is_incremental() %} where " + workload.filter.format(this="{{ this }}") + " {% endif %}\n",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
