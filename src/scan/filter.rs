//! Filters rows inside the scan, so that other columns are decoded only in the rows that pass.
//!
//! Each term decodes its own columns in the rows that the earlier terms have left. On a column with
//! a dictionary it is evaluated once for each entry, and the rows are tested by their codes.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use datafusion::arrow::array::{Array, RecordBatch, UInt32Array};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::concat;
use datafusion::arrow::datatypes::{Fields, Schema, SchemaRef};
use datafusion::common::cast::as_boolean_array;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result as DfResult;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CastExpr, Column, IsNotNullExpr, Literal,
};
use datafusion::physical_expr::utils::{collect_columns, conjunction, split_conjunction};
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};
use indexmap::IndexMap;
use itertools::Itertools;

use super::decode::Decoded;
use super::row_group::RowGroup;
use super::selection::Selection;
use crate::error::{Error, Result};
use crate::prune::{KeyFilter, Nulls, test_each};
use crate::sql;
use crate::sql::workarounds::conjuncts::Conjuncts;

/// An optional term rests if it passes more of its rows than this.
const USELESS_PERCENT: u32 = 75;
/// For how many row groups it then does.
const RESTING_ROW_GROUPS: u32 = 15;

/// A condition that a scan evaluates exactly.
#[derive(Debug)]
pub(crate) struct RowFilter {
    pub(super) terms: Vec<Term>,
    whole: Term,
    predicate: PhysicalExprRef,
}

fn calls_functions(term: &PhysicalExprRef) -> bool {
    let found = term.exists(|part| Ok(part.is::<ScalarFunctionExpr>() || part.is::<CastExpr>()));
    found.unwrap_or(true)
}

impl RowFilter {
    /// `predicate` is over `schema`, and neither volatile nor with a lambda.
    pub fn new(predicate: &PhysicalExprRef, schema: &Schema) -> DfResult<Self> {
        let guarded = |term| match PhysicalExprRef::as_ref(term).downcast_ref() {
            Some(Conjuncts(all)) => split_conjunction(all),
            None => vec![term],
        };
        let mut by_columns = IndexMap::<_, Vec<_>>::new();
        let terms = split_conjunction(predicate).into_iter().flat_map(guarded);
        for term in terms.unique() {
            // Terms on the same columns are decoded together, unless the one may spare the other work.
            let key = (read_by(term), calls_functions(term));
            by_columns.entry(key).or_default().push(term.clone());
        }
        let terms = by_columns.into_values().map(conjunction);
        Ok(Self {
            terms: (terms.map(|term| Term::predicate(&term, schema))).try_collect()?,
            whole: Term::predicate(predicate, schema)?,
            predicate: predicate.clone(),
        })
    }
}

impl fmt::Display for RowFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.predicate)
    }
}

fn read_by(predicate: &PhysicalExprRef) -> Vec<usize> {
    let columns = collect_columns(predicate).into_iter();
    columns.map(|it| it.index()).sorted().dedup().collect()
}

/// One test of rows.
#[derive(Debug)]
pub(super) struct Term {
    pub columns: SchemaRef,
    test: Test,
    /// Whether it holds for all values between two for which it does.
    is_range: bool,
    calls_functions: bool,
    /// Whether the rows that it drops would be dropped later anyway.
    is_optional: bool,
    /// The share of rows that passed when it last ran.
    percent: AtomicU32,
    resting: AtomicU32,
}

#[derive(Debug)]
enum Test {
    Predicate(PhysicalExprRef),
    Keys(KeyFilter),
}

fn is_range(term: &PhysicalExprRef) -> bool {
    use Operator::{Eq, Gt, GtEq, Lt, LtEq};
    match (term.downcast_ref::<BinaryExpr>(), term.downcast_ref()) {
        (Some(term), _) => {
            matches!(term.op(), Eq | Lt | LtEq | Gt | GtEq)
                && term.left().is::<Column>()
                && term.right().is::<Literal>()
        }
        (_, Some(term)) => IsNotNullExpr::arg(term).is::<Column>(),
        _ => false,
    }
}

impl Term {
    fn new(columns: Schema, test: Test) -> Self {
        Self {
            columns: Arc::new(columns),
            test,
            is_range: false,
            calls_functions: false,
            is_optional: false,
            percent: AtomicU32::new(50),
            resting: AtomicU32::new(0),
        }
    }

    pub fn predicate(predicate: &PhysicalExprRef, schema: &Schema) -> DfResult<Self> {
        let read = read_by(predicate);
        let own = predicate.clone().transform_up(|expr| {
            let Some(column) = expr.downcast_ref::<Column>() else {
                return Ok(Transformed::no(expr));
            };
            let index = read.partition_point(|index| *index < column.index());
            let column = Column::new(column.name(), index);
            Ok(Transformed::yes(Arc::new(column) as _))
        });
        Ok(Self {
            is_range: read.len() == 1 && split_conjunction(predicate).into_iter().all(is_range),
            calls_functions: calls_functions(predicate),
            ..Self::new(
                schema.project(&read)?,
                Test::Predicate(sql::compile(&own?.data)?),
            )
        })
    }

    pub fn keys(filter: KeyFilter, schema: &Schema) -> Result<Self> {
        let fields = filter.columns().unique();
        let fields: Fields =
            (fields.map(|name| schema.field_with_name(name).cloned())).try_collect()?;
        Ok(Self::new(Schema::new(fields), Test::Keys(filter)))
    }

    /// The same term, which switches itself off while it drops few rows.
    pub fn optional(self) -> Self {
        Self {
            is_optional: true,
            ..self
        }
    }

