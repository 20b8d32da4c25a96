//! The engine's advice in the words of dbt and of the command.

use crate::redact;

/// What the engine's messages say to a Rust caller, and what a project's user needs in its place.
/// A phrase comes before any that it contains.
#[rustfmt::skip]
const TERMS: &[(&str, &str)] = &[
    ("asked for, by RunOptions::full_refresh", "asked for, by --full-refresh or the model's config"),
    ("RunOptions::full_refresh", "--full-refresh"),
    ("RunOptions::allow_deletes", "--allow-deletes"),
    ("RunOptions::trial", "--empty or --sample"),
    ("a Batches::Between that leaves", "an --event-time-start and --event-time-end that leave"),
    ("Batches::Between rebuilds", "--event-time-start and --event-time-end rebuild"),
    ("Batches::Between", "--event-time-start and --event-time-end"),
    ("Engine::audit and AuditOptions::repair", "`accrete audit --repair`"),
    ("Engine::audit", "`accrete audit`"),
    ("Engine::history", "`accrete history`"),
    ("Engine::restore", "`accrete restore`"),
    ("without Engine::with_cluster", "with `--cluster none`"),
    ("AuditOptions::allow_deletes", "--allow-deletes"),
    ("AuditOptions::repair", "--repair"),
    ("AdviceOptions::window", "--window"),
    ("VacuumOptions::retain", "--retain"),
    ("Model::publish_after", "--warn-error"),
    ("leave out Model::incremental", "use materialized='table'"),
    ("ModelContext::is_incremental", "is_incremental()"),
    ("its name or ModelContext::this", "{{ this }}"),
    ("Memory::with_spill_dir", "--spill-dir"),
    ("the MemoryLimit, or run fewer models at once", "--memory-limit, or run fewer models at once with --threads"),
    ("the MemoryLimit", "--memory-limit"),
    ("in the options of Stores", "under `secrets:` in profiles.yml"),
    ("the options of Stores", "`secrets:` in profiles.yml"),
    ("give one to Stores::with_azure", "add a secret of `type: azure` to profiles.yml"),
];

/// `message` without secrets, and with the command's words for the Rust API's.
pub(super) fn reword(message: impl ToString) -> String {
    let message = redact::without_secrets(&message.to_string());
    (TERMS.iter()).fold(message, |text, (api, command)| text.replace(api, command))
}
