//! The simplex method on a small dense tableau, for the master problem of the cutting planes.
//!
//! Any prices are valid, so a capped number of pivots and plain tolerances are enough.

use super::budget::StepBudget;

/// Entries of a smaller magnitude than this count as zero.
const TOLERANCE: f64 = 1e-10;

/// The most pivots, for each unknown and each constraint.
const PIVOTS_PER_VARIABLE: usize = 4;

/// Maximises a linear function of non-negative unknowns, and returns them. The origin must be feasible.
///
/// Each of `rows` holds the coefficients of a `≤` constraint and then its right side. `objective` holds the negated
/// gains, and then a zero.
pub fn maximise(mut rows: Vec<Vec<f64>>, objective: Vec<f64>, budget: &StepBudget) -> Vec<f64> {
    let unknowns = objective.len() - 1;
    let constraints = rows.len();
    let right_side = unknowns;
    // The tableau is condensed: it has a column for each non-basic variable and a row for each basic one. The slack
    // variables are numbered after the unknowns, and are the first basis.
    let mut non_basic: Vec<usize> = (0..unknowns).collect();
    let mut basic: Vec<usize> = (unknowns..unknowns + constraints).collect();
    rows.push(objective);

    for _ in 0..PIVOTS_PER_VARIABLE * (unknowns + constraints) {
        budget.spend(rows.len() * (10 + unknowns));
        // Dantzig's rule: the variable with the steepest gain enters.
        let objective = &rows[constraints];
        let gaining = (0..unknowns).filter(|&column| objective[column] < -TOLERANCE);
        let Some(entering) = gaining.min_by(|&a, &b| objective[a].total_cmp(&objective[b])) else { break };

        // The constraint that binds first leaves.
        let ratio = |row: usize| rows[row][right_side].max(0.0) / rows[row][entering];
        let binding = (0..constraints).filter(|&row| rows[row][entering] > TOLERANCE);
        let Some(leaving) = binding.min_by(|&a, &b| ratio(a).total_cmp(&ratio(b))) else { break };

        pivot(&mut rows, leaving, entering);
        std::mem::swap(&mut basic[leaving], &mut non_basic[entering]);
    }

    let mut values = vec![0.0; unknowns];
    for (row, &variable) in basic.iter().enumerate() {
        if variable < unknowns {
            values[variable] = rows[row][right_side];
        }
    }
    values
}

/// Exchanges the variables of a row and a column. The column becomes that of the variable that leaves the basis, so it
/// is first replaced by that variable's unit vector.
fn pivot(rows: &mut [Vec<f64>], row: usize, column: usize) {
    let mut pivot_row = std::mem::take(&mut rows[row]);
    let divisor = std::mem::replace(&mut pivot_row[column], 1.0);
    for entry in &mut pivot_row {
        *entry /= divisor;
    }
    for (index, other_row) in rows.iter_mut().enumerate() {
        if index == row {
            continue;
        }
        let factor = std::mem::replace(&mut other_row[column], 0.0);
        for (entry, pivot_entry) in other_row.iter_mut().zip(&pivot_row) {
            *entry -= factor * pivot_entry;
        }
    }
    rows[row] = pivot_row;
}
