//! A query as a tree of templates, so that a failing one can be cut down.

/// In a template, the end of an `order by` that leaves ties.
pub const TIES: &str = "/* ties */";

#[derive(Debug, Clone)]
pub struct Query {
    /// `$0` and so on stand for the inputs, whose columns are always `k, g, v, t, d, f`.
    template: String,
    inputs: Vec<Query>,
    /// A guess at how many rows it gives.
    pub rows: f64,
    /// If it picks any of its input's rows that tie: the columns that all picks agree on.
    pub agreed: Option<&'static str>,
}

impl Query {
    pub fn new(template: impl Into<String>, inputs: Vec<Self>, rows: f64) -> Self {
        Self {
            template: template.into(),
            inputs,
            rows: rows.max(1.0),
            agreed: None,
        }
    }

    pub fn sql(&self) -> String {
        self.filled(&self.template)
    }

    pub fn input(&self) -> &Self {
        &self.inputs[0]
    }

    pub fn reads(&self, table: &str) -> bool {
        self.template.ends_with(&format!("f from {table}"))
            || self.inputs.iter().any(|it| it.reads(table))
    }

    fn filled(&self, template: &str) -> String {
        let fill = |sql: String, (at, input): (usize, &Self)| {
            sql.replace(&format!("${at}"), &format!("({})", input.sql()))
        };
        self.inputs.iter().enumerate().fold(template.into(), fill)
    }

    /// Queries that all give no rows unless ties leave this one more than one answer.
    pub fn open_ties(&self) -> Vec<String> {
        let mut queries: Vec<_> = self.inputs.iter().flat_map(Self::open_ties).collect();
        if self.template.contains(TIES) {
            let [first, last] = ["asc nulls last", "desc nulls first"].map(|way| {
                let rest = ["k", "g", "v", "t", "d", "f"].map(|it| format!(", {it} {way}"));
                self.filled(&self.template.replace(TIES, &rest.concat()))
            });
            queries.push(format!("({first}) except all ({last})"));
        }
        queries
    }

    /// Each query that has one of the inputs of an operator in the operator's place.
    pub fn simpler(&self) -> Vec<Self> {
        let mut queries = self.inputs.clone();
        for (at, input) in self.inputs.iter().enumerate() {
            for simpler in input.simpler() {
                let mut query = self.clone();
                query.inputs[at] = simpler;
                queries.push(query);
            }
        }
        queries
    }
}
