//! The terms between operators: literals, names, brackets, and the dots, subscripts and casts
//! after them.

use datafusion::sql::sqlparser::ast::helpers::attached_token::AttachedToken;
use datafusion::sql::sqlparser::ast::{
    ArrayElemTypeDef, CaseWhen, CastKind, DataType, ExcludeSelectItem, Expr, Ident, IdentWithAlias,
    ObjectName, RenameSelectItem, ReplaceSelectElement, ReplaceSelectItem, StructBracketKind,
    StructField, Value, WildcardAdditionalOptions,
};
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::Token;

use super::operator::Precedence;
use super::{Parsed, Reader};
use crate::sql::depth::MAX_NESTING;
use crate::sql::size::MAX_TYPE_DEPTH;
use crate::sql::syntax::{self, Star, call, cast, text};

const UNITS: &str = "microsecond microseconds millisecond milliseconds second seconds minute minutes \
    hour hours day days week weeks month months quarter quarters year years decade decades century \
    centuries millennium millennia";

impl Reader<'_, '_> {
    pub(super) fn term(&mut self) -> Parsed<Expr> {
        let (mut term, mut links) = (self.primary()?, 0);
        loop {
            term = if self.eat_token(Token::Period) {
                self.member(term)?
            } else if self.eat_token(Token::LBracket) {
                self.subscript(term)?
            } else if self.eat_token(Token::DoubleColon) {
                cast(CastKind::DoubleColon, term, self.data_type()?)
            } else if self.eat_token(Token::ExclamationMark) {
                call("factorial", [term])
            } else if self.is(0, "collate") {
                return self.refuse("COLLATE", "compare lower() or strip_accents() of the text");
            } else {
                return Ok(term);
            };
            self.link(&mut links, MAX_NESTING)?;
        }
    }

    fn primary(&mut self) -> Parsed<Expr> {
        if let Some(string) = self.string() {
            return Ok(string);
        }
        match self.token(0) {
            // `0x1F` has one character less than the blob `x'1F'`.
            Token::HexStringLiteral(digits)
                if self.span().end.column == self.span().start.column + digits.len() as u64 + 2 =>
            {
                self.refuse("a hexadecimal number", "cast its text, as in '0x1F'::int")
            }
            Token::Number(_, false) | Token::HexStringLiteral(_) => {
                self.parser.parse_value().map(Expr::Value)
            }
            Token::Word(_) => self.word_term(),
            Token::LParen if self.at_subquery() => self.bracketed(Self::query).map(Expr::Subquery),
            Token::LParen => self.brackets(),
            Token::LBracket => self.list_literal(),
            Token::LBrace => self.struct_literal(),
            Token::Mul if self.is(1, "columns") && *self.token(2) == Token::LParen => {
                self.skip(1);
                Ok(call("unpack", [self.word_term()?]))
            }
            Token::Mul => self.star(Vec::new()),
            Token::Sharp => self.refuse("a column by its number", "write its name"),
            Token::Placeholder(_) => self.refuse("a parameter", "write its value"),
            _ => self.expected("an expression"),
        }
    }

    fn text_at(&self, ahead: usize) -> Option<&String> {
        match self.token(ahead) {
            Token::SingleQuotedString(value)
            | Token::EscapedStringLiteral(value)
            | Token::NationalStringLiteral(value) => Some(value),
            Token::DollarQuotedString(quoted) => Some(&quoted.value),
            _ => None,
        }
    }

    /// A string, which another on the next line continues.
    fn string(&mut self) -> Option<Expr> {
        let (mut value, span) = (self.text_at(0)?.clone(), self.span());
        let mut line = span.end.line;
        self.skip(1);
        while let Some(more) = self.text_at(0).filter(|_| self.span().start.line > line) {
            value.push_str(more);
            line = self.span().end.line;
            self.skip(1);
        }
        Some(Expr::Value(
            Value::SingleQuotedString(value).with_span(span),
        ))
    }

    fn word_term(&mut self) -> Parsed<Expr> {
        if self.is(0, "null true false") {
            return self.parser.parse_value().map(Expr::Value);
        }
        if self.eat("case") {
            return self.case();
        }
        if !self.is_name(0) {
            return self.expected("an expression");
        }
        if self.is(0, "interval")
            && let Some(interval) = self.interval()?
        {
            return Ok(interval);
        }
        let is_long_type =
            (self.is(0, "time timestamp") && self.is(1, "with without") && self.is(2, "time"))
                || (self.is(0, "double") && self.is(1, "precision"));
        if is_long_type || self.text_at(1).is_some() {
            let data_type = self.data_type()?;
            return match self.string() {
                Some(value) => Ok(cast(CastKind::Cast, value, data_type)),
                None => self.expected("a string"),
            };
        }
        match self.token(1) {
            Token::LParen => self.call(),
            Token::LBracket if self.is(0, "array") => {
                self.skip(1);
                self.list_literal()
            }
            Token::LBrace if self.is(0, "map") => self.map_literal(),
            _ => self.label().map(Expr::Identifier),
        }
    }

