//! Turns a model's partitions, `cluster_by` and key into the layout of its files.

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::logical_expr::ExprSchemable;
use datafusion::physical_expr::PhysicalSortExpr;

use super::Model;
use super::model::Materialization;
use crate::delta::find_field;
use crate::error::{Error, Result, Warning};
use crate::exec::Planner;
use crate::scan::IndexedKey;
use crate::strategy::Strategy;
use crate::write::{ClusterMethod, FileSizes, Layout};

/// As in an `order by`, NULL comes last in either direction unless it is told to come first.
const ASCENDING: SortOptions = SortOptions {
    descending: false,
    nulls_first: false,
};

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
        let (text, options) = match find_field(schema.fields(), term.trim()) {
            Some(_) => (term.as_str(), ASCENDING),
            None => with_direction(term),
        };
        if curved && options != ASCENDING {
            planner.warn(Warning::Config(format!(
                "cluster_by \"{term}\": a Z-order curve has no direction; remove it, or set cluster_method='sort'"
            )));
        }
        keys.push((
            planner.column_or_expr("cluster_by", text, &columns).await?,
            options,
        ));
    }
    let curve = keys.split_off(if curved { partitions.len() } else { keys.len() });
    let order = keys.into_iter().map(|(key, options)| {
        Ok(PhysicalSortExpr::new(
            planner.state.create_physical_expr(key, &columns)?,
            options,
        ))
    });
    let key_columns = strategy
        .into_iter()
        .flat_map(|strategy| strategy.key_columns());
    let key_columns: Vec<_> = key_columns
        .filter_map(|name| {
            Some(
                find_field(schema.fields(), name.trim_matches(['"', '`']))?
                    .1
                    .as_ref()
                    .clone(),
            )
        })
        .collect();
    Ok(Layout {
        order: order.collect::<Result<_>>()?,
        partition_keys: partitions.len(),
        few_partitions: matches!(&partitions[..], [only] if only.get_type(&columns)? == DataType::Boolean),
        key_columns: key_columns
            .iter()
            .map(|field| field.name().clone())
            .collect(),
        indexed_key: IndexedKey::new(key_columns).filter(|_| model.key_index),
        curve: curve.into_iter().map(|(column, _)| column).collect(),
        deletion_vectors: model.deletion_vectors,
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
