//! The kernels of attention and of its gradients: see [`tg_ir::kernel::Chain`].

use super::Fuser;
use super::draft::{Argument, Want, flatten, variable};
use super::inline::positions;
use crate::communicate::LocalOp;
use tg_ir::ids::{ExprId, ValueId};
use tg_ir::kernel::{Address, Affine, ExprKind, Loop, LoopRole, Store};
use tg_ir::op::{AsOp, Attention, AttentionResult, Elementwise, Factors, Op};
use tg_ir::types::{DType, Scalar};

/// One kernel while its expressions are written. It has a loop for each factor, and a second one for the width.
struct Writer<'a, 'b> {
    fuser: &'a mut Fuser<'b>,
    kernel: usize,
    operands: &'b [ValueId],
    factors: Factors,
    /// The position along each factor, with the width as the inner loop and as the columns.
    along: [Vec<Affine>; 2],
    attention: Attention,
    /// Whether the kernel has a row for each key, and not for each query.
    is_per_key: bool,
}

const INNER: usize = 0;
const COLUMNS: usize = 1;

impl Fuser<'_> {
    pub(super) fn store_attention(&mut self, value: ValueId, attention: Attention, result: AttentionResult) {
        let graph = self.graph;
        let node = &graph[value];
        if let Some(first) = result.written_with()
            && self.write_with(value, first.index())
        {
            return;
        }
        let factors_of = |value: ValueId, result| {
            Factors::of(&Op::of_attention(attention, result), &graph.operand_types(node), &graph[value].ty)
        };
        let factors = factors_of(value, result);
        let (queries, keys) =
            if result.is_per_key() { (LoopRole::Reduced, LoopRole::Row) } else { (LoopRole::Row, LoopRole::Reduced) };
        let roles = [LoopRole::Parallel, LoopRole::Parallel, queries, queries, keys, LoopRole::Inner];
        let mut loops: Vec<Loop> =
            factors.factors.iter().zip(roles).map(|(own, role)| Loop { extent: own.size, role }).collect();
        loops.push(Loop { extent: node.ty.shape[node.ty.rank() - 1], role: LoopRole::Column });
        let count = loops.len();
        let along = [0, 1].map(|later| {
            (0..Attention::WIDTH).chain([Attention::WIDTH + later]).map(|at| variable(&loops, at)).collect::<Vec<_>>()
        });
        let place = |value: ValueId, factors: &Factors| {
            flatten(count, &positions(count, &factors.result, &along[COLUMNS]), &graph[value].ty.shape)
        };
        let kernel = self.begin(value, loops, place(value, &factors));
        let companion = self.companions.get(&value).map(|&later| {
            let (_, own) = graph[later].op.as_op().and_then(Op::attention).expect("it is a result of the same op");
            self.kernels[kernel].1.arguments.push(Argument::Value(later));
            (own, Address { buffer: 1, at: place(later, &factors_of(later, own)), lookup: None, mask: None })
        });
        let mut writer = Writer {
            fuser: self,
            kernel,
            operands: &node.operands,
            factors,
            along,
            attention,
            is_per_key: result.is_per_key(),
        };
        let own = writer.result(result);
        let companion = companion.map(|(gives, address)| Store { address, value: writer.result(gives), add: false });
        let draft = &mut self.kernels[kernel].1;
        (draft.store.value, draft.companion) = (own, companion);
    }
}

impl Writer<'_, '_> {
    fn operand(&mut self, number: usize, width: usize) -> ExprId {
        let (value, along) = (self.operands[number], &self.along[width]);
        let dims = positions(along.len() + 1, &self.factors.operands[number], along);
        let want = Want { for_dot: true, ..Want::at(along.len() + 1, dims, &self.fuser.graph[value].ty.shape) };
        self.fuser.ask(self.kernel, value, want)
    }

    fn constant_operand(&self, number: usize) -> Option<i64> {
        match self.fuser.graph[self.operands[number]].op {
            LocalOp::Compute(Op::Constant(Scalar::Int(number))) => Some(number),
            _ => None,
        }
    }

