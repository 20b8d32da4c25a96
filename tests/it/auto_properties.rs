//! Random queries over random changes: an `auto` table equals its query after every step.

use std::sync::Arc;

use accrete::object_store::memory::InMemory;
use accrete::strategy::{Append, Auto};
use accrete::{Action, AsOf, Engine, FileSizes, Model};
use fastrand::Rng;
use itertools::Itertools;
use proptest::prelude::{ProptestConfig, Strategy, any, proptest};

use crate::lake::{TINY, block_on, lines, seeded};

const TABLES: [&str; 3] = ["a", "b", "c"];

/// Writes queries whose columns are always `k int, g text, v int, t timestamp`.
struct Queries {
    random: Rng,
    /// Whether every operator keeps to `k`, so that any change can be bounded by it.
    keeps_to_key: bool,
}

impl Queries {
    fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices[self.random.usize(..choices.len())]
    }

    /// One of `plain`, or of `free` where the key may be left.
    fn form<'a>(&mut self, plain: &[&'a str], free: &[&'a str]) -> &'a str {
        let choices = [plain, if self.keeps_to_key { &[] } else { free }].concat();
        self.pick(&choices)
    }

    fn query(&mut self, depth: u32) -> String {
        if depth == 0 {
            return format!("select k, g, v, t from {}", self.pick(&TABLES));
        }
        let below = self.random.u32(..depth);
        let (l, r) = (self.query(depth - 1), self.query(below));
        let (l, r) = if self.random.bool() || below == 0 {
            (l, r)
        } else {
            (r, l)
        };
        match self.random.u32(..9) {
            0 => {
                let condition = self.form(
                    &[
                        "v > 2",
                        "g = 'x' or k < 3",
                        "k is null or v % 2 = 0",
                        "t < '2024-01-03'",
                    ],
                    &[
                        "v >= (select max(v) - 3 from b)",
                        "k not in (select k from c where v > 6)",
                    ],
                );
                format!("select * from ({l}) where {condition}")
            }
            1 => {
                let k = self.form(&["k", "k % 3", "coalesce(k, 0)"], &["v % 4", "7"]);
                let t = self.pick(&["t", "date_trunc('day', t)", "t + interval 7 hour"]);
                format!(
                    "select ({k})::int as k, g || 'x' as g, (v + 1)::int as v, {t} as t from ({l})"
                )
            }
            2 => format!(
                "({l}) {} ({r})",
                self.form(
                    &["union all", "union all", "union"],
                    &["except", "intersect all", "except all"]
                )
            ),
            3 | 4 => {
                let kind = self.pick(&["inner", "left", "right", "full"]);
                let on = self.form(
                    &[
                        "l.k = r.k",
                        "l.k = r.k and l.v <= r.v",
                        "l.k is not distinct from r.k",
                        "l.k = r.k and l.g = r.g",
                    ],
                    &[
                        "l.g = r.g and l.v = r.v",
                        "l.v = r.k",
                        "l.v < r.k - 2",
                        "l.t::date = r.t::date and l.v = r.v",
                    ],
                );
                let k = self.pick(&["l.k", "r.k", "coalesce(l.k, r.k)"]);
                let (g, t) = (self.pick(&["l.g", "r.g"]), self.pick(&["l.t", "r.t"]));
                format!(
                    "select {k} as k, {g} as g, coalesce(l.v + r.v, l.v) % 10 as v, {t} as t from ({l}) l {kind} join ({r}) r on {on}"
                )
            }
            5 => {
                let test = self.form(
                    &[
                        "exists (select 1 from (#) r where r.k = l.k)",
                        "not exists (select 1 from (#) r where r.k = l.k and r.v > l.v)",
                        "l.k in (select k from (#))",
                    ],
                    &[
                        "l.v in (select v from (#)) or l.g = 'y'",
                        "l.v > (select min(v) from (#) r where r.g = l.g)",
                        "not exists (select 1 from (#) r where r.g = l.g and r.v = l.v)",
                    ],
                );
                format!("select * from ({l}) l where {}", test.replace('#', &r))
            }
            6 => {
                let v = self.pick(&[
                    "count(*)",
                    "sum(v)",
                    "max(v)",
                    "count(distinct g)",
                    "median(v)",
                ]);
                let (columns, groups) = self
                    .form(
                        &[
                            "k, min(g) as g, #, max(t) as t|k",
                            "k, g, #, min(t) as t|k, g",
                            "k, max(g) as g, #, date_trunc('day', t) as t|1, 4",
                            "k, g, #, min(t) as t|k, rollup (g)",
                        ],
                        &[
                            "max(k) as k, g, #, min(t) as t|g",
                            "min(k) as k, min(g) as g, #, t::date::timestamp as t|4",
                            "k, g, #, min(t) as t|cube (k, g)",
                            "min(k) as k, min(g) as g, #, min(t) as t|()",
                            "3 as k, 'x' as g, #, min(t) as t|()",
                        ],
                    )
                    .split_once('|')
                    .unwrap();
                let having = self.pick(&["", "", "having count(*) > 1"]);
                format!(
                    "select {} from ({l}) group by {groups} {having}",
                    columns.replace('#', &format!("({v} % 10)::int as v"))
                )
            }
            7 => {
                let partition = self.form(
                    &["partition by k", "partition by k, g"],
                    &["partition by g", "partition by t::date", ""],
                );
                let order = "order by t desc, v, g, k";
                match self.random.u32(..3) {
                    0 => format!(
                        "select * from ({l}) qualify row_number() over ({partition} {order}) = 1"
                    ),
                    1 => format!(
                        "select k, g, (sum(v) over ({partition} order by t) % 10)::int as v, t from ({l})"
                    ),
                    _ => format!(
                        "select k, lag(g) over ({partition} {order}) as g, (rank() over ({partition} order by v))::int as v, t from ({l})"
                    ),
                }
            }
            _ => self
                .form(
                    &[
                        "select distinct k, g, v % 2 as v, date_trunc('month', t) as t from (#)",
                        "select k, g, unnest([v, 1]) as v, t from (#)",
                    ],
                    &[
                        "select * from (#) order by all limit 5",
                        "select distinct on (g) * from (#) order by g, v, k, t",
                    ],
                )
                .replace('#', &l),
        }
    }
}

