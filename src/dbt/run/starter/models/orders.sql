-- Each order in its latest state. Add a later line to seeds/order_updates.csv and build again:
-- only that line is merged.
{{ config(materialized='incremental', unique_key='order_id', keep_latest_by='updated_at') }}

select order_id, customer, status, amount, updated_at
from {{ ref('order_updates') }}
{% if is_incremental() %}
where updated_at > (select max(updated_at) from {{ this }})
{% endif %}
