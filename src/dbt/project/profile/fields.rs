//! Reads the fields of one entry of `secrets` or `filesystems`.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde_json::Value as Json;

use crate::dbt::template::Map;
use crate::storage::Client;

pub(super) type Render<'a> = &'a dyn Fn(&Json) -> Result<Json, String>;

const LOGIN: [&str; 3] = ["key_id", "secret", "session_token"];

/// The fields of one entry that have not been read yet. No error quotes a value.
pub(super) struct SecretFields<'a> {
    left: BTreeMap<String, Json>,
    render: Render<'a>,
}

impl<'a> SecretFields<'a> {
    pub fn new(entry: &Map, render: Render<'a>) -> Self {
        let mut fields = Self {
            left: BTreeMap::new(),
            render,
        };
        fields.add(entry);
        fields
    }

    /// Adds the fields of `entry` that are not set yet.
    fn add(&mut self, entry: &Map) {
        for (name, value) in entry.iter().filter(|(_, value)| !value.is_null()) {
            self.left
                .entry(name.to_lowercase())
                .or_insert(value.clone());
        }
    }

    pub fn or(mut self, defaults: Json) -> Self {
        defaults.as_object().into_iter().for_each(|it| self.add(it));
        self
    }

    /// Adds `settings` as defaults. Their credentials are left out if this entry has its own.
    pub fn over(mut self, settings: &Map) -> Self {
        let has_login = self.has("key_id") || self.has("provider");
        let mut settings = settings.clone();
        settings.retain(|name, _| !(has_login && LOGIN.contains(&name.as_str())));
        self.add(&settings);
        self
    }

    /// Moves the fields of the nested mapping `name` to the top level.
    pub fn flatten(&mut self, name: &str) {
        if let Some(inner) = self.left.get(name).and_then(Json::as_object).cloned() {
            self.left.remove(name);
            self.add(&inner);
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.left.contains_key(name)
    }

    pub fn ignore(&mut self, names: &[&str]) {
        self.left.retain(|name, _| !names.contains(&name.as_str()));
    }

    fn value(&mut self, name: &str) -> Result<Json, String> {
        let raw = self.left.remove(name).unwrap_or_default();
        (self.render)(&raw).map_err(|cause| format!("in `{name}`: {cause}"))
    }

    pub fn take(&mut self, name: &str) -> Result<Option<String>, String> {
        text(name, &self.value(name)?)
    }

    /// One text, or several.
    pub fn list(&mut self, name: &str) -> Result<Vec<String>, String> {
        let items = match self.value(name)? {
            Json::Array(items) => items,
            one => vec![one],
        };
        let texts = items.iter().map(|item| text(name, item));
        texts.filter_map(Result::transpose).collect()
    }

    /// The field as JSON, if it is a mapping.
    pub fn document(&mut self, name: &str) -> Result<Option<String>, String> {
        if !self.left.get(name).is_some_and(Json::is_object) {
            return Ok(None);
        }
        Ok(Some(self.value(name)?.to_string()))
    }

    pub fn flag(&mut self, name: &str) -> Result<Option<bool>, String> {
        match self.take(name)?.map(|it| it.to_lowercase()).as_deref() {
            None => Ok(None),
            Some("true" | "1") => Ok(Some(true)),
            Some("false" | "0") => Ok(Some(false)),
            Some(_) => Err(format!("`{name}` must be true or false")),
        }
    }

    /// The field as a URL, with the scheme that `use_ssl` asks for unless it has its own.
    pub fn endpoint(&mut self, name: &str) -> Result<Option<String>, String> {
        let is_plain = self.flag("use_ssl")? == Some(false);
        Ok(self.take(name)?.map(|host| match is_plain {
            _ if host.contains("://") => host,
            true => format!("http://{host}"),
            false => format!("https://{host}"),
        }))
    }

    /// The fields that `object_store` takes as they are.
    pub fn options<K: Copy>(&mut self, keys: &[(&str, K)]) -> Result<Vec<(K, String)>, String> {
        let mut options = Vec::new();
        for (name, key) in keys {
            options.extend(self.take(name)?.map(|value| (*key, value)));
        }
        Ok(options)
    }

    /// Fails if any field is unread. Ignoring it could send requests to another host, or with another identity.
    pub fn finish(self, client: Client) -> Result<Client, String> {
        if self.left.is_empty() {
            return Ok(client);
        }
        let names = self.left.keys().join("`, `");
        Err(format!("`{names}` is not supported here; remove it"))
    }
}

fn text(name: &str, value: &Json) -> Result<Option<String>, String> {
    let text = match value {
        Json::Null => return Ok(None),
        Json::String(text) => text.trim().to_owned(),
        Json::Bool(_) | Json::Number(_) => value.to_string(),
        Json::Array(_) | Json::Object(_) => return Err(format!("`{name}` must be text")),
    };
    Ok(Some(text).filter(|text| !text.is_empty()))
}

pub(super) fn on<K>(key: K) -> (K, String) {
    (key, true.to_string())
}

pub(super) fn value_of<K: PartialEq>(options: &[(K, String)], key: K) -> Option<String> {
    let found = options.iter().find(|option| option.0 == key);
    found.map(|option| option.1.clone())
}
