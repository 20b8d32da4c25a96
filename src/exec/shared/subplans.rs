//! A plan as a graph, in which equal subplans are one node.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, Hash, Hasher};
use std::mem::discriminant;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::datasource::source_as_provider;
use datafusion::error::Result;
use datafusion::logical_expr::{Distinct, LogicalPlan, TableScan};
use itertools::Itertools;

use crate::scan::FileTable;
use crate::sql::Materialized;

/// The distinct subplans of a plan. Each comes after those that it reads.
#[derive(Default)]
pub(in crate::exec) struct Subplans {
    pub nodes: Vec<Subplan>,
    pub root: usize,
    by_hash: HashMap<u64, Vec<usize>, foldhash::fast::RandomState>,
    /// The recursive CTEs around the node that is being added.
    recursions: Vec<String>,
}

pub(in crate::exec) struct Subplan {
    pub plan: LogicalPlan,
    /// Its subqueries, and then its inputs. For the scan of a [`Materialized`], that one's plan.
    pub inputs: Vec<usize>,
    is_correlated: bool,
    /// The recursive CTEs around it whose working tables it reads.
    work_tables: Vec<String>,
}

impl Subplan {
    /// Whether it can be computed by itself.
    pub fn is_closed(&self) -> bool {
        !self.is_correlated && self.work_tables.is_empty()
    }

    pub fn is_materialized(&self) -> bool {
        materialized(&self.plan).is_some()
    }
}

/// The table, if `plan` scans all of a [`Materialized`].
fn materialized(plan: &LogicalPlan) -> Option<&Materialized> {
    match plan {
        LogicalPlan::TableScan(scan) if scan.projection.is_none() => Materialized::of(scan),
        _ => None,
    }
}

impl Subplans {
    /// Whether any work in `plan` may be done twice. Most plans fail this quick test.
    pub fn may_repeat(plan: &LogicalPlan) -> bool {
        let mut names = HashSet::new();
        let walk = plan.apply_with_subqueries(|node| {
            Ok(match node {
                LogicalPlan::RecursiveQuery(_) => TreeNodeRecursion::Stop,
                LogicalPlan::TableScan(scan)
                    if Materialized::of(scan).is_some()
                        || !names.insert(scan.table_name.clone()) =>
                {
                    TreeNodeRecursion::Stop
                }
                _ => TreeNodeRecursion::Continue,
            })
        });
        matches!(walk, Ok(TreeNodeRecursion::Stop))
    }

    pub fn of(plan: &LogicalPlan) -> Result<Self> {
        let mut all = Self::default();
        all.root = all.add(plan)?;
        Ok(all)
    }

    /// The node that equals `plan`, which is added if there is none. No two volatile plans are equal.
    #[recursive::recursive]
    pub fn add(&mut self, plan: &LogicalPlan) -> Result<usize> {
        let mut inputs = Vec::new();
        plan.apply_subqueries(|query| {
            inputs.push(self.add(query)?);
            Ok(TreeNodeRecursion::Continue)
        })?;
        let around = self.recursions.len();
        if let LogicalPlan::RecursiveQuery(query) = plan {
            self.recursions.push(query.name.clone());
        }
        for input in plan.inputs() {
            inputs.push(self.add(input)?);
        }
        self.recursions.truncate(around);

        let mut hasher = self.by_hash.hasher().build_hasher();
        (discriminant(plan), &inputs).hash(&mut hasher);
        match plan {
            LogicalPlan::TableScan(scan) => scan.table_name.hash(&mut hasher),
            LogicalPlan::SubqueryAlias(node) => node.alias.hash(&mut hasher),
            _ => {}
        }
        let (mut is_volatile, mut is_correlated) = (false, false);
        plan.apply_expressions(|expr| {
            expr.hash(&mut hasher);
            is_volatile |= expr.is_volatile();
            is_correlated |= expr.contains_outer();
            Ok(TreeNodeRecursion::Continue)
        })?;
        let hash = hasher.finish();
        let mut alike = self.by_hash.get(&hash).into_iter().flatten();
        let known = alike.find(|&&id| {
            let known = &self.nodes[id];
            (known.is_materialized() || known.inputs == inputs) && same_node(&known.plan, plan)
        });
        if let Some(&id) = known.filter(|_| !is_volatile) {
            return Ok(id);
        }

        let below = || inputs.iter().map(|&id| &self.nodes[id]);
        is_correlated |= below().any(|it| it.is_correlated);
        let work_tables = below().flat_map(|it| it.work_tables.clone());
        let mut work_tables = work_tables.unique().collect_vec();
        match plan {
            LogicalPlan::TableScan(scan) => {
                inputs.extend((materialized(plan).map(|it| self.add(&it.plan))).transpose()?);
                let mut names = self.recursions.iter();
                work_tables.extend(names.find(|&it| it == scan.table_name.table()).cloned());
            }
            LogicalPlan::RecursiveQuery(query) => work_tables.retain(|name| *name != query.name),
            _ => {}
        }
        self.nodes.push(Subplan {
            plan: plan.clone(),
            inputs,
            is_correlated,
            work_tables,
        });
        let id = self.nodes.len() - 1;
        if !is_volatile {
            self.by_hash.entry(hash).or_default().push(id);
        }
        Ok(id)
    }

