//! Refuses a node that dbt would build with a custom materialization, or with an overridden internal macro.
//!
//! dbt builds nodes with macros, any of which a project may override. Our engine replaces those macros, so an override
//! that could change rows or test results must not be silently ignored. One that dbt would not call for the node is
//! fine. Overrides of strategy macros, and of macros that templates call, are supported elsewhere.

use super::node::{Node, Resource};
use super::profile::Target;
use super::{Manifest, yaml};
use crate::dbt::template::{Macros, Map};
use crate::error::{Error, Result};

// Each list holds dbt's macros for one task. A `*` marks a dispatched macro, which `default__<name>` and
// `<adapter>__<name>` override too.
const TABLE: &str = "create_table_as*";
const TABLE_ELSEWHERE: &str = "get_create_table_as_sql*";
const VIEW: &str = "get_create_view_as_sql* create_view_as*";
const MATERIALIZED_VIEW: &str = "get_create_materialized_view_as_sql* refresh_materialized_view*";
const EXTERNAL: &str = "external_location render_write_options write_to_file external_read_format \
    external_read_function external_sentinel_filter";
const INCREMENTAL: &str = "should_full_refresh get_columns_in_relation* \
    incremental_validate_on_schema_change process_schema_changes*";
const MERGE: &str = "duckdb__merge_join_clause";
const SCHEMA_CHANGE: &str = "check_for_schema_changes* diff_columns diff_column_data_types* \
    sync_column_schemas* alter_relation_add_remove_columns* alter_column_type*";
const CONTRACT: &str = "get_assert_columns_equivalent* assert_columns_equivalent \
    get_table_columns_and_constraints* table_columns_and_constraints get_select_subquery*";
const SNAPSHOT: &str = "strategy_dispatch build_snapshot_table* build_snapshot_staging_table \
    snapshot_staging_table* snapshot_merge_sql* snapshot_hash_arguments* get_snapshot_table_column_names \
    get_dbt_valid_to_current unique_key_fields unique_key_join_on unique_key_is_null \
    unique_key_is_not_null get_columns_in_relation* create_columns*";
const SNAPSHOT_BY_TIME: &str = "snapshot_timestamp_strategy";
const SNAPSHOT_BY_CHECK: &str = "snapshot_check_strategy snapshot_check_all_get_existing_columns";
const SNAPSHOT_CLOCK: &str = "snapshot_get_time* current_timestamp*";
const SEED: &str = "create_csv_table* reset_csv_table* load_csv_rows* get_seed_column_quoted_csv \
    duckdb__seed_column_type truncate_relation*";
const TEST: &str = "get_test_sql* get_limit_subquery_sql get_limit_sql* should_store_failures";
const STORED_FAILURES: &str = "get_create_sql* get_create_table_as_sql* create_table_as*";
const UNIT_TEST: &str = "get_unit_test_sql* get_fixture_sql get_expected_sql format_row";
const FRESHNESS: &str = "collect_freshness*";
const FRESHNESS_BY_QUERY: &str = "collect_freshness_custom_sql*";
const HOOKS: &str = "run_hooks";
const ANY: &str = "statement";

/// The materializations that dbt has for every adapter, and those that dbt-duckdb defines.
const OF_DBT: &str = "view table incremental materialized_view snapshot seed test unit";
const OF_DUCKDB: &str = "view table incremental external table_function";

/// Finds the user's overrides of dbt's own macros and materializations.
pub(super) struct Replacements<'a> {
    pub(super) macros: &'a Macros,
    pub(super) project: &'a str,
    pub(super) target: &'a Target,
    /// `flags:` in `dbt_project.yml`.
    pub(super) flags: &'a Map,
}

