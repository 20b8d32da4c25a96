//! The order of a run: the graph's edges, plus edges that make nodes wait for tests.

use roaring::RoaringTreemap;

use super::graph::Graph;
use super::materialization::publishes_after_tests;
use super::node::{NodeId, NodeKind, Resource};
use crate::TableName;

/// What must finish before each node starts, by [`NodeId`]. It has no cycle.
pub(crate) struct Order {
    pub(crate) parents: Vec<Vec<NodeId>>,
    pub(crate) children: Vec<Vec<NodeId>>,
}

impl Order {
    fn add(&mut self, parent: NodeId, child: NodeId) {
        self.parents[child].push(parent);
        self.children[parent].push(child);
    }
}

impl Graph {
    /// With `gate_on_tests`, as in `build`, a node also waits for each selected data test that reads only its
    /// ancestors, and a model waits for its selected unit tests.
    pub(crate) fn order(&self, selected: &[NodeId], gate_on_tests: bool) -> Order {
        let mut order = Order {
            parents: self.nodes.iter().map(|node| node.parents.clone()).collect(),
            children: self.children.clone(),
        };
        self.seeds_before_their_sources(&mut order);
        self.inputs_of_tests_before_publishing(&mut order);
        if gate_on_tests {
            self.gate_on_data_tests(selected, &mut order);
            self.gate_on_unit_tests(selected, &mut order);
        }
        order
    }

    /// Projects often declare a seed's table as a source. Its readers must wait for the seed.
    fn seeds_before_their_sources(&self, order: &mut Order) {
        for (id, node) in self.nodes.iter().enumerate() {
            if let Some(source) = node.source()
                && let Ok(table) =
                    TableName::new(&source.database, &source.schema, &source.identifier)
                && let Some(seed) = self.model_of(&table)
                && self.nodes[seed].resource == Resource::Seed
                && self.nodes[seed].parents.is_empty()
            {
                order.add(seed, id);
            }
        }
    }

    /// The data tests that must pass before the node `id` commits, if it has `publish='after_tests'`. A test that reads
    /// a node which waits for `id` would deadlock, so it runs afterwards as usual.
    pub(crate) fn tests_before_publishing(&self, id: NodeId) -> Result<Vec<NodeId>, String> {
        // A node waits for its parents, and for those of the tests that hold back its own commit.
        let waits_for = |node: NodeId| {
            let readers = self
                .own_tests(node)
                .unwrap_or_default()
                .into_iter()
                .chain([node]);
            readers.flat_map(|reader| self.nodes[reader].parents.iter().copied())
        };
        let mut tests = self.own_tests(id)?;
        tests.retain(|test| {
            let mut inputs = self.nodes[*test].parents.iter();
            inputs.all(|input| *input == id || !reaches(*input, id, waits_for))
        });
        Ok(tests)
    }

    /// The candidates: tests declared on the node that read none of its descendants, and singular tests that read only
    /// it and its ancestors. Waits that come from other nodes' `publish` are not considered here.
    fn own_tests(&self, id: NodeId) -> Result<Vec<NodeId>, String> {
        let node = &self.nodes[id];
        if !node.resource.is_refable() || !publishes_after_tests(&node.config)? {
            return Ok(Vec::new());
        }
        let is_own = |test: &NodeId| {
            let test = &self.nodes[*test];
            let mut others = test
                .parents
                .iter()
                .filter(|other| **other != id && self.nodes[**other].source().is_none());
            test.resource == Resource::Test
                && match self.attached_node(test) {
                    Some(subject) => {
                        subject.unique_id == node.unique_id
                            && others.all(|other| !leads(&self.children, id, *other))
                    }
                    None => others.all(|other| leads(&self.children, *other, id)),
                }
        };
        Ok(self.children[id].iter().copied().filter(is_own).collect())
    }

    /// A node waits for the other inputs of its publishing tests, such as the parent in a `relationships` test.
    fn inputs_of_tests_before_publishing(&self, order: &mut Order) {
        for id in 0..self.nodes.len() {
            for test in self.tests_before_publishing(id).unwrap_or_default() {
                for &input in &self.nodes[test].parents {
                    if !leads(&order.children, id, input) {
                        order.add(input, id);
                    }
                }
            }
        }
    }

    fn gate_on_data_tests(&self, selected: &[NodeId], order: &mut Order) {
        let is_test = |id: &NodeId| self.nodes[*id].resource == Resource::Test;
        let mut descendants = None;
        for test in selected.iter().copied().filter(is_test) {
            // Edges to the nearest descendants are enough, since a skip propagates from there.
            let guarded: Vec<NodeId> = match self.nodes[test].parents.as_slice() {
                [] => continue,
                [only] => self.built_children(*only).collect(),
                [first, rest @ ..] => {
                    let descendants = descendants.get_or_insert_with(|| self.descendants());
                    let common = (rest.iter())
                        .fold(descendants[*first].clone(), |common, parent| {
                            common & &descendants[*parent]
                        });
                    let is_nearest = |id: &NodeId| {
                        let mut parents = self.nodes[*id].parents.iter();
                        !parents.any(|parent| common.contains(*parent as u64))
                    };
                    let ids = common.iter().map(|id| id as NodeId);
                    ids.filter(is_nearest).collect()
                }
            };
            for node in guarded {
                order.add(test, node);
            }
        }
    }

    fn gate_on_unit_tests(&self, selected: &[NodeId], order: &mut Order) {
        let mut gates = Vec::new();
        for &test in selected {
            if let NodeKind::UnitTest(unit) = &self.nodes[test].kind {
                order.parents[test].clear();
                order.children[unit.model].retain(|child| *child != test);
                for parent in order.parents[unit.model].clone() {
                    order.add(parent, test);
                }
                gates.push((test, unit.model));
            }
        }
        // Added last, so that the unit tests of one model do not wait for each other.
        for (test, model) in gates {
            order.add(test, model);
        }
    }

    /// The children of a node that are not tests.
    fn built_children(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        let children = self.children[id].iter().copied();
        children.filter(|child| !self.nodes[*child].resource.is_test())
    }

    /// For each node, all its descendants except tests.
    fn descendants(&self) -> Vec<RoaringTreemap> {
        let mut descendants = vec![RoaringTreemap::new(); self.nodes.len()];
        for id in self.sorted().into_iter().rev() {
            let mut below = RoaringTreemap::new();
            for child in self.built_children(id) {
                below.insert(child as u64);
                below |= &descendants[child];
            }
            descendants[id] = below;
        }
        descendants
    }
}

/// Whether `to` is `from` or one of its descendants.
fn leads(children: &[Vec<NodeId>], from: NodeId, to: NodeId) -> bool {
    reaches(from, to, |id| children[id].iter().copied())
}

/// Whether `to` is `from`, or can be reached from it along `edges`.
fn reaches<I: Iterator<Item = NodeId>>(
    from: NodeId,
    to: NodeId,
    edges: impl Fn(NodeId) -> I,
) -> bool {
    let (mut seen, mut pending) = (RoaringTreemap::from_iter([from as u64]), vec![from]);
    while let Some(id) = pending.pop() {
        pending.extend(edges(id).filter(|next| seen.insert(*next as u64)));
    }
    seen.contains(to as u64)
}
