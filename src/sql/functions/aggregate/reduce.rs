//! Aggregates written as a function of all the values of a group or a window frame at once.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::LazyLock;

use datafusion::arrow::array::new_empty_array;
use datafusion::arrow::compute::filter;
use datafusion::arrow::datatypes::{Field, FieldRef, Schema};
use datafusion::functions::core;
use datafusion::logical_expr::function::{PartitionEvaluatorArgs, WindowUDFFieldArgs};
use datafusion::logical_expr::{
    AggregateUDF, PartitionEvaluator, Signature, Volatility, WindowUDF, WindowUDFImpl,
};
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use datafusion::physical_expr::expressions::col;

use super::Call;
use super::call::Over;
use crate::sql::functions::any_arguments;
use crate::sql::functions::compare::comparator;
use crate::sql::functions::list::arrays::pick;
use crate::sql::functions::prelude::*;

/// Gets a column for each argument, with at least one row.
type Reduce = dyn Fn(&[ArrayRef]) -> Result<ScalarValue> + Send + Sync;

/// The result of `function` for the call's rows, or NULL if there are none. Two reductions with the
/// same `name` and type must be the same function.
pub(super) fn reduce(
    call: &Call,
    name: String,
    returns: DataType,
    mut args: Vec<Expr>,
    function: Box<Reduce>,
) -> Result<Expr> {
    if call.distinct && args.len() > 1 {
        return unsupported_err!("{} with DISTINCT is not supported", call.name);
    }
    if let Some(over) = &call.over {
        return Ok(over_frames(call, over, name, returns, args, function));
    }
    let (paired, nothing) = (args.len() > 1, ScalarValue::try_from(&returns)?);
    let (to, thins) = (returns.clone(), call.needs_own_distinct(&args[0]));
    let (name, call) = match thins {
        true => (format!("{name}_distinct"), &call.clone().with_repeats()),
        false => (name, call),
    };
    let kernel = Kernel::over_arrays(name, returns, move |args| {
        let results = args[0].as_list::<i32>().iter().map(|group| match group {
            Some(group) if group.is_empty() => Ok(nothing.clone()),
            Some(group) if paired => function(group.as_struct().columns()),
            Some(group) if thins => function(&[distinct(&group)?]),
            Some(group) => function(&[group]),
            None => Ok(nothing.clone()),
        });
        match results.collect::<Result<Vec<_>>>()? {
            results if results.is_empty() => Ok(new_empty_array(&to)),
            results => ScalarValue::iter_to_array(results),
        }
    });
    let value = if paired {
        core::r#struct().call(args)
    } else {
        args.remove(0)
    };
    Ok(kernel.call([call.collect(value)]))
}

/// [`reduce`] for a function of one column, without its NULLs.
pub(super) fn reduce_values(
    call: Call,
    name: impl Into<String>,
    returns: DataType,
    value: Typed,
    function: impl Fn(&ArrayRef) -> Result<ScalarValue> + Send + Sync + 'static,
) -> Result<Expr> {
    let function = Box::new(move |columns: &[ArrayRef]| function(&columns[0]));
    let call = call.without_nulls(&value);
    reduce(&call, name.into(), returns, vec![value.expr], function)
}

/// DataFusion's `function`, started anew for each frame.
pub(super) fn per_frame(
    call: &Call,
    function: Arc<AggregateUDF>,
    args: Vec<Typed>,
) -> Result<Expr> {
    let fields = args.iter().enumerate();
    let fields = fields.map(|(at, arg)| Field::new(format!("c{at}"), arg.data_type.clone(), true));
    let schema = Arc::new(Schema::new(fields.collect_vec()));
    let columns = schema
        .fields()
        .iter()
        .map(|field| col(field.name(), &schema));
    let columns = columns.collect::<Result<Vec<_>>>()?;
    let name = function.name().to_owned();
    let builder = AggregateExprBuilder::new(function, columns);
    let aggregate = builder.schema(schema).alias(name.as_str()).build()?;
    let returns = aggregate.field().data_type().clone();
    let args = args.into_iter().map(|arg| arg.expr).collect();
    let function = Box::new(move |columns: &[ArrayRef]| {
        let mut accumulator = aggregate.create_accumulator()?;
        accumulator.update_batch(columns)?;
        accumulator.evaluate()
    });
    reduce(call, name, returns, args, function)
}

