//! A cursor over a script's tokens, which hands queries and expressions to their own grammar.

use std::sync::Arc;

use datafusion::common::DataFusionError;
use datafusion::sql::sqlparser::ast::{self, Expr, Ident, VisitMut};
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Location, Token};

use super::{Name, Query};
use crate::sql::parse::Reader as Grammar;
use crate::sql::{depth, errors};

pub(super) enum ParseError {
    Syntax(ParserError),
    Refused(DataFusionError),
}

impl From<ParserError> for ParseError {
    fn from(error: ParserError) -> Self {
        Self::Syntax(error)
    }
}

impl From<DataFusionError> for ParseError {
    fn from(error: DataFusionError) -> Self {
        Self::Refused(error)
    }
}

pub(super) type Parsed<T> = Result<T, ParseError>;

pub(super) struct Reader<'p, 'd> {
    pub parser: &'p mut Parser<'d>,
    pub text: Arc<str>,
}

/// Whether `token` is one of `words`, unquoted and in any case.
pub(super) fn is_word(token: &Token, words: &[&str]) -> bool {
    matches!(token, Token::Word(word) if word.quote_style.is_none()
        && words.iter().any(|wanted| word.value.eq_ignore_ascii_case(wanted)))
}

impl<'d> Reader<'_, 'd> {
    pub fn peek(&self, ahead: usize) -> &Token {
        &self.parser.peek_nth_token_ref(ahead).token
    }

    /// Whether one of `words` comes next.
    pub fn at(&self, words: &[&str]) -> bool {
        is_word(self.peek(0), words)
    }

    pub fn at_end(&self) -> bool {
        matches!(self.peek(0), Token::SemiColon | Token::EOF)
    }

    /// Whether a query starts after `ahead` tokens.
    pub fn at_query(&self, ahead: usize) -> bool {
        let starts = ["select", "from", "with", "values", "pivot", "unpivot"];
        match self.peek(ahead) {
            Token::LParen => {
                *self.peek(ahead + 1) == Token::LParen || is_word(self.peek(ahead + 1), &starts)
            }
            token => is_word(token, &starts),
        }
    }

    /// Takes the words of `phrase` if they all come next.
    pub fn take(&mut self, phrase: &str) -> bool {
        let mut words = phrase.split(' ').enumerate();
        let found = words.all(|(ahead, word)| is_word(self.peek(ahead), &[word]));
        if found {
            phrase.split(' ').for_each(|_| self.parser.advance_token());
        }
        found
    }

    pub fn take_token(&mut self, token: Token) -> bool {
        self.parser.consume_token(&token)
    }

    pub fn need(&mut self, phrase: &str) -> Parsed<()> {
        match self.take(phrase) {
            true => Ok(()),
            false => self.expected(&phrase.to_uppercase()),
        }
    }

    pub fn need_token(&mut self, token: Token) -> Parsed<()> {
        Ok(self.parser.expect_token(&token).map(drop)?)
    }

    pub fn expected<T>(&self, what: &str) -> Parsed<T> {
        Ok(self.parser.expected(what, self.parser.peek_token())?)
    }

    /// An error at the next token.
    pub fn refuse<T>(&self, message: impl std::fmt::Display) -> Parsed<T> {
        Err(errors::at(self.parser.peek_token_ref().span, message).into())
    }

    /// The same for valid SQL that we do not implement.
    pub fn refuse_unsupported<T>(&self, message: impl std::fmt::Display) -> Parsed<T> {
        Err(errors::unsupported_at(self.parser.peek_token_ref().span, message).into())
    }

    /// Refuses the form that `before` and the next word spell. No more is quoted, since the rest of
    /// a statement such as `attach` may hold a password.
    pub fn unsupported<T>(&self, before: &str) -> Parsed<T> {
        match self.peek(0) {
            Token::Word(word) => {
                let form = format!("{before} {}", word.value.to_lowercase());
                self.refuse_unsupported(format!("`{}` is not supported", form.trim()))
            }
            _ if before.is_empty() => self.expected("a statement"),
            _ => self.expected(&format!("more after `{before}`")),
        }
    }

    pub fn skip_to_end(&mut self) {
        while !self.at_end() {
            self.parser.advance_token();
        }
    }

    pub fn identifier(&mut self) -> Parsed<Ident> {
        Ok(self.parser.parse_identifier()?)
    }

    pub fn name(&mut self) -> Parsed<Name> {
        let mut parts = vec![self.identifier()?.value];
        while self.take_token(Token::Period) {
            parts.push(self.identifier()?.value);
        }
        Ok(parts)
    }

    /// Items between commas. A comma may follow the last.
    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.take_token(Token::Comma)
            && !(self.at_end()
                || *self.peek(0) == Token::RParen
                || self.at(&["from", "where", "when"]))
        {
            items.push(item(self)?);
        }
        Ok(items)
    }

    pub fn bracketed<T>(&mut self, item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        self.need_token(Token::LParen)?;
        let items = match self.peek(0) {
            Token::RParen => Vec::new(),
            _ => self.list(item)?,
        };
        self.need_token(Token::RParen)?;
        Ok(items)
    }

    /// A piece of syntax that sqlparser reads, held to the depth that any query is.
    pub fn part<T: VisitMut>(
        &mut self,
        parse: impl FnOnce(&mut Parser<'d>) -> Result<T, ParserError>,
    ) -> Parsed<T> {
        let mut node = parse(self.parser)?;
        depth::limit_syntax(&mut node)?;
        Ok(node)
    }

    pub fn expr(&mut self) -> Parsed<Expr> {
        self.part(Parser::parse_expr)
    }

    pub fn query_tree(&mut self) -> Parsed<Box<ast::Query>> {
        self.part(|parser| Grammar::new(parser).query())
    }

    pub fn table(&mut self) -> Parsed<ast::TableFactor> {
        self.part(|parser| Grammar::new(parser).table())
    }

    pub fn joined_tables(&mut self) -> Parsed<ast::TableWithJoins> {
        self.part(|parser| Grammar::new(parser).joined_tables())
    }

    pub fn cte(&mut self) -> Parsed<ast::Cte> {
        self.part(|parser| Grammar::new(parser).cte())
    }

    pub fn type_syntax(&mut self) -> Parsed<ast::DataType> {
        self.part(|parser| Grammar::new(parser).data_type())
    }

    pub fn query(&mut self) -> Parsed<Query> {
        let tree = self.query_tree()?;
        Ok(self.wrap(tree))
    }

    pub fn wrap(&self, tree: Box<ast::Query>) -> Query {
        Query {
            text: self.text.clone(),
            tree,
        }
    }

    /// What `parse` gives, and the text that it took, as the user wrote it.
    pub fn spelled<T>(
        &mut self,
        parse: impl FnOnce(&mut Self) -> Parsed<T>,
    ) -> Parsed<(T, String)> {
        let start = self.parser.peek_token_ref().span.start;
        let parsed = parse(self)?;
        let end = match self.parser.peek_token_ref() {
            next if next.token == Token::EOF => self.text.len(),
            next => offset(&self.text, next.span.start),
        };
        let text = self.text.get(offset(&self.text, start)..end);
        Ok((parsed, text.unwrap_or_default().trim().to_owned()))
    }
}

/// Lines and columns count from 1, and columns in characters.
fn offset(text: &str, place: Location) -> usize {
    let before = place.line.saturating_sub(1) as usize;
    let line: usize = text.split_inclusive('\n').take(before).map(str::len).sum();
    let columns = text[line..].chars();
    let columns = columns.take(place.column.saturating_sub(1) as usize);
    line + columns.map(char::len_utf8).sum::<usize>()
}
