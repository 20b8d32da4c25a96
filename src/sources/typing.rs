//! The column types that an incremental table stores for its source files, so that later files are
//! read with the same types, and how a source's sample differs from them.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use datafusion::arrow::datatypes::DataType;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::inference::{Example, TypeGuess};
use super::parser::quoted;
use super::same_name;
use crate::sql::type_name;

/// The type of a column, of a key inside it, or of a list's items.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Type {
    /// There has been no value yet, or the user declares the type.
    Unknown,
    /// Its name in SQL, followed by the format if it has one: `date %d/%m/%Y`.
    Scalar(String),
    List(Box<[Type; 1]>),
    Struct(Columns),
}

pub(super) type Columns = IndexMap<String, Type>;

pub(super) fn find<'a>(columns: &'a Columns, name: &str) -> Option<&'a Type> {
    let other_case = || columns.iter().find(|(own, _)| same_name(own, name));
    columns.get(name).or_else(|| Some(other_case()?.1))
}

/// Adds the columns of `before` that `columns` lacks, which may come back in a later delivery.
pub(super) fn keep_absent(columns: &mut Columns, before: &Columns) {
    for (name, old) in before {
        if find(columns, name).is_none() {
            columns.insert(name.clone(), old.clone());
        }
    }
}

/// Where a source's columns come from.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Part {
    Csv,
    Json,
    Folders,
}

/// The columns of one source's files, or of their Hive folders. Paths may hold a secret, so they are hashed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct SourceTypes {
    /// The hash of how the query reads the source.
    pub source: String,
    /// The hash of its paths without their digits, which is the same whichever day they name.
    pattern: String,
    of: Part,
    columns: Columns,
}

/// A sampled value that its column's remembered type cannot hold, so that the column is read as a wider one.
#[derive(Debug, Clone)]
pub(crate) struct Widening {
    pub column: String,
    /// The column, or the key inside it.
    pub path: String,
    pub from: String,
    pub to: DataType,
    pub(super) example: Example,
}

impl Widening {
    pub fn file(&self) -> &str {
        &self.example.file
    }
}

impl fmt::Display for Widening {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A folder's value stands on no line.
        if self.example.line > 0 {
            write!(f, "line {}: ", self.example.line)?;
        }
        write!(
            f,
            "{} makes the column `{}` {}, where earlier files had {}",
            quoted(&self.example.value),
            self.path,
            type_name(&self.to),
            self.from,
        )
    }
}

/// Lets a failed scan ask for the run to be tried again.
#[derive(Debug, Default)]
pub(crate) struct Retry {
    is_wanted: AtomicBool,
    samples_everything: AtomicBool,
}

impl Retry {
    pub fn request(&self) {
        self.is_wanted.store(true, Ordering::Relaxed);
    }

    /// Whether one was requested since the last call.
    pub fn take(&self) -> bool {
        self.is_wanted.swap(false, Ordering::Relaxed)
    }

    pub(super) fn sample_everything(&self) {
        if !self.samples_everything.swap(true, Ordering::Relaxed) {
            self.request();
        }
    }
}

/// The type of a column for which the sample has no value.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) enum Blank {
    #[default]
    Text,
    /// That of a bare NULL. Only to try a query, since the planner may then not read the column at all.
    Null,
    /// The same, but the sample is every row.
    ProvenNull,
}

/// The types of one source as it is opened: what is remembered of them, and what its sample shows.
#[derive(Debug, Clone, Default)]
pub(crate) struct SourceTyping {
    pub source: String,
    pub pattern: String,
    /// `None` unless the source is read for a table that remembers types.
    pub known: Option<Vec<SourceTypes>>,
    /// Columns and the names of their types, which hold as if they were remembered.
    pub adopted: Vec<(String, String)>,
    /// The patterns of the sources that the query reads too, and whose types this one does not take.
    pub beside: BTreeSet<String>,
    /// The patterns of the other sources whose types it has taken.
    pub taken_from: Vec<String>,
    /// The remembered columns and keys that are read as NULL if the files lack them, in lower case.
    pub wanted: BTreeSet<String>,
    /// The others that the files lack, in lower case.
    pub absent: Vec<String>,
    pub blank: Blank,
    pub retry: Option<Arc<Retry>>,
    /// The types now, where they differ from those that were remembered.
    pub changed: Vec<SourceTypes>,
    pub widened: Vec<Widening>,
    /// The columns that had no value so far, and whose first one makes them other than text.
    pub first_values: Vec<Widening>,
    /// The columns whose type is neither remembered nor declared, each with that type.
    pub guessed: Vec<(String, DataType)>,
    /// The columns that have no value yet, or a key or list with none.
    pub untyped: Vec<String>,
}

