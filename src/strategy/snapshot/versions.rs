//! A snapshot's settings, planned against its columns, and the rows of its versions.

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::{DFSchema, DFSchemaRef, ScalarValue};
use datafusion::functions::expr_fn::{coalesce, md5};
use datafusion::functions_aggregate::expr_fn::min;
use datafusion::logical_expr::{
    Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Operator, binary_expr, ident, lit,
};
use itertools::Itertools;

use super::{Detection, HardDeletes, MetaColumns, Snapshot, Snapshotting};
use crate::delta::{find_field, stored_type};
use crate::error::{Error, Result, Warning};
use crate::exec::Planner;
use crate::exec::conform::stored_as;
use crate::sql;
use crate::strategy::key::{KeyParts, column_of};
use crate::strategy::{Increment, NullKeys, SOURCE, Strategy};

/// The column that holds a source row's time, in the type of the table's own.
pub(super) const TIME: &str = "__accrete_time";

#[derive(Debug)]
pub(super) struct Versions<'a> {
    pub settings: &'a Snapshot,
    pub key: KeyParts,
    /// The source's columns, qualified by [`SOURCE`].
    pub source: DFSchemaRef,
    /// The meta columns, in the table's spelling.
    pub names: MetaColumns,
    /// Whether the table has the column that marks deletions.
    pub marks_deletes: bool,
    /// The time of the run.
    pub now: Expr,
    /// What an open version ends at.
    pub no_end: ScalarValue,
    pub time: Expr,
}

/// The meta columns of one version.
pub(super) struct Meta {
    pub id: Expr,
    pub updated_at: Expr,
    pub valid_from: Expr,
    pub valid_to: Expr,
    pub is_deleted: Expr,
}

impl<'a> Versions<'a> {
    /// For a table that does not exist yet.
    pub async fn of_source(
        settings: &'a Snapshot,
        planner: &Planner,
        source: &DFSchemaRef,
    ) -> Result<Self> {
        let own = Snapshotting(settings.clone()).own_columns();
        if let Some(taken) = own
            .iter()
            .find(|name| find_field(source.fields(), name).is_some())
        {
            return Err(taken_name(taken));
        }
        Self::new(
            settings,
            planner,
            source.clone(),
            settings.names.clone(),
            None,
        )
        .await
    }

    pub async fn of_table(settings: &'a Snapshot, increment: &Increment) -> Result<Self> {
        let table = increment.schema().fields();
        let own = Snapshotting(settings.clone()).own_columns();
        if let Some(taken) = own.iter().find(|name| {
            find_field(table, name)
                .is_some_and(|(_, field)| !increment.missing.contains(field.name()))
        }) {
            return Err(taken_name(taken));
        }
        let lacking = own
            .iter()
            .filter(|name| find_field(table, name).is_none())
            .join(", ");
        if !lacking.is_empty() {
            return Err(mismatch(&lacking));
        }
        let spelled = |name: &String| {
            find_field(table, name)
                .map_or(name, |(_, field)| field.name())
                .clone()
        };
        let MetaColumns {
            scd_id,
            updated_at,
            valid_from,
            valid_to,
            is_deleted,
        } = &settings.names;
        let names = MetaColumns {
            scd_id: spelled(scd_id),
            updated_at: spelled(updated_at),
            valid_from: spelled(valid_from),
            valid_to: spelled(valid_to),
            is_deleted: spelled(is_deleted),
        };
        // A table keeps its marks of deletion, whatever `hard_deletes` has become since.
        let marks_deletes = increment.missing.contains(&names.is_deleted);
        let is_meta = |name: &String| {
            own.iter().map(spelled).contains(name) || marks_deletes && *name == names.is_deleted
        };
        let batch = increment.batch();
        let columns = batch
            .schema()
            .iter()
            .filter(|(_, field)| !is_meta(field.name()));
        let source = DFSchema::new_with_metadata(
            columns
                .map(|(name, field)| (name.cloned(), field.clone()))
                .collect(),
            Default::default(),
        )?;
        let time = increment
            .schema()
            .field_with_name(&names.valid_from)?
            .clone();
        let versions = Self::new(
            settings,
            increment.planner(),
            source.into(),
            names,
            Some(time),
        )
        .await?;
        Ok(Self {
            marks_deletes,
            ..versions
        })
    }

