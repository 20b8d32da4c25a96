//! The names of columns that have no alias. DuckDB prints the expression in its own way, which is
//! followed for the forms that a later query might refer to.

use datafusion::common::Result;
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, CastKind, Expr as Sql, FunctionArguments, Ident, UnaryOperator,
};
use itertools::Itertools;

use super::Planner;
use crate::sql::{parse, syntax, types};

impl Planner<'_> {
    /// A column keeps its stored spelling, and a field its written one.
    pub(super) fn default_name(&self, sql: &Sql) -> Result<String> {
        if let Sql::Nested(inner) = sql {
            return self.default_name(inner);
        }
        if let (Some("columns"), Some(column)) = (syntax::called(sql), &self.scope.expanding) {
            return Ok(column.name.clone());
        }
        let Some(parts) = syntax::name_parts(sql) else {
            return Ok(label(sql));
        };
        let (column, length) = self.lookup(parts)?;
        let field = parts[length..].last();
        Ok(field.map_or(column.name, |field| field.value.clone()))
    }
}

pub(super) fn label(sql: &Sql) -> String {
    match (syntax::called(sql), &syntax::arguments(sql)[..]) {
        (Some("__field"), [owner, name]) if let Some(name) = syntax::as_text(name) => {
            return format!("({}).{name}", label(owner));
        }
        (Some("array_extract"), [list, index]) => {
            return format!("{}[{}]", label(list), label(index));
        }
        _ => {}
    }
    match sql {
        Sql::Identifier(name) => quoted(name),
        Sql::CompoundIdentifier(parts) => parts.iter().map(quoted).join("."),
        Sql::Nested(inner) => label(inner),
        Sql::IsNull(value) => format!("({} IS NULL)", label(value)),
        Sql::IsNotNull(value) => format!("({} IS NOT NULL)", label(value)),
        Sql::UnaryOp { op, expr } => match (op, &**expr) {
            (UnaryOperator::Not, _) => format!("(NOT {})", label(expr)),
            (_, Sql::Value(_)) => sql.to_string(),
            _ => format!("({op}({}))", label(expr)),
        },
        Sql::BinaryOp { left, op, right } => match op {
            BinaryOperator::NotEq => format!("({} != {})", label(left), label(right)),
            _ => format!("({} {op} {})", label(left), label(right)),
        },
        Sql::Cast {
            kind,
            expr,
            data_type,
            ..
        } if let Ok(to) = types::to_arrow(data_type) => {
            let is_try = *kind == CastKind::TryCast;
            let lenient = if is_try { "TRY_" } else { "" };
            format!("{lenient}CAST({} AS {})", label(expr), types::name(&to))
        }
        Sql::Function(function)
            if let FunctionArguments::List(list) = &function.args
                && (list.clauses.is_empty() && function.over.is_none())
                && (function.filter.is_none()
                    && syntax::arguments(sql).len() == list.args.len()) =>
        {
            let args = syntax::arguments(sql).into_iter().map(label).join(", ");
            match (syntax::function_name(function), &list.duplicate_treatment) {
                ("count", _) if args.is_empty() => "count_star()".to_owned(),
                ("coalesce", _) => format!("COALESCE({args})"),
                (name, Some(_)) => format!("{name}(DISTINCT {args})"),
                (name, None) => format!("{name}({args})"),
            }
        }
        _ => sql.to_string(),
    }
}

fn quoted(name: &Ident) -> String {
    let word = &name.value;
    let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        && !word.starts_with(|c: char| c.is_ascii_digit());
    if is_plain && !parse::is_reserved(word) {
        return word.clone();
    }
    syntax::exact(word).to_string()
}