impl SourceTyping {
    /// Whether the files are the deliveries to a table, so that later ones may bring more columns.
    pub(super) fn is_remembered(&self) -> bool {
        self.known.is_some()
    }

    pub(super) fn samples_everything(&self) -> bool {
        let mut retry = self.retry.iter();
        self.blank == Blank::ProvenNull
            || retry.any(|it| it.samples_everything.load(Ordering::Relaxed))
    }

    /// What is remembered of a source with these columns. A var may choose other paths on each run,
    /// so new paths inherit the types of a source that shares most of its columns with them.
    pub(super) fn recall(&mut self, part: Part, names: &[&str]) -> Columns {
        let rank = |other: &SourceTypes| {
            let is_shared = |name: &&&str| find(&other.columns, name).is_some();
            let shared = names.iter().filter(is_shared).count();
            let percent = 100 * shared / (names.len() + other.columns.len() - shared).max(1);
            let is_alike = percent > 50;
            // Files that name no column are more likely a failed export than a delivery of no rows.
            if other.source == self.source && !names.is_empty() {
                Some((2, 0))
            } else if other.pattern == self.pattern && is_alike {
                Some((1, 0))
            } else {
                (is_alike && !self.beside.contains(&other.pattern)).then_some((0, percent))
            }
        };
        let known = self.known.iter().flatten().filter(|it| it.of == part);
        // Of equals this gives the last, which is the latest.
        let best = known.filter_map(|it| Some((rank(it)?, it)));
        let best = best.max_by_key(|(rank, _)| *rank).map(|(_, it)| it);
        let mut columns = best.map(|it| it.columns.clone()).unwrap_or_default();
        let other = best.map(|it| it.pattern.clone());
        (self.taken_from).extend(other.filter(|it| *it != self.pattern));
        for (column, name) in &self.adopted {
            if names.contains(&column.as_str()) {
                columns.insert(column.clone(), Type::Scalar(name.clone()));
            }
        }
        columns
    }

    /// Whether a remembered column or key that the files lack is read all the same.
    pub(super) fn restores(&mut self, name: &str) -> bool {
        let name = name.to_lowercase();
        let is_wanted = self.wanted.contains(&name);
        self.absent.extend((!is_wanted).then_some(name));
        is_wanted
    }

    /// Constrains each of `guesses` to its type in `before`, and records the outcome.
    pub(super) fn apply(
        &mut self,
        part: Part,
        before: &Columns,
        guesses: &mut [(String, TypeGuess)],
    ) {
        let mut columns = Columns::new();
        for (name, guess) in guesses {
            if let Some(Type::Scalar(remembered)) = find(before, name) {
                guess.remember(remembered);
            }
            let now = self.conclude(name, name, find(before, name), guess);
            columns.insert(name.clone(), now);
        }
        self.note(part, before, columns);
    }

    /// Records the guess for the values at `path` in `column`, and gives what to remember of them.
    pub(super) fn conclude(
        &mut self,
        column: &str,
        path: &str,
        before: Option<&Type>,
        guess: &mut TypeGuess,
    ) -> Type {
        if before == Some(&Type::Unknown) && column == path {
            self.first_values.extend(guess.first_value(column));
        }
        self.widened.extend(guess.widening(column, path));
        if guess.is_unconstrained() && guess.is_blank() {
            self.untyped.push(column.to_owned());
            if self.blank != Blank::Text && column == path {
                guess.expect_no_value(DataType::Null);
            } else if self.retry.is_some() {
                guess.expect_no_value(DataType::Utf8View);
            }
        }
        if guess.is_unconstrained() && column == path {
            (self.guessed).push((column.to_owned(), guess.narrowest().data_type()));
        }
        guess.to_remember().map_or(Type::Unknown, Type::Scalar)
    }

    pub(super) fn note(&mut self, part: Part, before: &Columns, mut columns: Columns) {
        keep_absent(&mut columns, before);
        if columns != *before || !self.adopted.is_empty() {
            self.changed.push(SourceTypes {
                source: self.source.clone(),
                pattern: self.pattern.clone(),
                of: part,
                columns,
            });
        }
    }

    /// Brings `known` up to date with this source.
    pub fn update(&self, known: &mut Vec<SourceTypes>) {
        for new in &self.changed {
            known.retain(|old| (old.of, &old.source) != (new.of, &new.source));
            // Each batch may have paths of its own, which one entry serves as well as many.
            let mut alike =
                (known.iter()).filter(|old| (old.of, &old.pattern) == (new.of, &new.pattern));
            if alike
                .next_back()
                .is_none_or(|old| old.columns != new.columns)
            {
                known.push(new.clone());
            }
        }
    }
}