    async fn new(
        settings: &'a Snapshot,
        planner: &Planner,
        source: DFSchemaRef,
        names: MetaColumns,
        stored_time: Option<Field>,
    ) -> Result<Self> {
        if matches!(settings.detection, Detection::Changes)
            && (settings.hard_deletes != HardDeletes::Ignore
                || settings.key.null_keys == NullKeys::Append)
        {
            return Err(Error::Config(
                "the changes strategy takes neither hard_deletes nor null_keys='append': a log says nothing by leaving a key out, \
                 and each of its rows must be found again; record deletions in a column of the log".into(),
            ));
        }
        if !settings.key.predicates.is_empty() {
            return Err(Error::Config(
                "a snapshot takes no predicates; filter its query instead".into(),
            ));
        }
        let now = lit(ScalarValue::TimestampMicrosecond(
            Some(planner.now().timestamp_micros()),
            None,
        ));
        let time = match &settings.updated_at {
            Some(text) => planner.column_or_expr("updated_at", text, &source).await?,
            None => now.clone(),
        };
        let field = match stored_time {
            Some(field) => field,
            None => Field::new(
                &names.valid_from,
                stored_type(&names.valid_from, &time.get_type(&source)?)?,
                true,
            ),
        };
        let now = sql::cast(now, &source, field.data_type())?;
        if field.data_type().is_string() {
            planner.warn(Warning::Config("updated_at is text, and is compared letter by letter, so '10/1' comes before '9/1'; cast it to a timestamp".into()));
        }
        let dated = field.data_type().is_temporal() || field.data_type().is_string();
        if !dated && (settings.hard_deletes != HardDeletes::Ignore || settings.updated_at.is_none())
        {
            return Err(Error::Config(format!(
                "{} is not a date or timestamp, so the time of the run cannot be stored in it; cast updated_at to a timestamp",
                field.name(),
            )));
        }
        Ok(Self {
            key: settings.key.resolve(planner, &source).await?,
            marks_deletes: settings.hard_deletes == HardDeletes::NewRecord,
            no_end: no_end(settings, planner, &field).await?,
            time: if settings.updated_at.is_some() {
                stored_as(time, &field)
            } else {
                now.clone()
            },
            // Where the run's time is never stored, it only stands in for a time that is NULL.
            now: if dated {
                now
            } else {
                lit(ScalarValue::try_new_null(field.data_type())?)
            },
            settings,
            source,
            names,
        })
    }

    /// The source's columns of `batch`, and [`TIME`].
    pub fn timed(&self, batch: LogicalPlan) -> Result<LogicalPlan> {
        let columns = self
            .source
            .columns()
            .into_iter()
            .map(Expr::Column)
            .chain([self.time.clone().alias(TIME)]);
        Ok(LogicalPlanBuilder::new(batch).project(columns)?.build()?)
    }

    /// Whether the version that `relation` qualifies is open.
    pub fn is_open(&self, relation: &str) -> Expr {
        is_open(column_of(relation, &self.names.valid_to), &self.no_end)
    }

    /// The table's columns of `rows`: the source's from `relation`, and `meta`.
    pub fn rows(&self, rows: LogicalPlan, relation: &str, meta: Meta) -> Result<LogicalPlan> {
        let values = self
            .source
            .fields()
            .iter()
            .map(|field| column_of(relation, field.name()).alias(field.name()));
        let names = &self.names;
        let own = [
            meta.id.alias(&names.scd_id),
            meta.updated_at.alias(&names.updated_at),
            meta.valid_from.alias(&names.valid_from),
            meta.valid_to.alias(&names.valid_to),
        ];
        let columns = values.chain(own).chain(
            self.marks_deletes
                .then(|| meta.is_deleted.alias(&names.is_deleted)),
        );
        Ok(LogicalPlanBuilder::new(rows).project(columns)?.build()?)
    }

