//! Jinja's `adapter`: macro dispatch, and queries from templates.

use itertools::Itertools;
use tokio::runtime::{Builder, Handle, RuntimeFlavor};

use super::table::AgateTable;
use super::{Context, Relation, RelationType, column, relation};
use crate::dbt::template::did_you_mean;
use crate::dbt::template::python::{
    Arg, Args, EvalError, Interpreter, Object, Result, Value, fail,
};
use crate::error::Error;
use crate::sql::quote;
use crate::{ColumnInfo, Connection, RelationKind, TableName};

/// Planning recurses over a query's tree.
const STACK: usize = 16 << 20;

pub(super) fn api() -> Value {
    Value::dict([("Relation", relation::class()), ("Column", column::class())])
}

/// Blocks a synchronous template on the asynchronous engine.
///
/// The work gets its own thread, since it may render a view whose template calls this again. It uses the caller's
/// runtime if that is multi-threaded, and otherwise a new one.
pub(crate) fn wait<T: Send>(
    work: impl AsyncFnOnce() -> crate::Result<T> + Send,
) -> crate::Result<T> {
    let shared = Handle::try_current().ok();
    let shared = shared.filter(|it| it.runtime_flavor() == RuntimeFlavor::MultiThread);
    let run = || match &shared {
        Some(runtime) => runtime.block_on(work()),
        None => {
            let runtime = Builder::new_current_thread().enable_all().build();
            runtime.map_err(Error::internal)?.block_on(work())
        }
    };
    let on_thread = || {
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new()
                .stack_size(STACK)
                .spawn_scoped(scope, run);
            let ended = thread.map_err(Error::internal)?.join();
            ended.unwrap_or_else(|_| Err(Error::internal("a query of this template panicked")))
        })
    };
    match shared.is_some() {
        true => tokio::task::block_in_place(on_thread),
        false => on_thread(),
    }
}

fn fault(error: Error) -> Box<EvalError> {
    let mut fault = EvalError::error(error.to_string());
    fault.source = Some(error);
    fault
}

fn is_missing(error: &Error) -> bool {
    match error {
        Error::Within { cause, .. } => is_missing(cause),
        other => matches!(other, Error::NotFound(_)),
    }
}

/// Whether `sql` starts with a statement that changes more than a temporary table.
fn writes(mut sql: &str) -> bool {
    loop {
        sql = sql.trim_start();
        let comments = [("--", "\n"), ("/*", "*/")].into_iter();
        match comments.into_iter().find(|(open, _)| sql.starts_with(open)) {
            Some((_, close)) => sql = sql.split_once(close).map_or("", |(_, rest)| rest),
            None => break,
        }
    }
    let words: Vec<_> = sql
        .split_whitespace()
        .take(4)
        .map(str::to_lowercase)
        .collect();
    let verbs = [
        "insert", "update", "delete", "merge", "create", "drop", "alter", "truncate", "copy",
        "begin",
    ];
    words
        .first()
        .is_some_and(|first| verbs.contains(&first.trim_end_matches(';')))
        && !words
            .iter()
            .any(|word| word == "temp" || word == "temporary")
}

pub(super) struct Adapter(pub Context);

impl Adapter {
    /// `None` while parsing, when every method returns an empty result.
    fn connection(&self) -> Result<Option<Connection>> {
        let Some(host) = self.0.host().filter(|_| self.0.is_executing()) else {
            return Ok(None);
        };
        (host.connection().map(Some))
            .ok_or_else(|| EvalError::error("this template cannot run queries"))
    }

    fn dispatch(&self, args: Args) -> Result<Value> {
        let [name, namespace, packages] =
            args.bind(["macro_name", "macro_namespace", "packages"])?;
        if packages.given().is_some() {
            return fail("dispatch() no longer takes `packages`; use macro_namespace='<package>'");
        }
        let (name, macros) = (name.text()?, &self.0.macros);
        let order = macros.search_order(self.0.package(), namespace.optional_text()?);
        // Without a namespace, also search all packages. dbt does so only for a package's own tests.
        let elsewhere = macros
            .package_names()
            .filter(|_| namespace.given().is_none());
        if let Some(found) = macros.dispatch(order.iter().copied().chain(elsewhere), name) {
            return Ok(self.0.macro_value(found));
        }
        let known = macros
            .iter()
            .filter_map(|it| Some(it.name.split_once("__")?.1));
        fail(format!(
            "dispatch() found no `{}` in {}{}",
            macros
                .forms(macros.root(), name)
                .iter()
                .unique()
                .join("` or `"),
            order.iter().unique().join(" or "),
            did_you_mean(name, known.filter(|it| *it != name)),
        ))
    }

