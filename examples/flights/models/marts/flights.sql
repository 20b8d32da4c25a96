-- merge suits rows that change one by one. Each month inserts the new flights, and updates
-- the week that was still `scheduled` after the last run.
-- cluster_by keeps days together, so the merge looks for those keys only in the last files.
{{ config(
    materialized='incremental',
    incremental_strategy='merge',
    unique_key=['flight_date', 'carrier', 'flight', 'origin'],
    cluster_by='flight_date',
    event_time='flight_date'
) }}

select *
from {{ ref('flight_feed') }}

{% if is_incremental() %}
where updated_on > (select max(updated_on) from {{ this }})
{% endif %}
