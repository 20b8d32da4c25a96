//! The rows of any set of a graph's relations, and the cost of joining two sets.

use datafusion::common::JoinType;
use datafusion::logical_expr::Expr;
use itertools::Itertools;

use super::graph::{JoinGraph, Set, Term, covers, members};
use crate::exec::estimate::{
    ColumnEstimate, Estimate, KeyColumn, MOST_ROWS, composite_divisor, divisors, fan_out,
    join_selectivity, value_of,
};

// Costs are for one row, in about nanoseconds.
const BUILD: f64 = 12.0;
const BUILD_BYTE: f64 = 0.4;
const PROBE: f64 = 3.0;
/// What a probe costs in addition once the hash table has outgrown the caches.
const CACHE_MISS: f64 = 6.0;
const CACHED_ROWS: f64 = 200_000.0;
const OUTPUT: f64 = 3.0;
const OUTPUT_BYTE: f64 = 0.2;
const GROUP: f64 = 15.0;
/// For each pair of rows, in a join without keys.
const COMPARE: f64 = 2.0;

/// The cost of one row to an aggregate that has `calls`, and `groups` of `keys`.
pub(super) fn grouping_cost(keys: &[ColumnEstimate], groups: f64, calls: usize) -> f64 {
    let width: f64 = keys.iter().map(|key| key.width).sum();
    let step = PROBE + 2.0 * cache_misses(groups);
    step * (1.0 + calls as f64 / 2.0) + BUILD_BYTE * width
}

/// The part of a join's cost that grows with the rows of `input`.
pub(super) fn passing_cost(input: &Joined, output: &Joined) -> f64 {
    input.rows * PROBE + output_cost(output)
}

fn output_cost(output: &Joined) -> f64 {
    output.rows * (OUTPUT + OUTPUT_BYTE * output.width)
}

fn cache_misses(held_rows: f64) -> f64 {
    CACHE_MISS * (held_rows / CACHED_ROWS).min(1.0)
}

/// One of the expressions of a class.
#[derive(Clone, Copy)]
struct Member {
    relation: usize,
    divisor: f64,
    key: KeyColumn,
}

/// What a relation brings to each set that has it.
#[derive(Default)]
struct Factor {
    /// Its rows or, if it is dependent, the rows that its join gives for each one.
    rows: f64,
    /// The bytes of its columns that are carried to the top.
    width: f64,
    /// The relations with which it shares a class.
    neighbours: Set,
    /// Relations beside which more of its rows match than independent keys would say, and how many times more.
    corrections: Vec<(Set, f64)>,
    /// Relations whose keys can filter its scans below an aggregate, and how many values those keys have.
    filtered_by: Vec<(Set, f64)>,
}

/// Some relations, joined.
#[derive(Debug, Clone, Copy)]
pub(super) struct Joined {
    pub set: Set,
    pub rows: f64,
    width: f64,
    neighbours: Set,
}

/// What ties two sets together, from the worst to the best.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Link {
    Cross,
    Filter,
    Keys,
}

pub(super) struct CostModel<'a> {
    graph: &'a JoinGraph,
    factors: Vec<Factor>,
    classes: Vec<(Set, Vec<Member>)>,
    /// The share of rows that each of the graph's predicates keeps.
    shares: Vec<f64>,
}

impl<'a> CostModel<'a> {
    pub fn new(graph: &'a JoinGraph) -> Self {
        let mut model = Self {
            graph,
            factors: Vec::new(),
            classes: Vec::new(),
            shares: Vec::new(),
        };
        model.classes = graph.classes.iter().map(|it| model.class(it)).collect();
        for predicate in &graph.predicates {
            model.shares.push(match &predicate.key {
                Some([a, b]) => fan_out(
                    JoinType::Inner,
                    &[[a, b].map(|it| model.key(&it.expr))],
                    1.0,
                    1.0,
                ),
                None => model.share(&predicate.term.expr),
            });
        }
        model.factors = (0..graph.relations.len())
            .map(|it| model.factor(it))
            .collect();
        for column in graph
            .output
            .iter()
            .flat_map(|it| it.expr.column_refs())
            .unique()
        {
            if let Some((relation, value)) =
                graph.relation_of(column).zip(graph.estimate_of(column))
            {
                model.factors[relation].width += value.width;
            }
        }
        for (position, correction) in model.narrowed_calendars() {
            model.factors[position].corrections.push(correction);
        }
        model
    }

