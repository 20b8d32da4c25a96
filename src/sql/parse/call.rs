//! Calls: their arguments, their clauses, their windows, and those with words between arguments.

use datafusion::sql::sqlparser::ast::{
    CastKind, DuplicateTreatment, Expr, Function, FunctionArg, FunctionArgExpr,
    FunctionArgOperator, FunctionArgumentClause, FunctionArgumentList, FunctionArguments, Ident,
    NullTreatment, ObjectName, OrderByExpr, OrderByOptions, Query, SelectItem, SetExpr,
    TableFactor, WindowFrame, WindowFrameBound, WindowFrameUnits, WindowSpec, WindowType,
};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::operator::Precedence;
use super::{Parsed, Reader};
use crate::sql::functions::list::lambda;
use crate::sql::syntax::{self, Star, call, number, text};

impl Reader<'_, '_> {
    /// A call, from its name on.
    pub(super) fn call(&mut self) -> Parsed<Expr> {
        let word = self.word(0).map(str::to_lowercase).unwrap_or_default();
        let name = self.label()?;
        let mut expr = match word.as_str() {
            "cast" => self.bracketed(|reader| reader.cast(CastKind::Cast)),
            "try_cast" | "safe_cast" => self.bracketed(|reader| reader.cast(CastKind::TryCast)),
            "exists" => self.bracketed(Self::query).map(|subquery| Expr::Exists {
                subquery,
                negated: false,
            }),
            "array" if self.at_subquery() => self.bracketed(Self::query).map(rows_as_list),
            "extract" => self.bracketed(Self::extract),
            "overlay" => self.bracketed(Self::overlay),
            "position" => self.bracketed(Self::position),
            "struct" => self.bracketed(Self::fields),
            "substring" => self.bracketed(Self::substring),
            "trim" => self.bracketed(Self::trim),
            _ => return self.arguments(name, None),
        }?;
        syntax::set_call_span(&mut expr, name.span);
        Ok(expr)
    }

    fn cast(&mut self, kind: CastKind) -> Parsed<Expr> {
        let value = self.expr()?;
        self.expect("as")?;
        Ok(syntax::cast(kind, value, self.data_type()?))
    }

    fn extract(&mut self) -> Parsed<Expr> {
        let part = self.label()?.value.to_lowercase();
        self.expect("from")?;
        Ok(call("date_part", [text(&part), self.expr()?]))
    }

    /// A call of `name` with `args`, and whatever follows a comma.
    fn with_rest(&mut self, name: &str, mut args: Vec<Expr>) -> Parsed<Expr> {
        if self.eat_token(Token::Comma) {
            args.extend(self.list(Self::expr)?);
        }
        Ok(call(name, args))
    }

    fn overlay(&mut self) -> Parsed<Expr> {
        let mut args = vec![self.expr()?];
        for word in ["placing", "from", "for"] {
            args.extend(self.after(word, Self::expr)?);
        }
        self.with_rest("overlay", args)
    }

    fn position(&mut self) -> Parsed<Expr> {
        let needle = self.subexpr(Precedence::Membership)?;
        self.expect("in")?;
        Ok(call("strpos", [self.expr()?, needle]))
    }

    /// BigQuery's `struct(1 as a)`.
    fn fields(&mut self) -> Parsed<Expr> {
        let fields = self.list(|reader| {
            let value = reader.expr()?;
            let own = syntax::name_parts(&value).and_then(|parts| parts.last().cloned());
            match reader.after("as", Self::label)?.or(own) {
                Some(name) => Ok([text(&name.value), value]),
                None => reader.expected("AS and the field's name"),
            }
        })?;
        Ok(call("struct_pack", fields.into_iter().flatten()))
    }

    fn substring(&mut self) -> Parsed<Expr> {
        let mut args = vec![self.expr()?];
        let early_count = self.after("for", Self::expr)?;
        let start = self.after("from", Self::expr)?;
        let count = self.after("for", Self::expr)?.or(early_count);
        args.extend(start.or_else(|| count.is_some().then(|| number(1))));
        args.extend(count);
        self.with_rest("substring", args)
    }

