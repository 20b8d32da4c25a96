//! Names: comparing and quoting them as DuckDB does, making unique ones, and suggesting one for a typo.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::datasource::{TableProvider, provider_as_source};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};

/// Whether two names are equal but for case. As in DuckDB, only ASCII letters have one.
pub(super) fn same(a: &str, b: &str) -> bool {
    a.eq_ignore_ascii_case(b)
}

/// One part of a name, as it can be put into SQL.
pub(crate) fn quote(part: &str) -> String {
    format!("\"{}\"", part.replace('"', "\"\""))
}

/// A column, or the path to a member of one, as advice spells it: in quotes only where it needs them.
pub(crate) fn spell(path: &str) -> String {
    let part = |part: &str| {
        let is_word = part.starts_with(|it: char| !it.is_ascii_digit())
            && part.chars().all(|it| it == '_' || it.is_alphanumeric());
        match is_word && !super::parse::is_reserved(part) {
            true => part.to_owned(),
            false => quote(part),
        }
    };
    Vec::from_iter(path.split('.').map(part)).join(".")
}

/// `text` as a literal in SQL.
pub(crate) fn quote_text(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// Adds `_1`, `_2` and so on to names that came before, as DuckDB does when it stores a result.
pub(super) fn make_distinct<'a>(names: impl IntoIterator<Item = &'a mut String>) {
    let mut seen = HashSet::new();
    for name in names {
        let stem = name.clone();
        let mut repeats = 0;
        while !seen.insert(name.to_ascii_lowercase()) {
            repeats += 1;
            *name = format!("{stem}_{repeats}");
        }
    }
}

/// `prefix` with a suffix that no other name has.
pub(crate) fn unique_name(prefix: &str) -> String {
    format!("{prefix}_{}", uuid::Uuid::new_v4().simple())
}

/// A scan under a name of its own. Plans compare scans by name alone, and may share work between equal ones.
pub(crate) fn unique_scan(prefix: &str, table: Arc<dyn TableProvider>) -> Result<LogicalPlan> {
    LogicalPlanBuilder::scan(unique_name(prefix), provider_as_source(table), None)?.build()
}

/// The first of the closest `candidates`, if it is at most `max_edits` from `name`, ignoring case.
pub(crate) fn nearest_within<'a>(
    name: &str,
    candidates: impl IntoIterator<Item = &'a str>,
    max_edits: usize,
) -> Option<&'a str> {
    let name = name.to_lowercase();
    let edits = |candidate: &&str| strsim::osa_distance(&candidate.to_lowercase(), &name);
    let best = candidates.into_iter().min_by_key(edits);
    best.filter(|best| edits(best) <= max_edits)
}

/// The one of `known` that `wanted` is likely a typo of: at most one letter in three is off.
pub(super) fn nearest<'a>(
    known: impl IntoIterator<Item = &'a str>,
    wanted: &str,
) -> Option<&'a str> {
    let best = nearest_within(wanted, known, wanted.chars().count() / 3);
    best.filter(|best| best.to_lowercase() != wanted.to_lowercase())
}

#[cfg(test)]
mod tests {
    use super::spell;

    #[test]
    fn advice_quotes_only_the_names_that_need_it() {
        assert_eq!(spell("trip.starts_at"), "trip.starts_at");
        assert_eq!(spell("min:time.from.1st"), r#""min:time"."from"."1st""#);
    }
}
