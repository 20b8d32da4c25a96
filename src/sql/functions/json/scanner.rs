//! Reads JSON text token by token and checks it on the way, with no tree and no copies.
//!
//! serde_json would not do: DuckDB accepts NaN, infinities and trailing commas, and keeps repeated
//! keys and long numbers.

use std::iter;

use smallvec::SmallVec;

/// The offset at which the text stops being JSON.
#[derive(Debug, Clone, Copy)]
pub(crate) struct MalformedJson(pub usize);

type Scanned<T> = Result<T, MalformedJson>;

/// A position in JSON text. Each method first passes over any whitespace.
#[derive(Clone, Copy)]
pub(crate) struct JsonScanner<'a> {
    text: &'a str,
    at: usize,
}

impl<'a> JsonScanner<'a> {
    #[inline]
    pub fn new(text: &'a str) -> Self {
        Self { text, at: 0 }
    }

    /// The offset of the next token.
    #[inline]
    pub fn position(&mut self) -> usize {
        self.at = after_space(self.text.as_bytes(), self.at);
        self.at
    }

    /// The text from `start` to the end of the last token.
    #[inline]
    pub fn since(&self, start: usize) -> &'a str {
        &self.text[start..self.at]
    }

    /// The first byte of the next token.
    #[inline]
    pub fn peek(&mut self) -> Option<u8> {
        self.text.as_bytes().get(self.position()).copied()
    }

    /// Passes over `byte`, if that comes next.
    #[inline]
    pub fn eat(&mut self, byte: u8) -> bool {
        let is_next = self.peek() == Some(byte);
        self.at += usize::from(is_next);
        is_next
    }

    #[inline]
    pub fn expect(&mut self, byte: u8) -> Scanned<()> {
        self.eat(byte).then_some(()).ok_or(MalformedJson(self.at))
    }

    /// Fails unless the text ends here.
    #[inline]
    pub fn end(&mut self) -> Scanned<()> {
        self.peek().map_or(Ok(()), |_| Err(MalformedJson(self.at)))
    }

    /// Passes over the opening bracket that was peeked, and tells whether anything comes before `closer`.
    #[inline]
    pub fn open(&mut self, closer: u8) -> bool {
        self.at += 1;
        !self.eat(closer)
    }

    /// After an item or a member, tells whether another comes before `closer`.
    #[inline]
    pub fn more(&mut self, closer: u8) -> Scanned<bool> {
        match self.eat(b',') {
            true => Ok(!self.eat(closer)),
            false => self.expect(closer).map(|()| false),
        }
    }

    /// The characters of a string, which are put in `scratch` if it has escapes.
    #[inline(always)]
    pub fn string<'s>(&mut self, scratch: &'s mut String) -> Scanned<&'s str>
    where
        'a: 's,
    {
        let start = self.position();
        let (end, has_escapes) = after_string(self.text.as_bytes(), start)?;
        self.at = end;
        let inside = &self.text[start + 1..end - 1];
        Ok(match has_escapes {
            true => unescape(inside, scratch),
            false => inside,
        })
    }

    /// A member's key, with the colon after it.
    #[inline(always)]
    pub fn key<'s>(&mut self, scratch: &'s mut String) -> Scanned<&'s str>
    where
        'a: 's,
    {
        let key = self.string(scratch)?;
        self.expect(b':').map(|()| key)
    }

    /// Passes over a key and its colon, if the key is spelled as `quoted`. This is faster than reading it.
    #[inline(always)]
    pub fn eat_key(&mut self, quoted: &str) -> Scanned<bool> {
        let start = self.position();
        let next = self.text.as_bytes().get(start..start + quoted.len());
        if !next.is_some_and(|next| same_key(next, quoted.as_bytes())) {
            return Ok(false);
        }
        self.at += quoted.len();
        self.expect(b':').map(|()| true)
    }

    /// Any value, as it is written.
    #[inline(always)]
    pub fn value(&mut self) -> Scanned<&'a str> {
        let (bytes, start) = (self.text.as_bytes(), self.position());
        self.at = match bytes.get(start) {
            Some(b'"') => after_string(bytes, start)?.0,
            Some(b'[' | b'{') => after_container(bytes, start)?,
            _ => after_word(bytes, start)?,
        };
        Ok(self.since(start))
    }
}

