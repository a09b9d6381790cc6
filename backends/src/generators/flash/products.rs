//! Attention's two matmuls, on each kind of core.

use super::Block;
use super::weights::exchanged;
use crate::builder::{Element, Groups, Value};
use crate::generators::fragments::{Band, multiplied};
use crate::generators::shared::Shared;
use crate::maths;
use tg_ir::kernel::{Cores, CudaFlashAttention};

impl<'k> Block<'_, 'k> {
    /// The products of each of the warp's bands of rows and all terms.
    pub(super) fn scores(&self, rows: Shared<'k>, terms: Shared<'k>) -> Vec<Band<'k>> {
        let (k, element, steps) = (self.k, multiplied(self.dtype), 0..rows.length / 16);
        let bands: Vec<Band> = (0..self.config.bands).map(|_| Band::zeros(k, terms.lines)).collect();
        match self.config.cores {
            Cores::Wgmma => {
                let pair = |step| {
                    [rows.descriptor(self.warp_row / 64 * 64, step, true), terms.descriptor(k.index(0), step, true)]
                };
                let groups = Groups { element, transposed: [false; 2], adds: false, pending: 0 };
                bands[0].add_in_groups(groups, &steps.map(pair).collect::<Vec<_>>());
            }
            Cores::Mma => {
                for step in steps {
                    let left = |band| rows.square(0, self.warp_row, [band * CudaFlashAttention::BAND, step], true);
                    let lefts: Vec<Value> = (0..self.config.bands).map(left).collect();
                    for number in 0..terms.lines / 16 {
                        let right = terms.square(1, k.index(0), [16 * number, step], true);
                        bands
                            .iter()
                            .zip(&lefts)
                            .for_each(|(band, &left)| band.add_squares(element, left, right, number as usize));
                    }
                }
            }
            Cores::Simt => k.for_range(0, self.chain.inner.extent(), 4, |step| {
                let [upper, lower] =
                    [0, 8].map(|half| rows.at([self.warp_row + self.lane / 4, step], [half, 0]).load(4));
                for (fragment, sum) in (0u32..).zip(&bands[0].0) {
                    let [even, odd] =
                        [0, 1].map(|next| terms.at([self.lane % 4 * 2, step], [fragment * 8 + next, 0]).load(4));
                    let add = |sum, at| {
                        upper
                            .shuffle(lower, [at, at, at + 4, at + 4])
                            .fma(even.shuffle(odd, [at, at + 4, at, at + 4]), sum)
                    };
                    sum.set((0..4).fold(sum.get(), add));
                }
            }),
        }
        bands
    }

    /// For each band, adds the values times its fragments of weights to its sums.
    pub(super) fn add(&self, bands: &[(&[Value<'k>], &Band<'k>)], values: Shared<'k>) {
        let (k, element, steps) = (self.k, multiplied(self.dtype), 0..values.lines / 16);
        let square = |weights: &[Value<'k>], step: u32| {
            maths::narrow(Value::join(&weights[2 * step as usize..][..2]), self.dtype).reinterpret(Element::I32)
        };
        let (weights, sums) = bands[0];
        match self.config.cores {
            Cores::Wgmma => {
                let pair = |step| [square(weights, step), values.descriptor(k.index(0), step, false)];
                let groups = Groups { element, transposed: [false, true], adds: true, pending: 0 };
                sums.add_in_groups(groups, &steps.map(pair).collect::<Vec<_>>());
            }
            Cores::Mma => {
                for step in steps {
                    let lefts: Vec<Value> = bands.iter().map(|band| square(band.0, step)).collect();
                    for number in 0..values.length / 16 {
                        let right = values.square(1, k.index(0), [16 * number, step], false);
                        bands
                            .iter()
                            .zip(&lefts)
                            .for_each(|(band, &left)| band.1.add_squares(element, left, right, number as usize));
                    }
                }
            }
            // Each lane takes the weights of its rows from the other three in turn.
            Cores::Simt => {
                for ((fragment, &own), distance) in
                    (0u32..).zip(weights).flat_map(|own| (0..4).map(move |distance| (own, distance)))
                {
                    let (weights, start) =
                        (exchanged(own, distance), [((self.lane % 4) ^ distance) * 2, self.lane % 4 * 2]);
                    for next in 0..2 {
                        let factors = weights.pick([next, next, next + 2, next + 2]);
                        for (column, sum) in (0u32..).zip(&sums.0) {
                            let terms = values.at(start, [fragment * 8 + next, column * 8]).load(2);
                            sum.set(terms.pick([0, 1, 0, 1]).fma(factors, sum.get()));
                        }
                    }
                }
            }
        }
    }
}
