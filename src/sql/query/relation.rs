//! The tables and files that a query reads.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::path::Path;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::AnalyzerRule;
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, ObjectName,
    Query, Spanned, TableFactor, UnaryOperator, Value, VisitMut, VisitorMut,
};
use datafusion::sql::sqlparser::tokenizer::Span;
use futures::future::BoxFuture;
use itertools::Itertools;

use crate::sql::functions::json;
use crate::sql::names::nearest;
use crate::sql::optimizer::CoerceTypes;
use crate::sql::types::json::retyped;
use crate::sql::{errors, syntax};

pub(super) const FILE_FUNCTIONS: [&str; 9] = [
    "delta_scan",
    "parquet_scan",
    "read_csv",
    "read_csv_auto",
    "read_json",
    "read_json_auto",
    "read_ndjson",
    "read_ndjson_auto",
    "read_parquet",
];
const FILE_ENDINGS: [&str; 8] = [
    "csv", "gz", "json", "jsonl", "ndjson", "parquet", "tsv", "zst",
];

/// Something that a query reads from.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Relation {
    /// One to three parts as the user spelled them; never the name of a CTE.
    Name(Vec<String>),
    /// A quoted path, or a call such as `read_csv(...)`. Function and option names are lower case.
    Files {
        function: Option<String>,
        paths: Vec<String>,
        options: Vec<(String, Literal)>,
    },
}

/// The value of a file function's option.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Literal {
    Bool(bool),
    Number(String),
    Text(String),
    List(Vec<Literal>),
    Struct(Vec<(String, Literal)>),
}

/// Where a query's relations come from.
pub(crate) trait Relations: Send + Sync {
    /// A plan that reads the relation, with columns in their stored spelling.
    fn resolve<'a>(&'a self, relation: &'a Relation) -> BoxFuture<'a, Result<LogicalPlan>>;

    /// Runs a plan whose rows the planner needs, such as the values of a `PIVOT`.
    fn collect<'a>(&'a self, plan: LogicalPlan) -> BoxFuture<'a, Result<RecordBatch>>;

    /// The macros that `create macro` has defined.
    fn macros<'a>(
        &'a self,
    ) -> BoxFuture<'a, Result<std::sync::Arc<crate::sql::statement::Macros>>> {
        Box::pin(async move { Ok(Default::default()) })
    }
}

/// The plans of a query's relations, under the keys that [`find`] left in the query.
#[derive(Default)]
pub(in crate::sql) struct Inputs(HashMap<String, LogicalPlan>);

/// A relation, and where the query first names it.
pub(in crate::sql) struct RelationRef {
    relation: Relation,
    span: Span,
    /// A CTE in scope whose name is nearly the same.
    near_cte: Option<String>,
}

impl RelationRef {
    fn failure(&self, error: DataFusionError) -> DataFusionError {
        match (&self.relation, &self.near_cte) {
            (Relation::Name(parts), Some(cte)) => {
                let name = parts.join(".");
                let message = format!("table \"{name}\" not found; did you mean \"{cte}\"?");
                errors::at(self.span, message)
            }
            _ => errors::locate(error, self.span),
        }
    }
}

impl Inputs {
    pub async fn resolve(
        found: Vec<RelationRef>,
        relations: &dyn Relations,
        state: &SessionState,
    ) -> Result<Self> {
        let mut plans = HashMap::new();
        for (index, named) in found.iter().enumerate() {
            let plan = relations.resolve(&named.relation).await;
            let plan = plan.map_err(|error| named.failure(error))?;
            // A caller's DataFrame reports its true types only once it is coerced.
            let plan = CoerceTypes.analyze(plan, state.config_options())?;
            plans.insert(key(index), retyped(plan, json::plain_lists)?);
        }
        Ok(Self(plans))
    }

    pub(super) fn get(&self, key: &str) -> Option<&LogicalPlan> {
        self.0.get(key)
    }
}

fn key(index: usize) -> String {
    format!("#{index}")
}

