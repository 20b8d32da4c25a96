//! `format('{}', ...)` and `printf('%s', ...)`.

use super::spec::{Align, Spec, Value};
use crate::sql::functions::prelude::*;

/// The most that a width or a precision may ask for.
const MAX_WIDTH: usize = 10_000;

pub(super) fn format(args: Vec<Typed>) -> Result<Expr> {
    call("format", args, braces)
}

pub(super) fn printf(args: Vec<Typed>) -> Result<Expr> {
    call("printf", args, percents)
}

fn call(
    name: &str,
    args: Vec<Typed>,
    write: fn(&mut Template, &mut TextBuffer) -> Result<()>,
) -> Result<Expr> {
    let usage = format!("{name}(format, value, ...)");
    let mut args = args.into_iter();
    let Some(format) = args.next() else {
        return plan_err!("{usage} needs a format");
    };
    let (mut exprs, mut types) = (vec![implicit(format, &TEXT, &usage)?], Vec::new());
    for arg in args {
        let to = match arg.value_type() {
            DataType::Boolean => DataType::Boolean,
            found if found.is_integer() || *found == HUGEINT => HUGEINT,
            found if found.is_numeric() => DataType::Float64,
            _ => TEXT,
        };
        exprs.push(convert(arg, &to));
        types.push(to);
    }
    let kernel = Kernel::text(name, move |row, out| {
        let mut template = Template {
            rest: row.text(0),
            row,
            types: &types,
            used: 0,
            numbered: false,
        };
        write(&mut template, out)
    });
    Ok(kernel.call(exprs))
}

/// What is left of a format, and the values for it.
struct Template<'a> {
    rest: &'a str,
    row: &'a Row<'a>,
    types: &'a [DataType],
    used: usize,
    numbered: bool,
}

impl<'a> Template<'a> {
    /// Takes the next character if it is one of `choices`, which are ASCII.
    #[inline]
    fn take(&mut self, choices: &str) -> Option<char> {
        self.rest
            .starts_with(|c| choices.bytes().any(|choice| char::from(choice) == c))
            .then(|| self.next())?
    }

    #[inline]
    fn next(&mut self) -> Option<char> {
        let first = self.rest.chars().next()?;
        self.rest = &self.rest[first.len_utf8()..];
        Some(first)
    }

    fn number(&mut self) -> Result<Option<usize>> {
        let length = self.rest.bytes().take_while(u8::is_ascii_digit).count();
        let (digits, rest) = self.rest.split_at(length);
        self.rest = rest;
        match digits.parse::<usize>() {
            Ok(number @ ..=MAX_WIDTH) => Ok(Some(number)),
            _ if digits.is_empty() => Ok(None),
            _ => self.invalid("has too large a number"),
        }
    }

    /// The value with this index, or else the next one.
    fn value(&mut self, index: Option<usize>) -> Result<Value<'a>> {
        self.numbered |= index.is_some();
        self.used += usize::from(index.is_none());
        if self.numbered && self.used > 0 {
            return self.invalid("numbers some of its values but not all");
        }
        let index = index.unwrap_or_else(|| self.used - 1);
        Ok(match self.types.get(index) {
            None => return self.invalid("needs more values"),
            Some(DataType::Boolean) => Value::Boolean(self.row.boolean(index + 1)),
            Some(DataType::Float64) => Value::Float(self.row.double(index + 1)),
            Some(DataType::Decimal128(..)) => Value::Integer(self.row.decimal(index + 1)),
            Some(_) => Value::Text(self.row.text(index + 1)),
        })
    }

    /// A width or precision that is written out, or else given by a value: `*` or `{}`.
    fn size(&mut self, placeholder: &str) -> Result<Option<usize>> {
        let Some(rest) = self.rest.strip_prefix(placeholder) else {
            return self.number();
        };
        self.rest = rest;
        match self.value(None)? {
            Value::Integer(size @ 0..) if size <= MAX_WIDTH as i128 => Ok(Some(size as usize)),
            _ => self.invalid("needs a small integer for a width or precision"),
        }
    }

    fn invalid<T>(&self, cause: &str) -> Result<T> {
        exec_err!("the format '{}' {cause}", self.row.text(0))
    }
}

