//! Binds the names in an expression, and rewrites what DataFusion's planner would read otherwise.

use datafusion::common::{Result, plan_err};
use datafusion::sql::sqlparser::ast::helpers::attached_token::AttachedToken;
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, CaseWhen, CastKind, DataType, ExactNumberInfo, Expr as Sql, Ident,
    UnaryOperator, Value,
};

use super::Planner;
use super::call::{deferred, is_volatile};
use super::scope::{Column, Scope};
use super::subquery::{SubqueryKind, is_subquery};
use crate::sql::errors::unsupported_err;
use crate::sql::names::same;
use crate::sql::syntax::{self, binary, call, not_if, text};
use crate::sql::{depth, errors, size, types};

/// Calls that need no brackets.
const CLOCKS: [&str; 5] = [
    "current_date",
    "current_time",
    "current_timestamp",
    "localtime",
    "localtimestamp",
];

impl Planner<'_> {
    pub(super) fn bind(&mut self, sql: Sql) -> Result<Sql> {
        let mut bound = self.bind_node(sql);
        if let Ok(bound) = &mut bound {
            self.coerce_uuids(bound);
        }
        bound
    }

    fn bind_node(&mut self, sql: Sql) -> Result<Sql> {
        match sql {
            Sql::Identifier(name) => self.name(&[name]),
            Sql::CompoundIdentifier(parts) => self.name(&parts),
            Sql::Nested(inner) => self.bind(*inner),
            Sql::Function(function) => self.call(function),
            Sql::Value(value) => match &value.value {
                Value::Number(digits, _) => {
                    let digits = digits.replace('_', "");
                    match number_type(&digits).map_err(|error| errors::locate(error, value.span))? {
                        Some(data_type) => cast("cast", text(&digits), data_type),
                        None => Ok(Sql::Value(value)),
                    }
                }
                _ => Ok(Sql::Value(value)),
            },
            Sql::Cast {
                kind,
                expr,
                data_type,
                ..
            } => {
                let lenient = matches!(kind, CastKind::TryCast | CastKind::SafeCast);
                if lenient && types::has_length(&data_type) {
                    return unsupported_err!(
                        "TRY_CAST to {data_type} is not supported; cast to a list"
                    );
                }
                let function = if lenient { "try_cast" } else { "cast" };
                cast(function, self.bind(*expr)?, data_type)
            }
            Sql::UnaryOp { op, expr } => Ok(unary(op, self.bind(*expr)?)),
            Sql::Lambda(lambda) => {
                let names = lambda.params.iter().map(|parameter| &parameter.name.value);
                let outside = self.scope.lambda_parameters.len();
                self.scope.lambda_parameters.extend(names.clone().cloned());
                let names = names.map(|name| syntax::exact(name)).collect();
                let body = self.bind(*lambda.body)?;
                self.scope.lambda_parameters.truncate(outside);
                Ok(syntax::lambda(names, body))
            }
            Sql::InList { list, negated, .. } if list.is_empty() => {
                Ok(Sql::value(Value::Boolean(negated)))
            }
            Sql::Subquery(query) => self.subquery(&query, SubqueryKind::Value, None),
            Sql::Exists { subquery, negated } => {
                let test = self.subquery(&subquery, SubqueryKind::Exists, None)?;
                Ok(not_if(negated, test))
            }
            Sql::InSubquery {
                expr,
                subquery,
                negated,
            } => {
                let test = self.any(*expr, BinaryOperator::Eq, Sql::Subquery(subquery))?;
                Ok(not_if(negated, test))
            }
            Sql::AnyOp {
                left,
                compare_op,
                right,
                ..
            } => self.any(*left, compare_op, *right),
            Sql::AllOp {
                left,
                compare_op,
                right,
            } => Ok(not_if(
                true,
                self.any(*left, opposite(&compare_op), *right)?,
            )),
            mut other => {
                for part in syntax::children(&mut other) {
                    *part = self.bind(syntax::take(part))?;
                }
                Ok(other)
            }
        }
    }

    /// `value op ANY (among)`, over a query's rows or a list's items.
    fn any(&mut self, value: Sql, op: BinaryOperator, mut among: Sql) -> Result<Sql> {
        if op == BinaryOperator::Eq
            && let Sql::Nested(list) = &mut among
            && syntax::called(list) == Some("list_value")
            && syntax::children(list).len() > 1
        {
            let list = syntax::children(list).into_iter().map(syntax::take);
            return self.bind(Sql::InList {
                expr: Box::new(value),
                list: list.collect(),
                negated: false,
            });
        }
        let value = self.bind(value)?;
        if let Sql::Subquery(query) = &among {
            return self.subquery(query, SubqueryKind::Any(op), Some(value));
        }
        let item = syntax::exact("#item");
        let mut test = binary(value, op, Sql::Identifier(item.clone()));
        self.coerce_uuids(&mut test);
        let each = [
            deferred(self.bind(among)?),
            syntax::lambda(vec![item], test),
        ];
        let mut tests = call("list_transform", each);
        if depth::is_too_large(&mut tests, size::MAX_GROWTH) {
            return plan_err!("this ANY or ALL is too large; compute its two sides in a subquery");
        }
        let (yes, no) = (Value::Boolean(true), Value::Boolean(false));
        let found = call("list_contains", [tests.clone(), Sql::value(yes.clone())]);
        let known = call("list_count", [tests.clone()]);
        let unknown = binary(known, BinaryOperator::Lt, call("len", [tests]));
        let when = |condition, result| CaseWhen {
            condition,
            result: Sql::value(result),
        };
        Ok(Sql::Case {
            case_token: AttachedToken::empty(),
            end_token: AttachedToken::empty(),
            operand: None,
            conditions: vec![when(found, yes), when(unknown, Value::Null)],
            else_result: Some(Box::new(Sql::value(no))),
        })
    }

    fn name(&self, parts: &[Ident]) -> Result<Sql> {
        let (Column { mut value, .. }, length) = self.lookup(parts)?;
        // Later errors point to where the user wrote the name.
        if let (Sql::CompoundIdentifier(bound), Some(written)) = (&mut value, parts.first()) {
            bound.iter_mut().for_each(|part| part.span = written.span);
        }
        let fields = parts[length..].iter();
        Ok(fields.fold(value, |owner, name| field(owner, &name.value)))
    }

    /// What `parts` starts with, and how many parts name it. The rest are struct fields.
    pub(super) fn lookup(&self, parts: &[Ident]) -> Result<(Column, usize)> {
        let first = parts.first().map_or("", |part| &part.value);
        let mut parameters = self.scope.lambda_parameters.iter();
        if let Some(parameter) = parameters.rfind(|name| same(name, first)) {
            // DuckDB takes the table's column, which few would mean.
            if let Ok(Some((column, 2))) = self.scope.column(parts) {
                let message = format!(
                    "{first}.{} may be a table's column or the lambda's field; rename the parameter",
                    column.name
                );
                return Err(errors::at(parts[0].span, message));
            }
            return Ok((Column::new(&[], parameter), 1));
        }
        let scopes = || [&self.scope].into_iter().chain(self.outer.iter().rev());
        for scope in scopes() {
            if let Some(found) = lookup_in(scope, parts)? {
                return Ok(found);
            }
        }
        // A name may say more of a table than `FROM` does: `main.t.x` after `FROM t`.
        if scopes().all(|scope| scope.source(parts.get(..1).unwrap_or_default()).is_none()) {
            for skipped in (1..=2).filter(|skipped| skipped + 2 <= parts.len()) {
                for scope in scopes() {
                    if let Some((column, length @ 2..)) = scope.column(&parts[skipped..])? {
                        return Ok((column.clone(), skipped + length));
                    }
                }
            }
        }
        // `alias.x` is the alias, even if there is a column `x`.
        if let [prefix, name, ..] = parts
            && let Some(index) = self
                .scope
                .alias(name)
                .filter(|_| same(&prefix.value, "alias"))
        {
            return reuse(&self.scope.outputs[index], name).map(|column| (column, 2));
        }
        match CLOCKS.iter().find(|name| same(name, first)) {
            Some(name) => {
                let (name, value) = (name.to_string(), call(name, []));
                Ok((Column { name, value }, 1))
            }
            // The arguments of a table function have no tables of their own.
            None => {
                let mut with_tables = scopes().filter(|scope| !scope.sources.is_empty());
                Err(with_tables.next().unwrap_or(&self.scope).unknown(parts))
            }
        }
    }
}

