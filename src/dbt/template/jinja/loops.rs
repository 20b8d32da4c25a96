//! `{% for %}`, and its `loop` variable.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::ast::For;
use super::render::{Flow, Output, Renderer, Site};
use crate::dbt::template::python::{
    Args, Interpreter, Iter, Name, Object, Result, SafeDrop, Value, check_length, check_size, fail,
};

const ATTRIBUTES: [&str; 11] = [
    "index",
    "index0",
    "first",
    "last",
    "length",
    "revindex",
    "revindex0",
    "previtem",
    "nextitem",
    "depth",
    "depth0",
];

/// Items are tested against the loop's `if` only when they are needed, as in Jinja, since the
/// body may change the answer: `for x in xs if x not in seen`.
pub(super) struct Loop {
    node: Arc<For>,
    site: Site,
    depth: usize,
    state: Mutex<LoopState>,
}

struct LoopState {
    untested: Iter,
    ahead: VecDeque<Value>,
    /// How many iterations have begun.
    turns: usize,
    current: Option<Value>,
    previous: Option<Value>,
    /// The last arguments of `loop.changed`.
    watched: Option<Value>,
}

impl Drop for LoopState {
    /// An item may be another loop's `loop`, to any depth, so drop them without overflowing the stack.
    fn drop(&mut self) {
        let items = [self.current.take(), self.previous.take()]
            .into_iter()
            .flatten();
        (items.chain(self.ahead.drain(..))).for_each(|item| drop(SafeDrop(item)));
    }
}

impl Loop {
    /// Finds up to `count` of the items to come.
    fn look_ahead(&self, run: &mut Renderer, count: usize) -> Result<()> {
        while self.state.lock().ahead.len() < count {
            let Some(item) = self.state.lock().untested.next() else {
                break;
            };
            run.spend(1)?;
            let is_wanted = match &self.node.condition {
                None => true,
                Some(condition) => run.scoped(self.site.clone(), |run, site| {
                    run.assign(site, &self.node.target, item.clone())?;
                    Ok(run.evaluate(site, condition)?.is_true())
                })?,
            };
            let mut state = self.state.lock();
            state.ahead.extend(is_wanted.then_some(item));
            check_length(state.ahead.len())?;
        }
        Ok(())
    }

    /// Looks as far ahead as `attribute` needs.
    pub(super) fn prepare(&self, run: &mut Renderer, attribute: &str) -> Result<()> {
        match attribute {
            "last" | "nextitem" => self.look_ahead(run, 1),
            "length" | "revindex" | "revindex0" => self.look_ahead(run, usize::MAX),
            _ => Ok(()),
        }
    }

    fn advance(&self, run: &mut Renderer) -> Result<Option<Value>> {
        self.look_ahead(run, 1)?;
        let mut state = self.state.lock();
        let next = state.ahead.pop_front();
        state.turns += usize::from(next.is_some());
        state.previous = std::mem::replace(&mut state.current, next.clone());
        Ok(next)
    }

    /// `loop(items)`.
    pub(super) fn recurse(&self, run: &mut Renderer, items: &Value) -> Result<Value> {
        if !self.node.is_recursive {
            return fail("`loop` can be called only in a {% for %} that ends with `recursive`");
        }
        let mut output = Output::default();
        run.for_loop(&self.site, &self.node, items, self.depth + 1, &mut output)?;
        Ok(output.text.into())
    }
}

impl Object for Loop {
    fn type_name(&self) -> &'static str {
        "the loop"
    }

    fn attribute(&self, name: &str) -> Option<Value> {
        let state = self.state.lock();
        let (turns, left) = (state.turns, state.ahead.len());
        Some(match name {
            "index" => turns.into(),
            "index0" => turns.saturating_sub(1).into(),
            "first" => (turns == 1).into(),
            "last" => (left == 0).into(),
            "length" => (turns + left).into(),
            "revindex" => (left + 1).into(),
            "revindex0" => left.into(),
            "previtem" => state.previous.clone()?,
            "nextitem" => state.ahead.front()?.clone(),
            "depth" => (self.depth + 1).into(),
            "depth0" => self.depth.into(),
            _ => return None,
        })
    }

    fn attributes(&self) -> Vec<String> {
        ATTRIBUTES.map(str::to_owned).into()
    }

    fn methods(&self) -> &'static str {
        "cycle changed"
    }

    fn call_method(&self, _: &mut dyn Interpreter, name: &str, args: Args) -> Result<Value> {
        if name == "changed" {
            let now = Value::tuple(args.positional);
            let before = self.state.lock().watched.replace(now.clone());
            return Ok((!before.is_some_and(|before| before.equals(&now))).into());
        }
        let turn = self.state.lock().turns.saturating_sub(1);
        match turn.checked_rem(args.positional.len()) {
            Some(index) => Ok(args.positional[index].clone()),
            None => fail("loop.cycle() needs values to cycle through"),
        }
    }
}

impl Renderer<'_> {
    pub(super) fn for_loop(
        &mut self,
        site: &Site,
        node: &Arc<For>,
        items: &Value,
        depth: usize,
        out: &mut Output,
    ) -> Result<Flow> {
        let state = Arc::new(Loop {
            node: Arc::clone(node),
            site: site.clone(),
            depth,
            state: Mutex::new(LoopState {
                untested: items.iter()?,
                ahead: VecDeque::new(),
                turns: 0,
                current: None,
                previous: None,
                watched: None,
            }),
        });
        let (name, mut is_empty) = (Name::from("loop"), true);
        while let Some(item) = state.advance(self)? {
            is_empty = false;
            let flow = self.scoped(site.clone(), |run, inner| {
                run.assign(inner, &node.target, item)?;
                run.set(&name, Value::Object(state.clone()));
                run.body(inner, &node.body, out)
            })?;
            check_size(out.text.len())?;
            if flow == Flow::Break {
                break;
            }
        }
        match is_empty {
            true => self.scoped(site.clone(), |run, inner| {
                run.body(inner, &node.otherwise, out)
            }),
            false => Ok(Flow::Done),
        }
    }
}
