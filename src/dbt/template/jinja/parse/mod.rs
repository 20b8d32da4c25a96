//! Tokens to a tree: tags here, and expressions in [`expression`].

mod expression;

use std::ops::Range;
use std::sync::Arc;

use super::ast::{
    Argument, AssignTarget, Expr, ExprKind, For, MacroDefinition, SpecialParams, Statement,
};
use super::lexer::{Token, syntax_error, tokenize};
use crate::dbt::template::did_you_mean;
use crate::dbt::template::python::{EvalError, Name, Result, Source};

/// How deep a tree may be, so that dropping it fits on any stack.
const MAX_DEPTH: usize = 300;
const MAX_BYTES: usize = 16 << 20;
const TAGS: [&str; 12] = [
    "if", "for", "set", "do", "call", "macro", "filter", "with", "break", "continue", "raw",
    "print",
];

/// A whole template. As in Jinja, its last newline is not part of it.
pub fn parse(source: &Arc<Source>) -> Result<Vec<Statement>> {
    let text = source.text.strip_suffix('\n').unwrap_or(&source.text);
    let end = text.strip_suffix('\r').unwrap_or(text).len();
    Ok(Parser::new(source, 0..end)?.body(None, &[])?.0)
}

/// The `{% macro %}` or `{% test %}` block at `range`, under `name`.
pub fn parse_definition(
    source: &Arc<Source>,
    range: Range<usize>,
    name: &str,
) -> Result<MacroDefinition> {
    let mut parser = Parser::new(source, range)?;
    parser.expect("{%")?;
    let (at, keyword) = (parser.at(), parser.word("a tag")?);
    parser.word("a name")?;
    let parameters = parser.parameters()?;
    parser.definition((at, keyword), name.into(), parameters)
}

/// Where a block's opening tag is, and its keyword.
type Opening<'a> = (usize, &'a str);

struct Parser<'a> {
    source: &'a Arc<Source>,
    /// In reverse.
    tokens: Vec<(usize, Token<'a>)>,
    depth: usize,
    /// Whether `break` has a loop to leave.
    is_in_loop: bool,
    /// Which of `varargs`, `kwargs` and `caller` the current macro has used so far.
    named: SpecialParams,
}

impl<'a> Parser<'a> {
    fn new(source: &'a Arc<Source>, range: Range<usize>) -> Result<Self> {
        if range.len() > MAX_BYTES {
            let limit = MAX_BYTES >> 20;
            let message = format!("this template is longer than {limit} MB; split it");
            return Err(syntax_error(source, range.start, message));
        }
        let mut tokens = tokenize(source, range)?;
        tokens.reverse();
        Ok(Self {
            source,
            tokens,
            depth: 0,
            is_in_loop: false,
            named: SpecialParams::default(),
        })
    }

