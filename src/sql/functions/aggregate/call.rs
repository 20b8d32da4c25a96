//! One call of an aggregate or window function, with its clauses.

use datafusion::common::{DFSchema, internal_err};
use datafusion::functions_aggregate::array_agg::array_agg_udaf;
use datafusion::logical_expr::WindowFrameBound::CurrentRow;
use datafusion::logical_expr::expr::{
    AggregateFunction, NullTreatment, Sort, WindowFunction, WindowFunctionParams,
};
use datafusion::logical_expr::{
    AggregateUDF, WindowFrame, WindowFrameUnits, WindowFunctionDefinition,
};

use super::{OrderedList, reduce};
use crate::sql::functions::compare::{has_several_forms, sort_key};
use crate::sql::functions::prelude::*;

#[derive(Clone)]
pub(in crate::sql) struct Call {
    pub(super) name: &'static str,
    pub args: Vec<Typed>,
    pub(super) distinct: bool,
    pub(super) filter: Option<Expr>,
    pub(super) order_by: Vec<Sort>,
    pub(super) ignore_nulls: bool,
    pub(super) over: Option<Over>,
    pub(super) has_empty_frame: bool,
}

#[derive(Clone)]
pub(super) struct Over {
    partition_by: Vec<Expr>,
    order_by: Vec<Sort>,
    frame: WindowFrame,
}

impl Call {
    pub(super) fn parse(name: &'static str, expr: Expr, schema: &DFSchema) -> Result<Self> {
        let mut call = Self {
            name,
            args: Vec::new(),
            distinct: false,
            filter: None,
            order_by: Vec::new(),
            ignore_nulls: false,
            over: None,
            has_empty_frame: false,
        };
        let (args, filter, nulls) = match expr {
            Expr::AggregateFunction(AggregateFunction { params, .. }) => {
                for mut sort in params.order_by {
                    sort.expr = sort_key(Typed::new(sort.expr, schema)?);
                    call.order_by.push(sort);
                }
                call.distinct = params.distinct;
                (params.args, params.filter, params.null_treatment)
            }
            Expr::WindowFunction(window) => {
                let params = window.params;
                call.distinct = params.distinct;
                call.over = Some(Over {
                    partition_by: params.partition_by,
                    order_by: params.order_by,
                    frame: params.window_frame,
                });
                (params.args, params.filter, params.null_treatment)
            }
            other => return internal_err!("{other} is not an aggregate"),
        };
        for arg in args {
            let arg = Typed::new(arg, schema)?;
            let plain = arg.value_type().clone();
            call.args.push(arg.cast(&plain));
        }
        if let Some(filter) = filter {
            call.filter = Some(convert(Typed::new(*filter, schema)?, &DataType::Boolean));
        }
        call.ignore_nulls = nulls == Some(NullTreatment::IgnoreNulls);
        if let Some(over) = &mut call.over
            && super::frame::is_empty(&over.frame)
        {
            // DataFusion refuses such a frame, so the call gets one row that it does not see.
            over.frame = WindowFrame::new_bounds(WindowFrameUnits::Rows, CurrentRow, CurrentRow);
            (call.filter, call.has_empty_frame) = (Some(lit(false)), true);
        }
        Ok(call)
    }

    /// The arguments of a function that takes `N`.
    pub(super) fn take<const N: usize>(&self) -> Result<[Typed; N]> {
        take(self.args.clone(), self.name)
    }

    /// An argument as the type `to`, if DuckDB casts it implicitly.
    pub(super) fn expect(&self, arg: Typed, to: &DataType) -> Result<Typed> {
        Ok(Typed::of(implicit(arg, to, self.name)?, to.clone()))
    }

    /// The call over only those of its rows in which `value` is not NULL.
    pub(super) fn without_nulls(mut self, value: &Typed) -> Self {
        let known = value.expr.clone().is_not_null();
        self.filter = Some(match self.filter {
            Some(filter) => filter.and(known),
            None => known,
        });
        self
    }

    /// Whether it is `DISTINCT` in a way that DataFusion gets wrong or refuses: over values with
    /// several forms, or ordered by more than `value` itself.
    pub(super) fn needs_own_distinct(&self, value: &Expr) -> bool {
        let read = value.column_refs();
        let mut keys = self.order_by.iter().map(|sort| &sort.expr);
        let is_ordered_otherwise = keys.clone().any(|key| key != value)
            && keys.all(|key| key.column_refs().is_subset(&read));
        self.distinct && (is_ordered_otherwise || self.any_argument(has_several_forms))
    }

