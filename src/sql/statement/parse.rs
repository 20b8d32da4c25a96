//! Parses a script into statements. Unsupported ones are refused here, before any statement runs.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::sql::sqlparser::ast::Expr;
use datafusion::sql::sqlparser::dialect::DuckDbDialect;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};

use super::reader::{ParseError, Parsed, Reader, is_word};
use super::{Existing, Index, Macro, Query, Rules, Statement, TableBody, tree};
use crate::sql::parse::Reader as Grammar;
use crate::sql::{depth, size};

/// Statements about permissions, plain indexes, extensions and upkeep. Transactions are ours to begin and end.
const SKIPPED: [&str; 16] = [
    "analyze",
    "begin",
    "checkpoint",
    "comment on",
    "commit",
    "create index",
    "end",
    "force checkpoint",
    "force install",
    "grant",
    "install",
    "load",
    "revoke",
    "start transaction",
    "update extensions",
    "vacuum",
];

/// Settings that decide only how fast DuckDB runs, or what it shows.
const HARMLESS_SETTINGS: [&str; 22] = [
    "autoinstall_known_extensions",
    "autoload_known_extensions",
    "checkpoint_threshold",
    "disable_object_cache",
    "disable_profiling",
    "disable_progress_bar",
    "enable_http_metadata_cache",
    "enable_object_cache",
    "enable_profiling",
    "enable_progress_bar",
    "extension_directory",
    "external_threads",
    "force_checkpoint",
    "max_expression_depth",
    "max_memory",
    "max_temp_directory_size",
    "memory_limit",
    "preserve_insertion_order",
    "temp_directory",
    "threads",
    "wal_autocheckpoint",
    "worker_threads",
];

/// The statements of a script. Blank text and comments give none.
pub(crate) fn parse(sql: &str) -> Result<Vec<Statement>> {
    size::check_text(sql)?;
    if is_blank(sql) {
        return Ok(Vec::new());
    }
    let (mut statements, mut refusal) = (Vec::new(), None);
    let parsed = depth::with_stack_for(sql, || {
        crate::sql::parse::whole(sql, |parser| {
            let text = sql.into();
            match (Reader { parser, text }).script(&mut statements) {
                Ok(()) => Ok(Vec::<Expr>::new()),
                Err(ParseError::Syntax(error)) => Err(error),
                Err(ParseError::Refused(error)) => {
                    refusal = Some(error);
                    Err(ParserError::ParserError(String::new()))
                }
            }
        })
    });
    refusal.map_or(parsed.map(|_| statements), Err)
}

fn is_blank(sql: &str) -> bool {
    let is_space = |token: &Token| matches!(token, Token::Whitespace(_));
    !sql.trim_start().starts_with(char::is_alphabetic)
        && (Tokenizer::new(&DuckDbDialect, sql).tokenize())
            .is_ok_and(|tokens| tokens.iter().all(is_space))
}

impl Reader<'_, '_> {
    fn script(&mut self, statements: &mut Vec<Statement>) -> Parsed<()> {
        loop {
            while self.take_token(Token::SemiColon) {}
            if self.at_end() {
                return Ok(());
            }
            statements.extend(self.statement()?);
            if self.at(&["returning"]) {
                return self.unsupported("");
            } else if self.take("on") {
                return self.refuse_unsupported("`on conflict` is not supported; use `merge`");
            } else if !self.at_end() {
                return self.expected("the end of the statement");
            }
        }
    }

    fn statement(&mut self) -> Parsed<Vec<Statement>> {
        let statement = if SKIPPED.iter().any(|phrase| self.take(phrase)) {
            self.skip_to_end();
            Statement::Skipped
        } else if self.at_edit() {
            Statement::Edit(Box::new(self.edit()?))
        } else if self.at_query(0) {
            Statement::Query(self.query()?)
        } else if self.take("create unique index") {
            self.unique_index()?
        } else if self.take("create") {
            self.create()?
        } else if self.take("drop") {
            return self.drop();
        } else if self.take("alter table") {
            return self.alter();
        } else if self.take("copy") {
            self.copy()?
        } else if self.take("show tables") {
            Statement::ShowTables
        } else if self.take("describe") || self.take("desc") {
            self.take("table");
            Statement::Describe(self.query_or_table()?)
        } else if let Some(verb) = ["set", "reset", "pragma"]
            .into_iter()
            .find(|verb| self.take(verb))
        {
            self.setting(verb)?
        } else if self.take("alter") {
            return self.unsupported("alter");
        } else {
            return self.unsupported("");
        };
        Ok(vec![statement])
    }

    fn query_or_table(&mut self) -> Parsed<Query> {
        if self.at_query(0) {
            return self.query();
        }
        let name = self.parser.parse_object_name(false)?;
        Ok(self.wrap(tree::select_all(tree::table(name, None))))
    }

