//! Random faults of all four kinds are planted, and an audit must find exactly those.

use accrete::strategy::{Append, Merge};
use accrete::{AuditOptions, AuditStatus, DriftKind, Model};
use fastrand::Rng;
use itertools::Itertools;
use proptest::prelude::{Strategy, any, proptest};

use crate::lake::{Lake, TINY, block_on, seeded};

const KINDS: [DriftKind; 4] = [
    DriftKind::NeverSelected,
    DriftKind::InsertedTwice,
    DriftKind::NoLongerProduced,
    DriftKind::Changed,
];

/// The rows `ids`, with NULLs, floats and nested values.
fn rows(ids: &[u32]) -> String {
    format!(
        "select id, nullif(id % 4, 0) as n, 'row ' || nullif(id % 5, 0) as name, id / 7 as share, [id % 2, null] as tags, \
         id % 3 = 0 as flag from (select unnest([{}]::int[]) as id)",
        ids.iter().join(", ")
    )
}

async fn plant_and_find(seed: u64) {
    let (lake, mut random) = (Lake::new(), Rng::with_seed(seed));
    let mut ids = (0..random.u32(20..80)).collect_vec();
    random.shuffle(&mut ids);
    lake.execute(&format!("create table source as {}", rows(&ids)))
        .await;
    let has_key = random.bool();
    let model = Model::sql("m", "from source").file_sizes(TINY);
    let model = if has_key {
        model.incremental(Merge::new("id"))
    } else {
        model.incremental(Append)
    };
    lake.run(&model).await;

    let [missing, twice, gone, changed] =
        [(); 4].map(|()| ids.drain(..random.usize(..5)).sorted().collect_vec());
    let among = |ids: &[u32]| format!("list_contains([{}]::int[], id)", ids.iter().join(", "));
    let edit = random
        .choice([
            "n = coalesce(n, 0) + 1",
            "name = if(name is null, '', null)",
            "share = share + 1e-6",
            "tags = [null, id % 2]",
            "flag = not flag",
        ])
        .unwrap();
    lake.execute(&format!(
        "delete from m where {}; insert into m {}; delete from source where {}; update m set {edit} where {}; \
         update m set share = share * (1 + 1e-14) where id % 2 = 0",
        among(&missing), rows(&twice), among(&gone), among(&changed),
    ))
    .await;

    // With no key, a changed row is one that is missing and one that is gone.
    let with_changed = |ids: &[u32]| [ids, &changed].concat().into_iter().sorted().collect_vec();
    let planted = match has_key {
        true => [missing, twice, gone, changed.clone()],
        false => [
            with_changed(&missing),
            twice,
            with_changed(&gone),
            Vec::new(),
        ],
    };
    let audit = lake
        .engine
        .audit(&model, &AuditOptions::default())
        .await
        .unwrap();
    for (kind, ids) in KINDS.into_iter().zip(&planted) {
        assert_eq!(
            audit.count(kind),
            ids.len() as u64,
            "seed {seed}: {kind}\n{audit}"
        );
        let samples = audit
            .findings
            .iter()
            .filter(|it| it.kind == kind)
            .flat_map(|it| &it.samples);
        let samples = samples.map(|sample| {
            sample
                .split([' ', ','])
                .nth(2)
                .unwrap()
                .parse::<u32>()
                .unwrap()
        });
        assert_eq!(
            samples.collect_vec(),
            ids[..ids.len().min(5)],
            "seed {seed}: {kind}\n{audit}"
        );
    }

    let repair = |allow_deletes| AuditOptions {
        repair: true,
        allow_deletes,
        ..AuditOptions::default()
    };
    lake.engine.audit(&model, &repair(false)).await.unwrap();
    let audit = lake.engine.audit(&model, &repair(true)).await.unwrap();
    assert_eq!(
        KINDS.map(|kind| audit.count(kind)),
        [0, 0, planted[2].len() as u64, 0],
        "seed {seed}\n{audit}"
    );
    let plain = |table| format!("select * replace (round(share, 9) as share) from {table}");
    assert_eq!(
        lake.rows(&plain("m")).await,
        lake.rows(&plain("source")).await,
        "seed {seed}"
    );
    assert_eq!(
        lake.engine
            .audit(&model, &AuditOptions::default())
            .await
            .unwrap()
            .status,
        AuditStatus::Equal
    );
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn an_audit_finds_exactly_the_planted_faults(seed in any::<u64>().no_shrink()) {
        block_on(plant_and_find(seed));
    }
}
