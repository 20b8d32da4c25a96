{# The statements of dbt's strategies, for a project's own strategy macros to build on. #}

{% macro get_quoted_csv(column_names) %}
  {%- set names = [] -%}
  {%- for name in column_names %}{% do names.append(adapter.quote(name)) %}{% endfor -%}
  {{ return(names | join(', ')) }}
{% endmacro %}

{% macro normalize_incremental_predicates(incremental_predicates) %}
  {{ return(accrete_list(incremental_predicates)) }}
{% endmacro %}

{# A setting that may be unset, one text or several, as a list. #}
{% macro accrete_list(value) %}
  {%- if not value %}{{ return([]) }}{% endif -%}
  {{ return([value] if value is string else value | list) }}
{% endmacro %}

{% macro get_insert_into_sql(target_relation, temp_relation, dest_columns) -%}
  {%- set names = get_quoted_csv(dest_columns | map(attribute='name')) -%}
  insert into {{ target_relation }} ({{ names }}) select {{ names }} from {{ temp_relation }}
{% endmacro %}

{% macro get_delete_insert_merge_sql(target, source, unique_key, dest_columns, incremental_predicates=none) -%}
  {%- if unique_key %}
    {%- if unique_key is string %}
      delete from {{ target }} where ({{ unique_key }}) in (select {{ unique_key }} from {{ source }})
    {%- else %}
      delete from {{ target }} as DBT_INCREMENTAL_TARGET
      where exists (
        select 1 from {{ source }} as DBT_INTERNAL_SOURCE
        where {% for part in unique_key %}{{ ' and ' if not loop.first }}DBT_INTERNAL_SOURCE.{{ part }} = DBT_INCREMENTAL_TARGET.{{ part }}{% endfor %}
      )
    {%- endif %}
    {%- for predicate in accrete_list(incremental_predicates) %} and ({{ predicate }}
    ){% endfor %};
  {%- endif %}
  {{ get_insert_into_sql(target, source, dest_columns) }}
{% endmacro %}

{% macro get_insert_overwrite_merge_sql(target, source, dest_columns, predicates, include_sql_header=false) -%}
  {%- set names = get_quoted_csv(dest_columns | map(attribute='name')) -%}
  merge into {{ target }} as DBT_INTERNAL_DEST using {{ source }} as DBT_INTERNAL_SOURCE on false
  when not matched by source {{ accrete_and(predicates) }} then delete
  when not matched then insert ({{ names }}) values ({{ names }})
{% endmacro %}

{% macro get_merge_update_columns(merge_update_columns, merge_exclude_columns, dest_columns) %}
  {%- if merge_update_columns and merge_exclude_columns -%}
    {{ exceptions.raise_compiler_error('the columns to update and those to exclude are both set; keep one') }}
  {%- elif merge_update_columns -%}
    {{ return(accrete_list(merge_update_columns)) }}
  {%- endif -%}
  {%- set excluded = accrete_list(merge_exclude_columns) | map('lower') | list -%}
  {%- set names = [] -%}
  {%- for column in dest_columns if column.name | lower not in excluded -%}
    {%- do names.append(adapter.quote(column.name)) -%}
  {%- endfor -%}
  {{ return(names) }}
{% endmacro %}

{% macro get_merge_sql(target, source, unique_key, dest_columns, incremental_predicates=none) -%}
  {%- set equalities = [] -%}
  {%- for part in accrete_list(config.get('merge_on_using_columns') or unique_key) -%}
    {%- do equalities.append('DBT_INTERNAL_SOURCE.' ~ part ~ ' = DBT_INTERNAL_DEST.' ~ part) -%}
  {%- endfor -%}
  {{ accrete_merge(target, source, dest_columns, (equalities or ['false']) + accrete_list(kwargs.get('predicates', incremental_predicates))) }}
{% endmacro %}

{# A merge on `conditions`, with the clauses that the model's config asks for. #}
{% macro accrete_merge(target, source, dest_columns, conditions) -%}
  {%- set update = {
    'include': config.get('merge_update_columns'),
    'exclude': config.get('merge_exclude_columns'),
    'set_expressions': config.get('merge_update_set_expressions'),
  } -%}
  {%- set is_explicit = update['include'] or update['exclude'] or update['set_expressions'] -%}
  {%- set clauses = config.get('merge_clauses') or {} -%}
  {%- set matched = clauses.get('when_matched') or [{
    'action': 'update',
    'condition': config.get('merge_update_condition'),
    'mode': 'explicit' if is_explicit else 'by_name',
    'update': update,
  }] -%}
  {%- set unmatched = clauses.get('when_not_matched') or [{'action': 'insert', 'condition': config.get('merge_insert_condition')}] -%}

  {#- By name means the columns that both sides have, since the table may have left out a new one. -#}
  {%- set shared = [] -%}
  {%- if source is not string -%}
    {%- set stored = dest_columns | map(attribute='name') | map('lower') | list -%}
    {%- for column in adapter.get_columns_in_relation(source) if column.name | lower in stored -%}
      {%- do shared.append(adapter.quote(column.name)) -%}
    {%- endfor -%}
  {%- endif -%}

  merge into {{ target }} as DBT_INTERNAL_DEST using {{ source }} as DBT_INTERNAL_SOURCE
  on {% for condition in conditions %}{{ ' and ' if not loop.first }}({{ condition }}
  ){% endfor %}
  {% for clause in matched %}
  when matched {{ accrete_and(clause.get('condition')) }} then {{ accrete_merge_action(clause, true, dest_columns, shared) }}
  {% endfor %}
  {% for clause in unmatched %}
  when not matched {{ 'by ' ~ clause['by'] if clause.get('by') }} {{ accrete_and(clause.get('condition')) }}
  then {{ accrete_merge_action(clause, false, dest_columns, shared) }}
  {% endfor %}
{% endmacro %}

{% macro accrete_and(conditions) -%}
  {%- for condition in accrete_list(conditions) %} and ({{ condition }}
  ){% endfor -%}
{% endmacro %}

{% macro accrete_merge_action(clause, is_matched, dest_columns, shared) -%}
  {%- set action, mode = clause['action'], clause.get('mode') or 'by_name' -%}
  {%- if action == 'error' -%}
    error {% if clause.get('error_message') %}'{{ clause['error_message'] | replace("'", "''") }}'{% endif %}
  {%- elif action not in ['insert', 'update'] -%}
    {{ action | replace('_', ' ') }}
  {%- elif action == 'update' and not is_matched -%}
    {{ accrete_update_set([], clause.get('set_expressions')) }}
  {%- elif mode in ['by_position', 'star'] -%}
    {{ action }} by position
  {%- elif mode == 'by_name' and not shared -%}
    {{ action }} by name
  {%- elif mode == 'by_name' and action == 'update' -%}
    {{ accrete_update_set(shared, none) }}
  {%- elif mode == 'by_name' -%}
    insert ({{ shared | join(', ') }}) values ({{ shared | join(', ') }})
  {%- elif action == 'update' -%}
    {%- set update = clause.get('update') or {} -%}
    {{ accrete_update_set(get_merge_update_columns(update.get('include'), update.get('exclude'), dest_columns), update.get('set_expressions')) }}
  {%- else -%}
    insert ({{ clause['insert']['columns'] | join(', ') }}) values ({{ clause['insert']['values'] | join(', ') }})
  {%- endif -%}
{% endmacro %}

{# Takes `columns` from the source, except those that `expressions` gives a value. #}
{% macro accrete_update_set(columns, expressions) -%}
  {%- set assignments, given = [], [] -%}
  {%- for name, value in (expressions or {}).items() -%}
    {%- do assignments.append(name ~ ' = ' ~ value) -%}
    {%- do given.append(name.strip('"') | lower) -%}
  {%- endfor -%}
  {%- for name in columns if name.strip('"') | lower not in given -%}
    {%- do assignments.append(name ~ ' = DBT_INTERNAL_SOURCE.' ~ name) -%}
  {%- endfor -%}
  update set {{ assignments | join('\n, ') }}
{% endmacro %}

{% macro get_incremental_append_sql(arg_dict) -%}
  {{ get_insert_into_sql(arg_dict['target_relation'], arg_dict['temp_relation'], arg_dict['dest_columns']) }}
{% endmacro %}

{% macro get_incremental_delete_insert_sql(arg_dict) -%}
  {{ get_delete_insert_merge_sql(arg_dict['target_relation'], arg_dict['temp_relation'], arg_dict.get('unique_key'),
                                 arg_dict['dest_columns'], arg_dict.get('incremental_predicates')) }}
{% endmacro %}

{% macro get_incremental_merge_sql(arg_dict) -%}
  {{ get_merge_sql(arg_dict['target_relation'], arg_dict['temp_relation'], arg_dict.get('unique_key'),
                   arg_dict['dest_columns'], arg_dict.get('incremental_predicates')) }}
{% endmacro %}

{% macro get_incremental_insert_overwrite_sql(arg_dict) -%}
  {{ get_insert_overwrite_merge_sql(arg_dict['target_relation'], arg_dict['temp_relation'], arg_dict['dest_columns'],
                                    arg_dict.get('incremental_predicates')) }}
{% endmacro %}

{% macro get_incremental_default_sql(arg_dict) -%}
  {%- if adapter.type() in ['snowflake', 'bigquery', 'databricks'] -%}
    {{ get_incremental_merge_sql(arg_dict) }}
  {%- elif adapter.type() == 'spark' -%}
    {{ get_incremental_append_sql(arg_dict) }}
  {%- else -%}
    {{ get_incremental_delete_insert_sql(arg_dict) }}
  {%- endif -%}
{% endmacro %}
