//! Parses data tests: singular ones in SQL files, and generic ones in properties files.

use itertools::Itertools;
use serde_json::Value as Json;

use super::columns::DeclaredTest;
use super::models::PatchLookup;
use super::parser::{NodeParser, ParseOptions, ParsedNodes, warn_of_typos};
use super::properties::{self, Properties};
use super::test_names;
use crate::TableName;
use crate::dbt::project::artifact::macro_id;
use crate::dbt::project::config::Config;
use crate::dbt::project::files::ProjectFile;
use crate::dbt::project::graph::call_text;
use crate::dbt::project::materialization::REFRESH_MODES;
use crate::dbt::project::node::{
    GenericTest, Node, NodeKind, Resource, Severity, StoreFailures, TestNode,
};
use crate::dbt::project::yaml;
use crate::dbt::template::{Dependency, Map, did_you_mean, generic_test};
use crate::error::Result;

/// Configs that may be written among a test's arguments, as well as under `config`.
const SETTINGS: [&str; 14] = [
    "severity",
    "tags",
    "enabled",
    "where",
    "limit",
    "warn_if",
    "error_if",
    "fail_calc",
    "store_failures",
    "store_failures_as",
    "meta",
    "database",
    "schema",
    "alias",
];

const BUILT_IN: [&str; 4] = ["unique", "not_null", "accepted_values", "relationships"];

/// The model, seed, snapshot or source on which generic tests are declared.
pub(super) struct TestSubject<'a> {
    pub(super) file: &'a ProjectFile,
    /// Its part of the tests' generated names.
    pub(super) label: String,
    /// Such as `models.orders`.
    pub(super) file_key: String,
    pub(super) dependency: Dependency,
    /// The tags that its tests inherit.
    pub(super) tags: Vec<String>,
}

/// A parsed item of `data_tests:`.
struct TestCall {
    /// Such as `unique` or `dbt_utils.equality`.
    test: String,
    arguments: Map,
    settings: Map,
    name: Option<String>,
    description: Option<Json>,
}

impl TestCall {
    fn read(attached: &DeclaredTest) -> Result<Self, String> {
        let (test, mut arguments) = match &attached.test {
            Json::String(test) => (test.clone(), Map::new()),
            Json::Object(fields) if fields.contains_key("test_name") => {
                let test = yaml::field(fields, "test_name", yaml::text)?;
                let mut arguments = fields.clone();
                arguments.remove("test_name");
                (test.unwrap_or_default(), arguments)
            }
            Json::Object(fields) if !fields.is_empty() => match fields.keys().exactly_one() {
                Ok(test) => (test.clone(), yaml::field(fields, test, yaml::mapping)?),
                Err(keys) => {
                    return Err(format!(
                        "`{}` stand side by side in one test; indent its arguments further than its name",
                        keys.format("`, `")
                    ));
                }
            },
            other => {
                return Err(format!(
                    "a test is a name, or a name with arguments, not {other}"
                ));
            }
        };
        if let Some(column) = &attached.column {
            arguments.insert("column_name".to_owned(), column.as_str().into());
        }
        let nested = yaml::field(&arguments, "arguments", yaml::mapping)?;
        arguments.remove("arguments");
        arguments.extend(nested);
        if arguments.contains_key("model") {
            return Err(format!(
                "`{test}` is given `model`, which is always the entry that it stands under"
            ));
        }
        let mut settings = yaml::field(&arguments, "config", yaml::mapping)?;
        arguments.remove("config");
        for key in SETTINGS {
            if let Some(value) = arguments.remove(key).filter(|value| !value.is_null())
                && settings.insert(key.to_owned(), value).is_some()
            {
                return Err(format!(
                    "`{test}` has `{key}` both under `config` and beside it; keep one"
                ));
            }
        }
        settings.retain(|_, value| !value.is_null());
        Ok(Self {
            name: yaml::text(arguments.remove("name").as_ref())
                .map_err(|cause| format!("`name` {cause}"))?,
            description: arguments.remove("description"),
            test: test.trim().to_owned(),
            arguments,
            settings,
        })
    }
}

