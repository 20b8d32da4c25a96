//! Turns a model's partitions, `cluster_by` and key into the layout of its files.

use std::fmt;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, ExprSchemable, SortExpr};
use datafusion::physical_expr::PhysicalSortExpr;
use itertools::Itertools;

use super::Model;
use super::model::Materialization;
use crate::delta::find_field;
use crate::error::{Error, Result, Warning};
use crate::exec::{Planner, bind_columns};
use crate::scan::IndexedKey;
use crate::strategy::Strategy;
use crate::table::{ClusterMethod, FileSizes, Layout};

/// As in an `order by`, NULL comes last in either direction unless it is told to come first.
const ASCENDING: SortOptions = SortOptions {
    descending: false,
    nulls_first: false,
};

/// One of the keys by which a table's files are sorted. An [`Expr`] or a [`SortExpr`] converts into it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum ClusterKey {
    /// A column or SQL expression, with an optional `desc` and `nulls first`.
    Sql(String),
    /// An expression over the model's columns, and its direction.
    Expr(SortExpr),
}

impl From<SortExpr> for ClusterKey {
    fn from(key: SortExpr) -> Self {
        Self::Expr(key)
    }
}

impl From<Expr> for ClusterKey {
    fn from(key: Expr) -> Self {
        key.sort(!ASCENDING.descending, ASCENDING.nulls_first)
            .into()
    }
}

impl fmt::Display for ClusterKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sql(text) => text.fmt(f),
            Self::Expr(key) => key.fmt(f),
        }
    }
}

impl ClusterKey {
    async fn resolve(&self, planner: &Planner, columns: &DFSchema) -> Result<(Expr, SortOptions)> {
        let (text, options) = match self {
            Self::Expr(key) => {
                let options = SortOptions::new(!key.asc, key.nulls_first);
                return Ok((bind_columns("cluster_by", &key.expr, columns)?, options));
            }
            Self::Sql(name) if find_field(columns.fields(), name.trim()).is_some() => {
                (name.as_str(), ASCENDING)
            }
            Self::Sql(text) => with_direction(text),
        };
        Ok((
            planner.column_or_expr("cluster_by", text, columns).await?,
            options,
        ))
    }
}

/// The layout of the model's table under its own strategy.
pub(super) async fn stored_layout(
    model: &Model,
    planner: &Planner,
    schema: &SchemaRef,
) -> Result<Layout> {
    match &model.materialization {
        Materialization::Microbatch(settings) => {
            layout(model, Some(&settings.replacing(&[])), planner, schema).await
        }
        _ => layout(model, model.strategy(), planner, schema).await,
    }
}

pub(super) async fn layout(
    model: &Model,
    strategy: Option<&dyn Strategy>,
    planner: &Planner,
    schema: &SchemaRef,
) -> Result<Layout> {
    let FileSizes {
        file_rows,
        row_group_rows,
        page_rows,
    } = model.file_sizes;
    if [file_rows, row_group_rows, page_rows].contains(&0) {
        return Err(Error::Config(
            "a file, row group or page must hold at least one row".into(),
        ));
    }
    let columns = DFSchema::try_from(schema.clone())?;
    let partitions = match strategy {
        Some(strategy) => strategy.partitions(planner, &columns).await?,
        None => Vec::new(),
    };
    let mut keys: Vec<_> = partitions
        .iter()
        .map(|partition| (partition.clone(), ASCENDING))
        .collect();
    let curved = model.cluster_method == ClusterMethod::ZOrder && model.cluster_by.len() > 1;
    for term in &model.cluster_by {
        let (key, options) = term.resolve(planner, &columns).await?;
        if curved && options != ASCENDING {
            planner.warn(Warning::Config(format!(
                "cluster_by \"{term}\": a Z-order curve has no direction; remove it, or set cluster_method='sort'"
            )));
        }
        keys.push((key, options));
    }
    let curve = keys.split_off(if curved { partitions.len() } else { keys.len() });
    let order = keys.into_iter().map(|(key, options)| {
        Ok(PhysicalSortExpr::new(
            planner.state.create_physical_expr(key, &columns)?,
            options,
        ))
    });
    let field = |name: &String| {
        let found = find_field(schema.fields(), name.trim_matches(['"', '`']));
        found.map(|(_, field)| field.as_ref().clone())
    };
    let own = strategy.iter().flat_map(|it| it.key_columns());
    let others = (model.indexed.iter()).filter_map(|key| key.iter().map(field).collect());
    let looked_up: Vec<Vec<_>> = (others.chain([own.filter_map(field).collect()])).collect();
    let indexed = looked_up.iter().cloned().filter_map(IndexedKey::new);
    Ok(Layout {
        order: order.collect::<Result<_>>()?,
        partition_keys: partitions.len(),
        few_partitions: matches!(&partitions[..], [only] if only.get_type(&columns)? == DataType::Boolean),
        key_columns: (looked_up.iter().flatten().map(|it| it.name().clone())).collect(),
        indexed_keys: (indexed.filter(|_| model.key_index))
            .unique_by(IndexedKey::signature)
            .collect(),
        curve: curve.into_iter().map(|(column, _)| column).collect(),
        deletion_vectors: model.deletion_vectors,
        small_rows: model.file_sizes.small_rows(),
        sizes: model.file_sizes,
    })
}

/// Splits `ts desc nulls first` into `ts` and its order.
fn with_direction(term: &str) -> (&str, SortOptions) {
    fn without<'a>(text: &'a str, word: &str) -> Option<&'a str> {
        let (rest, last) = text.trim_end().rsplit_once(char::is_whitespace)?;
        last.eq_ignore_ascii_case(word).then_some(rest)
    }
    let nulls = |word: &str| without(without(term, word)?, "nulls");
    let first = nulls("first");
    let text = first.or(nulls("last")).unwrap_or(term);
    let descending = without(text, "desc");
    let options = SortOptions::new(descending.is_some(), first.is_some());
    (descending.or(without(text, "asc")).unwrap_or(text), options)
}
