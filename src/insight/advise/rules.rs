//! From measurements to advice. `docs/guides/audit.md` gives the same thresholds.

use std::time::Duration;

use itertools::Itertools;

use super::block::{self, Settings};
use super::facts::{EventTime, Measurements, RunSummary, rounded_up};
use super::{Advice, Statement, Topic};
use crate::drift::DriftKind;
use crate::insight::Audit;
use crate::insight::words::{self, counted, duration, percent};

/// The fewest runs after the first that show a pattern.
const MIN_RUNS: usize = 2;
/// A table is "mostly appended to" if a typical run changes at most this share of its stored rows.
const MOSTLY_APPENDED: f64 = 0.1;
const KEEPS_CHANGING: f64 = 0.5;
/// A rebuild is "approaching" the schedule window once it takes this share of it.
const APPROACHING: f64 = 0.5;
/// A table is "small" if its rebuild is quicker than this, and takes under a tenth of the window.
const SMALL: Duration = Duration::from_secs(60);
const LONG_SERIES_DAYS: u64 = 365;
/// Days are skewed if the largest has more than this many times the rows of the median.
const MAX_SKEW: u64 = 10;
/// A better order must skip this much more of the table to be worth a rebuild.
const WORTH_SORTING: f64 = 0.1;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Advised {
    Table,
    Append,
    Merge,
    Overwrite,
    Microbatch,
    Auto,
}

/// `facts` is `None` for a model that has not been built.
pub(super) fn advise(
    mut advice: Advice,
    facts: Option<&Measurements>,
    settings: &Settings,
) -> Advice {
    let Some(facts) = facts else {
        advice.say(
            Topic::Incremental,
            "too little history: the model has not been built",
            [],
        );
        return advice;
    };
    let has_history = facts.runs.len() >= MIN_RUNS;
    let is_incremental = match has_history {
        true => should_be_incremental(&mut advice, facts, settings),
        false => {
            let runs = format!(
                "{} after the last full build changed rows, and {MIN_RUNS} are needed",
                counted(facts.runs.len() as u64, "run")
            );
            advice.say(
                Topic::Incremental,
                "too little history to tell",
                [runs, size(facts)],
            );
            facts.is_incremental
        }
    };
    // An incremental model gets advice on its strategy even if it should become a table.
    let choice = (has_history && (is_incremental || facts.is_incremental))
        .then(|| strategy(&mut advice, facts, settings, is_incremental))
        .flatten();
    let cluster_by = (is_incremental || facts.is_incremental)
        .then(|| clustering(&mut advice, facts))
        .flatten();
    if facts.is_incremental || is_incremental {
        lookback(&mut advice, facts);
    }
    for hazard in &facts.hazards {
        advice.say(Topic::UnsafePair, hazard, []);
    }
    if let Some(choice) = if is_incremental {
        choice
    } else {
        has_history.then_some(Advised::Table)
    } {
        advice.recommended = Some(choice.name().into());
        advice.config = Some(block::config(
            choice,
            &advice.current,
            facts,
            settings,
            cluster_by,
        ));
    }
    advice
}

impl Advice {
    fn say(
        &mut self,
        topic: Topic,
        text: impl Into<String>,
        figures: impl IntoIterator<Item = String>,
    ) {
        self.statements.push(Statement {
            topic,
            text: text.into(),
            figures: figures.into_iter().collect(),
        });
    }
}

impl Advised {
    pub fn name(self) -> &'static str {
        match self {
            Self::Table => "table",
            Self::Append => "append",
            Self::Merge => "merge",
            Self::Overwrite => "insert_overwrite",
            Self::Microbatch => "microbatch",
            Self::Auto => "auto",
        }
    }
}

fn median(facts: &Measurements, value: impl Fn(&RunSummary) -> f64) -> f64 {
    let values = facts
        .runs
        .iter()
        .map(value)
        .sorted_by(f64::total_cmp)
        .collect_vec();
    values.get(values.len() / 2).copied().unwrap_or(0.0)
}

