//! Seeded tables, and chains of CTEs over them that have one right answer.
//!
//! Every table and CTE has the columns `a`, `b` and `c`, small integers, and `s`, text. So any can stand
//! for any other, and few values give many matches, ties and NULLs.

use fastrand::Rng;
use itertools::Itertools;

const NUMBERS: [&str; 3] = ["a", "b", "c"];
const COLUMNS: [&str; 4] = ["a", "b", "c", "s"];
const TEXTS: [&str; 3] = ["'x'", "'y'", "'more than twelve bytes'"];
/// No join is made whose result could be larger.
const MOST_ROWS: usize = 3000;

/// The statements that create the tables of `seed`, and how many rows each has.
pub fn tables(seed: u64) -> Vec<(String, usize)> {
    let mut rng = Rng::with_seed(seed);
    let table = |(at, rows): (usize, usize)| {
        let mut row = |id: usize| {
            let [a, b, c] = [4, 3, 6].map(|values| rng.u8(..values).to_string());
            let cells = [a, b, c, TEXTS[rng.usize(..3)].to_owned()];
            let mut cells = cells.map(|cell| {
                if rng.u8(..6) == 0 {
                    "null".into()
                } else {
                    cell
                }
            });
            // One table has a key, and in another one value makes up most rows.
            match at {
                3 => cells[0] = id.to_string(),
                2 if !id.is_multiple_of(4) => cells[1] = "1".into(),
                _ => {}
            }
            format!("({})", cells.join(", "))
        };
        let values = (0..rows).map(&mut row).join(", ");
        let columns = "a::int as a, b::int as b, c::int as c, s::text as s";
        let sql =
            format!("create table t{at} as select {columns} from (values {values}) v(a, b, c, s)");
        (sql, rows)
    };
    [14, 9, 40, 5].into_iter().enumerate().map(table).collect()
}

pub struct Query {
    pub sql: String,
    /// Whether it ends in an `order by` that leaves no ties.
    pub is_ordered: bool,
}

pub struct Generator {
    rng: Rng,
    /// Each table's and CTE's name, and the most rows that it can have.
    relations: Vec<(String, usize)>,
}

impl Generator {
    /// `rows` has the size of each table.
    pub fn query(seed: u64, rows: &[usize]) -> Query {
        let tables = rows.iter().enumerate();
        let mut own = Self {
            rng: Rng::with_seed(seed),
            relations: tables.map(|(at, rows)| (format!("t{at}"), *rows)).collect(),
        };
        let mut ctes = Vec::new();
        for at in 0..own.rng.usize(2..6) {
            let (sql, rows) = own.step();
            ctes.push(format!("q{at} as ({sql})"));
            own.relations.push((format!("q{at}"), rows));
        }
        let (last, _) = own.latest();
        let columns = own.some_columns(1);
        let is_ordered = own.rng.bool();
        let order = match is_ordered {
            true => format!(" order by {}", own.order(&columns)),
            false => String::new(),
        };
        let (ctes, columns) = (ctes.join(",\n  "), columns.join(", "));
        Query {
            sql: format!("with {ctes}\nselect {columns} from {last}{order}"),
            is_ordered,
        }
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    fn one_in(&mut self, count: u8) -> bool {
        self.rng.u8(..count) == 0
    }

    fn latest(&mut self) -> (String, usize) {
        match self.relations.len() {
            4 => self.any(usize::MAX),
            count => self.relations[count - 1].clone(),
        }
    }

    /// A relation of at most `rows` rows, or else the smallest table.
    fn any(&mut self, rows: usize) -> (String, usize) {
        let fitting = self.relations.iter().filter(|(_, own)| *own <= rows);
        match fitting.cloned().collect_vec() {
            none if none.is_empty() => self.relations[3].clone(),
            some => self.pick(&some),
        }
    }

    fn some_columns(&mut self, least: usize) -> Vec<&'static str> {
        let mut columns = COLUMNS.to_vec();
        self.rng.shuffle(&mut columns);
        columns.truncate(self.rng.usize(least..=4));
        columns
    }

    fn order(&mut self, columns: &[&str]) -> String {
        let ways = ["", "", "", " desc", " nulls first", " desc nulls first"];
        let key = |column: &&str| format!("{column}{}", self.pick(&ways));
        columns.iter().map(key).join(", ")
    }

    /// An order in which only equal rows tie.
    fn total_order(&mut self) -> String {
        let columns = self.some_columns(4);
        self.order(&columns)
    }

    fn column(&mut self, sides: &[&str]) -> String {
        format!("{}{}", self.pick(sides), self.pick(&NUMBERS))
    }

    fn number(&mut self, sides: &[&str]) -> String {
        let (x, y, n) = (self.column(sides), self.column(sides), self.rng.u8(..3));
        match self.rng.u8(..20) {
            0..3 => n.to_string(),
            3 => "null::int".into(),
            4 => format!("coalesce({x}, {n})"),
            5 => format!("coalesce({x}, {y})"),
            6 => format!("({x} + {y}) % 4"),
            7 => format!("case when {x} is null then {n} else {y} end"),
            8 => format!("nullif({x}, {n})"),
            9 => self.pick(&[
                format!("{x} + 1"),
                format!("{n} - {x}"),
                format!("abs({x} - 1)"),
            ]),
            _ => x,
        }
    }