/// Lists the distinct relations in `node`, and gives every table in it a last name part that is a
/// key of [`Inputs`] or the unique name of a CTE. The parts before it are the name that columns may
/// be qualified with: `main.orders` becomes `main.orders."#0"`.
pub(in crate::sql) fn find(node: &mut impl VisitMut) -> Result<Vec<RelationRef>> {
    let mut finder = RelationFinder::default();
    syntax::outcome(node.visit(&mut finder))?;
    Ok(finder.found)
}

#[derive(Default)]
struct RelationFinder {
    found: Vec<RelationRef>,
    queries: Vec<Ctes>,
    ctes_seen: usize,
}

/// The CTEs of one enclosing query.
struct Ctes {
    /// Lower-case and unique names.
    names: Vec<(String, String)>,
    visible: usize,
}

impl RelationFinder {
    fn visible(&self) -> impl DoubleEndedIterator<Item = &(String, String)> {
        let queries = self.queries.iter();
        queries.flat_map(|ctes| ctes.names.iter().take(ctes.visible))
    }

    fn cte(&self, name: &str) -> Option<&String> {
        let name = name.to_lowercase();
        self.visible().rfind(|cte| cte.0 == name).map(|cte| &cte.1)
    }

    fn add(&mut self, relation: Relation, span: Span) -> Ident {
        let folded = |parts: &[String]| parts.iter().map(|p| p.to_lowercase()).collect::<Vec<_>>();
        let known = self
            .found
            .iter()
            .position(|other| match (&other.relation, &relation) {
                (Relation::Name(a), Relation::Name(b)) => folded(a) == folded(b),
                (a, b) => a == b,
            });
        Ident::new(key(known.unwrap_or_else(|| {
            let near_cte = match &relation {
                Relation::Name(parts) if let [name] = &parts[..] => {
                    nearest(self.visible().map(|cte| cte.0.as_str()), name).map(str::to_owned)
                }
                _ => None,
            };
            self.found.push(RelationRef {
                relation,
                span,
                near_cte,
            });
            self.found.len() - 1
        })))
    }

    fn table(&mut self, factor: &mut TableFactor) -> Result<()> {
        let TableFactor::Table { name, args, .. } = factor else {
            return Ok(());
        };
        let mut parts = syntax::parts(name);
        let span = name.span();
        let key = match (parts.as_mut_slice(), &args) {
            ([function], Some(call)) => {
                if !FILE_FUNCTIONS.contains(&function.value.to_lowercase().as_str()) {
                    return Ok(());
                }
                self.add(file_call(function, &call.args)?, span)
            }
            ([name], None) if let Some(cte) = self.cte(&name.value) => Ident::new(cte),
            ([path], None) if is_path(path) => {
                let paths = vec![path.value.clone()];
                let stem = Path::new(&path.value).file_prefix().unwrap_or_default();
                path.value = stem.to_string_lossy().into_owned();
                let files = Relation::Files {
                    function: None,
                    paths,
                    options: Vec::new(),
                };
                self.add(files, span)
            }
            (parts @ ([_] | [_, _] | [_, _, _]), None) => {
                let parts = parts.iter().map(|part| part.value.clone());
                self.add(Relation::Name(parts.collect()), span)
            }
            _ => {
                return Err(errors::at(span, format!("{name} is not a table's name")));
            }
        };
        parts.push(key);
        *name = ObjectName::from(parts);
        *args = None;
        Ok(())
    }
}