    fn case(&mut self) -> Parsed<Expr> {
        let operand = (!self.is(0, "when")).then(|| self.expr()).transpose()?;
        let mut conditions = Vec::new();
        while conditions.is_empty() || self.is(0, "when") {
            self.expect("when")?;
            let condition = self.expr()?;
            self.expect("then")?;
            let result = self.expr()?;
            conditions.push(CaseWhen { condition, result });
        }
        let else_result = self.after("else", Self::expr)?;
        self.expect("end")?;
        Ok(Expr::Case {
            case_token: AttachedToken::empty(),
            end_token: AttachedToken::empty(),
            operand: operand.map(Box::new),
            conditions,
            else_result: else_result.map(Box::new),
        })
    }

    /// Nothing if the word `interval` is a column's name.
    fn interval(&mut self) -> Parsed<Option<Expr>> {
        let has_amount = match self.token(1) {
            Token::Number(..) | Token::LParen => true,
            // BigQuery's `interval -1 day` and `interval n day`.
            Token::Minus => self.is(3, UNITS),
            Token::Word(_) => self.is_name(1) && self.is(2, UNITS),
            _ => self.text_at(1).is_some(),
        };
        if !has_amount {
            return Ok(None);
        }
        self.skip(1);
        let amount = match self.token(0) {
            Token::Minus => self.subexpr(Precedence::Sign)?,
            _ => self.nested(Self::primary)?,
        };
        if !self.is(0, UNITS) {
            let interval = DataType::Interval {
                fields: None,
                precision: None,
            };
            return Ok(Some(cast(CastKind::Cast, amount, interval)));
        }
        if self.is(1, "to") {
            return self.refuse("an interval with two units", "add two intervals");
        }
        let unit = self.label()?.value.to_lowercase();
        Ok(Some(call("__interval", [amount, text(&unit)])))
    }

    fn brackets(&mut self) -> Parsed<Expr> {
        let mut items = self.bracketed(|reader| reader.list(Self::expr))?;
        let before_bracket = self.parser.token_at(self.parser.index().saturating_sub(2));
        Ok(match items.len() {
            1 if before_bracket.token != Token::Comma => Expr::Nested(Box::new(items.remove(0))),
            _ => call("row", items),
        })
    }

    fn list_literal(&mut self) -> Parsed<Expr> {
        self.skip(1);
        if self.eat_token(Token::RBracket) {
            return Ok(call("list_value", []));
        }
        let mut items = self.list(Self::expr)?;
        let list = if items.len() == 1 && self.eat("for") {
            let names = self.list(Self::name)?;
            self.expect("in")?;
            let source = self.expr()?;
            let test = self.after("if", Self::expr)?;
            let test = test.unwrap_or_else(|| Expr::value(Value::Boolean(true)));
            let test = syntax::lambda(names.clone(), test);
            let item = syntax::lambda(names, items.remove(0));
            call("__comprehension", [source, test, item])
        } else {
            call("list_value", items)
        };
        self.expect_token(Token::RBracket).map(|()| list)
    }

    fn struct_literal(&mut self) -> Parsed<Expr> {
        self.skip(1);
        let fields = self.list_until(Token::RBrace, |reader| {
            let name = reader.label()?;
            reader.expect_token(Token::Colon)?;
            Ok([text(&name.value), reader.expr()?])
        })?;
        Ok(call("struct_pack", fields.into_iter().flatten()))
    }

    fn map_literal(&mut self) -> Parsed<Expr> {
        self.skip(2);
        let entries = self.list_until(Token::RBrace, |reader| {
            let key = reader.expr()?;
            reader.expect_token(Token::Colon)?;
            Ok((key, reader.expr()?))
        })?;
        let (keys, values): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
        let lists = [keys, values].map(|items| call("list_value", items));
        Ok(call("map", lists))
    }

    /// What follows a dot. Names stay together, for only the tables can tell where a column's ends.
    fn member(&mut self, owner: Expr) -> Parsed<Expr> {
        let path = syntax::name_parts(&owner).map(<[Ident]>::to_vec);
        if *self.token(0) == Token::Mul
            && let Some(path) = path
        {
            return self.star(path);
        }
        let name = self.label()?;
        if *self.token(0) == Token::LParen {
            let is_schema = |part: &Ident| super::is_among(&part.value, "main pg_catalog system");
            let in_schema = path.is_some_and(|path| path.iter().all(is_schema));
            return self.arguments(name, (!in_schema).then_some(owner));
        }
        Ok(match path {
            Some(path) => Expr::CompoundIdentifier([path, vec![name]].concat()),
            None => call("__field", [owner, text(&name.value)]),
        })
    }