fn rows(random: &mut Rng, count: usize) -> String {
    let row = |_| {
        let values = [
            random.u32(..6).to_string(),
            format!("'{}'", random.choice(['x', 'y', 'z']).unwrap()),
            random.u32(..10).to_string(),
            format!(
                "'2024-01-0{} {}:00:00'",
                random.u32(1..5),
                random.u32(10..13)
            ),
        ];
        let values = values.map(|value| {
            if random.u32(..8) == 0 {
                "null".into()
            } else {
                value
            }
        });
        format!("({})", values.join(", "))
    };
    format!(
        "select k::int as k, g::text as g, v::int as v, t::timestamp as t from (values {}) r(k, g, v, t)",
        (0..count).map(row).join(", ")
    )
}

fn landing(table: &str, rows: String) -> Model {
    Model::sql(table, rows)
        .incremental(Append)
        .file_sizes(TINY)
        .cluster_by(["k"])
}

/// Changes one of the tables, and says how.
async fn change(engine: &Engine, random: &mut Rng, tables: &[&str]) -> String {
    let table = *random.choice(tables).unwrap();
    let some = format!(
        "{} = {}",
        random.choice(["k", "v"]).unwrap(),
        random.u32(..6)
    );
    let statement = match random.u32(..10) {
        0..=3 => {
            let count = random.usize(1..4);
            let rows = rows(random, count);
            engine.run(&landing(table, rows.clone())).await.unwrap();
            return format!("insert into {table} {rows}");
        }
        4 | 5 => format!("delete from {table} where {some}"),
        6 | 7 => format!(
            "update {table} set {} where {some}",
            random
                .choice([
                    "k = (k + 1) % 6",
                    "k = null",
                    "g = 'y'",
                    "v = 9 - v",
                    "t = t + interval 1 day"
                ])
                .unwrap()
        ),
        8 => {
            engine
                .optimize(&landing(table, String::new()), &Arc::default())
                .await
                .unwrap();
            return format!("optimize {table}");
        }
        _ => {
            let latest = engine.history(table, 1).await.unwrap()[0].number;
            let version = random.u64(..=latest);
            engine.restore(table, AsOf::Version(version)).await.unwrap();
            return format!("restore {table} to {version}");
        }
    };
    engine.execute(&statement).await.unwrap();
    statement
}

async fn sequence(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let engine = Engine::on_store(Arc::new(InMemory::new()), "lake".into());
    let mut queries = Queries {
        keeps_to_key: random.bool(),
        random: random.fork(),
    };
    let first = queries.query(random.u32(1..4));
    let mut story = format!("seed {seed}");
    let tables = TABLES
        .into_iter()
        .filter(|table| first.contains(&format!("from {table}")))
        .collect_vec();
    for table in TABLES {
        let count = random.usize(1..20);
        let rows = rows(&mut random, count);
        story += &format!("\ncreate table {table} as {rows}");
        engine.run(&landing(table, rows)).await.unwrap();
    }
    let mut models = vec![("m", first)];
    if random.u32(..4) == 0 {
        models.push((
            "n",
            queries
                .query(1)
                .replacen("t from a", "t from m", 1)
                .replacen("t from b", "t from m", 1),
        ));
    }
    // With tiny files, every input is large enough to be pruned by the other side of its join.
    let sizes = if random.u32(..4) == 0 {
        FileSizes::default()
    } else {
        TINY
    };
    for step in 0..4 {
        for _ in 0..random.u32(1..4).min(step * 3) {
            story += &format!("\n{}", change(&engine, &mut random, &tables).await);
        }
        for (name, query) in &models {
            story += &format!("\nrun {name}: {query}");
            let model = Model::sql(*name, query.clone())
                .incremental(Auto)
                .file_sizes(sizes);
            let outcome = engine
                .run(&model)
                .await
                .unwrap_or_else(|error| panic!("{error}\n{story}"));
            if let Action::Rebuilt { reason } = &outcome.action {
                assert!(
                    !queries.keeps_to_key
                        && matches!(reason, accrete::strategy::RebuildReason::Unbounded { .. }),
                    "{reason}\n{story}"
                );
            }
            let stored = lines(engine.query(&format!("from {name}")).await.unwrap()).await;
            assert_eq!(
                stored,
                lines(engine.query(query).await.unwrap()).await,
                "{story}"
            );
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 0, ..seeded(40) })]

    #[test]
    fn the_table_equals_a_rebuild_after_each_step(seed in any::<u64>().no_shrink()) {
        block_on(sequence(seed));
    }
}
