//! Writes random queries, an operator at a time.
//!
//! Every operator takes and gives `k int, g text, v int, t timestamp, d decimal(12, 2), f double`.
//! Only the top of the last model has other columns.

use fastrand::Rng;

use super::aggregates::aggregate;
use super::query::{Query, TIES};

/// A join that is expected to give more is not made.
const MOST_ROWS: f64 = 400.0;
/// Ends an `order by`, so that only equal rows tie.
pub const REST: &str = "k, g, v, t, d, f";

const FILTERS: &[&str] = &[
    "v > 2",
    "g = 'x' or k < 3",
    "k is null or v % 2 = 0",
    "t < '2024-01-06'",
    "d between -5 and 10",
    "f >= 0",
    "g is distinct from 'y'",
];
const SLIDING: &[&str] = &[
    "t > now() - interval 3 day",
    "t <= now()",
    "t::date >= current_date - 2",
    "t between current_date - interval 4 day and now()",
    "t::date <> current_date",
    "date_diff('day', t, current_date) < 2 or v < 3",
    "t >= date_trunc('week', current_date)",
    "v >= dayofweek(current_date)",
];
/// Each reads `$1`, for a row `l`.
const SUBQUERIES: &[&str] = &[
    "exists (select 1 from $1 r where r.k = l.k)",
    "not exists (select 1 from $1 r where r.k = l.k and r.v > l.v)",
    "not exists (select 1 from $1 r where r.g = l.g and r.v = l.v)",
    "not exists (select 1 from $1 r where r.k is not distinct from l.k and r.v > 6)",
    "exists (select 1 from $1 r where r.d > l.d + 10)",
    "exists (select 1 from $1 r where r.v = 7)",
    "l.k in (select k from $1)",
    "l.v in (select v from $1 where g = 'x') or l.g = 'y'",
    "l.k not in (select k from $1 where v > 6)",
    "l.v not in (select v from $1 r where r.k = l.k)",
    "(l.k in (select k from $1 where v > 5)) is null",
    "l.v >= all (select v from $1 r where r.k = l.k)",
    "l.v > (select min(v) from $1 r where r.g = l.g)",
    "l.v >= (select count(*) from $1 r where r.k = l.k)",
];
/// Each gives one value of `$1`.
const SCALARS: &[&str] = &[
    "(select max(v) - 4 from $1)",
    "(select min(k) + 2 from $1)",
    "(select floor(avg(v)) from $1)",
    "(select count(*) % 7 from $1)",
    "(select count(distinct v) - 5 from $1)",
    "(select sum(v) % 6 from $1 where g = 'x')",
    "(select v from $1 order by t desc, v limit 1)",
];
/// With the share of pairs that meet, where 0 stands for one in as many as there are keys.
const JOIN_CONDITIONS: &[(&str, f64)] = &[
    ("l.k = r.k", 0.0),
    ("l.k = r.k", 0.0),
    ("l.k = r.k and l.v <= r.v", 0.0),
    ("l.k = r.k and l.g = r.g", 0.0),
    ("l.k = r.k and l.v > 3 and r.g <> 'z'", 0.0),
    ("l.k is not distinct from r.k", 0.0),
    ("l.k is not distinct from r.k and l.g = r.g", 0.0),
    ("l.k + 1 = r.k", 0.0),
    ("l.v = r.k", 0.08),
    ("l.g = r.g and l.v = r.v", 0.03),
    ("l.t::date = r.t::date and l.v = r.v", 0.02),
    ("l.k = r.k and l.t > now() - interval 3 day", 0.0),
    ("l.d = r.d", 0.03),
    ("l.f = r.f", 0.1),
    ("l.v < r.v - 6", 0.06),
    ("l.d between r.d and r.d + 1", 0.05),
    ("l.d = r.d or l.t = r.t", 0.07),
];
const PARTITIONS: &[&str] = &[
    "partition by k",
    "partition by k",
    "partition by k, g",
    "partition by g",
    "partition by t::date",
    "partition by k % 3, v % 2",
    "partition by f",
    "",
];
const ORDERS: &[&str] = &["v desc", "t", "d desc nulls first", "g, k desc", "f desc"];

pub struct Operators {
    pub random: Rng,
    /// What a query may read.
    pub leaves: Vec<Query>,
    /// How many values `k` has in the inputs.
    pub keys: f64,
}

impl Operators {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    pub fn query(&mut self, depth: u32) -> Query {
        if depth == 0 {
            return self.random.choice(&self.leaves).unwrap().clone();
        }
        let input = self.query(depth - 1);
        self.above(input, depth)
    }