impl NodeParser<'_> {
    pub(super) fn singular_tests(
        &self,
        described: PatchLookup,
        found: &mut ParsedNodes,
    ) -> Result<()> {
        for file in &self.package.tests {
            if !file.is_sql() || file.is_in("generic") || file.is_in("fixtures") {
                continue;
            }
            let mut node = self.node(Resource::Test, file, &[&file.stem]);
            node.code = file.read()?;
            if let Some(described) = described(Resource::Test, &file.stem) {
                described.apply_to(&mut node);
            }
            self.data_test(node, None, ParseOptions::default(), found)?;
        }
        Ok(())
    }

    /// Adds the generic tests of models, seeds and snapshots.
    pub(super) fn described_tests(
        &self,
        properties: &Properties,
        found: &mut ParsedNodes,
    ) -> Result<()> {
        for ((resource, _), described) in &properties.described {
            if described.tests.is_empty() || !resource.is_refable() {
                continue;
            }
            let (name, version) = (&described.entry.name, described.version.as_ref());
            let subject = TestSubject {
                file: described.entry.file,
                label: version.map_or_else(|| name.clone(), |it| format!("{name}_v{}", it.this)),
                file_key: format!("{}s.{name}", resource.name()),
                dependency: Dependency::model(name, version.map(|it| it.this.as_str())),
                tags: Vec::new(),
            };
            self.generic_tests(&subject, &described.tests, found)?;
        }
        Ok(())
    }

    pub(super) fn generic_tests(
        &self,
        subject: &TestSubject,
        tests: &[DeclaredTest],
        found: &mut ParsedNodes,
    ) -> Result<()> {
        tests
            .iter()
            .try_for_each(|test| self.generic_test(subject, test, found))
    }

    fn generic_test(
        &self,
        subject: &TestSubject,
        attached: &DeclaredTest,
        found: &mut ParsedNodes,
    ) -> Result<()> {
        let fail = |cause: String| {
            let column = attached.column.as_deref().unwrap_or_default();
            let trail = [subject.dependency.name(), column.trim_matches('"')];
            self.fail(&subject.file.path, &trail, cause)
        };
        let mut call = TestCall::read(attached).map_err(fail)?;
        let (templates, scope) = (self.naming.templates, self.scope);
        let mut settings = Config::render(&call.settings, templates, scope).map_err(fail)?;
        let (namespace, test) = match call.test.split_once('.') {
            Some((namespace, test)) => (Some(namespace), test),
            None => (None, call.test.as_str()),
        };
        let model = format!(
            "{{{{ get_where_subquery({}) }}}}",
            call_text(&subject.dependency)
        );
        call.arguments.insert("model".to_owned(), model.into());
        let (name, short_name) = match &call.name {
            Some(name) => (name.clone(), name.clone()),
            None => {
                let of_source = matches!(subject.dependency, Dependency::Source { .. });
                let parts = [
                    namespace,
                    of_source.then_some("source"),
                    Some(test),
                    Some(subject.label.as_str()),
                ];
                test_names::names(&parts.into_iter().flatten().join("_"), &call.arguments)
            }
        };
        if short_name != name {
            settings
                .entry("alias")
                .or_insert(short_name.as_str().into());
        }

        let mut node = self.node(Resource::Test, subject.file, &[&name]);
        let hash = test_names::hash(&name, namespace, test, &call.arguments);
        node.unique_id = format!("{}.{hash}", node.unique_id);
        node.relative_path = format!("{}.sql", short_name.replace(['/', '\\'], "_"));
        node.tags = (subject.tags.iter().chain(&attached.tags).sorted().cloned()).collect();
        if let Some(description) = call.description {
            let description = templates
                .render_value(&description, scope)
                .unwrap_or(description);
            node.description =
                properties::description(&Map::from_iter([("description".to_owned(), description)]));
        }
        node.code = generic_test(&call.test, &call.arguments);
        let prefix = namespace.map(|it| format!("{it}.")).unwrap_or_default();
        let defined = (templates.macros()).find(&node.package, &format!("{prefix}test_{test}"));
        node.written.macros.extend(defined.map(macro_id));
        let finish = ParseOptions {
            settings: Some(&settings),
            // The two most common tests are not rendered while parsing, which saves time.
            skips_render: defined
                .is_none_or(|it| it.package == "dbt" && matches!(test, "unique" | "not_null")),
            version: None,
        };
        let fault = (defined.is_none()).then(|| fail(self.unknown_test(&call.test)).to_string());
        let generic = GenericTest {
            name: test.to_owned(),
            namespace: namespace.map(str::to_owned),
            column: attached.column.clone(),
            kwargs: call.arguments,
            settings: settings.clone(),
            file_key: subject.file_key.clone(),
            subject: subject.dependency.clone(),
        };
        if let Some(node) = self.data_test(node, Some(generic), finish, found)? {
            if !node.dependencies.contains(&subject.dependency) {
                node.dependencies.push(subject.dependency.clone());
            }
            node.fault = fault.or(node.fault.take());
        }
        Ok(())
    }

    fn unknown_test(&self, test: &str) -> String {
        let names: Vec<String> = (self.naming.templates.macros().iter())
            .filter_map(|own| {
                let name = own.name.strip_prefix("test_")?;
                Some(match own.package == self.package.name {
                    true => name.to_owned(),
                    false => format!("{}.{name}", own.package),
                })
            })
            .collect();
        let elsewhere = names
            .iter()
            .find(|name| name.ends_with(&format!(".{test}")));
        let hint = match elsewhere {
            Some(name) => format!("; did you mean `{name}`?"),
            None => did_you_mean(test, names.iter().map(String::as_str).chain(BUILT_IN)),
        };
        format!("`{test}` is not a generic test of dbt, the project or an installed package{hint}")
    }

    /// Adds the test to `found` and returns it, unless it is disabled.
    fn data_test<'f>(
        &self,
        mut node: Node,
        generic: Option<GenericTest>,
        finish: ParseOptions,
        found: &'f mut ParsedNodes,
    ) -> Result<Option<&'f mut Node>> {
        node.config.set_default("schema", "dbt_test__audit");
        let Some(table) = self.parse(&mut node, finish, found)? else {
            return Ok(None);
        };
        warn_of_typos(&mut node, &SETTINGS);
        let mut test = plain_test(table, generic);
        if let (Err(cause), None) = (read_settings(&node.config, &mut test), &node.fault) {
            node.fault = Some(self.fail_node(&node, cause).to_string());
        }
        node.kind = NodeKind::Test(test);
        found.nodes.push(node);
        Ok(found.nodes.last_mut())
    }
}