fn size(facts: &Measurements) -> String {
    let size = format!(
        "it has {} in {}",
        counted(facts.rows, "row"),
        words::bytes(facts.bytes)
    );
    let Some(((time, rows), now)) = facts.build.zip(facts.rebuild_time()) else {
        return format!("{size}, and no full build is on record");
    };
    format!(
        "{size}; a rebuild would take about {}, going by {} for {}",
        duration(now),
        duration(time),
        counted(rows, "row")
    )
}

fn should_be_incremental(advice: &mut Advice, facts: &Measurements, settings: &Settings) -> bool {
    let changed = median(facts, |run| run.retired as f64 / run.stored.max(1) as f64);
    let elapsed = Duration::from_secs_f64(median(facts, |run| run.elapsed.as_secs_f64()));
    let of_window = facts
        .rebuild_time()
        .zip(facts.window)
        .map(|(time, window)| time.div_duration_f64(window));
    let typical_run = format!(
        "over {}, a typical one added {}, changed {} of the stored rows, and took {}",
        counted(facts.runs.len() as u64, "run"),
        counted(median(facts, |run| run.added as f64) as u64, "row"),
        percent(changed, 1.0),
        duration(elapsed),
    );
    let mut figures = vec![typical_run, size(facts)];
    figures.extend(of_window.zip(facts.window).map(|(share, window)| {
        format!(
            "that is {} of the window of {}",
            percent(share, 1.0),
            duration(window)
        )
    }));
    if facts.is_incremental {
        let is_small = facts.rebuild_time().is_some_and(|time| time < SMALL)
            && of_window.is_none_or(|share| share < 0.1);
        let doubt = if changed >= KEEPS_CHANGING {
            Some("most of its history keeps changing")
        } else {
            is_small.then_some("it is small")
        };
        let only_here = facts.audit.as_ref().map_or(0, Audit::history);
        let (keeps, text) = match doubt {
            None => (true, "yes, keep it incremental".to_owned()),
            Some(doubt) if only_here > 0 => (
                true,
                format!(
                    "yes: {doubt}, but it holds {} that the source no longer has, and a table would lose them",
                    counted(only_here, "row")
                ),
            ),
            Some(doubt) if settings.is_protected => (
                true,
                format!(
                    "yes: {doubt}, but full_refresh=false says that it must not be rebuilt, and a table may be"
                ),
            ),
            Some(doubt) if settings.of_merge.is_some() => (
                true,
                format!(
                    "yes: {doubt}, but {} decides which rows it holds, and a table has no such setting",
                    settings.of_merge.unwrap_or_default()
                ),
            ),
            Some(doubt) if facts.audit.is_none() => (
                true,
                format!(
                    "perhaps not, since {doubt}; but with no audit it is not known whether a table would lose rows"
                ),
            ),
            Some(doubt) => (
                false,
                format!("no, it should go back to being a table: {doubt}"),
            ),
        };
        advice.say(Topic::Incremental, text, figures);
        return keeps;
    }
    let fits = |window| elapsed.div_duration_f64(window) < APPROACHING;
    if facts.is_refreshed && facts.window.is_none_or(fits) {
        let text = "no, keep it a table: its runs compute only what has changed";
        advice.say(Topic::Incremental, text, figures);
        return false;
    }
    let failures = [
        (changed > MOSTLY_APPENDED).then_some("it is not mostly appended to"),
        match of_window {
            None => Some(
                "it is not known whether its rebuild approaches the schedule window, which AdviceOptions::window gives",
            ),
            Some(share) => {
                (share < APPROACHING).then_some("its rebuild is far from the schedule window")
            }
        },
        match (&facts.event_time, &facts.lateness) {
            (None, _) => Some("it has no event time"),
            (_, None) => Some("the lateness of its event time is not known"),
            _ => None,
        },
    ];
    let failures = failures.into_iter().flatten().join("; ");
    let text = match failures.is_empty() {
        true => "yes: it is mostly appended to, its rebuild is approaching the schedule window, and its event time has known lateness".to_owned(),
        false => format!("no, keep it a table: {failures}"),
    };
    advice.say(Topic::Incremental, text, figures);
    failures.is_empty()
}

