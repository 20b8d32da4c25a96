//! Paths into a document: JSONPath (`$.a[0]`), a pointer (`/a/0`), a plain key, or an index.

use datafusion::common::{Result, exec_datafusion_err};
use recursive::recursive;

use super::value::{Json, Kind, excerpt};

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Step {
    Key(String),
    Index(usize),
    /// 1 is the last item, and 0 the place after it.
    FromEnd(usize),
    /// `[-0]`, which reads the first item but writes after the last.
    NoneFromEnd,
    /// A pointer's token, which is a key in an object and an index in an array.
    Token(String),
    AllMembers,
    AllItems,
    /// A value and all inside it, level by level.
    Descend,
}

impl Step {
    pub fn index(index: i64) -> Self {
        let distance = index.unsigned_abs() as usize;
        if index < 0 {
            Self::FromEnd(distance)
        } else {
            Self::Index(distance)
        }
    }

    /// The key that this step takes in an object.
    pub fn key(&self) -> Option<&str> {
        match self {
            Self::Key(key) | Self::Token(key) => Some(key),
            _ => None,
        }
    }

    /// The index that this step takes in an array of `length` items.
    pub fn position(&self, length: impl FnOnce() -> usize) -> Option<usize> {
        match self {
            Self::Index(index) => Some(*index),
            Self::FromEnd(distance) => length().checked_sub(*distance),
            Self::NoneFromEnd => Some(length()),
            Self::Token(token) if token == "-" => Some(length()),
            Self::Token(token) => token
                .parse()
                .ok()
                .filter(|at: &usize| at.to_string() == *token),
            _ => None,
        }
    }

    fn follow<'a>(&self, value: Json<'a>) -> Option<Json<'a>> {
        match value.kind() {
            Kind::Object => value.member(self.key()?),
            _ if *self == Self::NoneFromEnd => value.items().next(),
            _ => value.items().nth(self.position(|| value.items().count())?),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Path(pub Vec<Step>);

impl Path {
    pub fn parse(text: &str) -> Result<Self> {
        let steps = if let Some(rest) = text.strip_prefix('$') {
            json_path(rest).ok_or_else(|| {
                let text = excerpt(text);
                exec_datafusion_err!("'{text}' is not a JSON path, such as '$.a[0].\"b c\"'")
            })?
        } else if let Some(rest) = text.strip_prefix('/') {
            let tokens = rest.split('/');
            let tokens = tokens.map(|token| token.replace("~1", "/").replace("~0", "~"));
            tokens.map(Step::Token).collect()
        } else if text.is_empty() {
            Vec::new()
        } else {
            vec![Step::Key(text.to_owned())]
        };
        Ok(Self(steps))
    }

    /// As JSONPath, if it has only keys and indexes that JSONPath can spell.
    pub fn spelled(&self) -> Option<String> {
        let spell = |step: &Step| match step {
            Step::Key(key) if !key.is_empty() => Some(format!(
                ".\"{}\"",
                key.replace('\\', "\\\\").replace('"', "\\\"")
            )),
            Step::Index(index) => Some(format!("[{index}]")),
            Step::FromEnd(distance) if *distance > 0 => Some(format!("[#-{distance}]")),
            _ => None,
        };
        let steps: Option<String> = self.0.iter().map(spell).collect();
        Some(format!("${}", steps?))
    }

    pub fn has_wildcard(&self) -> bool {
        let is_wild = |step| matches!(step, &Step::AllMembers | &Step::AllItems | &Step::Descend);
        self.0.iter().any(is_wild)
    }

    /// The value at a path that has no wildcard.
    #[inline]
    pub fn find<'a>(&self, root: Json<'a>) -> Option<Json<'a>> {
        self.0
            .iter()
            .try_fold(root, |value, step| step.follow(value))
    }

    /// Calls `found` with each value at a path that may have wildcards.
    pub fn find_all<'a>(&self, root: Json<'a>, found: &mut dyn FnMut(Json<'a>)) {
        take_steps(&self.0, root, found);
    }
}

#[recursive]
fn take_steps<'a>(steps: &[Step], value: Json<'a>, found: &mut dyn FnMut(Json<'a>)) {
    let Some((step, rest)) = steps.split_first() else {
        return found(value);
    };
    let go_on = |next| take_steps(rest, next, found);
    match step {
        Step::AllMembers => value.members().map(|(_, value)| value).for_each(go_on),
        Step::AllItems => value.items().for_each(go_on),
        Step::Descend => descendants(value)
            .skip(usize::from(rest.is_empty()))
            .for_each(go_on),
        _ => step.follow(value).into_iter().for_each(go_on),
    }
}

/// `root` and all values inside it, level by level.
pub(super) fn descendants(root: Json<'_>) -> impl Iterator<Item = Json<'_>> {
    let mut waiting = std::collections::VecDeque::from([root]);
    std::iter::from_fn(move || {
        let value = waiting.pop_front()?;
        waiting.extend(value.children());
        Some(value)
    })
}

/// The steps after the `$`.
fn json_path(mut rest: &str) -> Option<Vec<Step>> {
    let mut steps = Vec::new();
    while !rest.is_empty() {
        let step;
        (step, rest) = if let Some(after) = rest.strip_prefix(".**").or(rest.strip_prefix("..*")) {
            (Step::Descend, after)
        } else if let Some(after) = rest.strip_prefix("..") {
            (
                Step::Descend,
                if after.starts_with('[') {
                    after
                } else {
                    &rest[1..]
                },
            )
        } else if let Some(after) = rest.strip_prefix(".*") {
            (Step::AllMembers, after)
        } else if let Some(after) = rest.strip_prefix('.') {
            let (key, after) = key(after).filter(|(key, _)| !key.is_empty())?;
            (Step::Key(key), after)
        } else {
            let (inside, after) = rest.strip_prefix('[')?.split_once(']')?;
            (subscript(inside)?, after)
        };
        steps.push(step);
    }
    Some(steps)
}

fn key(text: &str) -> Option<(String, &str)> {
    let Some(quoted) = text.strip_prefix('"') else {
        let (key, after) = text.split_at(text.find(['.', '[']).unwrap_or(text.len()));
        return Some((key.to_owned(), after));
    };
    let (mut key, mut rest) = (String::new(), quoted.chars());
    loop {
        match rest.next()? {
            '"' => return Some((key, rest.as_str())),
            '\\' if rest.as_str().starts_with(['"', '\\']) => key.extend(rest.next()),
            other => key.push(other),
        }
    }
}

fn subscript(inside: &str) -> Option<Step> {
    let number = |digits: &str| digits.parse().ok().filter(|_| !digits.starts_with('+'));
    Some(
        match (
            inside,
            inside.strip_prefix("#-").or(inside.strip_prefix('-')),
        ) {
            ("*", _) => Step::AllItems,
            ("#", _) => Step::FromEnd(0),
            (_, Some(distance)) => match number(distance)? {
                0 => Step::NoneFromEnd,
                distance => Step::FromEnd(distance),
            },
            _ => Step::Index(number(inside)?),
        },
    )
}
