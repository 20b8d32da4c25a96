-- The two tables are kept by different strategies, and must agree after every run.
select counted, stored
from (select sum(flights) as counted from {{ ref('daily_status') }}) as days,
    (select count(*) as stored from {{ ref('flights') }}) as flights
where counted is distinct from stored
