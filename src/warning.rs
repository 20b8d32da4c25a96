//! What a run wants its user to know, though it stops nothing.

use std::fmt;

use itertools::Itertools;
use serde::{Serialize, Serializer};

use crate::redact;

/// Something that may make a table differ from what its user expects.
///
/// Its `Display` and `Debug` hold no secret and no control character but line breaks and tabs. It serializes as its message.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Warning {
    /// The model selects columns that the table lacks, and `on_schema_change` is `ignore`.
    NewColumnsIgnored(Vec<String>),
    /// The model no longer selects these columns of the table.
    ColumnsNotSelected(Vec<String>),
    /// Some stored rows come from an earlier version of the model.
    LogicChanged {
        /// The variables by which each run chooses its rows, if any.
        variables: Vec<String>,
    },
    /// An incremental run added nothing to an empty table.
    StillEmpty,
    /// The incremental filter's high-water mark lies in the future.
    FutureWatermark {
        /// The columns that the filter compares.
        columns: Vec<String>,
        /// The mark.
        watermark: String,
    },
    /// New source files lie wholly below the high-water mark, so no run selects their rows.
    BelowWatermark {
        /// The files.
        files: Vec<String>,
        /// What the filter lets through, such as `id > 7`.
        condition: String,
    },
    /// The incremental filter may miss or double rows. Only an [`Explanation`](crate::Explanation) has these.
    Filter(String),
    /// An input of a microbatch model has rows with no event time.
    NullEventTime {
        /// The input's name.
        input: String,
        /// How many.
        rows: u64,
    },
    /// A microbatch model gave rows outside their batch, which were left out.
    OutsideBatch {
        /// How many.
        rows: u64,
    },
    /// Batches hold rows that another strategy wrote, and were not built again.
    InheritedBatches {
        /// How many.
        count: usize,
        /// The earliest one's name.
        first: String,
        /// The latest one's name.
        last: String,
    },
    /// Batches were not built again, since their source files have gone.
    HistoryKept {
        /// The files, as far as they are known.
        files: Vec<String>,
        /// The batches, the cause and the way out.
        message: String,
    },
    /// Under `allow_deletes`, this partition was replaced by only a part of its rows.
    PartialPartition(String),
    /// The check for partial partitions could not run, for this reason.
    UncheckedPartitions(String),
    /// A snapshot's query gave no rows, so `hard_deletes` closed every open version.
    EmptySnapshot {
        /// How many.
        closed: u64,
    },
    /// A snapshot's `updated_at` is NULL in a row.
    NullUpdatedAt {
        /// That row's key, such as `id = 7`.
        key: String,
    },
    /// A source file or a seed was read in a way that may not be meant.
    File {
        /// The file, as users know it.
        path: String,
        /// What is doubtful, and the way out.
        cause: String,
    },
    /// A Parquet source's column was left out, since its first file lacks it.
    SourceColumnIgnored {
        /// The column.
        column: String,
        /// The first file.
        path: String,
    },
    /// The folder of an export holds files that no finished run wrote.
    StrayFiles {
        /// The folder.
        location: String,
        /// One of them, and the way out.
        cause: String,
    },
    /// A trial left a table or an export as it was, since ordinary runs write it.
    TrialNotWritten(String),
    /// Work that is large enough for the cluster ran in this process, for this reason.
    RanLocally(String),
    /// The change is committed, but a checkpoint or another note in the log failed.
    LogMaintenance(String),
    /// A table has got its first deletion vectors, which some readers lack. It is only a note, and never an error.
    DeletionVectors,
    /// A setting that may not do what is meant.
    Config(String),
    /// From a project's files, templates or tests.
    Project {
        /// The name of dbt's event, such as `JinjaLogWarning`.
        event: &'static str,
        /// What it says.
        message: String,
    },
    /// Any other text, such as that of a caller's own strategy.
    Other(String),
}

impl Warning {
    pub(crate) fn file(path: impl ToString, cause: impl ToString) -> Self {
        Self::File {
            path: path.to_string(),
            cause: cause.to_string(),
        }
    }

