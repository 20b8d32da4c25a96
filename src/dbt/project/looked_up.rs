//! The keys by which a project's tests and contracts look a model's rows up.
//!
//! They only decide which indexes are written, so a test's name and arguments are good enough a guide.

use itertools::Itertools;
use serde_json::Value as Json;

use super::graph::Graph;
use super::node::{Constraint, ConstraintKind, GenericTest, Node, NodeId};
use crate::exec::unquoted;

/// The arguments in which dbt, dbt_utils and dbt_expectations name a unique key.
const KEY_ARGUMENTS: [&str; 3] = ["combination_of_columns", "column_list", "column_name"];

impl Graph {
    /// The keys of the model `id` that must be unique, or that rows of other models refer to.
    pub(crate) fn looked_up_keys(&self, id: NodeId) -> Vec<Vec<String>> {
        let node = &self.nodes[id];
        let is_named_in = |call: &str| call.split(['\'', '"']).any(|part| part == node.name);
        let mut keys = Vec::new();
        for child in self.children[id].iter().map(|id| &self.nodes[*id]) {
            let Some(test) = child.generic_test() else {
                continue;
            };
            if (test.kwargs.get("to").and_then(Json::as_str)).is_some_and(is_named_in) {
                keys.extend(test.kwargs.get("field").map(names));
            }
            if (self.attached_node(child)).is_some_and(|it| it.unique_id == node.unique_id) {
                keys.extend(unique_key(test));
            }
        }
        let is_unique = |it: &&Constraint| {
            matches!(it.kind, ConstraintKind::Unique | ConstraintKind::PrimaryKey)
        };
        let unique = constraints(node).filter(is_unique);
        keys.extend(unique.map(|it| it.columns.clone()));
        let readers = self.children[id].iter().chain([&id]);
        let foreign = readers.flat_map(|id| constraints(&self.nodes[*id]));
        let foreign = foreign.filter(|it| it.to.as_deref().is_some_and(is_named_in));
        keys.extend(foreign.map(|it| it.to_columns.clone()));
        let indexes = node.config.get("indexes").and_then(Json::as_array);
        let indexes = (indexes.into_iter().flatten()).filter(|it| it["unique"] == true);
        keys.extend(indexes.map(|it| names(&it["columns"])));

        let plain = |key: Vec<String>| key.iter().map(|it| unquoted(it).to_owned()).collect_vec();
        let keys = keys.into_iter().filter(|key| !key.is_empty());
        keys.map(plain).unique().collect()
    }
}

fn unique_key(test: &GenericTest) -> Option<Vec<String>> {
    let is_unique = ["unique", "unique_where", "unique_combination_of_columns"]
        .contains(&test.name.as_str())
        || test.name.ends_with("_to_be_unique");
    let columns = KEY_ARGUMENTS.iter().find_map(|name| test.kwargs.get(*name));
    columns.filter(|_| is_unique).map(names)
}

/// Those that a contract enforces.
fn constraints(node: &Node) -> impl Iterator<Item = &Constraint> {
    let enforced = node.model().filter(|model| model.contract_enforced);
    enforced.into_iter().flat_map(|model| {
        let of_columns = node.columns.iter().flat_map(|column| &column.constraints);
        of_columns.chain(&model.constraints)
    })
}

/// One name, or a list of them.
fn names(value: &Json) -> Vec<String> {
    let values = (value.as_array()).map_or(std::slice::from_ref(value), Vec::as_slice);
    let names = values.iter().filter_map(Json::as_str);
    names.map(str::to_owned).collect()
}
