//! Runs an `auto` model: decides between doing nothing, a refresh and a rebuild, and stages it.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::logical_expr::{Expr, LogicalPlan};
use futures::future::BoxFuture;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::Action;
use super::attempt::Attempt;
use super::fold::fold;
use super::logic::AUTO;
use super::transaction::StagedWrite;
use crate::catalog::{Difference, Input, InputVersion, Paths, SourceFiles};
use crate::delta::stored_schema;
use crate::error::{Error, Result};
use crate::exec::conform;
use crate::ivm::{self, AffectedKeys, Changed, Changes, DeltaPlanner};
use crate::scan::{FILE, ROW};
use crate::sql::lineage::varying_function;
use crate::strategy::{Auto, Change, RebuildReason, stored_rows};
use crate::table::{NewSchema, Staged, TableVersion};
use crate::write::Rewrite;

/// A changed row is read several times over, so past this share of the inputs a rebuild is cheaper.
const MOST_CHANGED_INPUT: f64 = 0.25;
const MOST_REACHED_ROWS: f64 = 0.5;
/// A guess at a stored row's size, by which a row group says what counts as small.
const ROW_BYTES: u64 = 16;

/// What the table's rows were computed from.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Consumed {
    logic: String,
    inputs: BTreeMap<String, InputVersion>,
}

#[derive(Serialize, Deserialize)]
struct State {
    #[serde(default)]
    fragile: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    auto: Option<Consumed>,
    /// The source files behind the rows. It outlasts the rest.
    sources: Option<Paths>,
}

/// The source files that an `auto` table's rows came from, if that is still known.
pub(super) async fn recorded_files(table: &TableVersion) -> Result<Option<SourceFiles>> {
    let Some(State { auto, sources, .. }) = table.last_state().await? else {
        return Ok(None);
    };
    let inputs = auto.iter().flat_map(|consumed| consumed.inputs.values());
    Ok(match sources {
        Some(paths) => Some(SourceFiles::recorded(paths, inputs).only_with_paths()),
        None if auto.is_some() => Some(SourceFiles::recorded(Paths::new(), inputs)),
        None => None,
    })
}

/// What a run is to do.
pub(crate) enum Refresh {
    /// No input has changed.
    NoOp,
    Refresh(Box<Change>),
    Rebuild(RebuildReason),
}

impl Refresh {
    fn refresh(change: Change) -> Self {
        Self::Refresh(Box::new(change))
    }
}

pub(crate) struct Decision {
    pub course: Refresh,
    /// What has changed, and what that reaches.
    pub reasoning: Vec<String>,
    pub query: LogicalPlan,
    consumed: Consumed,
}

