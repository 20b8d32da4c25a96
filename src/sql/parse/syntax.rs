//! Building and walking sqlparser's trees.

use std::mem;
use std::ops::ControlFlow;

use datafusion::common::{DataFusionError, Result};
use datafusion::sql::sqlparser::ast::helpers::attached_token::AttachedToken;
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, CastKind, DataType, Expr, Function, FunctionArg, FunctionArgExpr,
    FunctionArgumentClause, FunctionArgumentList, FunctionArguments, GroupByExpr, Ident,
    LambdaFunction, LambdaFunctionParameter, LambdaSyntax, ObjectName, ObjectNamePart,
    OneOrManyWithParens, OrderByExpr, OrderByOptions, Query, Select, SelectFlavor, SelectItem,
    SelectItemQualifiedWildcardKind, SetExpr, TableAlias, TableAliasColumnDef, TableFactor,
    TableWithJoins, UnaryOperator, Value, WildcardAdditionalOptions, WindowType,
};
use datafusion::sql::sqlparser::tokenizer::Span;

/// `t.* EXCLUDE (a)`. Within an expression it is held by a call.
pub struct Star {
    pub table: Vec<Ident>,
    pub options: WildcardAdditionalOptions,
}

impl Star {
    pub const CALL: &str = "*";

    pub fn of(expr: &Expr) -> Option<Self> {
        use {FunctionArg::Unnamed, FunctionArgExpr as Arg};
        match all_arguments(expr) {
            [
                Unnamed(Arg::QualifiedWildcard(table)),
                Unnamed(Arg::WildcardWithOptions(options)),
            ] => Some(Self {
                table: parts(table),
                options: options.clone(),
            }),
            _ => None,
        }
    }

    pub fn into_expr(self) -> Expr {
        let name = Ident::with_span(self.options.wildcard_token.0.span, Self::CALL);
        let args = [
            FunctionArgExpr::QualifiedWildcard(ObjectName::from(self.table)),
            FunctionArgExpr::WildcardWithOptions(self.options),
        ];
        function(name, args.map(FunctionArg::Unnamed).into())
    }

    pub fn into_item(self) -> SelectItem {
        if self.table.is_empty() {
            return SelectItem::Wildcard(self.options);
        }
        let table = SelectItemQualifiedWildcardKind::ObjectName(ObjectName::from(self.table));
        SelectItem::QualifiedWildcard(table, self.options)
    }
}

pub fn parts(name: &ObjectName) -> Vec<Ident> {
    name.0
        .iter()
        .filter_map(|part| part.as_ident().cloned())
        .collect()
}

/// The parts of `a` or `a.b.c`.
pub fn name_parts(expr: &Expr) -> Option<&[Ident]> {
    match expr {
        Expr::Identifier(name) => Some(std::slice::from_ref(name)),
        Expr::CompoundIdentifier(parts) => Some(parts),
        _ => None,
    }
}

/// A quoted name, which is matched exactly.
pub fn exact(name: &str) -> Ident {
    Ident::with_quote('"', name)
}

pub fn text(value: &str) -> Expr {
    Expr::value(Value::SingleQuotedString(value.to_owned()))
}

pub fn as_text(expr: &Expr) -> Option<&str> {
    match expr {
        Expr::Value(value) if let Value::SingleQuotedString(text) = &value.value => Some(text),
        _ => None,
    }
}

pub fn number(value: usize) -> Expr {
    Expr::value(Value::Number(value.to_string(), false))
}

pub fn as_number(expr: &Expr) -> Option<usize> {
    match expr {
        Expr::Value(value) if let Value::Number(digits, _) = &value.value => {
            digits.replace('_', "").parse().ok()
        }
        _ => None,
    }
}

/// Moves `expr` out, and leaves NULL.
pub fn take(expr: &mut Expr) -> Expr {
    mem::replace(expr, Expr::value(Value::Null))
}

pub fn binary(left: Expr, op: BinaryOperator, right: Expr) -> Expr {
    Expr::BinaryOp {
        left: Box::new(left),
        op,
        right: Box::new(right),
    }
}

pub fn and(left: Expr, right: Expr) -> Expr {
    binary(left, BinaryOperator::And, right)
}

pub fn not_if(negated: bool, expr: Expr) -> Expr {
    if !negated {
        return expr;
    }
    Expr::UnaryOp {
        op: UnaryOperator::Not,
        expr: Box::new(expr),
    }
}

