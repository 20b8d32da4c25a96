//! Queries and their clauses.

use datafusion::sql::sqlparser::ast::helpers::attached_token::AttachedToken;
use datafusion::sql::sqlparser::ast::{
    Cte, Distinct, Expr, GroupByExpr, LimitClause, NamedWindowDefinition, NamedWindowExpr, Offset,
    OffsetRows, OrderBy, OrderByKind, Parens, Query, Select, SelectItem, SetExpr, SetOperator,
    TableFactor, Values, WildcardAdditionalOptions, With,
};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::{Parsed, Reader};
use crate::sql::size::MAX_CHAIN;
use crate::sql::syntax::{self, Star};

const STARTS: &str = "from pivot pivot_longer pivot_wider select table unpivot with";
/// What may follow a query in brackets within a larger query.
const CONTINUATIONS: &str = "except fetch intersect limit offset order union";

impl Reader<'_, '_> {
    /// Whether a query in brackets comes next, as in `((select 1) union select 2)` but not in
    /// `((select 1) + 2)`.
    pub(super) fn at_subquery(&self) -> bool {
        let opened = (0..)
            .take_while(|&n| *self.token(n) == Token::LParen)
            .count();
        let is_values = self.is(opened, "values") && *self.token(opened + 1) == Token::LParen;
        if opened == 0 || !(is_values || self.is(opened, STARTS)) {
            return false;
        }
        let (mut depth, mut unclosed, mut ahead) = (opened, opened, opened);
        while unclosed > 1 {
            match self.token(ahead) {
                Token::LParen => depth += 1,
                Token::RParen => depth -= 1,
                Token::EOF => break,
                _ => {}
            }
            ahead += 1;
            if depth < unclosed {
                unclosed = depth;
                if *self.token(ahead) != Token::RParen && !self.is(ahead, CONTINUATIONS) {
                    return false;
                }
            }
        }
        true
    }

    pub(in crate::sql) fn query(&mut self) -> Parsed<Box<Query>> {
        self.nested(|reader| {
            let with = reader.after("with", Self::with)?;
            let mut query = syntax::query(reader.unions()?);
            query.with = with;
            query.order_by = reader.after("order by", Self::order_by)?;
            query.limit_clause = reader.limit()?;
            Ok(query)
        })
    }

    fn with(&mut self) -> Parsed<With> {
        let recursive = self.eat("recursive");
        let mut cte_tables = vec![self.cte()?];
        while self.eat_token(Token::Comma) && self.is_name(0) {
            cte_tables.push(self.cte()?);
        }
        Ok(With {
            with_token: AttachedToken::empty(),
            recursive,
            cte_tables,
        })
    }

    pub(in crate::sql) fn cte(&mut self) -> Parsed<Cte> {
        let name = self.name()?;
        let alias = self.with_columns(name)?;
        if self.is(0, "using") {
            return self.refuse("USING KEY", "");
        }
        self.expect("as")?;
        // Either is a hint, and changes no row.
        let _ = self.eat("materialized") || self.eat("not materialized");
        Ok(Cte {
            alias,
            query: self.bracketed(Self::query)?,
            from: None,
            materialized: None,
            closing_paren_token: AttachedToken::empty(),
        })
    }

    fn unions(&mut self) -> Parsed<SetExpr> {
        let (mut left, mut links) = (self.intersections()?, 0);
        loop {
            let op = if self.eat("union") {
                SetOperator::Union
            } else if self.eat("except") {
                SetOperator::Except
            } else {
                return Ok(left);
            };
            self.link(&mut links, MAX_CHAIN)?;
            left = SetExpr::SetOperation {
                left: Box::new(left),
                op,
                set_quantifier: self.parser.parse_set_quantifier(&Some(op)),
                right: Box::new(self.intersections()?),
            };
        }
    }

