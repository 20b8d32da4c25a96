-- A view stores nothing. This one plays a live feed, stopped at the end of the month in the var.
-- A flight enters the feed a week ahead as `scheduled`, and changes once, on the day that it flies.
{{ config(materialized='view') }}

{% set today = "cast(make_date(2013, " ~ var('month') ~ ", 1) + interval '1 month' as date)" %}

with published as (
    select *, flight_date < {{ today }} as is_past
    from {{ source('nyc', 'flights') }}
    where flight_date < cast({{ today }} + interval '7 days' as date)
)

select
    flight_date,
    carrier,
    flight,
    origin,
    dest,
    sched_dep_at,
    distance,
    case
        when not is_past then 'scheduled'
        when dep_time is null then 'cancelled'
        else 'flown'
    end as status,
    case when is_past then tailnum end as tailnum,
    case when is_past then dep_delay end as dep_delay,
    case when is_past then arr_delay end as arr_delay,
    case when is_past then flight_date else cast(flight_date - interval '7 days' as date) end as updated_on
from published