    /// One more operator, whose other inputs are less deep than `depth`.
    pub fn above(&mut self, input: Query, depth: u32) -> Query {
        let rows = input.rows;
        let (template, rows) = match self.random.u32(..32) {
            0 | 1 => (format!("from $0 where {}", self.pick(FILTERS)), rows * 0.7),
            2 | 3 => (format!("from $0 where {}", self.pick(SLIDING)), rows * 0.7),
            4 | 5 => (self.projection(), rows),
            6..=12 => aggregate(&mut self.random, rows, self.keys, false),
            13..=15 => (self.window(), rows),
            16 | 17 => (self.top_k(), rows.min(8.0)),
            18 | 19 => (self.rare(), rows),
            _ => {
                let below = self.random.u32(..depth).min(self.random.u32(..depth));
                let mut sides = vec![input, self.query(below)];
                self.random.shuffle(&mut sides);
                return self.of_two(sides);
            }
        };
        Query::new(template, vec![input], rows)
    }

    /// The top of a model that no other reads, so that it may have any columns.
    pub fn top(&mut self, input: Query) -> Query {
        let (order, partition) = (self.pick(ORDERS), self.pick(PARTITIONS));
        let (limit, offset) = (self.random.u32(1..8), self.pick(&[0, 0, 2]));
        let (template, agreed) = match self.random.u32(..14) {
            0..=4 => {
                let (template, _) = aggregate(&mut self.random, input.rows, self.keys, true);
                (template, None)
            }
            5..=7 => {
                let columns = self.pick(&["k, v", "g", "f", "d, t", "[k, v] as l, {'g': g} as s"]);
                (format!("select {columns} from $0"), None)
            }
            8 => (format!("from $0 order by {order}, {REST}"), None),
            9 => (
                format!("select k, g from $0 order by {order}, {REST}"),
                None,
            ),
            10 => (
                format!("select g, v from $0 order by {order}, {REST} limit {limit}"),
                None,
            ),
            11 => (
                format!("from $0 order by v desc limit {limit} offset {offset}"),
                Some("v"),
            ),
            12 => (format!("from $0 limit {limit}"), Some("1")),
            _ => (
                format!("from $0 qualify row_number() over ({partition} order by v) <= 2"),
                Some("v"),
            ),
        };
        let mut query = Query::new(template, vec![input], 1.0);
        query.agreed = agreed;
        query
    }

    fn projection(&mut self) -> String {
        let k = self.pick(&["k", "k", "k % 3", "coalesce(k, 0)", "v % 4", "7"]);
        let g = self.pick(&["g", "g", "nullif(g, 'x')", "if(v > 4, 'x', g)"]);
        let v = self.pick(&["v", "v + 1", "9 - v", "v // 3"]);
        let t = self.pick(&["t", "date_trunc('day', t)", "t + interval 7 hour"]);
        let d = self.pick(&["d", "d * 2", "d + v"]);
        format!(
            "select ({k})::int as k, {g} as g, ({v})::int as v, {t} as t, ({d})::decimal(12, 2) as d, f from $0"
        )
    }

    fn window(&mut self) -> String {
        let (partition, order) = (self.pick(PARTITIONS), self.pick(ORDERS));
        let whole = format!("{partition} order by {order}, {REST}");
        let v = match self.random.u32(..10) {
            0..=2 => return format!("from $0 qualify row_number() over ({whole}) = 1"),
            3 => {
                let window = format!("{partition} order by {order} {TIES}");
                return format!("from $0 qualify row_number() over ({window}) = 1");
            }
            4 => return format!("from $0 qualify rank() over ({partition} order by {order}) < 3"),
            5 => format!("sum(v) over ({partition} order by t)"),
            6 => format!("sum(v) over ({whole} rows 2 preceding)"),
            7 => format!("lag(v) over ({whole}) + row_number() over ({whole})"),
            8 => format!("count(*) over ({partition})"),
            _ => {
                format!("max(v) over ({partition}) + dense_rank() over (partition by g order by v)")
            }
        };
        format!("select k, g, (({v}) % 13)::int as v, t, d, f from $0")
    }

    fn top_k(&mut self) -> String {
        let (order, limit) = (self.pick(ORDERS), self.random.u32(1..9));
        match self.random.u32(..8) {
            0 => format!("from $0 order by {order} {TIES} limit {limit}"),
            1 | 2 => format!("from $0 order by {order}, {REST} limit {limit} offset 2"),
            3 => format!("from $0 order by {order}, {REST} offset {limit}"),
            _ => format!("from $0 order by {order}, {REST} limit {limit}"),
        }
    }

