//! What a join must do, whichever of DataFusion's nodes asked for it.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, NullArray, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::{JoinSide, JoinType, NullEquality, internal_datafusion_err};
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::utils::{ColumnIndex, JoinFilter, build_join_schema};
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec};
use itertools::Itertools;

use crate::exec::operators::columns::batch_of;
use crate::sql;

/// A join whose left side is built and whose right side probes. It may have no keys.
#[derive(Clone)]
pub(super) struct JoinSpec {
    pub kind: JoinType,
    pub build_keys: Vec<PhysicalExprRef>,
    pub probe_keys: Vec<PhysicalExprRef>,
    pub nulls_match: bool,
    /// Whether it is a `not in`, which one NULL on the probe side makes unknown for every row.
    pub null_aware: bool,
    pub filter: Option<JoinFilter>,
    /// Where each column of `schema` comes from. That of no side is the mark.
    pub columns: Vec<ColumnIndex>,
    pub schema: SchemaRef,
    /// The most rows that are wanted of each partition.
    pub fetch: Option<usize>,
}

impl JoinSpec {
    pub fn of(plan: &dyn ExecutionPlan) -> Option<Self> {
        let hash = plan.downcast_ref::<HashJoinExec>();
        let (kind, filter, projection) = if let Some(join) = hash {
            (join.join_type, join.filter(), join.projection.as_deref())
        } else if let Some(join) = plan.downcast_ref::<NestedLoopJoinExec>() {
            (
                *join.join_type(),
                join.filter(),
                join.projection().as_deref(),
            )
        } else {
            plan.is::<CrossJoinExec>()
                .then_some((JoinType::Inner, None, None))?
        };
        let (build, probe) = plan
            .children()
            .iter()
            .map(|it| it.schema())
            .collect_tuple()?;
        let (_, mut columns) = build_join_schema(&build, &probe, &kind);
        if let Some(projection) = projection {
            columns = projection.iter().map(|at| columns[*at].clone()).collect();
        }
        let on = hash.map_or(&[][..], HashJoinExec::on);
        if kind == JoinType::Inner {
            copy_keys_from_probe(&mut columns, on, &build, &probe);
        }
        Some(Self {
            kind,
            build_keys: on.iter().map(|it| compiled(&it.0)).collect(),
            probe_keys: on.iter().map(|it| compiled(&it.1)).collect(),
            nulls_match: hash.is_some_and(|it| it.null_equality == NullEquality::NullEqualsNull),
            null_aware: hash.is_some_and(|it| it.null_aware),
            filter: filter.cloned(),
            columns,
            schema: plan.schema(),
            fetch: plan.fetch(),
        })
    }

    /// The join that gives the same rows from swapped inputs.
    pub fn swapped(&self) -> Self {
        let negated = |it: &ColumnIndex| ColumnIndex {
            index: it.index,
            side: it.side.negate(),
        };
        Self {
            kind: self.kind.swap(),
            build_keys: self.probe_keys.clone(),
            probe_keys: self.build_keys.clone(),
            filter: self.filter.as_ref().map(JoinFilter::swap),
            columns: self.columns.iter().map(negated).collect(),
            schema: self.schema.clone(),
            ..*self
        }
    }

    /// For a semi, anti or mark join, the side of which it matters only whether some row matches.
    pub fn subquery_side(&self) -> Option<JoinSide> {
        use JoinType::{LeftAnti, LeftMark, LeftSemi, RightAnti, RightMark, RightSemi};
        match self.kind {
            LeftSemi | LeftAnti | LeftMark => Some(JoinSide::Right),
            RightSemi | RightAnti | RightMark => Some(JoinSide::Left),
            _ => None,
        }
    }
}

fn compiled(expr: &PhysicalExprRef) -> PhysicalExprRef {
    sql::compile(expr).unwrap_or_else(|_| expr.clone())
}

/// A key of the probe side is at hand, while its equal on the build side would have to be gathered.
fn copy_keys_from_probe(
    columns: &mut [ColumnIndex],
    on: &[(PhysicalExprRef, PhysicalExprRef)],
    build: &Schema,
    probe: &Schema,
) {
    let index = |key: &PhysicalExprRef| key.downcast_ref().map(Column::index);
    for (from, to) in on.iter().filter_map(|(a, b)| index(a).zip(index(b))) {
        let data_type = build.field(from).data_type();
        let has_one_form =
            data_type.is_integer() || data_type.is_temporal() || data_type.is_string();
        if has_one_form && data_type == probe.field(to).data_type() {
            for column in columns.iter_mut() {
                if (column.side, column.index) == (JoinSide::Left, from) {
                    (column.side, column.index) = (JoinSide::Right, to);
                }
            }
        }
    }
}

/// A part of a join's filter, which is given only the columns that it reads.
#[derive(Clone)]
pub(super) struct FilterPart {
    pub expr: PhysicalExprRef,
    compiled: PhysicalExprRef,
    columns: Vec<Option<ColumnIndex>>,
    /// The filter's, with the type `Null` for the columns that are not read.
    schema: SchemaRef,
}

impl FilterPart {
    pub fn new(expr: &PhysicalExprRef, filter: &JoinFilter) -> Self {
        let mut columns = vec![None; filter.column_indices().len()];
        for column in collect_columns(expr) {
            columns[column.index()] = Some(filter.column_indices()[column.index()].clone());
        }
        let fields = filter.schema().fields().iter().zip(&columns);
        let fields = fields.map(|(field, column)| match column {
            Some(_) => field.clone(),
            None => Arc::new(Field::new(field.name(), DataType::Null, true)),
        });
        Self {
            expr: expr.clone(),
            compiled: compiled(expr),
            schema: Arc::new(Schema::new(fields.collect_vec())),
            columns,
        }
    }

    /// The side that it reads, if it reads just one.
    pub fn side(&self) -> Option<JoinSide> {
        let sides = self.columns.iter().flatten().map(|column| column.side);
        sides.dedup().exactly_one().ok()
    }

    pub fn data_type(&self) -> Result<DataType> {
        self.expr.data_type(&self.schema)
    }

    pub fn evaluate(
        &self,
        rows: usize,
        values: &dyn Fn(&ColumnIndex) -> Result<ArrayRef>,
    ) -> Result<ArrayRef> {
        let unread = || Ok(Arc::new(NullArray::new(rows)) as ArrayRef);
        let columns = self.columns.iter();
        let columns = columns.map(|column| column.as_ref().map_or_else(unread, values));
        let batch = batch_of(&self.schema, columns.try_collect()?, rows)?;
        self.compiled.evaluate(&batch)?.into_array(rows)
    }

    /// Its value in each row of the one side that it reads.
    pub fn evaluate_on(&self, side: &RecordBatch) -> Result<ArrayRef> {
        self.evaluate(side.num_rows(), &|it| Ok(side.column(it.index).clone()))
    }
}

/// The rows in which a condition is true, and not false or NULL.
pub(super) fn is_true(values: &ArrayRef) -> Result<BooleanBuffer> {
    if values.data_type().is_null() {
        return Ok(BooleanBuffer::new_unset(values.len()));
    }
    let values = (values.as_boolean_opt())
        .ok_or_else(|| internal_datafusion_err!("a join's filter gave {}", values.data_type()))?;
    Ok(match values.nulls() {
        Some(nulls) => values.values() & nulls.inner(),
        None => values.values().clone(),
    })
}
