//! Where each column of a plan comes from.

use std::collections::BTreeSet;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, TableReference};
use datafusion::logical_expr::utils::grouping_set_to_exprlist;
use datafusion::logical_expr::{Expr, LogicalPlan, Volatility, lit};
use xxhash_rust::xxh3::xxh3_64;

use crate::sql::Materialized;

/// How a column or expression gets its values.
#[derive(Debug, Clone, Default)]
pub(crate) struct Origin {
    /// Equal for two that are computed in the same way from columns of the same names.
    pub signature: u64,
    /// The scanned columns that it is computed from.
    pub sources: BTreeSet<(TableReference, String)>,
    /// Its expression, if that uses no column.
    pub constant: Option<Expr>,
    /// A function behind it that depends on the clock or on chance.
    pub varies: Option<String>,
    /// Whether several rows add up to it, in an order that may differ from run to run.
    pub is_total: bool,
    /// Whether a window function is behind it.
    pub is_windowed: bool,
}

impl Origin {
    /// The origin of each column of `plan`.
    #[recursive::recursive]
    pub fn of_columns(plan: &LogicalPlan) -> Vec<Self> {
        let inputs = plan.inputs();
        let below: Vec<_> = inputs.iter().map(|it| Self::of_columns(it)).collect();
        let of = |expr: &Expr| Self::of(expr, inputs[0].schema(), &below[0]);
        let total = |expr: &Expr| Self {
            is_total: true,
            ..of(expr)
        };
        let width = plan.schema().fields().len();
        match plan {
            LogicalPlan::TableScan(scan) if let Some(table) = Materialized::of(scan) => {
                let all = || (0..width).collect();
                let columns = scan.projection.clone().unwrap_or_else(all);
                (columns.iter().map(|&at| table.origins()[at].clone())).collect()
            }
            LogicalPlan::TableScan(scan) => (plan.schema().fields().iter())
                .map(|field| Self {
                    signature: xxh3_64(field.name().as_bytes()),
                    sources: [(scan.table_name.clone(), field.name().clone())].into(),
                    ..Self::default()
                })
                .collect(),
            LogicalPlan::Projection(node) => node.expr.iter().map(of).collect(),
            LogicalPlan::Aggregate(node) => {
                let keys = grouping_set_to_exprlist(&node.group_expr).unwrap_or_default();
                let mut columns: Vec<_> = keys.into_iter().map(of).collect();
                // Grouping sets add a column that tells them apart.
                columns.resize_with(width - node.aggr_expr.len(), Self::default);
                columns.extend(node.aggr_expr.iter().map(total));
                columns
            }
            LogicalPlan::Window(node) => (below[0].iter().cloned())
                .chain(node.window_expr.iter().map(|call| Self {
                    is_windowed: true,
                    ..total(call)
                }))
                .collect(),
            LogicalPlan::Values(node) => (0..width)
                .map(|at| {
                    let cells = node.values.iter();
                    Self::blend(cells.map(|row| Self::of(&row[at], &DFSchema::empty(), &[])))
                })
                .collect(),
            LogicalPlan::Join(_) => (plan.schema().columns().iter())
                .map(|column| {
                    let mut sides = inputs.iter().zip(&below);
                    let found = sides.find_map(|(side, origins)| {
                        origins.get(side.schema().maybe_index_of_column(column)?)
                    });
                    found.cloned().unwrap_or_default()
                })
                .collect(),
            LogicalPlan::Unnest(node) => (node.dependency_indices.iter())
                .map(|&at| below[0][at].clone())
                .collect(),
            _ if below.iter().any(|columns| columns.len() != width) => {
                vec![Self::blend(below.into_iter().flatten()); width]
            }
            _ if below.len() == 1 => below.into_iter().flatten().collect(),
            _ => (0..width)
                .map(|at| Self::blend(below.iter().map(|columns| columns[at].clone())))
                .collect(),
        }
    }

    /// The origin of `expr`, where `columns` has that of each column of `schema`.
    pub fn of(expr: &Expr, schema: &DFSchema, columns: &[Self]) -> Self {
        let find = |column: &Column| columns.get(schema.maybe_index_of_column(column)?);
        let expr = expr.clone().unalias_nested().data;
        if let Expr::Column(column) = &expr {
            return find(column).cloned().unwrap_or_default();
        }
        let used = Self::blend(expr.column_refs().into_iter().filter_map(find).cloned());
        let shape = replace_columns(&expr, |column| Some(lit(find(column)?.signature)));
        let constant = replace_columns(&expr, |column| find(column)?.constant.clone());
        Self {
            signature: xxh3_64(shape.to_string().as_bytes()),
            constant: (!constant.any_column_refs()).then_some(constant),
            varies: varying_call(&expr, varying_function).or(used.varies.clone()),
            ..used
        }
    }

    /// The scanned column that it is, if no expression lies between.
    pub fn unchanged(&self) -> Option<&(TableReference, String)> {
        let only = self.sources.first().filter(|_| self.sources.len() == 1);
        only.filter(|(_, name)| xxh3_64(name.as_bytes()) == self.signature)
    }

    /// Its expression, if that is the same whichever rows there are, as `count(*)` is not.
    pub fn literal(&self) -> Option<&Expr> {
        self.constant.as_ref().filter(|_| !self.is_total)
    }

    /// Of a value that may come from any of `parts`.
    fn blend(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut all = Self::default();
        for part in parts {
            all.signature = all.signature.rotate_left(1).wrapping_add(part.signature);
            all.sources.extend(part.sources);
            all.varies = all.varies.or(part.varies);
            all.is_total |= part.is_total;
            all.is_windowed |= part.is_windowed;
        }
        all
    }
}

/// `expr`, with what `replacement` gives for a column in its place.
pub(crate) fn replace_columns(expr: &Expr, replacement: impl Fn(&Column) -> Option<Expr>) -> Expr {
    let replaced = expr.clone().transform_up(|part| {
        Ok(match part.try_as_col().and_then(&replacement) {
            Some(other) => Transformed::yes(other),
            None => Transformed::no(part),
        })
    });
    replaced.map_or_else(|_| expr.clone(), |replaced| replaced.data)
}

/// The name of some function in `plan` that depends on the clock or on chance.
pub(crate) fn varying_function(plan: &LogicalPlan) -> Option<String> {
    let mut found = None;
    Materialized::visit(plan, &mut |node| {
        _ = node.apply_expressions(|expr| {
            found = found.take().or_else(|| varying_call(expr, |_| None));
            Ok(TreeNodeRecursion::Continue)
        });
    });
    found
}

fn varying_call(expr: &Expr, in_subquery: fn(&LogicalPlan) -> Option<String>) -> Option<String> {
    let mut found = None;
    _ = expr.exists(|part| {
        found = match part {
            Expr::ScalarFunction(call) => (call.func.signature().volatility
                != Volatility::Immutable)
                .then(|| call.name().to_owned()),
            Expr::ScalarSubquery(inner) => in_subquery(&inner.subquery),
            Expr::InSubquery(inner) => in_subquery(&inner.subquery.subquery),
            Expr::Exists(inner) => in_subquery(&inner.subquery.subquery),
            _ => None,
        };
        Ok(found.is_some())
    });
    found
}
