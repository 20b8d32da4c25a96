//! `lookback='auto'`: finds the batches that the changes to a model's inputs touch.
//!
//! A source file that is gone has expired, and its rows live on in the table. So the batches that
//! each file feeds are recorded while it is there, and are not built again once it has gone.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use datafusion::common::TableReference;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::plan::InputChanges;
use super::schedule::periods_of;
use super::state::Spans;
use crate::catalog::{
    Catalog, Copies, Difference, FileVersion, GoneFiles, Input, InputRecorder, InputVersion, Paths,
    ReadBudget, SourceFiles,
};
use crate::engine::attempt::Attempt;
use crate::error::Result;
use crate::exec::scans;
use crate::ivm::{Delta, Deltas};
use crate::prune::Bucket;
use crate::sql::lineage::Origin;
use crate::strategy::{Batch, Microbatch};

const CONCURRENT_FILES: usize = 8;
/// The most files that have gone whose paths are kept.
const MOST_GONE: usize = 1000;
/// Files are hashed so that touching them builds no batch again.
const MOST_HASHED_BYTES: u64 = 256 << 20;
const ALWAYS: Range<i64> = i64::MIN..i64::MAX;

/// What the batch state keeps of a model's inputs.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct InputRecord {
    inputs: BTreeMap<String, InputVersion>,
    /// The time ranges in which each source file has rows, by the hash of its path.
    feeds: BTreeMap<String, Spans>,
    /// The time ranges in which files that are gone had rows.
    pub expired: Spans,
    /// What may have been built from files that are gone, such as before the inputs were watched.
    pub unwatched: Spans,
    paths: Paths,
    /// The parts of `expired` by the paths of their files, as far as those are kept.
    gone: BTreeMap<String, Spans>,
    /// The parts of `expired` whose paths are not kept. Earlier releases did not write it.
    #[serde(skip_serializing_if = "Option::is_none")]
    gone_unnamed: Option<Spans>,
    /// The files with no event time, such as a dimension's, that went most recently.
    gone_untimed: Vec<String>,
}

impl InputRecord {
    pub fn has_files(&self) -> bool {
        !self.paths.is_empty()
    }

    /// The files that have gone, and had rows in a time that `is_wanted`.
    pub fn gone_files(&self, is_wanted: impl Fn(&Spans) -> bool) -> GoneFiles {
        let timed = self.gone.iter().filter(|(_, fed)| is_wanted(fed));
        let untimed = (self.gone_untimed.iter()).filter(|_| is_wanted(&self.unwatched));
        GoneFiles {
            paths: timed
                .map(|(path, _)| path)
                .chain(untimed)
                .cloned()
                .collect(),
            unnamed: 0,
        }
    }

    /// Notes that `span` now has just the rows that the inputs give.
    pub fn trust(&mut self, span: &Range<i64>) {
        self.unwatched.set(span, false);
        if self.expired.overlaps(span) {
            let parts = self.gone.values_mut().chain(&mut self.gone_unnamed);
            (parts.chain([&mut self.expired])).for_each(|fed| fed.set(span, false));
            self.gone.retain(|_, fed| !fed.is_empty());
        }
    }

    /// Gives the files that `now` spells otherwise their new keys, and returns those.
    fn respell(&mut self, now: &SourceFiles, catalog: &Catalog) -> Result<HashSet<String>> {
        let mut keys = HashSet::new();
        for (old, found) in self.files().respelt_in(now, catalog)? {
            for seen in self.inputs.values_mut() {
                if let InputVersion::Files(files) = seen
                    && let Some(mut version) = files.remove(&old)
                {
                    // It then counts as replaced.
                    if found.has_moved {
                        version = FileVersion::default();
                    }
                    files.insert(found.key.clone(), version);
                }
            }
            let fed = self.feeds.remove(&old);
            self.feeds.extend(fed.map(|fed| (found.key.clone(), fed)));
            self.paths.remove(&old);
            keys.insert(found.key);
        }
        Ok(keys)
    }

    fn files(&self) -> SourceFiles {
        SourceFiles::recorded(self.paths.clone(), self.inputs.values())
    }

