{% snapshot versions %}
{{ config(unique_key='id', strategy='timestamp', updated_at='changed') }}

select range as id, timestamp '2024-01-01' + to_days((range * {{ var('step', 0) }})::int) as changed from range(2)
{% endsnapshot %}
