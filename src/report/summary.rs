//! What `tg plan` and `tg compile` print: one screen of tables.

use super::table::{Table, clipped};
use super::{Figures, abridged, alike, collectives, family, family_name, layout, ports, strategy};
use crate::Planned;
use std::cmp::Reverse;
use std::fmt;
use tg_ir::spelling::{printable, stem};
use tg_passes::simulate::simulate;

/// The lines that the summary keeps to where there is no terminal to ask.
const USUAL_LINES: usize = 36;
/// A table keeps this many lines however small the screen is.
const FEWEST_ROWS: usize = 3;
/// Up to this many devices are listed, if they are not all of the topology's.
const MOST_LISTED: usize = 12;

impl Planned {
    /// Such as `dgx-h100:8: 8 of 8 devices, as mesh { a: 8 }`.
    pub(super) fn headline(&self) -> String {
        let (plan, available) = (self.outline(), self.topology.device_count());
        let mut text = format!("{}: {} of {available} devices", printable(&plan.topology), plan.ranks.len());
        if plan.ranks.len() < available && plan.ranks.len() <= MOST_LISTED {
            text += &format!(" ({})", super::some_of(plan.mesh.devices.iter().map(|device| device.0), MOST_LISTED));
        }
        if !plan.mesh.axes.is_empty() {
            text += &format!(", as mesh {}", plan.mesh);
        }
        let strategy = self.found.best.strategy.to_string();
        if strategy.is_empty() { text } else { format!("{text}\nstrategy {strategy}") }
    }

    fn entries(&self) -> Table {
        let plan = self.outline();
        let mut table = Table::new("<>>>>>", &["entry", "time", "waiting", "work", "memory", "sent"]);
        for (number, entry) in plan.entries.iter().enumerate() {
            let Figures { flops, peak, sent } = Figures::of(plan, number);
            let waiting = simulate(plan, number, &self.topology).exposed_communication;
            table.row(&[&entry.name, &entry.predicted, &waiting, &flops, &peak, &sent]);
        }
        table
    }

    /// Tensors that differ only in the numbers in their names share a row. The largest come first.
    fn layouts(&self) -> Table {
        let plan = self.outline();
        let split = ports(plan).filter(|_| plan.ranks.len() > 1);
        let mut groups = alike(split, |&(role, port)| (role, stem(&port.name), &port.ty, &port.layout));
        groups.sort_by_key(|group| (!group[0].0.ends_with("put"), Reverse(group[0].1.ty.bytes() * group.len() as u64)));
        let mut table = Table::new("<<<<", &["", "tensor", "type", "layout"]);
        for group in groups {
            let (role, port) = group[0];
            table.row(&[&role, &family(&port.name, group.len()), &port.ty, &abridged(&layout(plan, port))]);
        }
        table
    }

    fn collectives(&self) -> Table {
        let plan = self.outline();
        let mut groups = collectives::groups(plan);
        groups.sort_by_key(|group| Reverse(group.first.bytes * group.ids.len() as u64));
        let mut table = Table::new("<><><<", &["id", "", "collective", "size", "over", "why"]);
        for group in groups {
            let (each, count) = (group.first, format!("{} ×", group.ids.len()));
            let why = format!("{}: {}", each.origin.brief(&plan.files), group.reason());
            table.row(&[&group.ids[0], &count, &each.kind, &each.bytes, &plan.mesh.names(&each.axes), &why]);
        }
        table
    }

    fn alternatives(&self) -> Table {
        let mut table = Table::new("<<>>><", &["alternative", "strategy", "time", "memory", "sent", ""]);
        for candidate in &self.found.others {
            let (time, peak, sent) = Figures::totals(&candidate.plan);
            let note = if candidate.fits { "" } else { "does not fit" };
            table.row(&[&family_name(candidate), &strategy(candidate), &time, &peak, &sent, &note]);
        }
        table
    }

    /// The summary, fitted to a screen of so many columns and lines.
    pub(crate) fn summary(&self, columns: usize, lines: usize) -> String {
        let head = format!("{}\n{}", self.headline(), self.entries());
        let basis = format!("Times are predicted, from {}.", self.outline().basis);
        let foot = format!("\nFigures are for one call, on the busiest device.\n{basis}\n");
        let tables = [self.layouts(), self.collectives(), self.alternatives()];
        let headings = 2 * tables.iter().filter(|table| table.row_count() > 0).count();
        let room = lines.saturating_sub(head.lines().count() + headings + foot.lines().count());
        let fits = |most: &usize| tables.iter().map(|table| table.row_count().min(*most)).sum::<usize>() <= room;
        let most = (FEWEST_ROWS..=room).rev().find(fits).unwrap_or(FEWEST_ROWS);
        let body: String =
            tables.map(|table| table.shortened(most, ", which --json and --html list").to_string()).concat();
        (head + &body).lines().map(|line| clipped(line, columns) + "\n").collect::<String>() + &foot
    }
}

impl fmt::Display for Planned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary(usize::MAX, USUAL_LINES))
    }
}
