//! The word for what one mesh axis does, from how much of the work it splits by each kind of class.

use super::classes::ClassKind;

/// An axis has a word if that is true of this share of the work that it splits and that has such a class to split.
const MIN_AGREEMENT: f64 = 0.9;
/// That work must be this share of all.
const MIN_RELEVANCE: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Parallelism {
    Data,
    Context,
    Tensor,
}

impl Parallelism {
    pub const ALL: [Self; 3] = [Self::Data, Self::Context, Self::Tensor];

    fn of(kind: ClassKind) -> Option<Self> {
        match kind {
            ClassKind::Batch => Some(Self::Data),
            ClassKind::Context => Some(Self::Context),
            ClassKind::Weight => Some(Self::Tensor),
            ClassKind::Expert => None,
        }
    }

    /// The key of its degree in a strategy.
    pub fn key(self) -> &'static str {
        ["dp", "cp", "tp"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AxisWords {
    /// What it does outside the experts. None if it mixes several kinds, or splits less than half of the work.
    pub parallelism: Option<Parallelism>,
    pub splits_experts: bool,
}

impl AxisWords {
    pub fn axis_name(self) -> Option<&'static str> {
        let parallelism = self.parallelism?;
        Some(if self.splits_experts { "expert" } else { ["data", "context", "tensor"][parallelism as usize] })
    }
}

/// What an axis does with the work that has one kind of class, outside the experts that it splits.
#[derive(Clone, Copy, Debug, Default)]
struct KindTally {
    split_by_kind: f64,
    split_otherwise: f64,
    unsplit: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct WorkTally {
    /// By [`Parallelism`].
    kinds: [KindTally; 3],
    by_experts: f64,
    by_routed_tokens: f64,
    rest: f64,
    /// That of ops which have experts to split, however they are split.
    with_experts: f64,
}

impl WorkTally {
    /// Adds an op that has classes of some `kinds`, and is split by one or by none.
    pub fn add(&mut self, work: f64, kinds: &[ClassKind], split: Option<ClassKind>) {
        let has_experts = kinds.contains(&ClassKind::Expert);
        if has_experts {
            self.with_experts += work;
        }
        if split == Some(ClassKind::Expert) {
            self.by_experts += work;
            return;
        }
        // Routing has mixed the batch with the sequence, so either word is true of the tokens of an expert.
        if has_experts && split.is_some_and(ClassKind::is_data) {
            self.by_routed_tokens += work;
            self.kinds[Parallelism::Tensor as usize].split_otherwise += work;
            return;
        }
        self.rest += work;
        for (parallelism, tally) in Parallelism::ALL.into_iter().zip(&mut self.kinds) {
            if kinds.iter().any(|&kind| Parallelism::of(kind) == Some(parallelism)) {
                match split.and_then(Parallelism::of) {
                    Some(own) if own == parallelism => tally.split_by_kind += work,
                    Some(_) => tally.split_otherwise += work,
                    None => tally.unsplit += work,
                }
            }
        }
    }

    pub fn words(&self) -> AxisWords {
        let splits_experts = self.by_experts > self.with_experts / 2.0;
        let is_agreed = |&parallelism: &Parallelism| {
            let KindTally { split_by_kind, split_otherwise, unsplit } = self.kinds[parallelism as usize];
            split_by_kind > unsplit.max(MIN_RELEVANCE * self.rest)
                && split_by_kind >= MIN_AGREEMENT * (split_by_kind + split_otherwise)
        };
        // Where there is little but experts, their devices count among those of data parallelism.
        let has_only_experts = self.rest < (1.0 - MIN_AGREEMENT) * (self.by_experts + self.by_routed_tokens);
        let parallelism =
            Parallelism::ALL.into_iter().find(is_agreed).or(has_only_experts.then_some(Parallelism::Data));
        AxisWords { parallelism, splits_experts }
    }
}

/// The ops whose work is tallied: the first of these that a module has. Attention alone may split otherwise than the
/// matmuls around it without changing the word, as it does in DeepSpeed-Ulysses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TalliedOps {
    Contractions,
    Attention,
    Others,
}

impl TalliedOps {
    /// None for an op that does no work.
    pub fn of(op: &tg_ir::op::Op) -> Option<Self> {
        use tg_ir::op::Op;
        match op {
            Op::Contract(_) | Op::Grouped(_) => Some(Self::Contractions),
            Op::Result(_) => Some(Self::Attention),
            Op::Input(_) | Op::Read(_) | Op::Constant(_) | Op::Iota | Op::Pin(_) | Op::Reshard | Op::Carry(_) => None,
            _ if op.is_view() => None,
            _ => Some(Self::Others),
        }
    }
}
