//! Runs the queries at the top of each file of `workarounds/`, here and on plain DataFusion.

use std::fs;

use datafusion::common::Result;
use datafusion::prelude::{SessionConfig, SessionContext};
use itertools::Itertools;

use super::{Fixture, cells};

/// The rows that DataFusion gives with its own SQL planner and none of our rules.
async fn plain(sql: &str) -> Result<String> {
    let context = SessionContext::new_with_config(SessionConfig::new().with_target_partitions(2));
    let rows = cells(context.sql(sql).await?).await?;
    Ok(rows.iter().map(|row| row.join("; ")).join(" | "))
}

#[tokio::test]
async fn each_is_right_and_still_needed() {
    let (fixture, mut faults) = (Fixture::new().await, Vec::new());
    for entry in fs::read_dir("src/sql/workarounds").unwrap() {
        let path = entry.unwrap().path();
        let text = fs::read_to_string(&path).unwrap();
        let mut doc = text.lines().filter_map(|line| line.strip_prefix("//! "));
        let doc = doc.join("\n");
        let examples = doc.split("```text").skip(1).collect_vec();
        let exempt = path.ends_with("mod.rs") || path.ends_with("filter_pushdown.rs");
        assert_eq!(examples.is_empty(), exempt, "{path:?}");
        for example in examples {
            let (sql, answers) = example.split_once("\nright: ").unwrap();
            let (right, wrong) = answers.split_once("\nDataFusion: ").unwrap();
            let (right, wrong) = (right.trim(), wrong.lines().next().unwrap().trim());
            assert_ne!(right, wrong);
            let ours = fixture.rows(sql).await.map(|rows| rows.join(" | "));
            if !ours.as_ref().is_ok_and(|rows| rows == right) {
                faults.push(format!("{path:?}: {sql}\n  we give {ours:?}"));
            }
            match (plain(sql).await, wrong.strip_prefix("error: ")) {
                (Ok(rows), None) if rows == wrong => {}
                (Err(error), Some(words)) if error.to_string().contains(words) => {}
                (other, _) => faults.push(format!("{path:?}: {sql}\n  DataFusion gives {other:?}")),
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
