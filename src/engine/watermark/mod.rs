//! Warns of rows that a high-water mark filter will never select: the mark lies in the future, or
//! all rows of a new source file lie below it.
//!
//! A file's time does not tell when it landed, since a move keeps it. So the table's state lists the
//! files that its runs have seen. The list also tells a repair that some have gone.

mod plan;

use std::collections::HashSet;

use datafusion::common::ScalarValue;
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::LogicalPlan;
use futures::future::BoxFuture;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use self::plan::{Filtered, Finder};
use super::attempt::Attempt;
use super::model::Materialization;
use super::transaction::StagedWrite;
use crate::catalog::{Editions, Input, InputVersion, SourceFiles};
use crate::delta::show_value;
use crate::error::{Result, Warning};
use crate::exec::scans;
use crate::sources::{ScannedFiles, scanned_files};
use crate::sql::terms::{LowerBound, lies_in_future};
use crate::table::{Edit, REPAIR, Staged, TableVersion};

/// How many commits back a repair is looked for.
const RECENT_COMMITS: usize = 10;

#[derive(Serialize, Deserialize)]
struct State {
    landed: Option<Editions>,
    /// Whether a file has gone since the table last equalled a rebuild.
    #[serde(default)]
    expired: bool,
}

/// What a run knows of its source files before it reads them.
#[derive(Default)]
pub(super) struct Landing {
    /// Those that the table is to record.
    files: SourceFiles,
    arrivals: Vec<Arrivals>,
    /// Whether a file that the last run saw has gone.
    has_lost_files: bool,
    /// Whether one had gone before that.
    expired: bool,
}

/// A source that has new files, and that the query reads only through marks.
struct Arrivals {
    input: Input,
    scans: Vec<Filtered>,
    new: Vec<usize>,
}

