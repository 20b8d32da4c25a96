{# The generic tests that every project has. Each selects the rows that fail it. #}

{% test unique(model, column_name) %}
select {{ column_name }} as unique_field, count(*) as n_records
from {{ model }}
where {{ column_name }} is not null
group by 1
having count(*) > 1
{% endtest %}

{% test not_null(model, column_name) %}
{#- The whole row is worth reading only if it is kept. #}
select {{ '*' if should_store_failures() else column_name }}
from {{ model }}
where {{ column_name }} is null
{% endtest %}

{% test accepted_values(model, column_name, values, quote=true) %}
{%- if execute and (values is string or values is not iterable or not values) %}
  {%- do exceptions.raise_compiler_error("accepted_values needs `values`: a list of the values to accept") %}
{%- endif %}
{%- set mark = "'" if quote else "" %}
select value_field, n_records
from (select {{ column_name }} as value_field, count(*) as n_records from {{ model }} group by 1) as counted
where value_field not in ({% for value in values or [] %}{{ ', ' if not loop.first }}{{ mark ~ value ~ mark }}{% endfor %})
{% endtest %}

{% test relationships(model, column_name, to, field) %}
{%- if to is undefined or field is undefined %}
  {%- do exceptions.raise_compiler_error("relationships needs `to` and `field`: the other model and its column") %}
{%- endif %}
select referring.from_field
from (select {{ column_name }} as from_field from {{ model }}) as referring
left join (select {{ field }} as to_field from {{ to }}) as referred on referred.to_field = referring.from_field
where referring.from_field is not null and referred.to_field is null
{% endtest %}

{# What a generic test gets as `model`. #}
{% macro get_where_subquery(relation) %}
  {% set condition = config.get('where') %}
  {{ return('(select * from ' ~ relation ~ ' where ' ~ condition ~ ') dbt_subquery' if condition else relation) }}
{% endmacro %}

{% macro should_store_failures() %}
  {% set own = config.get('store_failures') %}
  {% set kind = config.get('store_failures_as') %}
  {{ return(kind != 'ephemeral' if kind else (flags.STORE_FAILURES if own is none else own)) }}
{% endmacro %}
