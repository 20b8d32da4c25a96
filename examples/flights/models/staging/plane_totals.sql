-- An ephemeral model is a named subquery: it becomes part of each model that refers to it.
{{ config(materialized='ephemeral') }}

select tailnum, count(*) as flights, cast(sum(distance) as bigint) as miles
from {{ ref('flights') }}
where status = 'flown'
group by tailnum