    /// The response and the rows.
    fn execute(&self, sql: &str, fetch: bool) -> Result<Value> {
        let (mut table, mut rows_affected) = (AgateTable::empty(&self.0), Value::None);
        if let (Some(connection), Some(host)) = (self.connection()?, self.0.host())
            && (host.may_write() || !writes(sql))
        {
            let sql = host.unbatched(sql);
            let executed = wait(async || connection.execute(&sql).await).map_err(fault)?;
            for warning in executed.warnings {
                host.warn_of_query(warning);
            }
            let figures = executed.figures;
            let count = figures.rows_inserted + figures.rows_updated + figures.rows_deleted;
            rows_affected = Value::Int(count.into());
            if fetch {
                table = AgateTable::of(&self.0, &executed.rows)?;
            }
        }
        let response = Value::object(Response(rows_affected));
        Ok(Value::tuple([response, Value::object(table)]))
    }

    fn describe(&self, query: &str) -> Result<crate::Result<Vec<ColumnInfo>>> {
        let (Some(connection), Some(host)) = (self.connection()?, self.0.host()) else {
            return Ok(Ok(Vec::new()));
        };
        let query = host.unbatched(query);
        Ok(wait(async || connection.describe(&query).await))
    }

    /// The relation's columns. As in dbt, one that has not been built has none.
    fn columns(&self, relation: &Arg) -> Result<Vec<ColumnInfo>> {
        if !self.0.is_executing() {
            return Ok(Vec::new());
        }
        match self.describe(&Relation::from_arg(relation)?.select_all())? {
            Err(error) if is_missing(&error) => Ok(Vec::new()),
            other => other.map_err(fault),
        }
    }

    /// `given`, or else the target's `database` or `schema`.
    fn or_target(&self, part: &str, given: &str) -> String {
        let target = self
            .0
            .scope
            .global("target")
            .and_then(|it| it.get(part)?.as_str());
        let given = Some(given.trim_matches('"')).filter(|it| !it.is_empty());
        given.or(target).unwrap_or_default().to_owned()
    }

    fn part(&self, part: &str, given: &Arg) -> String {
        self.or_target(
            part,
            &given.given().map(Value::to_string).unwrap_or_default(),
        )
    }

    fn relations(&self, connection: &Connection, database: &str, schema: &str) -> Result<Value> {
        let found = wait(async || connection.relations(database, Some(schema)).await);
        Ok(Value::list(
            found
                .map_err(fault)?
                .iter()
                .map(|(name, kind)| typed(name, *kind)),
        ))
    }

    /// The methods that ask what the lake holds.
    fn inspect(&self, name: &str, args: Args) -> Result<Value> {
        let Some(connection) = self.connection()? else {
            return Ok(match name {
                "get_relation" => Value::None,
                "check_schema_exists" => false.into(),
                _ => Vec::new().into(),
            });
        };
        if name == "list_relations_without_caching" {
            let schema = Relation::from_arg(&args.bind(["schema_relation"])?[0])?;
            // Given as text, it is only the schema's name.
            let name = if schema.schema.is_empty() {
                &schema.sql
            } else {
                &schema.schema
            };
            let database = self.or_target("database", &schema.database);
            return self.relations(&connection, &database, &self.or_target("schema", name));
        }
        let [database, schema, identifier] = args.bind(["database", "schema", "identifier"])?;
        let (database, schema) = (
            self.part("database", &database),
            self.part("schema", &schema),
        );
        let schemas = || wait(async || connection.schemas(&database).await).map_err(fault);
        Ok(match name {
            "list_relations" => self.relations(&connection, &database, &schema)?,
            "list_schemas" => Value::list(schemas()?),
            "check_schema_exists" => schemas()?
                .iter()
                .any(|it| it.eq_ignore_ascii_case(&schema))
                .into(),
            _ => match TableName::new(&database, &schema, &self.part("", &identifier)) {
                Ok(table) => match wait(async || connection.kind(&table).await) {
                    Err(error) if is_missing(&error) => Value::None,
                    kind => kind.map_err(fault)?.map(|kind| typed(&table, kind)).into(),
                },
                Err(_) => Value::None,
            },
        })
    }

