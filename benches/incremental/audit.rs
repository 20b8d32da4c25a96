//! An audit against a full refresh, of a table that is right and of one with faults of every kind.

use accrete::{AuditOptions, Engine, MemoryLimit, Model};
use serde::{Deserialize, Serialize};

use crate::apart;
use crate::events::{Order, ROWS_PER_DAY, land_history};
use crate::fixture::{report, scale};
use crate::history::merge_by;

const LIMIT: &str = "1GB";
/// A thousand rows of each kind, spread over the table.
const FAULTS: &str = "delete from events where event_id % # = 1; \
    insert into events from events where event_id % # = 2; \
    insert into events select * replace (-event_id as event_id) from events where event_id % # = 3; \
    update events set amount = amount + 1 where event_id % # = 4";

#[derive(Serialize, Deserialize)]
pub enum Step {
    Build,
    /// It must find this many rows.
    Audit(u64),
    Statements(String),
}

impl Step {
    pub async fn run(&self, engine: &Engine) {
        let model: Model = merge_by("event_id");
        match self {
            Self::Build => drop(engine.run(&model).await.unwrap()),
            Self::Statements(sql) => drop(engine.execute(sql).await.unwrap()),
            Self::Audit(rows) => {
                let audit = engine
                    .audit(&model, &AuditOptions::default())
                    .await
                    .unwrap();
                assert_eq!(audit.findings.iter().map(|it| it.rows).sum::<u64>(), *rows);
            }
        }
    }
}

pub fn bench() {
    if !apart::is_wanted("audit") {
        return;
    }
    let (days, limit) = (150 * scale(), LIMIT.parse::<MemoryLimit>().unwrap());
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    land_history(&folder.path().join("landing"), days, Order::Time);
    let run = |step| apart::Step::Audit(step).run(folder.path(), limit);
    let line = |name: &str, cost: apart::Cost| {
        format!(
            "{name},{},{:.1},{}",
            days * ROWS_PER_DAY,
            cost.seconds,
            cost.peak_bytes / 1_000_000
        )
    };
    let (build, clean) = (
        line("full_refresh", run(Step::Build)),
        line("audit", run(Step::Audit(0))),
    );
    run(Step::Statements(
        FAULTS.replace('#', &(days * ROWS_PER_DAY / 1000).to_string()),
    ));
    let drifted = line("audit_with_drift", run(Step::Audit(4000)));
    report(
        "audit",
        "step,rows,seconds,peak_mb",
        &[build, clean, drifted],
    );
}
