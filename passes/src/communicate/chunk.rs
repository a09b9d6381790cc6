//! Cuts a matmul into chunks where a collective on the critical path feeds it or follows it, so that one chunk is
//! communicated while the next is computed. The dimension that is cut is one of the result's that no device cuts, so no
//! layout changes and every element is summed as before.

use super::choose::Chooser;
use super::layout_of;
use super::order::{Order, local_shape};
use crate::cost::{Work, kernel_time, launch_time, memory_time};
use rustc_hash::FxHashMap;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::layout::Mesh;
use tg_ir::module::Entry;
use tg_ir::op::{Op, Stride, Subscripts};
use tg_ir::plan::Stream;
use tg_ir::types::TensorType;
use tg_ir::units::Seconds;
use tg_topology::Device;

const COUNTS: [u64; 2] = [2, 4];
/// Chunks must save this share of the pair's time, since the cost model does not see them compete for the device.
const WORTHWHILE: f64 = 0.15;

/// A contraction on the first device, with the `label` divided by `count`.
fn divided(graph: &Graph, node: &Node, mesh: &Mesh, label: u8, count: u64) -> Option<Work> {
    let Op::Contract(Subscripts { operands, result }) = &node.op else { return None };
    let mut sizes = [1; 4];
    for side in 0..2 {
        for (&own, extent) in operands[side].iter().zip(local_shape(&graph[node.operands[side]], mesh)) {
            let kind = match (operands[1 - side].contains(&own), result.contains(&own)) {
                (false, _) => 1 + side,
                (true, _) if side == 1 => continue,
                (true, is_batch) => {
                    if is_batch {
                        0
                    } else {
                        3
                    }
                }
            };
            sizes[kind] *= extent / if own == label { count } else { 1 };
        }
    }
    let [batch, m, n, k] = sizes;
    Some(Work::Matmul { dtype: graph[node.operands[0]].ty.dtype, batch, m, n, k })
}

/// The work of a contraction on the first device.
pub fn product(graph: &Graph, node: &Node, mesh: &Mesh) -> Option<Work> {
    divided(graph, node, mesh, 0, 1)
}

/// A contraction and a collective that are cut together.
#[derive(Clone, Copy)]
struct Pair {
    contraction: ValueId,
    collective: ValueId,
    label: u8,
    count: u64,
}

fn subscripts(node: &Node) -> Option<&Subscripts> {
    if let Op::Contract(subscripts) = &node.op { Some(subscripts) } else { None }
}

fn chunk_type(ty: &TensorType, dim: usize, count: u64) -> TensorType {
    let mut ty = ty.clone();
    ty.shape[dim] /= count;
    ty
}

/// The best way to cut a collective with the contraction before or after it, if that pays.
fn pair(entry: &Entry, collective: ValueId, chooser: &mut Chooser, mesh: &Mesh, device: &Device) -> Option<Pair> {
    let (graph, node) = (&entry.graph, &entry.graph[collective]);
    let only_user = |value: ValueId| {
        graph.users(value).next().filter(|_| graph.users(value).count() == 1 && entry.results().all(|it| it != value))
    };
    let source = node.operands[0];
    let (contraction, labels) = match subscripts(&graph[source]) {
        Some(subscripts) if only_user(source).is_some() => (source, &subscripts.result),
        _ => {
            let user = graph.users(collective).next().filter(|&user| subscripts(&graph[user]).is_some())?;
            let side = graph[only_user(collective)?].operands.iter().position(|&it| it == collective)?;
            (user, &subscripts(&graph[user])?.operands[side])
        }
    };
    let (product, (from, to)) = (&graph[contraction], (layout_of(&graph[source]), layout_of(node)));
    let whole = kernel_time(device, &self::product(graph, product, mesh)?) + chooser.route(&node.ty, from, to)?.time;
    let last = &graph[contraction.max(collective)];
    let joining =
        memory_time(device, (2 * local_shape(last, mesh).iter().product::<u64>() * last.ty.dtype.size()) as f64);
    let mut best = (whole * (1.0 - WORTHWHILE), None);
    for (dim, &label) in
        labels.iter().enumerate().filter(|(dim, _)| from.splits(*dim).is_empty() && to.splits(*dim).is_empty())
    {
        let is_free = subscripts(product)?.result.contains(&label);
        for count in COUNTS.into_iter().filter(|&count| is_free && node.ty.shape[dim].is_multiple_of(count)) {
            let computing = kernel_time(device, &divided(graph, product, mesh, label, count)?);
            let moving = chooser.route(&chunk_type(&node.ty, dim, count), from, to)?.time;
            let time: Seconds =
                computing + moving + computing.max(moving) * (count - 1) as f64 + joining + launch_time(device);
            best = if time < best.0 { (time, Some(Pair { contraction, collective, label, count })) } else { best };
        }
    }
    best.1
}

