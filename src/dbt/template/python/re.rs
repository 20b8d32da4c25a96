//! `modules.re`.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use fancy_regex::Regex;
use parking_lot::Mutex;

use super::{
    Arg, Args, EvalError, Interpreter, Module, Name, Object, Result, Value, check_length,
    check_size, fail,
};

/// Each flag's letter within a pattern, its names and its number.
const FLAGS: [(char, [&str; 2], i64); 6] = [
    ('i', ["I", "IGNORECASE"], 2),
    ('m', ["M", "MULTILINE"], 8),
    ('s', ["S", "DOTALL"], 16),
    ('u', ["U", "UNICODE"], 32),
    ('x', ["X", "VERBOSE"], 64),
    ('a', ["A", "ASCII"], 256),
];
const METHODS: &str = "findall finditer fullmatch match search split sub subn";

pub fn module() -> Value {
    Value::object(Module {
        functions: "compile escape findall finditer fullmatch match search split sub subn",
        call,
        constant: |name| {
            let flag = FLAGS.iter().find(|(_, names, _)| names.contains(&name));
            flag.map(|(.., number)| Value::from(*number))
        },
        constructor: None,
    })
}

fn call(run: &mut dyn Interpreter, name: &str, mut args: Args) -> Result<Value> {
    if name == "escape" {
        let text = args.one("pattern")?.to_string();
        let is_special = |c: char| "()[]{}?*+-|^$\\.&~# \t\n\r".contains(c);
        let chars = text
            .chars()
            .flat_map(|c| [is_special(c).then_some('\\'), Some(c)]);
        return Ok(chars.flatten().collect::<String>().into());
    }
    let flags_at = match name {
        "compile" => 1,
        "split" => 3,
        "sub" | "subn" => 4,
        _ => 2,
    };
    let flags = match args.positional.len() > flags_at {
        true => args.positional.remove(flags_at).as_int().unwrap_or(0),
        false => args.take("flags").int_or(0)?,
    };
    let given = match args.positional.is_empty() {
        true => args.take("pattern").value()?,
        false => args.positional.remove(0),
    };
    let pattern = match (given.defined()?, given.downcast::<Pattern>()) {
        (_, Some(pattern)) => pattern.clone(),
        (Value::Str(text), _) => Pattern {
            text: text.clone(),
            flags,
        },
        (other, _) => return fail(format!("a pattern is text, not {}", other.type_name())),
    };
    match name {
        "compile" => pattern.regex("", "").map(|_| Value::object(pattern)),
        _ => pattern.call_method(run, name, args),
    }
}

#[derive(Clone)]
struct Pattern {
    text: Name,
    flags: i64,
}

impl Pattern {
    /// Compiles the pattern, with a cache: compiling takes far longer than matching, and a macro runs for many nodes.
    fn regex(&self, before: &str, after: &str) -> Result<Arc<Regex>> {
        static COMPILED: LazyLock<Mutex<HashMap<String, Arc<Regex>>>> =
            LazyLock::new(Mutex::default);
        let (flags, body) = translate(&self.text, self.flags);
        let ours = format!("{before}(?{flags}:{body}){after}");
        if let Some(known) = COMPILED.lock().get(&ours) {
            return Ok(Arc::clone(known));
        }
        let regex = stacker::maybe_grow(1 << 20, 8 << 20, || Regex::new(&ours).map_err(invalid))?;
        let (regex, mut compiled) = (Arc::new(regex), COMPILED.lock());
        if compiled.len() > 500 {
            compiled.clear();
        }
        compiled.insert(ours, Arc::clone(&regex));
        Ok(regex)
    }

    fn matches(&self, method: &str, text: &str, most: usize) -> Result<Vec<Match>> {
        let regex = match method {
            "match" => self.regex(r"\A", "")?,
            "fullmatch" => self.regex(r"\A", r"\z")?,
            _ => self.regex("", "")?,
        };
        let (shared, mut found, mut from) = (Name::from(text), Vec::new(), 0);
        while found.len() < most
            && let Some(groups) = regex.captures_from_pos(text, from).map_err(invalid)?
        {
            let groups = groups.iter().map(|group| Some(group?.range())).collect();
            let next = Match {
                regex: Arc::clone(&regex),
                text: shared.clone(),
                groups,
            };
            let Range { start, end } = next.whole();
            found.push(next);
            check_length(found.len())?;
            from = match text[end..].chars().next() {
                _ if start < end => end,
                Some(c) => end + c.len_utf8(),
                None => break,
            };
        }
        Ok(found)
    }

