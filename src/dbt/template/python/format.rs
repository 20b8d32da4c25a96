//! `'%05.2f' % x` and `'{:>8,.2f}'.format(x)`.

use bigdecimal::RoundingMode;

use super::datetime::Moment;
use super::{Args, EvalError, Result, Value, check_size, fail, number};

/// Rust's formatter panics on a huge precision, and no float has this many digits.
const MAX_PRECISION: usize = 2000;

/// How one value is laid out.
#[derive(Default)]
struct FormatSpec {
    fill: Option<char>,
    align: Option<char>,
    sign: Option<char>,
    has_prefix: bool,
    width: usize,
    grouping: Option<char>,
    precision: Option<usize>,
    kind: Option<char>,
}

/// Takes the next character if it is one of `choices`.
fn eat(rest: &mut &str, choices: &str) -> Option<char> {
    let next = rest.chars().next().filter(|c| choices.contains(*c))?;
    *rest = &rest[next.len_utf8()..];
    Some(next)
}

fn eat_number(rest: &mut &str) -> usize {
    let digits = std::iter::from_fn(|| eat(rest, "0123456789")?.to_digit(10));
    digits.fold(0, |sum: usize, digit| {
        sum.saturating_mul(10).saturating_add(digit as usize)
    })
}

impl FormatSpec {
    fn parse(text: &str) -> Result<Self> {
        let (mut spec, mut rest) = (Self::default(), text);
        let mut chars = text.chars();
        if let Some(fill) = chars.next()
            && chars.as_str().starts_with(['<', '>', '=', '^'])
        {
            (spec.fill, rest) = (Some(fill), chars.as_str());
        }
        spec.align = eat(&mut rest, "<>=^");
        spec.sign = eat(&mut rest, "+- ");
        spec.has_prefix = eat(&mut rest, "#").is_some();
        if eat(&mut rest, "0").is_some() {
            spec.fill.get_or_insert('0');
            spec.align.get_or_insert('=');
        }
        spec.width = eat_number(&mut rest);
        spec.grouping = eat(&mut rest, ",_");
        spec.precision = eat(&mut rest, ".").map(|_| eat_number(&mut rest));
        spec.kind = eat(&mut rest, "sbcdoxXneEfFgG%");
        match rest {
            "" => Ok(spec),
            _ => fail(format!("`{text}` is not a format")),
        }
    }

    fn apply(&self, value: &Value) -> Result<String> {
        check_size(self.width)?;
        let is_number = value.as_float().is_some();
        let (lead, body, align) = match self.kind {
            Some('c') => {
                let code = value
                    .as_int()
                    .and_then(|it| char::from_u32(it.try_into().ok()?));
                let body = code.map_or_else(|| value.to_string(), String::from);
                (String::new(), body, '>')
            }
            Some(kind) if kind != 's' && !is_number => {
                let found = value.defined()?.type_name();
                return fail(format!("the format `{kind}` needs a number, not {found}"));
            }
            kind if kind == Some('s') || !is_number => {
                let text = value.to_string();
                let kept = text.chars().take(self.precision.unwrap_or(usize::MAX));
                (String::new(), kept.collect(), '<')
            }
            _ => {
                let (lead, body) = self.number(value)?;
                (lead, body, '>')
            }
        };
        let gap = self.width.saturating_sub(lead.len() + body.chars().count());
        let fill = |count: usize| self.fill.unwrap_or(' ').to_string().repeat(count);
        Ok(match self.align.unwrap_or(align) {
            '<' => format!("{lead}{body}{}", fill(gap)),
            '^' => format!("{}{lead}{body}{}", fill(gap / 2), fill(gap - gap / 2)),
            '=' => format!("{lead}{}{body}", fill(gap)),
            _ => format!("{}{lead}{body}", fill(gap)),
        })
    }