    /// Most keys of a calendar are not in use. If a join leaves few of them, as a filter might, it
    /// likely picks among those that are. This gives such relations with their corrections.
    fn narrowed_calendars(&self) -> Vec<(usize, (Set, f64))> {
        let mut found = Vec::new();
        for (set, class) in &self.classes {
            let pairs = class.iter().cartesian_product(class);
            for (calendar, user) in pairs.filter(|(a, b)| a.key.value.outspans(&b.key.value)) {
                let own = 1 << calendar.relation;
                let narrows = |other: &usize| match self.graph.dependence(1 << other) {
                    Some(join) => join.needs == own,
                    None => self.factors[*other].neighbours & own != 0,
                };
                for other in members(self.graph.all() & !set).filter(narrows) {
                    let left = self.joined(own | 1 << other).rows;
                    if left <= 2.0 * user.divisor {
                        let more = calendar.divisor / left.max(user.divisor);
                        found.push((calendar.relation, (1 << other | 1 << user.relation, more)));
                    }
                }
            }
        }
        found
    }

    fn share(&self, predicate: &Expr) -> f64 {
        join_selectivity(predicate, &|column| self.graph.estimate_of(column))
    }

    fn key(&self, expr: &Expr) -> KeyColumn {
        let graph = self.graph;
        let read = expr
            .column_refs()
            .into_iter()
            .filter_map(|it| graph.relation_of(it));
        let rows = read
            .map(|it| graph.relations[it].estimate.rows)
            .fold(1.0, f64::max);
        KeyColumn::new(value_of(expr, rows, &|it| graph.estimate_of(it)), rows)
    }

    fn class(&self, terms: &[Term]) -> (Set, Vec<Member>) {
        let keys = terms.iter().map(|term| self.key(&term.expr)).collect_vec();
        let members = itertools::izip!(terms, divisors(&keys), keys);
        let members = members.map(|(term, divisor, key)| Member {
            relation: term.needs.ilog2() as usize,
            divisor,
            key,
        });
        let set = terms.iter().fold(0, |all, term| all | term.needs);
        (set, members.unique_by(|it| it.relation).collect())
    }

    fn factor(&self, position: usize) -> Factor {
        let relation = &self.graph.relations[position];
        let mut factor = Factor {
            rows: relation.estimate.rows,
            ..Factor::default()
        };
        if let Some(join) = &relation.dependence {
            let keys = join
                .on
                .iter()
                .map(|key| key.each_ref().map(|it| self.key(&it.expr)));
            let keys = keys.collect_vec();
            let share = join.filter.iter().map(|it| self.share(&it.expr)).product();
            factor.rows = fan_out(join.kind, &keys, factor.rows, share);
            let scanned = keys.iter().filter(|[_, own]| own.value.is_scanned);
            factor.filtered_by = scanned.map(|key| (Set::MAX, divisors(key)[0])).collect();
        }
        let mut shared = vec![Vec::new(); position];
        for (set, class) in &self.classes {
            let Some(own) = class.iter().find(|it| it.relation == position) else {
                continue;
            };
            factor.neighbours |= set;
            if own.key.value.is_scanned {
                factor.filtered_by.push((*set, own.divisor));
            }
            for other in class.iter().filter(|it| it.relation < position) {
                shared[other.relation].push(([own.key, other.key], own.divisor.max(other.divisor)));
            }
        }
        for (other, keys) in shared.iter().enumerate().filter(|(_, it)| it.len() > 1) {
            let independent: f64 = keys.iter().map(|(_, divisor)| divisor).product();
            (factor.corrections).push((1 << other, independent / composite_divisor(keys)));
        }
        factor
    }

    pub fn relations(&self) -> impl Iterator<Item = Joined> {
        let relations = self.graph.relations.iter().zip(&self.factors).enumerate();
        relations.map(|(position, (relation, factor))| Joined {
            set: 1 << position,
            rows: relation.estimate.rows,
            width: relation.estimate.bytes() / relation.estimate.rows,
            neighbours: factor.neighbours,
        })
    }