    fn text(&self) -> String {
        const FILES_SHOWN: usize = 3;
        const REPAIR: &str = "Engine::audit and AuditOptions::repair";
        match self {
            Self::NewColumnsIgnored(columns) => format!(
                "new columns are left out of the table: {}; to store them, set on_schema_change='append_new_columns' or run with RunOptions::full_refresh",
                columns.join(", ")
            ),
            Self::ColumnsNotSelected(columns) => format!(
                "the model no longer selects {}: stored rows keep their values, and new rows get NULL",
                columns.join(", ")
            ),
            Self::LogicChanged { variables } => {
                let way_out = match variables.join(" and ").as_str() {
                    "" => "rebuild them with RunOptions::full_refresh, or see them with Engine::audit and mend them with AuditOptions::repair".to_owned(),
                    variables => format!(
                        "RunOptions::full_refresh would keep only the rows chosen by {variables} now. If the table has others, \
                         run again with each value whose rows should change, and then end this warning with {REPAIR}"
                    ),
                };
                format!(
                    "the model's logic has changed since some of its rows were built, and they keep their old values; {way_out}"
                )
            }
            Self::StillEmpty => "the table is still empty; if the model filters by a max of its own rows, that is NULL and passes nothing, \
                 so wrap it in coalesce, or run with RunOptions::full_refresh".to_owned(),
            Self::FutureWatermark { columns, watermark } => format!(
                "the high-water mark of {} is {watermark}, which lies in the future, so rows of today are never selected; \
                 correct such a time in the table and in its source, or leave it out of the max(), and then load what was missed with {REPAIR}",
                columns.join(", ")
            ),
            Self::BelowWatermark { files, condition } => {
                let names = files.iter().take(FILES_SHOWN).join(", ");
                let subject = match (files.len(), files.len().saturating_sub(FILES_SHOWN)) {
                    (1, _) => format!("file {names} lies"),
                    (_, 0) => format!("files {names} lie"),
                    (_, more) => format!("files {names} and {more} more lie"),
                };
                format!(
                    "the new {subject} wholly below the high-water mark, which passes only {condition}, so no run selects those rows; \
                     load them with {REPAIR}, and give the filter a lookback or use incremental_strategy='auto'"
                )
            }
            Self::NullEventTime { input, rows } => {
                let verb = if *rows == 1 { "row has" } else { "rows have" };
                format!("in {input}, {rows} {verb} a NULL event time, and so no batch")
            }
            Self::OutsideBatch { rows } => format!(
                "{rows} of the model's rows had an event time outside the batch that gave them, or none, and are left out; \
                 keep the event time within the batch, in its zone and at its size"
            ),
            Self::InheritedBatches { count, first, last } => format!(
                "{count} of the batches from {first} to {last} hold rows that microbatch did not build, and are left as they are; \
                 Batches::Between rebuilds them"
            ),
            Self::PartialPartition(partition) => format!(
                "insert_overwrite replaces all of the partition {partition}, but the batch has only a part of what the query produces for it; \
                 the rest is deleted, under RunOptions::allow_deletes"
            ),
            Self::UncheckedPartitions(cause) => format!(
                "it is not known whether the batch holds whole partitions, since the query of a full refresh fails: {cause}"
            ),
            Self::EmptySnapshot { closed } => format!(
                "the snapshot's query returned no rows, so hard_deletes closes every open version ({}); \
                 if the source is empty by mistake, undo this run with Engine::restore, and use Model::publish_after to stop such runs",
                indicatif::HumanCount(*closed)
            ),
            Self::NullUpdatedAt { key } => {
                format!("updated_at is NULL in the row with {key}, so its changes are not seen")
            }
            Self::File { path, cause } => format!("{path}: {cause}"),
            Self::SourceColumnIgnored { column, path } => format!(
                "the column \"{column}\" is left out, since {path} lacks it; to read it, use read_parquet(..., union_by_name = true)"
            ),
            Self::StrayFiles { location, cause } => format!("{location} holds files {cause}"),
            Self::RanLocally(cause) => {
                format!("work that is large enough for the cluster runs in this process, since {cause}")
            }
            Self::DeletionVectors => "the table now has deletion vectors, which spare a run from rewriting whole files, and which some Delta readers refuse, \
                 such as pandas through delta-rs; for those, set deletion_vectors=false, and delete the table's folder so that the next run builds it anew".to_owned(),
            Self::HistoryKept { message, .. }
            | Self::Project { message, .. }
            | Self::Filter(message)
            | Self::TrialNotWritten(message)
            | Self::LogMaintenance(message)
            | Self::Config(message)
            | Self::Other(message) => message.clone(),
        }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&redact::message(&self.text()))
    }
}

/// The message, since the fields may hold secrets.
impl fmt::Debug for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Warning").field(&self.to_string()).finish()
    }
}

impl Serialize for Warning {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl From<String> for Warning {
    fn from(message: String) -> Self {
        Self::Other(message)
    }
}

impl From<&str> for Warning {
    fn from(message: &str) -> Self {
        Self::Other(message.to_owned())
    }
}
