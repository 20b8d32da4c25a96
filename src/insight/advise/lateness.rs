//! Measures late-arriving rows: how far each lies below the greatest value that earlier runs had seen.
//!
//! The table lacks exactly the rows that came too late. So this reads the input, and takes each file's modification
//! time as its arrival.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::delta::find_field;
use crate::error::Result;
use crate::insight::examine::{BuiltModel, each_value};
use crate::insight::scale::{Scale, points};
use crate::sql::lineage::Origin;
use crate::table::Version;

/// The histogram groups distances by this many leading bits, which bounds its size.
const PRECISION: u32 = 8;

pub(super) struct Lateness {
    /// The input's column.
    pub column: String,
    /// The model's column that is computed from it, if any.
    pub stored_as: Option<String>,
    pub scale: Scale,
    /// The rows that have arrived since the earliest of the runs.
    pub rows: u64,
    /// How many times files arrived between two runs.
    pub arrivals: usize,
    /// A histogram: for each rounded distance, the row count and the greatest exact distance. 0 is a tie with the
    /// maximum.
    late: BTreeMap<i64, (u64, i64)>,
}

impl Lateness {
    fn add(&mut self, distance: i64) {
        let dropped = (i64::BITS - distance.leading_zeros()).saturating_sub(PRECISION);
        let (rows, most) = self.late.entry(distance >> dropped << dropped).or_default();
        (*rows, *most) = (*rows + 1, distance.max(*most));
    }

    /// How many rows were later than `reach`.
    pub fn beyond(&self, reach: i64) -> u64 {
        self.late
            .values()
            .filter(|(_, most)| *most > reach)
            .map(|(rows, _)| rows)
            .sum()
    }

    /// The lateness that covers this share of the late rows. `None` if no row was late.
    pub fn quantile(&self, share: f64) -> Option<i64> {
        let mut left = (self.beyond(-1) as f64 * share).ceil();
        let mut buckets = self.late.values();
        let found = buckets.find(|(rows, _)| {
            left -= *rows as f64;
            left <= 0.0
        });
        found.map(|(_, most)| *most)
    }
}

/// Measures the column that the model filters by, or else its event time. `runs` are newest first. Returns `None` if no
/// file arrived after a run, or the column does not come from exactly one input.
pub(super) async fn measure(
    model: &BuiltModel,
    event_time: Option<&str>,
    runs: &[&Version],
) -> Result<Option<Lateness>> {
    let of_event_time = event_time.and_then(|name| {
        Some(
            Origin::of_columns(&model.query)
                .swap_remove(find_field(model.query.schema().fields(), name)?.0),
        )
    });
    let (origin, stored_as) = match model.filter.marks.first() {
        Some(mark) => (Some(mark.bound.origin.clone()), mark.stored_as.clone()),
        None => (of_event_time, event_time.map(str::to_owned)),
    };
    let Some((table, column)) =
        origin.and_then(|origin| origin.sources.into_iter().exactly_one().ok())
    else {
        return Ok(None);
    };
    let scan = crate::exec::scans(&model.query)
        .into_iter()
        .find(|scan| scan.table_name == table);
    let scale = scan.as_ref().and_then(|scan| {
        Scale::of(
            scan.source
                .schema()
                .field_with_name(&column)
                .ok()?
                .data_type(),
        )
    });
    let (Some(input), Some(scale)) = (scan.and_then(|scan| model.model.input(&scan)), scale) else {
        return Ok(None);
    };
    // A run lists its files when it starts, but the store's clock may lag, so take the middle of the run.
    let times = runs
        .iter()
        .rev()
        .map(|run| {
            run.time.timestamp_millis() - run.elapsed.unwrap_or_default().as_millis() as i64 / 2
        })
        .collect_vec();
    let arrivals = input
        .file_times()
        .into_iter()
        .enumerate()
        .map(|(file, time)| (times.partition_point(|run| *run < time), file));
    let arrivals = arrivals.into_group_map().into_iter().sorted();
    let mut found = Lateness {
        column: column.clone(),
        stored_as,
        scale,
        rows: 0,
        arrivals: 0,
        late: BTreeMap::new(),
    };
    let mut greatest = None;
    for (_, files) in arrivals {
        let mark = greatest;
        each_value(
            &model.model.planner(),
            input.rows_of(&files)?,
            &column,
            |values| {
                for value in points(values).iter().flatten().flatten() {
                    greatest = greatest.max(Some(value));
                    found.rows += u64::from(mark.is_some());
                    if let Some(mark) = mark.filter(|mark| value <= *mark) {
                        found.add(mark.saturating_sub(value));
                    }
                }
            },
        )
        .await?;
        found.arrivals += usize::from(mark.is_some());
    }
    Ok((found.rows > 0).then_some(found))
}
