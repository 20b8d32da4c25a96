//! `modules.datetime` and `modules.pytz`.

mod delta;
mod moment;
mod zone;

use chrono::{DateTime, Datelike, FixedOffset, NaiveDate, NaiveTime, Utc, Weekday};

pub use delta::Delta;
pub use moment::Moment;
use zone::Zone;
pub use zone::pytz;

use super::{Args, EvalError, Interpreter, Module, Result, Value, fail};
use crate::sql::{TimeDialect, TimeFormat};

pub fn module() -> Value {
    Value::dict([
        (
            "date",
            class(
                "today fromisoformat fromordinal fromisocalendar fromtimestamp",
                date,
            ),
        ),
        (
            "datetime",
            class(
                "now utcnow today strptime strftime fromisoformat fromordinal fromisocalendar \
                 fromtimestamp utcfromtimestamp combine",
                datetime,
            ),
        ),
        ("time", class("fromisoformat", time)),
        (
            "timedelta",
            class("", |_, _, args| Delta::new(args).map(Value::object)),
        ),
    ])
}

fn class(
    functions: &'static str,
    call: fn(&mut dyn Interpreter, &str, Args) -> Result<Value>,
) -> Value {
    Value::object(Module {
        functions,
        call,
        constant: |_| None,
        constructor: Some("new"),
    })
}

fn date(run: &mut dyn Interpreter, name: &str, args: Args) -> Result<Value> {
    Ok(Value::object(Moment::date(
        make(run, name, args)?.local.date(),
    )))
}

fn datetime(run: &mut dyn Interpreter, name: &str, args: Args) -> Result<Value> {
    if name == "strftime" {
        let [time, format] = args.bind(["self", "format"])?;
        return Ok(Moment::of(&time.value()?)?.strftime(format.text()?)?.into());
    }
    make(run, name, args).map(Value::object)
}

fn time(_: &mut dyn Interpreter, name: &str, args: Args) -> Result<Value> {
    let time = match name {
        "new" => Moment::time(NaiveTime::MIN).replace(args)?,
        _ => {
            let text = format!("1900-01-01T{}", args.one("time_string")?);
            Moment::time(from_iso(&text)?.local.time())
        }
    };
    Ok(Value::object(time))
}

fn out_of_range() -> Box<EvalError> {
    EvalError::error("there is no such date or time")
}

/// What the class method `name` gives.
fn make(run: &dyn Interpreter, name: &str, args: Args) -> Result<Moment> {
    let midnight =
        |day: Option<NaiveDate>| Moment::at(day.ok_or_else(out_of_range)?.into(), None).checked();
    let seen_from = |utc: DateTime<Utc>, zone: Option<&Value>| match zone {
        Some(zone) => Moment::from(utc).in_zone(Zone::of(zone)?),
        None if name.starts_with("utc") => Moment::at(utc.naive_utc(), None).checked(),
        None => Moment::at(utc.with_timezone(&chrono::Local).naive_local(), None).checked(),
    };
    match name {
        "now" | "utcnow" | "today" => seen_from(run.now(), args.bind(["tz"])?[0].given()),
        "fromtimestamp" | "utcfromtimestamp" => {
            let [seconds, zone] = args.bind(["timestamp", "tz"])?;
            let micros = seconds
                .value()?
                .as_float()
                .map(|it| (it * 1e6).round() as i64);
            let utc = micros.and_then(DateTime::from_timestamp_micros);
            let utc = utc.filter(|it| (1..10_000).contains(&it.year()));
            seen_from(utc.ok_or_else(out_of_range)?, zone.given())
        }
        "strptime" => {
            let [text, format] = args.bind(["date_string", "format"])?;
            let (text, format) = (text.text()?, format.text()?);
            parse(text, format).map_or_else(
                || fail(format!("`{text}` is not a time of the form `{format}`")),
                Ok,
            )
        }
        "fromisoformat" => from_iso(args.bind(["date_string"])?[0].text()?),
        "fromordinal" => {
            let days = i32::try_from(args.bind(["ordinal"])?[0].int()?).ok();
            midnight(days.and_then(NaiveDate::from_num_days_from_ce_opt))
        }
        "fromisocalendar" => {
            let [year, week, day] = args.bind(["year", "week", "day"])?;
            let (year, week, day) = (year.int()?, week.int()?, day.int()?);
            let found = || {
                let day = Weekday::try_from(u8::try_from(day - 1).ok()?).ok()?;
                NaiveDate::from_isoywd_opt(year.try_into().ok()?, week.try_into().ok()?, day)
            };
            midnight(found())
        }
        "combine" => {
            let [day, time, zone] = args.bind(["date", "time", "tzinfo"])?;
            let (day, time) = (Moment::of(&day.value()?)?, Moment::of(&time.value()?)?);
            let zone = zone.given().map(Zone::of).transpose()?.or(time.zone);
            Ok(Moment::at(
                day.local.date().and_time(time.local.time()),
                zone,
            ))
        }
        _ if args.positional.len() + args.named.len() < 3 => {
            fail("a date needs a year, a month and a day")
        }
        _ => midnight(NaiveDate::from_ymd_opt(1900, 1, 1))?.replace(args),
    }
}

fn from_iso(text: &str) -> Result<Moment> {
    let days = ["%Y-%m-%d", "%Y%m%d"];
    let clocks = ["T%H:%M:%S.%f", "T%H:%M", "T%H%M%S", "T%H", ""];
    let spaced = text.replacen(' ', "T", 1);
    let mut formats = itertools::iproduct!(days, clocks, ["", "%z"]);
    let found = formats.find_map(|(day, clock, zone)| parse(&spaced, &[day, clock, zone].concat()));
    found.ok_or_else(|| EvalError::error(format!("`{text}` is not an ISO date or time")))
}

/// `strptime`, in which what is left out is that of 1900-01-01 00:00:00.
fn parse(text: &str, format: &str) -> Option<Moment> {
    let format = TimeFormat::new(format, TimeDialect::Python).ok()?;
    let (fields, _) = format
        .parse_start(text)
        .filter(|(_, rest)| rest.is_empty())?;
    let seconds = fields.days()? * 86_400 + fields.seconds()?;
    let time = DateTime::from_timestamp(seconds, u32::try_from(fields.nanos / 1000 * 1000).ok()?)?;
    let zone = fields
        .offset()
        .and_then(FixedOffset::east_opt)
        .map(Zone::Fixed);
    Moment::at(time.naive_utc(), zone).checked().ok()
}