pub fn cast(kind: CastKind, value: Expr, data_type: DataType) -> Expr {
    Expr::Cast {
        kind,
        expr: Box::new(value),
        data_type,
        format: None,
        array: false,
    }
}

pub fn lambda(names: Vec<Ident>, body: Expr) -> Expr {
    let parameters = names.into_iter().map(|name| LambdaFunctionParameter {
        name,
        data_type: None,
    });
    Expr::Lambda(LambdaFunction {
        params: OneOrManyWithParens::Many(parameters.collect()),
        body: Box::new(body),
        syntax: LambdaSyntax::Arrow,
    })
}

pub fn argument(value: Expr) -> FunctionArg {
    FunctionArg::Unnamed(FunctionArgExpr::Expr(value))
}

pub fn call(name: &str, args: impl IntoIterator<Item = Expr>) -> Expr {
    function(Ident::new(name), args.into_iter().map(argument).collect())
}

fn function(name: Ident, args: Vec<FunctionArg>) -> Expr {
    Expr::Function(Function {
        name: ObjectName::from(vec![name]),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(FunctionArgumentList {
            duplicate_treatment: None,
            args,
            clauses: Vec::new(),
        }),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    })
}

/// Says where in the text a generated call stands.
pub fn set_call_span(expr: &mut Expr, span: Span) {
    if let Expr::Function(function) = expr
        && let Some(ObjectNamePart::Identifier(name)) = function.name.0.last_mut()
    {
        name.span = span;
    }
}

pub fn function_name(function: &Function) -> &str {
    let name = function.name.0.last().and_then(ObjectNamePart::as_ident);
    name.map_or("", |name| &name.value)
}

/// The name of the function that `expr` calls.
pub fn called(expr: &Expr) -> Option<&str> {
    match expr {
        Expr::Function(function) => Some(function_name(function)),
        _ => None,
    }
}

fn all_arguments(expr: &Expr) -> &[FunctionArg] {
    match expr {
        Expr::Function(call) if let FunctionArguments::List(list) = &call.args => &list.args,
        _ => &[],
    }
}

/// The arguments of a call that have no name.
pub fn arguments(expr: &Expr) -> Vec<&Expr> {
    let unnamed = all_arguments(expr).iter().filter_map(|arg| match arg {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => Some(value),
        _ => None,
    });
    unnamed.collect()
}

/// The items of `(a, b)`, or else the one value.
pub fn row_items(expr: Expr) -> Vec<Expr> {
    match called(&expr) {
        Some("row") => arguments(&expr).into_iter().cloned().collect(),
        _ => vec![expr],
    }
}

pub fn sort_key(expr: Expr, options: OrderByOptions) -> OrderByExpr {
    OrderByExpr {
        expr,
        options,
        with_fill: None,
    }
}

pub fn table_alias(name: Ident, columns: Vec<Ident>) -> TableAlias {
    let columns = columns.into_iter().map(|name| TableAliasColumnDef {
        name,
        data_type: None,
    });
    TableAlias {
        explicit: true,
        name,
        columns: columns.collect(),
        at: None,
    }
}

pub fn select(projection: Vec<SelectItem>, table: Option<TableFactor>) -> Box<Select> {
    let from = table.map(|relation| TableWithJoins {
        relation,
        joins: Vec::new(),
    });
    Box::new(Select {
        select_token: AttachedToken::empty(),
        optimizer_hints: Vec::new(),
        distinct: None,
        select_modifiers: None,
        top: None,
        top_before_distinct: false,
        projection,
        exclude: None,
        into: None,
        from: Vec::from_iter(from),
        lateral_views: Vec::new(),
        prewhere: None,
        selection: None,
        connect_by: Vec::new(),
        group_by: GroupByExpr::Expressions(Vec::new(), Vec::new()),
        cluster_by: Vec::new(),
        distribute_by: Vec::new(),
        sort_by: Vec::new(),
        having: None,
        named_window: Vec::new(),
        qualify: None,
        window_before_qualify: true,
        value_table_mode: None,
        flavor: SelectFlavor::Standard,
    })
}

pub fn query(body: SetExpr) -> Box<Query> {
    Box::new(Query {
        with: None,
        body: Box::new(body),
        order_by: None,
        limit_clause: None,
        fetch: None,
        locks: Vec::new(),
        for_clause: None,
        settings: None,
        format_clause: None,
        pipe_operators: Vec::new(),
    })
}

