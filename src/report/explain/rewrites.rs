//! The rewrites that a plan has, and what each saves, found by planning again without it.

use super::{AlternativeSearch, Explainer, Explanation};
use crate::report::terminal::{Left, ReportTable, Right};
use crate::{Error, SearchOptions};
use serde_json::{Value, json};
use tg_ir::units::Seconds;
use tg_passes::algebra::Rewrite;
use tg_passes::search::PartitionError;

struct TakenRewrite {
    rewrite: Rewrite,
    /// The values that it was applied to.
    count: usize,
    /// None if no plan fits without it.
    saved: Option<Seconds>,
}

impl Explainer<'_> {
    pub(super) fn rewrites(&self, search: &mut AlternativeSearch<'_>) -> Result<Explanation, Error> {
        let mut taken = Vec::new();
        for same in self.planned.found.best.rewrites.chunk_by(|a, b| a == b) {
            let saved = self.saving(same[0], search)?;
            taken.push(TakenRewrite { rewrite: same[0], count: same.len(), saved });
        }
        let files = &self.planned.outline().files;
        let mut table =
            ReportTable::new(&[("at", Left), ("rule", Left), ("values", Right), ("saves", Right), ("", Left)]);
        let mut objects = Vec::new();
        for TakenRewrite { rewrite: Rewrite { origin, rule }, count, saved } in &taken {
            let saving = match saved {
                None => "no plan fits without it".into(),
                Some(saved) if saved.0 <= 0.0 => "no time".into(),
                Some(saved) => saved.to_string(),
            };
            table.row(&[&origin.brief(files), rule, count, &saving, &rule.description()]);
            objects.push(json!({
                "at": origin.locate(files),
                "rule": rule.to_string(),
                "count": count,
                "saved_s": saved,
                "text": rule.description(),
            }));
        }
        let text = match taken.is_empty() {
            true => String::new(),
            false => {
                format!("These rewrites were taken. A saving is against the best plan without that one.\n{table:2}")
            }
        };
        Ok(Explanation { text, json: json!({ "rewrites": Value::Array(objects) }), alternative: None })
    }

    fn saving(&self, rewrite: Rewrite, search: &mut AlternativeSearch<'_>) -> Result<Option<Seconds>, Error> {
        let options = SearchOptions { forbidden_rewrites: vec![rewrite], ..search.options.clone() };
        match self.model.plan_with_progress(&self.planned.topology, &options, search.progress) {
            Ok(without) => Ok(Some(Seconds(search.weighted_time(&without) - search.weighted_time(self.planned)))),
            Err(Error::Partition(PartitionError::TooLarge { .. })) => Ok(None),
            Err(error) => Err(error),
        }
    }
}
