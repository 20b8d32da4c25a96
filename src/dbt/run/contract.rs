//! Enforces a model's contract: checks its columns before any row is computed, and its constraints on the staged table
//! before the commit.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::Expr;
use datafusion::prelude::DataFrame;
use futures::future::BoxFuture;
use itertools::Itertools;

use super::seed::{collect, declared_type};
use super::task::NodeRun;
use crate::ModelContext;
use crate::dbt::project::{Constraint, ConstraintKind, Materialization, ModelNode, Resource};
use crate::delta::{find_field, show_value, type_name};
use crate::engine::Check;
use crate::error::{Error, Result, Warning, show_row};
use crate::sql::quote;
use crate::strategy::RefreshMode;

/// The name under which a constraint's query reads the rows that the run adds.
const WRITTEN: &str = "written rows";

pub(super) struct Contract {
    /// Each column's name and SQL type.
    columns: Vec<(String, String)>,
    rules: Vec<RowCheck>,
    /// Whether the rows go to files outside the lake, and so are never staged.
    is_external: bool,
    job: NodeRun,
    refresh_mode: RefreshMode,
}

/// One check. A primary key has two: not null, and unique.
struct RowCheck {
    /// The constraint as a message names it.
    label: String,
    /// Selects the violating rows.
    query: String,
    /// What is wrong with such a row.
    fault: &'static str,
    reads: Reads,
}

/// Which rows a constraint must hold for.
#[derive(Clone, Copy, PartialEq)]
enum Reads {
    Table,
    Written,
    /// The written ones, each of which must have a match in another table.
    WrittenKeys,
}

impl Contract {
    /// `None` unless the model enforces one.
    pub fn of(job: &NodeRun, model: &ModelNode) -> Result<Option<Self>> {
        if !model.contract_enforced {
            return Ok(None);
        }
        let node = job.node();
        let refuse = |cause: String| Error::Config(format!("its contract is enforced, {cause}"));
        if node.columns.is_empty() {
            return Err(refuse(
                "so list its `columns` in a properties file".to_owned(),
            ));
        }
        let columns = node.columns.iter().map(|column| {
            let name = unquoted(&column.name);
            let missing = || refuse(format!("so the column `{name}` needs a `data_type`"));
            let written = column.data_type.as_deref().ok_or_else(missing)?;
            let data_type = declared_type(written.trim()).map_err(|cause| {
                refuse(format!(
                    "and the `data_type` of `{name}` is unknown: {cause}"
                ))
            })?;
            Ok((name.to_owned(), type_name(&data_type)))
        });
        let columns = columns.collect::<Result<_>>()?;
        let constraints = node.columns.iter().flat_map(|column| &column.constraints);
        let constraints: Vec<_> = constraints.chain(&model.constraints).collect();
        let (mut rules, mut is_external) = (Vec::new(), false);
        let mut refresh_mode = RefreshMode::Auto;
        if let Ok(Materialization::Stored(stored)) = &model.materialization {
            let mode = node
                .config
                .text("on_schema_change")
                .map_err(Error::Config)?;
            let mode = mode.unwrap_or_default().to_lowercase();
            if stored.is_incremental() && !["append_new_columns", "fail"].contains(&mode.as_str()) {
                return Err(refuse(
                    "so `on_schema_change` must be append_new_columns or fail".to_owned(),
                ));
            }
            is_external = stored.external.is_some();
            refresh_mode = stored.refresh_mode;
            let table = (!is_external).then(|| model.table.quoted());
            // A table that equals its query must pass whatever its rebuild would have to.
            let is_whole = !stored.is_incremental() && node.resource != Resource::Snapshot;
            for constraint in constraints {
                rules.extend(RowCheck::of(job, table.as_deref(), is_whole, constraint)?);
            }
        } else if !constraints.is_empty() {
            let message = "a view stores no rows, so its constraints are not checked";
            job.meter.warn(Warning::Config(message.to_owned()));
        }
        Ok(Some(Self {
            columns,
            rules,
            is_external,
            job: job.clone(),
            refresh_mode,
        }))
    }

    /// Whether [`Self::check_rows`] has work to do on a staged table.
    pub fn checks_staged_rows(&self) -> bool {
        !self.rules.is_empty() && !self.is_external
    }

    pub async fn check_view(&self, job: &NodeRun, sql: &str) -> Result<()> {
        let columns = job.task.connection().describe(sql).await?;
        self.check_columns(columns.iter().map(|it| (it.name.as_str(), &it.data_type)))
    }