/// A column comes first, then an alias of the select list, then a table as a struct.
fn lookup_in(scope: &Scope, parts: &[Ident]) -> Result<Option<(Column, usize)>> {
    let Some(first) = parts.first() else {
        return Ok(None);
    };
    let alias = scope.alias(first).map(|index| &scope.outputs[index]);
    // After grouping, a column that is not a key is gone, and its name means the alias.
    let is_gone = |column: &Column| {
        let keys = scope.groups.as_ref().filter(|_| !scope.in_aggregate);
        keys.is_some_and(|keys| !keys.contains(&column.value))
    };
    match (scope.column(parts), alias) {
        (Ok(Some((column, 1))), Some(alias)) if is_gone(column) => {
            Ok(Some((reuse(alias, first)?, 1)))
        }
        (Ok(Some((column, length))), _) => Ok(Some((column.clone(), length))),
        (_, Some(alias)) => Ok(Some((reuse(alias, first)?, 1))),
        (Err(error), None) => Err(error),
        (Ok(None), None) if parts.len() > 1 => Ok(None),
        (Ok(None), None) => Ok(scope.source(parts).map(|source| {
            let columns = source.columns.iter();
            let fields = columns.flat_map(|column| [text(&column.name), column.value.clone()]);
            let (name, value) = (first.value.clone(), call("struct_pack", fields));
            (Column { name, value }, 1)
        })),
    }
}

