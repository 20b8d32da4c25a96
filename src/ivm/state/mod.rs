//! State tables: the rows that a view keeps beside its own, so that a change need not read what came before.
//!
//! Each stands for one aggregate or limit of the query, which then reads it like an input.
//! `totals.rs` and `top_k.rs` say what they hold, and `build.rs` which are worth keeping.

mod additive;
mod build;
mod candidates;
mod change;
mod columns;
mod merge;
mod top_k;
mod totals;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use chrono::{DateTime, Utc};
use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{UInt32Type, UInt64Type};
use datafusion::common::TableReference;
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::logical_expr::{LogicalPlan, SubqueryAlias};
use futures::future::BoxFuture;
use itertools::Itertools;
use roaring::RoaringTreemap;

use super::cost::{Scale, scanned_rows};
use super::delta::{Changed, Weighted};
use super::determinism::Ties;
use super::parameters::at_time;
use super::plans::{columns, project, stacked};
use super::root::{Groups, addresses_of};
use super::{Delta, DeltaPlanner, Obstacle, ViewState};
use crate::error::Result;
use crate::exec::{Spool, conform, fold};
use crate::scan::{FileSet, FileTable};
use crate::sql::unique_scan;
use crate::table::TableVersion;
pub(crate) use additive::Additive;
pub(super) use build::may_keep_state;
use candidates::{Candidate, candidates};
pub(crate) use change::{StateChange, StateEdit};
use top_k::TopK;
use totals::{Kind, Totals, key_name};

/// Starts the alias under which a plan reads a state table.
const PREFIX: &str = "__accrete_state_";

/// Whether `plan` is the rows of a state table. Its changes are known, and not derived from what lies below it.
pub(super) fn is_state(plan: &LogicalPlan) -> bool {
    matches!(plan, LogicalPlan::SubqueryAlias(it) if it.alias.table().starts_with(PREFIX))
}

fn alias(id: &str) -> TableReference {
    TableReference::bare(format!("{PREFIX}{id}"))
}

/// Two plans with the same columns, which have the same rows if a state table is right.
pub(crate) struct StateCheck {
    /// What the state is of, such as `aggregate by (day)`.
    pub name: String,
    pub expected: LogicalPlan,
    pub stored: LogicalPlan,
}

enum State {
    Totals(Totals),
    TopK(TopK),
}

impl State {
    fn of(candidate: &Candidate, scale: Scale) -> Result<Option<Self>> {
        Ok(match &candidate.plan {
            LogicalPlan::Aggregate(node) => Totals::of(node)?.map(Self::Totals),
            LogicalPlan::Limit(node) => TopK::of(node, scale)?.map(Self::TopK),
            _ => None,
        })
    }

    /// All its rows, with the stored columns.
    fn definition(&self) -> &LogicalPlan {
        match self {
            Self::Totals(it) => &it.definition,
            Self::TopK(it) => &it.definition,
        }
    }

    /// What the query needs of each of the stored `rows`.
    fn outputs(&self, rows: LogicalPlan) -> Result<LogicalPlan> {
        match self {
            Self::Totals(it) => it.outputs(rows),
            Self::TopK(it) => it.outputs(rows),
        }
    }

    fn name(&self) -> String {
        match self {
            Self::Totals(it) => it.name(),
            Self::TopK(_) => "limit".into(),
        }
    }

    fn change(&self, id: &str, edit: StateEdit) -> StateChange {
        let key = match self {
            Self::Totals(it) => (0..it.keys.len()).map(key_name).collect(),
            Self::TopK(_) => Vec::new(),
        };
        let id = id.to_owned();
        StateChange { id, key, edit }
    }
}

/// A state table's new rows, which have been computed.
enum Edit {
    Whole(LogicalPlan),
    Groups(Groups),
}

/// A state, and a plan for all its rows as they are now.
struct Current {
    state: State,
    rows: LogicalPlan,
    is_top: bool,
}

/// The state tables of one run.
pub(super) struct States<'a> {
    ivm: &'a DeltaPlanner,
    stored: &'a BTreeMap<String, Arc<TableVersion>>,
    last: &'a ViewState,
    then: Option<DateTime<Utc>>,
    current: HashMap<String, Current>,
    pub changes: Vec<StateChange>,
    pub complete: BTreeSet<String>,
    pub notes: Vec<String>,
    pub estimate: f64,
}

fn scan(table: FileTable) -> Result<LogicalPlan> {
    Ok(unique_scan("state", Arc::new(table))?)
}