/// `{[index][:[[fill]align][sign][#][0][width][thousands][.precision][letter]]}`
fn braces(template: &mut Template, out: &mut TextBuffer) -> Result<()> {
    while let Some(c) = template.next() {
        match c {
            '{' if template.take("{").is_none() => {
                let index = template.number()?;
                let value = template.value(index)?;
                let spec = match template.take(":") {
                    Some(_) => brace_spec(template)?,
                    None => Spec::default(),
                };
                if template.take("}").is_none() {
                    return template.invalid("has a field that is not closed or not understood");
                }
                if matches!(value, Value::Integer(_)) && spec.precision.is_some() {
                    return template.invalid("has a precision for an integer; cast it to DOUBLE");
                }
                spec.write(value, out)?;
            }
            '}' if template.take("}").is_none() => {
                return template.invalid("has a lone }; write }}");
            }
            _ => out.push_char(c),
        }
    }
    Ok(())
}

fn brace_spec(template: &mut Template) -> Result<Spec> {
    const ALIGNS: &str = "<>^=";
    let mut spec = Spec::default();
    let second = template.rest.chars().nth(1);
    if !template.rest.starts_with('}') && second.is_some_and(|c| ALIGNS.contains(c)) {
        spec.fill = template.next();
    }
    spec.align = template.take(ALIGNS).map(|symbol| match symbol {
        '<' => Align::Left,
        '>' => Align::Right,
        '^' => Align::Center,
        _ => Align::Digits,
    });
    spec.sign = template.take("+- ").filter(|sign| *sign != '-');
    spec.thousands = thousands(template);
    spec.alternate = template.take("#").is_some();
    if template.take("0").is_some() {
        (spec.fill, spec.align) = (Some('0'), Some(Align::Digits));
    }
    spec.width = template.size("{}")?.unwrap_or(0);
    spec.thousands = spec.thousands.or_else(|| thousands(template));
    if template.take(".").is_some() {
        spec.precision = template.size("{}")?;
    }
    if !template.rest.starts_with('}') {
        spec.kind = template.next();
    }
    Ok(spec)
}

fn thousands(template: &mut Template) -> Option<char> {
    match template.take(",_'t")? {
        't' => template.next(),
        separator => Some(separator),
    }
}

/// `%[index$][flags][width][.precision][length]letter`
fn percents(template: &mut Template, out: &mut TextBuffer) -> Result<()> {
    while let Some(c) = template.next() {
        if c != '%' || template.take("%").is_some() {
            out.push_char(c);
            continue;
        }
        let start = template.rest;
        let index = match (template.number()?, template.take("$")) {
            (Some(position @ 1..), Some(_)) => Some(position - 1),
            _ => {
                template.rest = start;
                None
            }
        };
        let mut spec = percent_spec(template)?;
        let value = match (template.value(index)?, spec.kind) {
            (Value::Integer(code), Some('c')) => {
                let letter = u32::try_from(code).ok().and_then(char::from_u32);
                let letter =
                    letter.ok_or_else(|| exec_datafusion_err!("{code} is not a code point"))?;
                spec.kind = None;
                spec.write(Value::Text(&letter.to_string()), out)?;
                continue;
            }
            (Value::Integer(number @ ..0), Some('u' | 'b' | 'o' | 'x' | 'X')) => {
                Value::Integer((number as u64).into())
            }
            (value, _) => value,
        };
        if matches!(spec.kind, Some('i' | 'u')) {
            spec.kind = Some('d');
        }
        if matches!(value, Value::Text(_)) {
            spec.fill = None;
        }
        spec.write(value, out)?;
    }
    Ok(())
}

fn percent_spec(template: &mut Template) -> Result<Spec> {
    let mut spec = Spec {
        align: Some(Align::Right),
        ..Spec::default()
    };
    while let Some(flag) = template.take("-+ 0#,'_") {
        match flag {
            '-' => (spec.fill, spec.align) = (None, Some(Align::Left)),
            '0' if spec.align == Some(Align::Left) => {}
            '0' => (spec.fill, spec.align) = (Some('0'), Some(Align::Digits)),
            '+' => spec.sign = Some('+'),
            ' ' => spec.sign = spec.sign.or(Some(' ')),
            '#' => spec.alternate = true,
            separator => spec.thousands = Some(separator),
        }
    }
    spec.width = template.size("*")?.unwrap_or(0);
    let point = template.take(".").is_some();
    let precision = if point { template.size("*")? } else { None };
    while template.take("hljztL").is_some() {}
    spec.kind = template.next();
    match spec.kind {
        None => return template.invalid("ends in the middle of a specifier; write %% for a %"),
        // `%.d` separates thousands with points.
        Some('d' | 'i') if point && precision.is_none() => spec.thousands = Some('.'),
        _ => spec.precision = point.then_some(precision.unwrap_or(0)),
    }
    Ok(spec)
}
