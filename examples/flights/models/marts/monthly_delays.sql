-- microbatch suits rows that belong to a stretch of time. The query runs once for each month and
-- needs no filter: `flights` has an event_time, so ref() gives only that month's rows.
-- Any month can be rebuilt alone, with --event-time-start and --event-time-end.
{{ config(
    materialized='incremental',
    incremental_strategy='microbatch',
    event_time='month',
    batch_size='month',
    begin='2013-01-01'
) }}

select
    cast(date_trunc('month', flight_date) as date) as month,
    carrier,
    count(*) as flights,
    round(avg(arr_delay), 1) as mean_arr_delay
from {{ ref('flights') }}
where status = 'flown'
group by 1, 2
