//! The search for good memory prices, by cutting planes inside a trust region.
//!
//! Every assignment seen is a plane over the prices: its cost plus the price of its excess. The lowest plane models
//! the Lagrangian bound, and a small linear program finds where the model is highest near the **centre**, which is the
//! best prices so far. There can be thousands of rows, so prices are mixed from a few **aggregates**, each a weighted
//! sum of rows that were seen overflowing.

use super::budget::StepBudget;
use super::prices::{MAX_PRICE, MemoryPrices};
use super::simplex::maximise;

const MAX_PLANES: usize = 64;
const MAX_AGGREGATES: usize = 32;

/// The prices have converged when the model promises a rise of less than this share of the bound.
const TOLERANCE: f64 = 2e-5;

/// A trial price is at the edge of its trust region if it is this share of the radius from the centre.
const EDGE_OF_REGION: f64 = 0.9;

/// What the radius of such a price is multiplied by if the model rose at the trial, and if not.
const RADIUS_GROWTH: f64 = 3.0;
const RADIUS_SHRINKAGE: f64 = 0.6;

/// A new aggregate's radius is at least this share of the centre's total price.
const MIN_RADIUS_SHARE_OF_TOTAL: f64 = 0.5;

/// It is also at least the price at which the worst overflow would cost this share of the bound.
const MIN_RADIUS_SHARE_OF_BOUND: f64 = 0.125;

/// But once some prices have been tried, it is at most this many times their total.
const MAX_RADIUS_OVER_TRIED: f64 = 4.0;

/// A bound this many times every cost seen means that nothing fits, and higher prices would only drown the costs.
const RUNAWAY_FACTOR: f64 = 1e3;

/// One assignment.
struct CuttingPlane {
    cost: f64,
    /// For each row, the bytes over the limit.
    excess: Vec<f64>,
}

#[derive(PartialEq)]
struct WeightedRow {
    row: usize,
    weight: f64,
}

/// Some rows that have one price among them.
struct RowAggregate {
    /// The weights add up to 1.
    rows: Vec<WeightedRow>,
    /// For each plane, the weighted excess of the rows.
    slopes: Vec<f64>,
    /// Its part of the best prices so far, and of the prices being tried.
    centre: f64,
    trial: f64,
    /// How far `trial` may be from `centre`.
    radius: f64,
}

/// A point in the space of the aggregates' prices.
#[derive(Clone, Copy)]
enum PricePoint {
    Centre,
    Trial,
    /// The lowest corner of the trust region.
    Corner,
}

impl RowAggregate {
    fn price(&self, point: PricePoint) -> f64 {
        match point {
            PricePoint::Centre => self.centre,
            PricePoint::Trial => self.trial,
            PricePoint::Corner => (self.centre - self.radius).max(0.0),
        }
    }

    /// The length of the trust region's side.
    fn range(&self) -> f64 {
        self.centre + self.radius - self.price(PricePoint::Corner)
    }
}

impl CuttingPlane {
    fn slope(&self, rows: &[WeightedRow]) -> f64 {
        rows.iter().map(|weighted| weighted.weight * self.excess[weighted.row]).sum()
    }
}

#[derive(Default)]
pub struct CuttingPlanes {
    planes: Vec<CuttingPlane>,
    aggregates: Vec<RowAggregate>,
    pub has_converged: bool,
}

impl CuttingPlanes {
    /// The prices to try next, which are the best ones once they have converged.
    pub fn trial_prices(&self, row_count: usize) -> MemoryPrices {
        MemoryPrices::new(self.row_prices(row_count, |aggregate| aggregate.trial))
    }

    pub fn best_prices(&self, row_count: usize) -> MemoryPrices {
        MemoryPrices::new(self.row_prices(row_count, |aggregate| aggregate.centre))
    }

