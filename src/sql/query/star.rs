//! `*` and `COLUMNS(...)`, which stand for several columns.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue};
use datafusion::sql::sqlparser::ast::{
    ExcludeSelectItem, Expr as Sql, Ident, RenameSelectItem, UnaryOperator,
};
use itertools::Itertools;
use regex::Regex;

use super::Planner;
use super::bind::field;
use super::scope::{Column, unknown_column};
use super::typed::is_name;
use crate::sql::errors;
use crate::sql::names::same;
use crate::sql::syntax::{self, Star};

/// The calls that `* LIKE 'a%'` and its kin are parsed to.
const PATTERNS: [&str; 4] = ["like_escape", "ilike_escape", "__glob", "regexp_full_match"];

/// The columns that an expression is repeated for.
struct StarColumns {
    columns: Vec<Column>,
    /// The pattern of `COLUMNS('(a)(b)')`, whose groups an alias may use as `\1` and `\2`.
    pattern: Option<Regex>,
}

fn is_star(sql: &Sql) -> bool {
    matches!(syntax::called(sql), Some("columns" | Star::CALL))
}

impl Planner<'_> {
    /// Binds `sql` once for each column of the `*` or `COLUMNS(...)` in it, if there is one.
    pub(super) fn expand(
        &mut self,
        sql: &mut Sql,
        alias: Option<&Ident>,
    ) -> Result<Option<Vec<Column>>> {
        let found = syntax::find(sql, &|part| {
            is_star(part) || syntax::called(part) == Some("unpack")
        });
        let stars = found.into_iter().filter(|part| is_star(part));
        let mut stars = stars.map(|star| star.clone()).dedup().collect_vec();
        let span = syntax::span_of(sql);
        let Some(star) = stars.pop() else {
            return Ok(None);
        };
        if !stars.is_empty() {
            let message = "one expression cannot hold two different COLUMNS(...)";
            return Err(errors::at(span, message));
        }
        let filtered = self.by_pattern(sql)?;
        let is_bare = filtered.is_some();
        let StarColumns { columns, pattern } = match filtered {
            Some(columns) => StarColumns {
                columns,
                pattern: None,
            },
            None => self.star_columns(&star)?,
        };
        if columns.is_empty() {
            return Err(errors::at(span, "* or COLUMNS(...) leaves no columns"));
        }
        let mut copies = Vec::new();
        for column in columns {
            let name = alias.map_or_else(
                || column.name.clone(),
                |alias| fill_in(&alias.value, &column.name, pattern.as_ref()),
            );
            let mut value = column.value.clone();
            if !is_bare {
                self.scope.expanding = Some(column);
                value = self.bind(sql.clone())?;
                self.scope.expanding = None;
            }
            copies.push(Column { name, value });
        }
        Ok(Some(copies))
    }

    /// Binds `sql`, as several expressions if it has a star.
    pub(super) fn bind_each(&mut self, sql: &Sql) -> Result<Vec<Sql>> {
        let mut sql = sql.clone();
        match self.expand(&mut sql, None)? {
            Some(columns) => Ok(columns.into_iter().map(|column| column.value).collect()),
            None => Ok(vec![self.bind(sql)?]),
        }
    }

    /// The arguments that `*COLUMNS(...)` or `UNPACK(...)` stands for.
    pub(super) fn unpack(&mut self, call: &Sql) -> Result<Vec<Column>> {
        let outside = self.scope.expanding.take();
        let columns = match &syntax::arguments(call)[..] {
            [inner] => self.expand(&mut (*inner).clone(), None)?,
            _ => None,
        };
        self.scope.expanding = outside;
        let span = syntax::span_of(&mut call.clone());
        columns.ok_or_else(|| errors::at(span, "UNPACK takes COLUMNS(...)"))
    }

    /// The columns of `* LIKE 'a%'`, where the pattern is for their names.
    fn by_pattern(&mut self, sql: &Sql) -> Result<Option<Vec<Column>>> {
        let test = match sql {
            Sql::UnaryOp {
                op: UnaryOperator::Not,
                expr,
            } => &**expr,
            other => other,
        };
        let is_pattern = syntax::called(test).is_some_and(|name| PATTERNS.contains(&name));
        match syntax::arguments(test)
            .first()
            .and_then(|first| Star::of(first))
        {
            Some(star) if is_pattern => {
                let columns = self.star(star)?;
                self.filter_by_name(columns, sql, &is_star).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// The columns whose names make `test` true, when put in the place of its `subject`.
    fn filter_by_name(
        &mut self,
        columns: Vec<Column>,
        test: &Sql,
        subject: &dyn Fn(&Sql) -> bool,
    ) -> Result<Vec<Column>> {
        let mut tests = Vec::new();
        for column in &columns {
            let mut test = test.clone();
            for place in syntax::find(&mut test, subject) {
                *place = syntax::text(&column.name);
            }
            tests.push(self.bind(test)?);
        }
        let results = self.constants(tests, "the choice of columns")?;
        let passed = columns.into_iter().zip(results);
        let passed = passed.filter(|(_, result)| *result == ScalarValue::Boolean(Some(true)));
        Ok(passed.map(|(column, _)| column).collect())
    }

    fn star_columns(&mut self, call: &Sql) -> Result<StarColumns> {
        let span = syntax::span_of(&mut call.clone());
        let mut columns = self.scope.columns.clone();
        let mut pattern = None;
        match (Star::of(call), &syntax::arguments(call)[..]) {
            (Some(star), _) => columns = self.star(star)?,
            (_, [inner]) if is_star(inner) => return self.star_columns(inner),
            (_, [inner]) if let Some(text) = syntax::as_text(inner) => {
                let regex = Regex::new(text);
                let regex = regex.map_err(|_| errors::at(span, "COLUMNS has a bad pattern"))?;
                columns.retain(|column| regex.is_match(&column.name));
                pattern = Some(regex);
            }
            (_, [Sql::Lambda(lambda)]) if lambda.params.len() == 1 => {
                let is_parameter = |part: &Sql| {
                    is_name(part) && same(&part.to_string(), &lambda.params[0].name.to_string())
                };
                columns = self.filter_by_name(columns, &lambda.body, &is_parameter)?;
            }
            (_, [list]) if syntax::called(list) == Some("list_value") => {
                let names = syntax::arguments(list).into_iter().map(|name| {
                    let written = syntax::as_text(name).map_or(name.to_string(), str::to_owned);
                    Ident::with_span(span, written)
                });
                let names = names.collect_vec();
                for name in &names {
                    position(&columns, name)?;
                }
                columns.retain(|column| names.iter().any(|name| same(&name.value, &column.name)));
            }
            (_, [inner]) if let Some(found) = self.by_pattern(inner)? => columns = found,
            _ => {
                let usage = "COLUMNS takes *, a pattern, a list of names or a lambda";
                return Err(errors::at(span, usage));
            }
        }
        Ok(StarColumns { columns, pattern })
    }

    pub(super) fn star(&mut self, Star { table, options }: Star) -> Result<Vec<Column>> {
        let span = options.wildcard_token.0.span;
        let mut columns = self.members(&table)?;
        if columns.is_empty() {
            return Err(errors::at(span, "* needs a FROM"));
        }
        let excluded = match options.opt_exclude {
            Some(ExcludeSelectItem::Single(name)) => vec![name],
            Some(ExcludeSelectItem::Multiple(names)) => names,
            None => Vec::new(),
        };
        for name in excluded {
            let parts = syntax::parts(&name);
            if let [name] = &parts[..] {
                position(&columns, name)?;
                columns.retain(|column| !same(&column.name, &name.value));
            } else {
                let (unwanted, _) = self.lookup(&parts)?;
                columns.retain(|column| column.value != unwanted.value);
            }
        }

        for item in options.opt_replace.into_iter().flat_map(|all| all.items) {
            let index = position(&columns, &item.column_name)?;
            columns[index] = Column {
                name: item.column_name.value,
                value: self.bind(item.expr)?,
            };
        }
        if let Some(RenameSelectItem::Multiple(items)) = options.opt_rename {
            let places = items.iter().map(|item| position(&columns, &item.ident));
            for (index, item) in places.collect_vec().into_iter().zip(items) {
                columns[index?].name = item.alias.value;
            }
        }
        Ok(columns)
    }

    /// All the columns in scope, those of a table, or the fields of a struct.
    fn members(&mut self, owner: &[Ident]) -> Result<Vec<Column>> {
        if owner.is_empty() {
            return Ok(self.scope.columns.clone());
        }
        // `o.address.*` is the struct, even beside a table that is called `address`.
        let is_column = matches!(self.scope.column(owner), Ok(Some((_, 2..))));
        if let Some(source) = self.scope.source(owner).filter(|_| !is_column) {
            return Ok(source.columns.clone());
        }
        if self.lookup(owner).is_ok() {
            let value = self.bind(Sql::CompoundIdentifier(owner.to_vec()))?;
            if let Some(fields) = self.fields(&value)? {
                return Ok(fields);
            }
        }
        Err(self.scope.unknown_table(owner))
    }

    /// A column for each field of a bound value, if it is a struct.
    pub(super) fn fields(&mut self, value: &Sql) -> Result<Option<Vec<Column>>> {
        let DataType::Struct(fields) = self.type_of(value)? else {
            return Ok(None);
        };
        let columns = fields.iter().map(|member| Column {
            name: member.name().clone(),
            value: field(value.clone(), member.name()),
        });
        Ok(Some(columns.collect()))
    }
}

fn position(columns: &[Column], name: &Ident) -> Result<usize> {
    let mut all = columns.iter();
    all.position(|column| same(&column.name, &name.value))
        .ok_or_else(|| unknown_column(std::slice::from_ref(name), columns))
}

/// `alias` with the column's name for `\0`, and the pattern's groups for `\1` to `\9`.
fn fill_in(alias: &str, name: &str, pattern: Option<&Regex>) -> String {
    let groups = pattern.and_then(|pattern| pattern.captures(name));
    let filled = (1..10).fold(alias.to_owned(), |alias, index| {
        let group = groups.as_ref().and_then(|groups| groups.get(index));
        let group = group.map_or("", |group| group.as_str());
        alias.replace(&format!("\\{index}"), group)
    });
    filled.replace("\\0", name)
}
