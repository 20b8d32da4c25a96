//! Runs statements, and keeps the scopes of variables.

use std::fmt::Write;
use std::sync::Arc;

use super::ast::{AssignTarget, Statement};
use super::calls::Closure;
use super::globals::{self, Namespace};
use super::memory::MemoryTracker;
use crate::dbt::template::did_you_mean;
use crate::dbt::template::python::{Name, Result, Source, Value, check_length, check_size, fail};

/// The step limit for one render. A step is roughly one operation or loop iteration.
const MAX_STEPS: usize = if cfg!(test) { 300_000 } else { 20_000_000 };

/// The names that a template does not set itself.
pub trait Globals {
    /// `package` is that of the template or macro that asks.
    fn get(&self, name: &str, package: &str) -> Option<Value>;
    /// An undefined value for `name`, whose error suggests the nearest global or one of `locals`.
    fn explain(&self, name: Name, locals: Vec<Name>) -> Value;
    fn now(&self) -> chrono::DateTime<chrono::Utc>;
    /// Reports a macro call made directly by the template, not by another macro.
    fn called(&self, _package: &str, _name: &str) {}
}

/// One render of one template, with all the macros that it calls.
pub struct Renderer<'a> {
    pub(super) globals: &'a dyn Globals,
    frames: Vec<Frame>,
    frames_made: usize,
    steps: usize,
    pub(super) memory: MemoryTracker,
    /// How many calls are open.
    pub(super) depth: usize,
    /// Whether attributes and calls on an undefined value succeed, as they do while dbt parses.
    pub(super) is_lenient: bool,
    /// Whether `as_bool`, `as_number` and `as_native` convert, as they do in dbt's YAML files.
    pub(super) is_native: bool,
}

/// The variables of one macro call, loop iteration or block.
struct Frame {
    id: usize,
    variables: Vec<(Name, Value)>,
    within: Site,
}

/// The lexical environment of some code: its source, and its enclosing frame if any.
#[derive(Clone)]
pub struct Site {
    pub source: Arc<Source>,
    /// The frame's index and id. The id detects that the frame has ended and its slot was reused.
    frame: Option<(usize, usize)>,
}

impl Site {
    pub fn top(source: Arc<Source>) -> Self {
        Self {
            source,
            frame: None,
        }
    }
}

/// What a body has printed.
#[derive(Default)]
pub(super) struct Output {
    pub text: String,
    /// The value, if that is all that was printed.
    only: Option<Value>,
    pieces: usize,
}

/// How a body ended.
#[derive(PartialEq)]
pub(super) enum Flow {
    Done,
    Break,
    Continue,
}

impl<'a> Renderer<'a> {
    pub fn new(globals: &'a dyn Globals, is_lenient: bool) -> Self {
        Self {
            globals,
            frames: Vec::new(),
            frames_made: 0,
            steps: 0,
            memory: MemoryTracker::default(),
            depth: 0,
            is_lenient,
            is_native: false,
        }
    }

    pub fn text(&mut self, source: &Arc<Source>, body: &[Statement]) -> Result<String> {
        Ok(self.capture(Site::top(Arc::clone(source)), body)?.text)
    }

    /// Like [`Self::text`], but a template that prints one value and nothing else gives that value.
    pub fn native(&mut self, source: &Arc<Source>, body: &[Statement]) -> Result<Value> {
        self.is_native = true;
        let output = self.capture(Site::top(Arc::clone(source)), body)?;
        Ok(match output.only {
            Some(value) if output.pieces == 1 => value,
            _ => output.text.into(),
        })
    }

    pub(super) fn capture(&mut self, within: Site, body: &[Statement]) -> Result<Output> {
        let mut output = Output::default();
        self.scoped(within, |run, site| run.body(site, body, &mut output))?;
        Ok(output)
    }

    /// Runs `work` with variables of its own.
    pub(super) fn scoped<T>(
        &mut self,
        within: Site,
        work: impl FnOnce(&mut Self, &Site) -> Result<T>,
    ) -> Result<T> {
        self.frames_made += 1;
        let site = Site {
            source: Arc::clone(&within.source),
            frame: Some((self.frames.len(), self.frames_made)),
        };
        self.frames.push(Frame {
            id: self.frames_made,
            variables: Vec::new(),
            within,
        });
        let result = work(self, &site);
        self.frames.pop();
        result
    }

    fn variables(&self, site: &Site) -> impl Iterator<Item = &(Name, Value)> {
        let frame = |site: &Site| {
            let (index, id) = site.frame?;
            self.frames.get(index).filter(|frame| frame.id == id)
        };
        let frames = std::iter::successors(frame(site), move |inner| frame(&inner.within));
        frames.flat_map(|frame| &frame.variables)
    }

    pub(super) fn get(&self, site: &Site, name: &Name) -> Value {
        let local = self.variables(site).find(|(known, _)| known == name);
        (local.map(|(_, value)| value.clone()))
            .or_else(|| self.globals.get(name, &site.source.package))
            .or_else(|| globals::get(name))
            .unwrap_or_else(|| {
                let locals = self.variables(site).map(|(name, _)| name.clone());
                self.globals.explain(name.clone(), locals.collect())
            })
    }

