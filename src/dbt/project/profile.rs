//! `profiles.yml`: which target a run uses, and where its tables are.
//!
//! Only the fields that we use are rendered. The only credentials that are read are those of object stores.

mod aws;
mod azure;
mod default_lake;
mod fields;
mod secrets;

use std::path::{Path, PathBuf};

use itertools::Itertools;
use serde_json::Value as Json;

use super::{ProjectOptions, files, yaml};
use crate::dbt::template::{EnvAccess, Map, Scope, Templates, secret};
use crate::error::{Error, Result};
use crate::redact::{SECRET_PREFIX, without_credentials};
use crate::storage::Stores;

const DATABASE_KEYS: [&str; 4] = ["database", "dbname", "project", "catalog"];
const SCHEMA_KEYS: [&str; 2] = ["schema", "dataset"];
/// With `type` and `path`, these tell one warehouse from another.
const SERVER_KEYS: [&str; 4] = ["host", "server", "port", "account"];
/// Available as `target.<key>` if they can be rendered, but not needed for a run.
const DESCRIPTIVE_KEYS: [&str; 5] = ["user", "role", "warehouse", "location", "external_root"];

/// One of a profile's `outputs`, or the defaults for a project without a profile.
#[derive(Debug, Clone)]
pub(crate) struct Target {
    pub(crate) name: String,
    /// The profile's `type`; `None` without a profile.
    pub(super) adapter: Option<String>,
    pub(crate) database: String,
    pub(crate) schema: String,
    pub(crate) threads: Option<usize>,
    /// An absolute path or a URL.
    pub(crate) lake: String,
    /// Whether the lake was set explicitly, by `lake:` or `--lake`.
    pub(super) names_lake: bool,
    /// The file in which dbt-duckdb would keep the tables.
    pub(super) database_file: Option<PathBuf>,
    /// The scheduler of its cluster.
    pub(crate) cluster: Option<String>,
    pub(crate) cluster_threshold: Option<u64>,
    /// The object stores for the URLs of the lake and of source files.
    pub(crate) stores: Stores,
    /// Equal for two targets that dbt would send to the same warehouse; `None` without a profile.
    pub(crate) warehouse: Option<u64>,
    /// Where `external` models write by default.
    pub(crate) external_root: String,
    /// The names of the other databases that DuckDB would attach, in lower case.
    attached: Vec<String>,
    /// The fields that are safe to show.
    fields: Map,
}

impl Target {
    pub(super) fn without_profile(project: &str, root: &Path) -> Self {
        Self {
            name: "default".to_owned(),
            adapter: None,
            database: project.to_owned(),
            schema: "main".to_owned(),
            threads: None,
            lake: locate("lake", root),
            names_lake: false,
            database_file: None,
            cluster: None,
            cluster_threshold: None,
            stores: Stores::default(),
            warehouse: None,
            external_root: ".".to_owned(),
            attached: Vec::new(),
            fields: Map::new(),
        }
    }

    /// Without a profile this is `duckdb`, whose SQL we speak.
    pub(super) fn adapter_type(&self) -> &str {
        self.adapter.as_deref().unwrap_or("duckdb")
    }

    /// Fails for a database that exists only through DuckDB's `attach`.
    pub(super) fn check_database(&self, database: &str) -> Result<(), String> {
        let is_attached = self.attached.contains(&database.to_lowercase());
        if is_attached && !database.eq_ignore_ascii_case(&self.database) {
            return Err(format!(
                "`{database}` is an attached database (`attach` in profiles.yml), and attached databases are not supported; \
                 keep the table in the lake, or export it to files and name them with `external_location`"
            ));
        }
        Ok(())
    }

    /// Jinja's `target`.
    pub(super) fn context(&self) -> Json {
        let mut fields = self.fields.clone();
        for (key, value) in [
            ("name", self.name.as_str()),
            ("target_name", &self.name),
            ("type", self.adapter_type()),
            ("database", &self.database),
            ("schema", &self.schema),
        ] {
            fields.insert(key.to_owned(), value.into());
        }
        fields.insert("threads".to_owned(), self.threads.unwrap_or(1).into());
        Json::Object(fields)
    }
}

