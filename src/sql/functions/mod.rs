//! Operators and functions with DuckDB's meaning.
//!
//! Each is a [`Macro`]: it stands in the plan as a call until the types of its arguments are final,
//! and then expands to DataFusion's operators, or to a [`kernel`] where DataFusion has none.

mod arithmetic;
pub(super) mod calendar;
pub(super) mod cast;
pub(super) mod common_type;
pub(super) mod convert;
mod kernel;

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{DFSchema, Result, ScalarValue, plan_datafusion_err, plan_err};
use datafusion::functions::core;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, TypeSignature, Volatility, lit,
};

use common_type::unify;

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

type Expand = fn(Vec<Typed>) -> Result<Expr>;

const MACROS: &[(&str, Expand)] = &[
    ("+", arithmetic::add),
    ("-", arithmetic::subtract),
    ("*", arithmetic::multiply),
    ("/", arithmetic::divide),
    ("//", arithmetic::divide_whole),
    ("%", arithmetic::remainder),
    ("^", arithmetic::power),
    ("||", cast::concatenate),
    ("cast", cast::strict),
    ("try_cast", cast::lenient),
    ("coalesce", |args| Ok(core::coalesce().call(unify(args)))),
    ("greatest", |args| Ok(core::greatest().call(unify(args)))),
    ("ifnull", |args| Ok(core::coalesce().call(unify(args)))),
    ("least", |args| Ok(core::least().call(unify(args)))),
    ("nullif", |args| Ok(core::nullif().call(unify(args)))),
    ("date_add", arithmetic::add),
    ("date_diff", calendar::date_diff),
    ("date_trunc", calendar::date_trunc),
    ("dateadd", calendar::dateadd),
    ("datediff", calendar::date_diff),
    ("datetrunc", calendar::date_trunc),
    ("localtimestamp", calendar::local_timestamp),
    ("pow", arithmetic::power),
    ("power", arithmetic::power),
    ("timezone", calendar::timezone),
];

/// The macro with this lower-case name or symbol.
pub(super) fn named(name: &str) -> Option<Arc<ScalarUDF>> {
    static BY_NAME: LazyLock<HashMap<&str, Arc<ScalarUDF>>> = LazyLock::new(|| {
        let any = vec![TypeSignature::Nullary, TypeSignature::VariadicAny];
        let signature = Signature::one_of(any, Volatility::Stable);
        let macros = MACROS.iter().map(|&(name, expand)| {
            (
                name,
                Arc::new(
                    Macro {
                        name,
                        expand,
                        signature: signature.clone(),
                    }
                    .into(),
                ),
            )
        });
        macros.collect()
    });
    BY_NAME.get(name).cloned()
}

#[derive(Debug)]
pub(super) struct Macro {
    name: &'static str,
    expand: Expand,
    signature: Signature,
}

impl Macro {
    pub fn expand(&self, args: Vec<Typed>) -> Result<Expr> {
        (self.expand)(args)
    }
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
        &self.signature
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
                Ok(Typed {
                    expr: lit(value),
                    data_type,
                })
            });
        let expanded = self.expand(samples.collect::<Result<_>>()?)?;
        Ok(Arc::new(Field::new(
            self.name,
            expanded.get_type(&DFSchema::empty())?,
            true,
        )))
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        plan_err!("{} is not supported in this place", self.name)
    }
}

/// The arguments of a macro that takes `N` of them.
fn take<const N: usize>(args: Vec<Typed>, usage: &str) -> Result<[Typed; N]> {
    let given = args.len();
    args.try_into()
        .map_err(|_| plan_datafusion_err!("{usage} takes {N} arguments, not {given}"))
}
