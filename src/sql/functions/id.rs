//! Which function a call is of, for code that reasons about plans.

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::{Expr, Operator};

use super::json::{Extraction, PathSyntax};
use super::kernel::Kernel;
use super::time::Unit;

/// A function that some analysis knows. A kernel carries its own; its name is only for display and equality.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum FunctionId {
    /// `+`, `-`, `*`, `/` or `%` of numbers, or a date and a number of days.
    Arithmetic(Operator),
    Cast(DataType),
    TryCast(DataType),
    /// `date_trunc` of a timestamp to a constant unit.
    Truncate(Unit),
    /// DataFusion's `date_trunc`, from a caller's `DataFrame`.
    BuiltInTruncate,
    /// `year(x)` and the like.
    Extract(Unit),
    AtTimeZone,
    /// Encodes a join's keys so that NULL matches NULL.
    RowKey,
    /// Any that gives only values of its first argument, such as `lag`, `nullif` or `list_extract`.
    FirstArgument,
    /// Reads this field of a struct.
    Field(String),
    /// Reads something from a JSON document at a path.
    JsonExtract(Extraction, PathSyntax),
    StructPack,
    ListValue,
    /// Gives UUIDs as text.
    ToUuid,
    /// DataFusion's `uuid()`.
    RandomUuid,
    Coalesce,
    Greatest,
    Least,
    Count,
    Sum,
    Min,
    Max,
    RowNumber,
    /// `rank` or `dense_rank`.
    Rank,
    Other,
}

impl FunctionId {
    /// The function that `expr` calls, or `Other` if it is not a call.
    pub fn of(expr: &Expr) -> &Self {
        let name = match expr {
            _ if let Some(kernel) = Kernel::called_by(expr) => return &kernel.id,
            Expr::ScalarFunction(call) => call.name(),
            Expr::AggregateFunction(call) => call.func.name(),
            Expr::WindowFunction(call) => call.fun.name(),
            _ => return &Self::Other,
        };
        Self::of_built_in(name)
    }

    /// DataFusion's functions have no identity but their name in its registry.
    pub(in crate::sql) fn of_built_in(name: &str) -> &'static Self {
        match name {
            "array_agg" | "first_value" | "lag" | "last_value" | "lead" | "nth_value"
            | "nullif" => &Self::FirstArgument,
            "coalesce" | "nvl" => &Self::Coalesce,
            "count" => &Self::Count,
            "date_trunc" => &Self::BuiltInTruncate,
            "greatest" => &Self::Greatest,
            "least" => &Self::Least,
            "max" => &Self::Max,
            "min" => &Self::Min,
            "rank" | "dense_rank" => &Self::Rank,
            "row_number" => &Self::RowNumber,
            "sum" => &Self::Sum,
            "uuid" => &Self::RandomUuid,
            _ => &Self::Other,
        }
    }

    /// Whether a later time never gives an earlier result.
    pub fn keeps_order(&self) -> bool {
        match self {
            Self::Cast(to) | Self::TryCast(to) => {
                matches!(to, DataType::Date32 | DataType::Timestamp(..))
            }
            Self::Truncate(_) | Self::BuiltInTruncate | Self::AtTimeZone => true,
            _ => false,
        }
    }

    /// Those of `args` whose values it passes on unchanged, alone or in a list.
    pub(in crate::sql) fn passed_on<'a>(&self, args: &'a [Expr]) -> Option<&'a [Expr]> {
        match self {
            Self::FirstArgument | Self::Min | Self::Max => args.get(..1),
            Self::Coalesce | Self::Greatest | Self::Least | Self::ListValue => Some(args),
            _ => None,
        }
    }
}