impl Attempt {
    pub fn stage_auto(&self, increments: bool) -> BoxFuture<'_, Result<Option<StagedWrite>>> {
        Box::pin(async move {
            let Decision {
                course,
                query,
                consumed,
                ..
            } = self.decide(increments).await?;
            let stored = self.table().await?.filter(|_| increments);
            let sources = Some(self.source_files(&query)?.paths);
            let proposal = match (course, stored) {
                (Refresh::NoOp, _) => return Ok(None),
                (Refresh::Refresh(change), Some(stored)) => {
                    let writer = self
                        .writer(None, NewSchema::Keep(stored.schema().clone()))
                        .await?;
                    let action = Action::Incremented {
                        strategy: AUTO.into(),
                    };
                    self.apply(writer, stored.files(), *change, Rewrite::AsNeeded, action)
                        .await?
                }
                (course, stored) => {
                    let built = self
                        .build(Some(&Auto), fold(&self.planner(), query).await?)
                        .await?;
                    match course {
                        Refresh::Rebuild(reason) if stored.is_some() => StagedWrite {
                            action: Action::Rebuilt { reason },
                            ..built
                        },
                        _ => built,
                    }
                }
            };
            let kept = proposal
                .staged
                .keep_state(State {
                    fragile: true,
                    auto: Some(consumed),
                    sources,
                })
                .await;
            StagedWrite::of(
                &proposal.staged,
                proposal.action,
                kept.map(|()| proposal.rows),
            )
            .await
            .map(Some)
        })
    }

    /// Ends the state of a table that has gained some rows of `query`, beside those of `kept`.
    pub(super) async fn keep_sources(
        &self,
        staged: &Staged,
        query: &LogicalPlan,
        kept: Option<&TableVersion>,
    ) -> Result<()> {
        let mut sources = self.source_files(query)?.paths;
        if let Some(table) = kept {
            // A record of only some of the files would hide the loss of the others.
            let Some(earlier) = table.last_state::<State>().await?.and_then(|it| it.sources) else {
                return Ok(());
            };
            sources.extend(earlier);
        }
        let state = State {
            fragile: false,
            auto: None,
            sources: Some(sources),
        };
        staged.keep_state(state).await
    }

    /// It reads what it needs to, and writes nothing.
    pub fn decide(&self, increments: bool) -> BoxFuture<'_, Result<Decision>> {
        Box::pin(async move {
            // Its single values are not folded in, since what they are computed from may change.
            let query = self.unfolded(self.context(None)).await?;
            let scans = crate::exec::scans(&query);
            let inputs = scans
                .iter()
                .map(|scan| (self.scope.input(scan), scan.table_name.clone()));
            let inputs = inputs.collect_vec();
            if scans.iter().any(|scan| self.name.is_scanned_by(scan)) {
                return Err(Error::Config("an auto model cannot read its own table; remove the use of its name or ModelContext::this, since it needs no filter".into()));
            }
            let seen = inputs.iter().filter_map(|(input, _)| input.as_ref());
            let mut decision = Decision {
                course: Refresh::Rebuild(RebuildReason::FullBuild),
                reasoning: Vec::new(),
                consumed: Consumed {
                    logic: ivm::fingerprint(&query)
                        + self.model.logic.as_deref().unwrap_or_default(),
                    inputs: seen.map(|input| (input.id.clone(), input.seen())).collect(),
                },
                query,
            };
            let Some(stored) = self.table().await?.filter(|_| increments) else {
                return Ok(decision);
            };
            let before = stored.state::<State>().await?.and_then(|state| state.auto);
            let untracked = inputs.iter().find(|(input, _)| input.is_none());
            let rebuild = Refresh::Rebuild;
            decision.course = match (before, varying_function(&decision.query), untracked) {
                _ if stored.logic() != Some(AUTO) => rebuild(RebuildReason::StrategyChanged),
                (None, ..) => rebuild(RebuildReason::TableChanged),
                (_, Some(function), _) => rebuild(RebuildReason::VolatileFunction { function }),
                (.., Some((_, name))) => rebuild(RebuildReason::UntrackedInput {
                    input: name.to_string(),
                }),
                (Some(before), ..) if before.logic != decision.consumed.logic => {
                    rebuild(RebuildReason::LogicChanged)
                }
                (Some(before), ..) => {
                    let inputs = inputs
                        .into_iter()
                        .filter_map(|(input, name)| Some((name, input?)));
                    let (inputs, reasoning) = (inputs.collect(), &mut decision.reasoning);
                    // Following a change evaluates rows that the query never sees together, which may fail.
                    match self
                        .follow(&stored, &decision.query, &before, inputs, reasoning)
                        .await
                    {
                        Err(error @ (Error::Storage(_) | Error::Cluster(_))) => return Err(error),
                        course => course.unwrap_or_else(|error| {
                            rebuild(RebuildReason::RefreshFailed {
                                cause: error.to_string(),
                            })
                        }),
                    }
                }
            };
            // A file that goes always leads here.
            if matches!(decision.course, Refresh::Rebuild(_)) {
                self.refuse_to_lose_history(&stored, &decision.query)
                    .await?;
            }
            Ok(decision)
        })
    }

    pub fn tracer(&self) -> DeltaPlanner {
        DeltaPlanner {
            planner: self.planner(),
            small_bytes: self.model.file_sizes.row_group_rows as u64 * ROW_BYTES,
        }
    }

    fn follow<'a>(
        &'a self,
        stored: &'a TableVersion,
        query: &'a LogicalPlan,
        before: &'a Consumed,
        inputs: Vec<(datafusion::common::TableReference, Input)>,
        reasoning: &'a mut Vec<String>,
    ) -> BoxFuture<'a, Result<Refresh>> {
        Box::pin(async move {
            let (tracer, mut differences) = (self.tracer(), Vec::new());
            for (scan, input) in &inputs {
                let unknown = |cause: &dyn std::fmt::Display| {
                    Ok(Refresh::Rebuild(RebuildReason::UnknownChanges {
                        input: input.name.to_string(),
                        cause: cause.to_string(),
                    }))
                };
                let difference = match before.inputs.get(&input.id) {
                    Some(seen) => input.since(seen).await,
                    None => return unknown(&"it has not been read before"),
                };
                match difference {
                    Err(cause) => return unknown(&cause),
                    Ok(it) if !it.removed_files.is_empty() => {
                        return unknown(&"a file was removed");
                    }
                    Ok(it) if !it.replaced_files.is_empty() => {
                        return unknown(&"a file was replaced, and its old rows are gone");
                    }
                    Ok(it) => {
                        reasoning.push(format!("{} {}", input.name, describe(input, &it)));
                        differences.push((scan, it));
                    }
                }
            }
            differences.retain(|(_, it)| it.added.is_some() || it.retired.is_some());
            if differences.is_empty() {
                return Ok(Refresh::NoOp);
            }
            let changed: u64 = differences.iter().map(|(_, it)| it.bytes).sum();
            let all: u64 = inputs.iter().map(|(_, input)| input.bytes()).sum();
            // Below that size either way is quick, and the finer one spares the models downstream.
            let large = 4 * tracer.small_bytes.max(1 << 20);
            if changed > large && changed as f64 > all as f64 * MOST_CHANGED_INPUT {
                return Ok(Refresh::Rebuild(RebuildReason::LargeChange));
            }
            let mut changes = Changes::new();
            for (scan, Difference { added, retired, .. }) in differences {
                changes.extend(
                    Changed::new(&tracer.planner, added, retired)
                        .await?
                        .map(|it| (scan.clone(), it)),
                );
            }
            let query = tracer.prepare(conform(
                query.clone(),
                &*stored_schema(query.schema().as_arrow())?,
            )?)?;
            if !crate::exec::scans(&query)
                .iter()
                .any(|scan| changes.contains_key(&scan.table_name))
            {
                reasoning.push("the same rows were written again".into());
                return Ok(Refresh::refresh(Change::none()));
            }
            let (keys, columns) = match tracer.trace(&query, &changes).await? {
                AffectedKeys::Unbounded(obstacle) => {
                    return Ok(Refresh::Rebuild(RebuildReason::Unbounded {
                        operator: obstacle.into(),
                    }));
                }
                AffectedKeys::Added(rows) => {
                    reasoning.push("each new row gives rows of its own, which are added".into());
                    return Change::none().arrive(rows).map(Refresh::refresh);
                }
                AffectedKeys::Groups(keys, columns) => (keys, columns),
            };
            let names = columns
                .iter()
                .map(|&at| query.schema().field(at).name())
                .join(", ");
            reasoning.push(format!(
                "the changes reach {} values of ({names}), whose rows are computed again",
                keys.count()
            ));
            if keys.count() == 0 {
                return Ok(Refresh::refresh(Change::none()));
            }
            let values = |plan: &LogicalPlan| {
                columns
                    .iter()
                    .map(|&at| Expr::from(plan.schema().qualified_field(at)))
                    .collect_vec()
            };
            let table = stored_rows(Arc::new(
                stored.files().read_as(stored.schema().clone(), false),
            ))?;
            let retired = tracer.rows_with(&table, &keys, values(&table)).await?;
            let addresses = datafusion::logical_expr::LogicalPlanBuilder::new(retired)
                .project([FILE, ROW].map(datafusion::logical_expr::ident))?;
            let retired = tracer.planner.evaluate(addresses.build()?).await?;
            // A few totals may stand for much of the inputs.
            if (retired.rows() > FEW_ROWS || all > large)
                && retired.rows() as f64
                    > stored.files().live_rows().await? as f64 * MOST_REACHED_ROWS
            {
                return Ok(Refresh::Rebuild(RebuildReason::ManyRowsAffected));
            }
            let arriving = tracer.rows_with(&query, &keys, values(&query)).await?;
            Change::none()
                .as_updates()
                .retire(retired.plan())?
                .arrive(arriving)
                .map(Refresh::refresh)
        })
    }
}

/// So few that retiring them one by one costs next to nothing.
const FEW_ROWS: usize = 100_000;

fn describe(input: &Input, difference: &Difference) -> String {
    let size = bytesize::ByteSize(difference.bytes).display().si();
    match (&difference.added, &difference.retired) {
        (None, None) => "has not changed".into(),
        _ if !input.is_table() => format!(
            "has gained {} of its files ({size})",
            difference.new_files.len()
        ),
        (Some(_), None) => format!("has gained rows ({size})"),
        (None, Some(_)) => format!("has lost rows ({size})"),
        _ => format!("has gained and lost rows ({size})"),
    }
}