    /// Sets a variable of the innermost scope.
    pub(super) fn set(&mut self, name: &Name, value: Value) {
        let Some(Frame { variables, .. }) = self.frames.last_mut() else {
            return;
        };
        match variables.iter_mut().find(|(known, _)| known == name) {
            Some((_, old)) => *old = value,
            None => variables.push((name.clone(), value)),
        }
    }

    pub(super) fn assign(
        &mut self,
        site: &Site,
        target: &AssignTarget,
        value: Value,
    ) -> Result<()> {
        match target {
            AssignTarget::Name(name) => self.set(name, value),
            AssignTarget::Attribute(owner, name) => {
                match self.get(site, owner).defined()?.downcast::<Namespace>() {
                    Some(namespace) => namespace.0.insert(Value::Str(name.clone()), value)?,
                    None => {
                        return fail(format!(
                            "`{owner}` is not a namespace(), so `{name}` cannot be set; change a dict with update()"
                        ));
                    }
                }
            }
            AssignTarget::Tuple(targets) => {
                let values = value.to_vec()?;
                if values.len() != targets.len() && !(value.is_undefined() && self.is_lenient) {
                    let (wanted, found) = (targets.len(), values.len());
                    value.defined()?;
                    return fail(format!("{wanted} names are set here, from {found} values"));
                }
                for (target, value) in targets.iter().zip(values) {
                    self.assign(site, target, value)?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn spend(&mut self, steps: usize) -> Result<()> {
        self.steps += steps;
        match self.steps > MAX_STEPS {
            true => fail(format!(
                "the template has not finished after {MAX_STEPS} steps; does it loop without end?"
            )),
            false => Ok(()),
        }
    }

    /// Charges the steps for creating a value, and fails if it is too large.
    pub(super) fn made(&mut self, value: Value) -> Result<Value> {
        let steps = match &value {
            Value::Str(text) => check_size(text.len()).map(|()| text.len() / 256)?,
            Value::List(_) | Value::Tuple(_) => {
                let len = value.len().unwrap_or(0);
                check_length(len).map(|()| len / 16)?
            }
            Value::Dict(_) | Value::Set(_) => value.len().unwrap_or(0) / 16,
            _ => 0,
        };
        self.memory.note(&value)?;
        self.spend(1 + steps).map(|()| value)
    }

    #[recursive::recursive]
    pub(super) fn body(
        &mut self,
        site: &Site,
        body: &[Statement],
        out: &mut Output,
    ) -> Result<Flow> {
        for statement in body {
            match self.statement(site, statement, out)? {
                Flow::Done => {}
                leaving => return Ok(leaving),
            }
        }
        Ok(Flow::Done)
    }

    fn statement(&mut self, site: &Site, statement: &Statement, out: &mut Output) -> Result<Flow> {
        match statement {
            Statement::Text(text) => {
                out.text.push_str(text);
                self.steps += text.len() / 32;
                out.pieces += 1;
            }
            Statement::Print(expr) => {
                let value = self.evaluate(site, expr)?;
                let before = out.text.len();
                let _ = write!(out.text, "{value}");
                // Each active call has its own output buffer, so charging steps here bounds their total size.
                let spent = self.spend((out.text.len() - before) / 32);
                (check_size(out.text.len()).and(spent))
                    .map_err(|fault| fault.at(&site.source, expr.at))?;
                out.only = Some(value);
                out.pieces += 1;
            }
            Statement::Do(expr) => drop(self.evaluate(site, expr)?),
            Statement::If(branches, otherwise) => {
                for (condition, body) in branches {
                    if self.evaluate(site, condition)?.is_true() {
                        return self.body(site, body, out);
                    }
                }
                return self.body(site, otherwise, out);
            }
            Statement::For(node) => {
                let items = self.evaluate(site, &node.items)?;
                let flow = self.for_loop(site, node, &items, 0, out);
                return flow.map_err(|fault| fault.at(&site.source, node.items.at));
            }
            Statement::Set(target, expr) => {
                let value = self.evaluate(site, expr)?;
                (self.assign(site, target, value)).map_err(|it| it.at(&site.source, expr.at))?;
            }
            Statement::With(values, body) => {
                return self.scoped(site.clone(), |run, inner| {
                    for (target, expr) in values {
                        let value = run.evaluate(site, expr)?;
                        run.assign(inner, target, value)?;
                    }
                    run.body(inner, body, out)
                });
            }
            Statement::Macro(definition) => {
                let closure = Closure::within(site.clone(), Arc::clone(definition));
                self.set(&definition.name, Value::object(closure));
            }
            Statement::Break => return Ok(Flow::Break),
            Statement::Continue => return Ok(Flow::Continue),
        }
        Ok(Flow::Done)
    }
}

/// The error for an unknown filter or test. `known` is separated by spaces.
pub(super) fn unknown<T>(what: &str, name: &str, known: &str) -> Result<T> {
    let hint = did_you_mean(name, known.split(' '));
    fail(format!("Jinja has no {what} `{name}`{hint}"))
}
