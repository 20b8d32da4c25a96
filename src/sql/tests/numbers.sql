-- Literals
select 1, 2147483648, -5, 1.5, 0.05, 100.00, 1e3, 1.5E-2, 1_000
--> 1: INTEGER; 2147483648: BIGINT; -5: INTEGER; 1.5: DECIMAL(2,1); 0.05: DECIMAL(3,2); 100.00: DECIMAL(5,2); 1e3: DOUBLE; 1.5E-2: DOUBLE; 1_000: INTEGER | 1; 2147483648; -5; 1.5; 0.05; 100.00; 1000.0; 0.015; 1000
select 0.1 + 0.2 = 0.3, 12345678901234567.89, 1.5 * 1.5, 1.5 + 1, 1.5 - 0.25, -1.5
--> ((0.1 + 0.2) = 0.3): BOOLEAN; 12345678901234567.89: DECIMAL(19,2); (1.5 * 1.5): DECIMAL(4,2); (1.5 + 1): DECIMAL(12,1); (1.5 - 0.25): DECIMAL(4,2); -1.5: DECIMAL(2,1) | true; 12345678901234567.89; 2.25; 2.5; 1.25; -1.5
select 1.5 + 1e0, 1.5 * 2::float, coalesce(1.5, 1e0), coalesce(null, 1, 1.5), greatest(1, 2.5, 1e0)
--> (1.5 + 1e0): DOUBLE; (1.5 * CAST(2 AS FLOAT)): FLOAT; COALESCE(1.5, 1e0): DOUBLE; COALESCE(NULL, 1, 1.5): DECIMAL(11,1); greatest(1, 2.5, 1e0): DOUBLE | 2.5; 3.0; 1.5; 1.0; 2.5
select id from events where x > 0.1
--> id: BIGINT | 2
select id from events where x = 0.1 or x in (1.5, 2) or x between 0.5 and 1.5
--> id: BIGINT | 1
select id from events where x in (select 0.1)
--> id: BIGINT | 1
select case when id = 1 then 1.5 else x end / 1e29 as v from events where id = 2
--> v: DOUBLE | 10.000000000000002
select case when id = 1 then 1 else 2.5 end // 2 as v from events
--> v: DOUBLE | 0.5 | 1.25 | 1.25
select x // 2 as v from (select 1 as x union all select 2.5)
--> v: DOUBLE | 0.5 | 1.25
select 1.5 as v union all select 1e0 union all select null
--> v: DOUBLE | 1.0 | 1.5 | NULL
select * from (values (1, 1.5, null), (2.5, 1e0, 3))
--> col0: DECIMAL(11,1); col1: DOUBLE; col2: INTEGER | 1.0; 1.5; NULL | 2.5; 1.0; 3
select id from orders where total > 1.499 and total < 2.251 and id > 0.5
--> Id: INTEGER | 1 | 2
select id from orders where total::decimal(4, 1) = 2.3
--> Id: INTEGER | 2
select id from orders where total::int = 2
--> Id: INTEGER | 1 | 2
select avg(total), sum(total), avg(id), max(1), count(1) from orders
--> avg(total): DOUBLE; sum(total): DECIMAL(38,2); avg(id): DOUBLE; max(1): INTEGER; count(1): BIGINT | 1.2666666666666666; 3.80; 2.5; 1; 4
select cast(sum(total) * 100 as bigint) as cents, cast(sum(id % 1000 * length("note text")) as bigint) as mix from orders
--> cents: BIGINT; mix: BIGINT | 380; 7
select round(1.55, 1), round(2.5), abs(-1.5), sqrt(2.25), power(1.5, 2)
--> round(1.55, 1): DECIMAL(3,1); round(2.5): DECIMAL(2,0); abs(-1.5): DECIMAL(2,1); sqrt(2.25): DOUBLE; power(1.5, 2): DOUBLE | 1.6; 3; 1.5; 1.5; 2.25
select percentile_cont(0.5) within group (order by x) as p from events where id = 1
--> p: DOUBLE | 0.1
select lag(id, 1, 0) over (order by id) as a, sum(id) over (order by id rows 1 preceding) as b, ntile(2) over (order by id) as c from orders order by id
--> a: INTEGER; b: HUGEINT; c: BIGINT | 0; 1; 1 | 1; 3; 1 | 2; 5; 2 | 3; 7; 2
select [1, 2][1] as a, substr('hello', 2, 2) as b, split_part('a,b', ',', 2) as c, lpad('7', 3, '0') as d
--> a: INTEGER; b: VARCHAR; c: VARCHAR; d: VARCHAR | 1; el; b; 007

