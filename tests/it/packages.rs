//! `deps`, against local folders, local repositories and a hub on the loopback address.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::Arc;

use flate2::write::GzEncoder;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::TestProject;

/// Serves files by their path, until the tests end.
struct Hub {
    url: String,
    files: Arc<Mutex<HashMap<String, Vec<u8>>>>,
}

impl Hub {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let files = Arc::new(Mutex::new(HashMap::<String, Vec<u8>>::new()));
        let served = files.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let path = head[0].split([' ', '?']).nth(1).unwrap();
                let body = served.lock().get(path).cloned();
                let status = if body.is_some() {
                    "200 OK"
                } else {
                    "404 Not Found"
                };
                let body = body.unwrap_or_default();
                let head = format!(
                    "HTTP/1.1 {status}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n",
                    body.len()
                );
                stream
                    .write_all(&[head.as_bytes(), &body].concat())
                    .unwrap();
            }
        });
        Self { url, files }
    }

    fn put(&self, path: &str, bytes: impl Into<Vec<u8>>) {
        self.files.lock().insert(path.to_owned(), bytes.into());
    }

    /// Lists `acme/<name>` with these versions, each with the packages that it needs.
    fn publish(&self, name: &str, versions: &[(&str, Value)]) {
        let mut listing = json!({"name": name, "namespace": "acme", "versions": {}});
        for (version, packages) in versions {
            let path = format!("/{name}-{version}.tar.gz");
            self.put(&path, tarball(&package(name, version)));
            let downloads = json!({"tarball": format!("{}{path}", self.url)});
            listing["versions"][*version] =
                json!({"name": name, "packages": packages, "downloads": downloads});
        }
        self.put(&format!("/api/v1/acme/{name}.json"), listing.to_string());
    }

    /// A project that knows no other hub.
    fn project(&self, packages: Value) -> TestProject {
        let mut project = TestProject::new(&[]);
        project.set_env("DBT_PACKAGE_HUB_URL", &self.url);
        project.set_env("NO_PROXY", "127.0.0.1");
        list(&project, packages);
        project
    }
}

fn list(project: &TestProject, packages: Value) {
    project.write("packages.yml", json!({"packages": packages}).to_string());
}

/// The files of a package whose one macro tells its version.
fn package(name: &str, version: &str) -> Vec<(String, String)> {
    vec![
        ("dbt_project.yml".into(), format!("name: {name}")),
        (
            "macros/v.sql".into(),
            format!("{{% macro version() %}}{version}{{% endmacro %}}"),
        ),
    ]
}

