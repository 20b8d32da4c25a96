-- A table is built anew on every run, which suits a small result in which any row can change.
{{ config(materialized='table') }}

with punctuality as (
    select
        carrier,
        count(*) as flights,
        round(100 * count(*) filter (where arr_delay < 15) / count(*), 1) as percent_on_time
    from {{ ref('flights') }}
    where status <> 'scheduled'
    group by carrier
)

select
    cast(rank() over (order by percent_on_time desc) as integer) as place,
    airlines.name as airline,
    flights,
    percent_on_time
from punctuality
join {{ source('nyc', 'airlines') }} as airlines on airlines.carrier = punctuality.carrier
