//! The result of an audit, and how it prints.

use std::fmt;

use itertools::Itertools;
use serde::Serialize;

use crate::TableName;
use crate::catalog::GoneFiles;
use crate::drift::DriftKind;
use crate::insight::words::counted;

/// How one table compares with its rebuild. It displays as `accrete audit` prints it.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Audit {
    /// The model's name.
    pub model: String,
    /// Its table.
    pub table: String,
    /// The verdict.
    pub status: AuditStatus,
    /// Why it was skipped, or the error.
    pub message: String,
    /// The number of stored rows within the window, before any repair.
    pub rows_stored: u64,
    /// The number of rows that a full refresh would give.
    pub rows_rebuilt: u64,
    /// The key by which rows were matched. Without one, whole rows are compared, and a changed row counts as one that
    /// is no longer produced and one that was never selected.
    pub key: Vec<String>,
    /// The columns that the model selects and the table lacks.
    pub new_columns: Vec<String>,
    /// The columns whose type the model has changed, such as `v from integer to double`. They are compared in the
    /// table's type.
    pub retyped_columns: Vec<String>,
    /// How many changed rows have a lower aggregate, an older version or a missing joined value in the rebuild. This
    /// suggests that some of their source rows have expired.
    pub fallen_totals: u64,
    /// How many rows differ on purpose, through the model's merge clauses or hooks. They are not findings, and a repair
    /// leaves them.
    pub rows_meant: u64,
    /// The columns that were not compared.
    pub left_out: Vec<LeftOut>,
    /// The differences, by kind.
    pub findings: Vec<Finding>,
    /// What is wrong with the state from which a maintained table's next rows would be computed. A repair drops it.
    pub state_faults: Vec<String>,
    /// What the repair did, if one was asked for and the table had drifted.
    pub repair: Option<Repair>,
}

/// The verdict on one table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AuditStatus {
    /// The table equals a full refresh.
    Equal,
    /// The table differs from a full refresh, even after any repair.
    Drifted,
    /// The table differed, and equals a full refresh after the repair.
    Repaired,
    /// It was not compared.
    Skipped,
    /// It could not be compared.
    Error,
}

/// A column that is not compared.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LeftOut {
    /// Its name.
    pub column: String,
    /// Why it is not compared.
    pub reason: String,
}

impl LeftOut {
    /// A column, and the reason to show for it.
    pub fn new(column: impl Into<String>, reason: impl Into<String>) -> Self {
        Self {
            column: column.into(),
            reason: reason.into(),
        }
    }
}

/// The rows that differ in one way.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// How they differ.
    pub kind: DriftKind,
    /// How many there are.
    pub rows: u64,
    /// The keys of the first few, or their values if there is no key.
    pub samples: Vec<String>,
    /// The columns in which changed rows differ.
    pub columns: Vec<String>,
    /// The likely causes.
    pub causes: Vec<String>,
}

/// What a repair wrote.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Repair {
    /// Missing rows that were inserted.
    pub rows_inserted: u64,
    /// Changed rows that were updated.
    pub rows_updated: u64,
    /// Duplicates that were deleted. With [`allow_deletes`](crate::AuditOptions::allow_deletes), also rows that are no
    /// longer produced.
    pub rows_deleted: u64,
    /// Rows that are no longer produced, and were kept because `allow_deletes` was off.
    pub rows_kept: u64,
    /// Other rows left unchanged for that reason: aggregates that may include expired rows, and rows that the model's
    /// merge clauses would treat differently.
    pub rows_left: u64,
    /// The source files that no longer exist, if any row was kept or left and the model records its files.
    pub gone_files: Vec<String>,
    /// The version that it committed, if it had anything to write.
    pub version: Option<u64>,
}

impl Audit {
    pub(crate) fn without_result(
        model: &str,
        table: &TableName,
        status: AuditStatus,
        message: &str,
    ) -> Self {
        Self {
            model: model.into(),
            table: table.to_string(),
            status,
            message: message.into(),
            rows_stored: 0,
            rows_rebuilt: 0,
            key: Vec::new(),
            new_columns: Vec::new(),
            retyped_columns: Vec::new(),
            fallen_totals: 0,
            rows_meant: 0,
            left_out: Vec::new(),
            findings: Vec::new(),
            state_faults: Vec::new(),
            repair: None,
        }
    }

