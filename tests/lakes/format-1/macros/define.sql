{% macro define() %}
    {% do run_query("create macro twice(x) as 2 * x; create schema empty; create view doubled as select twice(21) as n") %}
{% endmacro %}