    /// Records that the files `missing` are no longer read, for whatever reason, and that those of `now` are.
    fn expire(&mut self, missing: &[String], now: Paths) {
        let mut unnamed = (self.gone_unnamed.take()).unwrap_or_else(|| self.expired.clone());
        // A file that is back may have other rows, so its batches must still show that they lose none.
        for (key, path) in &now {
            if let Some((then, fed)) = self.gone.get(path).zip(self.feeds.get(key))
                && then.iter().all(|span| fed.covers(span))
            {
                self.unwatched
                    .add(&self.gone.remove(path).unwrap_or_default());
            }
        }
        for key in missing {
            let Some(fed) = self.feeds.remove(key).filter(|fed| !fed.is_empty()) else {
                continue;
            };
            match self.paths.get(key) {
                Some(path) => self.gone.entry(path.clone()).or_default().add(&fed),
                None => unnamed.add(&fed),
            }
        }
        while self.gone.len() > MOST_GONE {
            unnamed.add(&self.gone.pop_first().unwrap_or_default().1);
        }
        self.expired = unnamed.clone();
        self.gone.values().for_each(|fed| self.expired.add(fed));
        (self.gone_unnamed, self.paths) = (Some(unnamed), now);
    }
}

/// Some rows, and the event time that assigns them to batches.
struct TimedRows {
    rows: LogicalPlan,
    event_time: Expr,
}

impl TimedRows {
    fn gets_time_from(&self, scan: &TableReference) -> bool {
        let origin = Origin::of(
            &self.event_time,
            self.rows.schema(),
            &Origin::of_columns(&self.rows),
        );
        origin.sources.iter().any(|(table, _)| table == scan)
    }

    fn reads(&self, scan: &TableReference) -> bool {
        scans(&self.rows).iter().any(|it| it.table_name == *scan)
    }
}

struct ChangeFinder<'a> {
    attempt: &'a Attempt,
    settings: &'a Microbatch,
    /// The inputs that are filtered to the batch's window.
    cut: Vec<TimedRows>,
    /// The scans that the model also, or only, reads whole.
    uncut: HashSet<TableReference>,
    /// The model's rows, planned as one batch over all time.
    model: TimedRows,
}

