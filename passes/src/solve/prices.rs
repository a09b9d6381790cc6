//! The Lagrange multipliers of the memory limit: a price per byte at each row, which stands in for the limit.
//!
//! For any prices, the least priced total less the refund is a lower bound on the cost of what fits.

use std::ops::Range;

use super::memory::MemoryConstraints;
use super::min_plus::add_into;
use super::network::{ChoiceCosts, CostNetwork, is_blocked};

/// No price is higher: a byte is then worth more than any allowed cost.
pub const MAX_PRICE: f64 = 1e20;

/// The roundings that a refund allows for, besides one for each priced row.
const REFUND_ROUNDINGS: f64 = 4.0;

#[derive(Clone)]
pub struct MemoryPrices {
    /// The sum of the prices before each row, and of them all. A row's price is defined as a difference of two.
    prefix_sums: Vec<f64>,
}

impl MemoryPrices {
    /// Takes one price per row, and brings each into the allowed range.
    pub fn new(rows: impl IntoIterator<Item = f64>) -> Self {
        let mut sum = 0.0;
        let sums = rows.into_iter().map(|price| {
            sum += price.clamp(0.0, MAX_PRICE);
            sum
        });
        Self { prefix_sums: std::iter::once(0.0).chain(sums).collect() }
    }

    pub fn zero(memory: &MemoryConstraints) -> Self {
        Self::new(std::iter::repeat_n(0.0, memory.row_count()))
    }

    fn by_row(&self) -> impl Iterator<Item = f64> {
        self.prefix_sums.windows(2).map(|pair| pair[1] - pair[0])
    }

    pub fn total(&self) -> f64 {
        self.prefix_sums[self.prefix_sums.len() - 1]
    }

    /// The price of holding one byte over some rows.
    pub fn over(&self, rows: &Range<usize>) -> f64 {
        self.prefix_sums[rows.end] - self.prefix_sums[rows.start]
    }

    pub fn scaled(&self, factor: f64) -> Self {
        Self::new(self.by_row().map(|price| price * factor))
    }

    /// These prices with `amount` more, spread over the rows in proportion to how far each is over the limit.
    pub fn raised(&self, excess: &[i128], amount: f64) -> Self {
        let overflows = excess.iter().map(|&excess| excess.max(0) as f64);
        let per_byte = amount / overflows.clone().sum::<f64>().max(1.0);
        Self::new(self.by_row().zip(overflows).map(|(price, overflow)| price + per_byte * overflow))
    }

    /// Polyak's subgradient step: the prices that would raise the bound by `gap` if the assignment with this excess
    /// stayed cheapest.
    pub fn subgradient_step(&self, excess: &[i128], gap: f64) -> Self {
        // A price that is zero cannot fall.
        let subgradient: Vec<f64> = self
            .by_row()
            .zip(excess)
            .map(|(price, &excess)| if price > 0.0 || excess > 0 { excess as f64 } else { 0.0 })
            .collect();
        let squared_norm: f64 = subgradient.iter().map(|slope| slope * slope).sum();
        let step = gap / squared_norm.max(1.0);
        Self::new(self.by_row().zip(subgradient).map(|(price, slope)| price + step * slope))
    }

    /// Adds to `costs` the price of what each choice of a variable holds.
    pub fn charge(&self, memory: &MemoryConstraints, variable: usize, costs: &mut [f64]) {
        for usage in &memory.usages[variable] {
            let price = self.over(&usage.rows);
            if price > 0.0 {
                add_into(costs, usage.float_bytes.iter().map(|bytes| price * bytes));
            }
        }
    }

    /// Sets every choice in `priced_costs` that is not blocked to its cost at these prices.
    pub fn reprice(&self, network: &CostNetwork, memory: &MemoryConstraints, priced_costs: &mut ChoiceCosts) {
        for (variable, costs) in priced_costs.iter_mut().enumerate() {
            for (cost, &unpriced) in costs.iter_mut().zip(&network.costs[variable]) {
                if !is_blocked(*cost) {
                    *cost = unpriced;
                }
            }
            self.charge(memory, variable, costs);
        }
    }

    /// The most that an assignment can be charged if it passes the limit by at most `allowance`, rounded up.
    pub fn refund(&self, memory: &MemoryConstraints, allowance: i128) -> f64 {
        let mut refund = 0.0;
        let mut roundings = REFUND_ROUNDINGS;
        for (price, &min_excess) in self.by_row().zip(&memory.min_excess) {
            if price > 0.0 {
                let headroom = allowance.saturating_sub(min_excess).max(0);
                refund += price * headroom as f64;
                roundings += 1.0;
            }
        }
        refund * (1.0 + roundings * f64::EPSILON)
    }
}
