//! Rough times of a partitioned graph's ops on the first rank, before any kernel exists.

use crate::communicate::layout_of;
use crate::cost::{KernelWork, OpCost, OpShard, kernel_time, launch_time, memory_time, whole_visible_share};
use tg_ir::graph::{Graph, Node};
use tg_ir::layout::Mesh;
use tg_ir::op::{Attention, Op, RoutedOp, RoutingStep, Subscripts};
use tg_ir::units::{Bytes, Seconds};
use tg_topology::Device;

/// An op that is not a matmul is taken to be one of this many that are fused, and share the time to write a result.
const OPS_PER_FUSED_KERNEL: f64 = 4.0;

/// A matmul's dimension, by its einsum label, divided into equal chunks.
#[derive(Clone, Copy)]
pub struct MatmulChunking {
    pub label: u8,
    pub chunks: u64,
}

#[derive(Clone, Copy)]
pub struct LocalCostModel<'a> {
    pub mesh: &'a Mesh,
    pub device: &'a Device,
}

impl LocalCostModel<'_> {
    fn local_shape(self, node: &Node) -> Vec<u64> {
        layout_of(node).shard(&node.ty.shape, self.mesh, 0).shape()
    }

    fn local_bytes(self, node: &Node) -> Bytes {
        Bytes(self.local_shape(node).iter().product::<u64>() * node.ty.dtype.size())
    }

    pub fn launch_time(self) -> Seconds {
        launch_time(self.device)
    }

    /// The time to read the node's shard and write it elsewhere.
    pub fn copy_time(self, node: &Node) -> Seconds {
        memory_time(self.device, (self.local_bytes(node) * 2).0 as f64)
    }

    /// The time of a matmul, or of one chunk of it. None for another op.
    pub fn matmul_time(self, graph: &Graph, node: &Node, chunking: Option<MatmulChunking>) -> Option<Seconds> {
        if let Op::Routed(RoutedOp { step: RoutingStep::Matmul(_), routing }) = &node.op {
            let x = &graph[node.operands[0]];
            let [k, n] = [x, node].map(|tensor| self.local_shape(tensor)[tensor.ty.rank() - 1]);
            let m = routing.expected_rows * routing.peers();
            return Some(kernel_time(self.device, &KernelWork::Matmul { dtype: x.ty.dtype, batch: 1, m, n, k }));
        }
        let Op::Contract(Subscripts { operands: labels, result }) = &node.op else { return None };
        let left = &graph[node.operands[0]];
        let right = &graph[node.operands[1]];
        let chunk_extent = |label: u8, extent: u64| match chunking {
            Some(chunking) if chunking.label == label => extent / chunking.chunks,
            _ => extent,
        };

        let mut batch = 1;
        let mut m = 1;
        let mut k = 1;
        for (&label, extent) in labels[0].iter().zip(self.local_shape(left)) {
            let extent = chunk_extent(label, extent);
            if !labels[1].contains(&label) {
                m *= extent;
            } else if result.contains(&label) {
                batch *= extent;
            } else {
                k *= extent;
            }
        }
        let mut n = 1;
        for (&label, extent) in labels[1].iter().zip(self.local_shape(right)) {
            if !labels[0].contains(&label) {
                n *= chunk_extent(label, extent);
            }
        }
        Some(kernel_time(self.device, &KernelWork::Matmul { dtype: left.ty.dtype, batch, m, n, k }))
    }

    /// The time of one result of attention.
    pub fn attention_time(self, graph: &Graph, node: &Node) -> Seconds {
        let rule = graph.sharding_rule(node);
        let queries = &graph[node.operands[Attention::Q]];
        let keys = &graph[node.operands[Attention::K]];
        let extents = [&self.local_shape(queries)[..Attention::KEYS], &self.local_shape(keys)[2..]].concat();
        let visible_share = whole_visible_share(&rule);
        let shard = OpShard { extents: &extents, tensor_bytes: &[], visible_share, routed_ways: 1 };
        OpCost::new(&rule, true, |_| true).time(self.device, shard)
    }

    /// A time that the node takes at least, once fused. Erring low starts collectives early rather than late.
    fn least_time(self, graph: &Graph, node: &Node) -> Seconds {
        if node.operands.is_empty() || node.op.is_view() || node.op == Op::Reshard {
            return Seconds(0.0);
        }
        if node.op.attention().is_some() {
            return self.attention_time(graph, node);
        }
        match self.matmul_time(graph, node, None) {
            Some(time) => time,
            None => memory_time(self.device, self.local_bytes(node).0 as f64 / OPS_PER_FUSED_KERNEL),
        }
    }

    /// When each node starts if communication takes no time, and last of all when the graph ends.
    pub fn start_times(self, graph: &Graph) -> Vec<Seconds> {
        let mut now = Seconds(0.0);
        let mut times = vec![now];
        for (_, node) in graph.nodes() {
            now += self.least_time(graph, node);
            times.push(now);
        }
        times
    }
}
