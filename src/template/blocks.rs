//! Finds the blocks that only dbt's Jinja knows, and cuts snapshots out of their files.

use std::sync::LazyLock;

use regex::Regex;

use crate::error::{Error, Result};

/// Comments and raw blocks, which hide tags, or a tag that opens or closes a definition.
#[expect(clippy::expect_used, reason = "the pattern is a constant")]
pub(super) static TAG: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r"(?sx-u) \{\#(?u:.)*?\#\}
        | \{%[-+]?\s*raw\s*[-+]?%\}(?u:.)*?\{%[-+]?\s*endraw\s*[-+]?%\}
        | \{%[-+]?\s*(?<kind>macro|materialization|snapshot)\s+(?<name>\w+)(?<close>\s*[-+]?%\})?
        | (?<end>\{%[-+]?\s*endmacro\s*[-+]?%\})
        | (?<endsnapshot>\{%[-+]?\s*endsnapshot\s*[-+]?%\})",
    )
    .expect("a valid pattern")
});

/// A comment with as many lines as `above`. A template that starts with it has its file's line numbers.
pub(super) fn padding(above: &str) -> String {
    format!("{{#{}#}}", "\n".repeat(above.matches('\n').count()))
}

/// The name and the template of each `{% snapshot %}` block in the user's `file`.
pub(crate) fn snapshot_blocks(file: &str, text: &str) -> Result<Vec<(String, String)>> {
    let fail = |at: usize, cause: &str| {
        let line = text[..at].matches('\n').count() + 1;
        Err(Error::file(format!("{file}:{line}"), cause))
    };
    let (mut blocks, mut open) = (Vec::new(), None);
    for tag in TAG.captures_iter(text) {
        let whole = tag.get_match();
        if tag
            .name("kind")
            .is_some_and(|kind| kind.as_str() == "snapshot")
        {
            if open.is_some() {
                break;
            }
            let (Some(name), Some(_)) = (tag.name("name"), tag.name("close")) else {
                return fail(
                    whole.start(),
                    "write {% snapshot name %}, with a name of letters, digits and underscores",
                );
            };
            open = Some((name.as_str(), whole.end()));
        } else if tag.name("endsnapshot").is_some() {
            let Some((name, start)) = open.take() else {
                return fail(
                    whole.start(),
                    "this {% endsnapshot %} follows no {% snapshot name %}",
                );
            };
            let template = padding(&text[..start]) + &text[start..whole.start()];
            blocks.push((name.to_owned(), template));
        }
    }
    match open {
        Some((name, start)) => fail(
            start,
            &format!("the snapshot `{name}` has no {{% endsnapshot %}}"),
        ),
        None => Ok(blocks),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_keep_their_lines_and_comments_hide_them() {
        let text = "{# {% snapshot old %} #}\n{%- snapshot a -%}one{%- endsnapshot -%}\n{%snapshot b%}two{%endsnapshot%}";
        let expected = [("a", "{#\n#}one"), ("b", "{#\n\n#}two")];
        assert_eq!(
            snapshot_blocks("s.sql", text).unwrap(),
            expected.map(|(name, template)| (name.to_owned(), template.to_owned()))
        );
    }

    #[test]
    fn broken_blocks_name_their_line() {
        for text in [
            "\n{% snapshot a %}",
            "\n{% snapshot a %}\n{% snapshot b %}{% endsnapshot %}",
            "\n{% snapshot a-b %}{% endsnapshot %}",
            "\n{% endsnapshot %}",
        ] {
            let error = snapshot_blocks("s.sql", text).unwrap_err().to_string();
            assert!(error.starts_with("s.sql:2: "), "{error}");
        }
    }
}
