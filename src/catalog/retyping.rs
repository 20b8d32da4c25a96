//! Plans a query again, if the types that its files were first given do not suit it.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::LogicalPlan;
use futures::future::join_all;
use itertools::Itertools;

use super::{Scope, UNTYPED};
use crate::error::Result;
use crate::exec::{conform, scans};
use crate::sources::{Blank, SourceTypes};
use crate::table::TableVersion;

const CONCURRENT_TABLES: usize = 32;

fn has_union(plan: &LogicalPlan) -> bool {
    let found = plan.exists(|node| Ok(matches!(node, LogicalPlan::Union(_))));
    found.unwrap_or_default()
}

/// Whether `name` stands in `text`, other than as part of a longer word.
fn mentions(text: &str, name: &str) -> bool {
    let is_letter = |c: char| c.is_alphanumeric() || c == '_';
    text.match_indices(name).any(|(at, _)| {
        !text[..at].ends_with(is_letter) && !text[at + name.len()..].starts_with(is_letter)
    })
}

impl Scope {
    /// The final types of the plan's columns, or `None` if it is faulty.
    fn column_types(&self, planned: &Result<LogicalPlan>) -> Option<Vec<DataType>> {
        let plan = self.analyze(planned.as_ref().ok()?.clone()).ok()?;
        let fields = plan.schema().fields().iter();
        Some(fields.map(|field| field.data_type().clone()).collect())
    }

    /// `planned`, unless a new source in it took the types of another that `query` still reads. It is
    /// then no new path for that one, however alike their columns are, and gets types of its own.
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

    /// `planned`, unless it has failed for want of a remembered column that today's files lack. Those
    /// that `query` names are then NULL. The others stay away, so that `*` shows them as removed.
    pub(super) async fn or_with_absent_columns(
        &self,
        planned: Result<LogicalPlan>,
        query: &str,
    ) -> Result<LogicalPlan> {
        let Err(error) = &planned else {
            return planned;
        };
        let (message, text) = (error.to_string().to_lowercase(), query.to_lowercase());
        // The lines after the first quote the SQL.
        let cause = message.lines().next().unwrap_or_default();
        let sources = self.types.all();
        let mut named = sources
            .iter()
            .flat_map(|it| it.absent.clone())
            .collect_vec();
        named.retain(|it| !self.types.wanted.contains(it) && mentions(&text, it));
        if !named.iter().any(|name| mentions(cause, name)) {
            return planned;
        }
        let mut scope = self.clone();
        scope.types.wanted.extend(named);
        scope.plan(query).await
    }

    /// `planned`, which is the plan of `query`, or else its plan with bare NULLs for the columns that have
    /// no value. As text they fail `rebate * 2`, and make text of the numbers that a union sets beside them.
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
        // A query that gains nothing must not cost a reading of all files.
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

    /// The `rows` of `table`, whose untyped columns are bare NULLs if this scope reads them so.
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

    /// `planned`, unless it has failed and `query` can be planned with the types that the lake's tables
    /// remember of its files. A view or a test would otherwise stop the model that remembers them.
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

    /// A table that cannot be read has nothing to lend.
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