    /// The plan of a node, with the `stand_ins` in the place of the nodes below it that have one.
    #[recursive::recursive]
    pub fn plan(&self, id: usize, stand_ins: &HashMap<usize, LogicalPlan>) -> Result<LogicalPlan> {
        let node = &self.nodes[id];
        let mut inputs = node.inputs.iter();
        let mut next = |own| {
            Ok(Transformed::yes(match inputs.next() {
                Some(input) if let Some(plan) = stand_ins.get(input) => plan.clone(),
                Some(&input) => self.plan(input, stand_ins)?,
                None => own,
            }))
        };
        let plan = node.plan.clone().map_subqueries(&mut next)?.data;
        Ok(plan.map_children(&mut next)?.data)
    }

    /// For each node, whether it is one of the `marked` or reads one.
    pub fn reading(&self, marked: &[usize]) -> Vec<bool> {
        let mut reads = vec![false; self.nodes.len()];
        marked.iter().for_each(|&id| reads[id] = true);
        for (id, node) in self.nodes.iter().enumerate() {
            reads[id] |= node.inputs.iter().any(|&input| reads[input]);
        }
        reads
    }
}

/// Whether two nodes are equal, given that their inputs are.
fn same_node(a: &LogicalPlan, b: &LogicalPlan) -> bool {
    use LogicalPlan as Node;
    let is_same = match (a, b) {
        (Node::Projection(a), Node::Projection(b)) => a.expr == b.expr,
        (Node::Filter(a), Node::Filter(b)) => a.predicate == b.predicate,
        (Node::Window(a), Node::Window(b)) => a.window_expr == b.window_expr,
        (Node::Sort(a), Node::Sort(b)) => a.expr == b.expr && a.fetch == b.fetch,
        (Node::Aggregate(a), Node::Aggregate(b)) => {
            a.group_expr == b.group_expr && a.aggr_expr == b.aggr_expr
        }
        (Node::Join(a), Node::Join(b)) => {
            (&a.on, &a.filter, a.join_type, a.null_equality, a.null_aware)
                == (&b.on, &b.filter, b.join_type, b.null_equality, b.null_aware)
        }
        (Node::SubqueryAlias(_), Node::SubqueryAlias(_))
        | (Node::Union(_), Node::Union(_))
        | (Node::Distinct(Distinct::All(_)), Node::Distinct(Distinct::All(_))) => true,
        (Node::TableScan(a), Node::TableScan(b)) => a == b && same_source(a, b),
        _ => a == b,
    };
    is_same && a.schema() == b.schema()
}

/// Scans compare by name alone, but a name may stand for two versions, or for the rows near some keys.
fn same_source(a: &TableScan, b: &TableScan) -> bool {
    let files = |scan: &TableScan| {
        let table = source_as_provider(&scan.source).ok()?;
        table.downcast_ref::<FileTable>()?.whole().cloned()
    };
    Arc::ptr_eq(&a.source, &b.source)
        || (files(a).zip(files(b))).is_some_and(|(a, b)| Arc::ptr_eq(&a, &b))
}
