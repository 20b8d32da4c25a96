//! What a selection asks for: criteria, joined by unions, intersections and differences.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::method::Method;

/// Which tests are selected along with the nodes that they read, as in dbt's `--indirect-selection`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IndirectSelection {
    /// Tests that read any selected node.
    #[default]
    Eager,
    /// Tests that read only selected nodes.
    Cautious,
    /// Tests that read only selected nodes, their ancestors and sources.
    Buildable,
    /// No tests, unless they are selected themselves.
    Empty,
}

impl IndirectSelection {
    fn name(self) -> &'static str {
        match self {
            Self::Eager => "eager",
            Self::Cautious => "cautious",
            Self::Buildable => "buildable",
            Self::Empty => "empty",
        }
    }
}

impl fmt::Display for IndirectSelection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for IndirectSelection {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut modes = [Self::Eager, Self::Cautious, Self::Buildable, Self::Empty].into_iter();
        modes.find(|mode| text.eq_ignore_ascii_case(mode.name())).ok_or_else(|| {
            format!("indirect selection cannot be `{text}`; the choices are eager, cautious, buildable, empty")
        })
    }
}

#[derive(Clone)]
pub(super) enum SelectionSpec {
    Criterion(Criterion),
    Union(Vec<SelectionSpec>),
    Intersection(Vec<SelectionSpec>),
    Difference(Box<SelectionSpec>, Box<SelectionSpec>),
    /// A command-line argument. Indirect selection is applied again to its combined result.
    Argument {
        spec: Box<SelectionSpec>,
        /// The text for the warning if it matches nothing.
        text: Option<String>,
    },
}

/// One method and value, with its graph operators.
#[derive(Clone)]
pub(super) struct Criterion {
    /// For messages.
    pub(super) text: String,
    pub(super) method: Method,
    pub(super) value: String,
    /// How many steps of ancestors.
    pub(super) parents: usize,
    pub(super) children: usize,
    /// `@`: all descendants, and all their ancestors.
    pub(super) childrens_parents: bool,
    /// `None` follows the command line.
    pub(super) indirect: Option<IndirectSelection>,
}

impl SelectionSpec {
    /// Parses `--select` or `--exclude`: a space means union, and a comma intersection.
    pub(super) fn arguments(arguments: &[String]) -> Result<Self, String> {
        let mut terms = Vec::new();
        for term in arguments.iter().flat_map(|it| it.split_whitespace()) {
            let criteria = term.split(',').filter(|criterion| !criterion.is_empty());
            let criteria = criteria.map(|text| Criterion::parse(text).map(Self::Criterion));
            terms.push(Self::Argument {
                spec: Box::new(Self::Intersection(criteria.collect::<Result<_, _>>()?)),
                text: Some(term.to_owned()),
            });
        }
        Ok(Self::Argument {
            spec: Box::new(Self::Union(terms)),
            text: None,
        })
    }
}

impl Criterion {
    /// Reads `[@][[n]+][method:]value[+[n]]`.
    pub(super) fn parse(whole: &str) -> Result<Self, String> {
        let fail = |cause: String| format!("cannot select `{whole}`: {cause}");
        let (childrens_parents, text) =
            (whole.strip_prefix('@')).map_or((false, whole), |rest| (true, rest));
        let depth = |digits: &str| match digits {
            "" => Some(usize::MAX),
            _ => digits.parse().ok(),
        };
        let (parents, text) = (text.split_once('+'))
            .filter(|(_, rest)| !rest.is_empty())
            .and_then(|(digits, rest)| Some((depth(digits)?, rest)))
            .unwrap_or((0, text));
        let (children, text) = (text.rsplit_once('+'))
            .and_then(|(rest, digits)| Some((depth(digits)?, rest)))
            .unwrap_or((0, text));
        if childrens_parents && children > 0 {
            return Err(fail(
                "`@` takes in all descendants, so leave out the `+`".to_owned(),
            ));
        }
        let is_method = |name: &str| {
            name.len() > 1
                && name
                    .chars()
                    .all(|c| c.is_alphanumeric() || matches!(c, '_' | '.'))
        };
        let (method, value) = match text.split_once(':').filter(|(name, _)| is_method(name)) {
            Some((name, value)) => (name.parse().map_err(fail)?, value),
            None => (Method::implied_by(text), text),
        };
        Ok(Self {
            text: whole.to_owned(),
            method,
            value: value.to_owned(),
            parents,
            children,
            childrens_parents,
            indirect: None,
        })
    }
}
