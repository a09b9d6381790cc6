//! The strategies of each variable on a whole mesh: one candidate from the e-graph of each axis, where they go together.

use super::duty::Duty;
use super::egraph::Candidate;
use super::fold::{Folded, Variable};
use super::parts::{PartId, PartTable};
use super::pins::{Declared, leaves_room_for};
use super::prices::{AxisSet, DimId, LayoutId, Prices, cutting, streaming};
use super::shortlist::Shortlist;
use crate::cost::{KernelWork, causal_share, kernel_time, launch_time};
use tg_ir::ids::AxisId;
use tg_ir::layout::Placement;
use tg_ir::microbatch::Carry;
use tg_ir::op::{Attention, AttentionResult, FactorKind, Op, ShardingRule};
use tg_ir::types::DType;
use tg_ir::units::Seconds;
use tg_topology::Device;

/// A form keeps at most this many combinations; the candidates that were found last give way.
const MOST_COMBINATIONS: usize = 600;
/// Two cuts of one factor go together if they leave a device at most this much more than independent cuts would.
const CROSSING_SLACK: f64 = 1.25;

/// A fraction of a time that decides only between equals.
const TIE_BREAK: f64 = 1e-5;

/// What the e-graphs offer along one axis.
pub struct AxisOffer<'a> {
    /// Each variable's candidates, in lists that each name the earlier axes whose pieces they cut.
    pub lists: Vec<(Vec<AxisId>, &'a [Vec<Candidate>])>,
    pub declared: Option<Declared>,
    pub duty: Duty,
    pub shortlist: Option<&'a Shortlist>,
}

#[derive(Clone, Debug)]
pub struct Strategy {
    pub form: usize,
    /// The candidate along each axis.
    pub ways: Vec<Candidate>,
    pub operands: Vec<LayoutId>,
    pub result: LayoutId,
    pub time: Seconds,
    /// The greatest share of the op's arithmetic that one device does.
    pub share: f64,
}

/// A candidate, with the axes that must split the same factor for it to make sense.
pub type Offered<'a> = (&'a Candidate, &'a [AxisId]);

/// The arithmetic of a whole op.
pub fn flops(sharding: &ShardingRule) -> f64 {
    flops_over(sharding, |factor| sharding.factors.factors[factor].size)
}

pub fn flops_over(sharding: &ShardingRule, extent: impl Fn(usize) -> u64) -> f64 {
    let factors = &sharding.factors;
    let looked_up = |factor| sharding.op.lookup_dim().is_some_and(|dim| factors.operands[0][dim].uses(factor));
    let points: f64 =
        (0..factors.factors.len()).filter(|&factor| !looked_up(factor)).map(|factor| extent(factor) as f64).product();
    points
        * match &sharding.op {
            Op::Map(function) => function.instructions().into(),
            Op::Contract(_) => 2.0,
            op if let Some((_, result)) = op.attention() => 2.0 * f64::from(result.matmuls()),
            Op::Reduce { .. } | Op::Scan { .. } | Op::TopK { .. } | Op::Scatter { .. } => 1.0,
            _ => 0.0,
        }
}