fn strategy(
    advice: &mut Advice,
    facts: &Measurements,
    settings: &Settings,
    is_advised: bool,
) -> Option<Advised> {
    let retired: u64 = facts.runs.iter().map(|run| run.retired).sum();
    let (changed, twice) = (
        facts.drift(DriftKind::Changed),
        facts.drift(DriftKind::InsertedTwice),
    );
    let late = facts.lateness.as_ref().map_or(0, |it| it.beyond(-1));
    let mut figures = vec![format!(
        "{} were replaced or removed in {}",
        counted(retired, "stored row"),
        counted(facts.runs.len() as u64, "run")
    )];
    if let Some(audit) = facts
        .audit
        .as_ref()
        .filter(|audit| !audit.findings.is_empty())
    {
        figures.push(format!(
            "the audit finds {}",
            audit
                .findings
                .iter()
                .map(|it| format!("{} {}", it.rows, it.kind))
                .join(", ")
        ));
    }
    let is_skewed = |time: &EventTime| time.largest_day > MAX_SKEW * time.median_day;
    // With a date as the watermark, `>` loses the rest of the last day and `>=` appends that day again.
    let goes_by_date = facts
        .event_time
        .as_ref()
        .zip(facts.lateness.as_ref())
        .is_some_and(|(time, found)| {
            time.is_date && found.stored_as.as_ref() == Some(&time.column)
        });
    let (choice, text) = match &facts.event_time {
        _ if facts.is_mirror => (Some(Advised::Auto), "auto, which needs no filter and follows every change".to_owned()),
        _ if settings.of_merge.is_some() => (Some(Advised::Merge), format!("merge, since no other strategy obeys its {}", settings.of_merge.unwrap_or_default())),
        _ if facts.is_scripted => (None, format!("keep {}, since only its macro knows what becomes of a row", advice.current)),
        _ if retired + changed + twice + late == 0 && !facts.replaces_groups && !goes_by_date => (Some(Advised::Append), "append, since rows never change or repeat".to_owned()),
        _ if !facts.key.is_empty() && !facts.replaces_groups => (Some(Advised::Merge), format!("a clustered merge, since rows change or come again by the key {}", facts.key.join(", "))),
        Some(time) => {
            figures.push(format!("{} has {}, the median one with {} and the largest with {}", time.column, counted(time.days, "day"), counted(time.median_day, "row"), time.largest_day));
            match is_skewed(time) {
                false if time.days >= LONG_SERIES_DAYS || facts.batch_span.is_some() => (Some(Advised::Microbatch), "microbatch, since it is a long time series, whose days can then be built, retried and backfilled apart".to_owned()),
                false => (Some(Advised::Overwrite), "insert_overwrite, since days can be replaced whole and are not skewed".to_owned()),
                true if !facts.key.is_empty() => (Some(Advised::Merge), "a clustered merge, since its days are too skewed to be replaced whole".to_owned()),
                true => (None, "none suits as it is: its days are too skewed to be replaced whole, and it has no key to merge by; give it a unique_key".to_owned()),
            }
        }
        None => (None, "none suits as it is: rows change, and it has neither a unique key nor an event time; give it a unique_key".to_owned()),
    };
    let is_mirror = facts
        .audit
        .as_ref()
        .is_some_and(|audit| audit.history() == 0);
    let start = if is_advised {
        ""
    } else {
        "should it stay incremental: "
    };
    advice.say(Topic::Strategy, format!("{start}{text}"), figures);
    if facts.suits_auto
        && is_mirror
        && !(settings.is_protected || settings.of_merge.is_some() || facts.is_scripted)
        && (facts.is_wrong() || choice.is_none())
        && choice != Some(Advised::Auto)
    {
        let text = "better still, auto: it needs no filter and always equals a rebuild, so take it unless the source's old files are meant to expire";
        advice.say(Topic::Strategy, text, ["the audit finds no row that only the table has, and changes can be followed through the query".to_owned()]);
        return choice.or(Some(Advised::Auto));
    }
    choice
}