/// A path or URL from a setting, made absolute against `base`.
pub(crate) fn locate(text: &str, base: &Path) -> String {
    if let Some((scheme, rest)) = text.split_once("://") {
        return format!("{scheme}://{}", rest.trim_end_matches('/'));
    }
    let path = match (text.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => base.join(text),
    };
    files::normalize(&path).to_string_lossy().into_owned()
}

/// The targets of one profile.
pub(super) struct Profile {
    /// The file, for messages.
    pub(super) file: String,
    pub(super) chosen: Target,
    pub(super) others: Vec<Target>,
    /// The file's `config:`, which is the older place of a project's `flags:`.
    pub(super) flags: Map,
}

/// What reading a profile needs to know of the project.
pub(super) struct ProfileReader<'a> {
    pub(super) options: &'a ProjectOptions,
    pub(super) root: &'a Path,
    pub(super) project: &'a str,
    pub(super) templates: &'a Templates,
    pub(super) scope: &'a Scope,
}

impl ProfileReader<'_> {
    pub(super) fn read(&self, name: &str) -> Result<Profile> {
        let (file, path, profiles) = self.find(name)?;
        let section = |key: &str| {
            yaml::field(&profiles, key, yaml::mapping).map_err(|cause| Error::file(&file, cause))
        };
        let (profile, flags) = (section(name)?, section("config")?);
        let base = default_lake::base_of_paths(self.root, &path);
        let fail = |cause: String| Error::file(&file, format!("profile `{name}`: {cause}"));
        let outputs = yaml::field(&profile, "outputs", yaml::mapping).map_err(fail)?;
        let chosen = match &self.options.target {
            Some(chosen) => chosen.clone(),
            None => (self
                .render(&profile, "target", EnvAccess::Public)
                .map_err(fail)?)
            .unwrap_or_else(|| "default".to_owned()),
        };
        let output = outputs.get(&chosen).ok_or_else(|| {
            fail(format!(
                "there is no target `{chosen}` under `outputs`; the targets are: {}",
                outputs.keys().join(", ")
            ))
        })?;
        let mut target = (self.target(&chosen, output, &base, EnvAccess::Secrets))
            .map_err(|cause| fail(format!("target `{chosen}`: {cause}")))?;
        target.fields.insert("profile_name".to_owned(), name.into());
        // Skip other targets that cannot be read. They cannot run, so they have no tables to protect.
        let others = (outputs.iter().filter(|(name, _)| **name != chosen))
            .filter_map(|(name, output)| self.target(name, output, &base, EnvAccess::Optional).ok())
            .collect();
        Ok(Profile {
            file,
            chosen: target,
            others,
            flags,
        })
    }

    /// Finds the `profiles.yml` that has the profile `name`. Returns its name for messages, its path and its contents.
    fn find(&self, name: &str) -> Result<(String, PathBuf, Map)> {
        let in_dir = |dir: PathBuf| dir.join("profiles.yml");
        let mut candidates: Vec<PathBuf> = match &self.options.profiles_dir {
            Some(dir) => vec![in_dir(dir.clone())],
            None => (std::env::current_dir().into_iter())
                .chain([self.root.to_owned()])
                .map(in_dir)
                .dedup()
                .collect(),
        };
        if self.options.profiles_dir.is_none() && !candidates.iter().any(|path| path.is_file()) {
            candidates.extend(std::env::home_dir().map(|home| in_dir(home.join(".dbt"))));
        }
        for path in candidates.iter().filter(|path| path.is_file()) {
            let file = files::display(path, self.root);
            let profiles = yaml::parse(&files::read_text(path, &file)?, &file)?;
            if profiles.contains_key(name) {
                return Ok((file, path.clone(), profiles));
            }
        }
        Err(Error::Config(format!(
            "the profile `{name}` was not found in {}; pass --profiles-dir, or remove `profile:` from dbt_project.yml to run without one",
            candidates.iter().map(|path| path.display()).join(" or ")
        )))
    }

    fn render(&self, output: &Map, key: &str, env: EnvAccess) -> Result<Option<String>, String> {
        let Some(raw) = output.get(key) else {
            return Ok(None);
        };
        let value = match self
            .templates
            .render_value(raw, &self.scope.clone().with_env(env))
        {
            Ok(value) => value,
            Err(_) if env == EnvAccess::Optional => raw.clone(),
            Err(cause) => return Err(format!("in `{key}`: {cause}")),
        };
        if let Json::Bool(value) = value {
            return Ok(Some(value.to_string()));
        }
        let text = yaml::text(Some(&value)).map_err(|_| format!("`{key}` must be text"))?;
        Ok(text.filter(|text| !text.trim().is_empty()))
    }

    /// Refuses the DuckDB settings under which the same SQL gives other rows.
    fn check_settings(&self, output: &Map, env: EnvAccess) -> Result<(), String> {
        let fixed: [(&str, &[&str]); 13] = [
            ("binary_as_string", &["false"]),
            ("file_search_path", &[]),
            ("preserve_identifier_case", &["true"]),
            ("schema", &["main"]),
            ("search_path", &["main"]),
            ("null_order", &["nulls_last", "nulls last"]),
            ("timezone", &["utc", "etc/utc", "gmt"]),
            ("calendar", &["gregorian"]),
            ("default_collation", &[]),
            ("default_null_order", &["nulls_last", "nulls last"]),
            ("default_order", &["asc", "ascending"]),
            ("ieee_floating_point_ops", &["true"]),
            ("integer_division", &["false"]),
        ];
        let groups = ["settings", "config_options"]
            .into_iter()
            .filter_map(|group| output.get(group)?.as_object());
        for (settings, key) in
            groups.flat_map(|settings| settings.keys().map(move |key| (settings, key)))
        {
            if let Some((_, ours)) = fixed
                .iter()
                .find(|(name, _)| key.eq_ignore_ascii_case(name))
                && self
                    .render(settings, key, env)?
                    .is_some_and(|value| !ours.contains(&value.to_lowercase().as_str()))
            {
                return Err(format!(
                    "the setting `{key}` is not supported yet, and ignoring it could give other rows; remove it"
                ));
            }
        }
        Ok(())
    }

    /// A relative `path` starts at `base`.
    fn target(
        &self,
        name: &str,
        output: &Json,
        base: &Path,
        env: EnvAccess,
    ) -> Result<Target, String> {
        let output = output
            .as_object()
            .ok_or("it must be a mapping of `key: value`")?;
        let get = |key: &str| self.render(output, key, env);
        let first = |keys: &[&str]| keys.iter().find_map(|key| get(key).transpose()).transpose();
        let adapter = get("type")?
            .ok_or("`type` is missing; add `type: duckdb`")?
            .to_lowercase();
        // Drop the options after `?`, which may include a MotherDuck token.
        let path = get("path")?.map(|path| path.split('?').next().unwrap_or_default().to_owned());
        let database = match first(&DATABASE_KEYS)? {
            Some(database) => database,
            None if adapter == "duckdb" => duckdb_database(path.as_deref())?,
            None => self.project.to_owned(),
        };
        let schema = first(&SCHEMA_KEYS)?.unwrap_or_else(|| "main".to_owned());
        let file = path.as_deref().filter(|_| adapter == "duckdb");
        let database_file = file.and_then(|path| default_lake::database_file(path, base));
        let lake = get("lake")?;
        let (names_lake, lake) = (lake.is_some(), lake.unwrap_or_else(|| "lake".to_owned()));

        if env != EnvAccess::Optional {
            self.check_settings(output, env)?;
        }

        let external_root = get("external_root")?.unwrap_or_else(|| ".".to_owned());
        let secrets = secret::named_in(&Json::Object(output.clone()).to_string());
        let is_secret = |text: &str| secrets.iter().any(|secret| text.contains(secret));
        if [&adapter, &database, &schema, &lake, &external_root]
            .into_iter()
            .any(|text| is_secret(text) || without_credentials(text) != text.as_str())
        {
            return Err(format!(
                "the type, database, schema, lake and external_root appear in output, so they cannot hold a {SECRET_PREFIX} variable or the credentials of a URL"
            ));
        }

        let mut identity = vec![adapter.clone()];
        identity.push(match path.as_deref() {
            // Two in-memory databases have nothing in common.
            None | Some(":memory:") if adapter == "duckdb" => format!("memory of {name}"),
            None => String::new(),
            // Relative to the project, so that moving the project keeps the identity.
            Some(path) => files::display(Path::new(&locate(path, self.root)), self.root),
        });
        for key in SERVER_KEYS {
            identity.push(get(key)?.unwrap_or_default().to_lowercase());
        }

        let shown = [
            &DATABASE_KEYS[..],
            &SCHEMA_KEYS,
            &SERVER_KEYS,
            &DESCRIPTIVE_KEYS,
        ]
        .concat();
        let mut fields: Map = (shown.into_iter())
            .filter_map(|key| {
                Some((
                    key.to_owned(),
                    without_credentials(&self.render(output, key, EnvAccess::Public).ok()??).into(),
                ))
            })
            .collect();
        if let Some(path) = path.filter(|path| !is_secret(path) && !path.contains(['=', '@'])) {
            fields.insert("path".to_owned(), path.into());
        }
        let threads = get("threads")?.map(|text| text.trim().parse::<usize>());
        // Spark and ClickHouse profiles have a `cluster` of their own, which is no URL.
        let cluster = get("cluster")?.filter(|it| adapter == "duckdb" || it.contains("://"));
        let cluster_threshold = match get("cluster_threshold")?.map(|it| it.trim().parse()) {
            Some(Err(_)) if env != EnvAccess::Optional => {
                return Err("`cluster_threshold` must be a size such as 2GB, or 0".to_owned());
            }
            size => size
                .and_then(Result::ok)
                .map(|size: bytesize::ByteSize| size.0),
        };
        Ok(Target {
            name: name.to_owned(),
            cluster,
            cluster_threshold,
            adapter: Some(adapter),
            database,
            schema,
            threads: match threads {
                Some(Err(_)) if env != EnvAccess::Optional => {
                    return Err("`threads` must be a whole number".to_owned());
                }
                other => other.and_then(Result::ok).filter(|threads| *threads > 0),
            },
            lake: locate(&lake, self.root),
            names_lake,
            database_file,
            stores: match env {
                EnvAccess::Optional => Stores::default(),
                _ => self.stores(output).hiding(secrets),
            },
            warehouse: Some(warehouse(&identity)),
            external_root,
            attached: self.attached(output),
            fields,
        })
    }

    fn stores(&self, output: &Map) -> Stores {
        let scope = self.scope.clone().with_env(EnvAccess::Secrets);
        secrets::stores(output, &|value| self.templates.render_value(value, &scope))
    }

    fn attached(&self, output: &Map) -> Vec<String> {
        let entries = output.get("attach").and_then(Json::as_array);
        let name = |entry: &Map| {
            let get = |key| self.render(entry, key, EnvAccess::Optional).ok().flatten();
            get("alias").or_else(|| duckdb_database(get("path").as_deref()).ok())
        };
        (entries.into_iter().flatten())
            .filter_map(|entry| Some(name(entry.as_object()?)?.to_lowercase()))
            .collect()
    }
}

