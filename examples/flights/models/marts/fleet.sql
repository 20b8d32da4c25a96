-- Nothing here tells when a row changed. So each row carries a hash of its values, and an
-- anti-join against the stored table keeps the rows that are new or different.
-- A plane that stayed on the ground is not written again.
{{ config(materialized='incremental', incremental_strategy='merge', unique_key='tailnum') }}

with latest as (
    select
        totals.tailnum,
        planes.manufacturer,
        planes.model,
        totals.flights,
        totals.miles,
        -- concat_ws skips NULL, which would shift the values after it.
        md5(concat_ws(
            '|',
            coalesce(planes.manufacturer, ''),
            coalesce(planes.model, ''),
            totals.flights,
            totals.miles
        )) as row_hash
    from {{ ref('plane_totals') }} as totals
    left join {{ source('nyc', 'planes') }} as planes on planes.tailnum = totals.tailnum
)

select *
from latest

{% if is_incremental() %}
where not exists (
    select 1
    from {{ this }} as stored
    where stored.tailnum = latest.tailnum and stored.row_hash = latest.row_hash
)
{% endif %}
