//! The language against dbt's recorded answers, and the context with no project behind it.

use serde_json::json;

use super::*;
use crate::error::Error;

fn scope() -> Scope {
    let vars = json!({"n": 2, "twice": "{{ var('n') * 2 }}", "loop": "{{ var('loop') }}"});
    Scope::new().with_vars(vars.as_object().unwrap().clone())
}

/// Macro files by package, of which `shop` is the project.
fn templates(adapter: &str, files: &[(&str, &str)]) -> Templates {
    let mut macros = Macros::new("shop", adapter);
    for (package, text) in files {
        let path = format!("{package}/m.sql");
        macros.add_file(package, &path, text).unwrap();
    }
    Templates::new(macros)
}

/// The text, or else the error.
fn outcome(templates: &Templates, text: &str, scope: &Scope) -> String {
    let rendered = templates.render("a.sql", text, scope);
    rendered.unwrap_or_else(|error| Error::from(error).to_string())
}

fn render(macros: &str, text: &str) -> String {
    outcome(&templates("duckdb", &[("shop", macros)]), text, &scope())
}

#[track_caller]
fn assert_says(macros: &str, text: &str, words: &str) {
    let message = render(macros, text);
    assert!(message.contains(words), "no `{words}` in: {message}");
}

#[test]
fn templates_render_as_under_dbt() {
    let templates = Templates::new(Macros::default());
    let lines: Vec<_> = include_str!("answers.txt").lines().collect();
    let mut wrong = Vec::new();
    for pair in lines.windows(2) {
        let Some(expected) = pair[1].strip_prefix("-->") else {
            continue;
        };
        let found = match templates.render("a.sql", &pair[0].replace('⏎', "\n"), &Scope::new()) {
            Ok(text) => text.replace('\n', "⏎"),
            Err(_) if expected == " error" => continue,
            Err(error) => Error::from(error).to_string(),
        };
        if format!(" {found}").trim_end() != expected {
            wrong.push(format!("{}\n  dbt:{expected}\n ours: {found}", pair[0]));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn no_part_of_a_template_panics() {
    let templates = Templates::new(Macros::default());
    for line in include_str!("answers.txt").lines() {
        for (cut, _) in line.char_indices().step_by(7) {
            let (start, end) = line.split_at(cut);
            for text in [start, end, &format!("{start} }}}}")] {
                outcome(&templates, text, &Scope::new());
                let _ = Macros::default().add_file("shop", "m.sql", text);
            }
        }
    }
}

#[test]
fn macros_take_arguments_as_in_jinja() {
    let macros = "{# {% macro f(a) %}old{% endmacro %} #}{{ '{% macro f() %}' }}
        {%- macro f(a, b=a ~ '!', c: list[str] = []) -%} {{ a }}{{ b }}{{ c.append(1) or c }} {%- endmacro %}
        {% macro rest(a) %}{{ a is defined }} {{ varargs }} {{ kwargs }}{% endmacro %}
        {% macro each(xs) %}{% for x in xs %}{{ caller(x) }}{% endfor %}{% endmacro %}";
    assert_eq!(
        render(macros, "{{ f(1) }} {{ f(b=2, a=3) }}"),
        "11![1] 32[1]"
    );
    assert_eq!(
        render(macros, "{{ rest() }}|{{ rest(*[1, 2], **{'k': 3}) }}"),
        "False () {}|True (2,) {'k': 3}"
    );
    let text = "{% set n = 10 %}{% call(x) each([1, 2]) %}{{ x + n }} {% endcall %}";
    assert_eq!(render(macros, text), "11 12 ");
    assert_says(macros, "{{ f(1, 2, 3, 4) }}", "at most 3 arguments, not 4");
    assert_says(macros, "{{ f(1, a=2) }}", "is given `a` twice");
    assert_says(macros, "{{ each([1]) }}", "no {% call %}");
}

#[test]
fn return_leaves_one_macro_from_any_depth() {
    let macros = "{% macro fact(n) %}{{ return(1 if n < 2 else n * fact(n - 1)) }}{% endmacro %}
        {% macro find(xs) %}{% for x in xs %}{% set t %}{% if x > 1 %}{% do return([x]) %}{% endif %}{% endset %}{% endfor %}none{% endmacro %}
        {% macro grow(xs) %}{% do xs.append(hidden is defined) %}{% endmacro %}";
    let text = "{% set hidden = 1 %}{% set found = find([1, 2, 3]) %}{% do grow(found) %}\
        {{ fact(20) }} {{ found }} {{ find([]) }}";
    assert_eq!(render(macros, text), "2432902008176640000 [2, False] none");
    assert_says("", "{{ return(1) }}", "only inside a macro");
}

#[test]
fn names_resolve_by_package() {
    let templates = templates(
        "duckdb",
        &[
            ("shop", "{% macro who() %}shop{% endmacro %}{% macro var(name) %}<{{ builtins.var(name) }}>{% endmacro %}"),
            ("kit", "{% macro who() %}kit{% endmacro %}{% macro ask() %}{{ who() }}{{ helper() }}{% endmacro %}
                     {% macro helper() %}!{% endmacro %}"),
        ],
    );
    let text = "{{ who() }} {{ kit.ask() }} {{ context['kit'].get('who')() }} {{ shop.who() }} {{ var('n') }}";
    assert_eq!(
        outcome(&templates, text, &scope()),
        "shop shop! kit shop <2>"
    );
    let in_kit = scope().with_package("kit");
    assert_eq!(outcome(&templates, text, &in_kit), "kit kit! kit shop <2>");
    assert!(outcome(&templates, "{{ ask() }}", &scope()).contains("did you mean `kit.ask`"));
}

#[test]
fn dispatch_follows_the_search_order() {
    let form = |name: &str| format!("{{% macro {name}() %}}{name}{{% endmacro %}}");
    let files = [
        (
            "shop",
            form("default__a") + &form("snowflake__c") + &form("default__c"),
        ),
        (
            "kit",
            form("duckdb__a") + &form("snowflake__b") + &form("default__b"),
        ),
        ("shim", form("duckdb__b")),
    ];
    let files = files
        .each_ref()
        .map(|(package, text)| (*package, text.as_str()));
    let text =
        "{% for name in 'abc' %}{{ adapter.dispatch(name, macro_namespace='kit')() }} {% endfor %}";
    let mut templates = templates("snowflake", &files);
    assert_eq!(
        outcome(&templates, text, &scope()),
        "default__a default__b snowflake__c "
    );

    let macros = Arc::get_mut(&mut templates.macros).unwrap();
    macros.set_search_order("kit", vec!["shim".to_owned(), "kit".to_owned()]);
    let error = outcome(&templates, text, &scope());
    assert!(error.contains("`default__c` in shim or kit"), "{error}");
    let text = text.replace("abc", "ab");
    assert_eq!(outcome(&templates, &text, &scope()), "duckdb__a duckdb__b ");
}

#[test]
fn a_project_can_replace_a_built_in_macro() {
    let macros = "{% macro duckdb__listagg(a, b, c, d) %}{{ [a, b, c, d] }}{% endmacro %}
        {% macro default__hash(f) %}upper({{ dbt.default__hash(f) }}){% endmacro %}
        {% macro type_int() %}int4{% endmacro %}";
    assert_eq!(
        render(
            macros,
            "{{ dbt.listagg('x') }} {{ hash('x') }} {{ type_int() }} {{ dbt.type_int() }}"
        ),
        r#"['x', "','", None, None] upper(md5(cast(x as TEXT))) int4 integer"#
    );
}

#[test]
fn relations_and_columns_print_as_in_dbt() {
    let text = "{% set r = api.Relation.create('d', 's', 'a\"b', type='table') %}{{ r }}
{{ r.include(database=false).quote(schema=false) }} {{ r.without_identifier() }} {{ r.is_table }}
{{ r.incorporate(path={'schema': 'x'}, type='view').is_view }} {{ r.replace_path(identifier='n').name }} {{ r is mapping }}
{% set c = api.Column.from_description('n', 'numeric(9,2)') %}{{ c.quoted }} {{ c.data_type }} {{ c.is_number() }}
{{ api.Column('s', 'VARCHAR').data_type }} {{ api.Column.translate_type('string') }}";
    let expected = r#""d"."s"."a""b"
s."a""b" "d"."s" True
True n True
"n" numeric(9,2) True
character varying(256) TEXT"#;
    assert_eq!(render("", text), expected);
}

#[test]
fn vars_have_defaults_and_are_rendered() {
    let text =
        "{{ var('twice') }} {{ var('x', none) }} {{ var('x', default=3) }} {{ var.has_var('n') }}";
    assert_eq!(render("", text), "4 None 3 True");
    assert_says("", "{{ var('twise') }}", "--vars '{twise: ...}'");
    assert_says("", "{{ var('twise') }}", "did you mean `twice`");
    assert_says("", "{{ env_var('DBT_ENV_SECRET_X', 'd') }}", "profiles.yml");
}

#[test]
fn a_unit_test_overrides_macros_and_vars() {
    let map = |json: Json| json.as_object().unwrap().clone();
    let overrides = Overrides {
        macros: map(
            json!({"is_incremental": true, "kit.f": [1], "current_timestamp": "t", "dbt_version": "v"}),
        ),
        vars: map(json!({"n": 5})),
        env_vars: map(json!({"WHO": "me"})),
    };
    let scope = scope().with_run(Arc::default(), Some(Arc::new(overrides)));
    let templates = templates("duckdb", &[("kit", "{% macro f() %}{% endmacro %}")]);
    let text = "{{ [is_incremental(), kit.f(), dbt.current_timestamp(), dbt_version, var('twice'), env_var('WHO')] }}";
    assert_eq!(
        outcome(&templates, text, &scope),
        "[True, [1], 't', 'v', '10', 'me']"
    );
}

#[test]
fn a_lone_value_in_yaml_keeps_its_type() {
    let value = json!([
        "{{ 'True' | as_bool }}",
        "{%- if true %}{{ '12' | as_number }}{% endif %}",
        "{{ var('n') > 1 }}",
        "{{ 1 }}{{ 2 }}",
        "{{ '007' }}",
        "{{ '[1, -2]' | as_native }}",
        "{name}"
    ]);
    let rendered = Templates::new(Macros::default()).render_value(&value, &scope());
    assert_eq!(
        rendered.unwrap(),
        json!([true, 12, true, "12", "007", [1, -2], "{name}"])
    );
}

#[test]
fn a_generic_test_evaluates_its_arguments() {
    let kwargs = json!({
        "column_name": "{{ it's }}",
        "a": ["var('n')", "{{ var('n') + 1 }}", "x{{ 1 }}", "{{ '4' | as_number }}", "plain()", null],
        "b c": {"k": "{{ [1] }}"},
    });
    let text = generic_test("t", kwargs.as_object().unwrap());
    assert_eq!(
        render("{% test t() %}{{ kwargs }}{% endtest %}", &text),
        r#"{'column_name': "{{ it's }}", 'a': [2, 3, 'x1', 4, 'plain()', None], 'b c': {'k': [1]}}"#
    );
}

#[test]
fn errors_show_their_line_and_the_nearest_name() {
    let macros = "\n{% macro a(count) %}\n  {{ cuont + 1 }} -- why\n{% endmacro %}\n{% macro broken() %}\n{{ ) }}{% endmacro %}";
    assert_eq!(
        render(macros, "\n{{ a(1) }}"),
        "shop/m.sql:3: `cuont` is not defined; did you mean `count`?\n    \
         3 | {{ cuont + 1 }} -- why\n  called from a.sql:2"
    );
    for (text, words) in [
        ("{{ broken() }}", "shop/m.sql:6: Jinja expects a value"),
        (
            "\n{% if x %}\n",
            "a.sql:2: this {% if %} has no {% endif %}",
        ),
        ("{% for x in y %}{% endif %}", "expects {% endfor %} before"),
        ("{% fro x in y %}", "did you mean `for`"),
        ("{{ f({{ x }}) }}", "without braces"),
        ("{{ x | uper }}", "did you mean `upper`"),
        ("{{ x is defnied }}", "did you mean `defined`"),
        (
            "{{ [].apend(1) }}",
            "a list has no `apend`; did you mean `append`",
        ),
        ("{{ {'key': 1}.kye.x }}", "did you mean `key`"),
        ("{{ a(cont=1) }}", "did you mean `count`"),
        ("{{ dbt.dateadd_() }}", "did you mean `dateadd`"),
        ("{{ run_qeury('') }}", "did you mean `run_query`"),
        ("{{ dbt_utils.star() }}", "accrete deps"),
        ("{{ dbt.get_powers_of_two('a') }}", "a.sql:1: "),
    ] {
        assert_says(macros, text, words);
    }
}

#[test]
fn endless_templates_are_stopped() {
    let macros = "{% macro f() %}{{ f() }}{% endmacro %}
        {% macro fan(n) %}{% if n %}{{ fan(n - 1) }}{{ fan(n - 1) }}{% endif %}{% endmacro %}";
    let repeat = |body: &str| {
        format!(
            "{{% set ns = namespace(x='ab') %}}{{% for i in range(20000) %}}{body}{{% endfor %}}done"
        )
    };
    for text in [
        "{{ f() }}",
        "{{ fan(100) }}",
        "{{ var('loop') }}",
        "{% set t = '{{ render(var(\"t\", \"{{ f() }}\")) }}' %}{{ render(t) }}",
        "{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}",
        "{% set q = [1] %}{% for x in q %}{% do q.append(x) %}{% endfor %}",
        "{% set q = [1] %}{% for x in q if -x not in q %}{% do q.append(x) %}{% endfor %}",
        "{% set q = [''] %}{% for x in q %}{% do q.append(x ~ 'more') %}{% endfor %}",
        "{% for x in modules.itertools.count() %}{% endfor %}",
        "{{ 'x' * 10 ** 12 }}",
        "{{ [1] * 10 ** 12 }}",
        "{{ '%9999999999d' % 1 }}",
        &repeat("{% set ns.x = ns.x ~ ns.x %}"),
        &repeat("{% for j in range(20000) %}{% endfor %}"),
    ] {
        assert_says(macros, text, "without end?");
    }
    assert_eq!(render("", &repeat("{% set ns.x = [ns.x] %}")), "done");
    for deep in ["(", "[", "not ", "-", "1 + ", "x.", "x | "] {
        assert_says("", &format!("{{{{ {} }}}}", deep.repeat(5000)), "too deep");
    }
    assert_says("", &"{% if x %}".repeat(5000), "too deep");
}

#[test]
fn this_is_found_in_any_branch_and_macro() {
    let macros = "{% macro a() %}{{ a() }}{{ adapter.dispatch('b')() }}{% endmacro %}
        {% macro default__b() %}{{ this.name[1:] }}{% endmacro %}";
    let templates = templates("duckdb", &[("shop", macros)]);
    let uses_this = |text| templates.uses("this", text, &scope());
    assert!(uses_this("{% if false %}{{ a() }}{% endif %}"));
    assert!(!uses_this("-- this adds {{ var('twice') }} {# this #}"));
}