/// The strategies of one variable.
pub fn strategies(
    folded: &Folded,
    number: usize,
    offers: &[AxisOffer<'_>],
    table: &mut PartTable,
    prices: &mut Prices<'_>,
) -> Vec<Strategy> {
    let variable = &folded.variables[number];
    let value = &folded.choices.values[variable.value];
    let mut all = Vec::new();
    for form in 0..variable.shardings.len() {
        let mut options: Vec<Vec<Offered<'_>>> = Vec::new();
        for (axis, offer) in prices.mesh.axis_ids().zip(offers) {
            let pin = value.pin.as_ref().zip(offer.declared.as_ref());
            let fixed = pin
                .and_then(|(pin, declared)| declared.fixed(pin, &value.ty.shape, prices.mesh.size(axis)))
                .map(|part| table.id(part));
            let is_allowed = |candidate: &Candidate| match (fixed, pin) {
                (Some(fixed), _) => candidate.result == fixed,
                (None, Some((pin, _))) => leaves_room_for(pin, &table[candidate.result].part),
                (None, None) => true,
            };
            let mut own: Vec<Offered<'_>> = Vec::new();
            for (under, list) in &offer.lists {
                let is_new = |candidate: &&Candidate| {
                    under.is_empty() || candidate.split.is_some() && !offer.lists[0].1[number].contains(candidate)
                };
                let allowed = list[number].iter().filter(|candidate| candidate.form == form && is_allowed(candidate));
                own.extend(allowed.filter(is_new).map(|candidate| (candidate, &under[..])));
            }
            offer.duty.narrow(folded, number, form, &mut own, table);
            let listed = offer.shortlist.and_then(|shortlist| shortlist.narrow(number, form, &own, table));
            options.push(listed.unwrap_or(own));
        }
        let mut combinations: Vec<(usize, Vec<&Candidate>)> = vec![(0, vec![])];
        for own in &options {
            let mut longer = Vec::new();
            for (lateness, earlier) in &combinations {
                for (place, &(candidate, under)) in own.iter().enumerate() {
                    let combination = [&earlier[..], &[candidate]].concat();
                    if value.pin.is_some() && own.len() == 1
                        || goes_with(&variable.shardings[form], &combination, under, table, prices)
                    {
                        longer.push((lateness + place, combination));
                    }
                }
            }
            longer.sort_by_key(|(lateness, _)| *lateness);
            longer.truncate(MOST_COMBINATIONS);
            combinations = longer;
        }
        all.extend(
            combinations
                .iter()
                .filter_map(|(_, combination)| price(folded, variable, form, combination, table, prices)),
        );
    }
    all
}

fn splits(combination: &[&Candidate]) -> impl Iterator<Item = PartId> {
    combination.iter().map(|candidate| candidate.split.unwrap_or(PartId::REPLICATED))
}

/// Whether the last candidate of a combination suits the earlier ones.
fn goes_with(
    sharding: &ShardingRule,
    combination: &[&Candidate],
    under: &[AxisId],
    table: &PartTable,
    prices: &mut Prices<'_>,
) -> bool {
    let last = combination[combination.len() - 1];
    let owes_otherwise =
        |other: &&Candidate| other.result != last.result && matches!(table[other.result].part, Placement::Partial(_));
    if matches!(table[last.result].part, Placement::Partial(_)) && combination.iter().any(owes_otherwise) {
        return false;
    }
    let Some(&Placement::Split { dim: factor, .. }) = last.split.map(|split| &table[split].part) else { return true };
    let axes = cutting(table, splits(combination), factor);
    if !under.iter().all(|axis| axes.iter().any(|other| other.0 == *axis)) {
        return false;
    }
    let is_intricate = |(_, part): &(AxisId, PartId)| matches!(&table[*part].part, Placement::Split { ranges, .. } if ranges.is_fragmented());
    if axes.len() == 1 || axes.iter().all(is_intricate) {
        return true;
    } else if axes.iter().any(is_intricate) {
        return false;
    }
    let size = sharding.factors.factors[factor].size;
    let independent = axes.iter().fold(size as f64, |length, &(_, part)| length * table[part].fraction);
    let dim = prices.dim(table, size, &axes);
    prices[dim].lengths.iter().all(|&length| length as f64 <= independent.ceil() * CROSSING_SLACK)
}

fn price(
    folded: &Folded,
    variable: &Variable,
    form: usize,
    combination: &[&Candidate],
    table: &PartTable,
    prices: &mut Prices<'_>,
) -> Option<Strategy> {
    let (sharding, value) = (&variable.shardings[form], &folded.choices.values[variable.value]);
    let (mut extents, mut combined) = (Vec::<DimId>::new(), Vec::new());
    for (number, factor) in sharding.factors.factors.iter().enumerate() {
        let axes = cutting(table, splits(combination), number);
        extents.push(prices.dim(table, factor.size, &axes));
        (!sharding.needs_interval(number) || prices.gives_intervals(table, extents[number], &axes)).then_some(())?;
        combined.extend(axes.iter().map(|axis| axis.0).filter(|_| factor.kind == FactorKind::Combined));
    }
    let result = prices.layout(table, &sharding.result, combination.iter().map(|candidate| candidate.result).collect());
    let operands: Vec<LayoutId> = (sharding.operands.iter().enumerate())
        .map(|(number, ty)| {
            prices.layout(table, ty, combination.iter().map(|candidate| candidate.operands[number]).collect())
        })
        .collect();
    let (mut time, mut share) = (Seconds(0.0), 0.0f64);
    for (sample, device) in prices.devices.iter().enumerate() {
        let extent = |factor: usize| prices[extents[factor]].lengths[sample];
        let bytes = |layout: LayoutId| prices[layout].bytes[sample];
        let own = match &sharding.op {
            // Of layouts that are as fast, the one that stores least wins.
            Op::Reshard if value.storage.is_some() => streaming(device, bytes(result), 0.0) * TIE_BREAK,
            // So does the one that keeps least.
            Op::Carry(Carry::SavedForBackward) => streaming(device, bytes(result), 0.0) * TIE_BREAK,
            Op::Reshard | Op::Pin(_) | Op::Reshape => Seconds(0.0),
            Op::Input(_) => streaming(device, 2.0 * bytes(result), 0.0),
            Op::Contract(_) if sharding.operands[0].dtype.widened() == DType::F32 => {
                kernel_time(device, &matmul(sharding, extent))
            }
            op if let Some((_, result)) = op.attention() => attention_time(device, result, sharding, extent),
            op => {
                let is_stored = value.is_stored && (form == 0 || !op.is_view());
                let is_loaded =
                    |number: &usize| folded.choices.behind_views(value.forms[form].operands[*number]).is_stored;
                // A lookup touches only as much of its table as it finds, and a view's loads are counted where it is used.
                let touched = |number: usize| match (op, number) {
                    (Op::Gather(_), 0) => bytes(result),
                    (Op::Scatter { .. }, 0) => bytes(operands[2]),
                    (Op::Transpose(_), _) if !is_stored => 0.0,
                    _ => bytes(operands[number]),
                };
                let written = if let Op::Scatter { .. } = op { touched(0) } else { bytes(result) };
                let moved = (0..operands.len()).filter(is_loaded).map(touched).sum::<f64>()
                    + if is_stored { written } else { 0.0 };
                streaming(device, moved, flops_over(sharding, extent))
                    + launch_time(device) * f64::from(u8::from(is_stored))
            }
        };
        time = time.max(own);
        share = share.max(flops_over(sharding, extent) / flops(sharding).max(1.0));
    }
    if !combined.is_empty() {
        let (peers, bytes) = (prices.mesh.group_size(&combined) - 1, prices[result].bytes[0]);
        let length = |factor: usize| prices[extents[factor]].lengths[0].max(1) as f64;
        let (summary, gathers) = match sharding.op {
            Op::Scan { axis } => (bytes / length(axis), 1.0),
            ref op if op.attention().is_some() => (4.0 * (0..Attention::KEYS).map(length).product::<f64>(), 1.0),
            _ => (bytes, 2.0),
        };
        let mut group = AxisSet::default();
        combined.iter().for_each(|&axis| group.insert(axis));
        time +=
            (prices.exchange(group, summary * peers as f64, peers) + launch_time(prices.devices[0]) * 3.0) * gathers;
    }
    Some(Strategy { form, ways: combination.iter().copied().cloned().collect(), operands, result, time, share })
}

pub fn matmul(sharding: &ShardingRule, extent: impl Fn(usize) -> u64) -> KernelWork {
    let factors = &sharding.factors;
    let size = |wanted: [bool; 3]| {
        let appears = |factor| {
            [&factors.operands[0], &factors.operands[1], &factors.result]
                .map(|maps| maps.iter().any(|map| map.uses(factor)))
        };
        (0..factors.factors.len()).filter(|&factor| appears(factor) == wanted).map(&extent).product()
    };
    let (batch, m, n, k) =
        (size([true; 3]), size([true, false, true]), size([false, true, true]), size([true, true, false]));
    KernelWork::Matmul { dtype: sharding.operands[0].dtype, batch, m, n, k }
}

/// A result that the kernel of an earlier one writes too costs only what it adds to that.
pub fn attention_time(
    device: &Device,
    result: AttentionResult,
    sharding: &ShardingRule,
    extent: impl Fn(usize) -> u64,
) -> Seconds {
    let (queries, keys) = (extent(Attention::QUERIES), extent(Attention::KEYS));
    // The busiest device's shard of the queries or of the keys may lie wholly below the diagonal.
    let is_whole =
        [Attention::QUERIES, Attention::KEYS].iter().all(|&own| extent(own) == sharding.factors.factors[own].size);
    let is_causal =
        is_whole && [Attention::LAST, Attention::POSITIONS].iter().all(|&number| sharding.operands[number].rank() > 0);
    let mut sides = [extent(Attention::REPEATS) * queries, keys];
    sides.rotate_left(usize::from(result.is_per_key()));
    let time = |products| {
        let (dtype, batch, width) = (sharding.operands[0].dtype, extent(0) * extent(1), extent(Attention::HEAD_DIM));
        let share = if is_causal { causal_share(queries, keys) } else { 1.0 };
        kernel_time(
            device,
            &KernelWork::Attention {
                dtype,
                batch,
                rows: sides[0],
                terms: sides[1],
                width,
                matmuls: products,
                visible_share: share,
            },
        )
    };
    match result.written_with().map(AttentionResult::matmuls) {
        // It should still not be done everywhere, where that kernel would not write it.
        Some(shared) => time(shared + result.matmuls()) - time(shared) * 0.95,
        None => time(result.matmuls()),
    }
}
