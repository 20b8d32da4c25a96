//! What a `FROM` holds: tables, joins and pivots.
//!
//! sqlparser's tree has no place for some of DuckDB's forms. An `ASOF` join is a join marked
//! `global`, and a `POSITIONAL` join a cross join so marked. A pivot has each `ON` item with its `IN`
//! list as one of its `value_column`s, and its `GROUP BY` keys as its `value_source`.

use datafusion::sql::sqlparser::ast::{
    Expr, ExprWithAlias, Ident, Join, JoinConstraint, JoinOperator, NullInclusion, ObjectName,
    PivotValueSource, TableAlias, TableFactor, TableFunctionArgs, TableWithJoins,
};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::operator::Precedence;
use super::{Parsed, Reader};
use crate::sql::depth::MAX_NESTING;
use crate::sql::syntax;

type JoinKind = fn(JoinConstraint) -> JoinOperator;

const JOINS: [(&str, JoinKind); 13] = [
    ("join", JoinOperator::Inner),
    ("inner join", JoinOperator::Inner),
    ("left join", JoinOperator::Left),
    ("left outer join", JoinOperator::Left),
    ("right join", JoinOperator::Right),
    ("right outer join", JoinOperator::Right),
    ("full join", JoinOperator::FullOuter),
    ("full outer join", JoinOperator::FullOuter),
    ("cross join", JoinOperator::CrossJoin),
    ("semi join", JoinOperator::Semi),
    ("left semi join", JoinOperator::Semi),
    ("anti join", JoinOperator::Anti),
    ("left anti join", JoinOperator::Anti),
];
const JOIN_STARTS: &str = "anti asof cross full inner join left natural positional right semi";

impl Reader<'_, '_> {
    pub(in crate::sql) fn joined_tables(&mut self) -> Parsed<TableWithJoins> {
        let relation = self.table()?;
        self.joins_after(relation)
    }

    fn joins_after(&mut self, relation: TableFactor) -> Parsed<TableWithJoins> {
        let mut joins = Vec::new();
        while self.is(0, JOIN_STARTS) {
            joins.push(self.join()?);
        }
        Ok(TableWithJoins { relation, joins })
    }

    fn join(&mut self) -> Parsed<Join> {
        if self.eat("positional join") {
            return Ok(Join {
                relation: self.table()?,
                global: true,
                join_operator: JoinOperator::CrossJoin(JoinConstraint::None),
            });
        }
        let asof = self.eat("asof");
        let natural = self.eat("natural");
        let Some(&(phrase, kind)) = JOINS.iter().find(|(phrase, _)| self.eat(phrase)) else {
            return self.expected("JOIN");
        };
        let mut relation = self.table()?;
        let constraint = if natural {
            JoinConstraint::Natural
        } else if phrase == "cross join" && !asof {
            JoinConstraint::None
        } else {
            // In `a join b join c on x on y`, the later join comes first.
            relation = as_table(self.nested(|reader| reader.joins_after(relation))?);
            self.constraint()?
        };
        Ok(Join {
            relation,
            global: asof,
            join_operator: kind(constraint),
        })
    }

    fn constraint(&mut self) -> Parsed<JoinConstraint> {
        if self.eat("on") {
            return self.expr().map(JoinConstraint::On);
        }
        if !self.eat("using") {
            return self.expected("ON or USING");
        }
        let names = self.bracketed(|reader| reader.list(Self::label))?;
        let names = names.into_iter().map(|name| ObjectName::from(vec![name]));
        Ok(JoinConstraint::Using(names.collect()))
    }

    pub(in crate::sql) fn table(&mut self) -> Parsed<TableFactor> {
        let prefix = self.prefix_alias()?;
        // Any table may read those before it, so the word changes nothing.
        self.eat("lateral");
        let (mut table, mut links) = (self.bare_table()?, 0);
        loop {
            self.link(&mut links, MAX_NESTING)?;
            let given = match self.alias()? {
                Some(name) => Some(self.with_columns(name)?),
                None => (prefix.clone()).map(|name| syntax::table_alias(name, Vec::new())),
            };
            if let TableFactor::Table { alias, .. }
            | TableFactor::Derived { alias, .. }
            | TableFactor::NestedJoin { alias, .. }
            | TableFactor::Pivot { alias, .. }
            | TableFactor::Unpivot { alias, .. } = &mut table
            {
                *alias = given;
            }
            self.no_sample()?;
            table = if self.eat("pivot") {
                self.bracketed(|reader| reader.pivot_clause(table))?
            } else if self.eat("unpivot") {
                self.unpivot_clause(table)?
            } else if self.is(0, "at") {
                return self.refuse("reading a table AT a version or time", "");
            } else {
                return Ok(table);
            };
        }
    }

    fn bare_table(&mut self) -> Parsed<TableFactor> {
        let derived = |subquery| TableFactor::Derived {
            lateral: false,
            subquery,
            alias: None,
            sample: None,
        };
        if self.at_subquery() {
            return self.bracketed(Self::query).map(derived);
        }
        if *self.token(1) == Token::LParen && self.eat("values") {
            return self.values().map(syntax::query).map(derived);
        }
        match self.token(0) {
            Token::LParen => {
                let tables = self.nested(|reader| reader.bracketed(Self::joined_tables))?;
                return Ok(TableFactor::NestedJoin {
                    table_with_joins: Box::new(tables),
                    alias: None,
                });
            }
            Token::SingleQuotedString(_) => {}
            _ if self.is_name(0) => {}
            _ => return self.expected("a table"),
        }
        let name = self.dotted_name()?;
        let mut args = None;
        if self.eat_token(Token::LParen) {
            args = Some(TableFunctionArgs {
                args: self.list_until(Token::RParen, |reader| reader.argument("", 0))?,
                settings: None,
            });
        }
        Ok(TableFactor::Table {
            name,
            alias: None,
            with_ordinality: args.is_some() && self.eat("with ordinality"),
            args,
            with_hints: Vec::new(),
            version: None,
            partitions: Vec::new(),
            json_path: None,
            sample: None,
            index_hints: Vec::new(),
        })
    }