    fn any_argument(&self, test: fn(&DataType) -> bool) -> bool {
        self.args.iter().any(|arg| test(&arg.data_type))
    }

    /// Whether an order is given for all of the call's rows, on which the rounding of floats depends.
    pub(super) fn has_order(&self) -> bool {
        let is_ordered_whole = |over: &Over| {
            !over.order_by.is_empty()
                && over.frame.start_bound.is_unbounded()
                && over.frame.end_bound.is_unbounded()
        };
        !self.order_by.is_empty() || self.over.as_ref().is_some_and(is_ordered_whole)
    }

    /// The call with all its rows, for a function to which repeated values make no difference.
    pub(super) fn with_repeats(mut self) -> Self {
        self.distinct = false;
        self
    }

    /// DataFusion's `function` over the call's rows in any order. In a moving window it must be able
    /// to retract rows with no rounding error.
    pub(super) fn exact(&self, function: Arc<AggregateUDF>, args: Vec<Expr>) -> Expr {
        self.ordered(function, args, Vec::new())
    }

    /// Like [`Self::exact`], for a function that has to start afresh in each frame of a moving window,
    /// and that takes floats in the call's order.
    pub(super) fn apply(&self, function: Arc<AggregateUDF>, args: Vec<Typed>) -> Result<Expr> {
        let starts_afresh = match &self.over {
            Some(over) => self.distinct || !over.frame.is_ever_expanding(),
            None => {
                (self.has_order() && args.iter().any(|arg| arg.data_type.is_floating()))
                    || (self.distinct && self.any_argument(has_several_forms))
            }
        };
        if starts_afresh {
            return reduce::per_frame(self, function, args);
        }
        Ok(self.exact(function, args.into_iter().map(|arg| arg.expr).collect()))
    }

    /// Whether the call is over frames that reach to the end of their partition, however long it is.
    pub(super) fn is_open_ended(&self) -> bool {
        self.over
            .as_ref()
            .is_some_and(|over| over.frame.end_bound.is_unbounded())
    }

    pub(super) fn ordered(
        &self,
        function: Arc<AggregateUDF>,
        args: Vec<Expr>,
        order: Vec<Sort>,
    ) -> Expr {
        // DataFusion panics on a key that comes twice.
        let order = order
            .into_iter()
            .unique_by(|sort| sort.expr.clone())
            .collect();
        let filter = self.filter.clone().map(Box::new);
        match &self.over {
            Some(over) => {
                let (args, filter) = super::frame::without_filter(&function, args, filter);
                let mut window = over.call(function.into(), args);
                (window.params.filter, window.params.distinct) = (filter, self.distinct);
                window.into()
            }
            None => Expr::AggregateFunction(AggregateFunction::new_udf(
                function,
                args,
                self.distinct,
                filter,
                order,
                None,
            )),
        }
    }

    /// The list of `value` over the call's rows, in its order and with NULLs. It is NULL for no rows.
    pub fn collect(&self, value: Expr) -> Expr {
        let function = match self.order_by.is_empty() || self.over.is_some() {
            true => array_agg_udaf(),
            false => Arc::new(OrderedList::default().into()),
        };
        self.ordered(function, vec![value], self.order_by.clone())
    }

    /// A window function that is not an aggregate, over the call's window.
    pub(super) fn window(
        &self,
        function: WindowFunctionDefinition,
        args: Vec<Expr>,
    ) -> Result<Expr> {
        let Some(over) = &self.over else {
            return plan_err!("{} needs an OVER clause", self.name);
        };
        if self.distinct || (self.filter.is_some() && !self.has_empty_frame) {
            return plan_err!("{} takes neither DISTINCT nor FILTER", self.name);
        }
        let mut window = over.call(function, args);
        window.params.null_treatment = self.ignore_nulls.then_some(NullTreatment::IgnoreNulls);
        Ok(window.into())
    }
}

impl Over {
    pub fn call(&self, fun: WindowFunctionDefinition, args: Vec<Expr>) -> WindowFunction {
        let params = WindowFunctionParams {
            args,
            partition_by: self.partition_by.clone(),
            order_by: self.order_by.clone(),
            window_frame: self.frame.clone(),
            filter: None,
            null_treatment: None,
            distinct: false,
        };
        WindowFunction { fun, params }
    }
}
