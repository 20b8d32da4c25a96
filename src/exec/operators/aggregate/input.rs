//! Reads an `AggregateExec`: what it computes, and from which expressions over its input.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{Column, Literal};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::aggregates::{
    AggregateExec, AggregateInputMode, PhysicalGroupBy, evaluate_group_by,
};
use itertools::Itertools;

use super::accumulator::{Kind, without_widening};
use super::partial::{GroupingSet, roll_up};
use super::table::{Aggregation, Call, RAW, STATES};
use crate::exec::operators::columns::batch_of;

pub(super) struct Input {
    pub aggregation: Arc<Aggregation>,
    pub sets: Vec<GroupingSet>,
    pub layout: usize,
    /// Each column of that layout, with the position of a filter on the rows for which it is computed.
    columns: Vec<(PhysicalExprRef, Option<usize>)>,
}

impl Input {
    /// That of `node`, whose results are to have the columns `output`. `None` if we cannot run it.
    pub fn of(node: &AggregateExec, output: SchemaRef) -> Result<Option<Self>> {
        let (group_by, schema) = (node.group_expr(), node.input().schema());
        let is_raw = node.mode().input_mode() == AggregateInputMode::Raw;
        let mut sets = grouping_sets(group_by)?;
        let id = (sets[0].id.clone()).map(|id| Arc::new(Literal::new(id)) as PhysicalExprRef);
        let keys = group_by.input_exprs().into_iter().chain(id);
        let mut columns = keys.map(|key| (key, None)).collect_vec();
        let (keys, mut states, mut calls) = (columns.len(), Vec::new(), Vec::new());
        let mut position = |column: (PhysicalExprRef, Option<usize>)| {
            let known = columns[keys..].iter().position(|it| *it == column);
            keys + known
                .filter(|_| !is_volatile(&column.0))
                .unwrap_or_else(|| {
                    columns.push(column);
                    columns.len() - keys - 1
                })
        };
        for (function, filter) in node.aggr_expr().iter().zip(node.filter_expr()) {
            let Some(kind) = Kind::of(function)? else {
                return Ok(None);
            };
            let first = keys + states.len();
            states.extend(function.state_fields()?);
            let mut call = Call {
                function: function.clone(),
                kind,
                args: Vec::new(),
                filter: None,
                states: first..keys + states.len(),
            };
            if is_raw {
                call.filter = filter.clone().map(|filter| position((filter, None)));
                let sort_keys = function.order_bys().iter().map(|key| key.expr.clone());
                for mut arg in function.expressions().into_iter().chain(sort_keys) {
                    if let Kind::Sum = call.kind {
                        arg = without_widening(arg, &schema)?;
                    }
                    // With no GROUP BY, DataFusion computes an argument only where the filter holds.
                    let is_guarded = group_by.is_true_no_grouping() && !arg.children().is_empty();
                    (call.args).push(position((arg, call.filter.filter(|_| is_guarded))));
                }
            } else {
                for at in call.states.clone() {
                    position((Arc::new(Column::new(schema.field(at).name(), at)), None));
                }
            }
            calls.push(call);
        }
        let types = columns.iter().map(|(expr, _)| expr.data_type(&schema));
        let types: Vec<_> = types.try_collect()?;
        if (types.iter()).any(|it| matches!(it, DataType::Dictionary(..))) {
            return Ok(None);
        }
        let state_types = states.iter().map(|it: &FieldRef| it.data_type());
        let mut schemas = vec![schema_of(types[..keys].iter().chain(state_types))];
        schemas.extend(is_raw.then(|| schema_of(types.iter())));
        let aggregation = Aggregation {
            keys,
            calls,
            schemas,
            output,
        };
        roll_up(&mut sets, &aggregation);
        for (expr, _) in &mut columns {
            *expr = crate::sql::compile(expr)?;
        }
        Ok(Some(Self {
            aggregation: Arc::new(aggregation),
            layout: if is_raw { RAW } else { STATES },
            sets,
            columns,
        }))
    }

    pub fn evaluate(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let mut columns: Vec<ArrayRef> = Vec::with_capacity(self.columns.len());
        for (expr, filter) in &self.columns {
            let values = match filter {
                Some(at) => expr.evaluate_selection(batch, columns[*at].as_boolean())?,
                None => expr.evaluate(batch)?,
            };
            columns.push(values.into_array(batch.num_rows())?);
        }
        let schema = &self.aggregation.schemas[self.layout];
        batch_of(schema, columns, batch.num_rows())
    }
}

fn schema_of<'a>(types: impl Iterator<Item = &'a DataType>) -> SchemaRef {
    let field = |(at, it): (usize, &DataType)| Field::new(format!("c{at}"), it.clone(), true);
    Arc::new(Schema::new(types.enumerate().map(field).collect_vec()))
}

fn grouping_sets(group_by: &PhysicalGroupBy) -> Result<Vec<GroupingSet>> {
    let keys = 0..group_by.expr().len();
    let set = |keys: Vec<usize>, id| GroupingSet {
        keys,
        id,
        source: None,
    };
    if group_by.is_single() {
        return Ok(vec![set(keys.collect(), None)]);
    }
    // DataFusion tells each set's id for a row whose keys are all NULL.
    let (nulls, sets) = (group_by.null_expr().to_vec(), group_by.groups());
    let of_nulls = PhysicalGroupBy::new(nulls.clone(), nulls, sets.to_vec(), true);
    let row = batch_of(&Arc::new(Schema::empty()), Vec::new(), 1)?;
    let rows = evaluate_group_by(&of_nulls, &row)?;
    let sets = sets.iter().zip(rows).map(|(lacks, row)| {
        let id = ScalarValue::try_from_array(&row[keys.end], 0)?;
        Ok(set(
            keys.clone().filter(|it| !lacks[*it]).collect(),
            Some(id),
        ))
    });
    sets.collect()
}