impl<'a> States<'a> {
    pub fn new(
        ivm: &'a DeltaPlanner,
        stored: &'a BTreeMap<String, Arc<TableVersion>>,
        last: &'a ViewState,
    ) -> Self {
        Self {
            ivm,
            stored,
            last,
            then: last.clock(),
            current: HashMap::new(),
            changes: Vec::new(),
            complete: BTreeSet::new(),
            notes: Vec::new(),
            estimate: 0.0,
        }
    }

    pub fn note_estimate(&mut self, share: f64) {
        self.estimate = self.estimate.max(share);
    }

    /// `plan`, reading the state tables that are current in the place of the parts that they stand for.
    pub fn substitute(&self, plan: &LogicalPlan) -> Result<LogicalPlan> {
        if self.current.is_empty() {
            return Ok(plan.clone());
        }
        let replaced = plan.clone().transform_down_with_subqueries(|node| {
            let found = candidates::id(&node).and_then(|id| self.current.get_key_value(&id));
            let Some((
                id,
                Current {
                    state,
                    rows,
                    is_top,
                },
            )) = found
            else {
                return Ok(Transformed::no(node));
            };
            let outputs = Arc::new(state.outputs(rows.clone())?);
            let outputs = LogicalPlan::SubqueryAlias(SubqueryAlias::try_new(outputs, alias(id))?);
            let rows = match state {
                State::Totals(it) => it.finish(outputs)?,
                State::TopK(it) => it.finish(outputs, *is_top)?,
            };
            Ok(Transformed::new(rows, true, TreeNodeRecursion::Jump))
        });
        Ok(replaced?.data)
    }

    /// How many rows of its inputs `query` reads beside its state. `None` if it reads no input.
    pub fn unkept_rows(&self, query: &LogicalPlan) -> Result<Option<f64>> {
        let mut rows = None;
        self.substitute(query)?.apply_with_subqueries(|node| {
            if let LogicalPlan::TableScan(_) = node {
                *rows.get_or_insert(0.0) += scanned_rows(node);
            }
            Ok(match is_state(node) {
                true => TreeNodeRecursion::Jump,
                false => TreeNodeRecursion::Continue,
            })
        })?;
        Ok(rows)
    }

