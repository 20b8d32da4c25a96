//! Finds the values at several paths while it checks a document, in one pass over the text.

use datafusion::common::Result;

use super::path::{Path, Step};
use super::scanner::{JsonScanner, MalformedJson, same_key};
use super::value::{Json, malformed};

/// Steps past this depth, or past this many from one value, are taken after the pass.
const MAX_DEPTH: usize = 32;
const MAX_BRANCHES: usize = u64::BITS as usize;

/// Paths as a tree of their steps. One with a wildcard must be alone.
#[derive(Default)]
pub(super) struct Finder {
    members: Vec<(String, Finder)>,
    /// By index, or `None` for all.
    items: Vec<(Option<usize>, Finder)>,
    /// The number of each path that has got here, and its steps that a single pass cannot take.
    ends: Vec<(usize, Path)>,
}

fn branch<K: PartialEq>(branches: &mut Vec<(K, Finder)>, key: K) -> &mut Finder {
    match branches.iter().position(|(own, _)| *own == key) {
        Some(at) => &mut branches[at].1,
        None => &mut branches.push_mut((key, Finder::default())).1,
    }
}

impl Finder {
    pub fn new<'p>(paths: impl IntoIterator<Item = &'p Path>) -> Self {
        let mut root = Self::default();
        for (number, path) in paths.into_iter().enumerate() {
            root.add(number, &path.0, 0);
        }
        root
    }

    fn add(&mut self, number: usize, steps: &[Step], depth: usize) {
        let has_room = depth < MAX_DEPTH && self.members.len() < MAX_BRANCHES;
        match steps.split_first().filter(|_| has_room) {
            Some((Step::Key(key), rest)) => {
                branch(&mut self.members, key.clone()).add(number, rest, depth + 1);
            }
            Some((Step::Index(index), rest)) => {
                branch(&mut self.items, Some(*index)).add(number, rest, depth + 1);
            }
            Some((Step::AllItems, rest)) => {
                branch(&mut self.items, None).add(number, rest, depth + 1)
            }
            _ => self.ends.push((number, Path(steps.to_vec()))),
        }
    }

    /// Calls `found` with each value that a path leads to, after the path's number.
    pub fn find<'a>(&self, text: &'a str, found: &mut dyn FnMut(usize, Json<'a>)) -> Result<()> {
        let mut json = JsonScanner::new(text);
        let read = self.walk(&mut json, found).and_then(|()| json.end());
        read.map_err(|at| malformed(text, at))
    }

    fn walk<'a>(
        &self,
        json: &mut JsonScanner<'a>,
        found: &mut dyn FnMut(usize, Json<'a>),
    ) -> Result<(), MalformedJson> {
        let start = json.position();
        match json.peek() {
            Some(b'{') if !self.members.is_empty() => {
                // Of a key that comes twice, the first counts.
                let (mut seen, mut more) = (0_u64, json.open(b'}'));
                let mut scratch = String::new();
                while more {
                    let key = json.key(&mut scratch)?.as_bytes();
                    match self
                        .members
                        .iter()
                        .position(|(own, _)| same_key(own.as_bytes(), key))
                    {
                        Some(at) if seen & 1 << at == 0 => {
                            seen |= 1 << at;
                            self.members[at].1.walk(json, found)?;
                        }
                        _ => _ = json.value()?,
                    }
                    more = json.more(b'}')?;
                }
            }
            Some(b'[') if !self.items.is_empty() => {
                let (mut index, mut more) = (0, json.open(b']'));
                while more {
                    match self
                        .items
                        .iter()
                        .find(|(own, _)| own.is_none_or(|it| it == index))
                    {
                        Some((_, item)) => item.walk(json, found)?,
                        None => _ = json.value()?,
                    }
                    (index, more) = (index + 1, json.more(b']')?);
                }
            }
            _ => _ = json.value()?,
        }
        for (number, rest) in &self.ends {
            match Json::checked(json.since(start)) {
                value if rest.0.is_empty() => found(*number, value),
                value => rest.find_all(value, &mut |value| found(*number, value)),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    fn document(random: &mut fastrand::Rng, depth: usize) -> String {
        let count = random.usize(..4);
        match random.usize(..if depth == 0 { 1 } else { 4 }) {
            0 => random
                .choice(["1", "null", "\"a\"", " 2.50 ", "\"]\\\"\"", "1", "-"])
                .unwrap()
                .into(),
            1 => format!(
                "[{} ]",
                (0..count).map(|_| document(random, depth - 1)).join(",")
            ),
            _ => {
                let mut members = (0..count).map(|_| {
                    let key = random.choice(["a", "b", "\\u0061", "0"]).unwrap();
                    format!("\"{key}\" : {},", document(random, depth - 1))
                });
                format!("{{{}}}", members.join(""))
            }
        }
    }

    #[test]
    fn one_pass_finds_what_each_path_finds_alone() {
        let paths = [
            "$", "$.a", "$.a", "$.a.b", "$.b[1]", "$[0].a", "$[#-1].a", "/a/0", "$.a[-1]",
        ];
        let paths = paths.map(|path| Path::parse(path).unwrap());
        let (finder, mut random, mut nested) =
            (Finder::new(&paths), fastrand::Rng::with_seed(5), 0);
        for _ in 0..3000 {
            let (text, mut found) = (document(&mut random, 3), [None; 9]);
            let outcome = finder.find(&text, &mut |at, value| found[at] = Some(value.raw()));
            let alone = |root| paths.each_ref().map(|path| path.find(root).map(Json::raw));
            assert_eq!(
                outcome.map(|()| found).map_err(|it| it.to_string()),
                Json::parse(&text).map(alone).map_err(|it| it.to_string()),
            );
            let wildcard = Path::parse(["$[*].a", "$.a[*][*]", "$.b.*[*]"][nested % 3]).unwrap();
            if let Ok(root) = Json::parse(&text) {
                let (mut all, mut alone) = (Vec::new(), Vec::new());
                (Finder::new([&wildcard]).find(&text, &mut |_, it| all.push(it.raw()))).unwrap();
                wildcard.find_all(root, &mut |it| alone.push(it.raw()));
                assert_eq!(all, alone, "{text}");
            }
            nested += usize::from(found[3].is_some());
        }
        assert!(nested > 50, "{nested}");
    }
}
