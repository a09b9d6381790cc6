//! The solver's own form of a problem, a cost function network: at most one table per pair of variables, and costs as
//! `f64`.
//!
//! Floats vectorise and carry fractional prices. They hold every integer below 2^53, and costs are never negative, so
//! a sum that comes out below that is exact.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::min_plus::add_into;
use super::{Cost, FORBIDDEN, PairwiseProblem};

/// Sums of costs below this are exact.
pub const EXACT_BELOW: u128 = 1 << f64::MANTISSA_DIGITS;

/// The cost of what is forbidden. It is finite, so that a solution with fewer forbidden terms compares as better.
pub const BLOCKED: f64 = 1e60;

/// A cost from here up is blocked. Message passing hands on only a share of a cost, so this is well below [`BLOCKED`].
const BLOCKED_THRESHOLD: f64 = BLOCKED * 1e-9;

/// The steps that a visit to a table or a variable takes besides one for each entry.
const TABLE_OVERHEAD_STEPS: usize = 30;
const VARIABLE_OVERHEAD_STEPS: usize = 20;

pub fn is_blocked(cost: f64) -> bool {
    cost >= BLOCKED_THRESHOLD
}

/// A cost for each choice of each variable.
pub type ChoiceCosts = Vec<Vec<f64>>;

/// A cost for each pair of choices of two variables.
pub struct PairTable {
    /// The variable of the rows, and that of the columns.
    pub ends: [usize; 2],
    /// Row after row.
    pub costs: Rc<[f64]>,
}

/// A [`PairTable`] seen from one of its ends, the viewer.
#[derive(Clone, Copy)]
pub struct Neighbour {
    /// The other end.
    pub variable: usize,
    pub table: usize,
    /// The viewer's index in [`PairTable::ends`].
    pub viewer_end: usize,
    /// The distance in the table between successive choices of the viewer, and of the neighbour.
    viewer_stride: usize,
    neighbour_stride: usize,
}

/// The bytes that each choice of a variable keeps live over an interval.
pub struct LiveBytesByChoice {
    pub interval: Range<u64>,
    pub bytes: Vec<i128>,
}

pub struct CostNetwork {
    pub costs: ChoiceCosts,
    pub tables: Vec<PairTable>,
    /// For each variable, the tables that it is an end of.
    pub neighbours: Vec<Vec<Neighbour>>,
    /// For each variable, the memory that it holds.
    pub usages: Vec<Vec<LiveBytesByChoice>>,
}

/// How a variable of one network is read off a variable of a smaller one.
#[derive(Clone)]
pub struct Substitution {
    /// The variable of the smaller network.
    pub variable: usize,
    /// The old choice for each choice of `variable`.
    pub choices: Vec<usize>,
}

impl Substitution {
    /// Whether an old variable of `size` choices keeps them all, in order.
    fn keeps_choices(&self, size: usize) -> bool {
        self.choices.iter().copied().eq(0..size)
    }
}

fn to_float(cost: &Cost) -> f64 {
    if *cost >= FORBIDDEN { BLOCKED } else { *cost as i64 as f64 }
}

impl CostNetwork {
    /// Converts a problem. Edges on one pair are kept apart until the first [`substitute`](Self::substitute).
    pub fn new(problem: &PairwiseProblem) -> Self {
        let costs: ChoiceCosts =
            problem.variables.iter().map(|variable| variable.costs.iter().map(to_float).collect()).collect();

        // Edges that share their costs go on sharing them.
        let mut converted: FxHashMap<*const [Cost], Rc<[f64]>> = FxHashMap::default();
        let mut tables = Vec::with_capacity(problem.edges.len());
        for edge in &problem.edges {
            let [row, column] = edge.ends;
            assert!(row != column && edge.costs.len() == costs[row].len() * costs[column].len(), "malformed edge");
            let shared =
                converted.entry(Arc::as_ptr(&edge.costs)).or_insert_with(|| edge.costs.iter().map(to_float).collect());
            tables.push(PairTable { ends: edge.ends, costs: Rc::clone(shared) });
        }

        let mut usages: Vec<Vec<LiveBytesByChoice>> = costs.iter().map(|_| Vec::new()).collect();
        for usage in problem.limited_usages() {
            assert_eq!(usage.bytes.len(), costs[usage.variable].len(), "malformed usage");
            let bytes = usage.bytes.iter().map(|&bytes| bytes.into()).collect();
            usages[usage.variable].push(LiveBytesByChoice { interval: usage.interval.clone(), bytes });
        }
        Self::assemble(costs, tables, usages)
    }

    fn assemble(costs: ChoiceCosts, tables: Vec<PairTable>, usages: Vec<Vec<LiveBytesByChoice>>) -> Self {
        let mut neighbours = vec![Vec::new(); costs.len()];
        for (table, &PairTable { ends: [row, column], .. }) in tables.iter().enumerate() {
            let width = costs[column].len();
            let of_row =
                Neighbour { variable: column, table, viewer_end: 0, viewer_stride: width, neighbour_stride: 1 };
            let of_column =
                Neighbour { variable: row, table, viewer_end: 1, viewer_stride: 1, neighbour_stride: width };
            neighbours[row].push(of_row);
            neighbours[column].push(of_column);
        }
        Self { costs, tables, neighbours, usages }
    }

