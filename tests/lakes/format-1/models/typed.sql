{{ config(materialized='incremental', incremental_strategy='insert_overwrite', partition_by='day') }}

select
    date '2024-01-01' + ({{ var('step', 0) }} + range)::int as day,
    range = 0 as flag, range::tinyint as tiny, range / 3 as ratio, 1.25::decimal(30, 2) as price,
    'é' || range as text, '\xAA'::blob as bytes, null::int as nothing,
    timestamp '2024-01-01 10:00:00.000001' as zoneless, timestamptz '2024-01-01 10:00:00+01' as instant,
    {'tags': ['a', null], 'n': range} as nested, map(['k'], [range]) as pairs
from range(2)
