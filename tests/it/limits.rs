//! The limits of `docs/reference/limits.md`: what is just within one works, and what is past it is refused.
//!
//! The library's tests run on the test's own thread, whose stack is Rust's default of 2 MB.

use accrete::{Invocation, Model, Project, ProjectOptions};
use itertools::Itertools;
use serde_json::json;

use crate::lake::Lake;
use crate::support::TestProject;

fn nest(levels: usize, open: &str, core: &str, close: &str) -> String {
    format!("{}{core}{}", open.repeat(levels), close.repeat(levels))
}

/// `count` copies of `term`, in which `#` is the copy's number and `@` the next.
fn series(count: usize, term: &str, separator: &str) -> String {
    let copy = |n: usize| (term.replace('#', &n.to_string())).replace('@', &(n + 1).to_string());
    (0..count).map(copy).join(separator)
}

/// CTEs of which each is `step` over the one before, `c#`.
fn ctes(count: usize, step: &str) -> String {
    let steps = series(count, &format!("c@ as ({step})"), ", ");
    format!("with c0 as (from t), {steps} from c{count}")
}

async fn lake() -> Lake {
    let lake = Lake::new();
    lake.run(&Model::sql("t", "select 1 as x")).await;
    lake
}

/// The cases of one test that went wrong. It fails the test when it is dropped.
#[derive(Default)]
struct Faults(Vec<String>);

impl Faults {
    fn gives(&mut self, input: &str, outcome: accrete::Result<String>, wanted: &str) {
        let found = outcome.unwrap_or_else(|error| error.to_string());
        if found != wanted {
            self.0.push(format!("{input:.160}\n  gave {found:.500}"));
        }
    }

    fn refuses(&mut self, input: &str, outcome: accrete::Result<impl Sized>, words: &str) {
        let error = outcome.map_or_else(|error| error.to_string(), |_| "no error".to_owned());
        if !error.contains(words) || error.len() > 1000 {
            self.0.push(format!("{input:.160}\n  gave {error:.500}"));
        }
    }
}

impl Drop for Faults {
    fn drop(&mut self) {
        assert!(
            self.0.is_empty() || std::thread::panicking(),
            "{}",
            self.0.join("\n")
        );
    }
}

#[tokio::test]
async fn sql_within_the_limits_is_stored() {
    let mut faults = Faults::default();
    let lake = lake().await;
    let select = |value: String| format!("select {value} as x from t");
    let joins = |count, kind| series(count, &format!("{kind} join t t# using (x)"), " ");
    for (sql, wanted) in [
        (select(nest(125, "(", "x", ")")), "1"),
        (
            select(nest(125, "case when x = 0 then 0 else ", "x", " end")),
            "1",
        ),
        (select(nest(125, "coalesce(", "x", ", 0)")), "1"),
        (select(series(128, "1", " + ")), "128"),
        (select(series(500, "x = #", " or ")), "true"),
        (
            select(format!("x in ({})", series(5000, "#", ", "))),
            "true",
        ),
        (select(format!("null::int{}", "[]".repeat(32))), "NULL"),
        (
            select(nest(32, "{a: ", "x", "}")),
            &nest(32, "{a: ", "1", "}"),
        ),
        (select(format!("1 /* {} */", "-".repeat(8_000_000))), "1"),
        (nest(90, "from (", "from t", ")"), "1"),
        (ctes(80, "select x + 1 as x from c#"), "81"),
        (ctes(20, "from c# union from c#"), "1"),
        (ctes(12, "select (from c#) + (from c#) as x"), "4096"),
        (select(nest(25, "coalesce(", "x", ", 0) + 1")), "26"),
        (
            format!(
                "from (select case {} end as x from t) where x = 5",
                series(1000, "when x + 4 = # then #", " ")
            ),
            "5",
        ),
        (format!("from t {}", joins(20, "full")), "1"),
        (series(200, "select 1 as x", " union "), "1"),
        (
            format!(
                "select count(*) as x from (values {})",
                series(5000, "(#)", ", ")
            ),
            "5000",
        ),
    ] {
        let stored = match lake.engine.run(&Model::sql("m", &sql)).await {
            Ok(_) => Ok(lake.rows("from m").await.concat()),
            Err(error) => Err(error),
        };
        faults.gives(&sql, stored, wanted);
    }
}

