//! The value type, and the containers behind lists and dicts.

use std::any::Any;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use bigdecimal::{BigDecimal, ToPrimitive, Zero};
use indexmap::IndexMap;
use parking_lot::{Mutex, MutexGuard};

use super::error::MAX_ITEMS;
use super::{Object, Result, check_length, fail};
use crate::dbt::template::did_you_mean;

pub type Name = Arc<str>;
pub type Iter = Box<dyn Iterator<Item = Value> + Send>;

/// A Python value. Cheap to clone: as in Python, clones of a list, dict or set share its contents.
#[derive(Clone)]
pub enum Value {
    /// Prints as nothing, is false and empty, and fails any other use with this message.
    Undefined(Arc<dyn Fn() -> String + Send + Sync>),
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    Decimal(Arc<BigDecimal>),
    Str(Name),
    List(Arc<Items>),
    Tuple(Arc<Items>),
    Dict(Arc<Entries>),
    Set(Arc<Entries>),
    Object(Arc<dyn Object>),
}

/// The elements of a list or tuple. Never hold the lock while visiting one, since a container can contain itself.
pub struct Items(Mutex<Vec<Value>>);

/// Like [`Items`], by key and in the order of insertion.
#[derive(Default)]
pub struct Entries(Mutex<IndexMap<DictKey, Value>>);

impl Items {
    pub fn lock(&self) -> MutexGuard<'_, Vec<Value>> {
        self.0.lock()
    }

    pub fn to_vec(&self) -> Vec<Value> {
        self.lock().clone()
    }
}

impl Entries {
    pub fn lock(&self) -> MutexGuard<'_, IndexMap<DictKey, Value>> {
        self.0.lock()
    }

    pub fn get(&self, key: &Value) -> Option<Value> {
        let key = DictKey::new(key.clone()).ok()?;
        self.lock().get(&key).cloned()
    }

    pub fn insert(&self, key: Value, value: Value) -> Result<()> {
        let (key, mut entries) = (DictKey::new(key)?, self.lock());
        entries.insert(key, value);
        check_length(entries.len())
    }

    pub fn keys(&self) -> Vec<Value> {
        self.lock().keys().map(|key| key.0.clone()).collect()
    }

    pub fn pairs(&self) -> Vec<(Value, Value)> {
        let entries = self.lock();
        let pairs = entries.iter().map(|(key, it)| (key.0.clone(), it.clone()));
        pairs.collect()
    }
}

/// Grows the stack as needed, since a loop can nest containers deeply enough to overflow it when they are dropped.
fn drop_on_any_stack<T>(members: T) {
    stacker::maybe_grow(32 << 10, 1 << 20, || drop(members));
}

impl Drop for Items {
    fn drop(&mut self) {
        drop_on_any_stack(std::mem::take(self.0.get_mut()));
    }
}

impl Drop for Entries {
    fn drop(&mut self) {
        drop_on_any_stack(std::mem::take(self.0.get_mut()));
    }
}

/// A value held by a function or object. These can nest deeply too, so it is dropped like a container.
pub struct SafeDrop(pub Value);

impl Deref for SafeDrop {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}

impl Drop for SafeDrop {
    fn drop(&mut self) {
        drop_on_any_stack(std::mem::replace(&mut self.0, Value::None));
    }
}

/// A hashable value: a dict key or set member.
#[derive(Clone)]
pub struct DictKey(pub(super) Value);

impl DictKey {
    pub fn new(value: Value) -> Result<Self> {
        let mut parts = 0;
        if !is_fixed(&value, 4, &mut parts) {
            check_length(parts)?;
            return fail("a list, dict or set cannot be a key or a member of a set; use a tuple");
        }
        Ok(Self(value))
    }
}

fn is_fixed(value: &Value, depth: usize, parts: &mut usize) -> bool {
    *parts += 1;
    match value {
        Value::List(_) | Value::Dict(_) | Value::Set(_) => false,
        Value::Tuple(items) => {
            depth > 0
                && *parts <= MAX_ITEMS
                && items
                    .to_vec()
                    .iter()
                    .all(|it| is_fixed(it, depth - 1, parts))
        }
        _ => true,
    }
}

impl PartialEq for DictKey {
    fn eq(&self, other: &Self) -> bool {
        self.0.equals(&other.0)
    }
}

impl Eq for DictKey {}

impl Hash for DictKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let mut flat = |value: &Value| match value {
            Value::Str(text) => text.hash(state),
            Value::Object(object) => object.text().as_str().hash(state),
            // Numbers of different types can be equal.
            other => other.as_float().map(|it| (it + 0.0).to_bits()).hash(state),
        };
        match &self.0 {
            Value::Tuple(items) => items.to_vec().iter().for_each(flat),
            other => flat(other),
        }
    }
}

