//! Expressions, from the loosest operator to the tightest.

use super::Parser;
use crate::dbt::template::jinja::ast::{Argument, Expr, ExprKind};
use crate::dbt::template::jinja::lexer::Token;
use crate::dbt::template::python::{Operator, Result, Value};

impl Parser<'_> {
    /// One expression, or several with commas and no brackets. In a `for`, `if` ends them.
    pub(super) fn tuple(&mut self, allows_if: bool) -> Result<Expr> {
        let item = |parser: &mut Self| match allows_if {
            true => parser.expression(),
            false => parser.nested(Self::or),
        };
        let first = item(self)?;
        if !self.sees(",") {
            return Ok(first);
        }
        let (at, mut items) = (first.at, vec![first]);
        while self.eat(",") && !["}}", "%}", ")"].iter().any(|end| self.sees(end)) {
            items.push(item(self)?);
        }
        let kind = ExprKind::Tuple(items);
        Ok(Expr { at, kind })
    }

    pub(super) fn expression(&mut self) -> Result<Expr> {
        self.nested(|parser| {
            let mut value = parser.or()?;
            while let Some(at) = parser.operator("if")? {
                let condition = Box::new(parser.or()?);
                let otherwise = parser
                    .eat("else")
                    .then(|| parser.expression())
                    .transpose()?;
                let kind =
                    ExprKind::Conditional(condition, Box::new(value), otherwise.map(Box::new));
                value = Expr { at, kind };
            }
            Ok(value)
        })
    }

    /// Consumes `symbol` if it is next, and returns its offset. This counts as one more level of nesting.
    fn operator(&mut self, symbol: &str) -> Result<Option<usize>> {
        let at = self.at();
        self.eat(symbol)
            .then(|| self.deepen().map(|()| at))
            .transpose()
    }

    fn or(&mut self) -> Result<Expr> {
        let mut left = self.and()?;
        while let Some(at) = self.operator("or")? {
            let kind = ExprKind::Or(Box::new(left), Box::new(self.nested(Self::and)?));
            left = Expr { at, kind };
        }
        Ok(left)
    }

    fn and(&mut self) -> Result<Expr> {
        let mut left = self.not()?;
        while let Some(at) = self.operator("and")? {
            let kind = ExprKind::And(Box::new(left), Box::new(self.nested(Self::not)?));
            left = Expr { at, kind };
        }
        Ok(left)
    }

    fn not(&mut self) -> Result<Expr> {
        let Some(at) = self.operator("not")? else {
            return self.comparison();
        };
        let kind = ExprKind::Not(Box::new(self.nested(Self::not)?));
        Ok(Expr { at, kind })
    }

    fn comparison(&mut self) -> Result<Expr> {
        let (first, mut rest) = (self.sum()?, Vec::new());
        let at = self.at();
        loop {
            let symbols = ["==", "!=", "<", "<=", ">", ">=", "in"];
            let symbol = match symbols.into_iter().find(|symbol| self.sees(symbol)) {
                Some(symbol) => symbol,
                None if self.sees("not") && *self.ahead(1) == Token::Name("in") => {
                    self.next();
                    "not in"
                }
                None if rest.is_empty() => return Ok(first),
                None => break,
            };
            self.next();
            rest.push((symbol, self.nested(Self::sum)?));
        }
        let kind = ExprKind::Compare(Box::new(first), rest);
        Ok(Expr { at, kind })
    }

    fn binary(
        &mut self,
        operators: &[Operator],
        operand: fn(&mut Self) -> Result<Expr>,
    ) -> Result<Expr> {
        let mut left = operand(self)?;
        while let Some(operator) = operators.iter().find(|it| self.sees(it.symbol()))
            && let Some(at) = self.operator(operator.symbol())?
        {
            let kind = ExprKind::Binary(Box::new(left), *operator, Box::new(self.nested(operand)?));
            left = Expr { at, kind };
        }
        Ok(left)
    }

    fn sum(&mut self) -> Result<Expr> {
        self.binary(&[Operator::Add, Operator::Subtract], Self::concatenation)
    }

    fn concatenation(&mut self) -> Result<Expr> {
        let first = self.product()?;
        if !self.sees("~") {
            return Ok(first);
        }
        let (at, mut parts) = (self.at(), vec![first]);
        while self.eat("~") {
            parts.push(self.nested(Self::product)?);
        }
        let kind = ExprKind::Concat(parts);
        Ok(Expr { at, kind })
    }

    fn product(&mut self) -> Result<Expr> {
        use Operator::{Divide, FloorDivide, Multiply, Remainder};
        self.binary(&[Multiply, Divide, FloorDivide, Remainder], Self::power)
    }

    fn power(&mut self) -> Result<Expr> {
        self.binary(&[Operator::Power], Self::filtered)
    }

    fn filtered(&mut self) -> Result<Expr> {
        let mut value = self.signed()?;
        loop {
            value = if let Some(at) = self.operator("|")? {
                let (name, arguments) = (self.name()?, self.optional_arguments()?);
                let kind = ExprKind::Filter(Box::new(value), name, arguments);
                Expr { at, kind }
            } else if let Some(at) = self.operator("is")? {
                self.test(at, value)?
            } else if self.sees("(") {
                self.postfix(value)?
            } else {
                return Ok(value);
            };
        }
    }

    fn test(&mut self, at: usize, value: Expr) -> Result<Expr> {
        let (is_negated, name) = (self.eat("not"), self.name()?);
        let has_bare_argument = match self.peek() {
            Token::Name(word) => !["else", "or", "and", "if", "is", "recursive"].contains(word),
            Token::Str(_) | Token::Int(_) | Token::Float(_) | Token::Symbol("[" | "{") => true,
            _ => false,
        };
        let arguments = match has_bare_argument {
            true => vec![Argument::Positional(self.nested(Self::signed)?)],
            false => self.optional_arguments()?,
        };
        let mut kind = ExprKind::Test(Box::new(value), name, arguments);
        if is_negated {
            kind = ExprKind::Not(Box::new(Expr { at, kind }));
        }
        Ok(Expr { at, kind })
    }

    fn signed(&mut self) -> Result<Expr> {
        if let Some(at) = self.operator("-")? {
            let kind = ExprKind::Negative(Box::new(self.nested(Self::signed)?));
            return Ok(Expr { at, kind });
        }
        if self.eat("+") {
            return self.nested(Self::signed);
        }
        let primary = self.primary()?;
        self.postfix(primary)
    }

    fn postfix(&mut self, mut value: Expr) -> Result<Expr> {
        loop {
            let at = self.at();
            let kind = if self.operator(".")?.is_some() {
                match self.peek() {
                    Token::Int(_) => ExprKind::Item(Box::new(value), Box::new(self.primary()?)),
                    _ => ExprKind::Attribute(Box::new(value), self.name()?),
                }
            } else if self.operator("[")?.is_some() {
                self.subscript(Box::new(value))?
            } else if self.sees("(") {
                self.deepen()?;
                ExprKind::Call(Box::new(value), self.optional_arguments()?)
            } else {
                return Ok(value);
            };
            value = Expr { at, kind };
        }
    }

    fn subscript(&mut self, owner: Box<Expr>) -> Result<ExprKind> {
        let bound = |parser: &mut Self| {
            let is_given = !parser.sees(":") && !parser.sees("]");
            is_given.then(|| parser.tuple(true)).transpose()
        };
        let kind = match (bound(self)?, self.eat(":")) {
            (Some(key), false) => ExprKind::Item(owner, Box::new(key)),
            (None, false) => return Err(self.unexpected("an index")),
            (start, true) => {
                let stop = bound(self)?;
                let step = if self.eat(":") { bound(self)? } else { None };
                ExprKind::Slice(owner, Box::new([start, stop, step]))
            }
        };
        self.expect("]")?;
        Ok(kind)
    }

    pub(super) fn optional_arguments(&mut self) -> Result<Vec<Argument>> {
        if !self.eat("(") {
            return Ok(Vec::new());
        }
        self.separated(")", |parser| {
            Ok(if parser.eat("*") {
                Argument::Spread(parser.expression()?)
            } else if parser.eat("**") {
                Argument::SpreadNamed(parser.expression()?)
            } else if *parser.ahead(1) == Token::Symbol("=") {
                let name = parser.name()?;
                parser.next();
                Argument::Named(name, parser.expression()?)
            } else {
                Argument::Positional(parser.expression()?)
            })
        })
    }

    fn primary(&mut self) -> Result<Expr> {
        let at = self.at();
        let starts_value = match self.peek() {
            Token::Symbol("{") => *self.ahead(1) != Token::Symbol("{"),
            Token::Symbol(symbol) => ["(", "["].contains(symbol),
            other => !matches!(other, Token::Text(_) | Token::End),
        };
        if !starts_value {
            return Err(self.unexpected("a value"));
        }
        let kind = match self.next() {
            Token::Name("true" | "True") => ExprKind::Constant(Value::Bool(true)),
            Token::Name("false" | "False") => ExprKind::Constant(Value::Bool(false)),
            Token::Name("none" | "None") => ExprKind::Constant(Value::None),
            Token::Name(name) => {
                self.named.varargs |= name == "varargs";
                self.named.kwargs |= name == "kwargs";
                self.named.caller |= name == "caller";
                ExprKind::Name(name.into())
            }
            Token::Int(value) => ExprKind::Constant(Value::Int(value)),
            Token::Float(value) => ExprKind::Constant(Value::Float(value)),
            Token::Str(mut text) => {
                while let Token::Str(more) = self.peek() {
                    text.push_str(more);
                    self.next();
                }
                ExprKind::Constant(text.into())
            }
            Token::Symbol("[") => ExprKind::List(self.separated("]", Self::expression)?),
            Token::Symbol("{") => ExprKind::Dict(self.separated("}", |parser| {
                let key = parser.expression()?;
                parser.expect(":")?;
                Ok((key, parser.expression()?))
            })?),
            _ if self.eat(")") => ExprKind::Tuple(Vec::new()),
            _ => {
                let inner = self.tuple(true)?;
                self.expect(")")?;
                return Ok(inner);
            }
        };
        Ok(Expr { at, kind })
    }
}