    /// A number's sign and prefix, and its digits.
    fn number(&self, value: &Value) -> Result<(String, String)> {
        let float = value.as_float().unwrap_or_default();
        let places = self.precision.unwrap_or(6).min(MAX_PRECISION);
        let fixed = |factor: i32| match value {
            Value::Decimal(exact) => (&**exact * bigdecimal::BigDecimal::from(factor))
                .with_scale_round(places as i64, RoundingMode::HalfEven)
                .to_plain_string(),
            _ => format!("{:.places$}", float * f64::from(factor)),
        };
        let whole = value.as_wide_int().map(i128::unsigned_abs);
        let (prefix, digits) = match (self.kind.map(|it| it.to_ascii_lowercase()), whole) {
            (Some('b'), Some(whole)) => ("0b", format!("{whole:b}")),
            (Some('o'), Some(whole)) => ("0o", format!("{whole:o}")),
            (Some('x'), Some(whole)) => ("0x", format!("{whole:x}")),
            (Some('d' | 'n') | None, Some(whole)) => ("", whole.to_string()),
            (Some(kind @ ('b' | 'o' | 'x' | 'd')), None) => {
                return fail(format!("the format `{kind}` needs a whole number"));
            }
            _ if !float.is_finite() => ("", number::float_text(float)),
            (Some('f'), _) => ("", fixed(1)),
            (Some('%'), _) => ("", fixed(100) + "%"),
            (Some('e'), _) => (
                "",
                number::with_long_exponent(&format!("{float:.places$e}")),
            ),
            (None, _) if self.precision.is_none() => ("", value.to_string()),
            _ => ("", general(float, places.max(1))),
        };
        let sign = match self.sign {
            _ if float.is_sign_negative() => "-",
            Some('+') => "+",
            Some(' ') => " ",
            _ => "",
        };
        let lead = format!("{sign}{}", if self.has_prefix { prefix } else { "" });
        let digits = grouped(digits.trim_start_matches('-'), self.grouping);
        Ok(match self.kind {
            Some('X' | 'E' | 'F' | 'G') => (lead.to_uppercase(), digits.to_uppercase()),
            _ => (lead, digits),
        })
    }
}

/// The format `g`: so many significant digits, and no zeros at the end.
fn general(value: f64, digits: usize) -> String {
    let trimmed = |text: &str| match text.contains('.') {
        true => text.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => text.to_owned(),
    };
    let scientific = format!("{value:.places$e}", places = digits - 1);
    let (mantissa, power) = scientific.split_once('e').unwrap_or((&scientific, "0"));
    match power.parse::<i64>().unwrap_or(0) {
        power if (-4..digits as i64).contains(&power) => {
            let places = (digits as i64 - 1 - power) as usize;
            trimmed(&format!("{value:.places$}"))
        }
        power => format!("{}e{power:+03}", trimmed(mantissa)),
    }
}

fn grouped(digits: &str, separator: Option<char>) -> String {
    let whole = digits.bytes().take_while(u8::is_ascii_digit).count();
    let mut out = String::new();
    for (index, c) in digits.char_indices() {
        if (1..whole).contains(&index) && (whole - index).is_multiple_of(3) {
            out.extend(separator);
        }
        out.push(c);
    }
    out
}