    /// The alias `name`, with the names of columns that may follow it.
    pub(super) fn with_columns(&mut self, name: Ident) -> Parsed<TableAlias> {
        let columns = match self.token(0) {
            Token::LParen => self.bracketed(|reader| reader.list(Self::label))?,
            _ => Vec::new(),
        };
        Ok(syntax::table_alias(name, columns))
    }

    /// `PIVOT t ON a, b IN (1, 2) USING sum(x) GROUP BY c`, after its first word.
    pub(super) fn pivot_query(&mut self) -> Parsed<TableFactor> {
        let table = as_table(self.joined_tables()?);
        let on = self.after("on", |reader| reader.list(Self::pivot_column))?;
        let using = self.after("using", |reader| reader.list(Self::aliased))?;
        self.pivot(table, on.unwrap_or_default(), using.unwrap_or_default())
    }

    /// The inside of `t PIVOT (sum(x) FOR a IN (1, 2) b IN (3) GROUP BY c)`.
    fn pivot_clause(&mut self, table: TableFactor) -> Parsed<TableFactor> {
        let using = self.list(Self::aliased)?;
        self.expect("for")?;
        let mut on = vec![self.pivot_column()?];
        while !self.at_end_of_list() {
            on.push(self.pivot_column()?);
        }
        self.pivot(table, on, using)
    }

    fn pivot(
        &mut self,
        table: TableFactor,
        on: Vec<Expr>,
        using: Vec<ExprWithAlias>,
    ) -> Parsed<TableFactor> {
        let keys = self.after("group by", |reader| reader.list(Self::aliased))?;
        Ok(TableFactor::Pivot {
            table: Box::new(table),
            aggregate_functions: using,
            value_column: on,
            value_source: PivotValueSource::List(keys.unwrap_or_default()),
            default_on_null: None,
            alias: None,
        })
    }

    fn pivot_column(&mut self) -> Parsed<Expr> {
        let expr = Box::new(self.subexpr(Precedence::Membership)?);
        if !self.eat("in") {
            return Ok(Expr::Nested(expr));
        }
        let negated = false;
        if self.at_subquery() {
            return Ok(Expr::InSubquery {
                expr,
                subquery: self.bracketed(Self::query)?,
                negated,
            });
        }
        let items = self.bracketed(|reader| reader.list(Self::aliased))?;
        let list = items.into_iter().map(|item| match item.alias {
            Some(name) => Expr::Named {
                expr: Box::new(item.expr),
                name,
            },
            None => item.expr,
        });
        Ok(Expr::InList {
            expr,
            list: list.collect(),
            negated,
        })
    }

    fn aliased(&mut self) -> Parsed<ExprWithAlias> {
        Ok(ExprWithAlias {
            expr: self.expr()?,
            alias: self.alias()?,
        })
    }

    /// `UNPIVOT t ON a, b INTO NAME k VALUE v`, after its first word.
    pub(super) fn unpivot_query(&mut self) -> Parsed<TableFactor> {
        let table = Box::new(as_table(self.joined_tables()?));
        self.expect("on")?;
        let columns = self.list(Self::aliased)?;
        let (mut name, mut values) = (Ident::new("name"), vec![Ident::new("value")]);
        if self.eat("into name") {
            name = self.label()?;
            if !self.eat("values") {
                self.expect("value")?;
            }
            values = self
                .list(|reader| reader.one_or_more(Self::label))?
                .concat();
        }
        Ok(TableFactor::Unpivot {
            table,
            value: Expr::Tuple(values.into_iter().map(Expr::Identifier).collect()),
            name,
            columns,
            null_inclusion: None,
            alias: None,
        })
    }

    /// `t UNPIVOT INCLUDE NULLS (v FOR k IN (a, b))`, after the word `UNPIVOT`.
    fn unpivot_clause(&mut self, table: TableFactor) -> Parsed<TableFactor> {
        let with_nulls = !self.eat("exclude nulls") && self.eat("include nulls");
        self.bracketed(|reader| {
            let values = reader.one_or_more(Self::label)?;
            reader.expect("for")?;
            let name = reader.label()?;
            reader.expect("in")?;
            Ok(TableFactor::Unpivot {
                table: Box::new(table),
                value: Expr::Tuple(values.into_iter().map(Expr::Identifier).collect()),
                name,
                columns: reader.bracketed(|reader| reader.list(Self::aliased))?,
                null_inclusion: with_nulls.then_some(NullInclusion::IncludeNulls),
                alias: None,
            })
        })
    }
}

fn as_table(tables: TableWithJoins) -> TableFactor {
    if tables.joins.is_empty() {
        return tables.relation;
    }
    TableFactor::NestedJoin {
        table_with_joins: Box::new(tables),
        alias: None,
    }
}
