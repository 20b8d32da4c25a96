//! Cuts a template into text and the tokens within its tags.

use std::ops::Range;
use std::sync::Arc;

use crate::dbt::template::python::{EvalError, EvalErrorKind, Result, Source};

const SYMBOLS: [&str; 25] = [
    "(", ")", ",", ".", "[", "]", "|", "~", "==", "=", "{", "}", ":", "+", "-", "**", "*", "//",
    "/", "%", "!=", "<=", "<", ">=", ">",
];

#[derive(Clone, PartialEq)]
pub enum Token<'a> {
    Text(&'a str),
    /// An operator or bracket, or the opening or closing of a tag.
    Symbol(&'static str),
    Name(&'a str),
    Str(String),
    Int(i128),
    Float(f64),
    End,
}

pub fn syntax_error(source: &Arc<Source>, at: usize, message: impl Into<String>) -> Box<EvalError> {
    EvalError::new(EvalErrorKind::Syntax, message).at(source, at)
}

/// The tokens of `range`, each with its offset. The last is [`Token::End`].
pub fn tokenize(source: &Arc<Source>, range: Range<usize>) -> Result<Vec<(usize, Token<'_>)>> {
    let mut lexer = Lexer {
        source,
        end: range.end,
        rest: &source.text[range],
        tokens: Vec::new(),
    };
    while !lexer.rest.is_empty() {
        lexer.text_and_tag()?;
    }
    lexer.tokens.push((lexer.end, Token::End));
    Ok(lexer.tokens)
}

/// Where the next `{{`, `{%` or `{#` starts.
pub fn next_tag(text: &str) -> Option<usize> {
    let mut braces = text.match_indices('{').map(|(at, _)| at);
    braces.find(|at| text[at + 1..].starts_with(['{', '%', '#']))
}

/// If `text` starts with the tag `{% keyword %}`, what follows it, less any space that it strips.
fn after_tag<'a>(text: &'a str, keyword: &str) -> Option<&'a str> {
    let inside = text.strip_prefix("{%")?.trim_start_matches(['-', '+']);
    after_closing(
        inside.trim_start().strip_prefix(keyword)?.trim_start(),
        "%}",
    )
}

fn after_closing<'a>(text: &'a str, closing: &str) -> Option<&'a str> {
    match text.strip_prefix('-') {
        Some(rest) => rest.strip_prefix(closing).map(str::trim_start),
        None => text.strip_prefix('+').unwrap_or(text).strip_prefix(closing),
    }
}

struct Lexer<'a> {
    source: &'a Arc<Source>,
    end: usize,
    rest: &'a str,
    tokens: Vec<(usize, Token<'a>)>,
}

impl<'a> Lexer<'a> {
    fn at(&self) -> usize {
        self.end - self.rest.len()
    }

    fn error(&self, message: impl Into<String>) -> Box<EvalError> {
        syntax_error(self.source, self.at(), message)
    }

    /// Takes the first `length` bytes as text.
    fn text(&mut self, length: usize) {
        let (text, rest) = self.rest.split_at(length);
        let strips = rest.get(2..).is_some_and(|it| it.starts_with('-'));
        let text = if strips { text.trim_end() } else { text };
        if !text.is_empty() {
            self.tokens.push((self.at(), Token::Text(text)));
        }
        self.rest = rest;
    }

    fn text_and_tag(&mut self) -> Result<()> {
        self.text(next_tag(self.rest).unwrap_or(self.rest.len()));
        if let Some(comment) = self.rest.strip_prefix("{#") {
            let (inside, rest) =
                (comment.split_once("#}")).ok_or_else(|| self.error("this comment has no `#}`"))?;
            let strips = inside.ends_with('-') && inside != "-";
            self.rest = if strips { rest.trim_start() } else { rest };
        } else if let Some(raw) = after_tag(self.rest, "raw") {
            let mut tags = raw.match_indices("{%");
            let (length, rest) = tags
                .find_map(|(at, _)| Some((at, after_tag(&raw[at..], "endraw")?)))
                .ok_or_else(|| self.error("this {% raw %} has no {% endraw %}"))?;
            self.rest = raw;
            self.text(length);
            self.rest = rest;
        } else if self.rest.starts_with("{{") {
            self.tag("{{", "}}")?;
        } else if self.rest.starts_with("{%") {
            self.tag("{%", "%}")?;
        }
        Ok(())
    }

