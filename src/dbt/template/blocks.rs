//! Finds the top-level blocks of a file without parsing what is in them.

use std::ops::Range;

use super::jinja::next_tag;
use crate::error::{Error, Result};

/// `{% keyword name ... %}body{% endkeyword %}`.
pub(super) struct Block<'a> {
    pub(super) keyword: &'a str,
    pub(super) name: &'a str,
    /// What follows the name in the opening tag.
    pub(super) arguments: &'a str,
    pub(super) whole: Range<usize>,
    pub(super) body: Range<usize>,
}

/// `{% keyword rest %}`.
struct Tag<'a> {
    keyword: &'a str,
    rest: &'a str,
    span: Range<usize>,
}

fn split_word(text: &str) -> (&str, &str) {
    let text = text.trim_start();
    let end = text.find(|c: char| !c.is_alphanumeric() && c != '_');
    text.split_at(end.unwrap_or(text.len()))
}

/// Where the first `closing` that is not within quotes starts.
fn find_closing(text: &str, closing: &str) -> Option<usize> {
    let (mut bytes, mut quote) = (text.bytes().enumerate(), None);
    while let Some((at, byte)) = bytes.next() {
        match (byte, quote) {
            (b'\\', Some(_)) => drop(bytes.next()),
            (_, Some(open)) if byte == open => quote = None,
            (b'\'' | b'"', None) => quote = Some(byte),
            (b'%' | b'}', None) if text[at..].starts_with(closing) => return Some(at),
            _ => {}
        }
    }
    // An unbalanced quote is reported later, when the macro is parsed.
    text.find(closing)
}

/// The `{% %}` tags of `text`, except those in comments, strings and raw blocks.
fn tags(text: &str) -> impl Iterator<Item = Tag<'_>> {
    let (mut at, mut is_raw) = (0, false);
    std::iter::from_fn(move || {
        loop {
            let start = at + next_tag(&text[at..])?;
            let (opening, inside) = text[start..].split_at(2);
            let (keyword, _) = split_word(inside.trim_start_matches(['-', '+']));
            let length = match opening {
                _ if is_raw && (opening, keyword) != ("{%", "endraw") => None,
                "{#" => inside.find("#}"),
                "{{" => find_closing(inside, "}}"),
                _ => find_closing(inside, "%}"),
            };
            at = length.map_or(start + 1, |length| start + length + 4);
            if let (Some(length), "{%") = (length, opening) {
                is_raw = keyword == "raw";
                let (keyword, rest) = split_word(inside[..length].trim_matches(['-', '+']));
                let span = start..at;
                return Some(Tag {
                    keyword,
                    rest,
                    span,
                });
            }
        }
    })
}

fn error(file: &str, text: &str, at: usize, cause: String) -> Error {
    let line = text[..at].matches('\n').count() + 1;
    Error::file(format!("{file}:{line}"), cause)
}

/// The outermost blocks of the user's `file` that start with one of `keywords`.
pub(super) fn blocks<'a>(file: &str, text: &'a str, keywords: &[&str]) -> Result<Vec<Block<'a>>> {
    let (mut blocks, mut open) = (Vec::new(), Vec::<Tag>::new());
    for tag in tags(text) {
        let start = tag.span.start;
        if keywords.contains(&tag.keyword) {
            let (name, rest) = split_word(tag.rest);
            let has_arguments = rest.trim_start().starts_with(['(', ',']);
            if name.is_empty() || !(has_arguments || rest.trim().is_empty()) {
                let cause = format!(
                    "write {{% {} name %}}, with a name of letters, digits and underscores",
                    tag.keyword
                );
                return Err(error(file, text, start, cause));
            }
            open.push(tag);
        } else if let Some(keyword) = tag.keyword.strip_prefix("end")
            && keywords.contains(&keyword)
        {
            let Some(opening) = open.pop_if(|opening| opening.keyword == keyword) else {
                if open.is_empty() {
                    let cause =
                        format!("this {{% end{keyword} %}} follows no {{% {keyword} name %}}");
                    return Err(error(file, text, start, cause));
                }
                break;
            };
            if open.is_empty() {
                blocks.push(Block {
                    keyword,
                    name: split_word(opening.rest).0,
                    arguments: split_word(opening.rest).1,
                    whole: opening.span.start..tag.span.end,
                    body: opening.span.end..start,
                });
            }
        }
    }
    match open.first() {
        None => Ok(blocks),
        Some(Tag {
            keyword,
            rest,
            span,
        }) => {
            let (name, _) = split_word(rest);
            let cause = format!("the {keyword} `{name}` has no {{% end{keyword} %}}");
            Err(error(file, text, span.start, cause))
        }
    }
}

/// The name and template of each `{% snapshot %}` block in `file`. Each template starts with a comment of blank lines,
/// so that its line numbers match the file's.
pub(crate) fn snapshot_blocks(file: &str, text: &str) -> Result<Vec<(String, String)>> {
    let template = |Block { name, body, .. }: Block| {
        let padding = "\n".repeat(text[..body.start].matches('\n').count());
        (name.to_owned(), format!("{{#{padding}#}}{}", &text[body]))
    };
    Ok(blocks(file, text, &["snapshot"])?
        .into_iter()
        .map(template)
        .collect())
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