/// The column to sort by, if any helps.
fn clustering<'a>(advice: &mut Advice, facts: &'a Measurements) -> Option<&'a str> {
    let found = facts.clustering.as_ref()?;
    let (best, most) = found.skipped.first()?;
    let now = found
        .skipped
        .iter()
        .find(|(name, _)| Some(name) == found.current.as_ref());
    let figures = found.skipped.iter().map(|(name, share)| {
        format!(
            "sorted by {name}, the last run's keys would have pruned {} of the table",
            percent(*share, 1.0)
        )
    });
    let (column, text) = match now {
        _ if *most < WORTH_SORTING => (found.current.as_ref(), "no order helps, since the changed keys lie all over the table; such keys are found through their index".to_owned()),
        Some((name, share)) if most - share < WORTH_SORTING => (Some(name), format!("keep cluster_by {name}")),
        _ => (Some(best), format!("cluster_by {best}")),
    };
    advice.say(Topic::Clustering, text, figures);
    column.map(String::as_str)
}

fn lookback(advice: &mut Advice, facts: &Measurements) {
    let never = facts
        .audit
        .as_ref()
        .filter(|_| facts.drift(DriftKind::NeverSelected) > 0)
        .map(|audit| {
            let rows = audit.count(DriftKind::NeverSelected);
            format!(
                "the table lacks {}, {} of a rebuild",
                counted(rows, "row"),
                percent(rows as f64, audit.rows_rebuilt as f64)
            )
        });
    let Some(found) = &facts.lateness else {
        let text = "too little history to measure lateness: that takes input files which arrived between runs, and a time or number that comes from them";
        return advice.say(Topic::Lookback, text, never);
    };
    let (column, distance) = (&found.column, |distance| found.scale.distance(distance));
    let share = |rows| {
        format!(
            "{} ({})",
            percent(rows as f64, found.rows as f64),
            counted(rows, "row")
        )
    };
    let mut figures = vec![format!(
        "of {} in {}, {} had a {column} no greater than an earlier run had seen",
        counted(found.rows, "row"),
        counted(found.arrivals as u64, "arrival"),
        share(found.beyond(-1))
    )];
    let text = match [0.5, 0.9, 0.99, 1.0].map(|share| found.quantile(share)) {
        [Some(half), Some(most), Some(nearly_all), Some(all)] => {
            figures.push(format!("half of those were at most {} late, 90% at most {}, 99% at most {}, and the latest {}", distance(half), distance(most), distance(nearly_all), distance(all)));
            figures.extend(
                facts
                    .reach
                    .map(|reach| format!("today's filter misses {}", share(found.beyond(reach)))),
            );
            match facts.reach {
                None if facts.is_incremental => {
                    "none to set, since the model does not filter by a bound".to_owned()
                }
                Some(reach) if reach >= all => format!(
                    "today's lookback covers the latest row seen, which was {} late",
                    distance(all)
                ),
                _ if all == 0 => {
                    format!("use `>=`, since rows arrive with the same {column} as stored ones")
                }
                _ => format!(
                    "a lookback of {} on {column} would have caught every row",
                    distance(rounded_up(all, found.scale))
                ),
            }
        }
        _ => format!("none is needed, since rows arrive in the order of {column}"),
    };
    advice.say(Topic::Lookback, text, figures.into_iter().chain(never));
}