    fn text(&mut self, sides: &[&str]) -> String {
        let (side, text) = (self.pick(sides), self.pick(&TEXTS));
        match self.rng.u8(..6) {
            0 => text.into(),
            1 => format!("coalesce({side}s, {text})"),
            _ => format!("{side}s"),
        }
    }

    fn outputs(&mut self, sides: &[&str]) -> String {
        let numbers = NUMBERS.map(|name| format!("{} as {name}", self.number(sides)));
        format!("{}, {} as s", numbers.join(", "), self.text(sides))
    }

    fn condition(&mut self, sides: &[&str]) -> String {
        let (x, y, n) = (self.column(sides), self.column(sides), self.rng.u8(..3));
        match self.rng.u8(..14) {
            0..4 => format!("{x} = {n}"),
            4 | 5 => format!("{x} = {y}"),
            6 => format!("{}s = {}", self.pick(sides), self.pick(&TEXTS)),
            7 => format!("{x} is {}null", self.pick(&["", "not "])),
            8 => format!("{x} {} {y}", self.comparison()),
            9 => format!("{x} {} {n}", self.comparison()),
            10 => format!("({} or {})", self.condition(sides), self.condition(sides)),
            11 => format!("coalesce({x}, {n}) = {}", self.number(sides)),
            12 => format!("{x} {}in ({n}, 3)", self.pick(&["", "not "])),
            _ => format!("{x} is not distinct from {n}"),
        }
    }

