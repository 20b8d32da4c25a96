//! Which config keys of a model or snapshot are implemented, refused or safely ignored.

use super::config::Config;
use super::node::Resource;
use crate::dbt::template::{did_you_mean, nearest};

const IMPLEMENTED: &str = "materialized enabled alias schema database tags full_refresh \
    incremental_strategy unique_key predicates incremental_predicates merge_update_columns \
    merge_exclude_columns merge_update_condition keep_latest_by null_keys outside_predicates \
    partition_by partitioned_by partitions cluster_by sorted_by sort_by cluster_method key_index deletion_vectors \
    on_schema_change contract project dataset catalog event_time begin batch_size lookback \
    concurrent_batches batch_timezone pre_hook post_hook sql_header merge_clauses \
    merge_insert_condition merge_update_set_expressions merge_on_using_columns publish audit audit_ignore \
    refresh_mode";

/// Implemented for snapshots, and unknown to models.
const SNAPSHOT: &str = "strategy updated_at check_cols hard_deletes invalidate_hard_deletes \
    dbt_valid_to_current snapshot_meta_column_names target_schema target_database";

/// Not implemented, and ignoring them could change the rows of any model.
const REFUSED: &str = "plugin glue_register";

/// Likewise, for an incremental model.
const REFUSED_IF_INCREMENTAL: &str = "overwrite_columns matched_condition \
    not_matched_condition not_matched_by_source_action not_matched_by_source_condition \
    skip_matched_step skip_not_matched_step merge_with_schema_evolution source_alias target_alias \
    partition_expiration_days";

/// Keys for documentation, access or a warehouse's tuning, and those that only an `external` model reads.
const HARMLESS: &str = "meta docs description persist_docs grants copy_grants group access quoting \
    column_types quote_columns freshness \
    static_analysis on_configuration_change merge_returning_columns indexes unlogged sort dist \
    sort_type bind backup transient secure query_tag snowflake_warehouse automatic_clustering \
    tmp_relation_type labels hours_to_expiration kms_key_name require_partition_filter \
    grant_access_to file_format table_format location location_root format options clustered_by \
    buckets tblproperties liquid_clustered_by zorder databricks_compute retries delimiter \
    parquet_read_options csv_read_options json_read_options partition_columns";

/// Common wrong names for a key, which are too different from it for "did you mean" to find.
const SYNONYMS: [(&str, &str); 4] = [
    ("materialization", "materialized"),
    ("materialisation", "materialized"),
    ("strategy", "incremental_strategy"),
    ("incremental_predicate", "incremental_predicates"),
];

fn words(list: &'static str) -> impl Iterator<Item = &'static str> {
    list.split(' ')
}

fn significant(resource: Resource) -> impl Iterator<Item = &'static str> {
    [IMPLEMENTED, REFUSED, REFUSED_IF_INCREMENTAL]
        .into_iter()
        .chain((resource == Resource::Snapshot).then_some(SNAPSHOT))
        .flat_map(words)
}

/// Whether `key` is a config that decides what a model or snapshot builds.
pub(super) fn is_significant(key: &str, resource: Resource) -> bool {
    significant(resource).any(|known| known == key)
}

/// Fails on unsupported or misspelt keys, and warns of unknown ones. A custom strategy macro may read any key, so with
/// `has_own_strategy` unknown keys are accepted.
pub(super) fn check(
    config: &Config,
    resource: Resource,
    incremental: bool,
    has_own_strategy: bool,
    warnings: &mut Vec<String>,
) -> Result<(), String> {
    let incremental = incremental && !has_own_strategy;
    let mut refused = words(REFUSED).chain(words(REFUSED_IF_INCREMENTAL).filter(|_| incremental));
    if let Some(key) = refused.find(|key| config.is_set(key)) {
        return Err(format!(
            "`{key}` is not supported, and ignoring it could give other rows; remove it, or leave the model out with --exclude"
        ));
    }
    if has_own_strategy {
        return Ok(());
    }
    for (key, value) in config.entries() {
        // An empty folder entry in `dbt_project.yml` parses as a setting that is null.
        if value.is_null()
            || is_significant(key, resource)
            || words(HARMLESS).any(|known| known == key)
        {
            continue;
        }
        let synonym = SYNONYMS.iter().find(|(word, _)| word == key);
        if let Some(meant) = synonym
            .map(|(_, meant)| *meant)
            .or_else(|| nearest(key, significant(resource)))
        {
            return Err(format!(
                "`{key}` is not a config; did you mean `{meant}`? A key of your own belongs under `meta`"
            ));
        }
        let hint = did_you_mean(key, words(HARMLESS));
        warnings.push(format!(
            "`{key}` is not a known config and has no effect{hint}"
        ));
    }
    Ok(())
}