    fn setting(&mut self, verb: &str) -> Parsed<Statement> {
        let _scope = self.take("global") || self.take("session") || self.take("local");
        let value = 1 + usize::from(self.at(&["time"]) || self.at(&["timezone"]));
        let stays_utc = self.at(&["time", "timezone"])
            && (verb == "reset"
                || matches!(self.peek(value), Token::SingleQuotedString(zone)
                    if ["utc", "etc/utc"].contains(&zone.to_lowercase().as_str())));
        if !stays_utc && !self.at(&HARMLESS_SETTINGS) {
            return self.unsupported(verb);
        }
        self.skip_to_end();
        Ok(Statement::Skipped)
    }

    fn create(&mut self) -> Parsed<Statement> {
        let replace = self.take("or replace");
        let temporary = self.take("temporary") || self.take("temp");
        let kinds = ["table", "view", "schema", "macro", "function"];
        let Some(kind) = kinds.into_iter().find(|kind| self.take(kind)) else {
            return self.unsupported("create");
        };
        let existing = match (self.take("if not exists"), replace) {
            (true, _) => Existing::Keep,
            (false, true) => Existing::Replace,
            (false, false) => Existing::Refuse,
        };
        let mut name = self.name()?;
        Ok(match kind {
            "table" => Statement::CreateTable {
                name,
                existing,
                temporary,
                body: match self.take("as") {
                    true => TableBody::Rows(self.query()?),
                    false => self.columns()?,
                },
            },
            "view" if temporary => {
                return self.refuse_unsupported(
                    "a temporary view is not supported; create a temporary table",
                );
            }
            "view" => {
                self.need("as")?;
                Statement::CreateView {
                    name,
                    existing,
                    query: self.spelled(Self::query)?.1,
                }
            }
            "schema" => Statement::CreateSchema(name),
            _ => Statement::CreateMacro {
                name: name.pop().unwrap_or_default().to_lowercase(),
                existing,
                definition: self.scalar_macro()?,
            },
        })
    }

    /// One with no name, as PostgreSQL allows, is named after its keys and made once.
    fn unique_index(&mut self) -> Parsed<Statement> {
        let if_not_exists = self.take("if not exists");
        let name = match self.at(&["on"]) {
            true => None,
            false => Some(self.identifier()?.value),
        };
        self.need("on")?;
        let table = self.name()?;
        if self.take("using") {
            self.identifier()?;
        }
        let keys = self.bracketed(|reader| {
            let (key, text) = reader.spelled(Self::expr)?;
            if tree::has_subquery(&key) {
                return reader.refuse("an index cannot have a subquery");
            }
            let _order = reader.take("asc") || reader.take("desc");
            let _nulls = reader.take("nulls first") || reader.take("nulls last");
            Ok(text)
        })?;
        if keys.is_empty() {
            return self.refuse("an index needs a column");
        } else if !self.at_end() {
            return self.unsupported("create unique index ...");
        }
        Ok(Statement::CreateIndex {
            table,
            if_not_exists: if_not_exists || name.is_none(),
            index: Index {
                name: name.unwrap_or_else(|| format!("({})", keys.join(", "))),
                keys,
                configured: false,
            },
        })
    }

    fn data_type(&mut self) -> Parsed<DataType> {
        let (_, text) = self.spelled(Self::type_syntax)?;
        Ok(crate::sql::data_type(&text)?)
    }

    fn columns(&mut self) -> Parsed<TableBody> {
        let (mut columns, mut rules) = (Vec::new(), Rules::default());
        self.bracketed(|reader| {
            if reader.take("constraint") {
                reader.identifier()?;
            }
            let is_primary = reader.take("primary key");
            if is_primary || reader.take("unique") {
                let key = reader.bracketed(|reader| Ok(reader.identifier()?.value))?;
                if is_primary {
                    rules.not_null.extend(key.clone());
                }
                rules.unique.push(key);
            } else if reader.at(&["check", "foreign"]) {
                return reader.unsupported("create table with");
            } else {
                let name = reader.identifier()?.value;
                columns.push((name.clone(), reader.data_type()?));
                reader.column_rules(name, &mut rules)?;
            }
            Ok(())
        })?;
        Ok(TableBody::Columns(columns, rules))
    }

    fn column_rules(&mut self, column: String, rules: &mut Rules) -> Parsed<()> {
        while !matches!(self.peek(0), Token::Comma | Token::RParen) {
            if self.take("not null") {
                rules.not_null.push(column.clone());
            } else if self.take("primary key") {
                rules.not_null.push(column.clone());
                rules.unique.push(vec![column.clone()]);
            } else if self.take("unique") {
                rules.unique.push(vec![column.clone()]);
            } else if self.take("default") {
                let value =
                    |reader: &mut Self| reader.part(|parser| Grammar::new(parser).default_value());
                rules
                    .defaults
                    .push((column.clone(), self.spelled(value)?.1));
            } else if !self.take("null") {
                return self.unsupported("a column with");
            }
        }
        Ok(())
    }