fn plain_test(table: TableName, generic: Option<GenericTest>) -> TestNode {
    TestNode {
        table,
        severity: Severity::Error,
        warn_if: "!= 0".to_owned(),
        error_if: "!= 0".to_owned(),
        fail_calc: "count(*)".to_owned(),
        limit: None,
        store_failures: None,
        refresh_mode: Default::default(),
        generic,
    }
}

fn read_settings(config: &Config, test: &mut TestNode) -> Result<(), String> {
    let severities = [("error", Severity::Error), ("warn", Severity::Warn)];
    test.severity = config
        .choice("severity", &severities)?
        .unwrap_or(test.severity);
    for (key, setting) in [
        ("warn_if", &mut test.warn_if),
        ("error_if", &mut test.error_if),
        ("fail_calc", &mut test.fail_calc),
    ] {
        if let Some(text) = config.text(key)? {
            *setting = text;
        }
    }
    if let Some(text) = config.text("limit")? {
        let limit = text.parse();
        test.limit =
            Some(limit.map_err(|_| format!("`limit` must be a whole number, not `{text}`"))?);
    }
    let kinds = [
        ("table", StoreFailures::Table),
        ("view", StoreFailures::View),
        ("ephemeral", StoreFailures::No),
    ];
    let by_flag = config.flag("store_failures")?.map(|stores| match stores {
        true => StoreFailures::Table,
        false => StoreFailures::No,
    });
    test.store_failures = config.choice("store_failures_as", &kinds)?.or(by_flag);
    test.refresh_mode = (config.choice("refresh_mode", &REFRESH_MODES)?).unwrap_or_default();
    Ok(())
}
