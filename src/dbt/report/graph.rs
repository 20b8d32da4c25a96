//! The lineage graph. Each node is one column right of its deepest parent, and near its parents' lines.

use std::collections::HashMap;

use itertools::Itertools;
use maud::{Markup, html};

use super::charts::shortened;
use super::gather::ModelFacts;
use super::page::anchor;
use crate::dbt::project::{Graph, NodeId, Resource};

const WIDTH: usize = 168;
const HEIGHT: usize = 40;
const COLUMN: usize = WIDTH + 40;
const LINE: usize = HEIGHT + 14;

pub(super) fn lineage(graph: &Graph, models: &[ModelFacts]) -> Markup {
    let is_shown = |id: &NodeId| {
        let resource = graph.nodes[*id].resource;
        resource.is_refable() || resource == Resource::Source && !graph.children[*id].is_empty()
    };
    let mut depths: HashMap<NodeId, usize> = HashMap::new();
    for id in graph.sorted().into_iter().filter(is_shown) {
        let parents = graph.nodes[id]
            .parents
            .iter()
            .filter_map(|parent| depths.get(parent));
        depths.insert(id, parents.max().map_or(0, |depth| depth + 1));
    }
    // Move a root node next to its first reader, so that its edge crosses no box.
    for id in depths
        .keys()
        .copied()
        .filter(|id| graph.nodes[*id].parents.is_empty())
        .collect_vec()
    {
        let readers = graph.children[id]
            .iter()
            .filter_map(|child| depths.get(child));
        depths.insert(id, readers.min().map_or(0, |depth| depth - 1));
    }
    let mut places: HashMap<NodeId, (usize, usize)> = HashMap::new();
    for (depth, ids) in depths
        .iter()
        .map(|(id, depth)| (*depth, *id))
        .into_group_map()
        .into_iter()
        .sorted()
    {
        let wish = |id: &NodeId| {
            graph.nodes[*id]
                .parents
                .iter()
                .filter_map(|parent| Some(places.get(parent)?.1))
                .min()
                .unwrap_or(usize::MAX)
        };
        let ids = ids
            .into_iter()
            .sorted_by_key(|id| (wish(id), &graph.nodes[*id].name))
            .collect_vec();
        places.extend(
            ids.into_iter()
                .zip(0..)
                .map(|(id, line)| (id, (1 + depth * COLUMN, 1 + line * LINE))),
        );
    }
    let width = places
        .values()
        .map(|(x, _)| x + WIDTH + 1)
        .max()
        .unwrap_or(0);
    let height = places
        .values()
        .map(|(_, y)| y + HEIGHT + 1)
        .max()
        .unwrap_or(0);
    let facts: HashMap<_, _> = models
        .iter()
        .enumerate()
        .map(|(at, it)| (&it.unique_id, (at, it)))
        .collect();
    let places = places.iter().sorted().collect_vec();
    html! {
        div.scroll {
            svg.lineage viewBox={ "0 0 " (width) " " (height) } style={ "min-width:" (width * 3 / 4) "px;max-width:" (width) "px" } role="img" aria-label="Which nodes read which" {
                @for &(id, &(x, y)) in &places {
                    @for (_, (from_x, from_y)) in places.iter().filter(|(parent, _)| graph.nodes[*id].parents.contains(parent)) {
                        @let (from_x, from_y, y) = (from_x + WIDTH, from_y + HEIGHT / 2, y + HEIGHT / 2);
                        path.edge d={ "M" (from_x) " " (from_y) "C" (from_x + 26) " " (from_y) " " (x - 26) " " (y) " " (x) " " (y) } {}
                    }
                }
                @for &(id, &(x, y)) in &places {
                    @let node = &graph.nodes[*id];
                    @let own = facts.get(&node.unique_id);
                    @let drifted = own.and_then(|(_, it)| it.audit.as_ref()).is_some_and(|audit| !audit.is_success());
                    @let kind = own.map_or_else(|| node.config.get("materialized").and_then(|it| it.as_str()).unwrap_or(node.resource.name()), |(_, it)| &it.kind);
                    a href=[own.map(|(at, _)| format!("#{}", anchor(*at)))] {
                        title { (node.unique_id) }
                        rect.node.stored[own.is_some()].bad[drifted] x=(x) y=(y) width=(WIDTH) height=(HEIGHT) rx="6" {}
                        text x=(x + 10) y=(y + 17) { (shortened(&node.name, 21)) }
                        text.faint x=(x + 10) y=(y + 32) { (shortened(kind, 18)) @if drifted { ", drifted" } }
                    }
                }
            }
        }
    }
}
