use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{Int32Array, Int64Array, StringViewArray};
use datafusion::execution::memory_pool::{GreedyMemoryPool, MemoryConsumer};
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;

use super::*;
use crate::storage::Location;

fn column(kind: usize, values: &[Option<i32>]) -> (IndexedKey, [ArrayRef; 1]) {
    let values = values.iter().copied();
    let part: ArrayRef = match kind {
        0 => Arc::new(Int32Array::from_iter(values)),
        1 => Arc::new(Int64Array::from_iter(
            values.map(|it| Some(i64::from(it?) << 31)),
        )),
        _ => Arc::new(StringViewArray::from_iter(
            values.map(|it| Some(it?.to_string())),
        )),
    };
    let field = Field::new("k", part.data_type().clone(), true);
    (IndexedKey::new([field]).unwrap(), [part])
}

/// A segment of `parts` parts, and its bytes.
fn encoded(key: &IndexedKey, entries: &[u128], parts: usize) -> (Segment, Vec<u8>) {
    let mut shape = Shape::new(key, (entries.len() / parts) as u64, 1);
    shape.parts = parts;
    let mut segment = Segment {
        id: shape.id,
        files: Vec::new(),
        pages: shape.pages,
        parts: Vec::new(),
        distinct: true,
    };
    let mut file = Vec::new();
    for part in 0..parts {
        let is_own = |entry: &u128| shape.hashes_of(part).contains(&((entry >> 64) as u64));
        let own = entries.iter().copied().filter(is_own).collect_vec();
        let (bytes, is_distinct) = shape.encode(part, &own);
        segment.parts.push(own.len() as u32);
        segment.distinct &= is_distinct;
        file.extend(bytes.concat());
    }
    (segment, file)
}

async fn reader(key: &IndexedKey, segment: &Segment, bytes: Vec<u8>) -> SegmentReader {
    let table = Location::new(Arc::new(InMemory::new()), "t".into());
    let file = table.join(&Segment::path(segment.id)).unwrap();
    file.store().put(file.path(), bytes.into()).await.unwrap();
    SegmentReader::new(&table, key, segment).unwrap()
}

#[tokio::test]
async fn a_segment_finds_exactly_the_rows_of_its_keys_or_says_that_it_is_damaged() {
    let [account, none] = [usize::MAX, 0].map(|limit| {
        MemoryConsumer::new("hits").register(&(Arc::new(GreedyMemoryPool::new(limit)) as _))
    });
    for seed in 0..36 {
        let random = &mut fastrand::Rng::with_seed(seed as u64);
        let (rows, span) = (random.usize(..3000), [40, 4000, i32::MAX][seed / 3 % 3]);
        let value = |_| (random.u8(..50) > 0).then(|| random.i32(-span..span));
        let stored = (0..rows).map(value).collect_vec();
        let (key, parts) = column(seed % 3, &stored);
        let entries = key.entries(&parts, 0).unwrap();
        let (segment, mut bytes) = encoded(&key, &entries, 1 << random.u32(..4));
        assert_eq!(segment.distinct, stored.iter().flatten().all_unique());

        let mut sought = stored.iter().flatten().step_by(7).copied().collect_vec();
        sought.extend((0..200).map(|_| random.i32(-span..span)));
        let sought = sought.into_iter().unique().map(Some).collect_vec();
        // A slice has an offset into its buffer.
        let [padded] = column(seed % 3, &[&[None], &sought[..]].concat()).1;
        let mut wanted = key.entries(&[padded.slice(1, sought.len())], 0).unwrap();
        wanted.sort_unstable();
        let keys: HashMap<_, _> = sought.iter().zip(0..).collect();
        let expected = (0..)
            .zip(&stored)
            .filter_map(|(row, it)| Some((row, *keys.get(it)?)));
        let expected = expected.collect_vec();

        let whole = reader(&key, &segment, bytes.clone()).await;
        assert!(expected.is_empty() || whole.find(&wanted, &none).await.unwrap().is_err());
        let found = whole.find(&wanted, &account).await.unwrap();
        let found = found.unwrap().into_iter().sorted();
        assert_eq!(found.collect_vec(), expected, "seed {seed}");
        let (low, high) = (0..=u64::MAX / 3, u64::MAX / 3 + 1..=u64::MAX);
        let all = [whole.entries(low).await, whole.entries(high).await];
        let all = all.into_iter().flat_map(Option::unwrap).sorted();
        assert!(all.eq(entries.into_iter().sorted()), "seed {seed}");

        let place = random.usize(..bytes.len());
        match random.bool() {
            true => bytes[place] ^= 1 << random.u8(..8),
            false => bytes.truncate(place),
        }
        let damaged = reader(&key, &segment, bytes).await;
        assert_eq!(damaged.entries(0..=u64::MAX).await, None, "seed {seed}");
        if let Some(Ok(found)) = damaged.find(&wanted, &account).await {
            assert!(found.into_iter().sorted().eq(expected), "seed {seed}");
        }
    }
}
