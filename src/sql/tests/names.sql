-- Case and spelling
select id, "TOTAL", "note text" from ORDERS
--> Id: INTEGER; Total: DECIMAL(3,2); Note Text: VARCHAR | 1; 1.50; a | 2; 2.25; B | 3; NULL; NULL | 4; 0.05; é
select O.ID as "Key", o.total as Amount from "orders" as "O" where "o".iD = 1
--> Key: INTEGER; Amount: DECIMAL(3,2) | 1; 1.50
select main.orders.id, Orders.total, memory.MAIN.orders."note text" from memory.main.orders where id = 2
--> Id: INTEGER; Total: DECIMAL(3,2); Note Text: VARCHAR | 2; 2.25; B
select orders.* from main.orders where id = 1
--> Id: INTEGER; CustomerId: INTEGER; Total: DECIMAL(3,2); Note Text: VARCHAR | 1; 10; 1.50; a
select ID from (select 1 as Id)
--> Id: INTEGER | 1
select id as "ID", customerid from (select * from orders) where id = 1
--> ID: INTEGER; CustomerId: INTEGER | 1; 10
with Recent as (select ID from orders), "Other"("Key") as (select id + 1 from RECENT) select key from other
--> Key: INTEGER | 2 | 3 | 4 | 5
with a as (select 1 as x), b as (with A as (select 2 as x) select x from a) select a.x, b.x as y from a, b
--> x: INTEGER; y: INTEGER | 1; 2
with orders as (select id + 10 as id from orders) select * from orders
--> id: INTEGER | 11 | 12 | 13 | 14
with recursive N(I) as (select 1::bigint union all select i + 1 from n where i < 3) select * from n
--> I: BIGINT | 1 | 2 | 3
select * exclude (TOTAL, "note text") replace (id * 2 as ID) from orders
--> ID: INTEGER; CustomerId: INTEGER | 2; 10 | 4; 10 | 6; 20 | 8; NULL
select o.* exclude (customerID), c.* from orders o join customers c on O.customerid = C.CUSTOMERID
--> Id: INTEGER; Total: DECIMAL(3,2); Note Text: VARCHAR; customerid: INTEGER; Name: VARCHAR | 1; 1.50; a; 10; Ann | 2; 2.25; B; 10; Ann
select UPPER(name) as a, "Lower"(NAME) as b, COUNT(*) OVER () as c from customers
--> a: VARCHAR; b: VARCHAR; c: BIGINT | ANN; ann; 2 | BO; bo; 2
select address.STREET, n.ADDRESS.geo.lat, items[2].sku as s, address['street'] as t from nested n
--> STREET: VARCHAR; lat: INTEGER; s: VARCHAR; t: VARCHAR | Main; 1; y; Main
select 1 as a, 2 as "B" union all by name select 3 as b, 4 as "A", 5 as c
--> a: INTEGER; B: INTEGER; c: INTEGER | 1; 2; NULL | 4; 3; 5
select * from (values (1, 'a'), (2, 'b'))
--> col0: INTEGER; col1: VARCHAR | 1; a | 2; b
select b, COL1 from (values (1, 2)) t("B")
--> B: INTEGER; col1: INTEGER | 1; 2
values (2), (1) order by col0
--> col0: INTEGER | 1 | 2
from customers
--> customerid: INTEGER; Name: VARCHAR | 10; Ann | 30; Bo
select range from range(3)
--> range: BIGINT | 0 | 1 | 2
select i from range(2 * 2, 6) as t(I)
--> I: BIGINT | 4 | 5
select * from generate_series(1, 2)
--> generate_series: BIGINT | 1 | 2
select * from unnest([1, 2])
--> unnest: INTEGER | 1 | 2
select unnest([1, 2]) as n
--> n: INTEGER | 1 | 2
select id, sum(id) over W as s from orders window w as (order by ID) order by 1
--> Id: INTEGER; s: HUGEINT | 1; 1 | 2; 3 | 3; 6 | 4; 10
select nope from orders
--> error
select customerid from orders, customers
--> error
select * exclude (nope) from orders
--> error
select orders.id from orders o
--> error