#[tokio::test]
async fn sql_past_the_limits_is_refused() {
    let mut faults = Faults::default();
    let lake = lake().await;
    let select = |value: String| format!("select {value} from t");
    for (sql, words) in [
        (select(nest(130, "(", "x", ")")), "128 levels"),
        (select(nest(5000, "(select ", "x", ")")), "128 levels"),
        (
            select(nest(5000, "case when true then ", "x", " end")),
            "128 levels",
        ),
        (
            select(format!("null::{}", nest(5000, "struct(a ", "int", ")"))),
            "128 levels",
        ),
        (
            select(format!("null::{}", nest(5000, "array<", "int", ">"))),
            "128 levels",
        ),
        (select(format!("null::int{}", "[]".repeat(33))), "32 levels"),
        (
            select(format!("null::int{}", "[]".repeat(50_000))),
            "32 levels",
        ),
        (select(nest(33, "[", "x", "]")), "32 levels"),
        (select(format!("x{}", ".a".repeat(5000))), "128 terms"),
        (select(series(130, "x", " + ")), "128 operators"),
        (select(series(10_001, "true", " or ")), "10000 terms"),
        (series(10_001, "from t", " union all "), "10000 terms"),
        (format!("from {}", series(257, "t t#", ", ")), "256 tables"),
        (select(" ".repeat(9 << 20)), "8 MB"),
        (select(",".repeat(1_000_000)), "1000000 words"),
        (ctes(500, "select x + 1 as x from c#"), "steps deep"),
        (
            format!(
                "with c as (from t, t u, t v) {}",
                series(4000, "from c", " union all ")
            ),
            "25000 steps",
        ),
        // Each of these doubles with every level.
        (
            ctes(60, "select x + x as x from c#") + " where x > 0",
            "100000 parts",
        ),
        (
            ctes(60, "select {a: x, b: x} as x from c#"),
            "100000 fields",
        ),
        (
            select(nest(60, "coalesce(", "x", ", x + 1) + 1")),
            "100000 parts",
        ),
        (
            select(nest(60, "nullif(", "x::double", ", 0)")),
            "100000 parts",
        ),
        (
            select(nest(60, "(", "true", " = any([true]))")),
            "too large",
        ),
        (
            format!("select 1 as a0, {}", series(60, "a# + a# as a@", ", ")),
            "too large",
        ),
        (
            format!(
                "select {} from (select {})",
                series(121, "*", ", "),
                series(100, "1 as a#", ", ")
            ),
            "12000 columns",
        ),
    ] {
        faults.refuses(&sql, lake.engine.query(&sql).await, words);
    }
}

#[tokio::test]
async fn sql_macros_that_double_are_refused() {
    let mut faults = Faults::default();
    let lake = lake().await;
    let wide = series(
        11,
        "create macro m@(a) as m#(a) + m#(a) + m#(a) + m#(a)",
        "; ",
    );
    let script = format!("create macro m0(a) as a + a; {wide}");
    lake.engine.execute(&script).await.unwrap();
    assert_eq!(lake.rows("select m3(m0(x)) from t").await, ["256"]);
    for sql in [
        "select m11(1)",
        &format!("select {}", nest(60, "m0(", "1", ")")),
    ] {
        faults.refuses(sql, lake.engine.query(sql).await, "200000 parts");
    }
}

/// A project of views, of which each is `step` over the one before, `v#`.
fn views(count: usize, step: &str) -> TestProject {
    let project = TestProject::new(&[("models/v0.sql", "select 1 as x")]);
    for n in 0..count {
        let before = format!("{{{{ ref('v{n}') }}}}");
        project.write(
            &format!("models/v{}.sql", n + 1),
            step.replace("v#", &before),
        );
    }
    project
}

fn load(folder: &TestProject) -> accrete::Result<Project> {
    Project::load(&ProjectOptions::new(folder.root()))
}

