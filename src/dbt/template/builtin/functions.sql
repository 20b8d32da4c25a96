{# The cross-database macros, as DuckDB's SQL. #}

{# Types #}
{% macro type_string() %}TEXT{% endmacro %}
{% macro type_timestamp() %}timestamp{% endmacro %}
{% macro type_float() %}{{ 'DOUBLE' if (_project_flags | default({})).get('duckdb_float_as_double') else 'float' }}{% endmacro %}
{% macro type_numeric() %}numeric(28,6){% endmacro %}
{% macro type_bigint() %}bigint{% endmacro %}
{% macro type_int() %}integer{% endmacro %}
{% macro type_boolean() %}boolean{% endmacro %}
{% macro cast(field, type) %} cast({{ field }} as {{ type }}) {% endmacro %}
{% macro safe_cast(field, type) %}try_cast({{ field }} as {{ type }}){% endmacro %}
{% macro cast_bool_to_text(field) %} cast({{ field }} as TEXT) {% endmacro %}

{# Sets and aggregates #}
{% macro except() %} except {% endmacro %}
{% macro intersect() %} intersect {% endmacro %}
{% macro equals(expr1, expr2) -%}
  {%- if (_project_flags | default({})).get('enable_truthy_nulls_equals_macro') -%}
    (({{ expr1 }}) is not distinct from ({{ expr2 }}))
  {%- else -%}
    ({{ expr1 }} = {{ expr2 }})
  {%- endif -%}
{%- endmacro %}
{% macro any_value(expression) %}arbitrary({{ expression }}){% endmacro %}
{% macro bool_or(expression) %}bool_or({{ expression }}){% endmacro %}

{% macro listagg(measure, delimiter_text="','", order_by_clause=none, limit_num=none) -%}
  {%- set order = order_by_clause or '' -%}
  {%- if limit_num -%}
    list_aggr(list_slice(array_agg({{ measure }} {{ order }}), 1, {{ limit_num }}), 'string_agg', {{ delimiter_text }})
  {%- else -%}
    string_agg({{ measure }}, {{ delimiter_text }} {{ order }})
  {%- endif -%}
{%- endmacro %}

{# Text #}
{% macro concat(fields) %}{{ fields | join(' || ') }}{% endmacro %}
{% macro hash(field) %}md5(cast({{ field }} as TEXT)){% endmacro %}
{% macro length(expression) %} length({{ expression }}){% endmacro %}
{% macro position(substring_text, string_text) %} position({{ substring_text }} in {{ string_text }}){% endmacro %}
{% macro replace(field, old_chars, new_chars) %} replace({{ field }}, {{ old_chars }}, {{ new_chars }}) {% endmacro %}
{% macro right(string_text, length_expression) %} right({{ string_text }}, {{ length_expression }}){% endmacro %}
{% macro string_literal(value) %}'{{ value }}'{% endmacro %}
{% macro escape_single_quotes(expression) %}{{ expression | replace("'", "''") }}{% endmacro %}

{# A part that is not there is NULL, where the SQL function of this name gives ''. #}
{% macro split_part(string_text, delimiter_text, part_number) %} string_split({{ string_text }}, {{ delimiter_text }})[{{ part_number }}] {% endmacro %}

{# Arrays #}
{% macro array_append(array, new_element) %}array_append({{ array }}, {{ new_element }}){% endmacro %}
{% macro array_concat(array_1, array_2) %}array_cat({{ array_1 }}, {{ array_2 }}){% endmacro %}

{% macro array_construct(inputs=[], data_type='integer') -%}
  {{ '[' ~ inputs | join(', ') ~ ']' if inputs else 'cast([] as ' ~ data_type ~ '[])' }}
{%- endmacro %}

{# Dates and times #}
{% macro current_timestamp() %}now(){% endmacro %}
{% macro current_timestamp_backcompat() %} cast(now() as timestamp) {% endmacro %}
{% macro current_timestamp_in_utc_backcompat() %}cast(now() at time zone 'utc' as timestamp){% endmacro %}
{% macro snapshot_get_time() %}cast({{ current_timestamp() }} as timestamp){% endmacro %}
{% macro date(year, month, day) %}make_date({{ year }}, {{ month }}, {{ day }}){% endmacro %}
{% macro date_trunc(datepart, date) %}date_trunc('{{ datepart }}', {{ date }}){% endmacro %}

{% macro dateadd(datepart, interval, from_date_or_timestamp) -%}
  {%- set unit = datepart | lower -%}
  {%- set step = {'quarter': '3 month', 'week': '7 day'}.get(unit, '1 ' ~ unit) -%}
  ({{ from_date_or_timestamp }} + cast({{ interval }} as bigint) * interval {{ step }})
{%- endmacro %}

{# The boundaries crossed. A week's is the start of Sunday, so the days between two such starts divide by 7.
   Going back to the same weekday, dbt-duckdb counts one week more, and so must we. #}
{% macro datediff(first_date, second_date, datepart) -%}
  {%- set first, second = 'cast(' ~ first_date ~ ' as timestamp)', 'cast(' ~ second_date ~ ' as timestamp)' -%}
  {%- if datepart == 'week' -%}
    {%- set days = "date_diff('day', " ~ first ~ ', ' ~ second ~ ')' -%}
    (({{ days }} + date_part('dow', {{ first }}) - date_part('dow', {{ second }})) // 7
      - cast({{ days }} % 7 = 0 and {{ first }} > {{ second }} as bigint))
  {%- else -%}
    date_diff('{{ datepart }}', {{ first }}, {{ second }})
  {%- endif -%}
{%- endmacro %}

{% macro last_day(date, datepart) %}{{ dbt.default_last_day(date, datepart) }}{% endmacro %}

{% macro default_last_day(date, datepart) -%}
  {%- set next_start = dbt.dateadd(datepart, 1, dbt.date_trunc(datepart, date)) -%}
  cast({{ dbt.dateadd('day', -1, next_start) }} as date)
{%- endmacro %}

{# Series #}
{% macro generate_series(upper_bound) %}
select generate_series as generated_number from generate_series(1, {{ upper_bound }})
{% endmacro %}

{# The fewest bits, and at least one, that can number so many things. #}
{% macro get_powers_of_two(upper_bound) %}
  {% if upper_bound <= 0 %}{% do exceptions.raise_compiler_error("upper bound must be positive") %}{% endif %}
  {{ return('{:b}'.format(upper_bound | round(0, 'ceil') | int - 1) | length) }}
{% endmacro %}

{% macro get_intervals_between(start_date, end_date, datepart) %}
  {{ return(run_query('select ' ~ dbt.datediff(start_date, end_date, datepart))[0][0] if execute else 1) }}
{% endmacro %}

{# One row for each period from the start, and none for the one that the end lies in. #}
{% macro date_spine(datepart, start_date, end_date) %}
select *
from (
  select {{ dbt.dateadd(datepart, 'generated_number - 1', start_date) }} as date_{{ datepart }}
  from ({{ dbt.generate_series(dbt.get_intervals_between(start_date, end_date, datepart)) }}) as numbers
) as periods
where date_{{ datepart }} <= {{ end_date }}
{% endmacro %}