    /// Brings the stored state of `query` up to date, and adds its changes to `changed`.
    pub fn update<'b>(
        &'b mut self,
        query: &'b LogicalPlan,
        changed: &'b mut Changed,
    ) -> BoxFuture<'b, Result<()>> {
        Box::pin(async move {
            let candidates = if self.stored.is_empty() {
                Vec::new()
            } else {
                candidates(query)
            };
            for candidate in candidates {
                let id = &candidate.id;
                let Some(table) = self
                    .stored
                    .get(id)
                    .filter(|_| !self.current.contains_key(id))
                else {
                    continue;
                };
                // What reads it holds sums of its rows, so it cannot just be left out.
                let state = State::of(&candidate, self.ivm.scale)?
                    .ok_or(Obstacle::Failed("its state has another form".into()))?;
                let (files, mut is_complete) = (table.files(), self.last.complete.contains(id));
                let edit = match &state {
                    State::Totals(it) => it.update(self, changed, files).await,
                    State::TopK(it) => it.update(self, changed, files, &mut is_complete).await,
                };
                let edit = match edit.map_err(Obstacle::of) {
                    Ok(edit) => edit,
                    Err(obstacle) => {
                        let obstacle = obstacle?;
                        tracing::debug!(rule = "state computed whole");
                        obstacle.warn_if_unexpected(&self.ivm.planner);
                        self.notes.push(format!(
                            "{}: computed whole, since {obstacle}",
                            state.name()
                        ));
                        let rows = self.compute(&state).await?;
                        is_complete =
                            matches!(&state, State::TopK(it) if rows.rows() < it.capacity);
                        Some(Edit::Whole(rows.plan()))
                    }
                };
                self.complete.extend(is_complete.then(|| id.clone()));
                self.apply(&candidate, state, files, edit, changed).await?;
            }
            Ok(())
        })
    }

    /// The exact and consolidated delta of `plan`, which feeds the state in `files`.
    async fn delta(
        &mut self,
        plan: &LogicalPlan,
        changed: &Changed,
        files: &FileSet,
    ) -> Result<Option<Weighted>> {
        let plan = self.substitute(plan)?;
        let Some(assessed) = self
            .ivm
            .assess(&plan, self.then, changed, Some(files))
            .await?
        else {
            return Ok(None);
        };
        let root = assessed.node(changed);
        assessed.check_exact(&root)?;
        self.note_estimate(assessed.share);
        root.describe(&mut self.notes);
        let ties = Ties::for_delta(&root);
        self.ivm.refusing(ties).consolidated(&root).await
    }

    /// All rows of `state`, from the nearest state below it.
    async fn compute(&self, state: &State) -> Result<Spool> {
        let planner = &self.ivm.planner;
        let rows = at_time(&self.substitute(state.definition())?, planner.now())?;
        let rows = fold(planner, rows).await?;
        match state {
            State::Totals(_) => planner.evaluate(rows).await,
            State::TopK(_) => planner.hold(rows).await,
        }
    }

    async fn apply(
        &mut self,
        candidate: &Candidate,
        state: State,
        files: &Arc<FileSet>,
        edit: Option<Edit>,
        changed: &mut Changed,
    ) -> Result<()> {
        let (id, all) = (&candidate.id, scan(FileTable::new(files.clone()))?);
        let (rows, edit, delta) = match edit {
            None => (all, StateEdit::Keep, None),
            Some(Edit::Whole(rows)) => (
                rows.clone(),
                StateEdit::Replace(rows.clone()),
                Some((rows, all)),
            ),
            Some(Edit::Groups(Groups {
                stored,
                rows: arrive,
            })) => {
                let retire = addresses_of(stored.clone())?;
                let kept = scan(self.without(files, retire.clone()).await?)?;
                let delta = Some((arrive.clone(), conform(stored, &files.schema)?));
                (
                    stacked(vec![kept, arrive.clone()])?,
                    StateEdit::Update { retire, arrive },
                    delta,
                )
            }
        };
        if let Some((added, retired)) = delta {
            let delta = Delta::of(
                Some(state.outputs(added)?),
                Some(state.outputs(retired)?),
                0.0,
            );
            changed.deltas.extend(delta.map(|delta| (alias(id), delta)));
        }
        self.changes.push(state.change(id, edit));
        let is_top = candidate.place.is_top;
        self.current.insert(
            id.clone(),
            Current {
                state,
                rows,
                is_top,
            },
        );
        Ok(())
    }

    /// The rows of `files`, but for those at `addresses`.
    async fn without(&self, files: &Arc<FileSet>, addresses: LogicalPlan) -> Result<FileTable> {
        let addresses = self.ivm.planner.collect(addresses).await?;
        let mut gone: BTreeMap<_, _> = (0..files.files.len())
            .map(|file| (file, RoaringTreemap::new()))
            .collect();
        let rows = addresses.column(1).as_primitive::<UInt64Type>().values();
        for (file, row) in addresses
            .column(0)
            .as_primitive::<UInt32Type>()
            .values()
            .iter()
            .zip(rows)
        {
            gone.entry(*file as usize).or_default().insert(*row);
        }
        Ok(FileTable::new(files.clone()).only(gone))
    }

    /// Reads all state now, so that a damaged file is found while the view can still be built without it.
    pub async fn hold(&mut self) -> Result<()> {
        for current in self.current.values_mut() {
            current.rows = self.ivm.planner.hold(current.rows.clone()).await?.plan();
        }
        Ok(())
    }

    /// What each stored state table of `query` should hold.
    pub fn checks(&self, query: &LogicalPlan) -> Result<Vec<StateCheck>> {
        let (mut checks, then) = (Vec::new(), self.then.unwrap_or(self.ivm.planner.now()));
        for candidate in candidates(query).into_iter().unique_by(|it| it.id.clone()) {
            let (Some(table), Some(state)) = (
                self.stored.get(&candidate.id),
                State::of(&candidate, self.ivm.scale)?,
            ) else {
                continue;
            };
            let stored = scan(FileTable::new(table.files().clone()))?;
            let [expected, stored] = match &state {
                State::TopK(it) => it.keys_to_check(stored, table.files().known_rows() as usize)?,
                State::Totals(it) => {
                    let is_derived =
                        |kind: &Kind| !matches!(kind, Kind::Removed { .. } | Kind::Other);
                    let totals = it.totals.iter().positions(|total| is_derived(&total.kind));
                    let wanted = (0..it.keys.len())
                        .chain(totals.map(|at| it.keys.len() + at))
                        .collect_vec();
                    let of = |rows: LogicalPlan| project(rows.clone(), columns(&rows, &wanted));
                    [of(it.definition.clone())?, of(stored)?]
                }
            };
            let (name, expected) = (state.name(), at_time(&expected, then)?);
            checks.push(StateCheck {
                name,
                expected,
                stored,
            });
        }
        Ok(checks)
    }
}