    /// Whether to leave it out for a row group. It is tried again now and then, as the rows may change.
    pub fn rests(&self) -> bool {
        let rested = (self.resting).fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
        rested.is_ok()
    }

    fn test(&self, rows: &RecordBatch) -> Result<BooleanBuffer> {
        let passed = match &self.test {
            Test::Keys(filter) => return filter.test(rows),
            Test::Predicate(predicate) => predicate.evaluate(rows)?.into_array(rows.num_rows())?,
        };
        let passed = as_boolean_array(&passed)?;
        Ok(match passed.nulls() {
            Some(nulls) => passed.values() & nulls.inner(),
            None => passed.values().clone(),
        })
    }

    /// Whether the statistics of `group` show that all its rows pass.
    fn covers(&self, group: &RowGroup) -> bool {
        let ends = || {
            let bounds = (group.reader).bounds(group.scan, self.columns.field(0).name())?;
            let ends = concat(&[&bounds.min, &bounds.max]).ok()?;
            let ends = RecordBatch::try_new(self.columns.clone(), vec![ends]).ok()?;
            (bounds.nulls == [Nulls::None]).then(|| self.test(&ends).ok())?
        };
        self.is_range && ends().is_some_and(|passed| passed.count_set_bits() == 2)
    }

    /// Its cost for each row that it drops. The cost is taken to follow the bytes that it decodes.
    fn rank(&self, group: &RowGroup) -> f64 {
        let fields = self.columns.fields().iter();
        let bytes: f64 = fields.map(|it| group.encoded_bytes(it) as f64).sum();
        let cost =
            (2.0 + bytes / group.scan.len() as f64) * if self.calls_functions { 4.0 } else { 1.0 };
        cost / f64::from(101 - self.percent.load(Relaxed))
    }

    /// Those of `rows` that pass. The inner error is that of the test, and the outer one of reading.
    pub async fn narrow(
        &self,
        group: &mut RowGroup<'_>,
        rows: &Selection,
        again: &(dyn Fn(&str) -> bool + Sync),
    ) -> Result<Result<Selection, Error>> {
        let mut columns = group.columns(&self.columns, rows.clone(), again).await?;
        // An entry on which the test fails may belong to no wanted row.
        let by_code = columns.dictionary().and_then(|it| self.test(&it).ok());
        let by_code: Option<Vec<bool>> = by_code.map(|passed| passed.iter().collect());
        let (count, mut kept) = (rows.len(), Vec::with_capacity(rows.len()));
        while let Some(raw) = columns.next_raw()? {
            let passed = match (&by_code, &raw.columns[..]) {
                (Some(by_code), [Decoded::Codes(codes)]) => look_up(by_code, codes),
                _ => match self.test(&columns.finish(raw.columns, raw.rows.len())?) {
                    Ok(passed) => passed,
                    Err(cause) => return Ok(Err(cause)),
                },
            };
            raw.rows.filter_into(&passed, &mut kept);
        }
        group.keep(columns);
        let percent = (kept.len() * 100 / count.max(1)) as u32;
        self.percent.store(percent, Relaxed);
        if self.is_optional && percent > USELESS_PERCENT {
            self.resting.store(RESTING_ROW_GROUPS, Relaxed);
        }
        Ok(Ok(match kept.len() == count {
            true => rows.clone(),
            false => Selection::Rows(kept),
        }))
    }
}

/// `by_code` says whether each code passes, and then whether NULL does.
fn look_up(by_code: &[bool], codes: &UInt32Array) -> BooleanBuffer {
    let passed = test_each(codes.values(), |code| by_code[code as usize]);
    match (codes.nulls(), by_code.last()) {
        (None, _) => passed,
        (Some(nulls), Some(true)) => &passed | &!nulls.inner(),
        (Some(nulls), _) => &passed & nulls.inner(),
    }
}

/// Those of `rows` that pass the reader's filter and the terms `dynamic`.
pub(super) async fn passing(
    group: &mut RowGroup<'_>,
    mut rows: Selection,
    dynamic: Vec<&Term>,
) -> Result<Selection> {
    let (reader, has_dynamic) = (group.reader, !dynamic.is_empty());
    let own = reader.filter.iter().flat_map(|filter| &filter.terms);
    let terms = own.chain(dynamic).filter(|term| !term.covers(group));
    let terms = terms.map(|term| (term.rank(group), term));
    let terms = terms.sorted_by(|a, b| a.0.total_cmp(&b.0));
    let terms = terms.map(|(_, term)| term).collect_vec();
    if !group.file().location.is_on_disk() {
        // A request takes longer than the bytes that a predicate is likely to save.
        let output = (!has_dynamic).then_some(reader.output.as_ref());
        let tested = terms.iter().map(|term| term.columns.as_ref());
        let wanted = tested.chain(output).collect_vec();
        group.fetch(&wanted, &rows).await?;
    }
    for (done, term) in terms.iter().enumerate() {
        if rows.is_empty() {
            break;
        }
        let again = |name: &str| {
            let later = terms[done + 1..].iter().map(|term| &term.columns);
            (later.chain([&reader.output])).any(|it| it.column_with_name(name).is_some())
        };
        rows = match (term.narrow(group, &rows, &again).await?, &reader.filter) {
            (Ok(rows), _) => rows,
            // The term may have failed on rows that another rejects.
            (Err(_), Some(filter)) => filter.whole.narrow(group, &rows, &again).await??,
            (Err(cause), None) => return Err(cause),
        };
    }
    Ok(rows)
}
