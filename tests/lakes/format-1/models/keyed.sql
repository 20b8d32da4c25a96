{{ config(materialized='incremental', incremental_strategy='merge', unique_key='id', on_schema_change='append_new_columns') }}

select md5(range::text)[:8] as id, {{ var('step', 0) }} as step
    {% if var('step', 0) > 1 %}, 'added' as note {% endif %}
from range(2100)
{% if is_incremental() %} where range % 100 = {{ var('step', 0) }} {% endif %}
