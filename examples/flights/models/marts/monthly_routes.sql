-- insert_overwrite suits totals by period. It replaces each month that the query returns,
-- with no key to match, and leaves the other months alone.
{{ config(
    materialized='incremental',
    incremental_strategy='insert_overwrite',
    partition_by={'field': 'month', 'data_type': 'date', 'granularity': 'month'}
) }}

with routes as (
    select
        cast(date_trunc('month', flight_date) as date) as month,
        origin,
        dest,
        count(*) as flights,
        count(*) filter (where status = 'cancelled') as cancelled,
        round(avg(arr_delay), 1) as mean_arr_delay
    from {{ ref('flights') }}

    {% if is_incremental() %}
    -- The last stored month may have held only its first week, so it is computed again.
    where flight_date >= (select max(month) from {{ this }})
    {% endif %}

    group by 1, 2, 3
)

select routes.*, airports.name as dest_name
from routes
left join {{ source('nyc', 'airports') }} as airports on airports.faa = routes.dest