/// Hashes a warehouse's identity: its type, its path and the values of [`SERVER_KEYS`].
fn warehouse(identity: &[String]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(identity.join("\n").as_bytes())
}

/// The warehouse hash of the DuckDB file at `path`.
pub(super) fn warehouse_of_file(path: String) -> u64 {
    let mut identity = vec!["duckdb".to_owned(), path];
    identity.extend(SERVER_KEYS.map(|_| String::new()));
    warehouse(&identity)
}

/// The name that DuckDB gives the database at `path`.
fn duckdb_database(path: Option<&str>) -> Result<String, String> {
    let path = match path {
        None | Some(":memory:") => return Ok("memory".to_owned()),
        Some("md:" | "motherduck:") => return Ok("my_db".to_owned()),
        Some(path) => path,
    };
    let file = path.rsplit(['/', '\\', ':']).next().unwrap_or(path);
    let stem = file.split('.').find(|part| !part.is_empty());
    // A connection string may hold a password, and no part of it may become a folder's name.
    let is_connection = (path.starts_with("ducklake:") && path.contains(['=', '@']))
        || (path.contains(':') && file.contains(['=', '@']));
    (stem.filter(|_| !is_connection).map(str::to_owned))
        .ok_or_else(|| "`path` does not name a database; add `database:`".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn databases_are_named_as_duckdb_names_them() {
        for (path, name) in [
            ("../data/my.db.duckdb", "my"),
            (r"C:\data\.shop.db", "shop"),
            ("md:shop", "shop"),
            ("ducklake:sqlite:meta.sqlite", "meta"),
            (":memory:", "memory"),
        ] {
            assert_eq!(duckdb_database(Some(path)).unwrap(), name);
        }
        assert!(duckdb_database(Some("ducklake:postgres:dbname=a password=b")).is_err());
    }
}
