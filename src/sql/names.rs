//! Names as DuckDB compares them: ignoring case, quoted or not.

use std::collections::HashSet;

/// Whether two names are equal but for case. As in DuckDB, only ASCII letters have one.
pub(super) fn same(a: &str, b: &str) -> bool {
    a.eq_ignore_ascii_case(b)
}

/// One part of a name, as it can be put into SQL.
pub(crate) fn quote(part: &str) -> String {
    format!("\"{}\"", part.replace('"', "\"\""))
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

/// The one of `known` that `wanted` is likely a slip for: at most one letter in three is off.
pub(super) fn nearest<'a>(
    known: impl IntoIterator<Item = &'a str>,
    wanted: &str,
) -> Option<&'a str> {
    let wanted = wanted.to_lowercase();
    let distance = |name: &str| strsim::osa_distance(&name.to_lowercase(), &wanted);
    let best = known.into_iter().min_by_key(|name| distance(name))?;
    (1..=wanted.chars().count() / 3)
        .contains(&distance(best))
        .then_some(best)
}
