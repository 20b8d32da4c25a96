//! A function over arrays whose arguments a macro has already cast.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::interval_arithmetic::Interval;
use datafusion::logical_expr::preimage::PreimageResult;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use super::id::FunctionId;
use super::rows::{self, Cell, Nulls, Row, TextBuffer};
use super::{Typed, any_arguments};

pub(super) type Run = dyn Fn(&[ColumnarValue]) -> Result<ColumnarValue> + Send + Sync;
/// For the type of the one argument and a result, the half-open range of arguments that give it.
type Preimage = dyn Fn(&DataType, &ScalarValue) -> Option<Interval> + Send + Sync;

/// When a function fails. [`fallible`](crate::sql::fallible) says what follows from it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fails {
    Never,
    /// On an overflow or the like, or it is not known.
    Rarely,
    /// On values that a query may rule out beside it, such as `''` or zero.
    Commonly,
}

/// Two kernels with the same name and result type must be the same function.
pub(crate) struct Kernel {
    name: String,
    returns: DataType,
    run: Arc<Run>,
    preimage: Option<Arc<Preimage>>,
    pub id: FunctionId,
    pub fails: Fails,
    /// Whether it is known to give NULL where any argument is NULL.
    pub is_strict: bool,
}

impl Kernel {
    pub fn new(
        name: impl Into<String>,
        returns: DataType,
        run: impl Fn(&[ColumnarValue]) -> Result<ColumnarValue> + Send + Sync + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            returns,
            run: Arc::new(run),
            preimage: None,
            id: FunctionId::Other,
            fails: Fails::Rarely,
            is_strict: false,
        }
    }

    /// A kernel that gets its constant arguments as arrays too.
    pub fn over_arrays(
        name: impl Into<String>,
        returns: DataType,
        run: impl Fn(&[ArrayRef]) -> Result<ArrayRef> + Send + Sync + 'static,
    ) -> Self {
        Self::new(name, returns, move |args| {
            let result = run(&ColumnarValue::values_to_arrays(args)?)?;
            if args
                .iter()
                .all(|arg| matches!(arg, ColumnarValue::Scalar(_)))
            {
                return Ok(ScalarValue::try_from_array(&result, 0)?.into());
            }
            Ok(result.into())
        })
    }

    /// A function of one row, which gives NULL where any argument is NULL.
    pub fn rows(
        name: impl Into<String>,
        returns: DataType,
        run: impl for<'a> Fn(&Row<'a>) -> Result<Cell<'a>> + Send + Sync + 'static,
    ) -> Self {
        Self::writing(name, returns, Nulls::Propagate, move |row, _| run(row))
    }

    /// A function of one row that sees NULL arguments too.
    pub fn rows_with_nulls(
        name: impl Into<String>,
        returns: DataType,
        run: impl for<'a> Fn(&Row<'a>) -> Result<Cell<'a>> + Send + Sync + 'static,
    ) -> Self {
        Self::writing(name, returns, Nulls::Pass, move |row, _| run(row))
    }

    /// A function of one row that writes text, and gives NULL where any argument is NULL.
    pub fn text(
        name: impl Into<String>,
        run: impl Fn(&Row, &mut TextBuffer) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::writing(
            name,
            DataType::Utf8View,
            Nulls::Propagate,
            move |row, out| run(row, out).map(|()| Cell::Written),
        )
    }

    /// A function of one row that may write its result.
    pub(super) fn writing(
        name: impl Into<String>,
        returns: DataType,
        nulls: Nulls,
        run: impl for<'a> Fn(&Row<'a>, &mut TextBuffer) -> Result<Cell<'a>> + Send + Sync + 'static,
    ) -> Self {
        let to = returns.clone();
        let kernel = Self::new(name, returns, move |args| {
            rows::write_each(args, &to, nulls, |row, out| run(row, out))
        });
        Self {
            is_strict: nulls == Nulls::Propagate,
            ..kernel
        }
    }

    /// Lets the optimizer turn `f(column) > constant` into `column >= constant`, which prunes.
    pub fn with_preimage(
        self,
        preimage: impl Fn(&DataType, &ScalarValue) -> Option<Interval> + Send + Sync + 'static,
    ) -> Self {
        Self {
            preimage: Some(Arc::new(preimage)),
            ..self
        }
    }

    /// Offers each batch to `fast` first, which gets the kernel itself too. It gives the same result, or `None`.
    pub(super) fn with_fast_path(
        self,
        fast: impl Fn(&[ColumnarValue], &Run) -> Option<ArrayRef> + Send + Sync + 'static,
    ) -> Self {
        let general = Arc::clone(&self.run);
        let run = move |args: &[ColumnarValue]| match fast(args, &*general) {
            Some(result) => Ok(result.into()),
            None => general(args),
        };
        Self {
            run: Arc::new(run),
            ..self
        }
    }

    pub fn with_id(self, id: FunctionId) -> Self {
        Self { id, ..self }
    }

    /// Says whether it [commonly fails](Fails::Commonly).
    pub fn with_may_fail(self, may_fail: bool) -> Self {
        let fails = if may_fail {
            Fails::Commonly
        } else {
            self.fails
        };
        Self { fails, ..self }
    }

    pub fn infallible(self) -> Self {
        Self {
            fails: Fails::Never,
            ..self
        }
    }

    pub fn strict(self) -> Self {
        Self {
            is_strict: true,
            ..self
        }
    }

    pub fn called_by(expr: &Expr) -> Option<&Self> {
        match expr {
            Expr::ScalarFunction(call) => call.func.inner().downcast_ref(),
            _ => None,
        }
    }

    /// A call with `args` cast to the types of its `parameters`. See [`super::bind`].
    pub(super) fn bind(
        self,
        args: Vec<Typed>,
        usage: &str,
        parameters: &[DataType],
        optional: usize,
    ) -> Result<Expr> {
        Ok(self.call(super::bind(args, usage, parameters, optional)?))
    }

    pub fn call(self, args: impl Into<Vec<Expr>>) -> Expr {
        ScalarUDF::from(self).call(args.into())
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} -> {}", self.name, self.returns)
    }
}

impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name && self.returns == other.returns
    }
}

impl Eq for Kernel {}

impl Hash for Kernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        // DataFusion merges calls whose names and hashes agree.
        (&self.name, &self.returns).hash(state);
    }
}

impl ScalarUDFImpl for Kernel {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        static ANY: LazyLock<Signature> = LazyLock::new(|| any_arguments(Volatility::Immutable));
        &ANY
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.returns.clone())
    }

    /// The default has no type, on which DataFusion's own functions fail to work out their order.
    fn evaluate_bounds(&self, _: &[&Interval]) -> Result<Interval> {
        Interval::make_unbounded(&self.returns)
            .or_else(|_| Interval::make_unbounded(&DataType::Null))
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        (self.run)(&args.args)
    }

    fn preimage(
        &self,
        args: &[Expr],
        result: &Expr,
        info: &SimplifyContext,
    ) -> Result<PreimageResult> {
        if let (Some(preimage), [arg], Some(result)) = (&self.preimage, args, result.as_literal())
            && let Some(range) = preimage(&info.get_data_type(arg)?, result)
        {
            return Ok(PreimageResult::Range {
                expr: arg.clone(),
                interval: Box::new(range),
            });
        }
        Ok(PreimageResult::None)
    }
}