/// For each distinct value, in ascending order, its first row and its number of rows.
pub(super) fn value_counts(values: &ArrayRef) -> Result<Vec<(usize, usize)>> {
    let compare = comparator(values, values)?;
    let rows = (0..values.len())
        .sorted_by(|a, b| compare(*a, *b))
        .collect_vec();
    let runs = rows.chunk_by(|a, b| compare(*a, *b).is_eq());
    Ok(runs.map(|run| (run[0], run.len())).collect())
}

fn distinct(values: &ArrayRef) -> Result<ArrayRef> {
    let firsts = value_counts(values)?.into_iter().map(|(row, _)| row);
    pick(values, firsts.sorted())
}

fn over_frames(
    call: &Call,
    over: &Over,
    name: String,
    returns: DataType,
    mut args: Vec<Expr>,
    function: Box<Reduce>,
) -> Expr {
    let frames = Frames {
        name: if call.distinct {
            format!("{name}_distinct")
        } else {
            name
        },
        returns,
        arity: args.len(),
        filtered: call.filter.is_some(),
        distinct: call.distinct,
        function: function.into(),
        last: None,
    };
    args.extend(call.filter.clone());
    over.call(Arc::new(WindowUDF::from(frames)).into(), args)
        .into()
}

/// A window function that reduces each frame, and its own evaluator for one partition.
#[derive(Clone)]
pub(crate) struct Frames {
    name: String,
    returns: DataType,
    arity: usize,
    /// Whether the condition of a `FILTER` follows the arguments.
    filtered: bool,
    distinct: bool,
    function: Arc<Reduce>,
    /// Peers share a frame, and so do all rows of a window without an order.
    last: Option<(Range<usize>, ScalarValue)>,
}

impl fmt::Debug for Frames {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} -> {}", self.name, self.returns)
    }
}

impl PartialEq for Frames {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, &self.returns, self.arity) == (&other.name, &other.returns, other.arity)
    }
}

impl Eq for Frames {}

impl Hash for Frames {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.name, &self.returns, self.arity).hash(state);
    }
}

impl WindowUDFImpl for Frames {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        static ANY: LazyLock<Signature> = LazyLock::new(|| any_arguments(Volatility::Immutable));
        &ANY
    }

    fn partition_evaluator(
        &self,
        _: PartitionEvaluatorArgs,
    ) -> Result<Box<dyn PartitionEvaluator>> {
        Ok(Box::new(self.clone()))
    }

    fn field(&self, args: WindowUDFFieldArgs) -> Result<FieldRef> {
        Ok(Field::new(args.name(), self.returns.clone(), true).into())
    }
}

impl PartitionEvaluator for Frames {
    fn uses_window_frame(&self) -> bool {
        true
    }

    fn evaluate(&mut self, values: &[ArrayRef], range: &Range<usize>) -> Result<ScalarValue> {
        if let Some((frame, result)) = &self.last
            && frame == range
        {
            return Ok(result.clone());
        }
        let framed = |values: &ArrayRef| values.slice(range.start.min(values.len()), range.len());
        let mut columns = values.iter().take(self.arity).map(framed).collect_vec();
        if let Some(kept) = values.get(self.arity).filter(|_| self.filtered).map(framed) {
            for column in &mut columns {
                *column = filter(column, kept.as_boolean())?;
            }
        }
        if let ([column], true) = (&mut columns[..], self.distinct) {
            *column = distinct(column)?;
        }
        let result = match columns.iter().any(|column| column.is_empty()) {
            true => ScalarValue::try_from(&self.returns)?,
            false => (self.function)(&columns)?,
        };
        self.last = Some((range.clone(), result.clone()));
        Ok(result)
    }
}