impl Replacements<'_> {
    /// The reason to refuse `node`, if there is one.
    pub(super) fn refusal(&self, node: &Node) -> Option<String> {
        let materialized = node.config.text("materialized").ok().flatten();
        let name = match node.resource {
            Resource::Model => materialized.as_deref().unwrap_or("view"),
            Resource::Snapshot | Resource::Seed | Resource::Test => {
                materialized.as_deref().unwrap_or(node.resource.name())
            }
            Resource::UnitTest => "unit",
            _ => return None,
        };
        if name == "ephemeral" {
            return None;
        }
        (self.materialization(name)).or_else(|| self.among(node, &self.macros_of(node, name)))
    }

    /// The dispatch prefixes: the target's adapter, its parent adapter if any, and `default`.
    fn prefixes(&self) -> Vec<&str> {
        let adapter = self.target.adapter_type();
        let parent = match adapter {
            "redshift" => Some("postgres"),
            "databricks" => Some("spark"),
            _ => None,
        };
        [adapter]
            .into_iter()
            .chain(parent)
            .chain(["default"])
            .collect()
    }

    /// The refusal, if dbt would pick a user's materialization. It prefers the most specific adapter, and then the
    /// project over a package over its own.
    fn materialization(&self, name: &str) -> Option<String> {
        let has = |names: &str| names.split(' ').any(|it| it == name);
        let is_of_adapter = self.target.adapter.as_deref() == Some("duckdb") && has(OF_DUCKDB);
        let is_built_in = has(OF_DBT) || self.target.adapter_type() == "duckdb" && has(OF_DUCKDB);
        let flag = "require_explicit_package_overrides_for_builtin_materializations";
        let packages_may = !is_built_in || yaml::flag(self.flags.get(flag)) == Ok(Some(false));
        let prefixes = self.prefixes();
        let (_, own) = (self.macros.materializations().iter())
            .filter(|it| it.name == name && (packages_may || it.package == self.project))
            .filter(|it| !(is_of_adapter && it.adapter == "default"))
            .filter_map(|it| {
                Some((
                    prefixes.iter().position(|prefix| *prefix == it.adapter)?,
                    it,
                ))
            })
            .min_by_key(|(rank, it)| (*rank, it.package != self.project))?;
        let way_out = match is_built_in {
            true => "remove it to use the built-in one",
            false => "a strategy macro or hooks may do the same",
        };
        Some(format!(
            "{} defines the materialization `{name}`, and custom materializations are not supported; {way_out}",
            own.path
        ))
    }

    /// The macros through which dbt's materialization `name` builds `node`.
    fn macros_of(&self, node: &Node, name: &str) -> Vec<&'static str> {
        let config = &node.config;
        let is = |key: &str, value: &str| {
            let text = config.text(key).ok().flatten();
            text.is_some_and(|text| text.eq_ignore_ascii_case(value))
        };
        let is_changed_from = |key: &str, default: &str| config.is_set(key) && !is(key, default);
        let (is_snapshot, by_check) = (name == "snapshot", is("strategy", "check"));
        let is_table = matches!(name, "table" | "incremental" | "external" | "snapshot");
        let reads_clock = by_check && !config.is_set("updated_at")
            || is_changed_from("hard_deletes", "ignore")
            || config.flag("invalidate_hard_deletes") == Ok(Some(true));
        let is_incremental = name == "incremental";
        let lists = [
            (true, ANY),
            (is_table, TABLE),
            (
                is_table && self.target.adapter_type() != "duckdb",
                TABLE_ELSEWHERE,
            ),
            (name == "view", VIEW),
            (name == "materialized_view", MATERIALIZED_VIEW),
            (name == "external", EXTERNAL),
            (is_incremental, INCREMENTAL),
            (is_incremental && is("incremental_strategy", "merge"), MERGE),
            (
                is_incremental && is_changed_from("on_schema_change", "ignore"),
                SCHEMA_CHANGE,
            ),
            (
                node.model().is_some_and(|it| it.contract_enforced),
                CONTRACT,
            ),
            (is_snapshot, SNAPSHOT),
            (is_snapshot && !by_check, SNAPSHOT_BY_TIME),
            (is_snapshot && by_check, SNAPSHOT_BY_CHECK),
            (is_snapshot && reads_clock, SNAPSHOT_CLOCK),
            (name == "seed", SEED),
            (name == "test", TEST),
            (name == "unit", UNIT_TEST),
            (
                config.is_set("pre_hook") || config.is_set("post_hook"),
                HOOKS,
            ),
        ];
        let used = lists.into_iter().filter(|(is_used, _)| *is_used);
        used.map(|(_, list)| list).collect()
    }

    /// The refusal for the first macro in `lists` that is overridden for `node`.
    fn among(&self, node: &Node, lists: &[&str]) -> Option<String> {
        // A fast path for projects without macros.
        self.macros.iter().next()?;
        let prefixes = self.prefixes();
        let mut names = lists.iter().flat_map(|list| list.split_whitespace());
        names.find_map(|name| {
            let (name, prefixes) = match name.strip_suffix('*') {
                Some(name) => (name, prefixes.as_slice()),
                None => (name, &[][..]),
            };
            let own = self.macros.overriding(&node.package, name, prefixes)?;
            Some(format!(
                "the macro `{}` in {} replaces dbt's `{name}`, which cannot be replaced here, and ignoring it could give other results; \
                 remove or rename it, and put what it does into the SQL or a hook",
                own.name, own.path
            ))
        })
    }
}

impl Manifest {
    /// Fails if dbt would store the failures of `test` through a macro of the user's own.
    pub(crate) fn check_storing_failures(&self, test: &Node) -> Result<()> {
        self.check_overrides(test, STORED_FAILURES)
    }

    /// Fails if dbt would find the age of `source` through a macro of the user's own.
    pub(crate) fn check_collecting_freshness(&self, source: &Node) -> Result<()> {
        let by_query = (source.source()).is_some_and(|it| it.freshness.loaded_at_query.is_some());
        self.check_overrides(
            source,
            if by_query {
                FRESHNESS_BY_QUERY
            } else {
                FRESHNESS
            },
        )
    }

    fn check_overrides(&self, node: &Node, list: &str) -> Result<()> {
        let replacements = Replacements {
            macros: self.templates.macros(),
            project: &self.name,
            target: &self.target,
            flags: &self.flags,
        };
        (replacements.among(node, &[list])).map_or(Ok(()), |cause| Err(Error::Config(cause)))
    }
}
