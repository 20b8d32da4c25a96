//! `unit_tests:`, with their fixtures read and their inputs found in the graph.

use itertools::Itertools;
use serde_json::{Value as Json, json};

use super::parser::{NodeParser, ParsedNodes};
use super::properties::{self, YamlEntry};
use crate::dbt::project::graph::Graph;
use crate::dbt::project::node::{Fixture, Given, Node, NodeId, NodeKind, Resource, UnitTestNode};
use crate::dbt::project::{files, yaml};
use crate::dbt::template::{Dependency, Map, Overrides, did_you_mean};
use crate::error::Result;

impl NodeParser<'_> {
    /// Adds one unit test node for each tested version of the model.
    pub(super) fn unit_test(
        &self,
        entry: &YamlEntry,
        graph: &Graph,
        found: &mut ParsedNodes,
    ) -> Result<()> {
        let YamlEntry { file, name, fields } = entry;
        let fail = |cause: String| self.fail_entry(file, "unit test", name, cause);
        let model = yaml::field(fields, "model", yaml::text).map_err(fail)?;
        let model = model
            .ok_or_else(|| fail("it needs `model`, the name of the model to test".to_owned()))?;
        let settings = properties::settings(fields).map_err(fail)?;
        for id in self.tested_models(&model, fields, graph).map_err(fail)? {
            let mut node = self.node(Resource::UnitTest, file, &[&model, name]);
            let version = graph.nodes[id].version();
            let suffix = version
                .map(|it| format!("_v{}", it.this))
                .unwrap_or_default();
            node.unique_id = format!("unit_test.{}.{model}.{name}{suffix}", node.package);
            node.description = properties::description(fields);
            node.config.apply(&settings);
            if !self.finish_config(&mut node, found)? {
                continue;
            }
            let mut test = UnitTestNode {
                model: id,
                given: Vec::new(),
                expect: Fixture::Rows(Vec::new()),
                overrides: Overrides::default(),
            };
            match self.read_unit_test(&node, fields, graph, &mut test) {
                Ok(written) => node.written.entry = written,
                Err(cause) => node.fault = Some(fail(cause).to_string()),
            }
            node.kind = NodeKind::UnitTest(test);
            found.nodes.push(node);
        }
        Ok(())
    }

    /// The versions of the model to test. Empty if the model is disabled.
    fn tested_models(
        &self,
        name: &str,
        fields: &Map,
        graph: &Graph,
    ) -> Result<Vec<NodeId>, String> {
        let is_own =
            |node: &Node| node.resource == Resource::Model && node.package == self.package.name;
        let mut models = graph.versions_of(name).to_vec();
        models.retain(|id| is_own(&graph.nodes[*id]));
        if models.is_empty() {
            if graph.disabled_as(&Dependency::model(name, None)).is_some() {
                return Ok(models);
            }
            let names = graph.nodes.iter().filter(|node| is_own(node));
            let hint = did_you_mean(name, names.map(|node| node.name.as_str()));
            return Err(format!("`{name}` is not a model of this project{hint}"));
        }
        let versions = yaml::field(fields, "versions", yaml::mapping)?;
        let include = yaml::field(&versions, "include", yaml::texts)?;
        let exclude = yaml::field(&versions, "exclude", yaml::texts)?;
        models.retain(|id| match graph.nodes[*id].version() {
            Some(it) => {
                (include.is_empty() || include.contains(&it.this)) && !exclude.contains(&it.this)
            }
            None => include.is_empty(),
        });
        match models.is_empty() {
            true => Err(format!("`versions` leaves no version of `{name}` to test")),
            false => Ok(models),
        }
    }

    /// Fills in `test`, and gives its fixtures as the manifest lists them.
    fn read_unit_test(
        &self,
        node: &Node,
        fields: &Map,
        graph: &Graph,
        test: &mut UnitTestNode,
    ) -> Result<Map, String> {
        let shape =
            "`given` must be a list of entries that each start with `- input: ref('model')`";
        let listed = fields.get("given").filter(|given| !given.is_null());
        let listed = listed
            .map(|given| given.as_array().ok_or(shape))
            .transpose()?;
        let mut written_inputs = Vec::new();
        for given in listed.into_iter().flatten() {
            let given = given.as_object().ok_or(shape)?;
            let text = yaml::field(given, "input", yaml::text)?.ok_or(shape)?;
            let input = match text.trim() {
                "this" => test.model,
                call => graph.resolve(&self.reference(node, call)?, &node.package)?,
            };
            let (rows, mut written) = (self.fixture(given, Some(&graph.nodes[input])))
                .map_err(|cause| format!("the input `{text}`: {cause}"))?;
            written.insert("input".to_owned(), text.into());
            written_inputs.push(written);
            test.given.push(Given { input, rows });
        }
        let expect = fields.get("expect").and_then(Json::as_object);
        let expect = expect.ok_or("`expect` must give the model's `rows`, or a `fixture`")?;
        let (expect, written_expect) =
            (self.fixture(expect, None)).map_err(|cause| format!("in `expect`: {cause}"))?;
        test.expect = expect;
        let overrides = yaml::field(fields, "overrides", yaml::mapping)?;
        let part = |key| yaml::field(&overrides, key, yaml::mapping);
        test.overrides = Overrides {
            macros: part("macros")?,
            vars: part("vars")?,
            env_vars: part("env_vars")?,
        };
        check_incremental(&graph.nodes[test.model], test)?;
        let Overrides {
            macros,
            vars,
            env_vars,
        } = &test.overrides;
        let overrides = (!overrides.is_empty())
            .then(|| json!({"macros": macros, "vars": vars, "env_vars": env_vars}));
        Ok(Map::from_iter([
            ("given".to_owned(), json!(written_inputs)),
            ("expect".to_owned(), json!(written_expect)),
            ("overrides".to_owned(), json!(overrides)),
        ]))
    }

    /// The rows of an input or of `expect`, and their entry in the manifest.
    fn fixture(&self, fields: &Map, input: Option<&Node>) -> Result<(Fixture, Map), String> {
        let format = yaml::field(fields, "format", yaml::text)?;
        let format = format.as_deref().unwrap_or("dict");
        let name = yaml::field(fields, "fixture", yaml::text)?;
        let rows = fields.get("rows").unwrap_or(&Json::Null);
        let fixture = match (format, &name, rows, input.map(|node| (node, &node.kind))) {
            ("csv", Some(name), ..) => csv_rows(&self.fixture_file(name, format)?, b',')?,
            ("sql", Some(name), ..) => Fixture::Sql(self.fixture_file(name, format)?),
            ("csv", None, Json::String(text), _) => csv_rows(text, b',')?,
            ("sql", None, Json::String(text), _) => Fixture::Sql(text.clone()),
            ("csv" | "sql", ..) => {
                return Err(format!(
                    "the format {format} needs `rows` as text, or a `fixture`"
                ));
            }
            ("dict", None, Json::Array(rows), _) => {
                let rows: Option<Vec<Map>> =
                    rows.iter().map(|row| row.as_object().cloned()).collect();
                Fixture::Rows(rows.ok_or("each of `rows` must be a mapping such as {id: 1}")?)
            }
            ("dict", None, Json::Null, Some((node, NodeKind::Seed(seed)))) => {
                let text =
                    files::read_text(&seed.file, &node.path).map_err(|error| error.to_string())?;
                let delimiter = seed.delimiter.as_ref().and_then(|text| text.bytes().next());
                csv_rows(&text, delimiter.unwrap_or(b','))?
            }
            ("dict", ..) => {
                return Err(
                    "`rows` must be a list; for text or a `fixture`, set `format` to csv or sql"
                        .to_owned(),
                );
            }
            _ => {
                return Err(format!(
                    "`format` cannot be `{format}`; the choices are dict, csv, sql"
                ));
            }
        };
        let rows = match &fixture {
            Fixture::Rows(rows) => json!(rows),
            Fixture::Sql(sql) => json!(sql),
        };
        let written = [
            ("rows", rows),
            ("format", json!(format)),
            ("fixture", json!(name)),
        ];
        let written = written.map(|(key, value)| (key.to_owned(), value));
        Ok((fixture, Map::from_iter(written)))
    }

    fn fixture_file(&self, name: &str, extension: &str) -> Result<String, String> {
        let files = self.package.tests.iter();
        let mut files = files.filter(|file| file.is_in("fixtures") && file.extension == extension);
        let names = files.clone().map(|file| file.stem.as_str());
        match files.find(|file| file.stem == name) {
            Some(file) => file.read().map_err(|error| error.to_string()),
            None => Err(format!(
                "there is no {name}.{extension} in a `fixtures` folder under the test paths{}",
                did_you_mean(name, names)
            )),
        }
    }
}