    fn scalar_macro(&mut self) -> Parsed<Macro> {
        let parameters = self.bracketed(|reader| {
            let name = reader.identifier()?.value.to_lowercase();
            if reader.take_token(Token::Assignment) || reader.take_token(Token::RArrow) {
                return Ok((name, Some(reader.spelled(Self::expr)?.1)));
            }
            match reader.peek(0) {
                Token::Word(_) => reader.refuse("a macro's parameters cannot have types"),
                _ => Ok((name, None)),
            }
        })?;
        self.need("as")?;
        if self.at(&["table"]) {
            return self.unsupported("create macro as");
        }
        let (expr, body) = self.spelled(Self::expr)?;
        // The subquery's own columns would capture those of the arguments.
        if !parameters.is_empty() && tree::has_subquery(&expr) {
            return self.refuse_unsupported(
                "a macro with both parameters and a subquery is not supported",
            );
        }
        if *self.peek(0) == Token::Comma {
            return self.refuse_unsupported("a macro with several overloads is not supported");
        }
        Ok(Macro { parameters, body })
    }

    fn drop(&mut self) -> Parsed<Vec<Statement>> {
        let kinds = ["table", "view", "schema", "index", "macro", "function"];
        let Some(kind) = kinds.into_iter().find(|kind| self.take(kind)) else {
            return self.unsupported("drop");
        };
        let if_exists = self.take("if exists");
        let names = self.list(Self::name)?;
        let cascade = self.take("cascade");
        self.take("restrict");
        let statement = |mut name: Vec<String>| match kind {
            "schema" => Statement::DropSchema { name, cascade },
            "index" => Statement::DropIndex(name),
            "table" | "view" => Statement::Drop {
                name,
                is_view: kind == "view",
                if_exists,
            },
            _ => Statement::DropMacro {
                name: name.pop().unwrap_or_default().to_lowercase(),
                if_exists,
            },
        };
        Ok(names.into_iter().map(statement).collect())
    }

    fn alter(&mut self) -> Parsed<Vec<Statement>> {
        let table = self.name()?;
        if self.take("rename to") {
            let mut name = table.clone();
            name.pop();
            name.push(self.identifier()?.value);
            let rows = tree::select_all(tree::named(&table, None));
            return Ok(vec![
                Statement::CreateTable {
                    name,
                    existing: Existing::Refuse,
                    temporary: false,
                    body: TableBody::Renamed(self.wrap(rows), table.clone()),
                },
                Statement::Drop {
                    name: table,
                    is_view: false,
                    if_exists: false,
                },
            ]);
        }
        if !self.take("add") {
            return self.unsupported("alter table ...");
        }
        if self.at(&["constraint", "primary", "unique", "foreign", "check"]) {
            return self.unsupported("alter table ... add");
        }
        self.take("column");
        let if_not_exists = self.take("if not exists");
        let (column, data_type) = (self.identifier()?.value, self.data_type()?);
        if !self.at_end() {
            return self.unsupported("alter table ... add column with");
        }
        Ok(vec![Statement::AddColumn {
            table,
            column,
            data_type,
            if_not_exists,
        }])
    }

    fn copy(&mut self) -> Parsed<Statement> {
        let rows = self.query_or_table()?;
        if !self.take("to") {
            return self.unsupported("copy ...");
        }
        let path = self.identifier()?.value;
        self.take("with");
        let options = match self.at_end() {
            true => Vec::new(),
            false => self.bracketed(Self::copy_option)?,
        };
        Ok(Statement::Copy {
            rows,
            path,
            options,
        })
    }

    fn copy_option(&mut self) -> Parsed<(String, String)> {
        let name = self.identifier()?.value.to_lowercase();
        let value = match self.peek(0).clone() {
            Token::Comma | Token::RParen => "true".to_owned(),
            Token::LParen => self
                .bracketed(|reader| Ok(reader.identifier()?.value))?
                .join(","),
            Token::Number(digits, _) => {
                self.parser.advance_token();
                digits
            }
            _ => self.identifier()?.value,
        };
        Ok((name, value))
    }

    /// Whether an edit comes next, perhaps after CTEs.
    fn at_edit(&self) -> bool {
        const VERBS: [&str; 5] = ["insert", "update", "delete", "merge", "truncate"];
        if !self.at(&["with"]) {
            return self.at(&VERBS);
        }
        let (mut depth, mut after_bracket) = (0, false);
        for token in (self.parser.index()..).map(|index| &self.parser.token_at(index).token) {
            match token {
                Token::EOF | Token::SemiColon => break,
                Token::Whitespace(_) => continue,
                Token::LParen => depth += 1,
                Token::RParen => depth -= 1,
                word if depth == 0 && after_bracket && is_word(word, &VERBS) => return true,
                word if depth == 0 && is_word(word, &["select", "from"]) => break,
                _ => {}
            }
            after_bracket = *token == Token::RParen;
        }
        false
    }
}
