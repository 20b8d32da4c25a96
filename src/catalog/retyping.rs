//! Fallbacks that plan a query again when the first types chosen for its CSV or JSON files do not fit it.
//!
//! Each `or_with_*` takes the result so far, `planned`, and returns it unchanged unless its own case applies.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::LogicalPlan;
use futures::future::join_all;
use itertools::Itertools;

use super::{Scope, UNTYPED};
use crate::error::{Error, Result};
use crate::exec::{conform, scans};
use crate::sources::{Blank, SourceTypes};
use crate::sql::Mistake;
use crate::table::TableVersion;

const CONCURRENT_TABLES: usize = 32;

fn has_union(plan: &LogicalPlan) -> bool {
    let found = plan.exists(|node| Ok(matches!(node, LogicalPlan::Union(_))));
    found.unwrap_or_default()
}

/// Whether `text` contains `name` as a whole word.
fn mentions(text: &str, name: &str) -> bool {
    let is_letter = |c: char| c.is_alphanumeric() || c == '_';
    text.match_indices(name).any(|(at, _)| {
        !text[..at].ends_with(is_letter) && !text[at + name.len()..].starts_with(is_letter)
    })
}

impl Scope {
    /// The types of the plan's columns after analysis. `None` if planning or analysis failed.
    fn column_types(&self, planned: &Result<LogicalPlan>) -> Option<Vec<DataType>> {
        let plan = self.analyze(planned.as_ref().ok()?.clone()).ok()?;
        let fields = plan.schema().fields().iter();
        Some(fields.map(|field| field.data_type().clone()).collect())
    }

    /// Plans again if a new source took the remembered types of another that `query` still reads. It is then not that
    /// source under a new path, however alike their columns are, and must get its own types.
    pub(super) async fn or_with_own_types(
        &self,
        planned: Result<LogicalPlan>,
        query: &str,
    ) -> Result<LogicalPlan> {
        if !self.types.any(|it| !it.taken_from.is_empty()) {
            return planned;
        }
        let sources = match &planned {
            Ok(plan) => (scans(plan).iter())
                .filter_map(|scan| self.types.of_scan(&scan.table_name))
                .collect_vec(),
            Err(_) => self.types.all(),
        };
        let patterns = sources.iter().map(|it| it.pattern.clone()).collect_vec();
        let is_read = |pattern: &String| patterns.contains(pattern);
        if !sources.iter().any(|it| it.taken_from.iter().any(is_read)) {
            return planned;
        }
        let mut scope = self.clone();
        scope.types.beside.extend(patterns);
        scope.plan_once(query).await
    }

    /// Plans again if planning failed on a remembered column that the current files lack. The missing columns that
    /// `query` names are read as NULL. The others stay absent, so that `*` shows them as removed.
    pub(super) async fn or_with_absent_columns(
        &self,
        planned: Result<LogicalPlan>,
        query: &str,
    ) -> Result<LogicalPlan> {
        let mistake = planned.as_ref().err().and_then(Error::sql_mistake);
        let Some(Mistake::UnknownName(parts)) = mistake else {
            return planned;
        };
        let text = query.to_lowercase();
        let sources = self.types.all();
        let mut named = sources
            .iter()
            .flat_map(|it| it.absent.clone())
            .collect_vec();
        named.retain(|it| !self.types.wanted.contains(it) && mentions(&text, it));
        if !parts
            .iter()
            .any(|part| named.contains(&part.to_lowercase()))
        {
            return planned;
        }
        let mut scope = self.clone();
        scope.types.wanted.extend(named);
        scope.plan(query).await
    }

    /// Plans again with the NULL type for columns that have no value yet, if that helps. Read as text, such a column
    /// fails `rebate * 2`, and turns a union with a numeric column into text.
    pub(super) async fn or_with_null_columns(
        &self,
        planned: Result<LogicalPlan>,
        query: &str,
    ) -> Result<LogicalPlan> {
        let has_blanks = self.types.any(|it| !it.untyped.is_empty())
            || (self.inputs().values()).any(|it| it.pinned(UNTYPED).is_some());
        if self.types.blank != Blank::Text || !has_blanks {
            return planned;
        }
        let as_text = self.column_types(&planned);
        if as_text.is_some() && !planned.as_ref().is_ok_and(has_union) {
            return planned;
        }
        let mut scope = self.clone();
        // Try with the sample first. Proving that a column has no value reads every file.
        scope.types.blank = Blank::Null;
        let tried = scope.plan(query).await;
        let is_freed = |(text, other): (&DataType, &DataType)| {
            text.is_string() && !other.is_string() && !other.is_null()
        };
        let gains = match (as_text, self.column_types(&tried)) {
            (Some(as_text), Some(as_null)) => as_text.iter().zip(&as_null).any(is_freed),
            (_, as_null) => as_null.is_some(),
        };
        if !gains {
            return planned;
        }
        scope.types.blank = Blank::ProvenNull;
        scope.plan(query).await.or(planned)
    }

    /// Gives the untyped columns of `table` the NULL type, if this scope reads such columns that way.
    pub(super) async fn with_null_columns(
        &self,
        rows: LogicalPlan,
        table: &TableVersion,
    ) -> Result<LogicalPlan> {
        if self.types.blank == Blank::Text || table.pinned(UNTYPED).is_none() {
            return Ok(rows);
        }
        let (untyped, mut fields) = (table.untyped_columns(), Vec::new());
        for field in table.schema().fields() {
            let is_null = untyped.contains(&field.name().to_lowercase())
                && matches!(field.data_type(), DataType::Utf8View | DataType::Int32)
                && table.files().is_blank(field.name()).await?;
            fields.push(match is_null {
                true => Field::new(field.name(), DataType::Null, true),
                false => field.as_ref().clone(),
            });
        }
        conform(rows, &Schema::new(fields))
    }

    /// If planning failed, tries the types that the lake's tables remember for the same files. Otherwise a view or test
    /// over those files would fail, and block the model that reads them without trouble.
    pub(super) async fn or_with_borrowed_types(
        &self,
        planned: Result<LogicalPlan>,
        query: &str,
    ) -> Result<LogicalPlan> {
        let types = &self.types;
        let has_guessed = !types.doubtful.lock().is_empty();
        if planned.is_ok()
            || !has_guessed
            || types.memory.is_some()
            || types.blank != Blank::Text
            || types.borrowed.as_ref().is_some_and(|it| !it.is_empty())
        {
            return planned;
        }
        let mut borrowed = self.unpinned().all_file_types().await;
        borrowed.retain(|it| types.doubtful.lock().contains(&it.source));
        if borrowed.is_empty() {
            return planned;
        }
        let mut scope = self.clone();
        scope.types.borrowed = Some(Arc::new(borrowed));
        scope.plan(query).await.or(planned)
    }

    /// The types that all tables remember. Unreadable tables are skipped.
    async fn all_file_types(&self) -> Vec<SourceTypes> {
        let names = self.catalog().table_folders().await.unwrap_or_default();
        let mut all = Vec::new();
        for names in names.chunks(CONCURRENT_TABLES) {
            let loads = names.iter().map(|name| self.version(name)).collect_vec();
            for table in join_all(loads).await.into_iter().flatten().flatten() {
                all.extend(table.file_types().unwrap_or_default());
            }
        }
        all
    }
}
