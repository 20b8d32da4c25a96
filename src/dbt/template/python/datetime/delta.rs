//! Python's `timedelta`.

use std::cmp::Ordering;

use chrono::TimeDelta;

use super::Moment;
use crate::dbt::template::python::{
    Args, Interpreter, Object, Operator, Result, Value, fail, number,
};

const SECOND: i128 = 1_000_000;
const DAY: i128 = 86_400 * SECOND;

#[derive(Clone, Copy)]
pub struct Delta(pub TimeDelta);

impl Delta {
    pub(super) fn new(args: Args) -> Result<Self> {
        let names = [
            "days",
            "seconds",
            "microseconds",
            "milliseconds",
            "minutes",
            "hours",
            "weeks",
        ];
        let units = [DAY, SECOND, 1, 1000, 60 * SECOND, 3600 * SECOND, 7 * DAY];
        let mut total = Value::Int(0);
        for (count, unit) in args.bind(names)?.iter().zip(units) {
            let count = count.or(0_i64);
            if count.defined()?.as_float().is_none() {
                return fail(format!(
                    "timedelta() takes numbers, not {}",
                    count.type_name()
                ));
            }
            let micros = count.operate(Operator::Multiply, &Value::Int(unit))?;
            total = total.operate(Operator::Add, &micros)?;
        }
        Self::of_micros(&total)
    }

    fn of_micros(micros: &Value) -> Result<Self> {
        let micros = number::to_int(&number::round(micros, 0)?, 10);
        match micros.and_then(|micros| i64::try_from(micros).ok()) {
            Some(micros) => Ok(Self(TimeDelta::microseconds(micros))),
            None => fail("this timedelta is too long"),
        }
    }

    fn micros(self) -> i128 {
        self.0.num_microseconds().unwrap_or(i64::MAX).into()
    }

    /// Days, seconds and microseconds, of which only the first can be negative.
    fn parts(self) -> [(&'static str, i128); 3] {
        let rest = self.micros().rem_euclid(DAY);
        [
            ("days", self.micros().div_euclid(DAY)),
            ("seconds", rest / SECOND),
            ("microseconds", rest % SECOND),
        ]
    }
}

impl Object for Delta {
    fn type_name(&self) -> &'static str {
        "a timedelta"
    }

    fn text(&self) -> String {
        let [days, seconds, micros] = self.parts().map(|(_, count)| count);
        let days = match days {
            0 => String::new(),
            1 | -1 => format!("{days} day, "),
            _ => format!("{days} days, "),
        };
        let fraction = match micros {
            0 => String::new(),
            _ => format!(".{micros:06}"),
        };
        let (hours, minutes, seconds) = (seconds / 3600, seconds / 60 % 60, seconds % 60);
        format!("{days}{hours}:{minutes:02}:{seconds:02}{fraction}")
    }

    fn repr(&self) -> String {
        let parts = self.parts().into_iter().filter(|(_, count)| *count != 0);
        let parts: Vec<_> = parts
            .map(|(name, count)| format!("{name}={count}"))
            .collect();
        let zero = if parts.is_empty() { "0" } else { "" };
        format!("datetime.timedelta({zero}{})", parts.join(", "))
    }

    fn is_true(&self) -> bool {
        !self.0.is_zero()
    }

    fn attribute(&self, name: &str) -> Option<Value> {
        let part = self.parts().into_iter().find(|(part, _)| *part == name);
        part.map(|(_, count)| Value::Int(count))
    }

    fn attributes(&self) -> Vec<String> {
        self.parts().map(|(name, _)| name.to_owned()).into()
    }

    fn methods(&self) -> &'static str {
        "total_seconds"
    }

    fn call_method(&self, _: &mut dyn Interpreter, _: &str, _: Args) -> Result<Value> {
        Ok(Value::Float(self.micros() as f64 / 1e6))
    }

    fn compare(&self, other: &Value) -> Option<Ordering> {
        Some(self.0.cmp(&other.downcast::<Self>()?.0))
    }

    fn operate(&self, operator: Operator, other: &Value) -> Option<Result<Value>> {
        use Operator::{Add, Divide, FloorDivide, Multiply, Remainder, Subtract};
        let ours = Value::Int(self.micros());
        let theirs = other.downcast::<Self>().map(|it| Value::Int(it.micros()));
        let micros = match (operator, theirs) {
            (Add | Subtract | Remainder, Some(theirs)) => ours.operate(operator, &theirs),
            (Divide | FloorDivide, Some(theirs)) => return Some(ours.operate(operator, &theirs)),
            (Multiply | Divide | FloorDivide, None) if other.as_float().is_some() => {
                ours.operate(operator, other)
            }
            (Add, None) => {
                return other
                    .downcast::<Moment>()?
                    .operate(Add, &Value::object(*self));
            }
            _ => return None,
        };
        Some(micros.and_then(|micros| Self::of_micros(&micros).map(Value::object)))
    }
}
