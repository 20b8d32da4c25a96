//! Guesses what a misspelt name was meant to be.

/// The candidate that is at most a slip or two away from `name`, ignoring case.
pub(crate) fn nearest<'a>(
    name: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let max_edits = if name.len() < 8 { 1 } else { 2 };
    crate::sql::nearest_within(name, itertools::sorted(candidates), max_edits)
}

/// The end of a message about an unknown `name`; empty if no candidate is near.
pub(crate) fn did_you_mean<'a>(
    name: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> String {
    nearest(name, candidates).map_or_else(String::new, |near| format!("; did you mean `{near}`?"))
}
