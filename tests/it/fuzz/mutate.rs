//! Makes inputs by damaging those of a corpus, mostly word by word so that many still parse.

use fastrand::Rng;

/// Numbers at the edges of types, and signs that open or end something.
const EDGES: &str = "0 -1 1 2 39 64 255 65536 2147483647 -2147483648 4294967296 9223372036854775807 \
    -9223372036854775808 170141183460469231731687303715884105727 1e308 0.5 null none '' [] {} é İ 😀 \
    ( ) [ ] { } ' \" , . : ; * % \\ - \0 \n \r";

pub struct Mutator<'a> {
    corpus: Vec<Vec<&'a [u8]>>,
    random: Rng,
}

#[derive(PartialEq)]
enum Kind {
    Number,
    Word,
    Sign,
}

fn kind(piece: &[u8]) -> Kind {
    match piece.first() {
        Some(b'0'..=b'9') => Kind::Number,
        Some(b'a'..=b'z' | b'A'..=b'Z' | b'_' | 128..) => Kind::Word,
        _ => Kind::Sign,
    }
}

fn pieces(text: &[u8]) -> Vec<&[u8]> {
    let is_sign = |byte: &u8| kind(&[*byte]) == Kind::Sign;
    text.chunk_by(|a, b| !is_sign(a) && !is_sign(b)).collect()
}

impl<'a> Mutator<'a> {
    pub fn new(corpus: &'a [impl AsRef<[u8]>], seed: u64) -> Self {
        Self {
            corpus: corpus.iter().map(|text| pieces(text.as_ref())).collect(),
            random: Rng::with_seed(seed),
        }
    }

    pub fn input(&mut self) -> Vec<u8> {
        let mut input = self.random.choice(&self.corpus).unwrap().clone();
        let changes = self.random.choice([1, 1, 1, 2, 2, 4]).unwrap();
        (0..changes).for_each(|_| self.change(&mut input));
        let mut bytes = input.concat();
        if !bytes.is_empty() && self.random.u8(..10) == 0 {
            let place = self.random.usize(..bytes.len());
            bytes[place] ^= 1 << self.random.u8(..8);
        }
        bytes
    }

    fn change(&mut self, input: &mut Vec<&'a [u8]>) {
        let random = &mut self.random;
        let mut span = |length: usize| {
            let start = random.usize(..=length);
            start..length.min(start + random.usize(1..8))
        };
        let here = span(input.len());
        let edges: Vec<_> = EDGES.split(' ').map(str::as_bytes).collect();
        let (edge, other) = (
            random.choice(edges).unwrap(),
            random.choice(&self.corpus).unwrap(),
        );
        let mut any = |among: &[&[u8]], wanted: Kind| {
            let places = (0..among.len()).filter(|at| kind(among[*at]) == wanted);
            random.choice(places.collect::<Vec<_>>())
        };
        let (number, word) = (any(input, Kind::Number), any(input, Kind::Word));
        let (own_word, other_word) = (any(input, Kind::Word), any(other, Kind::Word));
        match (random.u8(..12), number, word) {
            (0..4, Some(at), _) => input[at] = edge,
            (4..6, _, Some(at)) => input[at] = other_word.map_or(edge, |it| other[it]),
            (6, _, Some(at)) => input[at] = own_word.map_or(edge, |it| input[it]),
            (7, ..) => drop(input.drain(here)),
            (8, ..) => {
                let copies = input[here.clone()].repeat(random.choice([2, 3, 200]).unwrap());
                input.splice(here, copies);
            }
            (9, ..) => {
                let start = random.usize(..other.len());
                input.splice(
                    here,
                    other[start..].iter().take(random.usize(1..12)).copied(),
                );
            }
            (10, ..) => input.truncate(here.start),
            _ => input.insert(here.start, edge),
        }
    }
}
