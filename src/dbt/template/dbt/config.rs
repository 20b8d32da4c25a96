//! `config` and `model`: the node's settings and description.

use std::sync::Arc;

use serde_json::Value as Json;

use crate::dbt::template::python::datetime::Moment;
use crate::dbt::template::python::{
    Args, Entries, Interpreter, Object, Operator, Result, Value, fail, update,
};
use crate::dbt::template::{Host, ModelScope};
use crate::strategy::Batch;

pub(super) struct ConfigObject {
    host: Arc<dyn Host>,
    is_parsing: bool,
}

impl ConfigObject {
    pub(super) fn new(model: &ModelScope) -> Self {
        Self {
            host: Arc::clone(&model.host),
            is_parsing: !model.execute,
        }
    }

    fn get(&self, key: &str) -> Option<Value> {
        let set = self.host.setting(key).or_else(|| match key {
            // These have a default in every node's config.
            "materialized" | "enabled" | "meta" | "tags" | "on_schema_change" | "contract"
            | "grants" | "persist_docs" | "column_types" | "quoting" | "severity" => {
                self.host.model().get("config")?.get(key).cloned()
            }
            _ => None,
        });
        set.as_ref().map(Value::from).or_else(|| match key {
            "meta" => Some(Value::Dict(Arc::default())),
            "tags" => Some(Vec::new().into()),
            _ => None,
        })
    }

    fn configure(&self, args: Args) -> Result<Value> {
        if !self.is_parsing {
            return Ok("".into());
        }
        if args
            .positional
            .iter()
            .any(|it| !matches!(it, Value::Dict(_)))
        {
            return fail("config() takes named settings, as in config(materialized='table')");
        }
        let (given, mut settings) = (Entries::default(), serde_json::Map::new());
        update(&given, args)?;
        for (key, value) in given.pairs() {
            // `unique_key=id`, with the quotes forgotten, must not mean "no key".
            let value = value.to_json().map_err(|mut fault| {
                fault.message = format!(
                    "config() gives `{key}` an undefined name; text needs quotes ({})",
                    fault.message
                );
                fault
            })?;
            settings.insert(key.to_string(), value);
        }
        self.host.configure(settings);
        Ok("".into())
    }
}

impl Object for ConfigObject {
    fn type_name(&self) -> &'static str {
        "the config"
    }

    fn item(&self, key: &Value) -> Option<Value> {
        self.get(key.as_str()?)
    }

    fn is_mapping(&self) -> bool {
        true
    }

    fn is_callable(&self) -> bool {
        true
    }

    fn call(&self, _: &mut dyn Interpreter, args: Args) -> Result<Value> {
        self.configure(args)
    }

    fn methods(&self) -> &'static str {
        "get require meta_get meta_require set persist_relation_docs persist_column_docs"
    }

    fn call_method(&self, _: &mut dyn Interpreter, method: &str, mut args: Args) -> Result<Value> {
        if method.starts_with("persist") {
            return Ok(false.into());
        }
        args.take("validator");
        let [name, default, _] = args.bind(["name", "default", "validator"])?;
        let name = name.text()?;
        let found = match method {
            "set" => return self.configure(Args::of([Value::dict([(name, default.or_none())])])),
            "get" | "require" => self.get(name),
            _ => self.get("meta").and_then(|meta| meta.item(&name.into())),
        };
        match found {
            Some(value) => Ok(value),
            None if method.ends_with("get") => Ok(default.or_none()),
            // A later call of config() may still set it.
            None if self.is_parsing => Ok("".into()),
            None => fail(format!(
                "this node needs the setting `{name}`; add it to its config"
            )),
        }
    }
}

pub(super) fn model(scope: &ModelScope) -> Value {
    let node = scope.host.model();
    let known = node.as_object().into_iter().flatten();
    let known = known.map(|(key, value)| (key.as_str(), Value::from(value)));
    let batch = match &scope.batch {
        Some(batch) => self::batch(batch),
        None if scope.has_batches => Value::object(NoBatchYet),
        None => Value::None,
    };
    let place = scope.this.iter().flat_map(|this| {
        [
            ("database", &this.database),
            ("schema", &this.schema),
            ("alias", &this.identifier),
        ]
    });
    // While parsing, the config is still changing, so use a live view of it.
    let is_settled = scope.execute && node.get("config").is_some_and(Json::is_object);
    let config = (!is_settled).then(|| ("config", Value::object(ConfigObject::new(scope))));
    Value::dict(
        (place.map(|(key, part)| (key, Value::from(part.as_str()))))
            .chain(known)
            .chain(config)
            .chain([("batch", batch)]),
    )
}

fn batch(batch: &Batch) -> Value {
    Value::dict([
        ("id", Value::from(batch.id())),
        (
            "event_time_start",
            Value::object(Moment::from(batch.start())),
        ),
        ("event_time_end", Value::object(Moment::from(batch.end()))),
    ])
}

/// `model.batch` outside a batch. It is false, and as in dbt any attribute or call on it succeeds, so that a microbatch
/// model can use it without a check.
struct NoBatchYet;

impl Object for NoBatchYet {
    fn type_name(&self) -> &'static str {
        "a batch that has not begun"
    }

    fn text(&self) -> String {
        String::new()
    }

    fn is_true(&self) -> bool {
        false
    }

    fn attribute(&self, _: &str) -> Option<Value> {
        Some(Value::object(Self))
    }

    fn call(&self, _: &mut dyn Interpreter, _: Args) -> Result<Value> {
        Ok(Value::object(Self))
    }

    fn operate(&self, _: Operator, _: &Value) -> Option<Result<Value>> {
        Some(Ok(Value::object(Self)))
    }
}