    fn trim(&mut self) -> Parsed<Expr> {
        let function = if self.eat("leading") {
            "ltrim"
        } else if self.eat("trailing") {
            "rtrim"
        } else {
            self.eat("both");
            "trim"
        };
        self.eat("from");
        let mut args = vec![self.expr()?];
        if self.eat("from") {
            args.insert(0, self.expr()?);
        }
        self.with_rest(function, args)
    }

    /// A call, from its bracket on. The `receiver` of `x.f(y)` is its first argument.
    pub(super) fn arguments(&mut self, name: Ident, receiver: Option<Expr>) -> Parsed<Expr> {
        let name = Ident::with_span(name.span, name.value.to_ascii_lowercase());
        self.expect_token(Token::LParen)?;
        let distinct = !self.eat("all") && self.eat("distinct");
        let mut args = Vec::from_iter(receiver.map(syntax::argument));
        while !self.at_end_of_list() {
            args.push(self.argument(&name.value, args.len())?);
            if !self.eat_token(Token::Comma) {
                break;
            }
        }
        let mut nulls = self.null_treatment();
        let mut order = self.after("order by", Self::sort_keys)?;
        nulls = nulls.or(self.null_treatment());
        self.expect_token(Token::RParen)?;
        if order.is_none() && self.eat("within group") {
            order = self.bracketed(|reader| reader.after("order by", Self::sort_keys))?;
        }
        let mut filter = None;
        if *self.token(1) == Token::LParen && self.eat("filter") {
            filter = Some(Box::new(self.bracketed(|reader| {
                reader.eat("where");
                reader.expr()
            })?));
        }
        // With no window after them, the words belong to a call around this one.
        if self.is(2, "over") {
            nulls = nulls.or(self.null_treatment());
        }
        if let ("count", false, [FunctionArg::Unnamed(FunctionArgExpr::Expr(only))]) =
            (name.value.as_str(), distinct, &args[..])
            && Star::of(only).is_some()
        {
            args.clear();
        }
        Ok(Expr::Function(Function {
            name: ObjectName::from(vec![name]),
            uses_odbc_syntax: false,
            parameters: FunctionArguments::None,
            args: FunctionArguments::List(FunctionArgumentList {
                duplicate_treatment: distinct.then_some(DuplicateTreatment::Distinct),
                args,
                clauses: Vec::from_iter(order.map(FunctionArgumentClause::OrderBy)),
            }),
            filter,
            null_treatment: nulls,
            over: self.after("over", Self::over)?,
            within_group: Vec::new(),
        }))
    }

    pub(super) fn argument(&mut self, function: &str, index: usize) -> Parsed<FunctionArg> {
        if matches!(self.token(1), Token::Assignment | Token::RArrow) {
            let name = self.label()?;
            self.skip(1);
            return Ok(FunctionArg::Named {
                name,
                arg: FunctionArgExpr::Expr(self.expr()?),
                operator: FunctionArgOperator::Assignment,
            });
        }
        let names = if self.is(0, "lambda") && self.is_name(1) {
            self.skip(1);
            let names = self.list(Self::name)?;
            self.expect_token(Token::Colon)?;
            names
        } else if self.at_arrow()
            // Anywhere else, the arrow reads JSON.
            && (function == "columns" || (index > 0 && lambda::named(function).is_some()))
        {
            let names = self.one_or_more(Self::name)?;
            self.skip(1);
            names
        } else {
            return self.expr().map(syntax::argument);
        };
        Ok(syntax::argument(syntax::lambda(names, self.expr()?)))
    }