    fn tag(&mut self, opening: &'static str, closing: &'static str) -> Result<()> {
        let (start, mut depth) = (self.at(), 0_usize);
        self.tokens.push((start, Token::Symbol(opening)));
        self.rest = &self.rest[2..];
        self.rest = self.rest.strip_prefix(['-', '+']).unwrap_or(self.rest);
        loop {
            self.rest = self.rest.trim_start();
            let at = self.at();
            // Within a dict, `}}` is two braces.
            if (depth == 0 || closing == "%}")
                && let Some(rest) = after_closing(self.rest, closing)
            {
                self.tokens.push((at, Token::Symbol(closing)));
                self.rest = rest;
                return Ok(());
            }
            let token = match self.rest.chars().next() {
                None => {
                    let message = format!("this `{opening}` has no `{closing}`");
                    return Err(syntax_error(self.source, start, message));
                }
                Some(quote @ ('\'' | '"')) => self.string(quote)?,
                Some('0'..='9') => self.number()?,
                Some(c) if c.is_alphabetic() || c == '_' => {
                    Token::Name(self.take(|c| c.is_alphanumeric() || c == '_'))
                }
                Some(other) => match SYMBOLS.iter().find(|it| self.rest.starts_with(**it)) {
                    Some(symbol) => {
                        self.rest = &self.rest[symbol.len()..];
                        Token::Symbol(symbol)
                    }
                    None => {
                        // Stop here and let the parser report it, since the likely cause is an unclosed tag.
                        self.tokens
                            .push((at, Token::Text(&self.rest[..other.len_utf8()])));
                        self.rest = "";
                        return Ok(());
                    }
                },
            };
            match token {
                Token::Symbol("{") => depth += 1,
                Token::Symbol("}") => depth = depth.saturating_sub(1),
                _ => {}
            }
            self.tokens.push((at, token));
        }
    }

    fn take(&mut self, belongs: impl Fn(char) -> bool) -> &'a str {
        let length = self.rest.find(|c| !belongs(c)).unwrap_or(self.rest.len());
        let (taken, rest) = self.rest.split_at(length);
        self.rest = rest;
        taken
    }

    /// Takes `lead` and the digits after it, if there are any.
    fn digits_after(&mut self, lead: &str) -> bool {
        let rest = self.rest.strip_prefix(lead);
        let Some(rest) = rest.filter(|it| it.starts_with(|c: char| c.is_ascii_digit())) else {
            return false;
        };
        self.rest = rest;
        self.take(|c| c.is_ascii_digit() || c == '_');
        true
    }

    fn number(&mut self) -> Result<Token<'a>> {
        let start = self.rest;
        let bases = [("0x", 16), ("0o", 8), ("0b", 2)];
        let number = match bases.iter().find(|(prefix, _)| start.starts_with(prefix)) {
            Some((_, base)) => {
                let digits = self.take(|c| c.is_ascii_alphanumeric() || c == '_');
                (i128::from_str_radix(&digits[2..].replace('_', ""), *base).ok()).map(Token::Int)
            }
            None => {
                self.digits_after("");
                // `rows.0.1` is two indexes.
                if !matches!(self.tokens.last(), Some((_, Token::Symbol(".")))) {
                    self.digits_after(".");
                    let _ = ["e", "e+", "e-", "E", "E+", "E-"]
                        .iter()
                        .any(|it| self.digits_after(it));
                }
                let text = start[..start.len() - self.rest.len()].replace('_', "");
                match text.contains(['.', 'e', 'E']) {
                    true => text.parse().ok().map(Token::Float),
                    false => text.parse().ok().map(Token::Int),
                }
            }
        };
        number.ok_or_else(|| self.error("this number is malformed or too large"))
    }

    fn string(&mut self, quote: char) -> Result<Token<'a>> {
        let (mut text, mut chars) = (String::new(), self.rest[1..].chars());
        loop {
            match chars.next() {
                None => return Err(self.error(format!("this text has no closing {quote}"))),
                Some(c) if c == quote => break,
                Some('\\') => {
                    let (meant, length) = escape(chars.as_str());
                    text.extend(meant);
                    chars = chars.as_str()[length..].chars();
                }
                Some('\r') if chars.as_str().starts_with('\n') => {}
                Some(c) => text.push(c),
            }
        }
        self.rest = chars.as_str();
        Ok(Token::Str(text))
    }
}

/// The character that a backslash before `rest` stands for, and how many bytes of `rest` it uses. An unknown escape
/// keeps its backslash, so `'\d+'` works as a regex.
fn escape(rest: &str) -> (Option<char>, usize) {
    let code = |digits: Range<usize>, base| {
        let number = u32::from_str_radix(rest.get(digits.clone())?, base).ok()?;
        Some((char::from_u32(number)?, digits.end))
    };
    let found = match rest.chars().next() {
        Some('\n') => return (None, 1),
        Some(c @ ('\\' | '\'' | '"')) => Some((c, 1)),
        Some('x') => code(1..3, 16),
        Some('u') => code(1..5, 16),
        Some('U') => code(1..9, 16),
        Some('0'..='7') => (1..=3).rev().find_map(|length| code(0..length, 8)),
        Some(c) => {
            let mut controls = "abtnvfr".chars().zip('\x07'..);
            controls
                .find(|(letter, _)| *letter == c)
                .map(|(_, it)| (it, 1))
        }
        None => None,
    };
    let (meant, length) = found.unwrap_or(('\\', 0));
    (Some(meant), length)
}