/// A unit test of a model that calls `is_incremental()` must override it.
fn check_incremental(model: &Node, test: &UnitTestNode) -> Result<(), String> {
    if !crate::dbt::project::artifact::calls(&model.code).any(|call| call == "is_incremental") {
        return Ok(());
    }
    let has_this = test.given.iter().any(|given| given.input == test.model);
    match test.overrides.macros.get("is_incremental") {
        Some(Json::Bool(true)) if !has_this => Err(
            "`is_incremental` is true, so the stored rows must be given too: add `- input: this` with its `rows`".to_owned(),
        ),
        Some(Json::Bool(_)) => Ok(()),
        _ => Err(format!(
            "{} calls is_incremental(), so set it to true or false under `overrides: {{macros: {{is_incremental: ...}}}}`",
            model.name
        )),
    }
}

fn csv_rows(text: &str, delimiter: u8) -> Result<Fixture, String> {
    let mut reader = (csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .flexible(true))
    .trim(csv::Trim::Headers)
    .from_reader(text.trim_start().as_bytes());
    let header = reader.headers().map_err(|error| error.to_string())?.clone();
    let mut rows = Vec::new();
    for record in reader.records() {
        let record = record.map_err(|error| error.to_string())?;
        if record.len() > header.len() {
            return Err(format!(
                "the row `{}` has more cells than the header; put quotes around a value with a comma",
                record.iter().join(",")
            ));
        }
        let cell = |index| record.get(index).filter(|cell| !cell.is_empty());
        let cells = header.iter().enumerate();
        rows.push(
            cells
                .map(|(index, name)| (name.to_owned(), json!(cell(index))))
                .collect(),
        );
    }
    Ok(Fixture::Rows(rows))
}
