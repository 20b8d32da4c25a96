//! Compiled expressions against DataFusion's own, on random trees over random batches.

use datafusion::arrow::array::{Int64Array, StringViewArray};
use datafusion::arrow::compute::cast;
use datafusion::physical_expr::expressions::{
    CaseExpr, Column, IsNotNullExpr, NotExpr, in_list, lit,
};
use fastrand::Rng;

use super::*;

const TYPES: [DataType; 7] = [
    DataType::Int64,
    TEXT,
    DataType::Boolean,
    DataType::Decimal128(20, 2),
    DataType::Int32,
    DataType::Int16,
    DataType::Utf8,
];
const WORDS: [&str; 8] = [
    "",
    "a",
    "ab",
    "é_b",
    "ba%ab",
    "a\\b",
    "abababababababab",
    "ababababababab_é",
];

fn values(random: &mut Rng, kind: usize, rows: usize) -> ArrayRef {
    let nulls = random.choice([0, 0, 2, 9]).unwrap();
    let picks = (0..rows).map(|_| (random.u8(..10) >= nulls).then(|| random.usize(..8)));
    let values: ArrayRef = match TYPES[kind].is_string() {
        true => Arc::new(StringViewArray::from_iter(picks.map(|it| Some(WORDS[it?])))),
        false => Arc::new(Int64Array::from_iter(picks.map(|it| Some(it? as i64 - 2)))),
    };
    cast(&values, &TYPES[kind]).unwrap()
}

fn constant(random: &mut Rng, kind: usize) -> Physical {
    let value = ScalarValue::try_from_array(&values(random, kind, 1), 0).unwrap();
    Arc::new(Literal::new(value))
}

fn binary(left: Physical, op: Operator, right: Physical) -> Physical {
    Arc::new(BinaryExpr::new(left, op, right))
}

fn column(index: usize) -> Physical {
    Arc::new(Column::new(&format!("c{index}"), index))
}

/// A tree whose type is `TYPES[kind]`.
fn tree(random: &mut Rng, schema: &Schema, kind: usize, depth: usize) -> Physical {
    let part = |random: &mut Rng, kind| tree(random, schema, kind, depth.saturating_sub(1));
    let (other, count) = (random.usize(..TYPES.len()), random.usize(1..4));
    match (
        kind,
        if depth == 0 {
            random.u8(..3)
        } else {
            random.u8(2..14)
        },
    ) {
        (_, 0) => constant(random, kind),
        (_, 1 | 2) => column(kind + TYPES.len() * random.usize(..2)),
        (0, 6..10) => {
            // It fails in the rows that its guard keeps from it.
            let (divisor, zero) = (part(random, 0), lit(0_i64));
            let quotient = binary(lit(100_i64), Operator::Divide, divisor.clone());
            let arms = vec![(binary(divisor, Operator::NotEq, zero), quotient)];
            Arc::new(CaseExpr::try_new(None, arms, None).unwrap())
        }
        (1 | 6, 6..9) => binary(
            part(random, kind),
            Operator::StringConcat,
            part(random, kind),
        ),
        (1 | 3, 9..11) => Arc::new(CastExpr::new(part(random, 0), TYPES[kind].clone(), None)),
        (2, 5 | 6) => binary(part(random, 2), Operator::And, part(random, 2)),
        (2, 7 | 8) => binary(part(random, 2), Operator::Or, part(random, 2)),
        (2, 9) => Arc::new(NotExpr::new(part(random, 2))),
        (2, 10 | 11) => {
            let op = [Operator::Eq, Operator::NotEq, Operator::Lt][count - 1];
            binary(part(random, other % 4), op, constant(random, other % 4))
        }
        (2, 12) => {
            let list = (0..count).map(|_| constant(random, 1)).collect();
            in_list(part(random, 1), list, &random.bool(), schema).unwrap()
        }
        (2, 13) => like(random, column(1)),
        (_, 3) => {
            let value = part(random, kind);
            let arms = vec![(Arc::new(IsNotNullExpr::new(value.clone())) as _, value)];
            Arc::new(CaseExpr::try_new(None, arms, Some(part(random, kind))).unwrap())
        }
        _ => {
            let subject = (random.u8(..4) == 0).then(|| column(other));
            let arms = (0..count).map(|_| match subject {
                Some(_) => (constant(random, other), part(random, kind)),
                // DataFusion's CASE of one branch takes a constant condition for one of one row.
                None => (
                    binary(part(random, 2), Operator::Eq, column(2)),
                    part(random, kind),
                ),
            });
            let arms = arms.collect();
            let otherwise = random.bool().then(|| part(random, kind));
            Arc::new(CaseExpr::try_new(subject, arms, otherwise).unwrap())
        }
    }
}

fn like(random: &mut Rng, text: Physical) -> Physical {
    let parts = ["%", "%", "%", "_", "a", "b", "ab", "é", r"\_", r"\%", r"\\"];
    let pattern = (0..random.usize(..6))
        .filter_map(|_| random.choice(parts))
        .collect();
    let pattern = Arc::new(Literal::new(ScalarValue::Utf8View(Some(pattern))));
    Arc::new(LikeExpr::new(random.bool(), false, text, pattern))
}

fn batch(random: &mut Rng, rows: usize) -> RecordBatch {
    let columns = (0..2 * TYPES.len()).map(|at| {
        let values = values(random, at % TYPES.len(), rows + 3).slice(3, rows);
        (format!("c{at}"), values, true)
    });
    RecordBatch::try_from_iter_with_nullable(columns).unwrap()
}

fn check(expr: &Physical, batch: &RecordBatch) {
    let run = |expr: &Physical| {
        expr.evaluate(batch)
            .unwrap()
            .into_array(batch.num_rows())
            .unwrap()
    };
    assert_eq!(&run(&compile(expr).unwrap()), &run(expr), "{expr}");
}

#[test]
fn random_trees_give_what_datafusion_gives() {
    let mut random = Rng::with_seed(1);
    for round in 0..900 {
        let batch = batch(&mut random, [1, 2, 9, 70, 150][round % 5]);
        let expr = tree(&mut random, batch.schema_ref(), round % TYPES.len(), 3);
        check(&expr, &batch);
        let none = compile(&expr)
            .unwrap()
            .evaluate(&batch.slice(0, 0))
            .unwrap();
        assert!(none.into_array(0).unwrap().is_empty());
    }
}

#[test]
fn like_gives_what_arrow_gives() {
    let mut random = Rng::with_seed(2);
    let batch = batch(&mut random, 30);
    for _ in 0..500 {
        let text = binary(column(1), Operator::StringConcat, column(8));
        check(&like(&mut random, text), &batch);
    }
}

#[test]
fn a_filters_term_still_guards_one_before_it() {
    let batch = batch(&mut Rng::with_seed(5), 200);
    let quotient = binary(lit(6_i64), Operator::Divide, column(0));
    let fallible = binary(quotient, Operator::Gt, lit(2_i64));
    assert!(fallible.evaluate(&batch).is_err());
    let guard = binary(column(0), Operator::NotEq, lit(0_i64));
    let guarded = Arc::new(Conjuncts(binary(fallible, Operator::And, guard.clone())));
    let condition = binary(guard, Operator::And, guarded);
    let count = |expr: &Physical| {
        let passed = expr.evaluate(&batch).unwrap().into_array(200).unwrap();
        passed.as_boolean().true_count()
    };
    assert_eq!(count(&compile(&condition).unwrap()), count(&condition));
}