    fn intersections(&mut self) -> Parsed<SetExpr> {
        let (mut left, mut links) = (self.branch()?, 0);
        while self.eat("intersect") {
            self.link(&mut links, MAX_CHAIN)?;
            let op = SetOperator::Intersect;
            left = SetExpr::SetOperation {
                left: Box::new(left),
                op,
                set_quantifier: self.parser.parse_set_quantifier(&Some(op)),
                right: Box::new(self.branch()?),
            };
        }
        Ok(left)
    }

    fn branch(&mut self) -> Parsed<SetExpr> {
        let table = if self.is(0, "from select") {
            return self.select().map(SetExpr::Select);
        } else if *self.token(0) == Token::LParen {
            return self.bracketed(Self::query).map(SetExpr::Query);
        } else if self.eat("values") {
            return self.values();
        } else if self.eat("table") {
            self.table()?
        } else if self.eat("pivot") || self.eat("pivot_wider") {
            self.pivot_query()?
        } else if self.eat("unpivot") || self.eat("pivot_longer") {
            self.unpivot_query()?
        } else if self.is(0, "describe explain show summarize") {
            return self.refuse(&self.token(0).to_string().to_uppercase(), "");
        } else {
            return self.expected("a query");
        };
        Ok(SetExpr::Select(all_of(Some(table))))
    }

    pub(super) fn values(&mut self) -> Parsed<SetExpr> {
        let mut rows = Vec::new();
        loop {
            rows.push(Parens {
                opening_token: AttachedToken(self.parser.peek_token()),
                content: self.bracketed(|reader| reader.list(Self::expr))?,
                closing_token: AttachedToken::empty(),
            });
            // In `from values (1), t`, the comma is the FROM's.
            if *self.token(0) != Token::Comma || self.is_name(1) {
                break;
            }
            self.skip(1);
            if self.at_end_of_list() {
                break;
            }
        }
        Ok(SetExpr::Values(Values {
            explicit_row: false,
            value_keyword: false,
            rows,
        }))
    }

    fn select(&mut self) -> Parsed<Box<Select>> {
        let tables = |reader: &mut Self| reader.list(Self::joined_tables);
        let mut select = all_of(None);
        let mut from = self.after("from", tables)?;
        if self.eat("select") {
            if self.eat("distinct on") {
                let keys = self.bracketed(|reader| reader.list(Self::expr))?;
                select.distinct = Some(Distinct::On(keys));
            } else if !self.eat("all") && self.eat("distinct") {
                select.distinct = Some(Distinct::Distinct);
            }
            select.projection = self.list(Self::select_item)?;
        }
        if self.is(0, "into") {
            return self.refuse("SELECT INTO", "");
        }
        if from.is_none() {
            from = self.after("from", tables)?;
        }
        select.from = from.unwrap_or_default();
        select.selection = self.after("where", Self::expr)?;
        if self.eat("group by all") || (self.is(0, "group") && self.eat_star_key()) {
            select.group_by = GroupByExpr::All(Vec::new());
        } else if let Some(keys) = self.after("group by", |reader| reader.list(Self::group))? {
            select.group_by = GroupByExpr::Expressions(keys, Vec::new());
        }
        select.having = self.after("having", Self::expr)?;
        select.qualify = self.after("qualify", Self::expr)?;
        let windows = self.after("window", |reader| reader.list(Self::named_window))?;
        select.named_window = windows.unwrap_or_default();
        if select.qualify.is_none() {
            select.qualify = self.after("qualify", Self::expr)?;
        }
        self.no_sample().map(|()| select)
    }

    /// Takes `GROUP BY *`, another spelling of `GROUP BY ALL`.
    fn eat_star_key(&mut self) -> bool {
        let found = self.is(1, "by") && *self.token(2) == Token::Mul;
        self.skip(if found { 3 } else { 0 });
        found
    }

    pub(super) fn no_sample(&self) -> Parsed<()> {
        if self.is(0, "tablesample") || (self.is(0, "using") && self.is(1, "sample")) {
            return self.refuse("a sample", "write ORDER BY random() LIMIT n");
        }
        Ok(())
    }

