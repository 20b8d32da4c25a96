//! Finds the cheapest tree of joins: by dynamic programming, after greedy steps have left few enough parts.

use std::collections::HashMap;
use std::rc::Rc;

use datafusion::common::{Result, internal_datafusion_err};
use itertools::Itertools;

use super::cost::{CostModel, Joined, Link};
use super::graph::Set;

/// Dynamic programming takes up to 3 to the power of this many steps.
const MOST_PARTS: usize = 10;

pub(super) struct Tree {
    pub joined: Joined,
    /// The build side and the probe side, unless it is one relation.
    pub inputs: Option<[Rc<Tree>; 2]>,
    cost: f64,
}

pub(super) fn cheapest(model: &CostModel<'_>) -> Result<Rc<Tree>> {
    let leaf = |joined| Tree {
        joined,
        inputs: None,
        cost: 0.0,
    };
    let mut parts = model.relations().map(leaf).map(Rc::new).collect_vec();
    let mut known = HashMap::new();
    while parts.len() > MOST_PARTS && join_smallest(model, &mut parts, &mut known) {}
    // Cross joins are tried only if the query leaves no other way.
    let search = |least| (parts.len() <= MOST_PARTS).then(|| exhaustive(model, &parts, least))?;
    let found = search(Link::Filter).or_else(|| search(Link::Cross));
    found.ok_or_else(|| internal_datafusion_err!("the joins have no valid order"))
}

/// The cheaper way to join `a` and `b`, if it costs less than `limit`. A tie builds on `a`.
fn join(
    model: &CostModel<'_>,
    [a, b]: [&Rc<Tree>; 2],
    (joined, link): (Joined, Link),
    limit: f64,
) -> Option<Rc<Tree>> {
    let cost = |build: &Tree, probe: &Tree| {
        a.cost + b.cost + model.cost(&build.joined, &probe.joined, &joined, link)
    };
    let (cost, inputs) = match (cost(a, b), cost(b, a)) {
        (straight, swapped) if swapped < straight => (swapped, [b, a]),
        (straight, _) => (straight, [a, b]),
    };
    (cost < limit).then(|| {
        let inputs = Some(inputs.map(Rc::clone));
        Rc::new(Tree {
            joined,
            inputs,
            cost,
        })
    })
}

/// Joins the two parts that give the fewest rows, among those with the best link.
fn join_smallest(
    model: &CostModel<'_>,
    parts: &mut Vec<Rc<Tree>>,
    known: &mut HashMap<Set, Joined>,
) -> bool {
    let pairs = (0..parts.len()).array_combinations();
    let pairs =
        pairs.filter_map(|[a, b]| Some((a, b, model.link(&parts[a].joined, &parts[b].joined)?)));
    let pairs = pairs
        .max_set_by_key(|(_, _, link)| *link)
        .into_iter()
        .map(|(a, b, link)| {
            let set = parts[a].joined.set | parts[b].joined.set;
            (
                a,
                b,
                (*known.entry(set).or_insert_with(|| model.joined(set)), link),
            )
        });
    let Some((a, b, result)) = pairs.min_by(|x, y| x.2.0.rows.total_cmp(&y.2.0.rows)) else {
        return false;
    };
    let Some(tree) = join(model, [&parts[a], &parts[b]], result, f64::INFINITY) else {
        return false;
    };
    parts[a] = tree;
    parts.remove(b);
    true
}

/// The cheapest tree in which every join has at least the link `least`.
fn exhaustive(model: &CostModel<'_>, parts: &[Rc<Tree>], least: Link) -> Option<Rc<Tree>> {
    // The best tree for each subset of the parts.
    let mut best: Vec<Option<Rc<Tree>>> = vec![None; 1 << parts.len()];
    for subset in 1..best.len() {
        let last = 1 << subset.ilog2();
        if subset == last {
            best[subset] = Some(parts[subset.ilog2() as usize].clone());
        }
        let (mut found, mut some) = (best[subset].take(), subset - last);
        while some != 0 {
            if let (Some(a), Some(b)) = (&best[some], &best[subset - some])
                && let Some(link) = model.link(&a.joined, &b.joined).filter(|it| *it >= least)
            {
                let (joined, limit) = match &found {
                    Some(tree) => (tree.joined, tree.cost),
                    None => (model.joined(a.joined.set | b.joined.set), f64::INFINITY),
                };
                found = join(model, [a, b], (joined, link), limit).or(found);
            }
            some = (some - 1) & (subset - last);
        }
        best[subset] = found;
    }
    best.pop()?
}
