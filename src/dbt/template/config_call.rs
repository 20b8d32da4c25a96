//! The arguments of a template's `config()`, as they are written.

use super::jinja::{Token, tokenize};
use super::python::Source;
use crate::insight::ConfigArgument;

type Tokens<'a, 'b> = &'a [(usize, Token<'b>)];

/// The arguments of the `config()` call in `code` that sets the materialization, or else of the first call.
pub(crate) fn config_arguments(code: &str) -> Vec<ConfigArgument> {
    let source = Source::unnamed(code);
    let tokens = tokenize(&source, 0..code.len()).unwrap_or_default();
    let starts = (1..tokens.len()).filter(|&at| {
        matches!(&tokens[at - 1..], [(_, before), (_, Token::Name("config")), (_, Token::Symbol("(")), ..] if *before != Token::Symbol("."))
    });
    let mut calls: Vec<_> = starts
        .map(|at| arguments(code, &tokens[at + 2..]))
        .collect();
    let is_main = |it: &ConfigArgument| {
        matches!(
            it.key.as_deref(),
            Some("materialized" | "incremental_strategy")
        )
    };
    let main = calls.iter().position(|call| call.iter().any(is_main));
    calls.drain(..).nth(main.unwrap_or(0)).unwrap_or_default()
}

/// The items from the start of `tokens`, which is just inside a call or a dict, to its closing bracket.
fn arguments(code: &str, tokens: Tokens<'_, '_>) -> Vec<ConfigArgument> {
    let (mut found, mut start, mut depth) = (Vec::new(), 0, 0);
    for (at, (end, token)) in tokens.iter().enumerate() {
        match token {
            Token::Symbol("(" | "[" | "{") => depth += 1,
            Token::Symbol(")" | "]" | "}") if depth > 0 => depth -= 1,
            Token::Symbol(symbol @ ("," | ")" | "}")) if depth == 0 => {
                found.extend(argument(code, &tokens[start..at], *end));
                start = at + 1;
                if *symbol != "," {
                    break;
                }
            }
            _ => {}
        }
    }
    found
}

/// One argument, which ends at the offset `end`. A dict is expanded to its entries.
fn argument(code: &str, tokens: Tokens<'_, '_>, end: usize) -> Vec<ConfigArgument> {
    let (key, start) = match tokens {
        [] => return Vec::new(),
        [(_, Token::Symbol("{")), .., (_, Token::Symbol("}"))] => {
            return arguments(code, &tokens[1..]);
        }
        [
            (_, Token::Name(key)),
            (_, Token::Symbol("=")),
            (start, _),
            ..,
        ] => (Some((*key).to_owned()), start),
        [
            (_, Token::Str(key)),
            (_, Token::Symbol(":")),
            (start, _),
            ..,
        ] => (Some(key.trim_start_matches('+').replace('-', "_")), start),
        [(_, Token::Symbol("**")), (start, _), ..] | [(start, _), ..] => (None, start),
    };
    let value = code[*start..end].trim().to_owned();
    vec![ConfigArgument { key, value }]
}
