//! Text to syntax trees, with DuckDB's grammar.
//!
//! sqlparser gives the tokens, the tree and the names of types. Queries and expressions are read
//! here, since its grammar lacks much of DuckDB's (`PIVOT`, `ASOF`, comprehensions, `COLUMNS`) and
//! ranks operators otherwise. Forms that are only another way to write a call come out as calls:
//! `x[1]` is `array_extract(x, 1)`.

mod call;
mod operator;
mod query;
pub(super) mod syntax;
mod table;
mod term;

use std::any::TypeId;

use datafusion::common::{DataFusionError, Result, plan_err};
use datafusion::sql::sqlparser::ast::{DataType, Expr, Ident, Query, VisitMut};
use datafusion::sql::sqlparser::dialect::{Dialect, DuckDbDialect};
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Location, Span, Token, Tokenizer};

use super::names::same;
use super::{depth, errors, size};

type Parsed<T> = Result<T, ParserError>;

/// Words that end a list, even after a comma.
const CLAUSES: &str = "except fetch from group having intersect into limit offset order qualify union using where window";
/// With [`CLAUSES`], the words that are names only in quotes.
const RESERVED: &str = "all and any as asc case collate create desc distinct else end for in lateral \
    not on or pivot returning select table then to unpivot when with";
/// Words that may name a column or a function, but follow a table or a value only after `AS`.
const NO_ALIAS: &str = "anti asof at between cross false full glob ilike inner is isnull join left like \
    natural notnull null outer over positional right semi set similar tablesample true";
const UNSUPPORTED: &str = " is not supported";

pub(super) fn query(sql: &str) -> Result<Box<Query>> {
    whole(sql, |parser| Reader::new(parser).query())
}

pub(super) fn expr(sql: &str) -> Result<Expr> {
    whole(sql, |parser| parser.parse_expr())
}

pub(super) fn data_type(sql: &str) -> Result<DataType> {
    whole(sql, |parser| Reader::new(parser).data_type())
}

/// The words and signs of `sql`, without its comments, spacing, letter case and last semicolon.
pub(crate) fn without_layout(sql: &str) -> Option<String> {
    let tokens = Tokenizer::new(&Grammar, sql.trim_start_matches('\u{feff}')).tokenize();
    let words = tokens.ok()?.into_iter().filter_map(|token| match token {
        Token::Whitespace(_) | Token::SemiColon => None,
        Token::Word(word) => Some(format!("{:?} ", word.value.to_lowercase())),
        other => Some(format!("{other} ")),
    });
    Some(words.collect())
}

/// The tokens of `sql`, which differ between any two texts that differ in more than comments and spacing.
pub(crate) fn exact_tokens(sql: &str) -> Vec<String> {
    let text = sql.trim_start_matches('\u{feff}');
    let Ok(tokens) = Tokenizer::new(&Grammar, text).tokenize() else {
        return vec![sql.to_owned()];
    };
    let (mut words, mut follows_number) = (Vec::new(), false);
    for token in tokens {
        match &token {
            Token::Whitespace(_) | Token::SemiColon => {}
            // `1e3_0` is one number, and `1e3 _0` a number with a name.
            Token::Word(word) if follows_number => words.push(format!("~{word}")),
            other => words.push(other.to_string()),
        }
        follows_number = matches!(token, Token::Number(..));
    }
    words
}

