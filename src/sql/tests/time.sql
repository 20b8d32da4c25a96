-- Microseconds reach year 9999
select timestamp '9999-12-31 23:59:59.999999', '9999-12-31'::timestamp, date '9999-12-31'::timestamp, timestamptz '9999-12-31'
--> CAST('9999-12-31 23:59:59.999999' AS TIMESTAMP): TIMESTAMP; CAST('9999-12-31' AS TIMESTAMP): TIMESTAMP; CAST(CAST('9999-12-31' AS date) AS TIMESTAMP): TIMESTAMP; CAST('9999-12-31' AS timestamptz): TIMESTAMP WITH TIME ZONE | 9999-12-31 23:59:59.999999; 9999-12-31 00:00:00; 9999-12-31 00:00:00; 9999-12-31 00:00:00+00
select id from events where ts < '9999-12-31' and ts < date '9999-12-31' and tz < date '9999-12-31' and ms < timestamp '9999-12-31'
--> id: BIGINT | 1 | 2 | 3
select id from events where ts between '2024-01-02' and '9999-12-31' and ts not in ('9999-12-31', date '2024-01-02')
--> id: BIGINT | 2 | 3
select coalesce(lead(ts) over (order by id), '9999-12-31') as a, case when id = 1 then date '9999-12-31' else ts end as b from events order by id
--> a: TIMESTAMP; b: TIMESTAMP | 2024-01-02 12:30:00.25; 9999-12-31 00:00:00 | 2024-03-31 23:59:59.999; 2024-01-02 12:30:00.25 | 9999-12-31 00:00:00; 2024-03-31 23:59:59.999
select date '9999-12-31' as t union all select timestamp '2024-01-01 10:00:00'
--> t: TIMESTAMP | 2024-01-01 10:00:00 | 9999-12-31 00:00:00
select * from (values (date '9999-12-31'), (timestamp '2024-01-01 10:00:00'))
--> col0: TIMESTAMP | 2024-01-01 10:00:00 | 9999-12-31 00:00:00
select date_trunc('month', timestamp '9999-12-31 10:00:00'), date_trunc('year', date '9999-12-31'), date '9999-12-30' + interval 1 day
--> date_trunc('month', CAST('9999-12-31 10:00:00' AS TIMESTAMP)): TIMESTAMP; date_trunc('year', CAST('9999-12-31' AS date)): TIMESTAMP; (CAST('9999-12-30' AS date) + to_days(CAST(trunc(CAST(1 AS DOUBLE)) AS INTEGER))): TIMESTAMP | 9999-12-01 00:00:00; 9999-01-01 00:00:00; 9999-12-31 00:00:00
select date_trunc('year', now()) - date_trunc('year', current_timestamp) = interval 0 day, current_date = now()::date, localtimestamp = now()
--> ((date_trunc('year', now()) - date_trunc('year', current_timestamp)) = to_days(CAST(trunc(CAST(0 AS DOUBLE)) AS INTEGER))): BOOLEAN; (current_date = CAST(now() AS date)): BOOLEAN; (localtimestamp = now()): BOOLEAN | true; true; true
select now() as a, current_timestamp as b, current_date as c, localtimestamp as d limit 0
--> a: TIMESTAMP WITH TIME ZONE; b: TIMESTAMP WITH TIME ZONE; c: DATE; d: TIMESTAMP