fn tarball(files: &[(String, String)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Default::default()));
    for (path, text) in files {
        let (mut header, path) = (tar::Header::new_old(), format!("top/{path}"));
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        header.set_cksum();
        archive.append(&header, text.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap().finish().unwrap()
}

fn write_package(project: &TestProject, folder: &str, name: &str, version: &str) {
    for (path, text) in package(name, version) {
        project.write(&format!("{folder}/{path}"), text);
    }
}

#[track_caller]
fn installed(project: &TestProject, name: &str) -> String {
    let text = project.read(&format!("dbt_packages/{name}/macros/v.sql"));
    text.split(['}', '{']).nth(2).unwrap().to_owned()
}

#[test]
fn hub_packages_take_the_newest_version_that_all_allow_until_it_is_locked() {
    let hub = Hub::start();
    let mut versions = ["1.2.0", "1.10.0", "1.11.0-b1", "2.0.0"]
        .map(|it| (it, json!([])))
        .to_vec();
    hub.publish("utils", &versions);
    hub.publish(
        "dates",
        &[(
            "0.1.0",
            json!([{"package": "acme/utils", "version": [">=1.0.0", "<2.0.0"]}]),
        )],
    );
    let dates = json!({"package": "acme/dates", "version": "0.1.0"});
    let project = hub.project(json!([{"package": "acme/utils", "version": ">=1.1.0"}, dates]));
    project.write("models/m.sql", "select '{{ utils.version() }}' as v");
    project.run(&["run"]).exits(2).says(&["accrete deps"]);
    project.ok(&["deps"]);
    assert_eq!(project.rows("from m"), json!([["1.10.0"]]));

    versions.push(("1.12.0", json!([])));
    hub.publish("utils", &versions);
    project.ok(&["deps"]);
    assert_eq!(installed(&project, "utils"), "1.10.0");
    project.ok(&["deps", "--upgrade"]);
    assert_eq!(installed(&project, "utils"), "1.12.0");
    let lock = project.read("package-lock.yml");
    assert!(
        lock.contains("  - name: utils\n    package: acme/utils\n    version: 1.12.0\n"),
        "{lock}"
    );

    list(
        &project,
        json!([{"package": "acme/utils", "version": "2.0.0"}, dates]),
    );
    project.run(&["deps"]).exits(2).says(&[
        "acme/utils",
        "the project asks for 2.0.0",
        "acme/dates 0.1.0 asks for",
    ]);
    list(
        &project,
        json!([{"package": "acme/nope", "version": "1.0.0"}]),
    );
    project
        .run(&["deps"])
        .exits(2)
        .says(&["no package acme/nope"]);
    assert_eq!(
        (
            installed(&project, "utils"),
            project.read("package-lock.yml")
        ),
        ("1.12.0".into(), lock)
    );

    hub.put(
        "/api/v1/old/utils.json",
        json!({"versions": {}, "redirectnamespace": "acme"}).to_string(),
    );
    list(
        &project,
        json!([{"package": "old/utils", "version": "2.0.0"}]),
    );
    project.ok(&["deps"]).says(&["moved to acme/utils"]);
    assert_eq!(installed(&project, "utils"), "2.0.0");
    assert_eq!(
        std::fs::read_dir(project.root().join("dbt_packages"))
            .unwrap()
            .count(),
        1
    );
}

#[test]
fn a_git_package_is_locked_to_its_commit() {
    let entry = json!({"git": "../my repo", "subdirectory": "pkg"});
    let project = Hub::start().project(json!([entry]));
    let git = |arguments: &[&str]| {
        let mut git = Command::new("git");
        git.args([
            "-c",
            "user.name=t",
            "-c",
            "user.email=t@example.com",
            "-c",
            "commit.gpgsign=false",
        ]);
        let output = git
            .args(arguments)
            .current_dir(project.root().join("../my repo"))
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    };
    let release = |version: &str| {
        write_package(&project, "../my repo/pkg", "tools", version);
        for arguments in [
            &["init"][..],
            &["add", "."],
            &["commit", "-m", version],
            &["tag", version],
        ] {
            git(arguments);
        }
        git(&["rev-parse", "HEAD"])
    };
    let first = release("v1");
    project.ok(&["deps"]).says(&["follows HEAD"]);
    assert!(project.read("package-lock.yml").contains(&first));
    release("v2");
    project.ok(&["deps"]);
    assert_eq!(installed(&project, "tools"), "v1");

    // dbt locks an address with its `user@`. git is told to find it in the same folder.
    let url = "https://me@example.invalid/tools.git";
    let folder = project.root().join("../my repo");
    project.write(
        "../.gitconfig",
        format!("[url \"{}\"]\ninsteadOf = {url}\n", folder.display()),
    );
    list(&project, json!([{"git": url, "subdirectory": "pkg"}]));
    project.ok(&["deps"]);
    let lock = (project.read("package-lock.yml"))
        .replace("https://example.invalid/tools.git", url)
        .replace(&git(&["rev-parse", "HEAD"]), &first);
    project.write("package-lock.yml", &lock);
    project.ok(&["deps"]);
    assert_eq!(installed(&project, "tools"), "v1");
    assert_eq!(project.read("package-lock.yml"), lock);

    let at = |revision: &str| {
        list(
            &project,
            json!([{"git": "../my repo", "subdirectory": "pkg", "revision": revision}]),
        );
        project.run(&["deps"])
    };
    for (revision, version) in [(&first[..10], "v1"), ("v2", "v2")] {
        at(revision).exits(0);
        assert_eq!(installed(&project, "tools"), version);
    }
    at("v9").exits(2).says(&["v9"]);
    at("--quiet")
        .exits(2)
        .says(&["is not a branch, tag or commit"]);
    list(
        &project,
        json!([{"git": "../my repo", "subdirectory": ".."}]),
    );
    project.run(&["deps"]).exits(2).says(&["no folder `..`"]);
    assert_eq!(installed(&project, "tools"), "v2");
}

#[test]
fn local_packages_are_linked_with_what_they_need() {
    let project = Hub::start().project(json!([]));
    project.write("dependencies.yml", "packages: [{local: ../libs/a}]");
    write_package(&project, "../libs/a", "first", "1");
    write_package(&project, "../libs/b", "second", "1");
    project.write("../libs/a/packages.yml", "packages: [{local: ../b}]");
    project.write("../libs/b/packages.yml", "packages: [{local: ../a}]");
    project.ok(&["deps"]);
    write_package(&project, "../libs/b", "second", "2");
    assert_eq!(installed(&project, "second"), "2");

    project.write("dependencies.yml", "packages: []");
    project.ok(&["deps"]);
    assert!(!project.root().join("dbt_packages/first").exists());
    assert!(project.root().join("../libs/a/dbt_project.yml").is_file());

    project.write("dependencies.yml", "packages: [{local: ../libs/a}]");
    project.write("dbt_project.yml", "name: shop\npackages-install-path: ..");
    project
        .run(&["deps"])
        .exits(2)
        .says(&["packages-install-path"]);
}

#[test]
fn a_tarball_shows_no_token_and_stays_in_its_folder() {
    let hub = Hub::start();
    let url = format!(
        "{}/p.tgz?key={{{{ env_var('DBT_ENV_SECRET_KEY') }}}}",
        hub.url
    );
    let mut project = hub.project(json!([{"tarball": url, "name": "tools"}]));
    project.set_env("DBT_ENV_SECRET_KEY", "hunter2");
    let missing = project.run(&["deps"]).exits(2).says(&["404"]);
    hub.put("/p.tgz", tarball(&package("tools", "1")));
    let found = project.ok(&["deps"]);
    for text in [
        missing.stderr,
        found.stderr,
        project.read("package-lock.yml"),
    ] {
        assert!(
            text.contains("DBT_ENV_SECRET_KEY") && !text.contains("hunter2"),
            "{text}"
        );
    }

    let stray = [
        package("tools", "2"),
        vec![("../../../stray.txt".into(), "x".into())],
    ]
    .concat();
    for (bytes, words) in [
        (tarball(&stray), "leads out"),
        (vec![b'x'; 2000], "cannot unpack"),
    ] {
        hub.put("/p.tgz", bytes);
        project.run(&["deps"]).exits(2).says(&[words]);
        assert_eq!(installed(&project, "tools"), "1");
        assert_eq!(
            std::fs::read_dir(project.root().join("dbt_packages"))
                .unwrap()
                .count(),
            1
        );
    }
}

#[test]
fn a_locked_release_is_installed_or_nothing_is() {
    let hub = Hub::start();
    hub.publish("utils", &[("1.0.0", json!([])), ("1.1.0", json!([]))]);
    let project = hub.project(json!([{"package": "acme/utils", "version": ">=1.0.0"}]));
    project.ok(&["deps"]);
    let (lock, path) = (project.read("package-lock.yml"), "/api/v1/acme/utils.json");

    let mut listing: Value = serde_json::from_slice(&hub.files.lock()[path]).unwrap();
    listing["versions"]["1.1.0"]["require_dbt_version"] = json!(">=9.0.0");
    hub.put(path, listing.to_string());
    project.ok(&["deps"]).says(&["is locked"]);
    project.run(&["deps", "--warn-error"]).exits(2);
    hub.publish("utils", &[("1.0.0", json!([]))]);
    project
        .run(&["deps"])
        .exits(2)
        .says(&["1.1.0", "--upgrade"]);
    assert_eq!(installed(&project, "utils"), "1.1.0");
    assert_eq!(project.read("package-lock.yml"), lock);
}
