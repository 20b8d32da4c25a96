//! Cuts a failing sequence down to one that fails in the same way.

use super::play::{Failure, play};
use super::sequence::Sequence;

pub async fn shrink(mut sequence: Sequence, mut failure: Failure) -> (Sequence, Failure) {
    let kind = |failure: &Failure| failure.message.split(':').next().map(str::to_owned);
    let mut tried = 0;
    sequence.steps.truncate(failure.steps);
    while let Some(smaller) = candidates(&sequence).into_iter().nth(tried) {
        match play(&smaller, None).await {
            Err(again) if kind(&again) == kind(&failure) => {
                (sequence, failure, tried) = (smaller, again, 0);
                sequence.steps.truncate(failure.steps);
            }
            _ => tried += 1,
        }
    }
    (sequence, failure)
}

/// Those that would save the most come first.
fn candidates(sequence: &Sequence) -> Vec<Sequence> {
    let mut candidates = Vec::new();
    let mut add = |edit: &dyn Fn(&mut Sequence)| {
        let mut candidate = sequence.clone();
        edit(&mut candidate);
        candidates.push(candidate);
    };
    if sequence.models.len() > 1 {
        add(&|it| drop(it.models.pop()));
    }
    // The first step builds the models, and the last one fails.
    let (end, mut length) = (
        sequence.steps.len().saturating_sub(1),
        sequence.steps.len() / 2,
    );
    while length > 0 {
        for start in (1..end).step_by(length) {
            add(&|it| drop(it.steps.drain(start..end.min(start + length))));
        }
        length /= 2;
    }
    for (at, query) in sequence.models.iter().enumerate() {
        for simpler in query.simpler() {
            add(&|it| it.models[at] = simpler.clone());
        }
    }
    candidates
}
