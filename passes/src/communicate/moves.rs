//! Copies between a shard and the packed form of a part of it, as a few strided moves.

use super::local::{Move, Strided};
use tg_ir::layout::Shard;
use tg_ir::types::strides;

/// The moves that pack `piece`, a part of the shard `held`, from element `offset` of the result on.
pub fn pack(piece: &Shard, held: &Shard, offset: u64) -> Vec<Move> {
    if piece.elements() == 0 {
        return vec![];
    }
    let start = |offset| Strided { offset, strides: vec![] };
    let mut moves = vec![Move { operand: 0, extents: vec![], from: start(0), to: start(offset as i64), shift: None }];
    let (held_strides, packed_strides) = (strides(&held.shape()), strides(&piece.shape()));
    for (dim, set) in piece.0.iter().enumerate() {
        let places = set.within(&held.0[dim]);
        let per_period = places.per_period();
        let (from, to) = (held_strides[dim] as i64, packed_strides[dim] as i64);
        let extended = moves.iter().flat_map(|outer| {
            let mut packed = 0;
            let places = &places;
            places.pattern().map(move |run| {
                let mut inner = outer.clone();
                inner.extents.extend([places.size() / places.period(), run.end - run.start]);
                inner.from.offset += run.start as i64 * from;
                inner.from.strides.extend([places.period() as i64 * from, from]);
                inner.to.offset += packed * to;
                packed += (run.end - run.start) as i64;
                inner.to.strides.extend([per_period as i64 * to, to]);
                inner
            })
        });
        moves = extended.collect();
    }
    moves.into_iter().map(Move::collapsed).collect()
}

/// The moves that put `piece`, which lies packed in `operand` from element `offset` on, where it belongs in a shard
/// `held` that begins at element `base` of the result.
pub fn unpack(piece: &Shard, operand: usize, offset: u64, held: &Shard, base: u64) -> Vec<Move> {
    let reverse = |Move { extents, from, to, .. }| Move {
        operand,
        extents,
        from: to,
        to: Strided { offset: from.offset + base as i64, ..from },
        shift: None,
    };
    pack(piece, held, offset).into_iter().map(reverse).collect()
}

impl Move {
    /// Drops loops of one iteration, and joins those that run on from each other on both sides.
    fn collapsed(mut self) -> Self {
        for dim in (0..self.extents.len()).rev() {
            let runs_on = |side: &Strided| side.strides[dim] == side.strides[dim + 1] * self.extents[dim + 1] as i64;
            if self.extents[dim] == 1 || dim + 1 < self.extents.len() && runs_on(&self.from) && runs_on(&self.to) {
                let extent = self.extents.remove(dim);
                self.from.strides.remove(dim);
                self.to.strides.remove(dim);
                if let Some(inner) = self.extents.get_mut(dim) {
                    *inner *= extent;
                }
            }
        }
        self
    }

    /// Whether both sides are consecutive elements.
    pub fn is_contiguous(&self) -> bool {
        self.extents.is_empty() || self.from.strides == [1] && self.to.strides == [1]
    }

    /// Whether the move fills a result of its own size in order, which makes it a view of its operand.
    pub fn is_view(&self) -> bool {
        self.to.offset == 0 && self.to.strides.iter().map(|&stride| stride as u64).eq(strides(&self.extents))
    }

    /// One more than the distance from the first element read to the last.
    pub fn span(&self) -> u64 {
        1 + self
            .extents
            .iter()
            .zip(&self.from.strides)
            .map(|(extent, &stride)| (extent - 1) * stride as u64)
            .sum::<u64>()
    }
}

/// Joins moves that run on from each other, and those of one form that are evenly spaced on both sides, so that one
/// kernel serves any number of peers.
pub fn merge(mut moves: Vec<Move>) -> Vec<Move> {
    moves.sort_by_key(|each| (each.operand, each.to.offset));
    moves.dedup_by(|next, last| {
        let follows = |ours: &Strided, theirs: &Strided| ours.offset + last.span() as i64 == theirs.offset;
        let runs_on = last.is_contiguous()
            && next.is_contiguous()
            && last.operand == next.operand
            && follows(&last.from, &next.from)
            && follows(&last.to, &next.to);
        if runs_on {
            (last.extents, last.from.strides, last.to.strides) = (vec![last.span() + next.span()], vec![1], vec![1]);
        }
        runs_on
    });
    loop {
        let before = moves.len();
        moves.sort_by(|a, b| form(a).cmp(&form(b)).then(a.to.offset.cmp(&b.to.offset)));
        let mut merged = Vec::new();
        let mut rest = &moves[..];
        while let [first, others @ ..] = rest {
            let gap = |a: &Move, b: &Move| (b.from.offset - a.from.offset, b.to.offset - a.to.offset);
            let step = others.first().map_or((0, 0), |second| gap(first, second));
            let follows =
                |pair: &&[Move]| form(&pair[1]) == form(first) && gap(&pair[0], &pair[1]) == step && step.0 >= 0;
            let count = 1 + rest.windows(2).take_while(follows).count();
            let mut joined = first.clone();
            joined.extents.insert(0, count as u64);
            joined.from.strides.insert(0, step.0);
            joined.to.strides.insert(0, step.1);
            merged.push(joined.collapsed());
            rest = &rest[count..];
        }
        moves = merged;
        if moves.len() == before {
            return moves;
        }
    }
}

fn form(each: &Move) -> impl Ord + '_ {
    (each.operand, &each.extents, &each.from.strides, &each.to.strides)
}

#[cfg(test)]
mod tests {
    use super::*;
    use tg_ir::layout::{IndexSet, ShardRanges};

    #[test]
    fn packing_columns_for_many_peers_is_one_move() {
        let held = Shard(vec![IndexSet::full(4), IndexSet::full(128)]);
        let columns = ShardRanges::even(128, &[], 64);
        let pieces = (0..)
            .zip(columns.0.iter())
            .flat_map(|(peer, set)| pack(&Shard(vec![IndexSet::full(4), set.clone()]), &held, peer * 8));
        let moves: Vec<String> = merge(pieces.collect()).iter().map(ToString::to_string).collect();
        assert_eq!(moves, ["[64, 4, 2] of operand 0 from 0 by [2, 128, 1] to 0 by [8, 2, 1]"]);
    }
}