    fn rare(&mut self) -> String {
        self.pick(&[
            "select distinct * from $0",
            "select distinct k % 3 as k, g, v % 2 as v, date_trunc('month', t) as t, sign(d)::decimal(12, 2) as d, 1.0::double as f from $0",
            "select distinct on (k) * from $0 order by k, v, g, t, d, f",
            "select k, g, unnest([v, 1]) as v, t, d, f from $0",
            "select k, g, u::int as v, t, d, f from $0, unnest(range(v % 3)) x(u)",
            "select k, g, (current_date - t::date)::int as v, t, d, f from $0",
            "select k, g, len([x for x in [k, v] if x > dayofweek(current_date)])::int as v, t, d, f from $0",
            "from $0 where v < (select count(*) from range(7)) and k >= (select count(*) from range(1))",
            "with s as $0 from s where v < 6 union all from s where v > 3",
            "with s as $0 select l.k, r.g, l.v, r.t, l.d, r.f from s l left join s r on l.k = r.k and l.v = r.v + 1",
            "with s as $0 from s where v = (select max(v) from s)",
            "with s as $0 select l.* from s l join (select k, max(t) as t from s group by k) r using (k, t)",
            "with recursive s as (from $0 union all select k, g, (v + 9)::int, t, d, f from s where v between 0 and 2) from s",
        ])
        .into()
    }

    fn of_two(&mut self, mut sides: Vec<Query>) -> Query {
        let (left, right) = (sides[0].rows, sides[1].rows);
        let (on, share) = self.pick(JOIN_CONDITIONS);
        let pairs = left * right * if share == 0.0 { 1.0 / self.keys } else { share };
        let kinds = ["inner", "inner", "left", "left", "right", "full"];
        let (template, rows) = match self.random.u32(..24) {
            0..=7 if pairs < MOST_ROWS => {
                let (columns, kind) = (self.joined_columns(), self.pick(&kinds));
                let join = format!("select {columns} from $0 l {kind} join $1 r on {on}");
                (join, pairs.max(left))
            }
            8..=10 if pairs * 4.0 < MOST_ROWS => {
                sides.extend([self.query(0), self.query(0)]);
                let [a, b, c] = [(); 3].map(|()| self.pick(&kinds[..4]));
                let star = format!(
                    "select l.k, r.g, (coalesce(l.v + x.v, l.v) % 10)::int as v, y.t, x.d, l.f from $0 l \
                     {a} join $1 r on {on} {b} join $2 x on x.v = l.v and x.g = l.g {c} join $3 y on y.k = l.k and y.v > 6"
                );
                (star, pairs.max(left) * 3.0)
            }
            11 => {
                let join = self.pick(&[
                    "asof left join (select distinct k, t from $1) r on l.k = r.k and l.t >= r.t",
                    "cross join (select max(t) as t from $1) r",
                    "left join lateral (select t from $1 r where r.k = l.k order by t desc limit 1) r on true",
                ]);
                let columns = "l.k, l.g, l.v, r.t, l.d, l.f";
                (format!("select {columns} from $0 l {join}"), left)
            }
            12..=14 => {
                let value = self.pick(SCALARS);
                let template = match self.random.u32(..3) {
                    0 => format!("select k, g, (v + {value})::int as v, t, d, f from $0"),
                    _ => format!("from $0 where v >= {value}"),
                };
                (template, left)
            }
            15..=18 => {
                let operator = self.pick(&[
                    "union all",
                    "union all",
                    "union all",
                    "union",
                    "except",
                    "except all",
                    "intersect",
                    "intersect all",
                ]);
                (format!("$0 {operator} $1"), left + right)
            }
            _ => (format!("from $0 l where {}", self.pick(SUBQUERIES)), left),
        };
        Query::new(template, sides, rows)
    }

    fn joined_columns(&mut self) -> String {
        let k = self.pick(&["l.k", "r.k", "coalesce(l.k, r.k)"]);
        let v = self.pick(&["l.v", "r.v", "(coalesce(l.v + r.v, l.v) % 10)::int"]);
        let [g, t, d, f] = [(); 4].map(|()| self.pick(&["l", "r"]));
        format!("{k} as k, {g}.g, {v} as v, {t}.t, {d}.d, {f}.f")
    }
}
