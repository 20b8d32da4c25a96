//! A query's final `order by`, as an order of its table's rows.

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan, SortExpr, Volatility, ident};

use super::{ClusterKey, Model};
use crate::delta::stored_type;
use crate::exec::has_subquery;
use crate::sql::lineage::replace_columns;
use crate::sql::quote;
use crate::table::ClusterMethod;

#[derive(Debug, Default)]
pub(super) struct FinalOrder {
    /// The leading keys that can be computed from the table's columns.
    pub keys: Vec<SortExpr>,
    /// Whether there are more.
    pub is_hidden: bool,
}

/// One of the table's columns, and its value in terms of some node's columns.
type Output = (String, Expr);

impl FinalOrder {
    pub fn of(query: &LogicalPlan) -> Self {
        let (mut above, mut node) = (Vec::new(), query);
        let sort = loop {
            above.push(node);
            node = match node {
                LogicalPlan::Sort(sort) => break sort,
                LogicalPlan::Projection(it) => &it.input,
                LogicalPlan::SubqueryAlias(it) => &it.input,
                LogicalPlan::Filter(it) => &it.input,
                LogicalPlan::Limit(it) => &it.input,
                _ => return Self::default(),
            };
        };
        // Values that are stored as another kind may sort otherwise.
        let columns = query.schema().iter().filter(|(_, field)| {
            let own = field.data_type();
            stored_type("", own).is_ok_and(|stored| {
                stored == *own
                    || stored.is_string() && own.is_string()
                    || stored.is_numeric() && own.is_numeric()
                    || stored.is_temporal() && own.is_temporal()
            })
        });
        let mut outputs: Vec<Output> = columns.map(|it| (it.1.name().clone(), it.into())).collect();
        for node in above {
            outputs.retain_mut(|(_, value)| {
                *value = below(node, value);
                matches!(value, Expr::Column(_))
            });
        }
        // A key such as `a + b` is a column of the projection under the sort.
        let computed = (outputs.iter())
            .map(|(name, value)| (name.clone(), below(&sort.input, value)))
            .collect::<Vec<_>>();
        let keys = sort.expr.iter().map_while(|key| {
            let value = over(&key.expr, &outputs)
                .or_else(|| over(&below(&sort.input, &key.expr), &computed))?;
            Some(key.with_expr(value))
        });
        let keys: Vec<_> = keys.collect();
        Self {
            is_hidden: keys.len() < sort.expr.len(),
            keys,
        }
    }

    /// The leading keys that are columns, as terms of `cluster_by`.
    pub fn terms(&self) -> Vec<String> {
        let term = |key: &SortExpr| {
            let value = match &key.expr {
                Expr::ScalarFunction(call) if call.name() == "sort_key" => call.args.first()?,
                value => value,
            };
            let direction = if key.asc { "asc" } else { "desc" };
            let nulls = if key.nulls_first { "first" } else { "last" };
            let name = quote(&value.try_as_col()?.name);
            Some(format!("{name} {direction} nulls {nulls}"))
        };
        self.keys.iter().map_while(term).collect()
    }
}

impl Model {
    /// Sorts by `keys` the rows that `cluster_by` leaves tied.
    pub(super) fn then_order_by(&mut self, keys: impl IntoIterator<Item = ClusterKey>) {
        if self.cluster_method == ClusterMethod::Sort || self.cluster_by.len() < 2 {
            self.cluster_method = ClusterMethod::Sort;
            self.cluster_by.extend(keys);
        }
    }
}

/// `value`, which is over the columns of `node`, over those of its input. Any other node leaves it as it is.
fn below(node: &LogicalPlan, value: &Expr) -> Expr {
    replace_columns(value, |column| {
        let at = node.schema().maybe_index_of_column(column)?;
        match node {
            LogicalPlan::Projection(it) => Some(it.expr[at].clone().unalias_nested().data),
            LogicalPlan::SubqueryAlias(it) => Some(it.input.schema().qualified_field(at).into()),
            _ => None,
        }
    })
}

/// `value` over the table's columns, if it depends on nothing else.
fn over(value: &Expr, outputs: &[Output]) -> Option<Expr> {
    let mut is_known = true;
    let rewritten = value.clone().transform_down(|part| {
        if let Some((name, _)) = outputs.iter().find(|(_, output)| *output == part) {
            return Ok(Transformed::new(ident(name), true, TreeNodeRecursion::Jump));
        }
        is_known &= match &part {
            Expr::Column(_) => false,
            Expr::ScalarFunction(call) => call.func.signature().volatility == Volatility::Immutable,
            _ => true,
        };
        Ok(Transformed::no(part))
    });
    Some(rewritten.ok()?.data).filter(|it| is_known && !has_subquery(it))
}