impl Value {
    pub fn undefined(why: impl Fn() -> String + Send + Sync + 'static) -> Self {
        Self::Undefined(Arc::new(why))
    }

    /// The undefined value for a missing attribute or item.
    pub fn lacking(&self, key: Value) -> Self {
        let owner = self.clone();
        if matches!(owner, Self::Undefined(_)) {
            return owner;
        }
        let (owner, key) = (SafeDrop(owner), SafeDrop(key));
        Self::undefined(move || match key.as_str() {
            Some(name) => {
                let members = owner.members();
                let hint = did_you_mean(name, members.iter().map(String::as_str));
                format!("{} has no `{name}`{hint}", owner.type_name())
            }
            None => format!("{} has no item {}", owner.type_name(), key.repr()),
        })
    }

    pub fn list(items: impl IntoIterator<Item = impl Into<Value>>) -> Self {
        items.into_iter().map(Into::into).collect::<Vec<_>>().into()
    }

    pub fn tuple(items: impl Into<Vec<Value>>) -> Self {
        Self::Tuple(Arc::new(Items(Mutex::new(items.into()))))
    }

    pub fn dict<K: Into<Name>>(pairs: impl IntoIterator<Item = (K, Value)>) -> Self {
        let pairs = pairs.into_iter();
        let entries = pairs.map(|(key, value)| (DictKey(Self::Str(key.into())), value));
        Self::Dict(Arc::new(Entries(Mutex::new(entries.collect()))))
    }

    pub fn set(members: Vec<Value>) -> Result<Self> {
        let entries = Entries::default();
        for member in members {
            entries.insert(member, Self::None)?;
        }
        Ok(Self::Set(Arc::new(entries)))
    }

    pub fn object(object: impl Object) -> Self {
        Self::Object(Arc::new(object))
    }

    pub fn downcast<T: Object>(&self) -> Option<&T> {
        match self {
            Self::Object(object) => (&**object as &dyn Any).downcast_ref(),
            _ => None,
        }
    }

