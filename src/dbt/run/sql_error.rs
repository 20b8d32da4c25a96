//! Maps a SQL error's position in the compiled SQL back to a line of the user's template.

use std::cmp::Reverse;
use std::collections::HashSet;

use crate::dbt::project::{Manifest, Node, at_line, excerpt};
use crate::error::Error;
use crate::sql::Position;

/// The message for `error`, with its line. `sql` is the node's compiled SQL.
pub(super) fn message(
    manifest: &Manifest,
    node: &Node,
    sql: Option<&str>,
    error: &Error,
) -> String {
    let message = error.to_string();
    if message.starts_with(&node.path) {
        return message;
    }
    // An error inside a view or a hook has a position in some other SQL, so leave it alone.
    let placed = sql
        .zip(error.sql_position())
        .and_then(|(sql, at)| Some((at, at.split(&message)?, sql.lines().nth(at.line - 1)?)));
    let Some((Position { line, column }, (cause, rest), code)) = placed else {
        return format!("{}: {message}", node.path);
    };
    // After the first line comes the SQL's own excerpt, which ours replaces.
    let rest = rest.lines().next().unwrap_or_default();
    let source = Some(manifest.root.join(&node.path))
        .filter(|path| path.extension().is_some_and(|it| it == "sql"))
        .and_then(|path| std::fs::read_to_string(path).ok())
        .unwrap_or_default();
    match source_line(&source, code, line, column) {
        Some(found) => {
            let cause = format!("{cause} (line {found}){rest}");
            at_line(&node.path, &source, Some(found), cause).to_string()
        }
        None => {
            let code = excerpt(code);
            format!(
                "{}: {cause} (line {line} of the compiled SQL){rest}\n  {line:>4} | {code}",
                node.path
            )
        }
    }
}

/// The 1-based line of `source` that rendered to `code`: an identical line, or else the most similar one that has the
/// word at `column`. Ties go to the line nearest to `line`.
fn source_line(source: &str, code: &str, line: usize, column: usize) -> Option<usize> {
    let start = code.char_indices().nth(column.saturating_sub(1));
    let culprit = start.and_then(|(start, _)| words(code.get(start..)?).next());
    let wanted: HashSet<_> = words(code).collect();
    let candidates = source.lines().zip(1_usize..).filter_map(|(text, number)| {
        let (is_same, its): (_, HashSet<_>) = (text.trim() == code.trim(), words(text).collect());
        let merit = (
            is_same,
            its.intersection(&wanted).count(),
            Reverse(number.abs_diff(line)),
        );
        (is_same || culprit.is_some_and(|word| its.contains(word))).then_some((merit, number))
    });
    candidates.max().map(|(_, number)| number)
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    let parts = text.split(|c: char| !c.is_alphanumeric() && c != '_');
    parts.filter(|word| !word.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_compiled_line_is_found_in_its_template() {
        let source = "{{ config(\n  unique_key='idd') }}\nselect\n  idd + {{ n }} as id,\n  {{ made() }}\nfrom t";
        assert_eq!(source_line(source, "from t", 9, 6), Some(6));
        assert_eq!(source_line(source, "  idd + 1 as id,", 2, 3), Some(4));
        assert_eq!(source_line(source, "  nope as other", 4, 3), None);
    }
}
