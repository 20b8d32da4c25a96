//! What `ref`, `source`, `this` and `api.Relation` give.

use std::fmt;

use itertools::Itertools;

use crate::TableName;
use crate::dbt::template::Map;
use crate::dbt::template::python::strings::is_identifier;
use crate::dbt::template::python::{Arg, Args, Interpreter, Module, Object, Result, Value, fail};
use crate::sql::quote;

const PARTS: [&str; 3] = ["database", "schema", "identifier"];
const EPHEMERAL_PREFIX: &str = "__dbt__cte__";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum RelationType {
    Table,
    View,
    /// An ephemeral model.
    Cte,
    MaterializedView,
    External,
}

const TYPES: [(RelationType, &str, &str); 5] = [
    (RelationType::Table, "table", "Table"),
    (RelationType::View, "view", "View"),
    (RelationType::Cte, "cte", "CTE"),
    (
        RelationType::MaterializedView,
        "materialized_view",
        "MaterializedView",
    ),
    (RelationType::External, "external", "External"),
];

/// dbt's `Relation`: something to select from. Missing parts of its name are empty.
#[derive(Debug, Clone, Default)]
pub(crate) struct Relation {
    pub(crate) database: String,
    pub(crate) schema: String,
    pub(crate) identifier: String,
    /// The SQL that follows `from`.
    pub(crate) sql: String,
    /// The SQL for just a batch or sample of its rows. It is printed instead, unless `.render()` is called.
    pub(crate) filtered_sql: Option<String>,
    pub(crate) kind: Option<RelationType>,
}

impl Relation {
    pub(crate) fn of(table: &TableName) -> Self {
        Self {
            database: table.database().to_owned(),
            schema: table.schema().to_owned(),
            identifier: table.name().to_owned(),
            sql: table.quoted(),
            ..Self::default()
        }
    }

    /// Applies the project's `quoting`: a part set to false loses its quotes, unless it needs them.
    pub(crate) fn quoted_as(self, quoting: &Map) -> Self {
        let mut printed = RelationObject::new(self);
        let parts = printed.relation.parts();
        printed.quote = [0, 1, 2].map(|index| {
            quoting.get(PARTS[index]) != Some(&false.into()) || !is_identifier(parts[index])
        });
        Self {
            sql: printed.name(),
            ..printed.relation
        }
    }

    /// The query for all of its rows.
    pub(crate) fn select_all(&self) -> String {
        format!("select * from {}", self.sql)
    }

    fn parts(&self) -> [&str; 3] {
        [&self.database, &self.schema, &self.identifier]
    }

    /// The relation that was passed for `arg`.
    pub(super) fn from_arg(arg: &Arg) -> Result<Self> {
        let value = arg.value()?;
        match (value.defined()?, value.downcast::<RelationObject>()) {
            (_, Some(printed)) => Ok(printed.relation.clone()),
            (Value::Str(sql), _) => Ok(Self {
                sql: sql.to_string(),
                ..Self::default()
            }),
            (other, _) => fail(format!(
                "this needs a relation, such as ref('orders') gives, not {}",
                other.type_name()
            )),
        }
    }
}

impl fmt::Display for Relation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.filtered_sql.as_ref().unwrap_or(&self.sql))
    }
}

impl From<Relation> for Value {
    fn from(relation: Relation) -> Self {
        Self::object(RelationObject::new(relation))
    }
}

/// A relation, and how each part of its name prints.
#[derive(Clone)]
struct RelationObject {
    relation: Relation,
    include: [bool; 3],
    quote: [bool; 3],
}

impl RelationObject {
    fn new(relation: Relation) -> Self {
        Self {
            include: [true; 3],
            quote: (relation.parts()).map(|part| {
                part.is_empty() || !relation.sql.split('.').any(|printed| printed == part)
            }),
            relation,
        }
    }

    fn name(&self) -> String {
        let parts = self
            .relation
            .parts()
            .into_iter()
            .zip(self.include)
            .zip(self.quote);
        (parts.filter(|((part, is_included), _)| *is_included && !part.is_empty()))
            .map(|((part, _), is_quoted)| {
                if is_quoted {
                    quote(part)
                } else {
                    part.to_owned()
                }
            })
            .join(".")
    }

    /// A copy with the parts, type and policies that are in `changes`.
    fn changed(&self, changes: &Value) -> Result<Value> {
        let mut new = self.clone();
        let get = |owner: &Value, key: &str| owner.item(&key.into());
        let Relation {
            database,
            schema,
            identifier,
            kind,
            ..
        } = &mut new.relation;
        let path = get(changes, "path").unwrap_or_else(|| changes.clone());
        for (part, key) in [database, schema, identifier].into_iter().zip(PARTS) {
            if let Some(given) = get(&path, key) {
                *part = if given.is_none() {
                    String::new()
                } else {
                    given.to_string()
                };
            }
        }
        if let Some(given) = get(changes, "type") {
            let name = given
                .to_string()
                .to_lowercase()
                .replace("materializedview", "materialized_view");
            *kind = TYPES.iter().find(|it| it.1 == name).map(|it| it.0);
            if kind.is_none() && given.is_true() {
                return fail(format!(
                    "`{given}` is not a type of relation; use 'table' or 'view'"
                ));
            }
        }
        for (policy, key) in [
            (&mut new.include, "include_policy"),
            (&mut new.quote, "quote_policy"),
        ] {
            let given = get(changes, key).unwrap_or(Value::None);
            for (flag, part) in policy.iter_mut().zip(PARTS) {
                *flag = get(&given, part)
                    .filter(|it| !it.is_none())
                    .map_or(*flag, |it| it.is_true());
            }
        }
        // Keep the SQL of a relation that reads files or a fixture, unless its name parts were changed.
        let is_name = self.relation.sql == self.name();
        if new.relation.parts() != self.relation.parts() || (is_name && new.name() != self.name()) {
            (new.relation.sql, new.relation.filtered_sql) = (new.name(), None);
        }
        Ok(Value::object(new))
    }
}