-- Comparing across types and units
select id from events where d > timestamp '2024-01-01 12:00:00'
--> id: BIGINT | 2 | 3
select id from events where d >= timestamp '2024-01-01 12:00:00'
--> id: BIGINT | 2 | 3
select id from events where d <= timestamp '2024-01-02 12:00:00' and timestamp '2024-01-02' > d
--> id: BIGINT | 1
select id from events where d = timestamp '2024-01-02 12:00:00' or d = timestamp '2024-01-01'
--> id: BIGINT | 1
select id from events where d <> timestamp '2024-01-02 12:00:00'
--> id: BIGINT | 1 | 2 | 3
select id from events where d in (timestamp '2024-01-02', timestamp '2024-01-01 01:00:00')
--> id: BIGINT | 2
select id from events where d is distinct from timestamp '2024-01-02 01:00:00'
--> id: BIGINT | 1 | 2 | 3
select id from events where ts::date = '2024-01-02' or tz::date > date '2024-03-30'
--> id: BIGINT | 2 | 3
select id from events where ms >= timestamp '2024-01-02 12:30:00.2505'
--> id: BIGINT | 3
select id from events where ms = timestamp '2024-01-02 12:30:00.2505'
--> id: BIGINT
select id from events where ns > timestamp '2024-01-02 12:30:00.25'
--> id: BIGINT | 2 | 3
select id from events where ns > (select max(ts) from events)
--> id: BIGINT | 3
select id from events where ts >= (select max(ns) from events)
--> id: BIGINT
select id from events where ts = tz and ts = ms and ns > ts
--> id: BIGINT | 1 | 2 | 3
select id from events where d in (select ts from events)
--> id: BIGINT | 1
select a.id from events a join events b on a.d = b.ts
--> id: BIGINT | 1

-- Arithmetic
select date '2024-01-01' + 1, 1 + date '2024-01-01', date '2024-03-01' - 1, date '2024-03-01' - date '2024-02-01'
--> (CAST('2024-01-01' AS date) + 1): DATE; (1 + CAST('2024-01-01' AS date)): DATE; (CAST('2024-03-01' AS date) - 1): DATE; (CAST('2024-03-01' AS date) - CAST('2024-02-01' AS date)): BIGINT | 2024-01-02; 2024-01-02; 2024-02-29; 29
select id from events where d >= (select max(d) - 89 from events)
--> id: BIGINT | 2 | 3
select date '2024-01-31' + interval 1 month, date '2024-01-01' + interval '36 hours', interval '3 days' + date '2024-01-01', date '2024-01-04' - interval 3 day
--> (CAST('2024-01-31' AS date) + to_months(CAST(trunc(CAST(1 AS DOUBLE)) AS INTEGER))): TIMESTAMP; (CAST('2024-01-01' AS date) + CAST('36 hours' AS INTERVAL)): TIMESTAMP; (CAST('3 days' AS INTERVAL) + CAST('2024-01-01' AS date)): TIMESTAMP; (CAST('2024-01-04' AS date) - to_days(CAST(trunc(CAST(3 AS DOUBLE)) AS INTEGER))): TIMESTAMP | 2024-02-29 00:00:00; 2024-01-02 12:00:00; 2024-01-04 00:00:00; 2024-01-01 00:00:00
select ts - interval '1' hour as a, tz + interval 2 weeks as b, d + interval (id) day as c, d - id::int * interval '1 day' as e from events
--> a: TIMESTAMP; b: TIMESTAMP WITH TIME ZONE; c: TIMESTAMP; e: TIMESTAMP | 2023-12-31 23:00:00; 2024-01-15 00:00:00+00; 2024-01-02 00:00:00; 2023-12-31 00:00:00 | 2024-01-02 11:30:00.25; 2024-01-16 12:30:00.25+00; 2024-01-04 00:00:00; 2023-12-31 00:00:00 | 2024-03-31 22:59:59.999; 2024-04-14 23:59:59.999+00; 2024-04-03 00:00:00; 2024-03-28 00:00:00
select id from events where ts - timestamp '2024-01-01' > interval 1 day
--> id: BIGINT | 2 | 3
select interval 48 hours > interval 1 day, interval 1 month = interval 30 days
--> (to_hours(CAST(trunc(CAST(48 AS DOUBLE)) AS BIGINT)) > to_days(CAST(trunc(CAST(1 AS DOUBLE)) AS INTEGER))): BOOLEAN; (to_months(CAST(trunc(CAST(1 AS DOUBLE)) AS INTEGER)) = to_days(CAST(trunc(CAST(30 AS DOUBLE)) AS INTEGER))): BOOLEAN | true; true
select date_add(date '2024-01-01', interval 1 day)
--> date_add(CAST('2024-01-01' AS date), to_days(CAST(trunc(CAST(1 AS DOUBLE)) AS INTEGER))): TIMESTAMP | 2024-01-02 00:00:00
select timestamp '2024-01-01' + 1
--> error
select count(*) over (order by ts range between interval '2 days' preceding and current row) as n from events order by id
--> n: BIGINT | 1 | 2 | 1