    fn comparison(&mut self) -> &'static str {
        self.pick(&["<", "<=", ">", ">=", "<>", "is distinct from"])
    }

    /// In one case of `count`, `word` and a condition.
    fn maybe(&mut self, count: u8, word: &str, sides: &[&str]) -> String {
        match self.one_in(count) {
            true => format!(" {word} {}", self.condition(sides)),
            false => String::new(),
        }
    }

    fn step(&mut self) -> (String, usize) {
        let (from, rows) = self.latest();
        match self.rng.u8(..20) {
            0 | 1 => {
                let (distinct, outputs) = (self.pick(&["", "distinct "]), self.outputs(&["l."]));
                let filter = self.maybe(2, "where", &["l."]);
                (
                    format!("select {distinct}{outputs} from {from} l{filter}"),
                    rows,
                )
            }
            2..8 if rows <= MOST_ROWS / 5 => self.join(from, rows),
            2..11 => (self.group(&from), rows * 8),
            11..15 => (self.window(&from), rows),
            15 | 16 => self.set(&from, rows),
            17 | 18 => (self.subquery(&from), rows),
            _ => {
                let (order, limit) = (self.total_order(), self.rng.usize(1..30));
                let offset = self.pick(&[0, 0, 2]);
                let sql =
                    format!("select * from {from} order by {order} limit {limit} offset {offset}");
                (sql, limit)
            }
        }
    }

    /// A relation, often with something that an optimizer can know of it.
    fn side(&mut self, name: &str) -> String {
        match self.rng.u8(..6) {
            0 => format!("(select * from {name} where {})", self.condition(&[""])),
            1 => format!("(select {} from {name} v)", self.outputs(&["v."])),
            2 => format!("({})", self.window(name)),
            _ => name.into(),
        }
    }

    fn join(&mut self, from: String, rows: usize) -> (String, usize) {
        let (other, other_rows) = self.any(MOST_ROWS / rows);
        let mut sides = [self.side(&from), self.side(&other)];
        self.rng.shuffle(&mut sides);
        let kind = self.pick(&["inner", "left", "left", "left", "right", "full"]);
        let (x, y) = (self.column(&["l."]), self.column(&["r."]));
        let on = match self.rng.u8(..10) {
            0 => format!("{x} is not distinct from {y}"),
            1 => format!("{x} {} {y}", self.comparison()),
            2 => format!("{x} = {y} and l.s = r.s"),
            _ => format!("{x} = {y}"),
        };
        let both = ["l.", "r."];
        let more = self.maybe(2, "and", &both);
        let filter = match self.one_in(8) {
            true => format!(" where {} is null", self.pick(&[&x, &y, &y])),
            false => self.maybe(5, "where", &both),
        };
        let ([left, right], outputs) = (sides, self.outputs(&both));
        let sql =
            format!("select {outputs} from {left} l {kind} join {right} r on {on}{more}{filter}");
        (sql, rows * other_rows + rows + other_rows)
    }

    fn aggregate(&mut self) -> String {
        let x = self.column(&["l."]);
        let call = match self.rng.u8(..9) {
            0 | 1 => "count(*)".into(),
            2 => format!("count(distinct {})", self.pick(&[x.as_str(), "l.s"])),
            3 => format!("count(*) filter (where {})", self.condition(&["l."])),
            4 => {
                let keys = self.some_columns(4).into_iter().map(|it| format!("l.{it}"));
                let keys = keys.collect_vec();
                let order = self.order(&keys.iter().map(String::as_str).collect_vec());
                let call = self.pick(&["first", "last", "list"]);
                let item = if call == "list" { "[2]" } else { "" };
                format!("({call}({x} order by {order})){item}")
            }
            _ => format!("{}({x})", self.pick(&["sum", "min", "max", "count"])),
        };
        format!("({call} % 5)::int")
    }

    fn group(&mut self, from: &str) -> String {
        let mut keys = self.some_columns(1);
        keys.truncate(self.pick(&[0, 1, 1, 2, 2, 2, 3]));
        let mut output = |name: &str| match name {
            _ if keys.contains(&name) => format!("l.{name}"),
            "s" => format!("{}(l.s) as s", self.pick(&["min", "max"])),
            _ => format!("{} as {name}", self.aggregate()),
        };
        let outputs = COLUMNS.map(&mut output).join(", ");
        let keys = keys.iter().map(|key| format!("l.{key}")).collect_vec();
        let all = keys.join(", ");
        let by = match self.rng.u8(..8) {
            _ if keys.is_empty() => String::new(),
            0 => format!(" group by rollup ({all})"),
            1 => format!(" group by cube ({all})"),
            2 => format!(" group by grouping sets (({all}), ({}))", self.pick(&keys)),
            _ => format!(" group by {all}"),
        };
        let filter = self.maybe(3, "where", &["l."]);
        let having = self.pick(&["", "", "", "", " having count(*) > 1"]);
        format!("select {outputs} from {from} l{filter}{by}{having}")
    }

    fn window(&mut self, from: &str) -> String {
        let mut keys = self.some_columns(1);
        keys.truncate(self.rng.usize(..3));
        let by = match keys.is_empty() {
            true => String::new(),
            false => format!("partition by {} ", keys.join(", ")),
        };
        let (x, total) = (self.column(&[""]), self.total_order());
        let partial = self.some_columns(1);
        let partial = self.order(&partial);
        let call = match self.rng.u8(..10) {
            0 | 1 => format!("row_number() over ({by}order by {total})"),
            2 => format!(
                "{}() over ({by}order by {partial})",
                self.pick(&["rank", "dense_rank"])
            ),
            3 => format!(
                "{}({x}) over ({by}order by {total})",
                self.pick(&["lag", "lead", "first_value"])
            ),
            4 => format!(
                "sum({x}) over ({by}order by {total} rows between 1 preceding and 1 following)"
            ),
            5 => format!(
                "{}({x}) over ({by}order by {partial})",
                self.pick(&["sum", "count", "min", "max"])
            ),
            6 => format!("{}({x}) over ({by})", self.pick(&["sum", "count", "max"])),
            7 => return format!("select distinct on ({x}) * from {from} order by {x}, {total}"),
            _ => {
                let most = self.rng.u8(1..3);
                return format!(
                    "select * from {from} qualify row_number() over ({by}order by {total}) <= {most}"
                );
            }
        };
        let (replaced, rest) = (self.pick(&NUMBERS), self.pick(&["", " % 4"]));
        format!("select * replace (({call}{rest})::int as {replaced}) from {from}")
    }

    fn set(&mut self, from: &str, rows: usize) -> (String, usize) {
        let (other, other_rows) = self.any(MOST_ROWS);
        let (left, right) = (self.side(from), self.side(&other));
        let kinds = [
            "union all",
            "union all",
            "union",
            "except",
            "except all",
            "intersect",
            "intersect all",
        ];
        let sql = format!(
            "select * from {left} {} select * from {right}",
            self.pick(&kinds)
        );
        (sql, rows + other_rows)
    }

    fn subquery(&mut self, from: &str) -> String {
        let (other, _) = self.any(MOST_ROWS);
        let (x, y) = (self.column(&["l."]), self.column(&["r."]));
        let related = format!(
            "from {other} r where {} = {}",
            self.column(&["r."]),
            self.column(&["l."])
        );
        let not = self.pick(&["", "not "]);
        let test = match self.rng.u8(..6) {
            0 => format!(
                "{x} {not}in (select {y} from {other} r{})",
                self.maybe(2, "where", &["r."])
            ),
            1 => format!(
                "{not}exists (select 1 {related}{})",
                self.maybe(2, "and", &["r.", "l."])
            ),
            2 | 3 => {
                let (compare, more) = (self.comparison(), self.maybe(3, "and", &["r.", "l."]));
                format!("{not}exists (select 1 {related} and {y} {compare} {x}{more})")
            }
            4 => format!(
                "{x} >= (select {}({y}) {related})",
                self.pick(&["count", "min"])
            ),
            _ => format!("{x} = (select min({y}) from {other} r)"),
        };
        match self.one_in(3) {
            true => format!("select l.a, l.b, ({test})::int as c, l.s from {from} l"),
            false => format!("select * from {from} l where {test}"),
        }
    }
}