    /// The meta columns of an open version of each of the [`timed`](Self::timed) `rows`.
    pub fn new_version(&self, rows: &LogicalPlan) -> Result<Meta> {
        Ok(Meta {
            id: scd_id(
                self.key.of(SOURCE).into_iter().chain([ident(TIME)]),
                rows.schema(),
            )?,
            updated_at: ident(TIME),
            valid_from: ident(TIME),
            valid_to: lit(self.no_end.clone()),
            is_deleted: text("False"),
        })
    }

    /// The meta columns that the rows of `relation` have.
    pub fn stored_version(&self, relation: &str) -> Meta {
        let column = |name| column_of(relation, name);
        Meta {
            id: column(&self.names.scd_id),
            updated_at: column(&self.names.updated_at),
            valid_from: column(&self.names.valid_from),
            valid_to: column(&self.names.valid_to),
            is_deleted: column(&self.names.is_deleted),
        }
    }
}

pub(super) fn text(value: &str) -> Expr {
    lit(ScalarValue::Utf8View(Some(value.into())))
}

/// dbt's id of a version: the MD5 of `parts` as text, with NULL as nothing, joined by `|`.
pub(super) fn scd_id(parts: impl IntoIterator<Item = Expr>, columns: &DFSchema) -> Result<Expr> {
    let part = |part| {
        Ok::<_, Error>(coalesce(vec![
            sql::cast(part, columns, &DataType::Utf8View)?,
            text(""),
        ]))
    };
    let parts: Vec<_> = parts.into_iter().map(part).try_collect()?;
    let joined = Itertools::intersperse(parts.into_iter(), text("|"))
        .reduce(|left, right| binary_expr(left, Operator::StringConcat, right));
    Ok(md5(joined.unwrap_or_else(|| text(""))))
}

/// The column among the table's `columns` at which a version ends, and its value in an open one.
pub(super) async fn open_end(
    settings: &Snapshot,
    planner: &Planner,
    columns: &DFSchema,
) -> Result<(Expr, ScalarValue)> {
    let (_, field) = find_field(columns.fields(), &settings.names.valid_to)
        .ok_or_else(|| mismatch(&settings.names.valid_to))?;
    Ok((ident(field.name()), no_end(settings, planner, field).await?))
}

/// NULL counts as open too, for versions from before `dbt_valid_to_current` was set.
pub(super) fn is_open(valid_to: Expr, no_end: &ScalarValue) -> Expr {
    let unset = valid_to.clone().is_null();
    if no_end.is_null() {
        unset
    } else {
        unset.or(valid_to.eq(lit(no_end.clone())))
    }
}

async fn no_end(settings: &Snapshot, planner: &Planner, time: &Field) -> Result<ScalarValue> {
    match &settings.valid_to_current {
        Some(text) => {
            planner
                .value("dbt_valid_to_current", text, |value| stored_as(value, time))
                .await
        }
        None => Ok(ScalarValue::try_new_null(time.data_type())?),
    }
}

fn taken_name(name: &str) -> Error {
    Error::Config(format!(
        "the snapshot's query selects {name}, which the snapshot adds itself; rename it in the query, or set snapshot_meta_column_names"
    ))
}

fn mismatch(lacking: &str) -> Error {
    Error::SchemaChange(format!(
        "the stored table lacks the snapshot columns {lacking}; set snapshot_meta_column_names and hard_deletes as they were \
         when it was built, or give the snapshot another name"
    ))
}

/// The least [`TIME`] of `rows`, as a literal that prunes.
pub(super) async fn earliest(planner: &Planner, rows: &LogicalPlan) -> Result<Expr> {
    let least =
        LogicalPlanBuilder::new(rows.clone()).aggregate(Vec::<Expr>::new(), [min(ident(TIME))])?;
    Ok(lit(ScalarValue::try_from_array(
        planner.collect(least.build()?).await?.column(0),
        0,
    )?))
}
