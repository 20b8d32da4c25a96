//! Reads `insert`, `update`, `delete`, `truncate` and `merge`.

use datafusion::sql::sqlparser::ast::helpers::attached_token::AttachedToken;
use datafusion::sql::sqlparser::ast::{
    Expr, Ident, JoinConstraint, ObjectName, TableWithJoins, With,
};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::edit::{Edit, Form, ParsedClause, Values};
use super::reader::{Parsed, Reader};
use super::{Action, When, tree};

impl Reader<'_, '_> {
    pub(super) fn edit(&mut self) -> Parsed<Edit> {
        let with = match self.take("with") {
            true => Some(With {
                with_token: AttachedToken::empty(),
                recursive: self.take("recursive"),
                cte_tables: self.list(Self::cte)?,
            }),
            false => None,
        };
        let verbs = [
            "insert into",
            "update",
            "delete from",
            "merge into",
            "truncate table",
            "truncate",
        ];
        let Some(verb) = verbs.into_iter().find(|verb| self.take(verb)) else {
            return match self.take("insert or") {
                true => self.unsupported("insert or"),
                false => self.expected("INSERT INTO, UPDATE, DELETE FROM or MERGE INTO"),
            };
        };
        let table = self.name()?;
        let bare_alias = verb != "insert into"
            && matches!(self.peek(0), Token::Word(_))
            && !self.at(&["set", "using", "where", "returning", "cascade", "restrict"]);
        let alias = match self.take("as") || bare_alias {
            true => self.identifier()?.value,
            false => table.last().cloned().unwrap_or_default(),
        };
        let form = match verb {
            "insert into" => self.insert()?,
            "update" => {
                self.need("set")?;
                Form::Update {
                    values: self.assignments()?,
                    others: self.tables("from")?,
                    filter: self.condition("where")?,
                }
            }
            "merge into" => self.merge()?,
            _ => Form::Delete {
                others: self.tables("using")?,
                filter: self.condition("where")?,
            },
        };
        Ok(Edit {
            text: self.text.clone(),
            table,
            alias,
            with,
            form,
        })
    }

    fn condition(&mut self, word: &str) -> Parsed<Option<Expr>> {
        self.take(word).then(|| self.expr()).transpose()
    }

    fn tables(&mut self, word: &str) -> Parsed<Vec<TableWithJoins>> {
        match self.take(word) {
            true => self.list(Self::joined_tables),
            false => Ok(Vec::new()),
        }
    }

    fn column_list(&mut self) -> Parsed<Vec<Ident>> {
        match *self.peek(0) == Token::LParen && !self.at_query(0) {
            true => self.bracketed(Self::identifier),
            false => Ok(Vec::new()),
        }
    }

    fn insert(&mut self) -> Parsed<Form> {
        let values = if self.take("by name") {
            Values::ByName
        } else {
            self.take("by position");
            Values::ByPosition(self.column_list()?)
        };
        Ok(match self.take("default values") {
            true => Form::Insert {
                values: Values::Given(Vec::new(), Vec::new()),
                rows: None,
            },
            false => Form::Insert {
                values,
                rows: Some(self.query_tree()?),
            },
        })
    }

    /// `a = 1, (b, c) = (2, 3)`.
    fn assignments(&mut self) -> Parsed<Values> {
        let (mut columns, mut values) = (Vec::new(), Vec::new());
        self.list(|reader| {
            let is_row = *reader.peek(0) == Token::LParen;
            match is_row {
                true => columns.extend(reader.bracketed(Self::identifier)?),
                false => columns.push(reader.identifier()?),
            }
            if *reader.peek(0) == Token::Period {
                return reader.refuse("SET takes a column's bare name, with no table before it");
            }
            reader.need_token(Token::Eq)?;
            match is_row && !reader.at_query(0) {
                true => values.extend(reader.bracketed(Self::expr)?),
                false => values.push(reader.expr()?),
            }
            match columns.len() == values.len() {
                true => Ok(()),
                false => reader.refuse("SET (a, b) needs a list of as many values"),
            }
        })?;
        Ok(Values::Given(columns, values))
    }

    fn merge(&mut self) -> Parsed<Form> {
        self.need("using")?;
        let source = self.table()?;
        let on = if self.take("using") {
            let columns = self.bracketed(Self::identifier)?.into_iter();
            JoinConstraint::Using(columns.map(|name| ObjectName::from(vec![name])).collect())
        } else {
            self.need("on")?;
            JoinConstraint::On(self.expr()?)
        };
        let mut clauses: Vec<ParsedClause> = Vec::new();
        while clauses.is_empty() || self.at(&["when"]) {
            self.need("when")?;
            let when = if self.take("matched") {
                When::Matched
            } else if self.take("not matched by source") {
                When::NotMatchedBySource
            } else {
                self.need("not matched")?;
                self.take("by target");
                When::NotMatched
            };
            if clauses
                .iter()
                .any(|it| it.when == when && it.condition.is_none())
            {
                return self.refuse(format!(
                    "an earlier {when} has no condition, so no row could reach this one"
                ));
            }
            let condition = self.condition("and")?;
            self.need("then")?;
            let (action, values) = self.action(when)?;
            clauses.push(ParsedClause {
                when,
                condition,
                action,
                values,
            });
        }
        Ok(Form::Merge {
            source: Box::new(source),
            on,
            clauses,
        })
    }

    fn action(&mut self, when: When) -> Parsed<(Action, Values)> {
        let is_stored = when != When::NotMatched;
        let at_next = |reader: &Self| reader.at_end() || reader.at(&["when", "returning"]);
        let none = Values::Given(Vec::new(), Vec::new());
        Ok(if self.take("do nothing") {
            (Action::DoNothing, none)
        } else if self.take("error") {
            let message = (!at_next(self)).then(|| self.expr()).transpose()?;
            let message = message.unwrap_or_else(tree::null);
            (Action::Error, Values::Given(Vec::new(), vec![message]))
        } else if is_stored && self.take("delete") {
            (Action::Delete, none)
        } else if is_stored && self.take("update") {
            let values = if self.take("by name") {
                Values::ByName
            } else if self.take("set") && !self.take_token(Token::Mul) {
                self.assignments()?
            } else {
                self.take("by position");
                Values::ByPosition(Vec::new())
            };
            (Action::Update, values)
        } else if !is_stored && self.take("insert") {
            let values = if self.take("by name") {
                self.take_token(Token::Mul);
                Values::ByName
            } else if self.take("default values") {
                none
            } else if self.take_token(Token::Mul) || self.take("by position") || at_next(self) {
                self.take_token(Token::Mul);
                Values::ByPosition(Vec::new())
            } else {
                let columns = self.column_list()?;
                self.need("values")?;
                Values::Given(columns, self.bracketed(Self::expr)?)
            };
            (Action::Insert, values)
        } else if is_stored {
            return self.expected("UPDATE, DELETE, DO NOTHING or ERROR");
        } else {
            return self.expected("INSERT, DO NOTHING or ERROR");
        })
    }
}
