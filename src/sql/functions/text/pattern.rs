//! DuckDB's regular expressions, which are RE2's, and its globs, as patterns of the `regex` crate.

use datafusion::common::{Result, exec_datafusion_err, plan_err};
use regex_automata::util::syntax;
use regex_syntax::hir::{Hir, Look};

use super::matcher::Pattern;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) enum Syntax {
    #[default]
    Re2,
    Literal,
    Glob,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Options {
    pub syntax: Syntax,
    /// The pattern must match all of the text.
    pub whole: bool,
    pub any_case: bool,
    pub dot_matches_newline: bool,
    /// `g`: replace every match.
    pub global: bool,
    /// `k`: without a match, extract the text itself.
    pub keep: bool,
}

impl Options {
    /// From letters such as `gi`. `own` are those that only this function takes.
    pub fn parse(letters: &str, own: &str) -> Result<Self> {
        let mut options = Self::default();
        for letter in letters.chars().filter(|letter| !letter.is_whitespace()) {
            match letter {
                'c' | 'i' => options.any_case = letter == 'i',
                'l' => options.syntax = Syntax::Literal,
                'm' | 'n' | 'p' | 's' => options.dot_matches_newline = letter == 's',
                'g' if own.contains(letter) => options.global = true,
                'k' if own.contains(letter) => options.keep = true,
                _ => {
                    return plan_err!(
                        "'{letter}' is not an option of this function; use any of cilmnps{own}"
                    );
                }
            }
        }
        Ok(options)
    }

    /// Tells kernels with other options apart.
    pub fn key(self) -> String {
        let flags = [
            self.whole,
            self.any_case,
            self.dot_matches_newline,
            self.global,
            self.keep,
        ];
        let set = "wisgk"
            .chars()
            .zip(flags)
            .filter_map(|(letter, set)| set.then_some(letter));
        format!("{:?}{}", self.syntax, set.collect::<String>())
    }

    pub fn compile(self, pattern: &str) -> Result<Pattern> {
        let invalid =
            |cause: &str| exec_datafusion_err!("'{pattern}' is no regular expression: {cause}");
        let source = match self.syntax {
            Syntax::Re2 => from_re2(pattern).map_err(invalid)?,
            Syntax::Literal => regex::escape(pattern),
            Syntax::Glob => from_glob(pattern).unwrap_or_else(|| NOTHING.to_owned()),
        };
        let config = syntax::Config::new().case_insensitive(self.any_case);
        let config = config.dot_matches_new_line(self.dot_matches_newline);
        let mut tree = syntax::parse_with(&source, &config).map_err(|error| {
            let message = error.to_string();
            invalid(message.rsplit("error: ").next().unwrap_or(&message))
        })?;
        if self.whole {
            tree = Hir::concat(vec![Hir::look(Look::Start), tree, Hir::look(Look::End)]);
        }
        Pattern::new(&tree).ok_or_else(|| invalid("it is too large"))
    }
}

const NOTHING: &str = r"[^\s\S]";

type Translated<T> = Result<T, &'static str>;

fn next(rest: &mut &str) -> Option<char> {
    let mut chars = rest.chars();
    let first = chars.next()?;
    *rest = chars.as_str();
    Some(first)
}

fn skip(rest: &mut &str, start: &str) -> bool {
    rest.strip_prefix(start)
        .map(|after| *rest = after)
        .is_some()
}

/// Takes everything up to `end` off `rest`, and `end` too.
fn until<'a>(rest: &mut &'a str, end: &str) -> Option<&'a str> {
    let (inside, after) = rest.split_once(end)?;
    *rest = after;
    Some(inside)
}

fn literal(c: char) -> String {
    regex::escape(c.encode_utf8(&mut [0; 4]))
}

/// RE2 keeps `\d`, `\s`, `\w` and `\b` to ASCII, takes more characters literally, and has `\Q...\E`.
fn from_re2(mut rest: &str) -> Translated<String> {
    let mut source = String::with_capacity(rest.len());
    while let Some(c) = next(&mut rest) {
        match c {
            '\\' if skip(&mut rest, "Q") => {
                let quoted = until(&mut rest, r"\E").unwrap_or_else(|| std::mem::take(&mut rest));
                source += &regex::escape(quoted);
            }
            '\\' => match escape(&mut rest)? {
                Escaped::Char(c) => source += &literal(c),
                Escaped::Other(written) => source += &written,
            },
            '[' => source += &class(&mut rest)?,
            '{' if !is_repetition(rest) => source += r"\{",
            _ => source.push(c),
        }
    }
    Ok(source)
}

/// Whether `rest`, which follows a brace, starts with `2}`, `2,}` or `2,5}`.
fn is_repetition(rest: &str) -> bool {
    rest.split_once('}').is_some_and(|(inside, _)| {
        let (least, most) = inside.split_once(',').unwrap_or((inside, ""));
        let mut digits = least.bytes().chain(most.bytes());
        !least.is_empty() && digits.all(|byte| byte.is_ascii_digit())
    })
}

