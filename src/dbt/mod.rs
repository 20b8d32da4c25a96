//! Everything that knows dbt: its project files, Jinja, commands and artifacts. Only with the `dbt` feature.
//!
//! [`project`] reads files into a graph of nodes, rendering them with [`template`]. [`run`] turns
//! each node into a typed [`Model`](crate::Model) for the engine.

mod insight;
pub(crate) mod project;
mod report;
pub(crate) mod run;
mod template;
mod wording;
