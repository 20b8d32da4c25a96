//! `lookback='auto'`: finds the batches that the changes to a model's inputs touch.
//!
//! A source file that is gone has expired, and its rows live on in the table. So the batches that
//! each file feeds are recorded while it is there, and are not built again once it has gone.

use std::collections::{BTreeMap, HashSet};

use datafusion::common::TableReference;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::ledger::Spans;
use super::schedule::periods_of;
use crate::auto::{Changed, Changes, scans};
use crate::catalog::{Difference, Input, Seen};
use crate::error::Result;
use crate::model::attempt::Attempt;
use crate::prune::Bucket;
use crate::sql::lineage::Origin;
use crate::strategy::{Batch, Microbatch};

const CONCURRENT_FILES: usize = 8;
const ALWAYS: std::ops::Range<i64> = i64::MIN..i64::MAX;

/// What the ledger keeps of a model's inputs.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Watch {
    inputs: BTreeMap<String, Seen>,
    /// The time in which each source file has rows, by the hash of its path.
    feeds: BTreeMap<String, Spans>,
    /// The time in which files that are gone had rows.
    pub expired: Spans,
    /// What may have been built from files that are gone, such as before the inputs were watched.
    pub unwatched: Spans,
}

/// Some rows, and the event time by which a batch takes them.
struct Timed {
    rows: LogicalPlan,
    event_time: Expr,
}

impl Timed {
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

struct Watcher<'a> {
    attempt: &'a Attempt,
    settings: &'a Microbatch,
    /// The inputs that are cut to the batch.
    cut: Vec<Timed>,
    /// The scans that the model reads otherwise, be it as well.
    uncut: HashSet<TableReference>,
    /// The model's rows, were all time one batch.
    model: Timed,
}

/// The watch once the inputs' changes are taken in, and the time that they touch.
pub(super) fn look(
    attempt: &Attempt,
    settings: Microbatch,
    before: Option<Watch>,
) -> BoxFuture<'_, Result<(Watch, Spans)>> {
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
        let cut = cut.into_iter().map(|it| Timed {
            rows: it.rows,
            event_time: it.event_time,
        });
        let model = Timed {
            event_time: settings.column(rows.schema())?.0,
            rows,
        };
        let watcher = Watcher {
            attempt,
            settings: &settings,
            cut: cut.collect(),
            uncut,
            model,
        };

        let (mut watch, mut touched) = (before.clone().unwrap_or_default(), Spans::default());
        let (earlier, mut changes) = (std::mem::take(&mut watch.inputs), Changes::new());
        for scan in scans(&watcher.model.rows)
            .into_iter()
            .filter(|scan| !attempt.name.is_scanned_by(scan))
        {
            let Some(input) = attempt.scope.input(&scan) else {
                touched.set(&ALWAYS, true);
                continue;
            };
            watch.inputs.insert(input.id.clone(), input.seen());
            let (name, seen) = (scan.table_name, earlier.get(&input.id));
            if !input.is_table() && watcher.timed().any(|it| it.gets_time_from(&name)) {
                let difference = input
                    .since(seen.unwrap_or(&Seen::Files(BTreeMap::new())))
                    .await?;
                if watcher.is_read_both_ways(&name) && !difference.removed_files.is_empty() {
                    watch.unwatched.set(&ALWAYS, true);
                }
                watcher
                    .follow_files(&name, &input, difference, &mut watch, &mut touched)
                    .await?;
                continue;
            }
            match futures::future::OptionFuture::from(seen.map(|seen| input.since(seen))).await {
                Some(Ok(it)) if it.removed_files.is_empty() && it.replaced_files.is_empty() => {
                    changes.extend(
                        Changed::new(&attempt.planner(), it.added, it.retired)
                            .await?
                            .map(|it| (name, it)),
                    );
                }
                // Which batches those files fed is not known, so each must show that it loses nothing.
                Some(Ok(it)) if !it.removed_files.is_empty() => {
                    touched.set(&ALWAYS, true);
                    watch.unwatched.set(&ALWAYS, true);
                }
                _ => touched.set(&ALWAYS, true),
            }
        }
        match changes.keys().any(|scan| watcher.is_read_both_ways(scan)) {
            true => touched.set(&ALWAYS, true),
            false => touched.add(&watcher.touched_by(&changes).await?),
        }
        // The files of a source that the model no longer names, or names otherwise, are gone too.
        let present: HashSet<_> = watch.inputs.values().flat_map(Seen::files).collect();
        for (_, fed) in watch
            .feeds
            .extract_if(.., |file, _| !present.contains(file))
        {
            watch.expired.add(&fed);
        }
        Ok((
            watch,
            if before.is_some() {
                touched
            } else {
                Spans::default()
            },
        ))
    })
}

impl Watcher<'_> {
    fn timed(&self) -> impl Iterator<Item = &Timed> {
        self.cut.iter().chain([&self.model])
    }

    fn is_read_both_ways(&self, scan: &TableReference) -> bool {
        self.uncut.contains(scan) && self.cut.iter().any(|it| it.gets_time_from(scan))
    }

    async fn follow_files(
        &self,
        scan: &TableReference,
        input: &Input,
        difference: Difference,
        watch: &mut Watch,
        touched: &mut Spans,
    ) -> Result<()> {
        // Whichever batch reads an input whole may change with any of its rows.
        if self.is_read_both_ways(scan) && difference.added.is_some() {
            touched.set(&ALWAYS, true);
        }
        let feeds = difference.new_files.into_iter().map(|(position, file)| {
            let fed = async move {
                let changes =
                    Changes::from([(scan.clone(), Changed::any(input.rows_of(&[position])?))]);
                Ok::<_, crate::Error>((file, self.touched_by(&changes).await?))
            };
            fed.boxed()
        });
        let mut feeds =
            futures::stream::iter(feeds.collect_vec()).buffer_unordered(CONCURRENT_FILES);
        while let Some((file, fed)) = feeds.try_next().await? {
            touched.add(&fed);
            touched.add(&watch.feeds.insert(file, fed).unwrap_or_default());
        }
        Ok(())
    }

    fn touched_by<'a>(&'a self, changes: &'a Changes) -> BoxFuture<'a, Result<Spans>> {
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
    async fn times(&self, timed: &Timed, changes: &Changes) -> Result<Spans> {
        let (tracer, calendar, mut spans) = (
            self.attempt.tracer(),
            self.settings.calendar,
            Spans::default(),
        );
        let time = crate::strategy::in_microseconds(timed.event_time.clone(), timed.rows.schema())?;
        match tracer
            .values_reached(&timed.rows, Bucket::Time(calendar).expr(time), changes)
            .await?
        {
            None => spans.set(&ALWAYS, true),
            Some(starts) => {
                let periods = periods_of(self.settings, &tracer.planner.collect(starts).await?);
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