    /// The network over variables with `sizes` choices each, in which every variable of this one is replaced as its
    /// substitution says.
    pub fn substitute(&self, substitutions: &[Substitution], sizes: &[usize]) -> Self {
        let mut costs: ChoiceCosts = sizes.iter().map(|&size| vec![0.0; size]).collect();
        let mut usages: Vec<Vec<LiveBytesByChoice>> = sizes.iter().map(|_| Vec::new()).collect();
        for (old, Substitution { variable, choices }) in substitutions.iter().enumerate() {
            add_into(&mut costs[*variable], choices.iter().map(|&choice| self.costs[old][choice]));
            usages[*variable].extend(self.usages[old].iter().map(|usage| LiveBytesByChoice {
                interval: usage.interval.clone(),
                bytes: choices.iter().map(|&choice| usage.bytes[choice]).collect(),
            }));
        }
        usages.iter_mut().for_each(merge_equal_intervals);
        let tables = self.substitute_tables(substitutions, &mut costs);
        Self::assemble(costs, tables, usages)
    }

    /// The tables of the smaller network. Those that come to join the same pair are added up, and those that are left
    /// with one real variable are added to its `costs`.
    fn substitute_tables(&self, substitutions: &[Substitution], costs: &mut ChoiceCosts) -> Vec<PairTable> {
        let mut tables: Vec<PairTable> = Vec::new();
        let mut table_by_pair = FxHashMap::default();
        for table in &self.tables {
            let [old_rows, old_columns] = table.ends;
            let old_width = self.choice_count(old_columns);
            let rows = &substitutions[old_rows];
            let columns = &substitutions[old_columns];
            let cost_at =
                |row: usize, column: usize| table.costs[rows.choices[row] * old_width + columns.choices[column]];
            let height = costs[rows.variable].len();
            let width = costs[columns.variable].len();

            if rows.variable == columns.variable {
                add_into(&mut costs[rows.variable], (0..height).map(|choice| cost_at(choice, choice)));
                continue;
            }
            if width == 1 {
                add_into(&mut costs[rows.variable], (0..height).map(|row| cost_at(row, 0)));
                continue;
            }
            if height == 1 {
                add_into(&mut costs[columns.variable], (0..width).map(|column| cost_at(0, column)));
                continue;
            }

            let ends = [rows.variable, columns.variable];
            let pair = [rows.variable.min(columns.variable), rows.variable.max(columns.variable)];
            let number = *table_by_pair.entry(pair).or_insert(tables.len());
            if let Some(earlier) = tables.get_mut(number) {
                let is_transposed = earlier.ends != ends;
                let sums = earlier.costs.iter().enumerate().map(|(index, sum)| {
                    if is_transposed {
                        sum + cost_at(index % height, index / height)
                    } else {
                        sum + cost_at(index / width, index % width)
                    }
                });
                earlier.costs = sums.collect();
            } else if rows.keeps_choices(self.choice_count(old_rows)) && columns.keeps_choices(old_width) {
                tables.push(PairTable { ends, costs: Rc::clone(&table.costs) });
            } else {
                let mut entries = Vec::with_capacity(height * width);
                for row in 0..height {
                    entries.extend((0..width).map(|column| cost_at(row, column)));
                }
                tables.push(PairTable { ends, costs: entries.into() });
            }
        }
        tables
    }

    pub fn variable_count(&self) -> usize {
        self.costs.len()
    }

    pub fn choice_count(&self, variable: usize) -> usize {
        self.costs[variable].len()
    }

    /// The steps of one visit to every table and every choice.
    pub fn scan_steps(&self) -> usize {
        let table_steps: usize = self.tables.iter().map(|table| table.costs.len() + TABLE_OVERHEAD_STEPS).sum();
        table_steps + self.choice_scan_steps()
    }

    /// The steps of one visit to every choice.
    pub fn choice_scan_steps(&self) -> usize {
        self.costs.iter().map(|costs| costs.len() + VARIABLE_OVERHEAD_STEPS).sum()
    }

    /// The cost in a table when the viewer makes `viewer_choice` and the neighbour `neighbour_choice`.
    pub fn pair_cost(&self, neighbour: &Neighbour, viewer_choice: usize, neighbour_choice: usize) -> f64 {
        let index = viewer_choice * neighbour.viewer_stride + neighbour_choice * neighbour.neighbour_stride;
        self.tables[neighbour.table].costs[index]
    }

    /// The cost of a whole assignment.
    pub fn total_cost(&self, choices: &[usize]) -> f64 {
        let choice_costs = self.costs.iter().zip(choices).map(|(costs, &choice)| costs[choice]);
        let pair_costs = self.tables.iter().map(|table| {
            let [row, column] = table.ends;
            table.costs[choices[row] * self.choice_count(column) + choices[column]]
        });
        choice_costs.chain(pair_costs).sum()
    }
}

/// Adds up the usages of one variable that have the same interval.
pub fn merge_equal_intervals(usages: &mut Vec<LiveBytesByChoice>) {
    usages.sort_by_key(|usage| (usage.interval.start, usage.interval.end));
    usages.dedup_by(|next, kept| {
        if next.interval != kept.interval {
            return false;
        }
        for (sum, bytes) in kept.bytes.iter_mut().zip(&next.bytes) {
            *sum += bytes;
        }
        true
    });
}