    /// Checks the names and types of `rows`, and puts its columns in the contract's order.
    pub async fn conform(
        self: Arc<Self>,
        context: ModelContext,
        rows: DataFrame,
    ) -> Result<DataFrame> {
        let schema = rows.schema().clone();
        let fields = schema.fields().iter();
        self.check_columns(fields.map(|field| (field.name().as_str(), field.data_type())))?;
        let columns = self.columns.iter().filter_map(|(name, _)| {
            let (position, _) = find_field(schema.fields(), name)?;
            Some(Expr::from(schema.qualified_field(position)).alias(name))
        });
        let rows = rows.select(columns.collect_vec())?;
        if self.is_external {
            self.check_rows(context, rows.clone()).await?;
        }
        Ok(rows)
    }

    fn check_columns<'a>(
        &self,
        selected: impl Iterator<Item = (&'a str, &'a DataType)>,
    ) -> Result<()> {
        // A bare NULL is an INTEGER, as in DuckDB.
        let shown = |it: &DataType| type_name(if it.is_null() { &DataType::Int32 } else { it });
        let mut selected: Vec<_> = selected.map(|(name, it)| (name, shown(it))).collect();
        let mut faults = Vec::new();
        for (name, promised) in &self.columns {
            let found =
                (selected.iter()).position(|(it, _)| it.to_lowercase() == name.to_lowercase());
            match found.map(|position| selected.remove(position)) {
                None => faults.push(format!(
                    "`{name}` is in the contract, but the model does not select it"
                )),
                Some((_, actual)) if actual != *promised => faults.push(format!(
                    "`{name}` is {actual} in the model and {promised} in the contract"
                )),
                Some(_) => {}
            }
        }
        let extra = selected.iter();
        faults.extend(
            extra.map(|(name, actual)| format!("`{name}` ({actual}) is not in the contract")),
        );
        match faults.is_empty() {
            true => Ok(()),
            false => Err(Error::SchemaChange(format!(
                "the model's columns break its contract; select and cast them as it says, or change it:\n  {}",
                faults.join("\n  ")
            ))),
        }
    }

    /// Fails if the staged table, to which the run adds `written`, breaks a constraint.
    pub fn check_rows(
        self: Arc<Self>,
        context: ModelContext,
        written: DataFrame,
    ) -> BoxFuture<'static, Result<()>> {
        Box::pin(async move {
            let context = context.with_batch_of(WRITTEN, written.clone(), "").await?;
            for (part, rule) in self.rules.iter().enumerate() {
                let found = (self.violation(part, rule, &context, &written).await)
                    .map_err(|cause| cause.within(format!("the constraint {}", rule.label)))?;
                if let Some(found) = found {
                    let values = found.schema_ref().fields().iter().zip(found.columns());
                    let values = values
                        .map(|(field, it)| (field.name().clone(), show_value(it, 0).to_string()));
                    let row = values.take(12).collect_vec();
                    let message = format!(
                        "the constraint {} is violated, so nothing is written: {} ({})",
                        rule.label,
                        rule.fault,
                        show_row(&row)
                    );
                    return Err(Error::Constraint {
                        table: context.name().to_string(),
                        constraint: rule.label.trim_end_matches(',').to_owned(),
                        row,
                        message,
                    });
                }
            }
            Ok(())
        })
    }

    /// A row that violates `rule`, the contract's `part`.
    async fn violation(
        &self,
        part: usize,
        rule: &RowCheck,
        context: &ModelContext,
        written: &DataFrame,
    ) -> Result<Option<RecordBatch>> {
        let check = Check {
            part,
            query: &rule.query,
            limit: Some(1),
            ..self.job.check(self.refresh_mode)
        };
        let checker = context.checker();
        let holds = match rule.reads {
            Reads::Table => self.job.run_check(&checker, &check).await?.rows == 0,
            Reads::WrittenKeys => checker.passes_by_lookup(&check, written).await?,
            Reads::Written => false,
        };
        if holds {
            return Ok(None);
        }
        let found = collect(context.sql(&rule.query).await?.limit(0, Some(1))?).await?;
        Ok((found.num_rows() > 0).then_some(found))
    }
}