/// The arguments that were given, by name.
fn given<const N: usize>(mut args: Args, names: [&'static str; N]) -> Result<Value> {
    let rest = std::mem::take(&mut args.named);
    let first = names.into_iter().zip(args.bind(names)?);
    let first = first.filter_map(|(name, arg)| Some((name.into(), arg.value?)));
    Ok(Value::dict(first.chain(rest)))
}

impl Object for RelationObject {
    fn type_name(&self) -> &'static str {
        "a relation"
    }

    fn text(&self) -> String {
        self.relation.to_string()
    }

    fn repr(&self) -> String {
        format!("<DuckDBRelation {}>", self.relation.sql)
    }

    fn attribute(&self, name: &str) -> Option<Value> {
        let parts = self
            .relation
            .parts()
            .map(|it| Value::from(Some(it).filter(|it| !it.is_empty())));
        let kind = TYPES
            .iter()
            .find(|it| Some(it.0) == self.relation.kind)
            .map(|it| it.1);
        let policy = |flags: [bool; 3]| Value::dict(PARTS.into_iter().zip(flags.map(Value::from)));
        Some(match name {
            "database" => parts[0].clone(),
            "schema" => parts[1].clone(),
            "identifier" | "name" | "table" => parts[2].clone(),
            "path" => Value::dict(PARTS.into_iter().zip(parts)),
            "type" => kind.into(),
            "is_table" | "is_view" | "is_cte" | "is_materialized_view" => {
                (kind == name.strip_prefix("is_")).into()
            }
            "include_policy" => policy(self.include),
            "quote_policy" => policy(self.quote),
            _ => return constant(name),
        })
    }

    fn attributes(&self) -> Vec<String> {
        let names = "database schema identifier name table path type is_table is_view is_cte";
        names.split(' ').map(str::to_owned).collect()
    }

    // Packages tell a relation from text by `is mapping` and its `metadata`.
    fn is_mapping(&self) -> bool {
        true
    }

    fn item(&self, key: &Value) -> Option<Value> {
        match key.as_str()? {
            "metadata" => Some(Value::dict([("type", "DuckDBRelation".into())])),
            name => self.attribute(name),
        }
    }

    fn equals(&self, other: &Value) -> bool {
        (other.downcast::<Self>()).is_some_and(|other| other.relation.sql == self.relation.sql)
    }

    fn methods(&self) -> &'static str {
        "render get include quote quoted incorporate replace replace_path without_identifier matches \
         information_schema information_schema_only create"
    }

    fn call_method(&self, run: &mut dyn Interpreter, name: &str, args: Args) -> Result<Value> {
        match name {
            "render" => Ok(self.relation.sql.as_str().into()),
            "quoted" => Ok(quote(&args.one("identifier")?.to_string()).into()),
            "get" => self.get_item(args),
            "include" | "quote" => self.changed(&Value::dict([(
                format!("{name}_policy"),
                given(args, PARTS)?,
            )])),
            "incorporate" | "replace" | "replace_path" => self.changed(&given(args, [])?),
            "without_identifier" => self.changed(&Value::dict([("identifier", Value::None)])),
            "matches" => {
                let mut parts = args.bind(PARTS)?.into_iter().zip(self.relation.parts());
                let differs = |(wanted, part): (Arg, &str)| {
                    wanted
                        .given()
                        .is_some_and(|it| !it.to_string().eq_ignore_ascii_case(part))
                };
                Ok((!parts.any(differs)).into())
            }
            "create" => call_class(run, name, args),
            _ => {
                let [view] = args.bind(["view_name"])?;
                let quoting = Value::dict([("schema", false.into()), ("identifier", false.into())]);
                self.changed(&Value::dict([
                    ("schema", "INFORMATION_SCHEMA".into()),
                    ("identifier", view.or_none()),
                    ("type", "view".into()),
                    ("quote_policy", quoting),
                ]))
            }
        }
    }
}

/// `api.Relation`.
pub(super) fn class() -> Value {
    Value::object(Module {
        functions: "create add_ephemeral_prefix",
        call: call_class,
        constant,
        constructor: None,
    })
}

fn constant(name: &str) -> Option<Value> {
    TYPES.iter().find(|it| it.2 == name).map(|it| it.1.into())
}

fn call_class(_: &mut dyn Interpreter, name: &str, args: Args) -> Result<Value> {
    match name {
        "create" => RelationObject::new(Relation::default())
            .changed(&given(args, ["database", "schema", "identifier", "type"])?),
        _ => Ok(format!("{EPHEMERAL_PREFIX}{}", args.one("name")?).into()),
    }
}
