//! Operators, with DuckDB's precedence.

use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr, UnaryOperator};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::{Parsed, Reader};
use crate::sql::size::MAX_CHAIN;
use crate::sql::syntax::{binary, call, not_if};

/// From the loosest to the tightest.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Rank {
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
        self.tighter_than(Rank::Whole)
    }

    /// A column's default, of which a `not null` after it is no part.
    pub(in crate::sql) fn default_value(&mut self) -> Parsed<Expr> {
        self.tighter_than(Rank::Comparison)
    }

    /// An expression that ends at the first operator that is no tighter than `floor`.
    pub(super) fn tighter_than(&mut self, floor: Rank) -> Parsed<Expr> {
        self.nested(|reader| {
            let (mut left, mut links) = (reader.prefixed()?, 0);
            while let Some((rank, tokens, infix)) = reader.infix().filter(|next| next.0 > floor) {
                reader.link(&mut links, MAX_CHAIN)?;
                reader.skip(tokens);
                left = match infix {
                    Infix::Binary(op) => reader.binary(left, op, rank)?,
                    Infix::Call(name) => call(name, [left, reader.tighter_than(rank)?]),
                    Infix::Flipped(name) => call(name, [reader.tighter_than(rank)?, left]),
                    Infix::Words if rank == Rank::Membership => reader.membership(left)?,
                    Infix::Words => reader.test(left)?,
                };
            }
            Ok(left)
        })
    }

    fn prefixed(&mut self) -> Parsed<Expr> {
        let (op, rank) = match self.token(0) {
            Token::Minus => (UnaryOperator::Minus, Rank::Sign),
            Token::Plus => (UnaryOperator::Plus, Rank::Sign),
            Token::Tilde => (UnaryOperator::BitwiseNot, Rank::Bitwise),
            Token::AtSign => (UnaryOperator::PGAbs, Rank::Bitwise),
            _ if self.is(0, "not") => (UnaryOperator::Not, Rank::Not),
            _ => return self.term(),
        };
        self.skip(1);
        let expr = Box::new(self.tighter_than(rank)?);
        Ok(Expr::UnaryOp { op, expr })
    }

    /// The operator that comes next, with its rank and the number of its tokens.
    fn infix(&self) -> Option<(Rank, usize, Infix)> {
        use BinaryOperator as Op;
        use Infix::{Binary, Call, Flipped};
        let (rank, op) = match (self.token(0), self.token(1)) {
            (Token::Word(_), _) => return self.worded_infix(),
            (Token::Mul, Token::Mul) => return Some((Rank::Power, 2, Binary(Op::PGExp))),
            (Token::DoubleTilde, Token::Tilde) => return Some((Rank::Other, 2, Call("__glob"))),
            (Token::Lt, Token::Arrow) => return Some((Rank::Other, 2, Call("list_distance"))),
            (Token::Eq | Token::DoubleEq, _) => (Rank::Comparison, Binary(Op::Eq)),
            (Token::Neq, _) => (Rank::Comparison, Binary(Op::NotEq)),
            (Token::Lt, _) => (Rank::Comparison, Binary(Op::Lt)),
            (Token::LtEq, _) => (Rank::Comparison, Binary(Op::LtEq)),
            (Token::Gt, _) => (Rank::Comparison, Binary(Op::Gt)),
            (Token::GtEq, _) => (Rank::Comparison, Binary(Op::GtEq)),
            (Token::StringConcat, _) => (Rank::Other, Binary(Op::StringConcat)),
            (Token::Tilde, _) => (Rank::Membership, Binary(Op::PGRegexMatch)),
            (Token::TildeAsterisk, _) => (Rank::Membership, Binary(Op::PGRegexIMatch)),
            (Token::ExclamationMarkTilde, _) => (Rank::Membership, Binary(Op::PGRegexNotMatch)),
            (Token::ExclamationMarkTildeAsterisk, _) => {
                (Rank::Membership, Binary(Op::PGRegexNotIMatch))
            }
            (Token::DoubleTilde, _) => (Rank::Membership, Binary(Op::PGLikeMatch)),
            (Token::DoubleTildeAsterisk, _) => (Rank::Membership, Binary(Op::PGILikeMatch)),
            (Token::ExclamationMarkDoubleTilde, _) => {
                (Rank::Membership, Binary(Op::PGNotLikeMatch))
            }
            (Token::ExclamationMarkDoubleTildeAsterisk, _) => {
                (Rank::Membership, Binary(Op::PGNotILikeMatch))
            }
            (Token::CaretAt, _) => (Rank::Other, Call("starts_with")),
            (Token::Arrow, _) => (Rank::Other, Call("json_extract")),
            (Token::LongArrow, _) => (Rank::Other, Call("json_extract_string")),
            (Token::AtArrow, _) => (Rank::Other, Call("list_has_all")),
            (Token::ArrowAt, _) => (Rank::Other, Flipped("list_has_all")),
            (Token::Overlap, _) => (Rank::Other, Call("list_has_any")),
            (Token::Spaceship, _) => (Rank::Other, Call("list_cosine_distance")),
            (Token::Pipe, _) => (Rank::Bitwise, Binary(Op::BitwiseOr)),
            (Token::Ampersand, _) => (Rank::Bitwise, Binary(Op::BitwiseAnd)),
            (Token::ShiftLeft, _) => (Rank::Bitwise, Binary(Op::PGBitwiseShiftLeft)),
            (Token::ShiftRight, _) => (Rank::Bitwise, Binary(Op::PGBitwiseShiftRight)),
            (Token::Plus, _) => (Rank::Sum, Binary(Op::Plus)),
            (Token::Minus, _) => (Rank::Sum, Binary(Op::Minus)),
            (Token::Mul, _) => (Rank::Product, Binary(Op::Multiply)),
            (Token::Div, _) => (Rank::Product, Binary(Op::Divide)),
            (Token::DuckIntDiv, _) => (Rank::Product, Binary(Op::DuckIntegerDivide)),
            (Token::Mod, _) => (Rank::Product, Binary(Op::Modulo)),
            (Token::Caret, _) => (Rank::Power, Binary(Op::PGExp)),
            _ => return None,
        };
        Some((rank, 1, op))
    }

    fn worded_infix(&self) -> Option<(Rank, usize, Infix)> {
        let after_not = |at: usize| at + usize::from(self.is(at, "not"));
        Some(if self.is(0, "and") {
            (Rank::And, 1, Infix::Binary(BinaryOperator::And))
        } else if self.is(0, "or") {
            (Rank::Or, 1, Infix::Binary(BinaryOperator::Or))
        } else if self.is(0, "at") && self.is(1, "time") && self.is(2, "zone") {
            (Rank::Zone, 3, Infix::Flipped("timezone"))
        } else if self.is(after_not(0), "between glob ilike in like similar") {
            (Rank::Membership, 0, Infix::Words)
        } else if self.is(0, "is") && self.is(after_not(1), "distinct") {
            (Rank::Distinct, 0, Infix::Words)
        } else if self.is(0, "is isnull notnull") || (self.is(0, "not") && self.is(1, "null")) {
            (Rank::Is, 0, Infix::Words)
        } else {
            return None;
        })
    }

    fn binary(&mut self, left: Expr, op: BinaryOperator, rank: Rank) -> Parsed<Expr> {
        if rank != Rank::Comparison || !self.is(0, "all any some") {
            return Ok(binary(left, op, self.tighter_than(rank)?));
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
            let other = Box::new(self.tighter_than(Rank::Distinct)?);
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
            return self.among(value, negated);
        }
        if self.eat("between") {
            let low = Box::new(self.tighter_than(Rank::Membership)?);
            self.expect("and")?;
            return Ok(Expr::Between {
                expr: Box::new(value),
                negated,
                low,
                high: Box::new(self.tighter_than(Rank::Membership)?),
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
        let mut args = vec![value, self.tighter_than(Rank::Membership)?];
        if function.ends_with("escape") && self.eat("escape") {
            args.push(self.tighter_than(Rank::Membership)?);
        }
        Ok(not_if(negated, call(function, args)))
    }

    fn among(&mut self, value: Expr, negated: bool) -> Parsed<Expr> {
        if *self.token(0) != Token::LParen {
            let collection = self.tighter_than(Rank::Membership)?;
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
