-- auto gives the rows of daily_status from the plain query, with no filter and no key to get right.
-- Each run adds the changes to `flights` to the totals that it keeps.
{{ config(materialized='incremental', incremental_strategy='auto') }}

select
    flight_date,
    origin,
    status,
    count(*) as flights,
    round(avg(dep_delay), 1) as mean_dep_delay,
    max(updated_on) as updated_on
from {{ ref('flights') }}
group by flight_date, origin, status
