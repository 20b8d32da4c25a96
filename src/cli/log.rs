//! Lines on stderr, as text or as dbt's JSON events.

use std::io::Write;
use std::sync::{Arc, OnceLock};

use accrete::{Project, printable};
use chrono::{SecondsFormat, Utc};
use console::{Style, StyledObject};
use serde_json::{Value as Json, json};

use super::globals::{Level, LogArgs, LogFormat};

/// An event's name and code in dbt's logs.
pub(super) type DbtEvent = (&'static str, &'static str);

pub(super) const NOTE: DbtEvent = ("Note", "Z050");

#[derive(Clone)]
pub(super) struct Logger {
    level: Level,
    format: LogFormat,
    /// Known once a project is loaded.
    invocation_id: Arc<OnceLock<String>>,
}

impl Logger {
    pub(super) fn new(args: &LogArgs) -> Self {
        if !args.allows_colors() || args.log_format == LogFormat::Json {
            console::set_colors_enabled_stderr(false);
        }
        Self {
            level: args.level(),
            format: args.log_format,
            invocation_id: Arc::default(),
        }
    }

    pub(super) fn set_invocation(&self, id: &str) {
        self.invocation_id.get_or_init(|| id.to_owned());
    }

    pub(super) fn is_json(&self) -> bool {
        self.format == LogFormat::Json
    }

    pub(super) fn shows(&self, level: Level) -> bool {
        level >= self.level
    }

    pub(super) fn note(&self, message: &str) {
        self.event(Level::Info, NOTE, message, || json!({"msg": message}));
    }

    pub(super) fn warning(&self, message: &str) {
        let label = paint(Style::new().yellow().bold(), "warning:");
        let data = || json!({"msg": message});
        self.labelled(Level::Warn, NOTE, &format!("{label} "), message, data);
    }

    pub(super) fn error(&self, kind: DbtEvent, message: &str) {
        let label = format!("{} ", paint(Style::new().red().bold(), "error:"));
        self.labelled(
            Level::Error,
            kind,
            &label,
            message,
            || json!({"msg": message}),
        );
    }

    /// Writes `line`, or in JSON the event that holds it and `data`.
    pub(super) fn event(
        &self,
        level: Level,
        kind: DbtEvent,
        line: &str,
        data: impl FnOnce() -> Json,
    ) {
        self.labelled(level, kind, "", line, data);
    }

    /// Like [`Self::event`], with a `label` in front. Only the label may hold colour codes.
    pub(super) fn labelled(
        &self,
        level: Level,
        kind: DbtEvent,
        label: &str,
        line: &str,
        data: impl FnOnce() -> Json,
    ) {
        if !self.shows(level) {
            return;
        }
        let line = format!("{label}{}", printable(&Project::reword(line)));
        let line = match self.format {
            LogFormat::Text => format!("{line}\n"),
            LogFormat::Json => {
                let info = json!({
                    "category": "",
                    "code": kind.1,
                    "extra": {},
                    "invocation_id": self.invocation_id.get().map_or("", String::as_str),
                    "level": match level {
                        Level::Debug => "debug",
                        Level::Info => "info",
                        Level::Warn => "warn",
                        Level::Error | Level::None => "error",
                    },
                    "msg": line,
                    "name": kind.0,
                    "pid": std::process::id(),
                    "thread": "MainThread",
                    "ts": Utc::now().to_rfc3339_opts(SecondsFormat::Micros, true),
                });
                let mut data = data();
                if let Some(Json::String(message)) = data.get_mut("msg") {
                    *message = Project::reword(&message);
                }
                printable(&json!({"data": data, "info": info}).to_string()) + "\n"
            }
        };
        // Unlike `eprintln!`, this does not panic on a closed pipe.
        drop(std::io::stderr().write_all(line.as_bytes()));
    }
}

/// `console` leaves the colour out under `NO_COLOR`, and where stderr is no terminal.
pub(super) fn paint(style: Style, text: &str) -> StyledObject<&str> {
    style.for_stderr().apply_to(text)
}

/// Writes a line to stdout. A closed pipe, as after `| head`, is ignored.
pub(super) fn output(line: &str) {
    drop(writeln!(std::io::stdout(), "{}", printable(line)));
}
