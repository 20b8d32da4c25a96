//! dbt's incremental models without a warehouse.
