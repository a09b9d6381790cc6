//! Picks the next token from a row of scores, with the filters in the order of transformers.

#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    /// At zero the likeliest token is taken.
    pub temperature: f64,
    pub top_k: Option<usize>,
    /// Only the fewest likeliest tokens whose probabilities add up to this are kept.
    pub top_p: f64,
}

impl Sampling {
    /// There is none if a score is NaN, or none is finite.
    pub fn pick(&self, scores: &[f64], random: &mut fastrand::Rng) -> Option<u32> {
        let best = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        if !best.is_finite() || scores.iter().any(|score| score.is_nan()) {
            return None;
        }
        if self.temperature == 0.0 {
            return scores.iter().position(|&score| score == best).map(|token| token as u32);
        }
        let weights = scores.iter().map(|score| ((score - best) / self.temperature).exp());
        let mut candidates: Vec<(u32, f64)> = (0..).zip(weights).collect();
        candidates.sort_by(|a, b| b.1.total_cmp(&a.1));
        candidates.truncate(self.top_k.unwrap_or(usize::MAX));
        let total = |candidates: &[(u32, f64)]| candidates.iter().map(|&(_, weight)| weight).sum::<f64>();
        let kept = first_to_reach(&candidates, self.top_p * total(&candidates)) + 1;
        Some(candidates[first_to_reach(&candidates[..kept], random.f64() * total(&candidates[..kept]))].0)
    }
}

/// The position at which the running sum of the weights reaches `wanted`, or else the last.
fn first_to_reach(candidates: &[(u32, f64)], wanted: f64) -> usize {
    let mut sum = 0.0;
    let reaches = |&(_, weight): &(u32, f64)| {
        sum += weight;
        sum >= wanted
    };
    candidates.iter().position(reaches).unwrap_or(candidates.len() - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_come_as_often_as_the_filters_say() {
        let scores = [0.1_f64, 0.4, 0.2, 0.3].map(f64::ln);
        let cases = [
            (Sampling { temperature: 0.0, top_k: None, top_p: 1.0 }, [0.0, 1.0, 0.0, 0.0]),
            (Sampling { temperature: 1.0, top_k: None, top_p: 1.0 }, [0.1, 0.4, 0.2, 0.3]),
            (Sampling { temperature: 0.5, top_k: Some(2), top_p: 1.0 }, [0.0, 0.64, 0.0, 0.36]),
            (Sampling { temperature: 1.0, top_k: None, top_p: 0.75 }, [0.0, 4.0 / 9.0, 2.0 / 9.0, 3.0 / 9.0]),
            (Sampling { temperature: 1.0, top_k: Some(3), top_p: 0.75 }, [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]),
        ];
        let mut random = fastrand::Rng::with_seed(0);
        for (sampling, expected) in cases {
            let mut shares = [0.0; 4];
            for _ in 0..10_000 {
                shares[sampling.pick(&scores, &mut random).unwrap() as usize] += 1e-4_f64;
            }
            for (share, expected) in shares.iter().zip(expected) {
                assert!((share - expected).abs() <= 0.1 * expected, "{shares:?} under {sampling:?}");
            }
            assert_eq!(sampling.pick(&[1.0, f64::NAN], &mut random), None);
        }
    }
}
