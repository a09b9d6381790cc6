//! `tg explain`: why a plan is as it is.

mod alternatives;
mod collective;
mod egraph;
mod overview;
mod rewrites;
mod subject;
mod values;

pub use alternatives::AlternativeSearch;

use super::json;
use super::model_text::ModelText;
use super::phrases::short_list;
use super::pins::PinTracer;
use crate::{Error, Model, Planned};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use subject::{ExplainSubject, named_values};
use tg_ir::graph::Origin;
use tg_ir::ids::CollectiveId;
use tg_ir::lock::Lock;
use tg_ir::spelling::nearest_few;

/// How many lines are suggested in place of one that the plan has nothing from.
const SUGGESTED_LINES: usize = 3;

/// An answer for people, and the same as JSON.
pub struct Explanation {
    pub text: String,
    pub json: Value,
    /// The decisions of the best plan that lacks the collective that was asked about and keeps the pins.
    pub alternative: Option<Lock>,
}

impl Explanation {
    fn append(&mut self, section: Self) {
        if !section.text.is_empty() {
            self.text += &section.text;
            self.text += "\n";
        }
        json::merge(&mut self.json, &section.json);
        if self.alternative.is_none() {
            self.alternative = section.alternative;
        }
    }
}

pub struct Explainer<'a> {
    pub model: &'a Model,
    pub planned: &'a Planned,
    pub model_text: &'a ModelText,
}

impl Explainer<'_> {
    /// `subject` is a name, `FILE:LINE` or a collective's id. With none, the whole plan is explained.
    pub fn explain(&self, subject: Option<&str>, search: &mut AlternativeSearch<'_>) -> Result<Explanation, Error> {
        let simplified = self.model.simplified()?;
        let tracer = PinTracer::new(&simplified, &self.planned.found.best.module);
        let sections = match subject {
            Some(subject) => self.sections_about(ExplainSubject(subject), &tracer, search)?,
            None => vec![self.overview(&tracer), self.rewrites(search)?],
        };
        let basis = &self.planned.outline().basis;
        let mut explanation = Explanation { text: String::new(), json: json!({ "basis": basis }), alternative: None };
        for section in sections {
            explanation.append(section);
        }
        explanation.text += &format!("Times are predicted, from {basis}.\n");
        Ok(explanation)
    }

    /// A tensor may be called `c1` too, and then both it and the collective are explained.
    fn sections_about(
        &self,
        subject: ExplainSubject<'_>,
        tracer: &PinTracer<'_>,
        search: &mut AlternativeSearch<'_>,
    ) -> Result<Vec<Explanation>, Error> {
        let mut sections = Vec::new();
        let collective_index = subject.collective_index();
        if let Some(index) = collective_index
            && index < self.planned.outline().collectives.len()
        {
            sections.push(self.collective(CollectiveId::new(index), tracer, search)?);
        }
        sections.extend(self.values(subject, tracer));
        if sections.is_empty() {
            return Err(Error::Unknown(self.why_not_found(subject, collective_index.is_some())));
        }
        Ok(sections)
    }

    /// Why nothing answers to `subject`, and what is most like it.
    fn why_not_found(&self, subject: ExplainSubject<'_>, is_collective_id: bool) -> String {
        let ExplainSubject(text) = subject;
        let as_written = &self.model.module;
        let is_declared = as_written.storage.iter().any(|storage| subject.names(&storage.name));
        if is_declared || named_values(as_written).iter().any(|value| value.is_named_by(subject)) {
            return format!("{text:?} is not in the plan: nothing uses it, or it was merged into another value");
        }
        if is_collective_id {
            return match self.planned.outline().collectives.len() {
                0 => format!("there is no {text}: the plan has no collectives"),
                count => format!("there is no {text}: the plan's collectives are c0 to c{}", count - 1),
            };
        }

        let module = &self.planned.found.best.module;
        let values = named_values(module);
        let origins: BTreeSet<Origin> =
            values.iter().filter(|value| !value.is_constant()).map(|value| value.node.origin).collect();
        if let Some(line) = subject.line_number() {
            let mut nearest = Vec::from_iter(origins);
            nearest.sort_by_key(|origin| origin.line.abs_diff(line));
            nearest.truncate(SUGGESTED_LINES);
            let lines = short_list(nearest.into_iter().map(|origin| module.locate(origin)), SUGGESTED_LINES);
            return format!("nothing in the plan comes from {text:?}; the nearest lines are {lines}");
        }
        let onnx_nodes = origins.iter().filter_map(|origin| origin.node(&module.files));
        let names: BTreeSet<&str> = values.iter().filter_map(|value| value.name).chain(onnx_nodes).collect();
        let nearest: Vec<String> = nearest_few(text, names).iter().map(|name| format!("{name:?}")).collect();
        format!("nothing in the plan is called {text:?}; the nearest names are {}", nearest.join(", "))
    }
}