    /// Whether nothing is known to be wrong with the table now.
    pub fn is_success(&self) -> bool {
        !matches!(self.status, AuditStatus::Drifted | AuditStatus::Error)
    }

    /// How many rows differed in this way.
    pub fn count(&self, kind: DriftKind) -> u64 {
        self.findings
            .iter()
            .filter(|it| it.kind == kind)
            .map(|it| it.rows)
            .sum()
    }

    /// How many stored rows may be the only record of data that the source has lost.
    pub(crate) fn history(&self) -> u64 {
        self.count(DriftKind::NoLongerProduced) + self.fallen_totals
    }

    /// The verdict in a few words.
    pub(crate) fn headline(&self) -> String {
        let rows = counted(self.rows_stored, "row");
        match self.status {
            AuditStatus::Equal => format!("equal to a full refresh ({rows})"),
            AuditStatus::Skipped => format!("skipped, since {}", self.message),
            AuditStatus::Error => format!("could not be audited: {}", self.message),
            AuditStatus::Drifted | AuditStatus::Repaired => {
                let verb = if self.repair.is_some() {
                    "differed"
                } else {
                    "differs"
                };
                if self.findings.is_empty() {
                    return format!("equal to a full refresh ({rows}), but its state {verb}");
                }
                format!(
                    "{verb} from a full refresh ({rows} stored, {} rebuilt)",
                    indicatif::HumanCount(self.rows_rebuilt)
                )
            }
        }
    }
}

impl fmt::Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {}", self.model, self.headline())?;
        for finding in &self.findings {
            write!(f, "  {}: {}", finding.kind, counted(finding.rows, "row"))?;
            match finding.columns.is_empty() {
                true => writeln!(f)?,
                false => writeln!(f, ", in {}", finding.columns.join(", "))?,
            }
            finding
                .samples
                .iter()
                .try_for_each(|sample| writeln!(f, "    {sample}"))?;
            finding
                .causes
                .iter()
                .try_for_each(|cause| writeln!(f, "    likely cause: {cause}"))?;
        }
        for fault in &self.state_faults {
            writeln!(f, "  wrong state: {fault}")?;
        }
        if self.key.is_empty()
            && self
                .count(DriftKind::NeverSelected)
                .min(self.count(DriftKind::NoLongerProduced))
                > 0
        {
            writeln!(
                f,
                "  With no key that is unique, a row whose values differ counts once as each of those two."
            )?;
        }
        if !self.retyped_columns.is_empty() {
            writeln!(
                f,
                "  A full refresh would change the type of {}; a repair does not.",
                self.retyped_columns.join(", ")
            )?;
        }
        if self.rows_meant > 0 {
            writeln!(
                f,
                "  Not counted: {} that the model's merge clauses or hooks remove, change or pass over",
                counted(self.rows_meant, "row")
            )?;
        }
        if !self.left_out.is_empty() {
            let columns = self
                .left_out
                .iter()
                .map(|it| format!("{} ({})", it.column, it.reason));
            writeln!(f, "  Left out: {}", columns.format(", "))?;
        }
        if let Some(repair) = &self.repair {
            if let Some(version) = repair.version {
                writeln!(
                    f,
                    "  Repaired in version {version}: {} inserted, {} updated, {} deleted",
                    repair.rows_inserted, repair.rows_updated, repair.rows_deleted
                )?;
            }
            if repair.rows_kept > 0 {
                writeln!(
                    f,
                    "  Kept {} that the source no longer has, since this may be the only copy; AuditOptions::allow_deletes removes such rows",
                    counted(repair.rows_kept, "row")
                )?;
            }
            if repair.rows_left > 0 {
                writeln!(
                    f,
                    "  Left {} unmended, whose stored values may count source rows that have expired, or come from a merge clause; \
                     bring any such files back, or add AuditOptions::allow_deletes to take the rebuild's",
                    counted(repair.rows_left, "row")
                )?;
            }
            if !repair.gone_files.is_empty() {
                let gone = GoneFiles {
                    paths: repair.gone_files.clone(),
                    unnamed: 0,
                };
                writeln!(f, "  Source files that have gone: {gone}")?;
            }
        }
        Ok(())
    }
}