    fn ahead(&self, count: usize) -> &Token<'a> {
        let found = self.tokens.iter().rev().nth(count);
        found.map_or(&Token::End, |(_, token)| token)
    }

    fn peek(&self) -> &Token<'a> {
        self.ahead(0)
    }

    fn at(&self) -> usize {
        self.tokens.last().map_or(0, |(at, _)| *at)
    }

    fn next(&mut self) -> Token<'a> {
        let next = self.tokens.pop_if(|(_, token)| *token != Token::End);
        next.map_or(Token::End, |(_, token)| token)
    }

    /// Whether this symbol or keyword comes next.
    fn sees(&self, wanted: &str) -> bool {
        match self.peek() {
            Token::Symbol(found) => *found == wanted,
            Token::Name(found) => *found == wanted,
            _ => false,
        }
    }

    fn eat(&mut self, wanted: &str) -> bool {
        let found = self.sees(wanted);
        if found {
            self.next();
        }
        found
    }

    fn unexpected(&self, wanted: &str) -> Box<EvalError> {
        let found = match self.peek() {
            Token::Symbol("{") if *self.ahead(1) == Token::Symbol("{") => {
                "`{{`; within a tag, write the expression without braces".to_owned()
            }
            Token::Symbol(text) => format!("`{text}`"),
            Token::Text(text) | Token::Name(text) => format!("`{text}`"),
            Token::Str(_) => "text in quotes".to_owned(),
            Token::Int(_) | Token::Float(_) => "a number".to_owned(),
            Token::End => "the end of the template".to_owned(),
        };
        let message = format!("Jinja expects {wanted} here, not {found}");
        syntax_error(self.source, self.at(), message)
    }

    fn expect(&mut self, wanted: &str) -> Result<()> {
        match self.eat(wanted) {
            true => Ok(()),
            false => Err(self.unexpected(&format!("`{wanted}`"))),
        }
    }

    fn word(&mut self, what: &str) -> Result<&'a str> {
        let Token::Name(name) = *self.peek() else {
            return Err(self.unexpected(what));
        };
        self.next();
        Ok(name)
    }

    fn name(&mut self) -> Result<Name> {
        self.word("a name").map(Name::from)
    }

    /// Counts one more level, until the enclosing [`Self::nested`] ends.
    fn deepen(&mut self) -> Result<()> {
        self.depth += 1;
        match self.depth > MAX_DEPTH {
            true => Err(syntax_error(
                self.source,
                self.at(),
                format!(
                    "this Jinja is nested too deep, past {MAX_DEPTH} levels; move parts of it to macros or {{% set %}}"
                ),
            )),
            false => Ok(()),
        }
    }

    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outer = self.depth;
        self.deepen()?;
        let parsed = stacker::maybe_grow(128 << 10, 2 << 20, || parse(self));
        self.depth = outer;
        parsed
    }

    /// The rest of the opening tag, if there is one, and the statements up to one of `ends`.
    fn body(
        &mut self,
        opening: Option<Opening>,
        ends: &[&str],
    ) -> Result<(Vec<Statement>, &'a str)> {
        if opening.is_some() {
            self.eat(":");
            self.expect("%}")?;
        }
        let (mut body, last) = (Vec::new(), ends.last().copied().unwrap_or_default());
        loop {
            match (self.next(), opening) {
                (Token::Text(text), _) if text.contains('\r') => {
                    body.push(Statement::Text(
                        text.replace("\r\n", "\n").replace('\r', "\n"),
                    ));
                }
                (Token::Text(text), _) => body.push(Statement::Text(text.to_owned())),
                (Token::Symbol("{{"), _) => {
                    body.push(Statement::Print(self.tuple(true)?));
                    self.expect("}}")?;
                }
                (Token::End, None) => return Ok((body, "")),
                (Token::End, Some((at, keyword))) => {
                    let message = format!("this {{% {keyword} %}} has no {{% {last} %}}");
                    return Err(syntax_error(self.source, at, message));
                }
                _ => {
                    let (at, keyword) = (self.at(), self.word("a tag")?);
                    if ends.contains(&keyword) {
                        return Ok((body, keyword));
                    }
                    let Some(statement) = self.nested(|parser| parser.statement((at, keyword)))?
                    else {
                        return Err(syntax_error(self.source, at, unknown_tag(keyword, ends)));
                    };
                    body.push(statement);
                    self.expect("%}")?;
                }
            }
        }
    }

    /// Parses a body that runs like a function, so that `break` in it cannot leave an enclosing loop.
    fn enclosed(&mut self, opening: Opening) -> Result<Vec<Statement>> {
        let outer = std::mem::take(&mut self.is_in_loop);
        let (body, _) = self.body(Some(opening), &[&format!("end{}", opening.1)])?;
        self.is_in_loop = outer;
        Ok(body)
    }

    /// `None` if there is no such tag.
    fn statement(&mut self, opening: Opening) -> Result<Option<Statement>> {
        let (at, keyword) = opening;
        Ok(Some(match keyword {
            "if" => self.conditional(opening)?,
            "for" => Statement::For(Arc::new(self.for_loop(opening)?)),
            "do" => Statement::Do(self.tuple(true)?),
            "print" => Statement::Print(self.tuple(true)?),
            "set" => {
                let target = self.targets()?;
                match self.eat("=") {
                    true => Statement::Set(target, self.tuple(true)?),
                    false => Statement::Set(target, self.filtered_block(opening, false)?),
                }
            }
            "filter" => Statement::Print(self.filtered_block(opening, true)?),
            "with" => {
                let mut values = Vec::new();
                while !self.sees("%}") && (values.is_empty() || self.eat(",")) {
                    let target = self.target()?;
                    self.expect("=")?;
                    values.push((target, self.expression()?));
                }
                Statement::With(values, self.body(Some(opening), &["endwith"])?.0)
            }
            "macro" => {
                let (name, parameters) = (self.name()?, self.parameters()?);
                Statement::Macro(Arc::new(self.definition(opening, name, parameters)?))
            }
            "call" => Statement::Print(self.call_block(opening)?),
            "break" | "continue" if !self.is_in_loop => {
                let message = format!("this {{% {keyword} %}} is not directly within a loop");
                return Err(syntax_error(self.source, at, message));
            }
            "break" => Statement::Break,
            "continue" => Statement::Continue,
            _ => return Ok(None),
        }))
    }

    fn conditional(&mut self, opening: Opening) -> Result<Statement> {
        let mut branches = Vec::new();
        loop {
            let condition = self.tuple(true)?;
            let (body, end) = self.body(Some(opening), &["elif", "else", "endif"])?;
            branches.push((condition, body));
            let otherwise = match end {
                "elif" => continue,
                "else" => self.body(Some(opening), &["endif"])?.0,
                _ => Vec::new(),
            };
            return Ok(Statement::If(branches, otherwise));
        }
    }

    fn for_loop(&mut self, opening: Opening) -> Result<For> {
        let target = self.targets()?;
        self.expect("in")?;
        let items = self.tuple(false)?;
        let condition = self.eat("if").then(|| self.expression()).transpose()?;
        let is_recursive = self.eat("recursive");
        let outer = std::mem::replace(&mut self.is_in_loop, true);
        let (body, end) = self.body(Some(opening), &["else", "endfor"])?;
        self.is_in_loop = outer;
        let otherwise = match end {
            "else" => self.body(Some(opening), &["endfor"])?.0,
            _ => Vec::new(),
        };
        Ok(For {
            target,
            items,
            condition,
            is_recursive,
            body,
            otherwise,
        })
    }

    /// The filters in a tag, applied to the text of its block.
    fn filtered_block(&mut self, opening: Opening, mut needs_filter: bool) -> Result<Expr> {
        let mut filters = Vec::new();
        while std::mem::take(&mut needs_filter) || self.eat("|") {
            self.deepen()?;
            filters.push((self.name()?, self.optional_arguments()?));
        }
        let mut kind = ExprKind::Block(self.enclosed(opening)?);
        let at = opening.0;
        for (name, arguments) in filters {
            kind = ExprKind::Filter(Box::new(Expr { at, kind }), name, arguments);
        }
        Ok(Expr { at, kind })
    }

    fn call_block(&mut self, opening: Opening) -> Result<Expr> {
        let parameters = self.sees("(").then(|| self.parameters()).transpose()?;
        let mut call = self.expression()?;
        let ExprKind::Call(_, arguments) = &mut call.kind else {
            return Err(self.unexpected("the call of a macro"));
        };
        let caller = self.definition(opening, "caller".into(), parameters.unwrap_or_default())?;
        let (at, kind) = (opening.0, ExprKind::Caller(Arc::new(caller)));
        arguments.push(Argument::Named("caller".into(), Expr { at, kind }));
        Ok(call)
    }

    fn parameters(&mut self) -> Result<Vec<(Name, Option<Expr>)>> {
        self.expect("(")?;
        self.separated(")", |parser| {
            let name = parser.name()?;
            if parser.eat(":") {
                parser.annotation()?;
            }
            Ok((
                name,
                parser.eat("=").then(|| parser.expression()).transpose()?,
            ))
        })
    }

    /// dbt allows a type such as `list[str]`, and does nothing with it.
    fn annotation(&mut self) -> Result<()> {
        self.word("a type")?;
        if self.eat("[") {
            self.separated("]", |parser| parser.nested(Self::annotation))?;
        }
        Ok(())
    }

    fn definition(
        &mut self,
        opening: Opening,
        name: Name,
        parameters: Vec<(Name, Option<Expr>)>,
    ) -> Result<MacroDefinition> {
        let outer = std::mem::take(&mut self.named);
        let body = self.enclosed(opening)?;
        let mut takes = self.named;
        self.named = SpecialParams {
            varargs: outer.varargs || takes.varargs,
            kwargs: outer.kwargs || takes.kwargs,
            caller: outer.caller || takes.caller,
        };
        if opening.1 == "call" {
            // Within the block, these names are still those of the macro around it.
            takes = SpecialParams::default();
        }
        Ok(MacroDefinition {
            name,
            parameters,
            body,
            takes,
        })
    }

    /// Items with commas between them, up to and with `closing`.
    fn separated<T>(
        &mut self,
        closing: &str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(closing) {
            items.push(item(self)?);
            if !self.eat(",") && !self.sees(closing) {
                return Err(self.unexpected(&format!("`,` or `{closing}`")));
            }
        }
        Ok(items)
    }

    fn targets(&mut self) -> Result<AssignTarget> {
        let first = self.target()?;
        if !self.sees(",") {
            return Ok(first);
        }
        let mut targets = vec![first];
        while self.eat(",") && !self.sees("in") && !self.sees("=") && !self.sees(")") {
            targets.push(self.target()?);
        }
        Ok(AssignTarget::Tuple(targets))
    }

    fn target(&mut self) -> Result<AssignTarget> {
        if self.eat("(") {
            let targets = self.nested(Self::targets)?;
            self.expect(")")?;
            return Ok(targets);
        }
        let name = self.name()?;
        Ok(match self.eat(".") {
            true => AssignTarget::Attribute(name, self.name()?),
            false => AssignTarget::Name(name),
        })
    }
}

/// `ends` are the tags that would close the innermost block.
fn unknown_tag(keyword: &str, ends: &[&str]) -> String {
    let hint = did_you_mean(keyword, ends.iter().copied().chain(TAGS));
    let closes = keyword.starts_with("end") || ["else", "elif"].contains(&keyword);
    match (keyword, ends.last()) {
        ("include" | "import" | "from" | "extends" | "block" | "autoescape", _) => {
            format!("{{% {keyword} %}} is not supported; put shared text into a macro")
        }
        (_, Some(end)) if closes && hint.is_empty() => {
            format!("Jinja expects {{% {end} %}} before this {{% {keyword} %}}")
        }
        (_, None) if closes => format!("this {{% {keyword} %}} has no block to close"),
        _ => format!("Jinja has no tag `{keyword}`{hint}"),
    }
}