    /// Spreads the price of each aggregate over its rows.
    fn row_prices(&self, row_count: usize, price_of: impl Fn(&RowAggregate) -> f64) -> Vec<f64> {
        let mut prices = vec![0.0; row_count];
        for aggregate in &self.aggregates {
            let price = price_of(aggregate);
            if price > 0.0 {
                for weighted in &aggregate.rows {
                    prices[weighted.row] += weighted.weight * price;
                }
            }
        }
        prices
    }

    fn total_price(&self, point: PricePoint) -> f64 {
        self.aggregates.iter().map(|aggregate| aggregate.price(point)).sum()
    }

    /// The height of each plane.
    fn heights(&self, point: PricePoint) -> impl Iterator<Item = f64> {
        self.planes.iter().enumerate().map(move |(index, plane)| {
            let charges = self.aggregates.iter().map(|aggregate| aggregate.price(point) * aggregate.slopes[index]);
            plane.cost + charges.sum::<f64>()
        })
    }

    /// The model of the Lagrangian bound: the height of the lowest plane.
    fn model(&self, point: PricePoint) -> f64 {
        self.heights(point).fold(f64::INFINITY, f64::min)
    }

    /// Records the cheapest assignment found at the trial prices, which must be allowed, and picks the next prices.
    pub fn advance(&mut self, cost: f64, excess: &[i128], budget: &StepBudget) {
        self.add_plane(cost, excess, budget);
        self.update_trust_region();
        self.add_aggregates(excess, budget);
        self.choose_trial(budget);

        let bound = self.model(PricePoint::Centre);
        let promised = self.model(PricePoint::Trial);
        let is_runaway = self.planes.iter().all(|plane| bound > RUNAWAY_FACTOR * (plane.cost + 1.0));
        self.has_converged = is_runaway || promised - bound <= TOLERANCE * bound;
        if self.has_converged {
            for aggregate in &mut self.aggregates {
                aggregate.trial = aggregate.centre;
            }
        }
    }

    fn add_plane(&mut self, cost: f64, excess: &[i128], budget: &StepBudget) {
        if self.planes.len() == MAX_PLANES {
            // The plane that is highest at the centre is the furthest from shaping the model there.
            let heights = self.heights(PricePoint::Centre).enumerate();
            let highest = heights.max_by(|(_, a), (_, b)| a.total_cmp(b)).map_or(0, |(index, _)| index);
            self.planes.remove(highest);
            for aggregate in &mut self.aggregates {
                aggregate.slopes.remove(highest);
            }
        }
        let plane = CuttingPlane { cost, excess: excess.iter().map(|&excess| excess as f64).collect() };
        for aggregate in &mut self.aggregates {
            budget.spend(3 * aggregate.rows.len());
            aggregate.slopes.push(plane.slope(&aggregate.rows));
        }
        self.planes.push(plane);
    }

    /// Moves the centre to the trial if the model is higher there, and resizes the sides that held the trial back.
    fn update_trust_region(&mut self) {
        let has_risen = self.model(PricePoint::Trial) > self.model(PricePoint::Centre);
        for aggregate in &mut self.aggregates {
            let was_at_edge = (aggregate.trial - aggregate.centre).abs() > EDGE_OF_REGION * aggregate.radius;
            if has_risen {
                aggregate.centre = aggregate.trial;
            }
            if was_at_edge {
                let factor = if has_risen { RADIUS_GROWTH } else { RADIUS_SHRINKAGE };
                aggregate.radius = (aggregate.radius * factor).min(MAX_PRICE);
            }
        }
    }