    fn substitute(&self, run: &mut dyn Interpreter, args: Args) -> Result<(String, usize)> {
        let [with, text, count] = args.bind(["repl", "string", "count"])?;
        let (with, text) = (with.value()?, text.text()?);
        let matches = self.matches("sub", text, most(&count)?)?;
        let (mut out, mut from, count) = (String::new(), 0, matches.len());
        for found in matches {
            let whole = found.whole();
            out.push_str(text.get(from..whole.start).unwrap_or_default());
            out.push_str(&match with.as_str() {
                Some(template) => found.expand(template)?,
                None => run
                    .call(&with, Args::of([Value::object(found)]))?
                    .to_string(),
            });
            check_size(out.len())?;
            from = whole.end;
        }
        Ok((out + &text[from..], count))
    }
}

/// Zero means all.
fn most(count: &Arg) -> Result<usize> {
    Ok(count.count_or(0)?.wrapping_sub(1).saturating_add(1))
}

fn invalid(error: fancy_regex::Error) -> Box<EvalError> {
    EvalError::error(format!("the regular expression does not work: {error}"))
}

impl Object for Pattern {
    fn type_name(&self) -> &'static str {
        "a pattern"
    }

    fn attribute(&self, name: &str) -> Option<Value> {
        (name == "pattern").then(|| Value::Str(self.text.clone()))
    }

    fn methods(&self) -> &'static str {
        METHODS
    }

    fn call_method(&self, run: &mut dyn Interpreter, name: &str, args: Args) -> Result<Value> {
        match name {
            "sub" => return Ok(self.substitute(run, args)?.0.into()),
            "subn" => {
                let (text, count) = self.substitute(run, args)?;
                return Ok(Value::tuple([text.into(), count.into()]));
            }
            _ => {}
        }
        let [text, count] = args.bind(["string", "maxsplit"])?;
        let text = text.text()?;
        let most = match name {
            "split" => most(&count)?,
            _ if count.given().is_some() => {
                return fail("a start position is not supported; slice the text");
            }
            "findall" | "finditer" => usize::MAX,
            _ => 1,
        };
        let mut matches = self.matches(name, text, most)?.into_iter();
        Ok(match name {
            "finditer" => Value::list(matches.map(Value::object)),
            "findall" => {
                Value::list(
                    matches.map(|found| match found.subgroups(&"".into()).as_slice() {
                        [] => found.group(0).into(),
                        [only] => only.clone(),
                        several => Value::tuple(several),
                    }),
                )
            }
            "split" => {
                let (mut parts, mut from) = (Vec::new(), 0);
                for found in matches {
                    parts.push(text.get(from..found.whole().start).into());
                    parts.extend(found.subgroups(&Value::None));
                    from = found.whole().end;
                }
                parts.push(text.get(from..).into());
                parts.into()
            }
            _ => matches.next().map(Value::object).into(),
        })
    }
}

struct Match {
    regex: Arc<Regex>,
    text: Name,
    groups: Vec<Option<Range<usize>>>,
}

impl Match {
    fn range(&self, group: usize) -> Option<Range<usize>> {
        self.groups.get(group)?.clone()
    }

    fn whole(&self) -> Range<usize> {
        self.range(0).unwrap_or_default()
    }

    fn group(&self, group: usize) -> Option<&str> {
        self.text.get(self.range(group)?)
    }

    fn subgroups(&self, default: &Value) -> Vec<Value> {
        let group = |index| {
            self.group(index)
                .map_or_else(|| default.clone(), Value::from)
        };
        (1..self.groups.len()).map(group).collect()
    }

    /// The index of a group that is given by number or by name.
    fn group_index(&self, key: &str) -> Result<usize> {
        let named = || {
            self.regex
                .capture_names()
                .position(|name| name == Some(key))
        };
        let group_index = key.parse().ok().or_else(named);
        (group_index.filter(|group_index| *group_index < self.groups.len()))
            .ok_or_else(|| EvalError::error(format!("the pattern has no group `{key}`")))
    }

    /// A replacement, with `\1` and `\g<name>` filled in.
    fn expand(&self, template: &str) -> Result<String> {
        let (mut out, mut rest) = (String::new(), template);
        while let Some((before, after)) = rest.split_once('\\') {
            out.push_str(before);
            let digits = after.bytes().take(2).take_while(u8::is_ascii_digit).count();
            let named = after.strip_prefix("g<").and_then(|it| it.split_once('>'));
            if let Some((key, after)) = named.or((digits > 0).then(|| after.split_at(digits))) {
                out.push_str(self.group(self.group_index(key)?).unwrap_or_default());
                check_size(out.len())?;
                rest = after;
                continue;
            }
            let (escaped, length) = match after.chars().next() {
                Some('n') => ('\n', 1),
                Some('t') => ('\t', 1),
                Some('r') => ('\r', 1),
                Some('\\') => ('\\', 1),
                _ => ('\\', 0),
            };
            out.push(escaped);
            rest = &after[length..];
        }
        Ok(out + rest)
    }
}