    fn select_item(&mut self) -> Parsed<SelectItem> {
        let prefix = self.prefix_alias()?;
        let expr = self.expr()?;
        let alias = match prefix {
            None => self.alias()?,
            given => given,
        };
        Ok(match (alias, Star::of(&expr)) {
            (Some(alias), _) => SelectItem::ExprWithAlias { expr, alias },
            (None, Some(star)) => star.into_item(),
            (None, None) => SelectItem::UnnamedExpr(expr),
        })
    }

    /// An item of `GROUP BY`.
    fn group(&mut self) -> Parsed<Expr> {
        let sets = |reader: &mut Self, item: fn(&mut Self) -> Parsed<Vec<Expr>>| {
            reader.bracketed(|reader| reader.list(item))
        };
        let has_bracket = *self.token(1) == Token::LParen;
        if self.eat("grouping sets") {
            self.nested(|reader| sets(reader, |reader| Ok(vec![reader.group()?])))
                .map(Expr::GroupingSets)
        } else if has_bracket && self.eat("rollup") {
            sets(self, Self::keys).map(Expr::Rollup)
        } else if has_bracket && self.eat("cube") {
            sets(self, Self::keys).map(Expr::Cube)
        } else {
            self.keys().map(Expr::Tuple)
        }
    }

    /// One key, or any number of them in brackets.
    fn keys(&mut self) -> Parsed<Vec<Expr>> {
        if *self.token(0) == Token::LParen && *self.token(1) == Token::RParen {
            self.skip(2);
            return Ok(Vec::new());
        }
        self.expr().map(syntax::row_items)
    }

    fn named_window(&mut self) -> Parsed<NamedWindowDefinition> {
        let name = self.name()?;
        self.expect("as")?;
        let window = NamedWindowExpr::WindowSpec(self.window()?);
        Ok(NamedWindowDefinition(name, window))
    }

    fn order_by(&mut self) -> Parsed<OrderBy> {
        let kind = if self.eat("all") || self.eat_token(Token::Mul) {
            OrderByKind::All(self.direction())
        } else {
            OrderByKind::Expressions(self.sort_keys()?)
        };
        Ok(OrderBy {
            kind,
            interpolate: None,
        })
    }

    /// `LIMIT` or `FETCH`, and `OFFSET`, in either order.
    fn limit(&mut self) -> Parsed<Option<LimitClause>> {
        let early = self.after("offset", Self::offset)?;
        let mut limit = None;
        if !self.eat("limit all") && self.eat("limit") {
            if *self.token(1) == Token::Mod || self.is(1, "percent") {
                return self.refuse("a LIMIT in percent", "");
            }
            limit = Some(self.expr()?);
        } else if self.eat("fetch first") || self.eat("fetch next") {
            let count = (!self.is(0, "row rows")).then(|| self.expr()).transpose()?;
            limit = Some(count.unwrap_or_else(|| syntax::number(1)));
            if !self.eat("rows only") && !self.eat("row only") {
                return self.refuse("FETCH without ROWS ONLY", "");
            }
        }
        let offset = match early {
            None => self.after("offset", Self::offset)?,
            given => given,
        };
        Ok(
            (limit.is_some() || offset.is_some()).then(|| LimitClause::LimitOffset {
                limit,
                offset,
                limit_by: Vec::new(),
            }),
        )
    }

    fn offset(&mut self) -> Parsed<Offset> {
        let value = self.expr()?;
        let _ = self.eat("rows") || self.eat("row");
        let rows = OffsetRows::None;
        Ok(Offset { value, rows })
    }
}

fn all_of(table: Option<TableFactor>) -> Box<Select> {
    let star = SelectItem::Wildcard(WildcardAdditionalOptions::default());
    syntax::select(vec![star], table)
}