    fn subscript(&mut self, owner: Expr) -> Parsed<Expr> {
        let mut args = vec![owner];
        loop {
            let is_dash = *self.token(0) == Token::Minus && *self.token(1) == Token::Colon;
            self.skip(usize::from(is_dash));
            let is_open = match self.token(0) {
                Token::Colon => true,
                Token::RBracket => args.len() > 1,
                _ => false,
            };
            match (is_open, args.len()) {
                (true, 3) => {}
                (true, _) => args.push(call("__open", [])),
                (false, _) => args.push(self.expr()?),
            }
            if args.len() > 3 || !self.eat_token(Token::Colon) {
                break;
            }
        }
        self.expect_token(Token::RBracket)?;
        // With a step, which may be negative, only the function can tell where an open end is.
        if let [_, start, end] = &mut args[..] {
            for (bound, limit) in [(start, "1"), (end, "-1")] {
                if syntax::called(bound) == Some("__open") {
                    *bound = Expr::value(Value::Number(limit.to_owned(), false));
                }
            }
        }
        Ok(match args.len() {
            2 => call("array_extract", args),
            _ => call("array_slice", args),
        })
    }

    fn star(&mut self, table: Vec<Ident>) -> Parsed<Expr> {
        let mut options = WildcardAdditionalOptions {
            wildcard_token: AttachedToken(self.parser.next_token()),
            ..WildcardAdditionalOptions::default()
        };
        let is_except = self.is(0, "except") && *self.token(1) == Token::LParen && self.is_name(2);
        if is_except || self.is(0, "exclude") {
            self.skip(1);
            let names = self.one_or_more(Self::dotted_name)?;
            options.opt_exclude = Some(ExcludeSelectItem::Multiple(names));
        }
        if self.eat("replace") {
            let items = self.one_or_more(|reader| {
                let expr = reader.expr()?;
                reader.expect("as")?;
                Ok(Box::new(ReplaceSelectElement {
                    expr,
                    column_name: reader.label()?,
                    as_keyword: true,
                }))
            })?;
            options.opt_replace = Some(ReplaceSelectItem { items });
        }
        if self.eat("rename") {
            let items = self.one_or_more(|reader| {
                let ident = reader.label()?;
                reader.expect("as")?;
                let alias = reader.label()?;
                Ok(IdentWithAlias { ident, alias })
            })?;
            options.opt_rename = Some(RenameSelectItem::Multiple(items));
        }
        Ok(Star { table, options }.into_expr())
    }

    pub(super) fn dotted_name(&mut self) -> Parsed<ObjectName> {
        let mut parts = vec![self.label()?];
        while self.eat_token(Token::Period) {
            parts.push(self.label()?);
        }
        Ok(ObjectName::from(parts))
    }

    /// A type. sqlparser reads those that hold no other.
    pub(in crate::sql) fn data_type(&mut self) -> Parsed<DataType> {
        let whole = self.type_of_any_depth()?;
        // The tree may later be dropped on a small stack.
        let lists = std::iter::successors(Some(&whole), |part| match part {
            DataType::Array(
                ArrayElemTypeDef::SquareBracket(item, _) | ArrayElemTypeDef::AngleBracket(item),
            ) => Some(&**item),
            _ => None,
        });
        if lists.count() > MAX_TYPE_DEPTH + 1 {
            let form = format!("a type of more than {MAX_TYPE_DEPTH} levels");
            return self.refuse(&form, "keep the value as JSON");
        }
        Ok(whole)
    }

    fn type_of_any_depth(&mut self) -> Parsed<DataType> {
        if *self.token(1) != Token::LParen || !self.is(0, "map row struct") {
            self.check_type_nesting()?;
            return self.parser.parse_data_type();
        }
        let is_map = self.is(0, "map");
        self.skip(1);
        let inner = if is_map {
            Self::map_type
        } else {
            Self::struct_type
        };
        let mut data_type = self.nested(|reader| reader.bracketed(inner))?;
        while *self.token(0) == Token::LBracket && *self.token(1) == Token::RBracket {
            self.skip(2);
            data_type = DataType::Array(ArrayElemTypeDef::SquareBracket(Box::new(data_type), None));
        }
        Ok(data_type)
    }

    /// sqlparser recurses without a limit into types such as `ARRAY<ARRAY<INT>>`.
    fn check_type_nesting(&self) -> Parsed<()> {
        let mut depth = 0_usize;
        for ahead in 1.. {
            depth = match self.token(ahead) {
                Token::LParen => depth + 1,
                Token::Lt if self.is(ahead - 1, "array map struct") => depth + 1,
                Token::RParen | Token::Gt => depth.saturating_sub(1),
                Token::ShiftRight => depth.saturating_sub(2),
                Token::EOF => 0,
                _ => depth,
            };
            match depth {
                0 => break,
                1..=MAX_NESTING => {}
                _ => return Err(ParserError::RecursionLimitExceeded),
            }
        }
        Ok(())
    }

    fn map_type(&mut self) -> Parsed<DataType> {
        let key = self.data_type()?;
        self.expect_token(Token::Comma)?;
        Ok(DataType::Map(Box::new(key), Box::new(self.data_type()?)))
    }

    fn struct_type(&mut self) -> Parsed<DataType> {
        let fields = self.list(|reader| {
            Ok(StructField {
                field_name: Some(reader.label()?),
                field_type: reader.data_type()?,
                options: None,
            })
        })?;
        Ok(DataType::Struct(fields, StructBracketKind::Parentheses))
    }
}
