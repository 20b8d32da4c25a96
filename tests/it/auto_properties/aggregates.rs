//! Writes a random `group by`.

use fastrand::Rng;
use itertools::Itertools;

/// The ways to compute one column from the rows `l`.
struct Column {
    name: &'static str,
    /// What it may be grouped by, with the number of values, where 0 stands for as many as `k` has.
    keys: &'static [(&'static str, f64)],
    /// Aggregates that a change can be folded into.
    folded: &'static [&'static str],
    others: &'static [&'static str],
    /// Gives the aggregate `#` the column's type and a small range.
    fitted: &'static str,
}

const COLUMNS: [Column; 6] = [
    Column {
        name: "k",
        keys: &[("l.k", 0.0), ("l.k", 0.0), ("l.k % 3", 4.0)],
        folded: &["min(l.k)", "max(l.k)", "count(*)", "count(l.k)"],
        others: &["count(distinct l.k)", "bit_xor(l.k)"],
        fitted: "(# % 41)::int",
    },
    Column {
        name: "g",
        keys: &[("l.g", 4.0)],
        folded: &[
            "min(l.g)",
            "max(l.g)",
            "if(count(*) > 3, 'x', 'y')",
            "if(bool_and(l.v > 0), 'x', 'y')",
            "if(bool_or(l.v > 8), 'x', 'z')",
        ],
        others: &[
            "string_agg(l.g, '' order by l.g desc)",
            "first(l.g order by l.v, l.g)",
            "array_to_string(list(l.v order by l.v), '')",
        ],
        fitted: "left(#, 3)",
    },
    Column {
        name: "v",
        keys: &[("l.v", 11.0), ("l.v % 2", 3.0)],
        folded: &[
            "count(*)",
            "count(l.v)",
            "sum(l.v)",
            "sum(l.v)",
            "avg(l.v)",
            "max(l.v) - min(l.v)",
            "count(distinct l.v)",
            "count(distinct l.g)",
            "count(*) filter (where l.g = 'x')",
            "sum(l.v) filter (where l.k > 1)",
            "max(l.v) filter (where l.d > 0)",
            "count_if(l.v > 4)",
        ],
        others: &[
            "sum(distinct l.v)",
            "avg(distinct l.v)",
            "count(distinct l.v) filter (where l.g <> 'z')",
            "count(distinct (l.g, l.v % 2))",
            "count(distinct l.f)",
            "median(l.v)",
            "stddev(l.v)",
            "var_pop(l.d)",
            "count(*) filter (where l.t > now() - interval 2 day)",
        ],
        // The odd fraction keeps a result that is whole but for rounding away from the edge.
        fitted: "(floor(# + 0.0137)::bigint % 13)::int",
    },
    Column {
        name: "t",
        keys: &[("date_trunc('day', l.t)", 9.0), ("l.t", 25.0)],
        folded: &["min(l.t)", "max(l.t)", "timestamp '2024-01-04'"],
        others: &["last(l.t order by l.v, l.t)"],
        fitted: "#",
    },
    Column {
        name: "d",
        keys: &[("l.d", 30.0)],
        folded: &[
            "sum(l.d)",
            "sum(l.d)",
            "sum(l.d * l.v)",
            "min(l.d)",
            "floor(avg(l.d) + 0.00137)",
        ],
        others: &["sum(distinct l.d)", "quantile_disc(l.d, 0.5)"],
        fitted: "(# % 1000)::decimal(12, 2)",
    },
    Column {
        name: "f",
        keys: &[("l.f", 12.0)],
        folded: &["max(l.f)", "min(l.f)", "count(l.f)", "avg(l.v)", "avg(l.d)"],
        // Quarters add up exactly in any order, unless 1e16 is among them.
        others: &[
            "if(isfinite(sum(l.f)) and sum(l.f) > 1e12, 1e16, sum(l.f))",
            "if(isfinite(avg(l.f)) and avg(l.f) > 1e12, 1e16, avg(l.f))",
        ],
        fitted: "(floor(#::double * 4) / 4)",
    },
];

/// The template and a guess at its rows. At the top of a model it has any columns, with their own types.
pub fn aggregate(random: &mut Rng, rows: f64, values_of_k: f64, is_top: bool) -> (String, f64) {
    let (mut keys, mut groups, mut selected) = (Vec::new(), 1.0, Vec::new());
    let key_count = random.choice([0, 1, 1, 1, 1, 2, 2, 3]).unwrap();
    let keyed = Vec::from_iter((0..key_count).map(|_| random.choice(*b"kkkgggvvttdf").unwrap()));
    let all_fold = random.u32(..3) > 0;
    for column in &COLUMNS {
        let name = column.name;
        if keyed.contains(&name.as_bytes()[0]) {
            let &(key, values) = random.choice(column.keys).unwrap();
            groups *= if values == 0.0 { values_of_k } else { values };
            keys.push(key);
            // Now and then a key is not selected.
            if random.u32(..10) > 0 {
                selected.push(format!("{key} as {name}"));
                continue;
            }
        }
        let choices = match all_fold || random.bool() {
            true => column.folded,
            false => column.others,
        };
        let call = random.choice(choices).unwrap();
        if !is_top {
            let value = column.fitted.replace('#', &format!("({call})"));
            selected.push(format!("{value} as {name}"));
        } else if name == "v" || random.bool() {
            selected.push(format!("{call} as {name}"));
        }
    }
    let list = keys.join(", ");
    let grouping = match (keys.len(), random.u32(..12)) {
        (0, _) => String::new(),
        (_, 0 | 1) => format!(" group by rollup ({list})"),
        (_, 2) => format!(" group by cube ({list})"),
        (_, 3) => {
            let sets = keys.iter().map(|key| format!("({key})")).join(", ");
            format!(" group by grouping sets ({sets}, ({list}))")
        }
        _ => format!(" group by {list}"),
    };
    if is_top && grouping.ends_with(')') && random.bool() {
        selected.push(format!("grouping({list}) as level"));
    }
    let having = match random.u32(..12) {
        0 => " having count(*) > 1",
        1 => " having sum(l.v) % 3 <> 0",
        2 => " having max(l.t) > now() - interval 1 day",
        3 => " having sum(l.v) >= (select avg(v) from $0)",
        _ => "",
    };
    let selected = selected.join(", ");
    let template = format!("select {selected} from $0 l{grouping}{having}");
    (template, groups.min(rows))
}