impl RowCheck {
    /// A key is unique in all of `table`, if there is one. Other constraints hold for all of it only if `is_whole`.
    fn of(
        job: &NodeRun,
        table: Option<&str>,
        is_whole: bool,
        constraint: &Constraint,
    ) -> Result<Vec<Self>> {
        let kind = constraint.kind.name();
        let expression = constraint.expression.as_deref().map(str::trim);
        let expression = expression.filter(|text| !text.is_empty());
        let subject = match (constraint.kind, expression) {
            (ConstraintKind::Check | ConstraintKind::Custom, Some(text)) => text.to_owned(),
            _ => constraint.columns.join(", "),
        };
        let label = match &constraint.name {
            Some(name) => format!("{name}, {kind} ({subject}),"),
            None => format!("{kind} ({subject})"),
        };
        let refuse = |cause: &str| Error::Config(format!("the constraint {label} {cause}"));
        let source = |table: Option<&str>| match table {
            Some(table) => (table.to_owned(), Reads::Table),
            None => (quote(WRITTEN), Reads::Written),
        };
        let (rows, reads) = source(table.filter(|_| is_whole));
        let rule = |query, fault| Self {
            label: label.clone(),
            query,
            fault,
            reads,
        };
        let columns: Vec<_> = constraint
            .columns
            .iter()
            .map(|it| quote(unquoted(it)))
            .collect();
        let list = columns.join(", ");
        let filled = columns
            .iter()
            .map(|it| format!("{it} is not null"))
            .join(" and ");
        let not_null = || {
            rule(
                format!("select * from {rows} where not ({filled})"),
                "a row holds NULL",
            )
        };
        let unique = || {
            let (table, reads) = source(table);
            let query = format!(
                "select {list} from {table} where {filled} group by {list} having count(*) > 1"
            );
            Self {
                reads,
                ..rule(query, "several rows have the same key")
            }
        };
        let check = |condition: &str| {
            rule(
                format!("select * from {rows} where not ({condition}\n)"),
                "a row fails it",
            )
        };
        Ok(match (constraint.kind, expression) {
            (ConstraintKind::Check, Some(condition)) => vec![check(condition)],
            (ConstraintKind::Custom, Some(text)) => match text.split_at_checked("check".len()) {
                Some((word, condition)) if word.eq_ignore_ascii_case("check") => {
                    vec![check(condition)]
                }
                _ => {
                    return Err(refuse(
                        "is not supported; write it as a check, or as another type",
                    ));
                }
            },
            (ConstraintKind::Check | ConstraintKind::Custom, None) => {
                return Err(refuse("needs an `expression`"));
            }
            _ if columns.is_empty() => return Err(refuse("needs `columns`")),
            (ConstraintKind::ForeignKey, _) => {
                let (parent, keys) = referenced(job, constraint, expression)?;
                if keys.len() != columns.len() {
                    return Err(refuse(
                        "needs `to`, and as many `to_columns` as it has columns",
                    ));
                }
                let pairs = keys.iter().zip(&columns);
                let same = pairs
                    .map(|(key, column)| format!("parent.{key} = child.{column}"))
                    .join(" and ");
                let query = format!(
                    "select {list} from {rows} child where {filled} and not exists (select 1 from {parent} parent where {same})"
                );
                let mut rule = rule(query, "the other table lacks a row's key");
                if table.is_some() && !is_whole {
                    rule.reads = Reads::WrittenKeys;
                }
                vec![rule]
            }
            (_, Some(_)) => {
                return Err(refuse(
                    "has an `expression`, which is not supported for its type; remove it",
                ));
            }
            (ConstraintKind::NotNull, None) => vec![not_null()],
            (ConstraintKind::Unique, None) => vec![unique()],
            (ConstraintKind::PrimaryKey, None) => vec![not_null(), unique()],
        })
    }
}

/// The table and the columns that a foreign key points to: by `to` and `to_columns`, or by an
/// expression such as `main.customers (id)`.
fn referenced(
    job: &NodeRun,
    key: &Constraint,
    expression: Option<&str>,
) -> Result<(String, Vec<String>)> {
    let quoted = |name: &str| quote(unquoted(name));
    let render = |text: &str| {
        let rendering = job.rendering(&job.task.connection());
        (job.manifest()).render(Some(job.id), &job.node().path, text, rendering)
    };
    if let Some(to) = key.to.as_deref().map(str::trim) {
        let is_call = to.starts_with("ref(") || to.starts_with("source(");
        let table = render(&if is_call {
            format!("{{{{ {to} }}}}")
        } else {
            to.to_owned()
        })?;
        return Ok((table, key.to_columns.iter().map(|it| quoted(it)).collect()));
    }
    let text = render(expression.unwrap_or_default())?;
    let parts = text
        .trim()
        .strip_suffix(')')
        .and_then(|text| text.rsplit_once('('));
    Ok(parts.map_or_else(Default::default, |(table, keys)| {
        (table.to_owned(), keys.split(',').map(quoted).collect())
    }))
}

fn unquoted(name: &str) -> &str {
    name.trim().trim_matches('"')
}