    /// If the newest plane overflows, adds an aggregate of its fullest row, and one of all rows that overflow by more
    /// than half as much.
    fn add_aggregates(&mut self, excess: &[i128], budget: &StepBudget) {
        let Some(fullest) = (0..excess.len()).max_by_key(|&row| excess[row]) else { return };
        let overflow = excess[fullest];
        if overflow <= 0 {
            return;
        }
        let total = self.total_price(PricePoint::Centre);
        let tried = total.max(self.total_price(PricePoint::Trial));
        self.make_room_for_aggregates(excess.len(), total, budget);

        let price_of_bound = self.model(PricePoint::Centre).max(1.0) / overflow as f64;
        let mut radius = (total * MIN_RADIUS_SHARE_OF_TOTAL).max(price_of_bound * MIN_RADIUS_SHARE_OF_BOUND);
        if tried > 0.0 {
            radius = radius.min(MAX_RADIUS_OVER_TRIED * tried);
        }
        let full_rows: Vec<usize> = (0..excess.len()).filter(|&row| 2 * excess[row] > overflow).collect();
        let weight = 1.0 / full_rows.len() as f64;
        self.add_aggregate(full_rows.iter().map(|&row| WeightedRow { row, weight }).collect(), 0.0, radius, budget);
        self.add_aggregate(vec![WeightedRow { row: fullest, weight: 1.0 }], 0.0, radius, budget);
    }

    /// If there are too many aggregates, drops those without a price, and failing that merges all into one that gives
    /// the same prices. `total` is their price at the centre.
    fn make_room_for_aggregates(&mut self, row_count: usize, total: f64, budget: &StepBudget) {
        if self.aggregates.len() >= MAX_AGGREGATES {
            self.aggregates.retain(|aggregate| aggregate.centre > 0.0);
        }
        if self.aggregates.len() >= MAX_AGGREGATES {
            let weights = self.row_prices(row_count, |aggregate| aggregate.centre / total);
            let rows = weights.into_iter().enumerate().map(|(row, weight)| WeightedRow { row, weight });
            self.aggregates.clear();
            self.add_aggregate(rows.filter(|weighted| weighted.weight > 0.0).collect(), total, total, budget);
        }
    }

    fn add_aggregate(&mut self, rows: Vec<WeightedRow>, centre: f64, radius: f64, budget: &StepBudget) {
        if self.aggregates.iter().any(|aggregate| aggregate.rows == rows) {
            return;
        }
        budget.spend(rows.len() * self.planes.len());
        let slopes = self.planes.iter().map(|plane| plane.slope(&rows)).collect();
        self.aggregates.push(RowAggregate { rows, slopes, centre, trial: centre, radius });
    }

    /// Maximises the model over the trust region. The unknowns are each aggregate's fraction of its range, and last the
    /// rise of the model above the region's lowest corner. All are scaled to be about 1.
    fn choose_trial(&mut self, budget: &StepBudget) {
        let at_corner = self.model(PricePoint::Corner);
        let scale = self.model(PricePoint::Centre).abs().max(1.0);
        let rise_column = self.aggregates.len();
        let right_side = rise_column + 1;
        let row_length = right_side + 1;

        let mut tableau = Vec::with_capacity(self.planes.len() + self.aggregates.len());
        // The model is no higher than any plane.
        for (plane, height) in self.heights(PricePoint::Corner).enumerate() {
            let mut row = Vec::with_capacity(row_length);
            row.extend(self.aggregates.iter().map(|aggregate| -aggregate.slopes[plane] * aggregate.range() / scale));
            row.extend([1.0, (height - at_corner) / scale]);
            tableau.push(row);
        }
        // No fraction is above 1.
        for column in 0..self.aggregates.len() {
            let mut row = vec![0.0; row_length];
            row[column] = 1.0;
            row[right_side] = 1.0;
            tableau.push(row);
        }
        let mut objective = vec![0.0; row_length];
        objective[rise_column] = -1.0;

        let fractions = maximise(tableau, objective, budget);
        for (aggregate, fraction) in self.aggregates.iter_mut().zip(fractions) {
            // Unlike `clamp`, this also turns a NaN into zero.
            let fraction = if fraction > 0.0 { fraction.min(1.0) } else { 0.0 };
            aggregate.trial = aggregate.price(PricePoint::Corner) + aggregate.range() * fraction;
        }
    }
}