#[tokio::test]
async fn views_count_towards_their_readers_limits() {
    let mut faults = Faults::default();
    let chain = views(100, "select x + 1 as x from v#");
    let project = load(&chain).unwrap();
    let rows = project.engine().query("from v40").await.unwrap();
    assert_eq!(crate::lake::lines(rows).await, ["41"]);
    faults.refuses(
        "v100",
        project.engine().query("from v100").await,
        "steps deep",
    );
    // The binary's threads have larger stacks.
    assert_eq!(chain.rows("from v100"), json!([[101]]));

    let doubling = views(20, "from v# union from v#");
    assert_eq!(doubling.rows("from v20"), json!([[1]]));
}

async fn render(text: &str) -> accrete::Result<String> {
    let project = load(&TestProject::new(&[]))?;
    project
        .compile_inline(&Invocation::default(), text, drop)
        .await
}

/// A template that sets `ns.x` to `step` again and again, and then prints `result`.
fn repeated(times: usize, start: &str, step: &str, result: &str) -> String {
    format!(
        "{{% set ns = namespace(x={start}) %}}{{% for i in range({times}) %}}{{% set ns.x = {step} %}}{{% endfor %}}{{{{ {result} }}}}"
    )
}

#[tokio::test]
async fn jinja_within_the_limits_renders() {
    let mut faults = Faults::default();
    let print = |value: String| format!("{{{{ {value} }}}}");
    let countdown = "{% macro f(n) %}{{ f(n - 1) if n else 'end' }}{% endmacro %}{{ f(248) }}";
    let circles = "{% set a, b = [], [] %}{% do a.extend([a, a]) %}{% do b.extend([b, b]) %}{{ a == b }} {{ a }}";
    let group = "{% set g = ([{'k': 1}] | groupby('k'))[0] %}{% do g.list.append(g) %}{{ g }}";
    let mut cases = vec![
        (print(nest(295, "(", "1", ")")), "1"),
        (print(series(295, "1", " + ")), "295"),
        (nest(295, "{% if true %}", "1", "{% endif %}"), "1"),
        (countdown.to_owned(), "end"),
        (circles.to_owned(), "True [[...], [...]]"),
        (group.to_owned(), "(1, [{'k': 1}, (...)])"),
        (print("range(100000) | length".into()), "100000"),
        (print("([0] * 2000000) | length".into()), "2000000"),
        // Far more than a render may hold is made here, but it is dropped.
        (
            repeated(12, "''", "'x' * 2 ** 26", "ns.x | length"),
            "67108864",
        ),
        (
            repeated(
                60,
                "[1, 1]",
                "[[ns.x[0]] * 2, [ns.x[1]] * 2]",
                "ns.x[0] == ns.x[1]",
            ),
            "True",
        ),
    ];
    for holder in [
        "[ns.x]",
        "cycler(ns.x)",
        "joiner(ns.x)",
        "{}[ns.x]",
        "modules.itertools.repeat(ns.x)",
    ] {
        cases.push((repeated(12_000, "1", holder, "'dropped'"), "dropped"));
    }
    for (text, wanted) in cases {
        faults.gives(&text, render(&text).await, wanted);
    }
}

#[tokio::test]
async fn jinja_past_the_limits_is_refused() {
    let mut faults = Faults::default();
    let print = |value: &str| format!("{{{{ {value} }}}}");
    let printer =
        "{% set x = 'x' * 2 ** 25 %}{% macro f() %}{{ x }}{{ f() }}{% endmacro %}{{ f() }}";
    for (text, words) in [
        (print(&nest(301, "(", "1", ")")), "300 levels"),
        (print(&series(5000, "1", " + ")), "300 levels"),
        (
            nest(5000, "{% for x in y %}", "", "{% endfor %}"),
            "300 levels",
        ),
        (
            "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".to_owned(),
            "250 calls",
        ),
        (print("render('{{ 1 }}' ~ ' ' * 2 ** 24)"), "16 MB"),
        (print("range(10 ** 12)"), "100000 numbers"),
        (print("'x' * 10 ** 12"), "64 MB"),
        (print("[1] * 10 ** 12"), "2000000 items"),
        (
            print("modules.itertools.chain(*[range(100000)] * 100000)"),
            "2000000 items",
        ),
        (print("(['x' * 10 ** 6] * 10 ** 6) | sort"), "64 MB"),
        (repeated(60, "'x'", "ns.x ~ ns.x", "1"), "64 MB"),
        (repeated(60, "[1]", "ns.x + ns.x", "1"), "2000000 items"),
        (repeated(9999, "1", "[ns.x, 'x' * 2 ** 25]", "1"), "512 MB"),
        (
            repeated(99, "1", "[ns.x]", "tojson(ns.x)"),
            "nested too deep",
        ),
        (printer.to_owned(), "20000000 steps"),
    ] {
        faults.refuses(&text, render(&text).await, words);
    }
}

