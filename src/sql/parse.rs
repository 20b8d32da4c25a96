//! Text to syntax trees, with DuckDB's grammar.

use std::any::TypeId;

use datafusion::common::{DataFusionError, Result, plan_datafusion_err, plan_err};
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, DataType, Expr, Query, UnaryOperator, VisitMut,
};
use datafusion::sql::sqlparser::dialect::{Dialect, DuckDbDialect, Precedence};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::{depth, errors};

type Parsed<T> = Result<T, ParserError>;

pub(super) fn query(sql: &str) -> Result<Box<Query>> {
    whole(sql, |parser| parser.parse_query())
}

pub(super) fn expr(sql: &str) -> Result<Expr> {
    whole(sql, |parser| parser.parse_expr())
}

pub(super) fn data_type(sql: &str) -> Result<DataType> {
    whole(sql, |parser| parser.parse_data_type())
}

pub(super) fn whole<T: VisitMut>(
    sql: &str,
    parse: impl FnOnce(&mut Parser) -> Parsed<T>,
) -> Result<T> {
    let mut parser = Parser::new(&Grammar)
        .with_recursion_limit(depth::MAX_NESTING)
        .try_with_sql(sql)
        .map_err(syntax_error)?;
    if parser.peek_token_ref().token == Token::EOF {
        return plan_err!("the SQL is empty");
    }
    let mut node = parse(&mut parser).map_err(syntax_error)?;
    let mut ended = false;
    while parser.consume_token(&Token::SemiColon) {
        ended = true;
    }
    let next = parser.peek_token();
    match next.token {
        Token::EOF => depth::limit_syntax(&mut node).map(|()| node),
        _ if ended => Err(errors::at(next.span, "only one statement is allowed")),
        token => {
            let found = errors::excerpt(token);
            Err(errors::at(next.span, format!("syntax error at {found}")))
        }
    }
}

fn syntax_error(error: ParserError) -> DataFusionError {
    let (ParserError::TokenizerError(message) | ParserError::ParserError(message)) = error else {
        return plan_datafusion_err!("the SQL is nested too deeply");
    };
    let message = message
        .replace("Expected:", "expected")
        .replace("found:", "found");
    match message.rsplit_once(" at Line: ") {
        Some((cause, place)) => {
            let place = place.replace("Column:", "column");
            plan_datafusion_err!("syntax error: {cause} (line {place})")
        }
        None => plan_datafusion_err!("syntax error: {}", message.replace("EOF", "the end")),
    }
}

/// sqlparser's DuckDB dialect, with DuckDB's precedence. It also reads `f(a = 1)` as a comparison,
/// where sqlparser sees a named argument.
#[derive(Debug)]
struct Grammar;

// On sqlparser's scale, comparison is 20, `+` is 30, `*` is 40 and `::` is 50.
const CONCAT: u8 = 25;
const POWER: u8 = 40 + 1;
const SIGN: u8 = 45;

macro_rules! supports {
    ($($feature:ident),* $(,)?) => {
        $(fn $feature(&self) -> bool { true })*
    };
}

impl Dialect for Grammar {
    supports!(
        allow_extract_single_quotes,
        support_map_literal_syntax,
        supports_array_typedef_with_brackets,
        supports_bitwise_shift_operators,
        supports_comma_separated_trim,
        supports_dictionary_syntax,
        supports_filter_during_aggregation,
        supports_from_first_select,
        supports_group_by_expr,
        supports_lambda_functions,
        supports_named_fn_args_with_assignment_operator,
        supports_nested_comments,
        supports_notnull_operator,
        supports_numeric_literal_underscores,
        supports_order_by_all,
        supports_select_wildcard_exclude,
        supports_select_wildcard_replace,
        supports_trailing_commas,
        supports_window_function_null_treatment_arg,
    );

    fn dialect(&self) -> TypeId {
        TypeId::of::<DuckDbDialect>()
    }

    fn is_identifier_start(&self, ch: char) -> bool {
        DuckDbDialect.is_identifier_start(ch)
    }

    fn is_identifier_part(&self, ch: char) -> bool {
        DuckDbDialect.is_identifier_part(ch)
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Parsed<u8>> {
        match parser.peek_token_ref().token {
            Token::StringConcat => Some(Ok(CONCAT)),
            _ => power_tokens(parser).map(|_| Ok(POWER)),
        }
    }

    fn parse_prefix(&self, parser: &mut Parser) -> Option<Parsed<Expr>> {
        parser.consume_token(&Token::Minus).then(|| {
            Ok(Expr::UnaryOp {
                op: UnaryOperator::Minus,
                expr: Box::new(parser.parse_subexpr(SIGN)?),
            })
        })
    }

    fn parse_infix(&self, parser: &mut Parser, left: &Expr, _: u8) -> Option<Parsed<Expr>> {
        use Keyword::{DISTINCT, FROM, IS, NOT};
        let is = self.prec_value(Precedence::Is);
        let (build, precedence): (fn(_, _) -> Expr, u8) = if let Some(n) = power_tokens(parser) {
            (0..n).for_each(|_| parser.advance_token());
            let power = |left, right| Expr::BinaryOp {
                left,
                op: BinaryOperator::PGExp,
                right,
            };
            (power, POWER)
        } else if parser.parse_keywords(&[IS, DISTINCT, FROM]) {
            // sqlparser would take a following `and ...` into the right side.
            (Expr::IsDistinctFrom, is)
        } else if parser.parse_keywords(&[IS, NOT, DISTINCT, FROM]) {
            (Expr::IsNotDistinctFrom, is)
        } else {
            return None;
        };
        let right = parser.parse_subexpr(precedence);
        Some(right.map(|right| build(Box::new(left.clone()), Box::new(right))))
    }
}

/// The number of tokens in the `^` or `**` that comes next.
fn power_tokens(parser: &Parser) -> Option<usize> {
    match parser.peek_token_ref().token {
        Token::Caret => Some(1),
        Token::Mul if parser.peek_nth_token_ref(1).token == Token::Mul => Some(2),
        _ => None,
    }
}