impl Object for Match {
    fn type_name(&self) -> &'static str {
        "a match"
    }

    fn attribute(&self, name: &str) -> Option<Value> {
        (name == "string").then(|| Value::Str(self.text.clone()))
    }

    fn item(&self, key: &Value) -> Option<Value> {
        Some(self.group(self.group_index(&key.to_string()).ok()?).into())
    }

    fn methods(&self) -> &'static str {
        "group groups groupdict start end span expand"
    }

    fn call_method(&self, _: &mut dyn Interpreter, name: &str, args: Args) -> Result<Value> {
        let group = |key: &Value| Ok(Value::from(self.group(self.group_index(&key.to_string())?)));
        if name == "group" {
            return match args.positional.as_slice() {
                [] => Ok(self.group(0).into()),
                [key] => group(key),
                keys => keys
                    .iter()
                    .map(group)
                    .collect::<Result<Vec<_>>>()
                    .map(Value::tuple),
            };
        }
        let [only] = args.bind(["default"])?;
        Ok(match name {
            "groups" => Value::tuple(self.subgroups(&only.or_none())),
            "groupdict" => {
                let names = self.regex.capture_names().skip(1);
                let pairs = names.zip(self.subgroups(&only.or_none()));
                Value::dict(pairs.filter_map(|(name, group)| Some((name?, group))))
            }
            "expand" => self.expand(only.text()?)?.into(),
            _ => {
                let range = self.range(self.group_index(&only.or(0_i64).to_string())?);
                let [start, end] = range.map_or([Value::Int(-1), Value::Int(-1)], |range| {
                    [range.start, range.end].map(|at| self.text[..at].chars().count().into())
                });
                match name {
                    "start" => start,
                    "end" => end,
                    _ => Value::tuple([start, end]),
                }
            }
        })
    }
}

/// The flags and the body that mean to the regex crates what `pattern` means to Python.
fn translate(mut pattern: &str, flags: i64) -> (String, String) {
    let is_flag = |c| FLAGS.iter().any(|(letter, ..)| *letter == c);
    let given = FLAGS.iter().filter(|(.., number)| flags & number != 0);
    let mut letters: String = given.map(|(letter, ..)| *letter).collect();
    while let Some((inline, rest)) = pattern.strip_prefix("(?").and_then(|it| it.split_once(')'))
        && inline.chars().all(is_flag)
    {
        letters.push_str(inline);
        pattern = rest;
    }
    let (is_verbose, is_ascii) = (letters.contains('x'), letters.contains('a'));
    let (mut out, mut chars) = (String::new(), pattern.chars());
    // Where the open character class's members start in `out`.
    let mut class: Option<usize> = None;
    while let Some(c) = chars.next() {
        let rest = chars.as_str();
        match (c, class) {
            ('\\', _) => match chars.next().unwrap_or('\\') {
                'Z' => out.push_str(r"\z"),
                'd' if is_ascii => out.push_str("[0-9]"),
                'w' if is_ascii => out.push_str("[0-9A-Za-z_]"),
                'W' if is_ascii => out.push_str("[^0-9A-Za-z_]"),
                next if next.is_ascii_alphanumeric() => out.extend(['\\', next]),
                next => out.push_str(&format!(r"\x{{{:x}}}", u32::from(next))),
            },
            ('[', None) => {
                out.push('[');
                if rest.starts_with('^') {
                    out.extend(chars.next());
                }
                class = Some(out.len());
            }
            (']', Some(start)) if out.len() > start => {
                out.push(']');
                class = None;
            }
            ('[' | ']' | '&' | '~', Some(_)) | ('}', None) => {
                out.push_str(&format!(r"\x{{{:x}}}", u32::from(c)));
            }
            ('{', None) => match rest.split_once('}').filter(|(it, _)| is_repetition(it)) {
                Some((counts, after)) => {
                    let least = if counts.starts_with(',') { "0" } else { "" };
                    out.push_str(&format!("{{{least}{counts}}}"));
                    chars = after.chars();
                }
                None => out.push_str(r"\{"),
            },
            // Python's `$` also matches before a last newline.
            ('$', None) if !letters.contains('m') => out.push_str(r"(?=\n?\z)"),
            ('#', None) if is_verbose => {
                chars = rest.split_once('\n').map_or("", |(_, after)| after).chars();
            }
            (_, None) if is_verbose && c.is_whitespace() => {}
            _ => out.push(c),
        }
    }
    let kept = ['i', 'm', 's']
        .into_iter()
        .filter(|it| letters.contains(*it));
    (kept.collect(), out)
}

fn is_repetition(counts: &str) -> bool {
    !counts.is_empty()
        && counts.matches(',').count() < 2
        && counts.chars().all(|c| c == ',' || c.is_ascii_digit())
}