/// `a == b` with no call of `memcmp`, which takes longer than comparing a short key.
#[inline(always)]
pub(super) fn same_key(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len()
        && match a.len() {
            0..4 => a.first() == b.first() && a.get(1) == b.get(1) && a.last() == b.last(),
            4..8 => {
                a.first_chunk::<4>() == b.first_chunk() && a.last_chunk::<4>() == b.last_chunk()
            }
            8..=16 => {
                a.first_chunk::<8>() == b.first_chunk() && a.last_chunk::<8>() == b.last_chunk()
            }
            _ => a == b,
        }
}

#[inline(always)]
fn after_space(bytes: &[u8], mut at: usize) -> usize {
    while let Some(&byte) = bytes.get(at)
        && byte <= b' '
        && matches!(byte, b' ' | b'\t' | b'\n' | b'\r')
    {
        at += 1;
    }
    at
}

/// Keeps its own stack, since a document may be nested to any depth.
fn after_container(bytes: &[u8], mut at: usize) -> Scanned<usize> {
    let (mut closer, mut outer) = (closer_of(bytes[at]), SmallVec::<[u8; 32]>::new());
    at += 1;
    loop {
        at = after_space(bytes, at);
        // A container may end where a value could start: when it is empty, or after a comma.
        if bytes.get(at) != Some(&closer) {
            if closer == b'}' {
                at = after_space(bytes, after_string(bytes, at)?.0);
                if bytes.get(at) != Some(&b':') {
                    return Err(MalformedJson(at));
                }
                at = after_space(bytes, at + 1);
            }
            let end = match bytes.get(at) {
                Some(b'"') => after_string(bytes, at)?.0,
                Some(&opener @ (b'[' | b'{')) => {
                    outer.push(std::mem::replace(&mut closer, closer_of(opener)));
                    at += 1;
                    continue;
                }
                _ => after_word(bytes, at)?,
            };
            at = after_space(bytes, end);
        }
        while bytes.get(at) == Some(&closer) {
            let Some(next) = outer.pop() else {
                return Ok(at + 1);
            };
            (closer, at) = (next, after_space(bytes, at + 1));
        }
        if bytes.get(at) != Some(&b',') {
            return Err(MalformedJson(at));
        }
        at += 1;
    }
}

fn closer_of(opener: u8) -> u8 {
    if opener == b'[' { b']' } else { b'}' }
}

/// The end of the string at `at`, and whether it has escapes.
#[inline(always)]
fn after_string(bytes: &[u8], mut at: usize) -> Scanned<(usize, bool)> {
    if bytes.get(at) != Some(&b'"') {
        return Err(MalformedJson(at));
    }
    at += 1;
    let mut has_escapes = false;
    loop {
        at = after_plain(bytes, at);
        match bytes.get(at) {
            Some(b'"') => return Ok((at + 1, has_escapes)),
            Some(b'\\') => at += escape(&bytes[at..]).ok_or(MalformedJson(at))?.1,
            _ => return Err(MalformedJson(at)),
        }
        has_escapes = true;
    }
}

/// The first quote, backslash or control character from `at` on, or else the end. Tests eight bytes at a time.
#[inline(always)]
pub(super) fn after_plain(bytes: &[u8], mut at: usize) -> usize {
    let each = |byte: u8| u64::from_ne_bytes([byte; 8]);
    while let Some(&word) = bytes.get(at..).and_then(<[u8]>::first_chunk) {
        let word = u64::from_le_bytes(word);
        // A subtraction sets the high bit of the first ASCII byte that is too small for it.
        let borrows = (word ^ each(b'"')).wrapping_sub(each(1))
            | (word ^ each(b'\\')).wrapping_sub(each(1))
            | word.wrapping_sub(each(b' '));
        let found = borrows & !word & each(0x80);
        if found != 0 {
            return at + found.trailing_zeros() as usize / 8;
        }
        at += 8;
    }
    after_all(bytes, at, |byte| !matches!(byte, b'"' | b'\\' | ..b' '))
}