-- Units
select date_trunc('week', d) as w, date_trunc('QUARTER', ts) as q, date_trunc('hour', tz) as h, date_trunc('day', ms) as e from events
--> w: TIMESTAMP; q: TIMESTAMP; h: TIMESTAMP WITH TIME ZONE; e: TIMESTAMP | 2024-01-01 00:00:00; 2024-01-01 00:00:00; 2024-01-01 00:00:00+00; 2024-01-01 00:00:00 | 2024-01-01 00:00:00; 2024-01-01 00:00:00; 2024-01-02 12:00:00+00; 2024-01-02 00:00:00 | 2024-03-25 00:00:00; 2024-01-01 00:00:00; 2024-03-31 23:00:00+00; 2024-03-31 00:00:00
select date_trunc('week', date '1969-12-28'), date_trunc('minute', timestamp '1969-12-31 23:59:30'), date_trunc('decade', date '2024-05-05')
--> date_trunc('week', CAST('1969-12-28' AS date)): TIMESTAMP; date_trunc('minute', CAST('1969-12-31 23:59:30' AS TIMESTAMP)): TIMESTAMP; date_trunc('decade', CAST('2024-05-05' AS date)): TIMESTAMP | 1969-12-22 00:00:00; 1969-12-31 23:59:00; 2020-01-01 00:00:00
select date_trunc('month', d) as m, count(*) as n from events group by date_trunc('month', d)
--> m: TIMESTAMP; n: BIGINT | 2024-01-01 00:00:00; 2 | 2024-03-01 00:00:00; 1
select datediff('month', date '2024-01-31', date '2024-02-01'), date_diff('year', date '2024-12-31', date '2023-01-01'), datediff('quarter', date '2024-03-31', date '2024-04-01')
--> datediff('month', CAST('2024-01-31' AS date), CAST('2024-02-01' AS date)): BIGINT; date_diff('year', CAST('2024-12-31' AS date), CAST('2023-01-01' AS date)): BIGINT; datediff('quarter', CAST('2024-03-31' AS date), CAST('2024-04-01' AS date)): BIGINT | 1; -1; 1
select datediff('week', date '2024-01-06', date '2024-01-08'), datediff('week', date '2024-01-14', date '2024-01-01'), datediff('hour', timestamp '1969-12-31 23:59:00', timestamp '1970-01-01 00:01:00')
--> datediff('week', CAST('2024-01-06' AS date), CAST('2024-01-08' AS date)): BIGINT; datediff('week', CAST('2024-01-14' AS date), CAST('2024-01-01' AS date)): BIGINT; datediff('hour', CAST('1969-12-31 23:59:00' AS TIMESTAMP), CAST('1970-01-01 00:01:00' AS TIMESTAMP)): BIGINT | 0; -1; 1
select datediff('day', d, timestamp '2024-04-01 01:00:00') as a, datediff('second', d, ts) as b from events
--> a: BIGINT; b: BIGINT | 1; 86399 | 90; 45000 | 91; 0
select extract(year from d) * 100000000 as y, date_part('month', ts) as m from events
--> y: BIGINT; m: BIGINT | 202400000000; 1 | 202400000000; 1 | 202400000000; 3

