//! The Jinja language, with the `do` and loop control extensions that dbt switches on.
//!
//! Text is parsed once into a tree, which any number of threads may then evaluate. This folder
//! knows nothing of dbt: [`Globals`] supplies every name but Jinja's own.

mod ast;
mod calls;
mod evaluate;
mod filters;
mod globals;
mod lexer;
mod loops;
mod memory;
mod parse;
mod predicates;
mod render;

pub use ast::{MacroDefinition, Statement};
pub use calls::Closure;
pub use globals::FUNCTIONS;
pub use lexer::{Token, next_tag, tokenize};
pub use parse::{parse, parse_definition};
pub use render::{Globals, Renderer};
