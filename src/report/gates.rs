//! Limits that a user's CI puts on a plan. Each broken one is told with the lines that are most to blame.

use super::bottlenecks::critical_costs;
use super::collectives::{self, RepeatedCollective};
use super::model_text::ModelText;
use super::timeline::CallTimeline;
use crate::Planned;
use std::cmp::Reverse;
use tg_ir::graph::Origin;
use tg_ir::plan::CollectiveKind;
use tg_ir::quantity::Quantity;
use tg_ir::units::{Bytes, Seconds};

/// How many lines are blamed for a limit, and how many denied collectives are shown.
const MAX_BLAMED: usize = 3;
const MAX_DENIED: usize = 10;

pub struct Gates<'a> {
    pub denied: &'a [CollectiveKind],
    /// For one device, in one call.
    pub max_sent: Option<Bytes>,
    pub max_time: Option<Seconds>,
}

impl Gates<'_> {
    /// One message for each limit that is broken.
    pub fn violations(&self, planned: &Planned, model_text: &ModelText) -> Vec<String> {
        let plan = planned.outline();
        let checker = GateChecker { planned, model_text, collectives: collectives::grouped(plan) };
        let mut violations = checker.check_denied(self.denied);
        for entry in 0..plan.entries.len() {
            if let Some(limit) = self.max_sent {
                violations.extend(checker.check_sent(entry, limit));
            }
            if let Some(limit) = self.max_time {
                violations.extend(checker.check_time(entry, limit));
            }
        }
        violations
    }
}

/// `quantity` as text, in full if it would otherwise read the same as `other`.
fn distinguishable<T: Quantity + ToString>(quantity: T, other: T) -> String {
    if quantity.to_string() == other.to_string() { quantity.written() } else { quantity.to_string() }
}

struct GateChecker<'a> {
    planned: &'a Planned,
    model_text: &'a ModelText,
    collectives: Vec<RepeatedCollective<'a>>,
}

impl<'a> GateChecker<'a> {
    fn check_denied(&self, kinds: &[CollectiveKind]) -> Vec<String> {
        let mut denied = self.collectives.iter().filter(|repeated| kinds.contains(&repeated.first.kind));
        let mut violations = Vec::new();
        for repeated in denied.by_ref().take(MAX_DENIED) {
            let text = format!("--deny forbids {}: {}", self.title_and_id(repeated), repeated.reason());
            violations.push(self.at_line(repeated.first.origin, &text));
        }
        let more: usize = denied.map(|repeated| repeated.ids.len()).sum();
        if more > 0 {
            violations.push(format!("--deny forbids {more} more collectives, which --json lists\n"));
        }
        violations
    }

    fn check_sent(&self, entry: usize, limit: Bytes) -> Option<String> {
        let plan = self.planned.outline();
        let sent = plan.most_sent(entry);
        if sent <= limit {
            return None;
        }
        let mut message = format!(
            "entry {:?} sends {}, and --max-sent is {}. The largest are:\n",
            plan.entries[entry].name,
            distinguishable(sent, limit),
            distinguishable(limit, sent)
        );
        let mut largest = self.collectives_of(entry);
        largest.sort_by_key(|repeated| Reverse(repeated.total_bytes()));
        for repeated in largest.into_iter().take(MAX_BLAMED) {
            message += &self.at_line(repeated.first.origin, &self.title_and_id(repeated));
        }
        Some(message)
    }

    fn check_time(&self, entry: usize, limit: Seconds) -> Option<String> {
        let plan = self.planned.outline();
        let time = plan.entries[entry].predicted;
        if time <= limit {
            return None;
        }
        let mut message = format!(
            "entry {:?} is predicted to take {}, and --max-time is {}. The slowest are:\n",
            plan.entries[entry].name,
            distinguishable(time, limit),
            distinguishable(limit, time)
        );
        let timeline = CallTimeline::simulate(self.planned, entry);
        for cost in critical_costs(plan, &timeline, self.collectives_of(entry)).into_iter().take(MAX_BLAMED) {
            let what = match cost.collective {
                Some(repeated) => self.title_and_id(repeated),
                None => "kernels".into(),
            };
            message += &self.at_line(cost.origin, &format!("{} in {what}", cost.time));
        }
        Some(message)
    }

    fn collectives_of(&self, entry: usize) -> Vec<&RepeatedCollective<'a>> {
        self.collectives.iter().filter(|repeated| repeated.first.entry == entry).collect()
    }

    fn title_and_id(&self, repeated: &RepeatedCollective<'_>) -> String {
        format!("{} ({})", repeated.title(self.planned.outline()), repeated.first_id())
    }

    /// `text` after the place of `origin`, and then the line itself.
    fn at_line(&self, origin: Origin, text: &str) -> String {
        format!("{}: {text}\n{}", origin.locate(&self.planned.outline().files), self.model_text.excerpt(origin))
    }
}
