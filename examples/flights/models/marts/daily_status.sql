-- delete+insert suits a key that stands for a group of rows, here a day. When a day has passed,
-- its `scheduled` rows must go, and a merge would leave them behind.
{{ config(
    materialized='incremental',
    incremental_strategy='delete+insert',
    unique_key='flight_date'
) }}

select
    flight_date,
    origin,
    status,
    count(*) as flights,
    round(avg(dep_delay), 1) as mean_dep_delay,
    max(updated_on) as updated_on
from {{ ref('flights') }}

{% if is_incremental() %}
-- Every flight of a day changes on the same date, so this selects whole days.
where updated_on > (select max(updated_on) from {{ this }})
{% endif %}

group by flight_date, origin, status