    /// Whether `x ->` or `(x, y) ->` comes next.
    fn at_arrow(&self) -> bool {
        if *self.token(0) != Token::LParen {
            return self.is_name(0) && *self.token(1) == Token::Arrow;
        }
        let mut end = 1;
        while matches!(self.token(end), Token::Word(_) | Token::Comma) {
            end += 1;
        }
        *self.token(end) == Token::RParen && *self.token(end + 1) == Token::Arrow
    }

    fn null_treatment(&mut self) -> Option<NullTreatment> {
        if self.eat("ignore nulls") {
            return Some(NullTreatment::IgnoreNulls);
        }
        self.eat("respect nulls")
            .then_some(NullTreatment::RespectNulls)
    }

    pub(super) fn sort_keys(&mut self) -> Parsed<Vec<OrderByExpr>> {
        self.list(|reader| Ok(syntax::sort_key(reader.expr()?, reader.direction())))
    }

    pub(super) fn direction(&mut self) -> OrderByOptions {
        let asc = self.parser.parse_asc_desc();
        let nulls_first = if self.eat("nulls first") {
            Some(true)
        } else {
            self.eat("nulls last").then_some(false)
        };
        OrderByOptions { asc, nulls_first }
    }

    fn over(&mut self) -> Parsed<WindowType> {
        match self.token(0) {
            Token::LParen => self.window().map(WindowType::WindowSpec),
            _ => self.name().map(WindowType::NamedWindow),
        }
    }

    pub(super) fn window(&mut self) -> Parsed<WindowSpec> {
        self.bracketed(|reader| {
            let has_base = reader.is_name(0) && !reader.is(0, "groups partition range rows");
            let window_name = has_base.then(|| reader.name()).transpose()?;
            let partition_by = reader.after("partition by", |reader| reader.list(Self::expr))?;
            let order_by = reader.after("order by", Self::sort_keys)?;
            Ok(WindowSpec {
                window_name,
                partition_by: partition_by.unwrap_or_default(),
                order_by: order_by.unwrap_or_default(),
                window_frame: reader.frame()?,
            })
        })
    }

    fn frame(&mut self) -> Parsed<Option<WindowFrame>> {
        let units = if self.eat("rows") {
            WindowFrameUnits::Rows
        } else if self.eat("range") {
            WindowFrameUnits::Range
        } else if self.eat("groups") {
            WindowFrameUnits::Groups
        } else {
            return Ok(None);
        };
        let has_end = self.eat("between");
        let start_bound = self.frame_bound()?;
        let mut end_bound = None;
        if has_end {
            self.expect("and")?;
            end_bound = Some(self.frame_bound()?);
        }
        if !self.eat("exclude no others") && self.is(0, "exclude") {
            return self.refuse("EXCLUDE in a window's frame", "");
        }
        Ok(Some(WindowFrame {
            units,
            start_bound,
            end_bound,
        }))
    }

    fn frame_bound(&mut self) -> Parsed<WindowFrameBound> {
        if self.eat("current row") {
            return Ok(WindowFrameBound::CurrentRow);
        }
        let distance = (!self.eat("unbounded")).then(|| self.expr().map(Box::new));
        let distance = distance.transpose()?;
        if self.eat("preceding") {
            return Ok(WindowFrameBound::Preceding(distance));
        }
        self.expect("following")?;
        Ok(WindowFrameBound::Following(distance))
    }
}

/// `ARRAY(query)` is `(select coalesce(list(item), []) from (query) items(item))`.
fn rows_as_list(subquery: Box<Query>) -> Expr {
    let item = Ident::new("item");
    let list = call("list", [Expr::Identifier(item.clone())]);
    let value = call("coalesce", [list, call("list_value", [])]);
    let items = TableFactor::Derived {
        lateral: false,
        subquery,
        alias: Some(syntax::table_alias(Ident::new("items"), vec![item])),
        sample: None,
    };
    let select = syntax::select(vec![SelectItem::UnnamedExpr(value)], Some(items));
    Expr::Subquery(syntax::query(SetExpr::Select(select)))
}
