{# The macros through which templates query, look at relations and name tables. #}

{# Queries #}
{% macro statement(name=none, fetch_result=false, auto_begin=true, language='sql') %}
  {%- if execute %}
    {%- if language != 'sql' %}{% do exceptions.raise_compiler_error("statement() runs only SQL") %}{% endif %}
    {%- set answer = adapter.execute(caller(), fetch=fetch_result) %}
    {%- if name is not none %}{% do store_result(name, *answer) %}{% endif %}
  {%- endif -%}
{% endmacro %}

{% macro noop_statement(name=none, message=none, code=none, rows_affected=none, res=none) %}
  {%- do caller() %}
  {%- if name is not none %}{% do store_raw_result(name, message, code, rows_affected, res) %}{% endif -%}
{% endmacro %}

{# While parsing, the result is undefined. #}
{% macro run_query(sql) %}{{ return(adapter.execute(sql, fetch=true)[1] if execute) }}{% endmacro %}

{% macro get_column_schema_from_query(select_sql, select_sql_header=none) %}
  {{ return(adapter.get_column_schema_from_query(select_sql)) }}
{% endmacro %}

{% macro get_columns_in_query(select_sql) %}
  {{ return(adapter.get_column_schema_from_query(select_sql) | map(attribute='name') | list) }}
{% endmacro %}

{% macro get_empty_subquery_sql(select_sql, select_sql_header=none) %}
select * from (
{{ select_sql }}
) as __dbt_sbq limit 0
{% endmacro %}

{% macro get_limit_subquery_sql(sql, limit) %}
{{ sql }}
{% if limit is not none %}limit {{ limit }}{% endif %}
{% endmacro %}

{% macro get_true_sql() %}TRUE{% endmacro %}

{# Relations #}
{% macro load_relation(relation) %}
  {{ return(adapter.get_relation(relation.database, relation.schema, relation.identifier)) }}
{% endmacro %}

{% macro load_cached_relation(relation) %}{{ return(dbt.load_relation(relation)) }}{% endmacro %}

{% macro get_or_create_relation(database, schema, identifier, type) %}
  {% set found = adapter.get_relation(database, schema, identifier) %}
  {{ return([true, found] if found else [false, api.Relation.create(database, schema, identifier, type)]) }}
{% endmacro %}

{% macro get_columns_in_relation(relation) %}{{ return(adapter.get_columns_in_relation(relation)) }}{% endmacro %}

{% macro sql_convert_columns_in_relation(table) %}
  {% set columns = [] %}
  {% for row in table %}{% do columns.append(api.Column(*row)) %}{% endfor %}
  {{ return(columns) }}
{% endmacro %}

{# Temporary tables have no schema. #}
{% macro make_temp_relation(base_relation, suffix='__dbt_tmp') %}
  {{ return(api.Relation.create(identifier=base_relation.identifier ~ suffix, type=base_relation.type)) }}
{% endmacro %}

{% macro make_intermediate_relation(base_relation, suffix='__dbt_tmp') %}
  {{ return(base_relation.replace_path(identifier=base_relation.identifier ~ suffix)) }}
{% endmacro %}

{% macro make_backup_relation(base_relation, backup_relation_type, suffix='__dbt_backup') %}
  {{ return(make_intermediate_relation(base_relation, suffix).incorporate(type=backup_relation_type)) }}
{% endmacro %}

{% macro create_table_as(temporary, relation, compiled_code, language='sql') %}
create {{ 'temporary ' if temporary }}table {{ relation.include(database=not temporary, schema=not temporary) }} as (
{{ compiled_code }}
);
{% endmacro %}

{% macro create_view_as(relation, sql) %}
create view {{ relation.render() }} as (
{{ sql }}
);
{% endmacro %}

{% macro get_create_table_as_sql(temporary, relation, sql) %}{{ create_table_as(temporary, relation, sql) }}{% endmacro %}
{% macro get_create_view_as_sql(relation, sql) %}{{ create_view_as(relation, sql) }}{% endmacro %}
{% macro create_schema(relation) %}{% do adapter.create_schema(relation) %}{% endmacro %}
{% macro drop_schema(relation) %}{% do adapter.drop_schema(relation) %}{% endmacro %}
{% macro drop_relation(relation) %}{% do adapter.drop_relation(relation) %}{% endmacro %}
{% macro drop_relation_if_exists(relation) %}{% if relation %}{% do adapter.drop_relation(relation) %}{% endif %}{% endmacro %}
{% macro truncate_relation(relation) %}{% do adapter.truncate_relation(relation) %}{% endmacro %}
{% macro rename_relation(from_relation, to_relation) %}{% do adapter.rename_relation(from_relation, to_relation) %}{% endmacro %}

{# The lake remembers external models, so there is nothing to register. #}
{% macro register_upstream_external_models() %}{% endmacro %}

{# Configs #}
{% macro is_incremental() %}{{ return(builtins.is_incremental()) }}{% endmacro %}

{% macro should_full_refresh() %}
  {% set own = config.get('full_refresh') %}
  {{ return(flags.FULL_REFRESH if own is none else own) }}
{% endmacro %}

{% macro set_sql_header(config) %}{{ config.set('sql_header', caller()) }}{% endmacro %}
{% macro make_hook_config(sql, inside_transaction) %}{{ tojson({'sql': sql, 'transaction': inside_transaction}) }}{% endmacro %}
{% macro before_begin(sql) %}{{ make_hook_config(sql, false) }}{% endmacro %}
{% macro in_transaction(sql) %}{{ make_hook_config(sql, true) }}{% endmacro %}
{% macro after_commit(sql) %}{{ make_hook_config(sql, false) }}{% endmacro %}

{# Names. These run only when a project's own naming macro calls them. #}
{% macro generate_database_name(custom_database_name=none, node=none) -%}
  {{ custom_database_name or target.database }}
{%- endmacro %}

{% macro generate_schema_name(custom_schema_name=none, node=none) -%}
  {{ target.schema }}{{ '_' ~ custom_schema_name | trim if custom_schema_name is not none }}
{%- endmacro %}

{% macro generate_schema_name_for_env(custom_schema_name, node) -%}
  {{ custom_schema_name | trim if custom_schema_name and target.name == 'prod' else target.schema }}
{%- endmacro %}

{% macro generate_alias_name(custom_alias_name=none, node=none) -%}
  {{ custom_alias_name | trim if custom_alias_name else node.name ~ ('_v' ~ node.version | replace('.', '_') if node.version) }}
{%- endmacro %}

{# Dates in Jinja #}
{% macro convert_datetime(date_str, date_fmt) %}
  {{ return(modules.datetime.datetime.strptime(date_str | string, date_fmt)) }}
{% endmacro %}

{% macro dates_in_range(start_date_str, end_date_str=none, in_fmt='%Y%m%d', out_fmt='%Y%m%d') %}
  {% set first = convert_datetime(start_date_str, in_fmt) %}
  {% set last = convert_datetime(end_date_str or start_date_str, in_fmt) %}
  {% if last < first %}{% do exceptions.raise_compiler_error("dates_in_range() needs a start that is not after its end") %}{% endif %}
  {% set days = [] %}
  {% for offset in range((last - first).days + 1) %}
    {% set day = first + modules.datetime.timedelta(days=offset) %}
    {% do days.append(day.strftime(out_fmt) if out_fmt else day) %}
  {% endfor %}
  {{ return(days) }}
{% endmacro %}

{% macro partition_range(raw_partition_date, date_fmt='%Y%m%d') %}
  {% set ends = (raw_partition_date | string).split(',') %}
  {{ return(dates_in_range(ends[0], ends[-1], in_fmt=date_fmt)) }}
{% endmacro %}

{% macro py_current_timestring() %}{{ modules.datetime.datetime.now().strftime('%Y%m%d%H%M%S%f') }}{% endmacro %}