/// The entry with its chunks, if any pay.
pub fn chunk(entry: &Entry, order: &Order, chooser: &mut Chooser, mesh: &Mesh, device: &Device) -> Option<Entry> {
    // By contraction.
    let mut pairs: FxHashMap<ValueId, Pair> = FxHashMap::default();
    for start in order.starts.iter().filter(|start| start.stream == Stream::Compute && start.values.len() == 1) {
        pairs.extend(pair(entry, start.values[0], chooser, mesh, device).map(|pair| (pair.contraction, pair)));
    }
    if pairs.is_empty() {
        return None;
    }
    let members: FxHashMap<ValueId, &Pair> =
        pairs.values().flat_map(|pair| [(pair.contraction, pair), (pair.collective, pair)]).collect();
    let (mut graph, mut values) = (Graph::default(), Vec::<ValueId>::new());
    for (value, node) in entry.graph.nodes() {
        values.push(match members.get(&value) {
            None => graph
                .push(Node { operands: node.operands.iter().map(|it| values[it.index()]).collect(), ..node.clone() }),
            Some(pair) if value == pair.contraction.max(pair.collective) => {
                write(&entry.graph, pair, &values, &mut graph)
            }
            // The first of the two has no other user, and is written with the second.
            Some(_) => value,
        });
    }
    Some(entry.with_graph(graph, |value| values[value.index()]))
}

/// Appends the chunks of a pair, and what joins them.
fn write(old: &Graph, pair: &Pair, values: &[ValueId], graph: &mut Graph) -> ValueId {
    let &Pair { contraction, collective, label, count } = pair;
    let Some(Subscripts { operands, result }) = subscripts(&old[contraction]) else {
        unreachable!("it is a contraction")
    };
    let dim = |labels: &[u8]| labels.iter().position(|&own| own == label);
    let axis = dim(result).expect("the label is one of the result's");
    let smaller = |value: ValueId, dim, operands: Vec<ValueId>| Node {
        operands,
        ty: chunk_type(&old[value].ty, dim, count),
        ..old[value].clone()
    };
    let chunk = |number: u64| {
        let operand = |(&operand, labels): (&ValueId, &Vec<u8>)| {
            let Some(dim) = dim(labels) else { return values[operand.index()] };
            let source = if operand == collective { old[operand].operands[0] } else { operand };
            let mut strides = vec![Stride::WHOLE; labels.len()];
            strides[dim].start = old[source].ty.shape[dim] / count * number;
            let slice = graph.push(Node {
                op: Op::Slice(strides),
                name: None,
                ..smaller(source, dim, vec![values[source.index()]])
            });
            if operand == collective { graph.push(smaller(collective, dim, vec![slice])) } else { slice }
        };
        let operands = old[contraction].operands.iter().zip(operands).map(operand).collect();
        let product = graph.push(smaller(contraction, axis, operands));
        if collective > contraction { graph.push(smaller(collective, axis, vec![product])) } else { product }
    };
    let operands = (0..count).map(chunk).collect();
    graph.push(Node { op: Op::Concat { axis }, operands, ..old[contraction.max(collective)].clone() })
}
