//! Binds the clauses of one select, and names its outputs.

use datafusion::common::{Result, plan_err};
use datafusion::sql::sqlparser::ast::{
    AccessExpr, Distinct, ExcludeSelectItem, Expr, GroupByExpr, NamedWindowDefinition,
    NamedWindowExpr, Select, SelectFlavor, SelectItem, SelectItemQualifiedWildcardKind, Spanned,
    WildcardAdditionalOptions,
};

use super::Binder;
use super::scope::{Column, find_name, make_distinct, same, unknown_column};
use crate::sql::{errors, syntax};

impl Binder<'_> {
    /// Binds `select` in the current scope, which must be empty, and returns its column names.
    pub(super) fn select(
        &mut self,
        select: &mut Select,
        spellings: &[String],
    ) -> Result<Vec<String>> {
        if select.into.is_some() {
            return plan_err!("only a query can be run, not SELECT INTO");
        }
        if select.flavor == SelectFlavor::FromFirstNoSelect {
            select.projection = vec![SelectItem::Wildcard(WildcardAdditionalOptions::default())];
        }
        select.flavor = SelectFlavor::Standard;
        for tables in &mut select.from {
            self.joined_tables(tables)?;
        }
        self.exprs(&mut select.selection)?;
        for NamedWindowDefinition(name, definition) in select.named_window.drain(..) {
            let mut window = match definition {
                NamedWindowExpr::NamedWindow(other) => self.scope.window(&other)?,
                NamedWindowExpr::WindowSpec(mut window) => {
                    self.exprs(&mut window)?;
                    window
                }
            };
            self.scope.complete(&mut window)?;
            self.scope.windows.push((name.value, window));
        }

        let mut outputs = Vec::new();
        for item in select.projection.drain(..) {
            outputs.extend(self.item(item)?);
        }
        for output in &mut outputs {
            if let Some(spelling) = find_name(spellings, &output.name) {
                output.name.clone_from(spelling);
            }
        }
        make_distinct(outputs.iter_mut().map(|output| &mut output.name));
        select
            .projection
            .extend(outputs.iter().map(|output| SelectItem::ExprWithAlias {
                expr: output.value.clone(),
                alias: syntax::exact(&output.name),
            }));
        let names = outputs.iter().map(|output| output.name.clone()).collect();
        self.scope.outputs = outputs;

        self.group_by(select)?;
        self.exprs(&mut select.having)?;
        self.exprs(&mut select.qualify)?;
        if let Some(Distinct::On(keys)) = &mut select.distinct {
            self.exprs(keys)?;
        }
        Ok(names)
    }

    fn group_by(&mut self, select: &mut Select) -> Result<()> {
        let GroupByExpr::Expressions(keys, _) = &mut select.group_by else {
            self.scope.groups = Some(Vec::new());
            return Ok(());
        };
        for key in keys.iter_mut() {
            // An output goes by its place, since its value could be a number and be taken for one.
            if let Expr::Identifier(name) = key
                && let Ok(None) = self.scope.column(std::slice::from_ref(name))
                && let Some(position) = self.scope.position_of_name(key)
            {
                *key = position;
            }
            self.exprs(key)?;
        }
        if !keys.is_empty() || select.having.is_some() {
            self.scope.groups = Some(keys.clone());
        }
        Ok(())
    }

    fn item(&mut self, item: SelectItem) -> Result<Vec<Column>> {
        let (name, mut value) = match item {
            SelectItem::ExprWithAlias { expr, alias } => (alias.value, expr),
            SelectItem::UnnamedExpr(expr) => (self.default_name(&expr)?, expr),
            SelectItem::Wildcard(options) => {
                if self.scope.sources.is_empty() {
                    return Err(errors::at(options.wildcard_token.0.span, "* needs a FROM"));
                }
                return self.wildcard(self.scope.columns.clone(), options);
            }
            SelectItem::QualifiedWildcard(
                SelectItemQualifiedWildcardKind::ObjectName(table),
                options,
            ) => {
                let table = syntax::parts(&table);
                let source = self
                    .scope
                    .sources
                    .iter()
                    .find(|source| source.is_called(&table));
                let source = source.ok_or_else(|| self.scope.unknown_table(&table))?;
                return self.wildcard(source.columns.clone(), options);
            }
            other => {
                let message = format!("{} is not supported", errors::excerpt(&other));
                return Err(errors::at(other.span(), message));
            }
        };
        self.exprs(&mut value)?;
        Ok(vec![Column { name, value }])
    }

    /// A column keeps its stored spelling, a field its written one, and the rest is named by its text.
    fn default_name(&self, expr: &Expr) -> Result<String> {
        let parts = match expr {
            Expr::Nested(inner) => return self.default_name(inner),
            Expr::Identifier(name) => std::slice::from_ref(name),
            Expr::CompoundIdentifier(parts) => parts,
            Expr::CompoundFieldAccess { access_chain, .. }
                if let Some(AccessExpr::Dot(Expr::Identifier(field))) = access_chain.last() =>
            {
                return Ok(field.value.clone());
            }
            _ => return Ok(expr.to_string()),
        };
        let (column, length) = self.lookup(parts, false)?;
        Ok(parts[length..]
            .last()
            .map_or(&column.name, |field| &field.value)
            .clone())
    }

    fn wildcard(
        &mut self,
        mut columns: Vec<Column>,
        options: WildcardAdditionalOptions,
    ) -> Result<Vec<Column>> {
        let excluded = match options.opt_exclude {
            Some(ExcludeSelectItem::Single(name)) => vec![name],
            Some(ExcludeSelectItem::Multiple(names)) => names,
            None => Vec::new(),
        };
        for name in excluded {
            let parts = syntax::parts(&name);
            let before = columns.len();
            if let [name] = &parts[..] {
                columns.retain(|column| !same(&column.name, &name.value));
            } else if let Some((unwanted, _)) = self.scope.column(&parts)? {
                columns.retain(|column| column.value != unwanted.value);
            }
            if columns.len() == before {
                return Err(unknown_column(&parts, &columns));
            }
        }
        if columns.is_empty() {
            return Err(errors::at(
                options.wildcard_token.0.span,
                "* leaves no columns",
            ));
        }
        for mut item in options
            .opt_replace
            .into_iter()
            .flat_map(|replace| replace.items)
        {
            self.exprs(&mut item.expr)?;
            let name = item.column_name;
            match columns
                .iter_mut()
                .find(|column| same(&column.name, &name.value))
            {
                Some(column) => {
                    *column = Column {
                        name: name.value,
                        value: item.expr,
                    }
                }
                None => return Err(unknown_column(&[name], &columns)),
            }
        }
        Ok(columns)
    }
}
