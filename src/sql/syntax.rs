//! Rewrites of single expressions into forms that DataFusion's planner takes, and helpers to build
//! syntax.

use std::mem;
use std::ops::ControlFlow;

use datafusion::common::{DataFusionError, Result};
use datafusion::sql::sqlparser::ast::{
    AccessExpr, BinaryOperator, CastKind, DataType, ExactNumberInfo, Expr, Function, FunctionArg,
    FunctionArgExpr, FunctionArgumentList, FunctionArguments, Ident, ObjectName, ObjectNamePart,
    Spanned, TableFactor, Value,
};

use super::functions::calendar::Unit;
use super::{errors, types};

const RANKS: [&str; 4] = ["dense_rank", "ntile", "rank", "row_number"];

/// Rewrites what must change before the names inside `expr` are bound.
pub(super) fn before_names(expr: &mut Expr) {
    match expr {
        Expr::Function(function) => {
            for part in &mut function.name.0 {
                if let ObjectNamePart::Identifier(name) = part {
                    name.value.make_ascii_lowercase();
                    name.quote_style = None;
                }
            }

            quote_unit(function);
        }
        // In `t.s.items[1].id`, the words before the bracket are a name and those after are fields.
        Expr::CompoundFieldAccess { root, access_chain } => {
            if let Expr::Identifier(first) = &**root {
                let mut name = vec![first.clone()];
                while let Some(AccessExpr::Dot(Expr::Identifier(next))) = access_chain.first() {
                    name.push(next.clone());
                    access_chain.remove(0);
                }
                **root = Expr::CompoundIdentifier(name);
            }
            for access in access_chain {
                if let AccessExpr::Dot(Expr::Identifier(field)) = access {
                    *access = AccessExpr::Dot(text(&field.value));
                }
            }
        }
        _ => {}
    }
}

/// Rewrites `expr` once its parts are done.
pub(super) fn after_names(expr: &mut Expr) -> Result<()> {
    *expr = match mem::replace(expr, Expr::value(Value::Null)) {
        Expr::Cast {
            kind,
            expr,
            data_type,
            format: None,
            array: false,
        } => {
            let lenient = matches!(kind, CastKind::TryCast | CastKind::SafeCast);
            cast(if lenient { "try_cast" } else { "cast" }, *expr, data_type)?
        }
        Expr::TypedString(typed) => cast("cast", Expr::Value(typed.value), typed.data_type)?,
        Expr::Value(value) => match &value.value {
            Value::Number(digits, _) if digits.contains(['e', 'E']) => {
                let double = DataType::Double(ExactNumberInfo::None);
                cast("cast", text(&digits.replace('_', "")), double)?
            }
            _ => Expr::Value(value),
        },
        // DataFusion's ranks are unsigned, so `rank - 2` would overflow.
        Expr::Function(rank)
            if rank.over.is_some() && RANKS.contains(&rank.name.to_string().as_str()) =>
        {
            cast("cast", Expr::Function(rank), DataType::BigInt(None))?
        }
        Expr::AtTimeZone {
            timestamp,
            time_zone,
        } => call("timezone", [*time_zone, *timestamp]),
        // `interval (n) day` is n times one day.
        Expr::Interval(mut interval)
            if interval.leading_field.is_some() && !matches!(*interval.value, Expr::Value(_)) =>
        {
            let count = mem::replace(&mut *interval.value, text("1"));
            binary(count, BinaryOperator::Multiply, Expr::Interval(interval))
        }
        other => other,
    };
    Ok(())
}

/// A call of the macro `cast`. The NULL carries the type. The text tells `x::date` from `x`, which
/// DataFusion would give one name and so could not aggregate side by side.
fn cast(function: &str, value: Expr, data_type: DataType) -> Result<Expr> {
    types::to_arrow(&data_type).map_err(|error| errors::at(value.span(), error.message()))?;
    let label = text(&data_type.to_string());
    let null = Expr::Cast {
        kind: CastKind::Cast,
        expr: Box::new(Expr::value(Value::Null)),
        data_type,
        format: None,
        array: false,
    };
    Ok(call(function, [value, null, label]))
}

/// Turns the bare `day` of `dateadd(day, 1, d)` into text.
fn quote_unit(function: &mut Function) {
    let name = function.name.to_string();
    if matches!(name.as_str(), "dateadd" | "datediff" | "date_diff")
        && let FunctionArguments::List(list) = &mut function.args
        && let [FunctionArg::Unnamed(FunctionArgExpr::Expr(first)), _, _] = &mut list.args[..]
        && let Expr::Identifier(word) = first
        && Unit::parse(&word.value).is_ok()
    {
        *first = text(&word.value);
    }
}

/// sqlparser reads `from unnest(list)` as a call of a table function.
pub(super) fn recognize_unnest(table: &mut TableFactor) {
    if let TableFactor::Table {
        name,
        alias,
        args: Some(call),
        with_ordinality,
        ..
    } = table
        && name.to_string().eq_ignore_ascii_case("unnest")
        && let [FunctionArg::Unnamed(FunctionArgExpr::Expr(list))] = &call.args[..]
    {
        *table = TableFactor::UNNEST {
            array_exprs: vec![list.clone()],
            alias: alias.take(),
            with_offset: false,
            with_offset_alias: None,
            with_ordinality: *with_ordinality,
        };
    }
}

pub(super) fn parts(name: &ObjectName) -> Vec<Ident> {
    name.0
        .iter()
        .filter_map(|part| part.as_ident().cloned())
        .collect()
}

/// A name that is taken letter for letter.
pub(super) fn exact(name: &str) -> Ident {
    Ident::with_quote('"', name)
}

pub(super) fn text(value: &str) -> Expr {
    Expr::value(Value::SingleQuotedString(value.to_owned()))
}

/// The number by which `ORDER BY` and `GROUP BY` know the output at `index`.
pub(super) fn position(index: usize) -> Expr {
    Expr::value(Value::Number((index + 1).to_string(), false))
}

pub(super) fn binary(left: Expr, op: BinaryOperator, right: Expr) -> Expr {
    Expr::BinaryOp {
        left: Box::new(left),
        op,
        right: Box::new(right),
    }
}

pub(super) fn call(name: &str, args: impl IntoIterator<Item = Expr>) -> Expr {
    let args = args
        .into_iter()
        .map(|arg| FunctionArg::Unnamed(FunctionArgExpr::Expr(arg)));
    Expr::Function(Function {
        name: ObjectName::from(vec![Ident::new(name)]),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(FunctionArgumentList {
            duplicate_treatment: None,
            args: args.collect(),
            clauses: Vec::new(),
        }),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    })
}

/// A result in the form that sqlparser's visitors return.
pub(super) fn flow(result: Result<()>) -> ControlFlow<DataFusionError> {
    result.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

/// The reverse of [`flow`].
pub(super) fn outcome(flow: ControlFlow<DataFusionError>) -> Result<()> {
    flow.break_value().map_or(Ok(()), Err)
}
