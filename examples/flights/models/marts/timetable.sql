-- append suits rows that never change once they exist, such as a published timetable.
-- It needs no key and reads no stored rows.
{{ config(materialized='incremental', incremental_strategy='append') }}

select flight_date, carrier, flight, origin, dest, sched_dep_at
from {{ ref('flight_feed') }}

{% if is_incremental() %}
-- The maximum comes from the table's log, and the files of earlier months are skipped.
where flight_date > (select max(flight_date) from {{ this }})
{% endif %}
