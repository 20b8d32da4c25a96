//! A parsed template. `at` is always a byte offset into its source.

use std::sync::Arc;

use crate::dbt::template::python::{Name, Operator, Value};

pub enum Statement {
    Text(String),
    Print(Expr),
    Do(Expr),
    /// The branches of `if` and `elif`, and that of `else`.
    If(Vec<(Expr, Vec<Statement>)>, Vec<Statement>),
    For(Arc<For>),
    Set(AssignTarget, Expr),
    With(Vec<(AssignTarget, Expr)>, Vec<Statement>),
    Macro(Arc<MacroDefinition>),
    Break,
    Continue,
}

pub struct For {
    pub target: AssignTarget,
    pub items: Expr,
    pub condition: Option<Expr>,
    pub is_recursive: bool,
    pub body: Vec<Statement>,
    pub otherwise: Vec<Statement>,
}

/// What a value is assigned to.
pub enum AssignTarget {
    Name(Name),
    /// `namespace.attribute`.
    Attribute(Name, Name),
    Tuple(Vec<AssignTarget>),
}

/// A macro, or the body of a `{% call %}`.
pub struct MacroDefinition {
    pub name: Name,
    /// With their defaults.
    pub parameters: Vec<(Name, Option<Expr>)>,
    pub body: Vec<Statement>,
    pub takes: SpecialParams,
}

/// A macro accepts `varargs`, `kwargs` or `caller` only if its body uses that name.
#[derive(Clone, Copy, Default)]
pub struct SpecialParams {
    pub varargs: bool,
    pub kwargs: bool,
    pub caller: bool,
}

pub struct Expr {
    pub at: usize,
    pub kind: ExprKind,
}

pub enum ExprKind {
    Constant(Value),
    Name(Name),
    List(Vec<Expr>),
    Tuple(Vec<Expr>),
    Dict(Vec<(Expr, Expr)>),
    Attribute(Box<Expr>, Name),
    Item(Box<Expr>, Box<Expr>),
    Slice(Box<Expr>, Box<[Option<Expr>; 3]>),
    Call(Box<Expr>, Vec<Argument>),
    Filter(Box<Expr>, Name, Vec<Argument>),
    Test(Box<Expr>, Name, Vec<Argument>),
    Not(Box<Expr>),
    Negative(Box<Expr>),
    Binary(Box<Expr>, Operator, Box<Expr>),
    /// `a < b <= c`, with each comparison as the name of its test, or `not in`.
    Compare(Box<Expr>, Vec<(&'static str, Expr)>),
    And(Box<Expr>, Box<Expr>),
    Or(Box<Expr>, Box<Expr>),
    Concat(Vec<Expr>),
    /// The condition, then the two outcomes.
    Conditional(Box<Expr>, Box<Expr>, Option<Box<Expr>>),
    /// The text of a `{% set %}` or `{% filter %}` block.
    Block(Vec<Statement>),
    /// The `caller` that a `{% call %}` passes.
    Caller(Arc<MacroDefinition>),
}

pub enum Argument {
    Positional(Expr),
    Named(Name, Expr),
    /// `*list`.
    Spread(Expr),
    /// `**dict`.
    SpreadNamed(Expr),
}
