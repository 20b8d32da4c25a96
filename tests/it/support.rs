//! A project in a temporary folder, driven through the binary.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

/// A project named `shop` with no profile, so its tables lie under `lake/shop/main/`.
pub struct TestProject {
    home: TempDir,
    root: PathBuf,
    env: Vec<(String, String)>,
}

/// How a command ended.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl TestProject {
    /// Writes `files`, given as path and text. One named `dbt_project.yml` replaces the default.
    pub fn new(files: &[(&str, &str)]) -> Self {
        let home = tempfile::tempdir().unwrap();
        let project = Self {
            // The space keeps every test honest about such folders.
            root: home.path().join("my shop"),
            home,
            env: Vec::new(),
        };
        project.write("dbt_project.yml", "name: shop\n");
        for (path, text) in files {
            project.write(path, text);
        }
        project
    }

    /// The project's folder.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Creates or replaces a file. `..` is the home folder of the commands.
    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        let path = self.root.join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents).unwrap();
    }

    pub fn read(&self, path: &str) -> String {
        std::fs::read_to_string(self.root.join(path)).unwrap()
    }

    /// Lands the rows of `query` as a file, whose extension gives its format.
    #[track_caller]
    pub fn land(&self, path: &str, query: &str) {
        let engine = accrete::Engine::open(self.home.path().join("scratch")).unwrap();
        let (engine, copy) = (
            engine.with_base_dir(&self.root),
            format!("copy ({query}) to '{path}'"),
        );
        crate::lake::block_on(engine.execute(&copy)).unwrap();
    }

    /// The path and size of every file in the lake.
    pub fn lake_files(&self) -> Vec<(PathBuf, u64)> {
        let files = walkdir::WalkDir::new(self.root.join("lake")).sort_by_file_name();
        let files = files
            .into_iter()
            .flatten()
            .filter(|it| it.file_type().is_file());
        files
            .map(|it| (it.path().to_owned(), it.metadata().unwrap().len()))
            .collect()
    }

    /// Sets a variable for all later commands.
    pub fn set_env(&mut self, name: &str, value: &str) {
        self.env.push((name.to_owned(), value.to_owned()));
    }

    /// The binary in the project's folder, with none of the developer's own settings.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_accrete"));
        for (name, _) in std::env::vars_os() {
            let prefixes = ["DBT_", "ACCRETE_", "CLICOLOR"];
            if prefixes
                .iter()
                .any(|prefix| name.to_string_lossy().starts_with(prefix))
            {
                command.env_remove(name);
            }
        }
        command.args(args).current_dir(&self.root);
        command
            .env("HOME", self.home.path())
            .envs(self.env.iter().cloned());
        command
    }

    /// Runs a command, however it ends.
    pub fn run(&self, args: &[&str]) -> Ran {
        Ran::of(&mut self.command(args))
    }

    /// Runs a command that must succeed.
    #[track_caller]
    pub fn ok(&self, args: &[&str]) -> Ran {
        self.run(args).exits(0)
    }

    /// The rows of a query, as an array of objects.
    #[track_caller]
    pub fn query(&self, sql: &str) -> Value {
        serde_json::from_str(&self.ok(&["query", sql, "--output", "json"]).stdout).unwrap()
    }

    /// The rows of a query, as an array of arrays, to compare with `json!([[1, "a"]])`.
    #[track_caller]
    pub fn rows(&self, sql: &str) -> Value {
        let values = |row: &Value| Value::from_iter(row.as_object().unwrap().values().cloned());
        self.query(sql)
            .as_array()
            .unwrap()
            .iter()
            .map(values)
            .collect()
    }

    /// The entries of the last run's `run_results.json`.
    pub fn results(&self) -> Vec<Value> {
        let document: Value = serde_json::from_str(&self.read("target/run_results.json")).unwrap();
        document["results"].as_array().unwrap().clone()
    }

    /// `name status` for each node of the last run, sorted and joined by commas.
    pub fn statuses(&self) -> String {
        let status = |result: &Value| {
            let id: Vec<_> = result["unique_id"].as_str().unwrap().split('.').collect();
            // A unit test's id has its model before its name.
            let name = id[if id[0] == "unit_test" { 3 } else { 2 }];
            format!("{name} {}", result["status"].as_str().unwrap())
        };
        let mut statuses: Vec<_> = self.results().iter().map(status).collect();
        statuses.sort();
        statuses.join(", ")
    }

    /// Whether the lake has the table `schema/name`.
    pub fn has_table(&self, table: &str) -> bool {
        let log = format!("lake/shop/{table}/_delta_log");
        self.root.join(log).exists()
    }

    /// One model's entry; its figures are under `adapter_response`.
    #[track_caller]
    pub fn result(&self, model: &str) -> Value {
        let suffix = format!(".{model}");
        let is_model = |result: &Value| result["unique_id"].as_str().unwrap().ends_with(&suffix);
        self.results()
            .into_iter()
            .find(is_model)
            .expect("the model was not in the last run")
    }
}

impl Ran {
    /// Runs `command`, which must not panic.
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let ran = Self {
            code: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        };
        assert!(!ran.stderr.contains("panicked at"), "{}", ran.stderr);
        ran
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        self
    }

    /// Checks that stdout holds each of `words`.
    #[track_caller]
    pub fn prints(self, words: &[&str]) -> Self {
        for word in words {
            assert!(
                self.stdout.contains(word),
                "no `{word}` in:\n{}",
                self.stdout
            );
        }
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    /// Checks that stderr holds each of `words`.
    #[track_caller]
    pub fn says(self, words: &[&str]) -> Self {
        for word in words {
            assert!(
                self.stderr.contains(word),
                "no `{word}` in:\n{}",
                self.stderr
            );
        }
        self
    }
}