#[test]
fn a_setting_that_doubles_fails_its_model() {
    let config = repeated(50, "'x' * 9999", "[ns.x, ns.x]", "config(meta={'a': ns.x})");
    let project = TestProject::new(&[("models/m.sql", &config)]);
    project
        .run(&["run"])
        .exits(1)
        .says(&["models/m.sql:1", "64 MB"]);
}

#[test]
fn yaml_is_held_to_its_limits() {
    let mut faults = Faults::default();
    let meta = |value: String| format!("models: [{{name: m, config: {{meta: {{a: {value}}}}}}}]");
    let bomb = |core: &str| format!("a0: &a0 {core}\n{}", series(40, "a@: &a@ [*a#, *a#]", "\n"));
    let project = TestProject::new(&[("models/m.sql", "select 1")]);
    project.write("models/p.yml", meta(nest(59, "[", "1", "]")));
    load(&project)
        .unwrap()
        .parse(&Invocation::default())
        .unwrap();
    for (text, words) in [
        (meta(nest(60, "[", "1", "]")), "64 levels"),
        (meta(nest(100_000, "[", "1", "]")), "64 levels"),
        ("- ".repeat(100_000), "64 levels"),
        (
            format!("a0: &a0 1\n{}", series(99, "a@: &a@ [*a#]", "\n")),
            "64 levels",
        ),
        (bomb(&"x".repeat(100_000)), "1000000 values or 64 MB"),
        ("#".repeat(17 << 20), "16 MB"),
    ] {
        project.write("models/p.yml", &text);
        let loaded = load(&project);
        faults.refuses(&text, loaded.clone(), "models/p.yml");
        faults.refuses(&text, loaded, words);
    }
}

#[test]
fn selectors_that_double_are_refused() {
    let step = "- {name: s@, definition: {union: [{selector: s#}, {selector: s#}]}}";
    let selectors = format!(
        "selectors:\n- {{name: s0, definition: m}}\n{}",
        series(40, step, "\n")
    );
    let project = TestProject::new(&[("models/m.sql", "select 1"), ("selectors.yml", &selectors)]);
    assert_eq!(project.ok(&["ls", "--selector", "s8"]).stdout, "shop.m\n");
    for name in ["s30", "s40"] {
        project
            .run(&["ls", "--selector", name])
            .exits(2)
            .says(&["selectors.yml", "100000 parts"]);
    }
}

#[tokio::test]
async fn json_of_any_depth_is_read() {
    let lake = Lake::new();
    let deep = nest(20_000, "[", "1", "]");
    std::fs::write(
        lake.folder.path().join("d.json"),
        format!("{{\"a\": {deep}}}"),
    )
    .unwrap();
    lake.run(&Model::sql("m", "from 'd.json'")).await;
    assert_eq!(lake.rows("select len(a) from m").await, ["1"]);
    let sql = format!(
        "select json_valid(j), len(json(j)::text), json_type(j, '$[0][0]') from (select '{deep}' as j)"
    );
    assert_eq!(lake.rows(&sql).await, ["true|40001|ARRAY"]);
    let rendered = render(&format!("{{{{ fromjson('{deep}', 'too deep') }}}}")).await;
    assert_eq!(rendered.unwrap(), "too deep");
}