impl Attempt {
    /// Warns of a mark in the future, and prepares to [check the new files](Self::check_landing).
    /// `rows` is `query` with its values folded in, and `stored` the table that it adds to.
    pub(super) fn landing<'a>(
        &'a self,
        stored: Option<&'a TableVersion>,
        query: &'a LogicalPlan,
        rows: &'a LogicalPlan,
    ) -> BoxFuture<'a, Result<Landing>> {
        Box::pin(async move {
            let is_incremental =
                matches!(self.model.materialization, Materialization::Incremental(_));
            if !is_incremental || self.transaction.trial || self.transaction.is_dry {
                return Ok(Landing::default());
            }
            let Some(stored) = stored else {
                return Ok(Landing {
                    files: self.input_files(rows)?,
                    ..Landing::default()
                });
            };
            let now = self.planner().now();
            let finder = Finder::new(&self.name, query, self.looked_up(stored, query), now);
            let (marks, filtered) = finder.find(rows);
            // A calendar that reads no input is meant to reach ahead.
            let is_series = |it: &Filtered| crate::sql::is_series(&it.scan);
            let reads_rows = !filtered.iter().all(is_series);
            for mark in marks
                .iter()
                .filter(|it| reads_rows && lies_in_future(&it.value, now))
            {
                self.scope.meter().warn(Warning::FutureWatermark {
                    columns: mark.columns().iter().map(ToString::to_string).collect(),
                    watermark: shown(&mark.value).to_string(),
                });
            }
            self.arrivals(stored, self.input_files(rows)?, filtered)
                .await
        })
    }

    /// The files that the runs of `table` have seen, and whether one had gone before the last.
    async fn landed(table: &TableVersion) -> Result<Option<(SourceFiles, bool)>> {
        let state = table.last_state::<State>().await?;
        Ok(state.and_then(|it| Some((SourceFiles::from_editions(it.landed?), it.expired))))
    }

    /// Whether a file that one of `table`'s runs saw is no longer among those of `query`.
    pub(super) async fn has_lost_files(
        &self,
        table: &TableVersion,
        query: &LogicalPlan,
    ) -> Result<bool> {
        let Some((before, expired)) = Self::landed(table).await? else {
            return Ok(false);
        };
        let missing = before.missing_in(&self.input_files(query)?, self.scope.catalog())?;
        Ok((expired || !missing.is_empty()) && !self.source_files(query)?.is_empty())
    }

    /// Records the files of `query` for a table that now equals it.
    pub(super) async fn reset_landing(&self, staged: &Staged, query: &LogicalPlan) -> Result<()> {
        let files = self.input_files(query)?;
        if files.is_empty() || self.model.script.is_some() {
            return staged.carry_state(Edit::Rows).await;
        }
        let (landed, expired) = (Some(files.editions), false);
        staged.keep_state(State { landed, expired }).await
    }

    /// Each column's maximum by the log's statistics, if the model's function read the table and its query
    /// does not. The function may have pasted such a value into the SQL as a mark.
    fn looked_up(&self, table: &TableVersion, query: &LogicalPlan) -> Vec<(String, ScalarValue)> {
        if !self.scope.inputs().contains_key(&self.name)
            || scans(query).iter().any(|it| self.name.is_scanned_by(it))
        {
            return Vec::new();
        }
        let greatest = table.schema().fields().iter().filter_map(|field| {
            let bounds = table.files().bounds(field)?.max;
            let values = (0..bounds.len()).flat_map(|at| ScalarValue::try_from_array(&bounds, at));
            let values = values.filter(|it| !it.is_null());
            Some((
                field.name().clone(),
                values.reduce(|a, b| if b > a { b } else { a })?,
            ))
        });
        greatest.collect()
    }

    async fn arrivals(
        &self,
        stored: &TableVersion,
        files: SourceFiles,
        filtered: Vec<Filtered>,
    ) -> Result<Landing> {
        let by_input = filtered
            .into_iter()
            .into_group_map_by(|it| it.scan.table_name.clone());
        let inputs = by_input.into_values().filter_map(|scans| {
            let input = self.scope.input(&scans.first()?.scan)?;
            // Another scan of the same files may select what the mark does not.
            let is_marked = !input.is_table() && scans.iter().all(|it| !it.marks.is_empty());
            Some((input, scans, is_marked))
        });
        let inputs = inputs.collect_vec();
        // The statements of a macro's strategy could not bring the list up to date.
        if self.model.script.is_some() || files.is_empty() {
            return Ok(Landing::default());
        }
        let mut landing = Landing {
            files,
            ..Landing::default()
        };
        let Some((before, expired)) = Self::landed(stored).await? else {
            return Ok(landing);
        };
        let missing = before.missing_in(&landing.files, self.scope.catalog())?;
        (landing.has_lost_files, landing.expired) = (!missing.is_empty(), expired);
        let before = before.editions;
        let earlier: HashSet<_> = before.values().collect();
        let is_new = |path: &String| {
            !before.contains_key(path)
                && (landing.files.editions.get(path)).is_some_and(|it| !earlier.contains(it))
        };
        let seen = before
            .iter()
            .map(|(key, it)| (key.clone(), it.clone().into()));
        let (seen, mut arrivals) = (InputVersion::Files(seen.collect()), Vec::new());
        for (input, scans, _) in inputs.into_iter().filter(|(.., is_marked)| *is_marked) {
            let changed = input.since(&seen).await?.new_files.into_iter();
            let new = changed.filter(|(_, path)| is_new(path));
            let new = new.map(|(file, _)| file).collect_vec();
            if new.is_empty() {
                continue;
            }
            for Filtered { scan, marks, .. } in &scans {
                if let Some(files) = scanned_files(&source_as_provider(&scan.source)?) {
                    (marks.iter().flat_map(LowerBound::columns))
                        .for_each(|column| files.watch(column));
                }
            }
            arrivals.push(Arrivals { input, scans, new });
        }
        Ok(Landing {
            arrivals,
            ..landing
        })
    }

    /// Warns of the new files that the marks kept out, and has `write` record the files.
    pub(super) fn check_landing(
        &self,
        landing: Landing,
        write: StagedWrite,
    ) -> BoxFuture<'_, Result<StagedWrite>> {
        Box::pin(async move {
            let staged = &write.staged;
            let checked = async {
                if landing.files.is_empty() || self.model.script.is_some() {
                    return Ok(());
                }
                let mut has_warned = false;
                for arrivals in &landing.arrivals {
                    has_warned |= self.warn_of(arrivals, landing.has_lost_files).await?;
                }
                // New files alone are no reason to commit, since the marks stay where they are.
                if has_warned || !staged.is_empty() {
                    let landed = Some(landing.files.editions.clone());
                    let expired = landing.expired || landing.has_lost_files;
                    staged.keep_state(State { landed, expired }).await?;
                } else {
                    staged.carry_state(Edit::Rows).await?;
                }
                Ok(())
            };
            let checked = checked.await;
            write.unless_failed(checked).await
        })
    }

    async fn warn_of(&self, arrivals: &Arrivals, has_lost_files: bool) -> Result<bool> {
        let Some(first) = arrivals.scans.first() else {
            return Ok(false);
        };
        let table = source_as_provider(&first.scan.source)?;
        let Some(files) = scanned_files(&table) else {
            return Ok(false);
        };
        let (locations, now) = (files.locations(), self.planner().now());
        let highest = |mark: &LowerBound, file| mark.highest(&|it| files.greatest(file, it), now);
        let is_stopped =
            |mark: &LowerBound, file| highest(mark, file).is_some_and(|it| mark.stops(&it));
        let mut late = arrivals.new.clone();
        late.retain(|&file| {
            let stops = |scan: &Filtered| scan.marks.iter().any(|it| is_stopped(it, file));
            arrivals.scans.iter().all(stops)
        });
        let mut marks = first.marks.iter();
        let Some(mark) = marks.find(|it| late.iter().any(|&file| is_stopped(it, file))) else {
            return Ok(false);
        };
        let new: HashSet<_> = arrivals.new.iter().collect();
        let known = (0..locations.len())
            .filter(|it| !new.contains(it))
            .collect_vec();
        late.retain(|&file| !known.iter().any(|&other| files.are_copies(file, other)));
        // Where files have gone, new ones may hold their rows, as after an overwrite or a compaction.
        let reaches = |file| highest(mark, file).is_none_or(|it| it >= mark.value);
        if has_lost_files && (0..locations.len()).any(reaches) {
            let folder = |file: usize| {
                let path = locations[file].path().as_ref();
                path.rsplit_once('/').map(|(folder, _)| folder)
            };
            late.retain(|&file| {
                let own = highest(mark, file);
                let is_older = |other| highest(mark, other).is_some_and(|it| Some(it) < own);
                (known.iter()).any(|&other| folder(other) == folder(file) && is_older(other))
            });
        }
        let wanted = self.wanted(files, &arrivals.scans).await?;
        let (repaired, times) = (self.last_repair().await?, arrivals.input.file_times());
        late.retain(|file| wanted.contains(file) && times.get(*file).copied() > repaired);
        if late.is_empty() {
            return Ok(false);
        }
        let (columns, bound) = (mark.columns().join(", "), shown(&mark.value));
        let comparison = if mark.is_inclusive { ">=" } else { ">" };
        self.scope.meter().warn(Warning::BelowWatermark {
            files: late.iter().map(|&it| locations[it].to_string()).collect(),
            condition: format!("{columns} {comparison} {bound}"),
        });
        Ok(true)
    }

    /// The files that the query's other conditions do not rule out.
    async fn wanted(&self, files: &dyn ScannedFiles, scans: &[Filtered]) -> Result<HashSet<usize>> {
        let mut wanted = HashSet::new();
        for scan in scans {
            wanted.extend(files.passing(&**self.scope.state(), &scan.others).await?);
        }
        Ok(wanted)
    }

    /// When a repair has loaded all rows since the last run, in milliseconds since 1970.
    async fn last_repair(&self) -> Result<Option<i64>> {
        let Some(table) = self.table().await? else {
            return Ok(None);
        };
        let mut commits = table.history(RECENT_COMMITS).await?.into_iter();
        let last = commits.find(|it| it.is_run() || it.operation == REPAIR);
        let repair = last.filter(|it| it.operation == REPAIR);
        Ok(repair.map(|it| it.time.timestamp_millis()))
    }
}

fn shown(value: &ScalarValue) -> String {
    (value.to_array()).map_or_else(|_| value.to_string(), |values| show_value(&values, 0))
}