-- Division
select 5 / 2, -7 / 2, 1.5 / 2, 1::float / 2, 1 / 0, -1.0 / 0, null / 2
--> (5 / 2): DOUBLE; (-7 / 2): DOUBLE; (1.5 / 2): DOUBLE; (CAST(1 AS FLOAT) / 2): FLOAT; (1 / 0): DOUBLE; (-1.0 / 0): DOUBLE; (NULL / 2): DOUBLE | 2.5; -3.5; 0.75; 0.5; inf; -inf; NULL
select 0 / 0 > 5
--> ((0 / 0) > 5): BOOLEAN | true
select 7 // 2, -7 // 2, 7.5 // 2, 7e0 // 2, -7 % 2, 7.5 % 2, 7.5e0 % 2, null // 2
--> (7 // 2): INTEGER; (-7 // 2): INTEGER; (7.5 // 2): DOUBLE; (7e0 // 2): DOUBLE; (-7 % 2): INTEGER; (7.5 % 2): DECIMAL(11,1); (7.5e0 % 2): DOUBLE; (NULL // 2): INTEGER | 3; -3; 3.75; 3.5; -1; 1.5; 1.5; NULL
select total % 1 as fraction from orders
--> fraction: DECIMAL(12,2) | 0.05 | 0.25 | 0.50 | NULL
select 1 // 0
--> error
select 1 % 0
--> error
select 1.5 % 0
--> error
select 1e0 // 0
--> error
select case when id = 1 then 0 else 6 // (id - 1) end as v from orders
--> v: INTEGER | 0 | 2 | 3 | 6
select total / nullif(id - 1, 0) as v from orders
--> v: DOUBLE | 0.016666666666666666 | 2.25 | NULL | NULL

-- Overflow
select 2147483647 + 1
--> error
select id * 2000000000 from orders
--> error
select 9223372036854775807 + id from events
--> error
select 2147483647 + 1::bigint, 100000 * 5000000000, 1::tinyint + 1, 1::tinyint + 1000
--> (2147483647 + CAST(1 AS BIGINT)): BIGINT; (100000 * 5000000000): BIGINT; (CAST(1 AS tinyint) + 1): TINYINT; (CAST(1 AS tinyint) + 1000): INTEGER | 2147483648; 500000000000000; 2; 1001
select u + 1 as a, u > -1 as b, u = id as c, u // 2 as d from events
--> a: UBIGINT; b: BOOLEAN; c: BOOLEAN; d: UBIGINT | 2; true; true; 0 | 3; true; true; 1 | 4; true; true; 1
select u - 2 from events
--> error

-- Precedence
select 2 ^ 3, 2 ** 10, 2 * 3 ^ 2, -2 ^ 2, 2 ^ 3 ^ 2, 2 ^ -1, 1 - -1, 'a' || 1 + 2
--> (2 ^ 3): DOUBLE; (2 ** 10): DOUBLE; (2 * (3 ^ 2)): DOUBLE; (-2 ^ 2): DOUBLE; ((2 ^ 3) ^ 2): DOUBLE; (2 ^ -1): DOUBLE; (1 - -1): INTEGER; ('a' || (1 + 2)): VARCHAR | 8.0; 1024.0; 18.0; 4.0; 64.0; 0.5; 2; a3
select 1 is distinct from 2 and 1 is distinct from 1, 1 is not distinct from 2 or true
--> ((1 IS DISTINCT FROM 2) AND (1 IS DISTINCT FROM 1)): BOOLEAN; ((1 IS NOT DISTINCT FROM 2) OR true): BOOLEAN | false; true
select coalesce(id = 1, false) as v from orders
--> v: BOOLEAN | false | false | false | true

-- Casts and text
select 2.5::int, (-2.5)::int, 2.5e0::int, 3.5e0::int, (-1.7)::double::bigint, '2.5'::int, ' 12 '::int
--> CAST(2.5 AS INTEGER): INTEGER; CAST(-2.5 AS INTEGER): INTEGER; CAST(2.5e0 AS INTEGER): INTEGER; CAST(3.5e0 AS INTEGER): INTEGER; CAST(CAST(-1.7 AS double) AS BIGINT): BIGINT; CAST('2.5' AS INTEGER): INTEGER; CAST(' 12 ' AS INTEGER): INTEGER | 3; -3; 2; 4; -2; 3; 12
select try_cast('x' as int), try_cast('' as int), try_cast(300 as tinyint), try_cast('1.5' as int), try_cast('x' as timestamp)
--> TRY_CAST('x' AS INTEGER): INTEGER; TRY_CAST('' AS INTEGER): INTEGER; TRY_CAST(300 AS tinyint): TINYINT; TRY_CAST('1.5' AS INTEGER): INTEGER; TRY_CAST('x' AS TIMESTAMP): TIMESTAMP | NULL; NULL; NULL; 2; NULL
select 'x'::int
--> error
select ''::int
--> error
select 300.2::tinyint
--> error
select 1.23456::numeric, 1.005::decimal(4, 2), '1.5'::decimal(3, 1), true::int
--> CAST(1.23456 AS DECIMAL): DECIMAL(18,3); CAST(1.005 AS DECIMAL(4, 2)): DECIMAL(4,2); CAST('1.5' AS DECIMAL(3, 1)): DECIMAL(3,1); CAST(true AS INTEGER): INTEGER | 1.235; 1.01; 1.5; 1
select md5('a'), length('héllo'), concat_ws('-', 1, null, true, 1.50, date '2024-01-01'), 1 || 2, 'a' || null
--> md5('a'): VARCHAR; length('héllo'): BIGINT; concat_ws('-', 1, NULL, true, 1.50, CAST('2024-01-01' AS date)): VARCHAR; (1 || 2): VARCHAR; ('a' || NULL): "NULL" | 0cc175b9c0f1b6a831c399e269772661; 5; 1-true-1.50-2024-01-01; 12; NULL
select md5(concat_ws('|', id, ts, d)) as a, md5(coalesce(cast(ts as varchar), '') || '-' || id) as b from events
--> a: VARCHAR; b: VARCHAR | 179cf7ce69fde775c68f4f0ffad7fd7b; 6a7b80918a7b895ce97d9848656a8fba | 273b087d3d428fcbe31d0328c3bdac43; 942d5ef79ce622b0d83c02c2b1eba936 | 753ba3f934d7a4407f941259b4f9ff51; eab575ee82a414eb207a4761e1a07114
select [1] || [2] as l
--> l: INTEGER[] | [1, 2]
select coalesce("note text", 'none') as a, nullif("note text", 'a') as b, coalesce(total, 0) as c, least(id, 2) as d, nullif(id, 1) as e from orders
--> a: VARCHAR; b: VARCHAR; c: DECIMAL(12,2); d: INTEGER; e: INTEGER | B; B; 2.25; 2; 2 | a; NULL; 1.50; 1; NULL | none; NULL; 0.00; 2; 3 | é; é; 0.05; 2; 4
select id from orders qualify row_number() over (order by id) - 2 < 0
--> Id: INTEGER | 1
select * from (values (null::int, null), (null, 'a')) t(a, b)
--> a: INTEGER; b: VARCHAR | NULL; NULL | NULL; a

-- Literals and operators in other clauses
select id from orders where id in (1, 2.0, 5000000000)
--> Id: INTEGER | 1 | 2
select id from orders where (id, customerid) in ((1, 10), (2, 20))
--> Id: INTEGER | 1
select id from orders where id = any (select id from events)
--> Id: INTEGER | 1 | 2 | 3
select id from orders where id = any ([1, 2])
--> Id: INTEGER | 1 | 2
select sum(case when id > 1 then 1 else 0 end) as a, sum(case when id > 1 then total else 0 end) as b, sum(1) as c from orders
--> a: HUGEINT; b: DECIMAL(38,2); c: HUGEINT | 3; 2.30; 4
select sum(id + 1) as a, sum(id + 2) as b, sum(id * 1.5) as c, sum(id) / count(*) as d, sum(id) * 1.0 / 3 as e from orders
--> a: HUGEINT; b: HUGEINT; c: DECIMAL(38,1); d: DOUBLE; e: DOUBLE | 14; 18; 15.0; 2.5; 3.3333333333333335
select id + 1 as a, count(*) as n from orders group by id + 1 having id + 1 > 2
--> a: INTEGER; n: BIGINT | 3; 1 | 4; 1 | 5; 1
select round(total * 1.1, 2) as a, round(total / 3, 2) as b, round(id / 3.0, 1) as c, -total as d from orders
--> a: DECIMAL(5,2); b: DOUBLE; c: DOUBLE; d: DECIMAL(3,2) | 0.06; 0.02; 1.3; -0.05 | 1.65; 0.5; 0.3; -1.50 | 2.48; 0.75; 0.7; -2.25 | NULL; NULL; 1.0; NULL
select 99999999999999999999 + 1, 18446744073709551615 + 1
--> (99999999999999999999 + 1): HUGEINT; (18446744073709551615 + 1): HUGEINT | 100000000000000000000; 18446744073709551616
select 99999999999999999999999999999999999999::decimal(38, 0) + 1
--> error
