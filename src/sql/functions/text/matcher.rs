//! A compiled regular expression, and the scratch space with which one batch searches.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use regex_automata::meta::{Cache, Regex};
use regex_automata::util::captures::Captures;
use regex_automata::{Anchored, Input};
use regex_syntax::hir::{Class, Hir, HirKind};

pub(super) struct Pattern {
    regex: Regex,
    /// By group: the bytes of a match before and after it, if they are the same for all matches.
    margins: Vec<Option<(usize, usize)>>,
    class: Option<AsciiClass>,
    /// The regex has a pool of its own, but would go to it for every row.
    caches: Mutex<Vec<Cache>>,
}

/// A pattern such as `[^0-9]` or `\s+`, whose many short matches a plain scan finds more quickly.
struct AsciiClass {
    members: [bool; 128],
    repeats: bool,
}

impl AsciiClass {
    fn of(tree: &Hir) -> Option<Self> {
        match tree.kind() {
            HirKind::Capture(group) => Self::of(&group.sub),
            HirKind::Repetition(it) if it.min == 1 && it.max.is_none() && it.greedy => {
                Self::of(&it.sub).map(|class| Self {
                    repeats: true,
                    ..class
                })
            }
            HirKind::Class(Class::Unicode(class)) => {
                let has = |letter| {
                    class
                        .iter()
                        .any(|it| (it.start()..=it.end()).contains(&letter))
                };
                let members = std::array::from_fn(|byte| has(char::from(byte as u8)));
                Some(Self {
                    members,
                    repeats: false,
                })
            }
            _ => None,
        }
    }

    /// The outer `None` means that it met a byte that is not ASCII.
    #[inline]
    fn find(&self, text: &[u8], from: usize) -> Option<Option<Range<usize>>> {
        let skip = |mut at: usize, members: bool| {
            while at < text.len() && *self.members.get(usize::from(text[at]))? == members {
                at += 1;
            }
            Some(at)
        };
        Some(match skip(from, false)? {
            start if start == text.len() => None,
            start if self.repeats => Some(start..skip(start, true)?),
            start => Some(start..start + 1),
        })
    }
}

impl Pattern {
    /// `None` if it is too large.
    pub fn new(tree: &Hir) -> Option<Self> {
        let regex = Regex::builder().build_from_hir(tree).ok()?;
        let mut margins = vec![None; regex.captures_len()];
        margins[0] = Some((0, 0));
        let parts = match tree.kind() {
            HirKind::Concat(parts) => parts,
            _ => std::slice::from_ref(tree),
        };
        let length = |parts: &[Hir]| -> Option<usize> {
            let all = parts.iter().map(Hir::properties);
            all.map(|it| {
                it.maximum_len()
                    .filter(|&most| it.minimum_len() == Some(most))
            })
            .sum()
        };
        for (at, part) in parts.iter().enumerate() {
            if let HirKind::Capture(group) = part.kind()
                && let Some(margin) = margins.get_mut(group.index as usize)
            {
                *margin = length(&parts[..at]).zip(length(&parts[at + 1..]));
            }
        }
        let caches = Mutex::default();
        Some(Self {
            regex,
            margins,
            class: AsciiClass::of(tree),
            caches,
        })
    }

    /// The number of groups, with the whole match.
    pub fn groups(&self) -> usize {
        self.margins.len()
    }

    pub fn matcher(self: &Arc<Self>) -> Matcher {
        Matcher {
            pattern: Arc::clone(self),
            cache: self.caches.lock().pop(),
            captures: self.regex.create_captures(),
            is_captured: false,
        }
    }
}

pub(super) struct Matcher {
    pattern: Arc<Pattern>,
    cache: Option<Cache>,
    captures: Captures,
    /// Whether `captures` are those of the last match.
    is_captured: bool,
}

impl Matcher {
    pub fn groups(&self) -> usize {
        self.pattern.groups()
    }

    #[inline]
    fn parts(&mut self) -> (&Regex, &mut Cache, &mut Captures) {
        let regex = &self.pattern.regex;
        let cache = self.cache.get_or_insert_with(|| regex.create_cache());
        (regex, cache, &mut self.captures)
    }

    #[inline]
    pub fn is_match(&mut self, text: &str) -> bool {
        let (regex, cache, _) = self.parts();
        regex
            .search_half_with(cache, &Input::new(text).earliest(true))
            .is_some()
    }

    /// The first match that starts at or after the byte `from`.
    #[inline]
    pub fn find(&mut self, text: &str, from: usize) -> Option<Range<usize>> {
        self.is_captured = false;
        if let Some(class) = &self.pattern.class
            && let Some(found) = class.find(text.as_bytes(), from)
        {
            return found;
        }
        let (regex, cache, _) = self.parts();
        Some(
            regex
                .search_with(cache, &Input::new(text).range(from..))?
                .range(),
        )
    }

    /// A group of the match `whole`, if it has a part in it. Between two searches, `whole` must stay the same.
    #[inline]
    pub fn group_of<'a>(
        &mut self,
        text: &'a str,
        whole: &Range<usize>,
        group: usize,
    ) -> Option<&'a str> {
        if let Some((before, after)) = self.pattern.margins.get(group)? {
            return text.get(whole.start + before..whole.end - after);
        }
        if !std::mem::replace(&mut self.is_captured, true) {
            let input = Input::new(text)
                .range(whole.clone())
                .anchored(Anchored::Yes);
            let (regex, cache, captures) = self.parts();
            regex.search_captures_with(cache, &input, captures);
        }
        text.get(self.captures.get_group(group)?.range())
    }
}

impl Drop for Matcher {
    fn drop(&mut self) {
        self.pattern.caches.lock().extend(self.cache.take());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_are_those_of_the_regex_crate() {
        let mut random = fastrand::Rng::with_seed(1);
        let parts = [
            "a", "é", "(b+)", "(a|é)?", "(.*?)", "[ab]", "([^a]+)", "$", "^", "(a(b)?)", ".", "|",
        ];
        for round in 0..240 {
            let source: String = (0..1 + round % 3)
                .filter_map(|_| random.choice(parts))
                .collect();
            let pattern = Pattern::new(&regex_syntax::parse(&source).unwrap()).unwrap();
            let (mut matcher, plain) = (
                Arc::new(pattern).matcher(),
                regex::Regex::new(&source).unwrap(),
            );
            for length in 0..12 {
                let text: String = (0..length)
                    .filter_map(|_| random.choice(['a', 'b', 'é']))
                    .collect();
                let (whole, groups) = (matcher.find(&text, 0), plain.captures(&text));
                assert_eq!(matcher.is_match(&text), groups.is_some());
                for group in 0..5 {
                    let found = whole.as_ref().map(|it| matcher.group_of(&text, it, group));
                    let wanted = groups.as_ref().map(|it| Some(it.get(group)?.as_str()));
                    assert_eq!(found, wanted, "{source} in {text}");
                }
            }
        }
    }
}
