-- name: base_orders
-- tests: unique order_id; not_null customer_id; accepted_values status placed,shipped,returned
with ranked as (select *, row_number() over (partition by order_id order by updated_at desc) as recency from {raw_orders})
select order_id, customer_id, lower(status) as status, ordered_at, updated_at from ranked where recency = 1 and op <> 'delete'

-- name: base_items
-- tests: not_null order_id; not_null product_id
select order_id, line, product_id, quantity, price, (quantity * price)::decimal(12, 2) as amount from {raw_items}

-- name: dim_customers
-- tests: unique customer_id; not_null region
select customer_id, arg_max(name, updated_at) as name, arg_max(region, updated_at) as region,
       count(distinct region) - 1 as moves, min(updated_at) as first_seen
from {raw_customers} group by customer_id

-- name: dim_products
-- tests: unique product_id; not_null category
select product_id, title, category, cost::decimal(10, 2) as cost, ntile(4) over (order by cost, product_id) as cost_quartile
from {raw_products}

-- name: customer_history
select customer_id, region, updated_at as valid_from,
       lead(updated_at) over (partition by customer_id order by updated_at) as valid_to
from {raw_customers}

-- name: fct_orders
-- tests: unique order_id; not_null amount; relationships customer_id dim_customers
select o.order_id, o.customer_id, o.status, o.ordered_at::date as order_date,
       sum(i.amount) as amount, sum(i.quantity) as units, count(distinct i.product_id) as products,
       sum(case when i.price > 150 then i.amount else 0 end) as premium_amount
from {base_orders} o join {base_items} i on i.order_id = o.order_id
group by 1, 2, 3, 4

-- name: ledger
-- tests: unique entry_id; accepted_values entry sale,refund
select 'S' || order_id as entry_id, 'sale' as entry, order_date, amount from {fct_orders}
union all
select 'R' || order_id, 'refund', order_date, -amount from {fct_orders} where status = 'returned'

-- name: monthly_ledger
select month, net, sum(net) over (order by month) as to_date, net / lag(net) over (order by month) - 1 as growth
from (select date_trunc('month', order_date) as month, sum(amount) as net from {ledger} group by 1)
order by month

-- name: sales_cube
select date_trunc('month', o.ordered_at) as month, p.category, count(*) as lines, sum(i.amount) as amount,
       sum(i.amount - i.quantity * p.cost) as profit, sum(i.amount) filter (where o.status = 'returned') as refunded
from {base_items} i join {base_orders} o using (order_id) join {dim_products} p using (product_id)
group by rollup (1, 2)

-- name: product_sales
-- tests: unique product_id; relationships product_id dim_products
select product_id, sum(quantity) as units, sum(amount) as amount, min(price) as lowest_price, max(price) as highest_price,
       avg(price::double) as mean_price
from {base_items} group by product_id

-- name: category_leaders
select p.category, p.title, s.amount, s.amount / sum(s.amount) over (partition by p.category) as share
from {product_sales} s join {dim_products} p using (product_id)
qualify rank() over (partition by p.category order by s.amount desc) <= 5

-- name: customer_segments
-- tests: unique customer_id; accepted_values segment loyal,repeat,single
select customer_id, count(*) as orders, sum(amount) as spent, max(order_date) as last_order,
       bool_or(status = 'returned') as has_returned,
       case when count(*) >= 10 then 'loyal' when count(*) > 1 then 'repeat' else 'single' end as segment
from {fct_orders} group by customer_id

-- name: region_scorecard
select c.region, s.segment, count(*) as customers, sum(s.spent) as spent, avg(s.orders) as mean_orders
from {customer_segments} s left join {dim_customers} c using (customer_id) group by all

-- name: last_30_days
select order_date, count(*) as orders, sum(amount) as amount, count(*) filter (where status = 'returned') / count(*) as return_rate
from {fct_orders} where order_date > (select max(order_date) - 30 from {fct_orders}) group by order_date

-- name: open_orders
-- tests: unique order_id
select order_id, customer_id, amount from {fct_orders} where status = 'placed' and order_date < current_date - 14

-- name: largest_orders
select o.order_id, c.name, o.amount from {fct_orders} o join {dim_customers} c using (customer_id)
order by o.amount desc, o.order_id limit 50

-- name: orphan_items
select order_id, count(*) as lines from {base_items} where order_id not in (select order_id from {base_orders}) group by order_id

-- name: weekly_buyers
select date_trunc('week', order_date) as week, count(distinct customer_id) as buyers, median(amount) as typical_order
from {fct_orders} group by 1
