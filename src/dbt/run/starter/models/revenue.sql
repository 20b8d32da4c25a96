-- A view. Read it with: accrete query "select * from revenue"
select customer, count(*) as orders, sum(amount) as revenue
from {{ ref('orders') }}
where status = 'paid'
group by customer