-- Repeated names
select * from (select 1, 1)
--> 1: INTEGER; 1_1: INTEGER | 1; 1
select * from (select 1 as a, 2 as a, 3 as "A")
--> a: INTEGER; a_1: INTEGER; A_2: INTEGER | 1; 2; 3
select * from (select id, *, id + 1 as id from orders)
--> Id: INTEGER; Id_1: INTEGER; CustomerId: INTEGER; Total: DECIMAL(3,2); Note Text: VARCHAR; id_2: INTEGER | 1; 1; 10; 1.50; a; 2 | 2; 2; 10; 2.25; B; 3 | 3; 3; 20; NULL; NULL; 4 | 4; 4; NULL; 0.05; é; 5
select * from (select * from orders a join orders b on a.id = b.id + 3)
--> Id: INTEGER; CustomerId: INTEGER; Total: DECIMAL(3,2); Note Text: VARCHAR; Id_1: INTEGER; CustomerId_1: INTEGER; Total_1: DECIMAL(3,2); Note Text_1: VARCHAR | 4; NULL; 0.05; é; 1; 10; 1.50; a
select count(distinct ts::date) as a, count(distinct ts) as b, sum(id) as c, sum(id::double) as d from events
--> a: BIGINT; b: BIGINT; c: HUGEINT; d: DOUBLE | 3; 3; 6; 6.0

-- Joins and subqueries
select * from orders join customers using (CUSTOMERID)
--> Id: INTEGER; CustomerId: INTEGER; Total: DECIMAL(3,2); Note Text: VARCHAR; Name: VARCHAR | 1; 10; 1.50; a; Ann | 2; 10; 2.25; B; Ann
select customerid as c, id, name from orders full join customers using (customerid)
--> c: INTEGER; Id: INTEGER; Name: VARCHAR | 10; 1; Ann | 10; 2; Ann | 20; 3; NULL | 30; NULL; Bo | NULL; 4; NULL
select customerid as c, id from orders right join customers using (customerid)
--> c: INTEGER; Id: INTEGER | 10; 1 | 10; 2 | 30; NULL
select * from orders natural left join customers
--> Id: INTEGER; CustomerId: INTEGER; Total: DECIMAL(3,2); Note Text: VARCHAR; Name: VARCHAR | 1; 10; 1.50; a; Ann | 2; 10; 2.25; B; Ann | 3; 20; NULL; NULL; NULL | 4; NULL; 0.05; é; NULL
select * from orders anti join customers using (customerid)
--> Id: INTEGER; CustomerId: INTEGER; Total: DECIMAL(3,2); Note Text: VARCHAR | 3; 20; NULL; NULL | 4; NULL; 0.05; é
select id from orders o semi join customers c on o.customerid = c.customerid
--> Id: INTEGER | 1 | 2
select id from orders o left join customers c on o.customerid = c.customerid where c.name is null
--> Id: INTEGER | 3 | 4
select id from orders o where not exists (select 1 from customers c where c.customerid = O.customerid)
--> Id: INTEGER | 3 | 4
select id from orders where exists (select 1 from orders where id = 4)
--> Id: INTEGER | 1 | 2 | 3 | 4
select id from orders where customerid not in (select customerid from customers)
--> Id: INTEGER | 3
select id from orders where id not in (select customerid from orders)
--> Id: INTEGER
select id, (select max(name) from customers c where c.customerid = o.customerid) as n from orders o
--> Id: INTEGER; n: VARCHAR | 1; Ann | 2; Ann | 3; NULL | 4; NULL
select id from orders where total > (select min(TOTAL) + 1 from orders)
--> Id: INTEGER | 1 | 2
select id::bigint as id from orders except select id from events
--> id: BIGINT | 4
with t as (select 1 as id union all select 5000000000) select id from t where exists (select 1 from events e where e.id = t.id)
--> id: BIGINT | 1
select * from (select 1 as a), (select 2 as b)
--> a: INTEGER; b: INTEGER | 1; 2