/// The input record once the inputs' changes are taken in, and the time that they touch.
pub(super) fn find_changes(
    attempt: &Attempt,
    settings: Microbatch,
    before: Option<InputRecord>,
) -> BoxFuture<'_, Result<InputChanges>> {
    Box::pin(async move {
        let mut context = attempt.context(None);
        // It must see rows whose time is yet to come, since their files may be gone by then.
        let all = Batch::all_time(settings.calendar);
        context.batch = Some(all.clone());
        let cut = context.timed_inputs.clone();
        let rows = attempt.unfolded(context).await?;
        let cut = std::mem::take(&mut *cut.lock());
        let mut cuts = Vec::new();
        for input in &cut {
            // The model's plan has them with their types made final.
            let batch = all.filter(input.rows.clone(), input.event_time.clone())?;
            attempt.scope.analyze(batch)?.apply(|node| match node {
                LogicalPlan::Filter(filter) => {
                    cuts.push(filter.predicate.clone());
                    Ok(TreeNodeRecursion::Stop)
                }
                _ => Ok(TreeNodeRecursion::Continue),
            })?;
        }
        let uncut = read_whole(&rows, &cuts)?;
        let cut = cut.into_iter().map(|it| TimedRows {
            rows: it.rows,
            event_time: it.event_time,
        });
        let model = TimedRows {
            event_time: settings.column(rows.schema())?.0,
            rows,
        };
        let finder = ChangeFinder {
            attempt,
            settings: &settings,
            cut: cut.collect(),
            uncut,
            model,
        };

        let (mut watch, mut touched) = (before.clone().unwrap_or_default(), Spans::default());
        let (inputs, catalog) = (
            attempt.inputs_of(&finder.model.rows),
            attempt.scope.catalog(),
        );
        let files = attempt.input_files(&finder.model.rows)?;
        let respelt = watch.respell(&files, catalog)?;
        let known = watch.files();
        let mut missing = known.missing_in(&files, catalog)?;
        // An external model's files do not expire. They go when their rows are deleted.
        for input in inputs.iter().flat_map(|(_, input)| input) {
            if let (true, Some(InputVersion::Files(seen))) =
                (input.is_output, watch.inputs.get(&input.id))
            {
                for key in missing.extract_if(.., |key| seen.contains_key(key.as_str())) {
                    touched.add(&watch.feeds.remove(&key).unwrap_or_default());
                }
            }
        }
        let untimed = missing.iter().filter(|key| !watch.feeds.contains_key(*key));
        let untimed = untimed.cloned().collect_vec();
        let untimed = known.gone(&untimed, catalog).await;
        // Which batches those files fed is not known, so each must show that it loses nothing.
        if !untimed.is_empty() {
            touched.set(&ALWAYS, true);
            watch.unwatched.set(&ALWAYS, true);
            watch.gone_untimed = untimed.paths.into_iter().take(MOST_GONE).collect();
        }

        let (earlier, mut changes) = (std::mem::take(&mut watch.inputs), Deltas::new());
        let (mut read_anew, mut landed) = (Spans::default(), Spans::default());
        let tracked = inputs.iter().filter_map(|(_, input)| input.clone());
        let mut recorder = InputRecorder::new(tracked, Copies::None);
        for (name, input) in inputs {
            let Some(input) = input else {
                touched.set(&ALWAYS, true);
                continue;
            };
            let now = input.seen();
            let mut seen = earlier.get(&input.id).cloned();
            let is_timed = !input.is_table() && finder.timed().any(|it| it.gets_time_from(&name));
            // The input's id is new: its path is spelt differently, or its options have changed and may give other values.
            if let (None, InputVersion::Files(files)) = (&seen, &now) {
                let is_respelt = files.keys().any(|key| respelt.contains(key));
                let was_followed = |key: &&String| !is_timed || watch.feeds.contains_key(*key);
                let all = || earlier.values().filter_map(InputVersion::files);
                let editions = files.keys().filter(was_followed);
                let editions = editions.filter_map(|key| {
                    Some((key.clone(), all().find_map(|it| it.get(key))?.clone()))
                });
                if is_timed && !is_respelt {
                    (files.keys().filter_map(|key| watch.feeds.get(key)))
                        .for_each(|fed| read_anew.add(fed));
                }
                seen = (is_timed || is_respelt).then(|| InputVersion::Files(editions.collect()));
            }
            (recorder.before).extend(seen.clone().map(|seen| (input.id.clone(), seen)));
            match futures::future::OptionFuture::from(seen.as_ref().map(|seen| input.since(seen)))
                .await
            {
                Some(difference) if is_timed => {
                    let difference = difference?;
                    // Whichever batch reads an input whole may change with any of its rows.
                    if finder.is_read_both_ways(&name) {
                        if !missing.is_empty() {
                            watch.unwatched.set(&ALWAYS, true);
                        }
                        let has_deletes = input.is_output && !difference.removed_files.is_empty();
                        if difference.added.is_some() || has_deletes {
                            touched.set(&ALWAYS, true);
                        }
                    }
                    finder
                        .follow_files(
                            &name,
                            &input,
                            difference,
                            &mut watch,
                            [&mut landed, &mut touched],
                        )
                        .await?;
                }
                Some(Ok(it)) if it.removed_files.is_empty() && it.replaced_files.is_empty() => {
                    changes.extend(Delta::of(it.added, it.retired, 0.0).map(|it| (name, it)));
                }
                _ => touched.set(&ALWAYS, true),
            }
        }
        watch.inputs = recorder.versions();
        let budget = ReadBudget::hashing(MOST_HASHED_BYTES);
        (recorder.add_contents(&mut watch.inputs, budget, None)).await;
        match changes.keys().any(|scan| finder.is_read_both_ways(scan)) {
            true => touched.set(&ALWAYS, true),
            false => touched.add(&finder.touched_by(&changes).await?),
        }
        watch.expire(&missing, files.paths);
        read_anew.remove(&watch.expired);
        touched.add(&read_anew);
        touched.add(&landed);
        if before.is_none() {
            (touched, landed) = Default::default();
        }
        Ok(InputChanges {
            before,
            watch,
            touched,
            landed,
        })
    })
}

