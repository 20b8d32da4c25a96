//! Python's operators on any two values.

use std::cmp::Ordering;
use std::collections::HashSet;
use std::sync::Arc;

use super::{Result, Value, check_length, check_size, fail, format, number};

/// Containers that are nested deeper than this equal only themselves.
const MAX_DEPTH: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    FloorDivide,
    Remainder,
    Power,
}

impl Operator {
    pub fn symbol(self) -> &'static str {
        match self {
            Self::Add => "+",
            Self::Subtract => "-",
            Self::Multiply => "*",
            Self::Divide => "/",
            Self::FloorDivide => "//",
            Self::Remainder => "%",
            Self::Power => "**",
        }
    }
}

impl Value {
    /// Python's `is`.
    pub fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::None, Self::None) => true,
            (Self::Bool(ours), Self::Bool(theirs)) => ours == theirs,
            (Self::Int(ours), Self::Int(theirs)) => ours == theirs,
            (Self::Str(ours), Self::Str(theirs)) => ours == theirs,
            (Self::List(ours), Self::List(theirs)) | (Self::Tuple(ours), Self::Tuple(theirs)) => {
                Arc::ptr_eq(ours, theirs)
            }
            (Self::Dict(ours), Self::Dict(theirs)) | (Self::Set(ours), Self::Set(theirs)) => {
                Arc::ptr_eq(ours, theirs)
            }
            (Self::Object(ours), Self::Object(theirs)) => Arc::ptr_eq(ours, theirs),
            _ => false,
        }
    }

    pub fn equals(&self, other: &Self) -> bool {
        self.equals_within(other, MAX_DEPTH, &mut None)
    }

    /// `met` holds the pairs of containers compared so far. They were all equal, or the comparison would have ended, so
    /// none is compared twice.
    fn equals_within(
        &self,
        other: &Self,
        depth: usize,
        met: &mut Option<HashSet<[usize; 2]>>,
    ) -> bool {
        let address = |value: &Self| match value {
            Self::List(items) | Self::Tuple(items) => Some(Arc::as_ptr(items).addr()),
            Self::Dict(entries) => Some(Arc::as_ptr(entries).addr()),
            _ => None,
        };
        if depth < MAX_DEPTH
            && let Some(pair) = address(self).zip(address(other))
            && !met.get_or_insert_default().insert(pair.into())
        {
            return true;
        }
        match (self, other) {
            _ if self.is(other) => true,
            _ if depth == 0 => false,
            (Self::Undefined(_), Self::Undefined(_)) => true,
            (Self::List(ours), Self::List(theirs)) | (Self::Tuple(ours), Self::Tuple(theirs)) => {
                let (ours, theirs) = (ours.to_vec(), theirs.to_vec());
                ours.len() == theirs.len()
                    && (ours.iter().zip(&theirs)).all(|(a, b)| a.equals_within(b, depth - 1, met))
            }
            (Self::Dict(ours), Self::Dict(theirs)) | (Self::Set(ours), Self::Set(theirs)) => {
                self.len() == other.len()
                    && ours.pairs().iter().all(|(key, ours)| {
                        (theirs.get(key)).is_some_and(|it| ours.equals_within(&it, depth - 1, met))
                    })
            }
            (Self::Object(object), value) | (value, Self::Object(object)) => object.equals(value),
            _ => number::compare(self, other) == Some(Ordering::Equal),
        }
    }

    /// `None` for NaN, and for sets of which neither holds the other.
    pub fn compare(&self, other: &Self) -> Result<Option<Ordering>> {
        self.compare_within(other, MAX_DEPTH)
    }

    fn compare_within(&self, other: &Self, depth: usize) -> Result<Option<Ordering>> {
        let order = match (self.defined()?, other.defined()?) {
            (Self::Str(ours), Self::Str(theirs)) => Some(ours.cmp(theirs)),
            (Self::List(ours), Self::List(theirs)) | (Self::Tuple(ours), Self::Tuple(theirs))
                if depth > 0 =>
            {
                let (ours, theirs) = (ours.to_vec(), theirs.to_vec());
                return match ours.iter().zip(&theirs).find(|(a, b)| !a.equals(b)) {
                    Some((ours, theirs)) => ours.compare_within(theirs, depth - 1),
                    None => Ok(Some(ours.len().cmp(&theirs.len()))),
                };
            }
            (Self::Set(ours), Self::Set(theirs)) => {
                let shared = ours.keys().into_iter().filter_map(|it| theirs.get(&it));
                let shared = Some(shared.count());
                let is_nested = shared == self.len() || shared == other.len();
                return Ok(is_nested.then(|| self.len().cmp(&other.len())));
            }
            (Self::Object(object), _) => object.compare(other),
            _ if self.as_float().is_some() && other.as_float().is_some() => {
                return Ok(number::compare(self, other));
            }
            _ => None,
        };
        match order {
            Some(order) => Ok(Some(order)),
            None => fail(format!(
                "{} and {} cannot be put in order",
                self.type_name(),
                other.type_name()
            )),
        }
    }

    /// Python's `member in self`.
    pub fn contains(&self, member: &Self) -> Result<bool> {
        match (self, member) {
            (Self::Str(text), Self::Str(part)) => Ok(text.contains(&**part)),
            (Self::Str(_), other) => fail(format!(
                "only text can be in text, not {}",
                other.defined()?.type_name()
            )),
            (Self::Dict(entries) | Self::Set(entries), _) => Ok(entries.get(member).is_some()),
            (Self::Object(object), _) if object.is_mapping() => Ok(object.item(member).is_some()),
            _ => Ok(self.to_vec()?.iter().any(|item| item.equals(member))),
        }
    }

    pub fn negate(&self) -> Result<Self> {
        match self.defined()? {
            Self::Str(_) | Self::List(_) | Self::Tuple(_) => {
                fail(format!("{} cannot be negative", self.type_name()))
            }
            other => other.operate(Operator::Multiply, &Self::Int(-1)),
        }
    }

    pub fn operate(&self, operator: Operator, other: &Self) -> Result<Self> {
        use Operator::{Add, Multiply, Remainder, Subtract};
        if let (Self::Str(text), Remainder) = (self, operator) {
            return format::percent(text, other).map(Self::from);
        }
        let like = |kind: &Self, items: Vec<Self>| match kind {
            Self::List(_) => Self::from(items),
            _ => Self::tuple(items),
        };
        let times = |count: i128| usize::try_from(count.max(0)).unwrap_or(usize::MAX);
        let result = match (self.defined()?, operator, other.defined()?) {
            (Self::Str(ours), Add, Self::Str(theirs)) => Some(Ok(format!("{ours}{theirs}").into())),
            (Self::List(ours), Add, Self::List(theirs))
            | (Self::Tuple(ours), Add, Self::Tuple(theirs)) => {
                Some(Ok(like(self, [ours.to_vec(), theirs.to_vec()].concat())))
            }
            (Self::Str(text), Multiply, Self::Int(count))
            | (Self::Int(count), Multiply, Self::Str(text)) => {
                check_size(text.len().saturating_mul(times(*count)))?;
                Some(Ok(text.repeat(times(*count)).into()))
            }
            (kind @ (Self::List(items) | Self::Tuple(items)), Multiply, Self::Int(count))
            | (Self::Int(count), Multiply, kind @ (Self::List(items) | Self::Tuple(items))) => {
                let items = items.to_vec();
                let len = items.len().saturating_mul(times(*count));
                check_length(len)?;
                Some(Ok(like(
                    kind,
                    items.into_iter().cycle().take(len).collect(),
                )))
            }
            // A dict's keys are a list here, and a set in Python.
            (Self::Set(_) | Self::List(_), Subtract, Self::Set(_) | Self::List(_)) => {
                let (mut kept, theirs) = (self.to_vec()?, Self::set(other.to_vec()?)?);
                kept.retain(|member| !theirs.contains(member).unwrap_or(false));
                Some(Self::set(kept))
            }
            (Self::Object(object), _, _) => object.operate(operator, other),
            (_, Multiply, Self::Object(object)) => object.operate(operator, self),
            _ => number::operate(operator, self, other),
        };
        result.unwrap_or_else(|| {
            let has_text = self.as_str().or(other.as_str()).is_some();
            let hint = match operator {
                Add if has_text => "; `~` joins any values as text",
                _ if has_text => "; `| int` or `| float` makes a number of text",
                _ => "",
            };
            fail(format!(
                "`{}` does not work on {} and {}{hint}",
                operator.symbol(),
                self.type_name(),
                other.type_name()
            ))
        })
    }
}