/// A copy of the expression that an alias names.
fn reuse(alias: &Column, written: &Ident) -> Result<Column> {
    let mut copy = alias.clone();
    let problem = if syntax::contains(&mut copy.value, &is_volatile) {
        "it would have another value each time"
    } else if depth::is_too_large(&mut copy.value, depth::MAX_REUSED_PARTS) {
        "its expression has grown too large"
    } else {
        return Ok(copy);
    };
    let message = format!("the alias {written} cannot be reused, as {problem}; use a subquery");
    Err(errors::at(written.span, message))
}

pub(super) fn field(owner: Sql, name: &str) -> Sql {
    call("__field", [owner, text(name)])
}

/// A call of the macro `cast`. The NULL carries the type, and the text its spelling.
pub(super) fn cast(function: &str, mut value: Sql, data_type: DataType) -> Result<Sql> {
    if let Err(error) = types::to_arrow(&data_type) {
        return Err(errors::locate(error, syntax::span_of(&mut value)));
    }
    let label = text(&data_type.to_string());
    let null = syntax::cast(CastKind::Cast, Sql::value(Value::Null), data_type);
    Ok(call(function, [value, null, label]))
}

/// The type of a number whose spelling decides it. Each digit of a decimal counts, so `.25` has two,
/// `0.25` three and `00.25` four.
fn number_type(digits: &str) -> Result<Option<DataType>> {
    let double = Some(DataType::Double(ExactNumberInfo::None));
    if digits.contains(['e', 'E']) {
        return Ok(double);
    }
    let Some((whole, fraction)) = digits.split_once('.') else {
        return match digits.trim_start_matches('0').len() {
            ..=38 => Ok(None),
            _ => {
                unsupported_err!(
                    "an integer of more than 38 digits is not supported; add e0 for a DOUBLE"
                )
            }
        };
    };
    let (precision, scale) = (whole.len() + fraction.len(), fraction.len());
    let is_usual = scale > 0 && (whole == "0" || whole.starts_with(|digit: char| digit != '0'));
    let size = ExactNumberInfo::PrecisionAndScale(precision as u64, scale as i64);
    Ok(match precision {
        39.. => double,
        _ => (!is_usual).then_some(DataType::Decimal(size)),
    })
}

fn unary(op: UnaryOperator, value: Sql) -> Sql {
    let is_number = matches!(&value, Sql::Value(value) if matches!(value.value, Value::Number(..)));
    match op {
        UnaryOperator::Plus => value,
        UnaryOperator::Not if !is_subquery(&value) => call("__not", [value]),
        UnaryOperator::Minus if !is_number => call("negate", [value]),
        UnaryOperator::BitwiseNot => call("__bit_not", [value]),
        UnaryOperator::PGAbs => call("abs", [value]),
        op => Sql::UnaryOp {
            op,
            expr: Box::new(value),
        },
    }
}

fn opposite(comparison: &BinaryOperator) -> BinaryOperator {
    use BinaryOperator::{Eq, Gt, GtEq, Lt, LtEq, NotEq};
    match comparison {
        Eq => NotEq,
        Lt => GtEq,
        LtEq => Gt,
        Gt => LtEq,
        GtEq => Lt,
        _ => Eq,
    }
}