/// `template % values`.
pub fn percent(template: &str, values: &Value) -> Result<String> {
    let mut unused = match values {
        Value::Tuple(items) => items.to_vec(),
        other => vec![other.clone()],
    }
    .into_iter();
    let (mut out, mut rest) = (String::new(), template);
    while let Some((before, after)) = rest.split_once('%') {
        out.push_str(before);
        rest = after;
        if eat(&mut rest, "%").is_some() {
            out.push('%');
            continue;
        }
        let value = match rest.strip_prefix('(').and_then(|it| it.split_once(')')) {
            Some((key, after)) => {
                rest = after;
                values.subscript(&key.into()).defined()?.clone()
            }
            None => (unused.next())
                .ok_or_else(|| EvalError::error("the text has more `%` formats than values"))?,
        };
        let flags: String = std::iter::from_fn(|| eat(&mut rest, "-+ #0")).collect();
        let mut spec = FormatSpec {
            align: Some(if flags.contains('-') { '<' } else { '>' }),
            sign: ['+', ' '].into_iter().find(|sign| flags.contains(*sign)),
            has_prefix: flags.contains('#'),
            width: eat_number(&mut rest),
            precision: eat(&mut rest, ".").map(|_| eat_number(&mut rest)),
            kind: eat(&mut rest, "sradiuoxXeEfFgGc"),
            ..FormatSpec::default()
        };
        let value = match spec.kind {
            None => return fail("a `%` in the text starts no format; write `%%` for the sign"),
            Some('r' | 'a') => {
                spec.kind = Some('s');
                value.repr().into()
            }
            Some('d' | 'i' | 'u') => {
                spec.kind = Some('d');
                let whole = value.as_float().and_then(|_| number::to_int(&value, 10));
                whole.map_or(value, Value::Int)
            }
            _ => value,
        };
        if flags.contains('0') && !flags.contains('-') && spec.kind != Some('s') {
            (spec.fill, spec.align) = (Some('0'), Some('='));
        }
        out.push_str(&spec.apply(&value)?);
        check_size(out.len())?;
    }
    if unused.next().is_some() && !matches!(values, Value::Dict(_) | Value::List(_)) {
        return fail("the text has fewer `%` formats than values");
    }
    Ok(out + rest)
}

/// `template.format(...)`.
pub fn braces(template: &str, args: &Args) -> Result<String> {
    fill(template, args, &mut 0, true)
}

/// `next` is the index of the argument for the next `{}`.
fn fill(template: &str, args: &Args, next: &mut usize, may_nest: bool) -> Result<String> {
    let (mut out, mut rest) = (String::new(), template);
    while let Some(at) = rest.find(['{', '}']) {
        out.push_str(&rest[..at]);
        rest = &rest[at..];
        if rest.starts_with("{{") || rest.starts_with("}}") {
            out.push_str(&rest[..1]);
            rest = &rest[2..];
            continue;
        }
        let mut depth = 0;
        let end = rest.find(|c| {
            depth += i32::from(c == '{') - i32::from(c == '}');
            depth <= 0
        });
        let Some(field) = end.and_then(|end| rest.get(1..end)) else {
            return fail("a brace in the text has no partner; write it twice for the brace itself");
        };
        rest = &rest[field.len() + 2..];
        let (name, spec) = field.split_once(':').unwrap_or((field, ""));
        let value = match name.split_once('!') {
            Some((name, "s")) => argument(name, args, next)?.to_string().into(),
            Some((name, _)) => argument(name, args, next)?.repr().into(),
            None => argument(name, args, next)?,
        };
        let spec = match may_nest {
            true => fill(spec, args, next, false)?,
            false => spec.to_owned(),
        };
        out.push_str(&match value.downcast::<Moment>() {
            _ if spec.is_empty() => value.to_string(),
            Some(moment) => moment.strftime(&spec)?,
            None => FormatSpec::parse(&spec)?.apply(&value)?,
        });
        check_size(out.len())?;
    }
    Ok(out + rest)
}

/// What a field such as `0`, `name` or `name.part[1]` stands for.
fn argument(field: &str, args: &Args, next: &mut usize) -> Result<Value> {
    let mut path = field.split(['.', '[']).map(|it| it.trim_end_matches(']'));
    let first = path.next().unwrap_or_default();
    let found = match first.parse::<usize>() {
        Ok(index) => args.positional.get(index),
        Err(_) if first.is_empty() => args.positional.get(std::mem::replace(next, *next + 1)),
        Err(_) => (args.named.iter().find(|(name, _)| &**name == first)).map(|(_, it)| it),
    };
    let Some(found) = found else {
        return fail(format!("format() was given no value for `{{{field}}}`"));
    };
    Ok(path.fold(found.clone(), |owner, part| {
        owner.subscript(
            &part
                .parse::<i64>()
                .map_or_else(|_| part.into(), Value::from),
        )
    }))
}