enum Escaped {
    Char(char),
    /// A class or an assertion.
    Other(String),
}

/// Reads what follows a backslash.
fn escape(rest: &mut &str) -> Translated<Escaped> {
    const UNKNOWN: &str = "it has an unknown escape sequence";
    let code = |digits: &str, radix: u32| {
        let found = u32::from_str_radix(digits, radix)
            .ok()
            .and_then(char::from_u32);
        found.map(Escaped::Char).ok_or(UNKNOWN)
    };
    let octal = rest
        .bytes()
        .take(3)
        .take_while(|byte| (b'0'..b'8').contains(byte))
        .count();
    if octal > 1 || rest.starts_with('0') {
        let (digits, after) = rest.split_at(octal);
        *rest = after;
        return code(digits, 8);
    }
    let other = |written: &str| Ok(Escaped::Other(written.to_owned()));
    match next(rest).ok_or("it ends with a backslash")? {
        'd' => other("[0-9]"),
        'D' => other("[^0-9]"),
        's' => other(r"[\t\n\f\r ]"),
        'S' => other(r"[^\t\n\f\r ]"),
        'w' => other("[0-9A-Za-z_]"),
        'W' => other("[^0-9A-Za-z_]"),
        'b' => other(r"(?-u:\b)"),
        'B' => other(r"(?-u:\B)"),
        'A' => other(r"\A"),
        'z' => other(r"\z"),
        'a' => Ok(Escaped::Char('\x07')),
        'f' => Ok(Escaped::Char('\x0c')),
        'n' => Ok(Escaped::Char('\n')),
        'r' => Ok(Escaped::Char('\r')),
        't' => Ok(Escaped::Char('\t')),
        'v' => Ok(Escaped::Char('\x0b')),
        'x' if skip(rest, "{") => code(until(rest, "}").ok_or(UNKNOWN)?, 16),
        'x' => {
            let (digits, after) = rest.split_at_checked(2).ok_or(UNKNOWN)?;
            *rest = after;
            code(digits, 16)
        }
        letter @ ('p' | 'P') if skip(rest, "{") => {
            let negated = skip(rest, "^") != (letter == 'P');
            let name = until(rest, "}").ok_or(UNKNOWN)?;
            other(&format!(r"\{}{{{name}}}", if negated { 'P' } else { 'p' }))
        }
        letter @ ('p' | 'P') => other(&format!(r"\{letter}{}", next(rest).ok_or(UNKNOWN)?)),
        '1'..='9' => Err("back references are not supported"),
        c if c.is_ascii() && !c.is_ascii_alphanumeric() => Ok(Escaped::Char(c)),
        _ => Err(UNKNOWN),
    }
}

/// Reads a class after its `[`. In RE2, classes do not nest, and `&&` and `--` mean nothing.
fn class(rest: &mut &str) -> Translated<String> {
    let member = |rest: &mut &str| match next(rest).ok_or("a ] is missing")? {
        '\\' if rest.starts_with(['b', 'B']) => Err("a class cannot hold a word boundary"),
        '\\' => escape(rest),
        c => Ok(Escaped::Char(c)),
    };
    let mut source = String::from(if skip(rest, "^") { "[^" } else { "[" });
    loop {
        if rest.starts_with("[:")
            && let Some(name) = until(rest, ":]")
        {
            source += &format!("{name}:]");
        } else {
            match member(rest)? {
                Escaped::Other(written) => source += &written,
                Escaped::Char(low) if !rest.starts_with("-]") && skip(rest, "-") => {
                    let Escaped::Char(high) = member(rest)? else {
                        return Err("a range must end with a character");
                    };
                    source += &format!("{}-{}", literal(low), literal(high));
                }
                Escaped::Char(c) => source += &literal(c),
            }
        }
        if skip(rest, "]") {
            return Ok(source + "]");
        }
    }
}

/// `None` for a glob that is cut short, which matches nothing.
fn from_glob(mut rest: &str) -> Option<String> {
    let unescaped = |rest: &mut &str| {
        skip(rest, "\\");
        next(rest)
    };
    let mut source = String::from("(?s)");
    while !rest.is_empty() {
        if skip(&mut rest, "*") {
            source += ".*";
        } else if skip(&mut rest, "?") {
            source += ".";
        } else if skip(&mut rest, "[") {
            source += if skip(&mut rest, "!") { "[^" } else { "[" };
            loop {
                let low = next(&mut rest)?;
                let ranged = !rest.starts_with("-]") && skip(&mut rest, "-");
                let high = if ranged { next(&mut rest)? } else { low };
                source += &match low <= high {
                    true => format!("{}-{}", literal(low), literal(high)),
                    false => NOTHING.to_owned(),
                };
                if skip(&mut rest, "]") {
                    break;
                }
            }
            source += "]";
        } else {
            source += &literal(unescaped(&mut rest)?);
        }
    }
    Some(source)
}
