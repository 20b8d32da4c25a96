//! Operators and functions with DuckDB's meaning.
//!
//! Each is a [`Macro`]: it stands in the plan as a call until the types of its arguments are final,
//! and then expands to DataFusion's operators, or to a [`kernel`] where DataFusion has none.

/// A table of `(name, value)`, in which a value may have several names.
macro_rules! by_name {
    ($($($name:literal)|+ => $value:expr,)*) => { &[$($(($name, $value),)+)*] };
}

pub(crate) mod aggregate;
mod arithmetic;
pub(super) mod attempt;
pub(crate) mod cast;
pub(super) mod common_type;
pub(crate) mod compare;
pub(super) mod compile;
mod conditional;
pub(super) mod constant;
pub(crate) mod convert;
mod decimal;
pub(super) mod id;
pub(super) mod json;
pub(crate) mod kernel;
pub(crate) mod list;
pub(crate) mod lookup;
mod math;
mod merge;
mod named_results;
mod prelude;
pub(super) mod record;
mod rows;
mod text;
pub(super) mod time;
pub(crate) mod uuid;

use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{DFSchema, Result, ScalarValue, plan_datafusion_err, plan_err};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, TypeSignature, Volatility, lit,
};

use crate::sql::errors::unsupported_err;

/// An expression with its type.
#[derive(Clone)]
pub(super) struct Typed {
    pub expr: Expr,
    pub data_type: DataType,
}

impl Typed {
    pub fn new(expr: Expr, schema: &DFSchema) -> Result<Self> {
        Ok(Self {
            data_type: expr.get_type(schema)?,
            expr,
        })
    }

    pub fn of(expr: Expr, data_type: DataType) -> Self {
        Self { expr, data_type }
    }

    /// Cast as DuckDB casts it.
    pub fn cast(self, to: &DataType) -> Self {
        Self::of(cast::convert(self, to), to.clone())
    }

    /// The type of the values, whether or not they are dictionary-encoded.
    pub fn value_type(&self) -> &DataType {
        match &self.data_type {
            DataType::Dictionary(_, values) => values,
            other => other,
        }
    }

    fn text_literal(&self) -> Option<&str> {
        self.expr.as_literal()?.try_as_str()?
    }
}

pub(super) type Expand = fn(Vec<Typed>) -> Result<Expr>;

/// Each family's macros, by lower-case name or symbol.
const FAMILIES: &[&[(&str, Expand)]] = &[
    arithmetic::MACROS,
    cast::MACROS,
    conditional::MACROS,
    math::MACROS,
    uuid::MACROS,
    json::MACROS,
    list::MACROS,
    record::MACROS,
    text::MACROS,
    time::MACROS,
];

/// DataFusion's functions that mean what DuckDB's of the same name mean, by family.
const VERIFIED: &[&[&str]] = &[math::VERIFIED];

/// The macro with this lower-case name or symbol.
pub(crate) fn named(name: &str) -> Option<Arc<ScalarUDF>> {
    let &(name, expand) = macros().find(|(known, _)| *known == name)?;
    Some(Arc::new(Macro { name, expand }.into()))
}

fn macros() -> impl Iterator<Item = &'static (&'static str, Expand)> {
    FAMILIES.iter().copied().flatten()
}

#[derive(Debug)]
pub(super) struct Macro {
    name: &'static str,
    expand: Expand,
}

impl PartialEq for Macro {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Macro {}

impl Hash for Macro {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for Macro {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        static ANY: LazyLock<Signature> = LazyLock::new(|| any_arguments(Volatility::Stable));
        &ANY
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        plan_err!("the type of {} depends on its arguments", self.name)
    }

    /// The type of a trial expansion, over NULLs in the place of arguments that are not constant.
    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        let samples = args
            .arg_fields
            .iter()
            .zip(args.scalar_arguments)
            .map(|(field, constant)| {
                let data_type = field.data_type().clone();
                let value = constant
                    .cloned()
                    .map_or_else(|| ScalarValue::try_from(&data_type), Ok)?;
                Ok(Typed::of(lit(value), data_type))
            });
        let expanded = (self.expand)(samples.collect::<Result<_>>()?)?;
        Ok(Arc::new(Field::new(
            self.name,
            expanded.get_type(&DFSchema::empty())?,
            true,
        )))
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        unsupported_err!("{} is not supported in this place", self.name)
    }
}

/// The arguments of a macro that takes `N` of them.
fn take<const N: usize>(args: Vec<Typed>, usage: &str) -> Result<[Typed; N]> {
    let given = args.len();
    args.try_into()
        .map_err(|_| plan_datafusion_err!("{usage} takes {N} arguments, not {given}"))
}

/// The arguments of a macro as the types of its `parameters`, of which the last `optional` may be
/// left out. Only casts that DuckDB makes implicitly are made.
fn bind(
    args: Vec<Typed>,
    usage: &str,
    parameters: &[DataType],
    optional: usize,
) -> Result<Vec<Expr>> {
    let (given, most) = (args.len(), parameters.len());
    if given > most || given + optional < most {
        return plan_err!("{usage} does not take {given} arguments");
    }
    let args = args.into_iter().zip(parameters);
    args.map(|(arg, to)| cast::implicit(arg, to, usage))
        .collect()
}

fn any_arguments(volatility: Volatility) -> Signature {
    let any = vec![TypeSignature::Nullary, TypeSignature::VariadicAny];
    Signature::one_of(any, volatility)
}
