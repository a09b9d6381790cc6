//! Continues a batch of prompts with a family's entries `prefill` and `decode`.

mod rules;
mod sampling;
mod vocabulary;

pub use rules::TokenRules;
pub use sampling::Sampling;
pub use vocabulary::Vocabulary;

use crate::Error;
use std::collections::BTreeMap;
use tg_runtime::{DType, Scalar, Session, Tensor, TensorType};

pub const ENTRIES: [&str; 2] = ["prefill", "decode"];

pub struct Generation<'a> {
    session: &'a mut Session,
    prompts: &'a [Vec<u32>],
    sampling: Sampling,
    random: fastrand::Rng,
    rules: &'a TokenRules,
    /// The new tokens of each prompt, with the one that ended it.
    pub tokens: Vec<Vec<u32>>,
}

/// The constants that make a family fit these prompts and so many new tokens. The last is never fed back, so it needs no room.
pub fn constants(prompts: &[Vec<u32>], new_tokens: usize) -> [(&'static str, usize); 4] {
    let longest = longest(prompts);
    let is_ragged = prompts.iter().any(|prompt| prompt.len() != longest);
    [("B", prompts.len()), ("S", longest), ("CONTEXT", longest + new_tokens - 1), ("RAGGED", is_ragged.into())]
}

fn longest(prompts: &[Vec<u32>]) -> usize {
    prompts.iter().map(Vec::len).max().unwrap_or(0)
}

fn integers(shape: &[usize], values: impl IntoIterator<Item = u32>) -> Tensor {
    let ty = TensorType::new(DType::I32, shape.iter().map(|&size| size as u64).collect::<Vec<_>>());
    Tensor::from_scalars(ty, values.into_iter().map(|value| Scalar::Int(value.into())))
}

impl<'a> Generation<'a> {
    pub fn new(
        session: &'a mut Session,
        prompts: &'a [Vec<u32>],
        sampling: Sampling,
        seed: u64,
        rules: &'a TokenRules,
    ) -> Self {
        let tokens = vec![Vec::new(); prompts.len()];
        Self { session, prompts, sampling, random: fastrand::Rng::with_seed(seed), rules, tokens }
    }

    fn has_ended(&self, row: usize) -> bool {
        self.tokens[row].last().is_some_and(|token| self.rules.end_tokens.contains(token))
    }

    pub fn is_finished(&self) -> bool {
        (0..self.prompts.len()).all(|row| self.has_ended(row))
    }

    /// Gives each prompt its first new token.
    pub fn prefill(&mut self) -> Result<(), Error> {
        let rows = self.prompts.len();
        let longest = longest(self.prompts);
        let padded =
            self.prompts.iter().flat_map(|prompt| prompt.iter().copied().chain(std::iter::repeat(0)).take(longest));
        let length = if self.prompts.iter().all(|prompt| prompt.len() == longest) {
            integers(&[], [longest as u32])
        } else {
            integers(&[rows], self.prompts.iter().map(|prompt| prompt.len() as u32))
        };
        self.extend(
            "prefill",
            BTreeMap::from([("ids".into(), integers(&[rows, longest], padded)), ("length".into(), length)]),
        )
    }

    /// Gives each text that has not ended one more token.
    pub fn decode(&mut self) -> Result<(), Error> {
        let latest = self.tokens.iter().map(|tokens| tokens.last().copied().unwrap_or(0));
        self.extend("decode", BTreeMap::from([("ids".into(), integers(&[self.prompts.len(), 1], latest))]))
    }

    fn extend(&mut self, entry: &str, inputs: BTreeMap<String, Tensor>) -> Result<(), Error> {
        let outputs = self.session.call(entry, &inputs)?;
        let mut scores: Vec<f64> = outputs
            .iter()
            .filter(|(name, _)| name == "logits")
            .flat_map(|(_, logits)| logits.scalars())
            .map(Scalar::as_f64)
            .collect();
        let vocabulary = scores.len() / self.prompts.len();
        for row in 0..self.prompts.len() {
            if !self.has_ended(row) {
                let scores = &mut scores[row * vocabulary..][..vocabulary];
                self.rules.apply(&self.prompts[row], &self.tokens[row], scores);
                let token = self.sampling.pick(scores, &mut self.random);
                self.tokens[row].push(
                    token
                        .ok_or_else(|| Error::Unknown(format!("the logits of `{entry}` are missing or not finite")))?,
                );
            }
        }
        Ok(())
    }
}