    fn expr(&mut self, kind: ExprKind, dtype: DType) -> ExprId {
        self.fuser.kernels[self.kernel].1.expr(kind, dtype)
    }

    fn map(&mut self, function: Elementwise, operands: &[ExprId]) -> ExprId {
        self.expr(ExprKind::Map(function, operands.into()), DType::F32)
    }

    fn number(&mut self, number: f64) -> ExprId {
        self.fuser.kernels[self.kernel].1.constant(Scalar::Float(number), DType::F32)
    }

    /// The product of an operand of the queries and one of the keys.
    fn product(&mut self, mut operands: [usize; 2]) -> ExprId {
        operands.rotate_left(usize::from(self.is_per_key));
        let [rows, terms] = operands.map(|number| self.operand(number, INNER));
        self.expr(ExprKind::Score(rows, terms), DType::F32)
    }

    fn score(&mut self) -> ExprId {
        let factors = [self.product([0, 1]), self.number(self.attention.scale.as_f64())];
        let (mut score, hidden) = (self.map(Elementwise::Mul, &factors), self.number(f64::NEG_INFINITY));
        if self.constant_operand(Attention::MASK) != Some(1) {
            let mask = self.operand(Attention::MASK, INNER);
            score = match self.fuser.graph[self.operands[Attention::MASK]].ty.dtype {
                DType::Bool => self.map(Elementwise::Select, &[mask, score, hidden]),
                _ if self.attention.mask_replaces => {
                    let threshold = self.number(Attention::HIDDEN);
                    let is_hidden = self.expr(ExprKind::Map(Elementwise::Le, vec![mask, threshold]), DType::Bool);
                    let biased = self.map(Elementwise::Add, &[score, mask]);
                    self.map(Elementwise::Select, &[is_hidden, mask, biased])
                }
                _ => self.map(Elementwise::Add, &[score, mask]),
            };
        }
        let fixed = self.constant_operand(Attention::POSITIONS).zip(self.constant_operand(Attention::LAST));
        if fixed.is_none_or(|(position, last)| position > last) {
            let seen =
                ExprKind::IsVisible(self.operand(Attention::POSITIONS, INNER), self.operand(Attention::LAST, INNER));
            let seen = self.expr(seen, DType::Bool);
            score = self.map(Elementwise::Select, &[seen, score, hidden]);
        }
        score
    }

    /// The softmax of the score, from the log total that the forward pass found.
    fn weight(&mut self) -> ExprId {
        let (log_total, least) = (self.operand(7, INNER), self.number(f32::MIN.into()));
        // A query that sees nothing has a log total of -inf, and weights of zero.
        let terms = [self.score(), self.map(Elementwise::Max, &[log_total, least])];
        let lowered = self.map(Elementwise::Sub, &terms);
        self.map(Elementwise::Exp, &[lowered])
    }

    /// The gradient of the product of a query and a key.
    fn slope(&mut self) -> ExprId {
        let terms = [self.product([6, 2]), self.operand(8, INNER)];
        let factors = [self.weight(), self.map(Elementwise::Sub, &terms)];
        let factors = [self.map(Elementwise::Mul, &factors), self.number(self.attention.scale.as_f64())];
        self.map(Elementwise::Mul, &factors)
    }

    fn result(&mut self, gives: AttentionResult) -> ExprId {
        let kind = match gives {
            AttentionResult::LogSumExp => ExprKind::LogSumExp(self.score()),
            AttentionResult::Output => ExprKind::SoftmaxAverage {
                scores: self.score(),
                values: self.operand(2, COLUMNS),
                is_guarded: self.attention.is_guarded,
            },
            AttentionResult::DQ => ExprKind::Dot(self.slope(), self.operand(1, COLUMNS)),
            AttentionResult::DK => ExprKind::Dot(self.slope(), self.operand(0, COLUMNS)),
            AttentionResult::DV => ExprKind::Dot(self.weight(), self.operand(6, COLUMNS)),
        };
        let dtype = self.fuser.graph[self.operands[0]].ty.dtype;
        self.expr(kind, if gives == AttentionResult::LogSumExp { DType::F32 } else { dtype })
    }
}
