//! Joins the exchanges of a bucket into one: their operands are concatenated, and each result is a slice of what
//! arrives.

use super::local_graph::{LocalOp, PeerRange};
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::layout::Mesh;
use tg_ir::op::{Op, Stride};
use tg_ir::types::{DType, TensorType};

/// Appends one exchange that does the work of `exchanges`, whose operands are in `graph`, and gives the result of each.
pub fn append_as_one(graph: &mut Graph<LocalOp>, mesh: &Mesh, exchanges: &[Node<LocalOp>]) -> Vec<ValueId> {
    let [first, _, ..] = exchanges else {
        // This rank has nothing to exchange for the rest of the bucket.
        return exchanges.iter().map(|only| graph.push(only.clone())).collect();
    };
    let LocalOp::Exchange { collective, axes, mode, .. } = &first.op else { unreachable!("it is an exchange") };
    let dtype = first.ty.dtype;
    // A buffer of the library may have a row for each rank. Those of a bucket lie side by side, so that each row of the
    // joint buffer is again what one rank sends or receives.
    let [send_rows, receive_rows] = match mode.library {
        Some((library_op, _)) => library_op.shard_counts(mesh.group_size(axes)),
        None => [1, 1],
    };

    let mut send_buffers = Vec::new();
    let mut all_sends = Vec::new();
    let mut all_receives = Vec::new();
    let mut sent_elements = 0;
    let mut received_elements = 0;
    for exchange in exchanges {
        let LocalOp::Exchange { sends, receives, .. } = &exchange.op else { unreachable!("it is an exchange") };
        all_sends.extend(shifted(sends, sent_elements));
        all_receives.extend(shifted(receives, received_elements));
        received_elements += exchange.ty.elements();
        if !sends.is_empty() {
            let operand = exchange.operands[0];
            let elements = graph[operand].ty.elements();
            let ty = matrix(dtype, send_rows, elements);
            send_buffers.push(graph.push(Node::new(Op::Reshape.into(), [operand], ty, exchange.origin)));
            sent_elements += elements;
        }
    }
    if mode.library.is_some() {
        all_sends = vec![PeerRange { elements: sent_elements, ..all_sends[0] }];
        all_receives = vec![PeerRange { elements: received_elements, ..all_receives[0] }];
    }

    let send_buffer = match send_buffers[..] {
        // An exchange has an operand even if it sends nothing.
        [] => first.operands[0],
        [only] => only,
        _ => {
            let ty = matrix(dtype, send_rows, sent_elements);
            graph.push(Node::new(Op::Concat { axis: 1 }.into(), send_buffers, ty, first.origin))
        }
    };
    let joint_exchange = LocalOp::Exchange {
        collective: *collective,
        axes: axes.clone(),
        sends: all_sends,
        receives: all_receives,
        mode: *mode,
    };
    let ty = matrix(dtype, receive_rows, received_elements);
    let receive_buffer = graph.push(Node::new(joint_exchange, [send_buffer], ty, first.origin));
    slice_results(graph, receive_buffer, receive_rows, exchanges)
}

/// The result of each exchange, from its columns of the joint receive buffer.
fn slice_results(
    graph: &mut Graph<LocalOp>,
    receive_buffer: ValueId,
    rows: u64,
    exchanges: &[Node<LocalOp>],
) -> Vec<ValueId> {
    let dtype = graph[receive_buffer].ty.dtype;
    let mut results = Vec::with_capacity(exchanges.len());
    let mut first_column = 0;
    for Node { ty, origin, .. } in exchanges {
        let slice = Op::Slice(vec![Stride::WHOLE, Stride { start: first_column, step: 1 }]);
        let columns =
            graph.push(Node::new(slice.into(), [receive_buffer], matrix(dtype, rows, ty.elements()), *origin));
        results.push(graph.push(Node::new(Op::Reshape.into(), [columns], ty.clone(), *origin)));
        first_column += ty.elements() / rows;
    }
    results
}

fn matrix(dtype: DType, rows: u64, elements: u64) -> TensorType {
    TensorType::new(dtype, [rows, elements / rows])
}

fn shifted(ranges: &[PeerRange], by: u64) -> impl Iterator<Item = PeerRange> {
    ranges.iter().map(move |&range| PeerRange { offset: range.offset + by, ..range })
}
