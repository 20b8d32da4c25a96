//! Jinja with dbt's context. This folder knows the names that templates use, but not what a
//! project holds: [`Host`] answers for that.

mod blocks;
mod datetime;
mod functions;
mod macros;
mod objects;
mod scope;

use std::collections::HashSet;
use std::sync::Arc;

use minijinja::{AutoEscape, Environment, ErrorKind, Value};
use serde_json::Value as Json;

pub(crate) use blocks::snapshot_blocks;
pub(crate) use macros::Macros;
pub(crate) use objects::Relation;
pub(crate) use scope::{Dependency, EnvAccess, Host, ModelScope, Scope};

use crate::error::Error;

/// A JSON object, which is how settings travel between YAML, Jinja and typed configs.
pub(crate) type Map = serde_json::Map<String, Json>;

/// Renders the templates of one project.
pub(crate) struct Templates {
    env: Environment<'static>,
    macros: Arc<Macros>,
}

impl Templates {
    pub(crate) fn new(macros: Macros) -> Self {
        let macros = Arc::new(macros);
        let mut env = Environment::new();
        env.set_auto_escape_callback(|_| AutoEscape::None);
        env.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        functions::register(&mut env);
        let sources = Arc::clone(&macros);
        env.set_loader(move |key| Ok(sources.source(key)));
        Self { env, macros }
    }

    pub(crate) fn macros(&self) -> &Macros {
        &self.macros
    }

    fn context(&self, scope: &Scope) -> Value {
        scope.context(Arc::clone(&self.macros))
    }

    /// Renders `source`, which is the text of the user's `file`.
    pub(crate) fn render(
        &self,
        file: &str,
        source: &str,
        scope: &Scope,
    ) -> Result<String, TemplateError> {
        self.env
            .render_named_str(file, source, self.context(scope))
            .map_err(|error| TemplateError::new(file, &error))
    }

    /// Whether any branch of `source`, or of the macros and vars that it may reach, names `this`.
    pub(crate) fn uses_this(&self, source: &str, scope: &Scope) -> bool {
        let (mut pending, mut seen) = (vec![source], HashSet::new());
        while let Some(source) = pending.pop() {
            for word in words_in_tags(source) {
                match word {
                    "this" => return true,
                    _ if !seen.insert(word) => {}
                    "var" => pending.extend(scope.templated_vars()),
                    name => pending.extend(self.macros.text(name)),
                }
            }
        }
        false
    }

    /// Renders every string in a YAML value. A string that is one `{{ expression }}` keeps the
    /// expression's type, so `"{{ target.name == 'prod' }}"` is a boolean.
    pub(crate) fn render_value(&self, value: &Json, scope: &Scope) -> Result<Json, String> {
        match value {
            Json::String(text) if has_jinja(text) => self
                .evaluate(text, scope)
                .map_err(|error| describe(&error))
                .and_then(|value| serde_json::to_value(value).map_err(|error| error.to_string())),
            Json::Array(items) => items
                .iter()
                .map(|item| self.render_value(item, scope))
                .collect(),
            Json::Object(entries) => entries
                .iter()
                .map(|(key, item)| Ok((key.clone(), self.render_value(item, scope)?)))
                .collect::<Result<Map, String>>()
                .map(Json::Object),
            other => Ok(other.clone()),
        }
    }

    fn evaluate(&self, text: &str, scope: &Scope) -> Result<Value, minijinja::Error> {
        let expression = text
            .trim_end_matches('\n')
            .strip_prefix("{{")
            .and_then(|rest| rest.strip_suffix("}}"))
            .filter(|inner| !inner.contains("}}") && !inner.starts_with('-'))
            .and_then(|inner| self.env.compile_expression(inner).ok());
        match expression {
            Some(expression) => expression.eval(self.context(scope)),
            None => self
                .env
                .render_str(text, self.context(scope))
                .map(Value::from),
        }
    }

    /// Calls one of the project's macros and returns its result as trimmed text.
    pub(crate) fn call(
        &self,
        name: &str,
        args: &[Json],
        scope: &Scope,
    ) -> Result<String, TemplateError> {
        let args: Vec<Value> = args.iter().map(to_value).collect();
        self.context(scope)
            .get_attr(name)
            .and_then(|callee| callee.call(&mut self.env.empty_state(), &args))
            .map(|result| result.to_string().trim().to_owned())
            .map_err(|error| TemplateError::new(name, &error))
    }
}

/// A template that could not be rendered.
#[derive(Debug)]
pub(crate) struct TemplateError {
    /// `file:line`.
    place: String,
    cause: String,
    /// Whether the template is malformed or asked to stop. Anything else may be a part of dbt's
    /// context that we lack, which should not keep other models from running.
    pub(crate) is_fatal: bool,
}

impl TemplateError {
    fn new(file: &str, error: &minijinja::Error) -> Self {
        let origin = error.name().map_or(file, macros::file_of);
        let mut cause = describe(error);
        if origin != file {
            cause.push_str(&format!(" (called from {file})"));
        }
        Self {
            place: match error.line() {
                Some(line) => format!("{origin}:{line}"),
                None => origin.to_owned(),
            },
            cause,
            is_fatal: functions::was_raised(error)
                || (error.kind() == ErrorKind::SyntaxError && origin == file),
        }
    }
}

impl From<TemplateError> for Error {
    fn from(error: TemplateError) -> Self {
        Error::File {
            path: error.place,
            cause: error.cause,
        }
    }
}