    /// With an article, for messages.
    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Undefined(_) => "an undefined value",
            Self::None => "none",
            Self::Bool(_) => "a boolean",
            Self::Int(_) => "an integer",
            Self::Float(_) => "a float",
            Self::Decimal(_) => "a decimal",
            Self::Str(_) => "text",
            Self::List(_) => "a list",
            Self::Tuple(_) => "a tuple",
            Self::Dict(_) => "a dict",
            Self::Set(_) => "a set",
            Self::Object(object) => object.type_name(),
        }
    }

    pub fn defined(&self) -> Result<&Self> {
        match self {
            Self::Undefined(why) => fail(why()),
            value => Ok(value),
        }
    }

    pub fn is_undefined(&self) -> bool {
        matches!(self, Self::Undefined(_))
    }

    pub fn is_none(&self) -> bool {
        matches!(self, Self::None)
    }

    pub fn is_true(&self) -> bool {
        match self {
            Self::Undefined(_) | Self::None => false,
            Self::Bool(value) => *value,
            Self::Int(value) => *value != 0,
            Self::Float(value) => *value != 0.0,
            Self::Decimal(value) => !value.is_zero(),
            Self::Str(text) => !text.is_empty(),
            Self::Object(object) => object.is_true(),
            container => container.len() != Some(0),
        }
    }

    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Str(text) => Some(text),
            _ => None,
        }
    }

    pub(super) fn as_wide_int(&self) -> Option<i128> {
        match self {
            Self::Bool(value) => Some(i128::from(*value)),
            Self::Int(value) => Some(*value),
            _ => None,
        }
    }

    /// An integer, clamped to the range of `i64`.
    pub fn as_int(&self) -> Option<i64> {
        let wide = self.as_wide_int()?;
        Some(wide.clamp(-i128::from(i64::MAX), i64::MAX.into()) as i64)
    }

    pub fn as_float(&self) -> Option<f64> {
        match self {
            Self::Float(value) => Some(*value),
            Self::Decimal(value) => value.to_string().parse().ok().or_else(|| value.to_f64()),
            other => other.as_wide_int().map(|int| int as f64),
        }
    }

    pub fn len(&self) -> Option<usize> {
        match self {
            Self::Undefined(_) => Some(0),
            Self::Str(text) => Some(text.chars().count()),
            Self::List(items) | Self::Tuple(items) => Some(items.lock().len()),
            Self::Dict(entries) | Self::Set(entries) => Some(entries.lock().len()),
            Self::Object(object) => object.len(),
            _ => None,
        }
    }

    /// A list is read as the iteration goes, so that it sees what is appended meanwhile.
    pub fn iter(&self) -> Result<Iter> {
        let items: Option<Iter> = match self {
            Self::Undefined(_) => Some(Box::new(std::iter::empty())),
            Self::Str(text) => {
                let (text, mut at) = (text.clone(), 0);
                Some(Box::new(std::iter::from_fn(move || {
                    let next = text[at..].chars().next()?;
                    at += next.len_utf8();
                    Some(Self::from(next.to_string()))
                })))
            }
            Self::List(items) | Self::Tuple(items) => {
                let items = Arc::clone(items);
                let item = move |index: usize| items.lock().get(index).cloned();
                Some(Box::new((0..).map_while(item)))
            }
            Self::Dict(entries) | Self::Set(entries) => Some(Box::new(entries.keys().into_iter())),
            Self::Object(object) => object.iter(),
            _ => None,
        };
        items.map_or_else(
            || fail(format!("{} has no items to go through", self.type_name())),
            Ok,
        )
    }

    pub fn to_vec(&self) -> Result<Vec<Value>> {
        let items: Vec<_> = self.iter()?.take(MAX_ITEMS + 1).collect();
        check_length(items.len())?;
        Ok(items)
    }

    /// Python's `value[key]`.
    pub fn item(&self, key: &Value) -> Option<Value> {
        match self {
            Self::Str(text) => {
                let index = key.as_index(text.chars().count())?;
                Some(text.chars().nth(index)?.to_string().into())
            }
            Self::List(items) | Self::Tuple(items) => {
                let items = items.lock();
                items.get(key.as_index(items.len())?).cloned()
            }
            Self::Dict(entries) => entries.get(key),
            Self::Object(object) => object.item(key),
            _ => None,
        }
    }

    /// This value as an index into `len` items. A negative one counts from the end.
    pub fn as_index(&self, len: usize) -> Option<usize> {
        let index = self.as_int()?;
        let index = if index < 0 { index + len as i64 } else { index };
        usize::try_from(index).ok().filter(|index| *index < len)
    }

    /// Python's `value[start:stop:step]`.
    pub fn slice(&self, bounds: [Value; 3]) -> Result<Value> {
        let [start, stop, step] = bounds.map(|bound| match bound.defined()? {
            Self::None => Ok(None),
            other => (other.as_int().map(Some))
                .map_or_else(|| fail("a slice's bounds must be whole numbers"), Ok),
        });
        let (start, stop, step) = (start?, stop?, step?.unwrap_or(1));
        if step == 0 {
            return fail("a slice's step cannot be zero");
        }
        let indexes = |len: usize| {
            let len = len as i64;
            let (low, high) = if step > 0 { (0, len) } else { (-1, len - 1) };
            let clamp = |at: i64| (if at < 0 { at + len } else { at }).clamp(low, high);
            let first = start.map_or(if step > 0 { low } else { high }, clamp);
            let end = stop.map_or(if step > 0 { high } else { low }, clamp);
            std::iter::successors(Some(first), move |at| at.checked_add(step))
                .take_while(move |at| if step > 0 { *at < end } else { *at > end })
                .map(|at| at as usize)
        };
        if let Self::Str(text) = self {
            let chars: Vec<char> = text.chars().collect();
            let picked = indexes(chars.len()).filter_map(|at| chars.get(at));
            return Ok(picked.collect::<String>().into());
        }
        if matches!(self.defined()?, Self::Dict(_) | Self::Set(_)) || self.len().is_none() {
            return fail(format!("{} cannot be sliced", self.type_name()));
        }
        let items = self.to_vec()?;
        let picked = indexes(items.len()).filter_map(|at| items.get(at).cloned());
        Ok(match self {
            Self::List(_) => Self::list(picked),
            _ => Self::tuple(picked.collect::<Vec<_>>()),
        })
    }
}

macro_rules! impl_from {
    ($($source:ty => $convert:expr,)*) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                let convert: fn($source) -> Self = $convert;
                convert(value)
            }
        }
    )*};
}

impl_from! {
    bool => Value::Bool,
    i64 => |number| Value::Int(number.into()),
    u32 => |number| Value::Int(number.into()),
    usize => |number| Value::Int(number as i128),
    BigDecimal => |number| Value::Decimal(Arc::new(number)),
    &str => |text| Value::Str(text.into()),
    String => |text| Value::Str(text.into()),
    Vec<Value> => |items| Value::List(Arc::new(Items(Mutex::new(items)))),
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::None, Into::into)
    }
}
