//! Sums and minima of vectors of costs. These are the solver's inner loops, so they are written to vectorise.

/// The independent minima that [`min_of_sums`] keeps.
const LANES: usize = 4;

pub fn add_into(sums: &mut [f64], terms: impl IntoIterator<Item = f64>) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}

/// `f64::min` without its care for NaN, which keeps it from being one vector instruction.
pub fn fast_min(a: f64, b: f64) -> f64 {
    if a < b { a } else { b }
}

pub fn min_of(costs: &[f64]) -> f64 {
    costs.iter().copied().fold(f64::INFINITY, fast_min)
}

/// The lowest index of the least cost.
pub fn argmin(costs: &[f64]) -> usize {
    (1..costs.len()).fold(0, |best, choice| if costs[choice] < costs[best] { choice } else { best })
}

/// The least of the elementwise sums of two slices of one length: their dot product in the min-plus semiring.
pub fn min_of_sums(a: &[f64], b: &[f64]) -> f64 {
    let (a_vectors, a_rest) = a.as_chunks::<LANES>();
    let (b_vectors, b_rest) = b.as_chunks::<LANES>();
    let mut minima = [f64::INFINITY; LANES];
    for (a, b) in a_vectors.iter().zip(b_vectors) {
        minima = std::array::from_fn(|lane| fast_min(minima[lane], a[lane] + b[lane]));
    }
    let of_vectors = fast_min(fast_min(minima[0], minima[2]), fast_min(minima[1], minima[3]));
    a_rest.iter().zip(b_rest).fold(of_vectors, |least, (a, b)| fast_min(least, a + b))
}