fn describe(error: &minijinja::Error) -> String {
    match (error.kind(), error.detail()) {
        (ErrorKind::InvalidOperation, Some(detail)) => detail.to_owned(),
        (kind, Some(detail)) => format!("Jinja {kind}: {detail}"),
        (kind, None) => format!("Jinja {kind}"),
    }
}

fn has_jinja(text: &str) -> bool {
    ["{{", "{%", "{#"].iter().any(|open| text.contains(open))
}

/// Every name that `source` may look up, and some other words. minijinja's own list misses a few,
/// such as the subject of a slice.
fn words_in_tags(source: &str) -> impl Iterator<Item = &str> {
    let from_openings =
        ["{{", "{%"]
            .into_iter()
            .zip(["}}", "%}"])
            .flat_map(move |(open, close)| {
                let pieces = source.split(open).skip(1);
                pieces.map(move |piece| piece.rsplit_once(close).map_or(piece, |(tag, _)| tag))
            });
    from_openings.flat_map(|tag| tag.split(|c: char| !c.is_alphanumeric() && c != '_'))
}

fn to_value(json: &Json) -> Value {
    Value::from(minijinja::value::Serde(json))
}

fn invalid(cause: impl Into<String>) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, cause.into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn scope() -> Scope {
        let vars = json!({"n": 2, "twice": "{{ var('n') * 2 }}", "loop": "{{ var('loop') }}"});
        Scope::new().with_vars(vars.as_object().unwrap().clone())
    }

    fn render(macros: &str, source: &str) -> Result<String, String> {
        let mut found = Macros::default();
        found.add_file("macros/m.sql", macros).unwrap();
        Templates::new(found)
            .render("models/a.sql", source, &scope())
            .map_err(|error| Error::from(error).to_string())
    }

    #[test]
    fn values_print_as_in_python() {
        let text = "{{ true }} {{ none }} {{ 'x' ~ false }} {{ ['a', 1] }} {{ ('a', 'b') }}";
        let expected = "True None xFalse ['a', 1] ('a', 'b')";
        assert_eq!(render("", text).unwrap(), expected);
    }

    #[test]
    fn vars_have_defaults_and_are_rendered() {
        let text = "{{ var('twice') }} {{ var('x', none) }} {{ var('x', default=3) }}";
        assert_eq!(render("", text).unwrap(), "4 None 3");
        assert!(render("", "{{ var('x') }}").unwrap_err().contains("--vars"));
        assert!(
            render("", "{{ var('loop') }}")
                .unwrap_err()
                .contains("deep")
        );
    }

    #[test]
    fn a_lone_expression_in_yaml_keeps_its_type() {
        let value = json!([
            "{{ 'True' | as_bool }}",
            "{{ '12' | as_number }}",
            "{{ var('n') > 1 }}",
            "{{ 1 }}{{ 2 }}",
            "{{ '007' }}",
            "{name}"
        ]);
        let rendered = Templates::new(Macros::default()).render_value(&value, &scope());
        assert_eq!(
            rendered.unwrap(),
            json!([true, 12, true, "12", "007", "{name}"])
        );
    }

    #[test]
    fn macros_call_each_other_and_return() {
        let macros = "{% test t(model) %}{% endtest %}
            {# {% macro cents(a) %}old{% endmacro %} #}
            {%- macro cents(c, scale=100) -%} {{ c }} / {{ scale * fact(3) }} {%- endmacro %}
            {% macro fact(n) %}{{ return(1 if n < 2 else n * fact(n - 1)) }}{% endmacro %}";
        assert_eq!(
            render(macros, "{{ cents('a', scale=2) }}").unwrap(),
            "a / 12"
        );
    }

    #[test]
    fn errors_give_file_and_line() {
        let macros =
            "\n{% macro a() %}\n{{ nope() }}{% endmacro %}{% macro b() %}{{ b() }}{% endmacro %}";
        let error = render(macros, "{{ a() }}").unwrap_err();
        assert!(
            error.contains("macros/m.sql:3") && error.contains("models/a.sql"),
            "{error}"
        );
        assert!(render(macros, "{{ b() }}").unwrap_err().contains("deep"));
        assert!(
            render("", "\n{% if %}")
                .unwrap_err()
                .contains("models/a.sql:2")
        );
    }

    #[test]
    fn times_print_as_in_python() {
        let text = "{% set t = modules.datetime.datetime(2024, 3, 9, 13) %}\
            {{ t }}|{{ t.isoformat() }}|{{ t.date() }}|{{ t.date().strftime('%d.%m.') }}|{{ t.hour }}|\
            {{ t > modules.datetime.datetime(2024, 3, 9) }}";
        let expected = "2024-03-09 13:00:00|2024-03-09T13:00:00|2024-03-09|09.03.|13|True";
        assert_eq!(render("", text).unwrap(), expected);
    }

    #[test]
    fn this_is_found_in_any_branch_and_macro() {
        let mut macros = Macros::default();
        let text = "{% macro a() %}{{ a() }}{{ b() }}{% endmacro %}{% macro b() %}{{ this.name[1:] }}{% endmacro %}";
        macros.add_file("macros/m.sql", text).unwrap();
        let templates = Templates::new(macros);
        let uses_this = |source| templates.uses_this(source, &scope());
        assert!(uses_this("{% if false %}{{ a() }}{% endif %}"));
        assert!(!uses_this("-- this adds {{ var('twice') }} {# this #}"));
    }

    #[test]
    fn secrets_are_for_profiles_only() {
        let error = render("", "{{ env_var('DBT_ENV_SECRET_X', 'd') }}").unwrap_err();
        assert!(error.contains("profiles.yml"), "{error}");
    }
}
