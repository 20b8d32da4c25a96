//! Folders that are not as tidy as a writer leaves them.

use super::Folder;

#[tokio::test]
async fn a_file_at_another_depth_lacks_only_its_own_folders() {
    for format in ["csv", "json", "parquet"] {
        let folder = Folder::with(&[]);
        for (v, place) in ["y=2024/m=1", "y=2024/m=2", "y=2025", "."]
            .iter()
            .enumerate()
        {
            let copy = format!("copy (select {v}::bigint as v) to 'in/{place}/f.{format}'");
            folder
                .engine
                .execute(&copy.replace("/./", "/"))
                .await
                .unwrap();
        }
        let all = format!("from read_{format}('in/**/*.{format}')");
        let rows = "v Int64, m Int64, y Int64; 0|1|2024; 1|2|2024; 2|NULL|2025; 3|NULL|NULL";
        folder.gives(&format!("{all} order by v"), rows).await;
        folder
            .gives(
                &format!("select v {all} where m is null and y = 2025"),
                "v Int64; 2",
            )
            .await;
        let strict = all.replace(')', ", hive_partitioning=true)");
        folder.refuses(&strict, &["in/f.", "`m=` folder"]).await;
    }
}

#[tokio::test]
async fn a_file_outside_the_folders_is_named_and_keeps_its_own_values() {
    let folder = Folder::with(&[("in/k=1/a.csv", "v\n1\n"), ("in/z.csv", "v\n2\n")]);
    let warnings = folder.build("from 'in'").await.warnings;
    assert!(
        matches!(&warnings[..], [accrete::Warning::File { path, cause }] if path.ends_with("in/z.csv") && cause.contains("`k`")),
        "{warnings:?}"
    );

    folder.write("in/k=1/a.csv", "v,k\n1,1\n");
    folder.write("in/z.csv", "v,k\n2,7\n");
    folder
        .gives("from 'in' order by v", "v Int64, k Int64; 1|1; 2|7")
        .await;

    folder
        .write_parquet("pq/k=1/a.parquet", "select 1 as v")
        .await;
    folder
        .write_parquet("pq/z.parquet", "select 2 as v, 7 as k")
        .await;
    folder
        .refuses("from 'pq'", &["z.parquet", "`k` is also a column"])
        .await;
    folder
        .write_parquet("pq/k=1/a.parquet", "select 1 as v, 1 as k")
        .await;
    folder
        .gives("from 'pq' order by v", "v Int32, k Int32; 1|1; 2|7")
        .await;
}

#[cfg(unix)]
#[tokio::test]
async fn a_dangling_link_is_refused_where_it_would_give_rows() {
    let cases = [
        ("in/a/2.csv", "in/a/*.csv", true),
        ("in/a/2.csv", "in", true),
        ("in/a/2.csv", "in/**/*.csv", true),
        ("in/b", "in/*/*.csv", true),
        ("in/day=2", "in/**/*.csv", true),
        ("in/b/1.csv", "in/*/1.csv", true),
        ("in/a/notes.txt", "in", false),
        ("in/a/.#1.csv", "in/a/*.csv", false),
        ("in/b", "in/a/*.csv", false),
    ];
    for (link, glob, is_refused) in cases {
        let folder = Folder::with(&[("in/a/1.csv", "v\n1\n")]);
        let path = folder.dir.path().join(link);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink("unmounted", path).unwrap();
        let sql = format!("from '{glob}'");
        match is_refused {
            true => {
                folder
                    .refuses(&sql, &[link, "is a link to unmounted"])
                    .await
            }
            false => folder.gives(&sql, "v Int64; 1").await,
        }
    }
}