/// Reads all of `sql` with `parse`. Semicolons and comments may follow.
pub(super) fn whole<T: VisitMut>(
    sql: &str,
    parse: impl FnOnce(&mut Parser) -> Parsed<T>,
) -> Result<T> {
    size::check_text(sql)?;
    let mut tokens = Tokenizer::new(&Grammar, sql.trim_start_matches('\u{feff}'))
        .tokenize_with_location()
        .map_err(|error| syntax_error(error.into(), Span::empty()))?;
    tokens.dedup_by(|next, number| extend_exponent(&mut number.token, &next.token));
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    if tokens.len() > size::MAX_TOKENS {
        return plan_err!(
            "the SQL has more than {} words and signs; move its data to a seed or a file",
            size::MAX_TOKENS
        );
    }
    let Some(last) = tokens.last().map(|token| token.span) else {
        return plan_err!("the SQL is empty");
    };
    let mut parser = Parser::new(&Grammar)
        .with_recursion_limit(depth::MAX_NESTING)
        .with_tokens_with_locations(tokens);
    let mut node = parse(&mut parser).map_err(|error| match error {
        ParserError::RecursionLimitExceeded => too_deep(parser.peek_token_ref().span),
        error => syntax_error(error, last),
    })?;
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

/// Joins the `_0` of `1e1_0` to its number, which the tokenizer ends before it.
fn extend_exponent(number: &mut Token, next: &Token) -> bool {
    let (Token::Number(digits, false), Token::Word(word)) = (number, next) else {
        return false;
    };
    let is_digits = |group: &str| !group.is_empty() && group.bytes().all(|it| it.is_ascii_digit());
    let groups = word
        .value
        .strip_prefix('_')
        .filter(|_| word.quote_style.is_none());
    let belongs = groups.is_some_and(|groups| groups.split('_').all(is_digits));
    if belongs {
        digits.push_str(&word.value);
    }
    belongs
}

/// An error with no position of its own is at the `last` token.
fn syntax_error(error: ParserError, last: Span) -> DataFusionError {
    let (ParserError::TokenizerError(message) | ParserError::ParserError(message)) = error else {
        return too_deep(last);
    };
    // sqlparser's errors are strings, so the position has to be read back from one.
    let parts = message.rsplit_once(" at Line: ");
    let place = parts.and_then(|(cause, place)| {
        let (line, column) = place.split_once(", Column: ")?;
        let (line, column) = (line.parse().ok()?, column.parse().ok()?);
        Some((cause, Location::new(line, column)))
    });
    let (cause, place) = place.unwrap_or((&message, last.end));
    let span = Span::new(place, place);
    if cause.contains(UNSUPPORTED) {
        return errors::unsupported_at(span, cause);
    }
    let cause = cause
        .replace("Expected:", "expected")
        .replace("found: EOF", "found the end")
        .replace("found:", "found");
    errors::at(span, format!("syntax error: {cause}"))
}

fn too_deep(place: Span) -> DataFusionError {
    let limit = depth::MAX_NESTING;
    let message =
        format!("the SQL is nested more than {limit} levels deep; move inner parts to CTEs");
    errors::at(place, message)
}

/// Whether `word` is one of the space-separated `words`.
fn is_among(word: &str, words: &str) -> bool {
    words.split(' ').any(|known| same(known, word))
}

/// Whether `word` is a name only in quotes.
pub(super) fn is_reserved(word: &str) -> bool {
    is_among(word, CLAUSES) || is_among(word, RESERVED)
}

/// Reads queries and expressions from where a parser stands. Its tokens hold no white space.
pub(super) struct Reader<'p, 'a> {
    parser: &'p mut Parser<'a>,
    depth: usize,
}

impl<'p, 'a> Reader<'p, 'a> {
    pub(super) fn new(parser: &'p mut Parser<'a>) -> Self {
        Self { parser, depth: 0 }
    }

    fn token(&self, ahead: usize) -> &Token {
        &self.parser.token_at(self.parser.index() + ahead).token
    }

    fn span(&self) -> Span {
        self.parser.peek_token_ref().span
    }

    fn skip(&mut self, count: usize) {
        (0..count).for_each(|_| self.parser.advance_token());
    }

    /// The token, if it is a word without quotes.
    fn word(&self, ahead: usize) -> Option<&str> {
        match self.token(ahead) {
            Token::Word(word) if word.quote_style.is_none() => Some(&word.value),
            _ => None,
        }
    }

    /// Whether the token is one of the space-separated `words`.
    fn is(&self, ahead: usize, words: &str) -> bool {
        self.word(ahead).is_some_and(|word| is_among(word, words))
    }

    /// Takes the words of `phrase`, if they all come next.
    fn eat(&mut self, phrase: &str) -> bool {
        let mut words = phrase.split(' ').enumerate();
        let found = words.all(|(ahead, word)| self.is(ahead, word));
        if found {
            self.skip(phrase.split(' ').count());
        }
        found
    }

    fn expect(&mut self, phrase: &str) -> Parsed<()> {
        if self.eat(phrase) {
            return Ok(());
        }
        self.expected(&phrase.to_uppercase())
    }

    fn eat_token(&mut self, token: Token) -> bool {
        self.parser.consume_token(&token)
    }

    fn expect_token(&mut self, token: Token) -> Parsed<()> {
        self.parser.expect_token(&token).map(drop)
    }

    fn expected<T>(&self, wanted: &str) -> Parsed<T> {
        self.parser
            .expected_ref(wanted, self.parser.peek_token_ref())
    }

    /// Refuses the form that starts here.
    fn refuse<T>(&self, form: &str, way_out: &str) -> Parsed<T> {
        let separator = if way_out.is_empty() { "" } else { "; " };
        let place = self.span().start;
        let message = format!("{form}{UNSUPPORTED}{separator}{way_out}{place}");
        Err(ParserError::ParserError(message))
    }

    fn is_name(&self, ahead: usize) -> bool {
        matches!(self.token(ahead), Token::Word(_)) && !self.word(ahead).is_some_and(is_reserved)
    }

    fn name(&mut self) -> Parsed<Ident> {
        if !self.is_name(0) {
            return self.expected("a name");
        }
        self.label()
    }

    /// A name where no keyword could be meant, such as after `AS` or a dot.
    fn label(&mut self) -> Parsed<Ident> {
        let span = self.span();
        let name = self.parser.parse_identifier()?;
        Ok(Ident { span, ..name })
    }

    fn alias(&mut self) -> Parsed<Option<Ident>> {
        let found = self.eat("as") || (self.is_name(0) && !self.is(0, NO_ALIAS));
        found.then(|| self.label()).transpose()
    }

    /// The alias of `name: value`.
    fn prefix_alias(&mut self) -> Parsed<Option<Ident>> {
        if *self.token(1) != Token::Colon {
            return Ok(None);
        }
        let alias = self.label()?;
        self.skip(1);
        Ok(Some(alias))
    }

    fn at_end_of_list(&self) -> bool {
        use Token::{EOF, RBrace, RBracket, RParen, SemiColon};
        matches!(self.token(0), EOF | RBrace | RBracket | RParen | SemiColon) || self.is(0, CLAUSES)
    }

    /// One or more items with commas between them, and perhaps after them.
    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat_token(Token::Comma) && !self.at_end_of_list() {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// Any number of items, and then `end`.
    fn list_until<T>(
        &mut self,
        end: Token,
        item: impl FnMut(&mut Self) -> Parsed<T>,
    ) -> Parsed<Vec<T>> {
        let empty = *self.token(0) == end;
        let items = if empty { Vec::new() } else { self.list(item)? };
        self.expect_token(end).map(|()| items)
    }

    fn bracketed<T>(&mut self, inside: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        self.expect_token(Token::LParen)?;
        let inner = inside(self)?;
        self.expect_token(Token::RParen).map(|()| inner)
    }

    /// One item, or a list of them in brackets.
    fn one_or_more<T>(&mut self, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        match self.token(0) {
            Token::LParen => self.bracketed(|reader| reader.list(item)),
            _ => Ok(vec![item(self)?]),
        }
    }

    /// What `read` gives, if `phrase` comes first.
    fn after<T>(
        &mut self,
        phrase: &str,
        read: impl FnOnce(&mut Self) -> Parsed<T>,
    ) -> Parsed<Option<T>> {
        self.eat(phrase).then(|| read(self)).transpose()
    }

    /// Counts one more link of a chain, each of which puts the tree one level deeper.
    fn link(&self, links: &mut usize, most: usize) -> Parsed<()> {
        *links += 1;
        if *links < most {
            return Ok(());
        }
        let form = format!("a chain of more than {most} terms");
        self.refuse(
            &form,
            "it is too deep, so split it, or list values with IN or VALUES",
        )
    }

    /// Every recursion passes through here.
    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        if self.depth >= depth::MAX_NESTING {
            return Err(ParserError::RecursionLimitExceeded);
        }
        self.depth += 1;
        let result = read(self);
        self.depth -= 1;
        result
    }
}

/// DuckDB's tokens and types. It hands each expression to a [`Reader`], whole.
#[derive(Debug)]
struct Grammar;

macro_rules! supports {
    ($($feature:ident),* $(,)?) => {
        $(fn $feature(&self) -> bool { true })*
    };
}

impl Dialect for Grammar {
    supports!(
        supports_array_typedef_with_brackets,
        supports_from_first_select,
        supports_nested_comments,
        supports_numeric_literal_underscores,
        supports_select_wildcard_exclude,
        supports_select_wildcard_replace,
        supports_string_escape_constant,
        supports_trailing_commas,
    );

    fn dialect(&self) -> TypeId {
        TypeId::of::<DuckDbDialect>()
    }

    fn is_identifier_start(&self, ch: char) -> bool {
        ch.is_ascii_alphabetic() || ch == '_' || !(ch.is_ascii() || ch.is_whitespace())
    }

    fn is_identifier_part(&self, ch: char) -> bool {
        self.is_identifier_start(ch) || ch.is_ascii_digit() || ch == '$'
    }

    fn parse_prefix(&self, parser: &mut Parser) -> Option<Parsed<Expr>> {
        Some(Reader::new(parser).expr())
    }

    fn get_next_precedence(&self, _: &Parser) -> Option<Parsed<u8>> {
        Some(Ok(0))
    }
}
