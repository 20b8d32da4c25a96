//! A table's versions: opening one, staging and committing the next, history and vacuum.

mod changes;
mod commit;
mod history;
mod layout;
mod sandbox;
mod state;
mod state_table;
mod vacuum;
mod version;

pub(crate) use commit::{
    BUILD, Commit, Edit, HISTORY, NewFile, NewSchema, OPTIMIZE, QUERY, REPAIR, Staged, StagedState,
    TRIAL,
};
pub(crate) use history::vacuumed_since;
pub use history::{AsOf, Version};
pub use layout::{ClusterMethod, FileSizes};
pub(crate) use layout::{Layout, WriteHints};
pub(crate) use sandbox::Sandbox;
pub(crate) use state::COPIES;
pub(crate) use state_table::{STATE_TABLES, StateTable};
pub(crate) use vacuum::Vacuum;
pub use vacuum::{VacuumOptions, Vacuumed};
pub(crate) use version::TableVersion;