-- Aliases in later clauses
select customerid as C, count(*) as N from orders group by c having n > 1
--> C: INTEGER; N: BIGINT | 10; 2
select customerid, sum(total) as total from orders group by 1 having sum(total) > 1 and total < 9
--> CustomerId: INTEGER; total: DECIMAL(38,2) | 10; 3.75
select lower("note text") as "note text" from orders group by 1 having "note text" = 'b'
--> note text: VARCHAR | b
select 7 as k, count(*) as n from orders group by k
--> k: INTEGER; n: BIGINT | 7; 4
select customerid, 'x' as k, count(*) filter (where total > 2) as n from orders group by all
--> CustomerId: INTEGER; k: VARCHAR; n: BIGINT | 10; x; 1 | 20; x; 0 | NULL; x; 0
select -id as id from orders order by ID
--> id: INTEGER | -4 | -3 | -2 | -1
select -id as id from orders o order by o.id
--> id: INTEGER | -1 | -2 | -3 | -4
select distinct o.customerid as c from orders o order by o.customerid
--> c: INTEGER | 10 | 20 | NULL
select customerid from orders group by customerid order by count(*) desc, customerid
--> CustomerId: INTEGER | 10 | 20 | NULL
select id, row_number() over (partition by customerid order by id desc) as RN from orders qualify rn = 1
--> Id: INTEGER; RN: BIGINT | 2; 1 | 3; 1 | 4; 1
select id % 1 as id from orders qualify row_number() over (partition by id order by id) = 1
--> id: INTEGER | 0 | 0 | 0 | 0
select distinct on (CUSTOMERID) id from orders order by customerid, id desc
--> Id: INTEGER | 2 | 3 | 4
select id from orders union select customerid from customers order by ID desc limit 2 offset 1
--> Id: INTEGER | 10 | 4
select customerid + 1 as c, count(*) as n from orders group by rollup (customerid + 1)
--> c: INTEGER; n: BIGINT | 11; 2 | 21; 1 | NULL; 1 | NULL; 4
select id, total from orders order by all
--> Id: INTEGER; Total: DECIMAL(3,2) | 1; 1.50 | 2; 2.25 | 3; NULL | 4; 0.05
select id /* a /* nested */ comment */, from orders where True and not FALSE -- the end
--> Id: INTEGER | 1 | 2 | 3 | 4

-- NULL sorts last
select total from orders order by total desc
--> Total: DECIMAL(3,2) | 2.25 | 1.50 | 0.05 | NULL
select total from orders order by total
--> Total: DECIMAL(3,2) | 0.05 | 1.50 | 2.25 | NULL
select total from orders order by total desc nulls first
--> Total: DECIMAL(3,2) | NULL | 2.25 | 1.50 | 0.05
select id, row_number() over (order by total desc) as n from orders order by id
--> Id: INTEGER; n: BIGINT | 1; 2 | 2; 1 | 3; 4 | 4; 3
select array_agg(id order by total desc) as a from orders
--> a: INTEGER[] | [2, 1, 4, 3]

-- Windows, groups and odd names
select id from orders window w as (order by id) qualify row_number() over w = 1
--> Id: INTEGER | 1
select ts::date as ts, max(id) as id from events group by all order by all
--> ts: DATE; id: BIGINT | 2024-01-01; 1 | 2024-01-02; 2 | 2024-03-31; 3
select customerid, sum(sum(id)) over (order by customerid) as s, rank() over (order by sum(id) desc) as r from orders group by customerid
--> CustomerId: INTEGER; s: HUGEINT; r: BIGINT | 10; 3; 2 | 20; 6; 2 | NULL; 10; 1
select customerid from orders group by customerid qualify row_number() over (order by count(*) desc) = 1
--> CustomerId: INTEGER | 10
(select id from orders order by id limit 1) union all (select id from orders order by id desc limit 1)
--> Id: INTEGER | 1 | 4
select id from orders o where total > (select avg(total) from orders where customerid = o.customerid)
--> Id: INTEGER | 2
select id from orders o where exists (select 1 from nested n where n.address.geo.lat = o.id)
--> Id: INTEGER | 1
select "a.b" from (select 1 as "a.b") "t.u"
--> a.b: INTEGER | 1
select 1 as "É", é from (select 2 as é)
--> É: INTEGER; é: INTEGER | 1; 2
select id, sum(id) over (W order by id) as s from orders window w as (partition by customerid)
--> Id: INTEGER; s: HUGEINT | 1; 1 | 2; 3 | 3; 3 | 4; 4
