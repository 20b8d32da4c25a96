//! How alike two texts are, character by character.

use std::collections::HashSet;

use datafusion::arrow::datatypes::DataType::{Float64, Int64};

use crate::sql::functions::prelude::*;

pub(super) fn levenshtein(args: Vec<Typed>) -> Result<Expr> {
    distance("levenshtein", strsim::levenshtein, args)
}

pub(super) fn damerau_levenshtein(args: Vec<Typed>) -> Result<Expr> {
    distance("damerau_levenshtein", strsim::damerau_levenshtein, args)
}

fn distance(name: &str, edits: fn(&str, &str) -> usize, args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows(name, Int64, move |row| {
        Ok((edits(row.text(0), row.text(1)) as i64).into())
    });
    kernel.bind(args, &format!("{name}(text, text)"), &[TEXT, TEXT], 0)
}

pub(super) fn hamming(args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows("hamming", Int64, |row| {
        match strsim::hamming(row.text(0), row.text(1)) {
            Ok(count) if !row.text(0).is_empty() => Ok((count as i64).into()),
            _ => exec_err!("hamming needs two texts of the same length that are not empty"),
        }
    });
    kernel.bind(args, "hamming(text, text)", &[TEXT, TEXT], 0)
}

pub(super) fn jaccard(args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows("jaccard", Float64, |row| {
        let [left, right] = [0, 1].map(|arg| row.text(arg).chars().collect::<HashSet<_>>());
        if left.is_empty() || right.is_empty() {
            return exec_err!("jaccard needs two texts that are not empty");
        }
        let shared = left.intersection(&right).count();
        Ok((shared as f64 / (left.len() + right.len() - shared) as f64).into())
    });
    kernel.bind(args, "jaccard(text, text)", &[TEXT, TEXT], 0)
}

pub(super) fn jaro(args: Vec<Typed>) -> Result<Expr> {
    score("jaro_similarity", strsim::jaro, args)
}

pub(super) fn jaro_winkler(args: Vec<Typed>) -> Result<Expr> {
    score("jaro_winkler_similarity", strsim::jaro_winkler, args)
}

/// A score from 0 to 1. An empty text scores 0, and so does a score below the third argument.
fn score(name: &str, measure: fn(&str, &str) -> f64, args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows(name, Float64, move |row| {
        let score = measure(row.text(0), row.text(1));
        let counts = !row.text(0).is_empty() && score >= row.double(2);
        Ok(if counts { score } else { 0.0_f64 }.into())
    });
    let usage = format!("{name}(text, text[, cutoff])");
    kernel.bind(args, &usage, &[TEXT, TEXT, Float64], 1)
}