impl ChangeFinder<'_> {
    fn timed(&self) -> impl Iterator<Item = &TimedRows> {
        self.cut.iter().chain([&self.model])
    }

    fn is_read_both_ways(&self, scan: &TableReference) -> bool {
        self.uncut.contains(scan) && self.cut.iter().any(|it| it.gets_time_from(scan))
    }

    /// Adds the time of each changed file to `landed`, or to `touched` if its rows may well be the same.
    async fn follow_files(
        &self,
        scan: &TableReference,
        input: &Input,
        difference: Difference,
        watch: &mut InputRecord,
        [landed, touched]: [&mut Spans; 2],
    ) -> Result<()> {
        let doubtful: HashSet<_> = difference.doubtful_files.into_iter().collect();
        let feeds = difference.new_files.into_iter().map(|(position, file)| {
            let fed = async move {
                let changes =
                    Deltas::from([(scan.clone(), Delta::any(input.rows_of(&[position])?))]);
                Ok::<_, crate::Error>((file, self.touched_by(&changes).await?))
            };
            fed.boxed()
        });
        let mut feeds =
            futures::stream::iter(feeds.collect_vec()).buffer_unordered(CONCURRENT_FILES);
        while let Some((file, fed)) = feeds.try_next().await? {
            let spans = match doubtful.contains(&file) && watch.feeds.get(&file) == Some(&fed) {
                true => &mut *touched,
                false => &mut *landed,
            };
            spans.add(&fed);
            spans.add(&watch.feeds.insert(file, fed).unwrap_or_default());
        }
        Ok(())
    }

    fn touched_by<'a>(&'a self, changes: &'a Deltas) -> BoxFuture<'a, Result<Spans>> {
        Box::pin(async move {
            let mut touched = Spans::default();
            for input in self
                .cut
                .iter()
                .filter(|it| changes.keys().any(|scan| it.reads(scan)))
            {
                touched.add(&self.times(input, changes).await?);
            }
            let mut others = changes.clone();
            others.retain(|scan, _| !self.cut.iter().any(|it| it.gets_time_from(scan)));
            if !others.is_empty() {
                let has_own_time = scans(&self.model.rows)
                    .iter()
                    .any(|scan| self.model.gets_time_from(&scan.table_name));
                match has_own_time && (self.cut.is_empty() || !joins_groups(&self.model.rows)) {
                    true => touched.add(&self.times(&self.model, &others).await?),
                    false => touched.set(&ALWAYS, true),
                }
            }
            Ok(touched)
        })
    }

    /// The batches in which `changes` reach some of `timed`.
    async fn times(&self, timed: &TimedRows, changes: &Deltas) -> Result<Spans> {
        let (ivm, calendar, mut spans) = (
            self.attempt.delta_planner(),
            self.settings.calendar,
            Spans::default(),
        );
        let time = crate::strategy::in_microseconds(timed.event_time.clone(), timed.rows.schema())?;
        match ivm
            .affected_values(&timed.rows, Bucket::Time(calendar).expr(time), changes)
            .await?
        {
            None => spans.set(&ALWAYS, true),
            Some(starts) => {
                let periods = periods_of(self.settings, &ivm.planner.collect(starts).await?);
                periods
                    .into_iter()
                    .filter_map(|period| calendar.span(period))
                    .for_each(|span| spans.set(&span, true));
            }
        }
        Ok(spans)
    }
}

/// The scans that `plan` reads other than through a filter by one of `cuts`.
fn read_whole(plan: &LogicalPlan, cuts: &[Expr]) -> Result<HashSet<TableReference>> {
    let mut whole = HashSet::new();
    plan.apply_with_subqueries(|node| {
        match node {
            LogicalPlan::Filter(filter) if cuts.contains(&filter.predicate) => {
                return Ok(TreeNodeRecursion::Jump);
            }
            LogicalPlan::TableScan(scan) => _ = whole.insert(scan.table_name.clone()),
            _ => {}
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(whole)
}

/// Whether a join takes rows that are made of several. Within one batch, those may be other rows than over all time.
fn joins_groups(plan: &LogicalPlan) -> bool {
    use LogicalPlan::*;
    let groups = |node: &LogicalPlan| {
        Ok(matches!(node, Aggregate(_) | Window(_) | Limit(_))
            || matches!(node, Join(join) if !matches!(join.join_type, datafusion::common::JoinType::Inner | datafusion::common::JoinType::Left)))
    };
    let found = plan.exists(|node| match node {
        Join(join) => Ok(join.left.exists(groups)? || join.right.exists(groups)?),
        _ => Ok(false),
    });
    found.unwrap_or(true)
}
