//! Property tests: pruning by a key set must agree with checking every row.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

type Row = (Option<i64>, Option<i64>);

fn row() -> impl Strategy<Value = Row> {
    let value = |range| proptest::option::weighted(0.85, range);
    (value(-12..12i64), value(0..2i64))
}

fn array(values: impl IntoIterator<Item = Option<i64>>) -> ArrayRef {
    Arc::new(values.into_iter().collect::<Int64Array>())
}

fn bounds(zones: &[Vec<Row>], part: fn(&Row) -> Option<i64>) -> MinMaxStats {
    let nulls = |rows: &Vec<Row>| rows.iter().filter(|row| part(row).is_none()).count() as u64;
    MinMaxStats {
        min: array(zones.iter().map(|rows| rows.iter().filter_map(part).min())),
        max: array(zones.iter().map(|rows| rows.iter().filter_map(part).max())),
        nulls: zones
            .iter()
            .map(|rows| Nulls::of(Some(nulls(rows)), Some(rows.len() as u64)))
            .collect(),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_wanted_row_is_skipped_and_no_other_is_covered(
        zones in vec(vec(row(), 1..4), 1..12),
        keys in vec(row(), 0..10),
        interval in 1..6i64,
    ) {
        let bucket = Bucket::Range { start: 1, interval };
        let key_of = |row: &Row| (row.0.map(|a| a - (a - 1).rem_euclid(interval)), row.1);
        let keys: Vec<_> = keys.iter().map(key_of).collect();
        let set = KeySet::default()
            .with_buckets("a", bucket, array(keys.iter().map(|key| key.0))).unwrap()
            .with_column("b", array(keys.iter().map(|key| key.1))).unwrap();
        let columns = [("a".into(), bounds(&zones, |row| row.0)), ("b".into(), bounds(&zones, |row| row.1))];
        let known = Zones { count: zones.len(), columns: columns.into() };
        let mut keep = vec![true; zones.len()];
        set.prune(&known, &mut keep).unwrap();
        let covered = set.covers(&known).unwrap();
        let filter = KeyFilter::new(&set).unwrap().unwrap();
        for (zone, rows) in zones.iter().enumerate() {
            let wanted: Vec<_> = rows.iter().map(|row| keys.contains(&key_of(row))).collect();
            prop_assert!(keep[zone] || !wanted.contains(&true));
            prop_assert!(!covered[zone] || !wanted.contains(&false));
            prop_assert!(rows.len() > 1 || covered[zone] == wanted[0]);
            let parts = [("a", array(rows.iter().map(|row| row.0))), ("b", array(rows.iter().map(|row| row.1)))];
            let passed = filter.test(&RecordBatch::try_from_iter(parts).unwrap()).unwrap();
            prop_assert!(passed.iter().zip(wanted).all(|(passed, wanted)| passed || !wanted));
        }
    }
}

#[test]
fn a_zone_between_two_keys_is_skipped() {
    let zones: Vec<Vec<Row>> = [0, 100, 900]
        .map(|low| vec![(Some(low), None), (Some(low + 99), None)])
        .into();
    let known = Zones {
        count: 3,
        columns: [("a".into(), bounds(&zones, |row| row.0))].into(),
    };
    let mut keep = [true; 3];
    let set = KeySet::default()
        .with_column("a", array([Some(900), Some(3)]))
        .unwrap();
    set.prune(&known, &mut keep).unwrap();
    assert_eq!(keep, [true, false, true]);
}
