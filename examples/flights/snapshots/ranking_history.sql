-- A snapshot keeps what a table forgets. Whenever an airline's place has changed, its open row is
-- closed and a new one begins. updated_at dates the change by the replay's clock, not by today's.
{% snapshot ranking_history %}

{{ config(strategy='check', unique_key='airline', check_cols=['place'], updated_at='ranked_on') }}

select
    airline,
    place,
    cast(make_date(2013, {{ var('month') }}, 1) + interval '1 month' as date) as ranked_on
from {{ ref('airline_ranking') }}

{% endsnapshot %}