    /// The join of several relations. Its size does not depend on their order.
    pub fn joined(&self, set: Set) -> Joined {
        let (mut rows, mut width, mut neighbours) = (0.0, 16.0, 0);
        for factor in members(set).map(|position| &self.factors[position]) {
            let corrections = factor.corrections.iter().filter(|it| covers(set, it.0));
            // Logarithms, since the product of 64 tables' rows may be past the largest float.
            rows += (factor.rows * corrections.map(|it| it.1).fold(1.0, f64::max)).ln();
            width += factor.width;
            neighbours |= factor.neighbours;
        }
        for (_, class) in (self.classes.iter()).filter(|(all, _)| (all & set).count_ones() > 1) {
            let joined = class.iter().filter(|it| covers(set, 1 << it.relation));
            let divisors = joined.map(|it| it.divisor.ln());
            rows -= divisors.clone().sum::<f64>() - divisors.fold(f64::INFINITY, f64::min);
        }
        let predicates = self.graph.predicates.iter().zip(&self.shares);
        let applied = predicates.filter(|(it, _)| covers(set, it.term.needs));
        rows += applied.map(|(_, share)| share.ln()).sum::<f64>();
        Joined {
            set,
            rows: f64::exp(rows).clamp(1.0, MOST_ROWS),
            width,
            neighbours,
        }
    }

    /// `None` if the two cannot be joined yet.
    pub fn link(&self, a: &Joined, b: &Joined) -> Option<Link> {
        match [a, b].map(|side| self.graph.dependence(side.set)) {
            [None, None] => {}
            [Some(_), Some(_)] => return None,
            [Some(join), _] | [_, Some(join)] => {
                let link = if join.on.is_empty() {
                    Link::Filter
                } else {
                    Link::Keys
                };
                return covers(a.set | b.set, join.needs).then_some(link);
            }
        }
        if a.neighbours & b.set != 0 {
            return Some(Link::Keys);
        }
        let links = self.graph.predicates.iter().map(|predicate| {
            let needs = predicate.term.needs;
            match predicate.key_between(a.set, b.set) {
                Some(_) => Link::Keys,
                None if covers(a.set, needs) || covers(b.set, needs) => Link::Cross,
                None if covers(a.set | b.set, needs) => Link::Filter,
                None => Link::Cross,
            }
        });
        Some(links.max().unwrap_or(Link::Cross))
    }

    /// The cost of the join that gives `output`, beside that of its inputs.
    pub fn cost(&self, build: &Joined, probe: &Joined, output: &Joined, link: Link) -> f64 {
        let held = build.rows * (BUILD + BUILD_BYTE * build.width);
        let given = output_cost(output);
        if link != Link::Keys {
            return held + build.rows * probe.rows * COMPARE + given;
        }
        let missed = cache_misses(build.rows);
        held + probe.rows * (PROBE + missed) + given - self.saved_grouping(build, probe)
    }

    /// The build side's keys filter the probe side's scans, so an aggregate there has less to do.
    fn saved_grouping(&self, build: &Joined, probe: &Joined) -> f64 {
        if !probe.set.is_power_of_two() {
            return 0.0;
        }
        let position = probe.set.ilog2() as usize;
        let filters = self.factors[position].filtered_by.iter();
        let filters = filters.filter(|(set, _)| set & build.set != 0);
        let kept = filters
            .map(|(_, keys)| build.rows / keys)
            .fold(1.0, f64::min);
        GROUP * self.graph.relations[position].estimate.grouped_rows * (1.0 - kept)
    }

    /// The estimate for the whole graph.
    pub fn estimate(&self) -> Estimate {
        let graph = self.graph;
        let rows = self.joined(graph.all()).rows;
        let column = |column: &Term| {
            let mut value = value_of(&column.expr, rows, &|it| graph.estimate_of(it));
            value.is_unique = false;
            value
        };
        let all = Estimate {
            rows,
            columns: graph.output.iter().map(column).collect(),
            grouped_rows: 0.0,
        };
        all.with_rows(rows)
    }
}