impl VisitorMut for RelationFinder {
    type Break = DataFusionError;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<DataFusionError> {
        let mut names: Vec<(String, String)> = Vec::new();
        for cte in query.with.iter_mut().flat_map(|with| &mut with.cte_tables) {
            let name = &mut cte.alias.name;
            let folded = name.value.to_lowercase();
            if names.iter().any(|other| other.0 == folded) {
                let message = format!("the CTE {name} is defined twice");
                return ControlFlow::Break(errors::at(name.span, message));
            }
            // An inner CTE may hide an outer one.
            self.ctes_seen += 1;
            name.value = format!("{folded}#cte{}", self.ctes_seen);
            names.push((folded, name.value.clone()));
        }
        let visible = usize::from(query.with.as_ref().is_some_and(|with| with.recursive));
        self.queries.push(Ctes { names, visible });
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<DataFusionError> {
        self.queries.pop();
        // A query's first subqueries are its CTEs, and each is visible to what follows it.
        if let Some(parent) = self.queries.last_mut() {
            parent.visible += 1;
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<DataFusionError> {
        syntax::flow(self.table(factor))
    }
}

fn is_path(name: &Ident) -> bool {
    let ending = name
        .value
        .rsplit_once('.')
        .map(|(_, ending)| ending.to_lowercase());
    name.quote_style == Some('\'') || ending.is_some_and(|ending| FILE_ENDINGS.contains(&&*ending))
}

fn file_call(function: &Ident, args: &[FunctionArg]) -> Result<Relation> {
    let refuse = |problem: &str| errors::at(function.span, format!("{function}() {problem}"));
    let mut args = args.iter();
    let first = match args.next() {
        Some(FunctionArg::Unnamed(FunctionArgExpr::Expr(expr))) => literal(expr),
        _ => None,
    };
    let paths = match first {
        Some(Literal::Text(path)) => Some(vec![path]),
        Some(Literal::List(items)) if !items.is_empty() => items
            .into_iter()
            .map(|item| match item {
                Literal::Text(path) => Some(path),
                _ => None,
            })
            .collect(),
        _ => None,
    };
    let paths = paths.ok_or_else(|| refuse("needs a quoted path or a list of them first"))?;
    let options = args.map(|arg| {
        let option = named(arg).map(|(name, value)| (name.to_lowercase(), value));
        option.ok_or_else(|| {
            refuse(&format!(
                "takes options as name = constant, not {}",
                errors::excerpt(arg)
            ))
        })
    });
    Ok(Relation::Files {
        function: Some(function.value.to_lowercase()),
        paths,
        options: options.collect::<Result<_>>()?,
    })
}

/// `name = constant` or `name := constant`.
fn named(arg: &FunctionArg) -> Option<(String, Literal)> {
    let (name, value) = match arg {
        FunctionArg::Named {
            name,
            arg: FunctionArgExpr::Expr(value),
            ..
        } => (name, value),
        FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::BinaryOp {
            left,
            op: BinaryOperator::Eq,
            right,
        })) if let Expr::Identifier(name) = &**left => (name, &**right),
        _ => return None,
    };
    Some((name.value.clone(), literal(value)?))
}

fn literal(expr: &Expr) -> Option<Literal> {
    Some(match expr {
        Expr::Value(value) => match &value.value {
            Value::Boolean(value) => Literal::Bool(*value),
            Value::Number(digits, _) => Literal::Number(digits.clone()),
            other => Literal::Text(other.clone().into_string()?),
        },
        // DuckDB reads a bare or double-quoted word here as text.
        Expr::Identifier(word) => Literal::Text(word.value.clone()),
        Expr::UnaryOp {
            op: UnaryOperator::Minus,
            expr,
        } => match literal(expr)? {
            Literal::Number(digits) => Literal::Number(format!("-{digits}")),
            _ => return None,
        },
        Expr::Nested(inner) => literal(inner)?,
        Expr::BinaryOp {
            left,
            op: BinaryOperator::StringConcat,
            right,
        } => match (literal(left)?, literal(right)?) {
            (Literal::Text(start), Literal::Text(end)) => Literal::Text(start + &end),
            _ => return None,
        },
        Expr::Function(call) => {
            let FunctionArguments::List(list) = &call.args else {
                return None;
            };
            let args = syntax::arguments(expr).into_iter();
            match syntax::function_name(call) {
                "list_value" => Literal::List(args.map(literal).collect::<Option<_>>()?),
                "struct_pack" if args.len() < list.args.len() => {
                    Literal::Struct(list.args.iter().map(named).collect::<Option<_>>()?)
                }
                "struct_pack" => {
                    let field = |(name, value): (&Expr, &Expr)| {
                        Some((syntax::as_text(name)?.to_owned(), literal(value)?))
                    };
                    Literal::Struct(args.tuples().map(field).collect::<Option<_>>()?)
                }
                "chr" => {
                    let code = syntax::as_number(args.exactly_one().ok()?)?;
                    Literal::Text(char::from_u32(code.try_into().ok()?)?.to_string())
                }
                _ => return None,
            }
        }
        _ => return None,
    })
}