#[inline(always)]
fn after_all(bytes: &[u8], mut at: usize, test: impl Fn(u8) -> bool) -> usize {
    while bytes.get(at).is_some_and(|&byte| test(byte)) {
        at += 1;
    }
    at
}

#[inline]
fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'+' | b'.')
}

/// The end of the number or the constant at `start`.
#[inline(always)]
fn after_word(bytes: &[u8], start: usize) -> Scanned<usize> {
    let unsigned = start + usize::from(bytes.get(start) == Some(&b'-'));
    let end = after_number(bytes, unsigned).or_else(|| after_name(bytes, start, unsigned));
    end.filter(|&end| !bytes.get(end).is_some_and(|&next| is_word(next)))
        .ok_or(MalformedJson(start))
}

#[inline(always)]
fn after_number(bytes: &[u8], start: usize) -> Option<usize> {
    let digits = |at| Some(after_all(bytes, at, |it| it.is_ascii_digit())).filter(|&end| end > at);
    let mut at = match bytes.get(start)? {
        b'0' => start + 1,
        _ => digits(start)?,
    };
    if bytes.get(at) == Some(&b'.') {
        at = digits(at + 1)?;
    }
    if let Some(b'e' | b'E') = bytes.get(at) {
        at = digits(at + 1 + usize::from(matches!(bytes.get(at + 1), Some(b'+' | b'-'))))?;
    }
    Some(at)
}

fn after_name(bytes: &[u8], start: usize, unsigned: usize) -> Option<usize> {
    match bytes.get(start..)? {
        [b'n', b'u', b'l', b'l', ..] | [b't', b'r', b'u', b'e', ..] => Some(start + 4),
        [b'f', b'a', b'l', b's', b'e', ..] => Some(start + 5),
        _ => {
            let end = after_all(bytes, unsigned, is_word);
            let is_name = |name: &&str| bytes[unsigned..end].eq_ignore_ascii_case(name.as_bytes());
            ["nan", "inf", "infinity"]
                .iter()
                .any(is_name)
                .then_some(end)
        }
    }
}

/// The character that the escape at the start of `bytes` stands for, and the escape's length.
fn escape(bytes: &[u8]) -> Option<(char, usize)> {
    let unit = |at: usize| {
        let digits = bytes.get(at..at + 6)?.strip_prefix(b"\\u")?;
        let mut digits = digits.iter().map(|digit| char::from(*digit).to_digit(16));
        digits.try_fold(0, |unit, digit| Some(unit * 16 + digit? as u16))
    };
    let simple = match bytes.get(1)? {
        b'u' => {
            let units = iter::once(unit(0)?).chain(iter::once_with(|| unit(6)).flatten());
            let found = char::decode_utf16(units).next()?.ok()?;
            return Some((found, 6 * found.len_utf16()));
        }
        b'b' => '\u{8}',
        b'f' => '\u{c}',
        b'n' => '\n',
        b'r' => '\r',
        b't' => '\t',
        &same @ (b'"' | b'\\' | b'/') => char::from(same),
        _ => return None,
    };
    Some((simple, 2))
}

/// Replaces `text` with the characters that the inside of a valid string stands for.
pub(super) fn unescape<'s>(mut rest: &str, text: &'s mut String) -> &'s str {
    text.clear();
    text.reserve(rest.len());
    loop {
        let (plain, escaped) = rest.split_at(after_plain(rest.as_bytes(), 0));
        text.push_str(plain);
        let Some((found, size)) = escape(escaped.as_bytes()) else {
            return text;
        };
        text.push(found);
        rest = &escaped[size..];
    }
}
