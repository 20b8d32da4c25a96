//! Operators, with DuckDB's precedence.

use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr, UnaryOperator};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::{Parsed, Reader};
use crate::sql::size::MAX_CHAIN;
use crate::sql::syntax::{binary, call, not_if};

/// From the loosest to the tightest.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Precedence {
    Whole,
    Or,
    And,
    Not,
    Is,
    Distinct,
    Comparison,
    Membership,
    Other,
    Bitwise,
    Sum,
    Product,
    Power,
    Zone,
    Sign,
}

enum Infix {
    Binary(BinaryOperator),
    /// A call with the two sides as arguments.
    Call(&'static str),
    /// The same, with the right side first.
    Flipped(&'static str),
    /// A form that starts with a word, which is not taken yet.
    Words,
}

impl Reader<'_, '_> {
    pub(super) fn expr(&mut self) -> Parsed<Expr> {
        self.subexpr(Precedence::Whole)
    }

    /// A column's default, of which a `not null` after it is no part.
    pub(in crate::sql) fn default_value(&mut self) -> Parsed<Expr> {
        self.subexpr(Precedence::Comparison)
    }

    /// An expression that ends at the first operator that is no tighter than `floor`.
    pub(super) fn subexpr(&mut self, floor: Precedence) -> Parsed<Expr> {
        self.nested(|reader| {
            let (mut left, mut links) = (reader.prefixed()?, 0);
            while let Some((precedence, tokens, infix)) =
                reader.infix().filter(|next| next.0 > floor)
            {
                reader.link(&mut links, MAX_CHAIN)?;
                reader.skip(tokens);
                left = match infix {
                    Infix::Binary(op) => reader.binary(left, op, precedence)?,
                    Infix::Call(name) => call(name, [left, reader.subexpr(precedence)?]),
                    Infix::Flipped(name) => call(name, [reader.subexpr(precedence)?, left]),
                    Infix::Words if precedence == Precedence::Membership => {
                        reader.membership(left)?
                    }
                    Infix::Words => reader.test(left)?,
                };
            }
            Ok(left)
        })
    }

    fn prefixed(&mut self) -> Parsed<Expr> {
        let (op, precedence) = match self.token(0) {
            Token::Minus => (UnaryOperator::Minus, Precedence::Sign),
            Token::Plus => (UnaryOperator::Plus, Precedence::Sign),
            Token::Tilde => (UnaryOperator::BitwiseNot, Precedence::Bitwise),
            Token::AtSign => (UnaryOperator::PGAbs, Precedence::Bitwise),
            _ if self.is(0, "not") => (UnaryOperator::Not, Precedence::Not),
            _ => return self.term(),
        };
        self.skip(1);
        let expr = Box::new(self.subexpr(precedence)?);
        Ok(Expr::UnaryOp { op, expr })
    }

    /// The operator that comes next, with its rank and the number of its tokens.
    fn infix(&self) -> Option<(Precedence, usize, Infix)> {
        use BinaryOperator as Op;
        use Infix::{Binary, Call, Flipped};
        use Precedence::*;
        let (precedence, op) = match (self.token(0), self.token(1)) {
            (Token::Word(_), _) => return self.word_infix(),
            (Token::Mul, Token::Mul) => return Some((Power, 2, Binary(Op::PGExp))),
            (Token::DoubleTilde, Token::Tilde) => return Some((Other, 2, Call("__glob"))),
            (Token::Lt, Token::Arrow) => return Some((Other, 2, Call("list_distance"))),
            (Token::Eq | Token::DoubleEq, _) => (Comparison, Binary(Op::Eq)),
            (Token::Neq, _) => (Comparison, Binary(Op::NotEq)),
            (Token::Lt, _) => (Comparison, Binary(Op::Lt)),
            (Token::LtEq, _) => (Comparison, Binary(Op::LtEq)),
            (Token::Gt, _) => (Comparison, Binary(Op::Gt)),
            (Token::GtEq, _) => (Comparison, Binary(Op::GtEq)),
            (Token::StringConcat, _) => (Other, Binary(Op::StringConcat)),
            (Token::Tilde, _) => (Membership, Binary(Op::PGRegexMatch)),
            (Token::TildeAsterisk, _) => (Membership, Binary(Op::PGRegexIMatch)),
            (Token::ExclamationMarkTilde, _) => (Membership, Binary(Op::PGRegexNotMatch)),
            (Token::ExclamationMarkTildeAsterisk, _) => (Membership, Binary(Op::PGRegexNotIMatch)),
            (Token::DoubleTilde, _) => (Membership, Binary(Op::PGLikeMatch)),
            (Token::DoubleTildeAsterisk, _) => (Membership, Binary(Op::PGILikeMatch)),
            (Token::ExclamationMarkDoubleTilde, _) => (Membership, Binary(Op::PGNotLikeMatch)),
            (Token::ExclamationMarkDoubleTildeAsterisk, _) => {
                (Membership, Binary(Op::PGNotILikeMatch))
            }
            (Token::CaretAt, _) => (Other, Call("starts_with")),
            (Token::Arrow, _) => (Other, Call("json_extract")),
            (Token::LongArrow, _) => (Other, Call("json_extract_string")),
            (Token::AtArrow, _) => (Other, Call("list_has_all")),
            (Token::ArrowAt, _) => (Other, Flipped("list_has_all")),
            (Token::Overlap, _) => (Other, Call("list_has_any")),
            (Token::Spaceship, _) => (Other, Call("list_cosine_distance")),
            (Token::Pipe, _) => (Bitwise, Binary(Op::BitwiseOr)),
            (Token::Ampersand, _) => (Bitwise, Binary(Op::BitwiseAnd)),
            (Token::ShiftLeft, _) => (Bitwise, Binary(Op::PGBitwiseShiftLeft)),
            (Token::ShiftRight, _) => (Bitwise, Binary(Op::PGBitwiseShiftRight)),
            (Token::Plus, _) => (Sum, Binary(Op::Plus)),
            (Token::Minus, _) => (Sum, Binary(Op::Minus)),
            (Token::Mul, _) => (Product, Binary(Op::Multiply)),
            (Token::Div, _) => (Product, Binary(Op::Divide)),
            (Token::DuckIntDiv, _) => (Product, Binary(Op::DuckIntegerDivide)),
            (Token::Mod, _) => (Product, Binary(Op::Modulo)),
            (Token::Caret, _) => (Power, Binary(Op::PGExp)),
            _ => return None,
        };
        Some((precedence, 1, op))
    }

    fn word_infix(&self) -> Option<(Precedence, usize, Infix)> {
        let after_not = |at: usize| at + usize::from(self.is(at, "not"));
        Some(if self.is(0, "and") {
            (Precedence::And, 1, Infix::Binary(BinaryOperator::And))
        } else if self.is(0, "or") {
            (Precedence::Or, 1, Infix::Binary(BinaryOperator::Or))
        } else if self.is(0, "at") && self.is(1, "time") && self.is(2, "zone") {
            (Precedence::Zone, 3, Infix::Flipped("timezone"))
        } else if self.is(after_not(0), "between glob ilike in like similar") {
            (Precedence::Membership, 0, Infix::Words)
        } else if self.is(0, "is") && self.is(after_not(1), "distinct") {
            (Precedence::Distinct, 0, Infix::Words)
        } else if self.is(0, "is isnull notnull") || (self.is(0, "not") && self.is(1, "null")) {
            (Precedence::Is, 0, Infix::Words)
        } else {
            return None;
        })
    }

    fn binary(&mut self, left: Expr, op: BinaryOperator, precedence: Precedence) -> Parsed<Expr> {
        if precedence != Precedence::Comparison || !self.is(0, "all any some") {
            return Ok(binary(left, op, self.subexpr(precedence)?));
        }
        let all = self.is(0, "all");
        self.skip(1);
        let (left, right) = (Box::new(left), Box::new(self.term()?));
        Ok(if all {
            Expr::AllOp {
                left,
                compare_op: op,
                right,
            }
        } else {
            Expr::AnyOp {
                left,
                compare_op: op,
                right,
                is_some: false,
            }
        })
    }

    /// `IS ...`, and its short forms.
    fn test(&mut self, value: Expr) -> Parsed<Expr> {
        let value = Box::new(value);
        if self.eat("isnull") {
            return Ok(Expr::IsNull(value));
        }
        if self.eat("notnull") || self.eat("not null") {
            return Ok(Expr::IsNotNull(value));
        }
        self.expect("is")?;
        let negated = self.eat("not");
        if self.eat("distinct from") {
            let other = Box::new(self.subexpr(Precedence::Distinct)?);
            return Ok(if negated {
                Expr::IsNotDistinctFrom(value, other)
            } else {
                Expr::IsDistinctFrom(value, other)
            });
        }
        let forms: [fn(Box<Expr>) -> Expr; 2] = if self.eat("null") || self.eat("unknown") {
            [Expr::IsNull, Expr::IsNotNull]
        } else if self.eat("true") {
            [Expr::IsTrue, Expr::IsNotTrue]
        } else if self.eat("false") {
            [Expr::IsFalse, Expr::IsNotFalse]
        } else {
            return self.expected("NULL, TRUE, FALSE or DISTINCT FROM");
        };
        Ok(forms[usize::from(negated)](value))
    }

    /// `IN`, `BETWEEN` and the patterns.
    fn membership(&mut self, value: Expr) -> Parsed<Expr> {
        let negated = self.eat("not");
        if self.eat("in") {
            return self.in_list(value, negated);
        }
        if self.eat("between") {
            let low = Box::new(self.subexpr(Precedence::Membership)?);
            self.expect("and")?;
            return Ok(Expr::Between {
                expr: Box::new(value),
                negated,
                low,
                high: Box::new(self.subexpr(Precedence::Membership)?),
            });
        }
        let function = if self.eat("like") {
            "like_escape"
        } else if self.eat("ilike") {
            "ilike_escape"
        } else if self.eat("glob") {
            "__glob"
        } else {
            self.expect("similar to")?;
            "regexp_full_match"
        };
        if self.is(0, "all any") {
            return self.refuse("a pattern with ANY or ALL", "join the tests with OR or AND");
        }
        let mut args = vec![value, self.subexpr(Precedence::Membership)?];
        if function.ends_with("escape") && self.eat("escape") {
            args.push(self.subexpr(Precedence::Membership)?);
        }
        Ok(not_if(negated, call(function, args)))
    }

    fn in_list(&mut self, value: Expr, negated: bool) -> Parsed<Expr> {
        if *self.token(0) != Token::LParen {
            let collection = self.subexpr(Precedence::Membership)?;
            return Ok(not_if(negated, call("contains", [collection, value])));
        }
        let expr = Box::new(value);
        if self.at_subquery() {
            return Ok(Expr::InSubquery {
                expr,
                subquery: self.bracketed(Self::query)?,
                negated,
            });
        }
        self.skip(1);
        Ok(Expr::InList {
            expr,
            list: self.list_until(Token::RParen, Self::expr)?,
            negated,
        })
    }
}