/// The expressions right below `expr`, for the forms that [`parse`](crate::sql::parse) gives. Unlike
/// sqlparser's visitors, this leaves out subqueries, and lets a walk pass over a branch.
pub fn children(expr: &mut Expr) -> Vec<&mut Expr> {
    match expr {
        Expr::Nested(expr)
        | Expr::UnaryOp { expr, .. }
        | Expr::Cast { expr, .. }
        | Expr::InSubquery { expr, .. }
        | Expr::Lambda(LambdaFunction { body: expr, .. })
        | Expr::IsNull(expr)
        | Expr::IsNotNull(expr)
        | Expr::IsTrue(expr)
        | Expr::IsNotTrue(expr)
        | Expr::IsFalse(expr)
        | Expr::IsNotFalse(expr) => vec![&mut **expr],
        Expr::BinaryOp { left, right, .. }
        | Expr::AnyOp { left, right, .. }
        | Expr::AllOp { left, right, .. }
        | Expr::IsDistinctFrom(left, right)
        | Expr::IsNotDistinctFrom(left, right) => vec![&mut **left, &mut **right],
        Expr::Between {
            expr, low, high, ..
        } => vec![&mut **expr, &mut **low, &mut **high],
        Expr::InList { expr, list, .. } => [&mut **expr].into_iter().chain(list).collect(),
        Expr::Case {
            operand,
            conditions,
            else_result,
            ..
        } => {
            let mut all = Vec::from_iter(operand.as_deref_mut());
            for when in conditions {
                all.extend([&mut when.condition, &mut when.result]);
            }
            all.extend(else_result.as_deref_mut());
            all
        }
        Expr::Function(function) => parts_of_call(function),
        _ => Vec::new(),
    }
}

fn parts_of_call(function: &mut Function) -> Vec<&mut Expr> {
    let mut all = Vec::new();
    if let FunctionArguments::List(list) = &mut function.args {
        for arg in &mut list.args {
            if let FunctionArg::Unnamed(FunctionArgExpr::Expr(value))
            | FunctionArg::Named {
                arg: FunctionArgExpr::Expr(value),
                ..
            } = arg
            {
                all.push(value);
            }
        }
        for clause in &mut list.clauses {
            if let FunctionArgumentClause::OrderBy(keys) = clause {
                all.extend(keys.iter_mut().map(|key| &mut key.expr));
            }
        }
    }
    all.extend(function.filter.as_deref_mut());
    if let Some(WindowType::WindowSpec(window)) = &mut function.over {
        all.extend(&mut window.partition_by);
        all.extend(window.order_by.iter_mut().map(|key| &mut key.expr));
    }
    all
}

/// The outermost parts of `expr` that are `wanted`, from left to right.
pub fn find<'e>(expr: &'e mut Expr, wanted: &dyn Fn(&Expr) -> bool) -> Vec<&'e mut Expr> {
    let (mut found, mut pending) = (Vec::new(), vec![expr]);
    while let Some(part) = pending.pop() {
        if wanted(part) {
            found.push(part);
        } else {
            pending.extend(children(part).into_iter().rev());
        }
    }
    found
}

pub fn contains(expr: &mut Expr, wanted: &dyn Fn(&Expr) -> bool) -> bool {
    !find(expr, wanted).is_empty()
}

/// The span of the first name, call or literal in `expr` that has one.
pub fn span_of(expr: &mut Expr) -> Span {
    let own = match &*expr {
        Expr::Value(value) => Some(value.span),
        Expr::Function(function) => function.name.0[..]
            .last()
            .and_then(|part| Some(part.as_ident()?.span)),
        other => name_parts(other).and_then(|parts| Some(parts.first()?.span)),
    };
    let below = children(expr).into_iter().map(span_of);
    let mut spans = own.into_iter().chain(below);
    spans
        .find(|span| span.start.line > 0)
        .unwrap_or(Span::empty())
}

/// A result in the form that sqlparser's visitors return.
pub fn flow(result: Result<()>) -> ControlFlow<DataFusionError> {
    result.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

/// The reverse of [`flow`].
pub fn outcome(flow: ControlFlow<DataFusionError>) -> Result<()> {
    flow.break_value().map_or(Ok(()), Err)
}