-- Text and zones
select ts::varchar as a, tz::varchar as b, ns::varchar as c, ms || '' as e from events
--> a: VARCHAR; b: VARCHAR; c: VARCHAR; e: VARCHAR | 2024-01-01 00:00:00; 2024-01-01 00:00:00+00; 2024-01-01 00:00:00.000000001; 2024-01-01 00:00:00 | 2024-01-02 12:30:00.25; 2024-01-02 12:30:00.25+00; 2024-01-02 12:30:00.250000001; 2024-01-02 12:30:00.25 | 2024-03-31 23:59:59.999; 2024-03-31 23:59:59.999+00; 2024-03-31 23:59:59.999000001; 2024-03-31 23:59:59.999
select timestamp '2024-01-01 10:00', timestamp '2024-01-01T10:00:00Z', '2024-01-01 10:00:00+02'::timestamp, timestamptz '2024-01-01 10:00:00+02', '2024-01-01 10:00:00'::date
--> CAST('2024-01-01 10:00' AS TIMESTAMP): TIMESTAMP; CAST('2024-01-01T10:00:00Z' AS TIMESTAMP): TIMESTAMP; CAST('2024-01-01 10:00:00+02' AS TIMESTAMP): TIMESTAMP; CAST('2024-01-01 10:00:00+02' AS timestamptz): TIMESTAMP WITH TIME ZONE; CAST('2024-01-01 10:00:00' AS date): DATE | 2024-01-01 10:00:00; 2024-01-01 10:00:00; 2024-01-01 10:00:00; 2024-01-01 08:00:00+00; 2024-01-01
select timestamptz '2024-07-01 12:00:00+00' at time zone 'Asia/Tokyo', timestamp '2024-07-01 12:00:00' at time zone 'America/New_York', to_timestamp(1700000000)
--> timezone('Asia/Tokyo', CAST('2024-07-01 12:00:00+00' AS timestamptz)): TIMESTAMP; timezone('America/New_York', CAST('2024-07-01 12:00:00' AS TIMESTAMP)): TIMESTAMP WITH TIME ZONE; to_timestamp(1700000000): TIMESTAMP WITH TIME ZONE | 2024-07-01 21:00:00; 2024-07-01 16:00:00+00; 2023-11-14 22:13:20+00
select timestamp '1969-12-31 23:00:00'::date
--> CAST(CAST('1969-12-31 23:00:00' AS TIMESTAMP) AS date): DATE | 1969-12-31
select timestamp 'soon'
--> error
select 5::timestamp
--> error
select coalesce(d, '9999-12-31') as a, greatest(d, timestamp '2024-01-02 01:00:00') as b, nullif(d, '2024-01-01') as c, ifnull(ts, date '9999-12-31') as e from events
--> a: DATE; b: TIMESTAMP; c: DATE; e: TIMESTAMP | 2024-01-01; 2024-01-02 01:00:00; NULL; 2024-01-01 00:00:00 | 2024-01-02; 2024-01-02 01:00:00; 2024-01-02; 2024-01-02 12:30:00.25 | 2024-03-31; 2024-03-31 00:00:00; 2024-03-31; 2024-03-31 23:59:59.999

-- In everyday models
select id from events where ns < '9999-12-31'
--> error
select id from events where ns < timestamp '9999-12-31'
--> error
select id from events where ns < date '9999-12-31'
--> error
select ts::date as day, count(*) as n from events group by ts::date order by ts::date
--> day: DATE; n: BIGINT | 2024-01-01; 1 | 2024-01-02; 1 | 2024-03-31; 1
select time '10:00:00' as t, date '2024-01-01' + time '10:00:00' as u
--> t: TIME; u: TIMESTAMP | 10:00:00; 2024-01-01 10:00:00
select coalesce((select max(ts) from events where false), '1900-01-01') as a
--> a: TIMESTAMP | 1900-01-01 00:00:00
select id from events where ts >= (select coalesce(max(ts), '1900-01-01') from events) - interval '3 days'
--> id: BIGINT | 3
select * from range(timestamp '2024-01-01', timestamp '2024-01-03', interval 1 day)
--> range: TIMESTAMP | 2024-01-01 00:00:00 | 2024-01-02 00:00:00
select * from generate_series(date '2024-01-01', date '2024-01-02', interval 1 day) t(d)
--> d: TIMESTAMP | 2024-01-01 00:00:00 | 2024-01-02 00:00:00
with recursive t as (select date '2024-01-01' as d union all select d + 1 from t where d < '2024-01-03') select * from t
--> d: DATE | 2024-01-01 | 2024-01-02 | 2024-01-03