    /// The methods that change the lake, each through the statement that it stands for.
    fn change(&self, name: &str, args: Args) -> Result<Value> {
        if !self.0.is_executing() {
            return Ok("".into());
        }
        let [first, second] = match name {
            "rename_relation" => args.bind(["from_relation", "to_relation"])?,
            _ => args.bind(["relation", "relation"])?,
        };
        let relation = Relation::from_arg(&first)?;
        let kind = if relation.kind == Some(RelationType::View) {
            "view"
        } else {
            "table"
        };
        let schema = match relation.schema.as_str() {
            "" => relation.sql.clone(),
            schema => format!(
                "{}.{}",
                quote(&self.or_target("database", &relation.database)),
                quote(schema)
            ),
        };
        let sql = &relation.sql;
        let statement = match name {
            "create_schema" => format!("create schema if not exists {schema}"),
            "drop_schema" => format!("drop schema if exists {schema} cascade"),
            "drop_relation" => format!("drop {kind} if exists {sql} cascade"),
            "truncate_relation" => format!("delete from {sql}"),
            _ => {
                let new_name = quote(&Relation::from_arg(&second)?.identifier);
                format!("alter {kind} {sql} rename to {new_name}")
            }
        };
        self.execute(&statement, false).map(|_| Value::None)
    }
}

fn typed(table: &TableName, kind: RelationKind) -> Relation {
    let kind = match kind {
        RelationKind::Table => RelationType::Table,
        RelationKind::View => RelationType::View,
    };
    Relation {
        kind: Some(kind),
        ..Relation::of(table)
    }
}

impl Object for Adapter {
    fn type_name(&self) -> &'static str {
        "the adapter"
    }

    fn attribute(&self, name: &str) -> Option<Value> {
        api().item(&name.into())
    }

    fn methods(&self) -> &'static str {
        "dispatch quote type execute get_columns_in_relation get_relation get_missing_columns \
         get_column_schema_from_query list_relations list_relations_without_caching list_schemas \
         check_schema_exists create_schema drop_schema drop_relation truncate_relation rename_relation \
         add_query quote_as_configured quote_seed_column date_function commit \
         expand_target_column_types cache_added cache_dropped cache_renamed"
    }

    fn call_method(&self, _: &mut dyn Interpreter, name: &str, args: Args) -> Result<Value> {
        Ok(match name {
            "dispatch" => self.dispatch(args)?,
            "type" => self.0.macros.adapter().into(),
            "date_function" => "now()".into(),
            "quote" => quote(&args.one("identifier")?.to_string()).into(),
            "quote_as_configured" | "quote_seed_column" => {
                let [name, is_quoted] = args.bind(["identifier", "quote_key"])?;
                match is_quoted.value {
                    Some(Value::Bool(false)) => name.value()?,
                    _ => quote(name.text()?).into(),
                }
            }
            "execute" | "add_query" => {
                let [sql, _, fetch, _] = args.bind(["sql", "auto_begin", "fetch", "limit"])?;
                if name == "add_query" && fetch.is_true() {
                    return fail(
                        "add_query() does not support bindings; put the values into the SQL",
                    );
                }
                self.execute(&sql.value()?.to_string(), fetch.is_true())?
            }
            "get_columns_in_relation" => column::list(&self.columns(&args.bind(["relation"])?[0])?),
            "get_column_schema_from_query" => column::list(
                &self
                    .describe(&args.one("sql")?.to_string())?
                    .map_err(fault)?,
            ),
            "get_missing_columns" => {
                let [from, to] = args.bind(["from_relation", "to_relation"])?;
                let (mut missing, present) = (self.columns(&from)?, self.columns(&to)?);
                missing.retain(|ours| present.iter().all(|theirs| theirs.name != ours.name));
                column::list(&missing)
            }
            "get_relation" | "check_schema_exists" => self.inspect(name, args)?,
            _ if name.starts_with("list_") => self.inspect(name, args)?,
            _ if name.ends_with("_schema") || name.ends_with("_relation") => {
                self.change(name, args)?
            }
            // No-ops: statements autocommit, strings have no length to widen, and there is no relation cache.
            _ => "".into(),
        })
    }
}

/// dbt's `AdapterResponse`, with the number of rows affected.
struct Response(Value);

impl Object for Response {
    fn type_name(&self) -> &'static str {
        "a response"
    }

    fn text(&self) -> String {
        "OK".to_owned()
    }

    fn attribute(&self, name: &str) -> Option<Value> {
        match name {
            "rows_affected" => Some(self.0.clone()),
            "_message" => Some(self.text().into()),
            "code" | "query_id" => Some(Value::None),
            _ => None,
        }
    }
}
