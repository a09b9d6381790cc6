//! Appends the backward pass to an imported program, and a step of an optimizer.

use super::error::{PytorchError, Result, invalid};
use super::importer::{Importer, Leaf};
use crate::lower::value::ExprValue;
use rustc_hash::FxHashMap;
use serde::Deserialize;
use tg_autodiff::AutodiffError;
use tg_ir::ids::ValueId;
use tg_ir::module::StorageKind;
use tg_ir::types::{DType, TensorType};

type Outputs = Vec<(String, ValueId)>;

/// What a call of the imported entry does.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Goal {
    /// What the program does.
    #[default]
    Outputs,
    /// It takes `NAME.grad` for each of `outputs`, and gives `NAME.grad` for those of `inputs` that these depend on.
    Gradients { outputs: Vec<String>, inputs: Vec<String> },
    /// It takes a step on the first output, which is the loss. The norm of all gradients together is first cut to `clip`.
    Step { groups: Vec<ParamGroup>, clip: Option<f64> },
}

impl Goal {
    pub(super) fn entry_name(&self) -> &'static str {
        if let Self::Step { .. } = self { "train" } else { "main" }
    }
}

/// The settings of group `N` that are numbers are inputs, such as `optimizer.N.lr`, so they can change from step to step.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ParamGroup {
    pub params: Vec<String>,
    pub rule: UpdateRule,
    pub maximize: bool,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UpdateRule {
    Sgd,
    Momentum,
    Nesterov,
    Adam,
    Adamw,
}

impl UpdateRule {
    /// The function of `optimizers.tg`. It takes a param, its gradient, the state and the settings.
    fn function(self) -> &'static str {
        match self {
            Self::Sgd => "_torch_sgd",
            Self::Momentum => "_torch_momentum",
            Self::Nesterov => "_torch_nesterov",
            Self::Adam => "_torch_adam",
            Self::Adamw => "_torch_adamw",
        }
    }

    /// What it keeps for each param, by PyTorch's names. It is stored as `optimizer.PARAM.NAME`.
    fn state(self) -> &'static [&'static str] {
        match self {
            Self::Sgd => &[],
            Self::Momentum | Self::Nesterov => &["momentum_buffer"],
            Self::Adam | Self::Adamw => &["exp_avg", "exp_avg_sq"],
        }
    }

    /// `step` counts from 1.
    fn settings(self) -> &'static [&'static str] {
        match self {
            Self::Sgd => &["lr", "weight_decay"],
            Self::Momentum | Self::Nesterov => &["lr", "weight_decay", "step", "momentum", "dampening"],
            Self::Adam | Self::Adamw => &["lr", "weight_decay", "step", "beta1", "beta2", "eps"],
        }
    }
}

impl Importer<'_> {
    /// Gives the outputs of the entry.
    pub fn pursue(&mut self, goal: &Goal, outputs: Outputs) -> Result<Outputs> {
        match goal {
            Goal::Outputs => Ok(outputs),
            Goal::Gradients { outputs: of, inputs } => self.pull_back(&outputs, of, inputs),
            Goal::Step { groups, clip } => {
                let Some(&(_, loss)) = outputs.first() else { return invalid("the loss is not a tensor") };
                self.step(loss, groups, *clip)?;
                Ok(outputs)
            }
        }
    }

    fn gradients(&mut self, loss: ValueId, wanted: &[Leaf]) -> Result<FxHashMap<ValueId, ValueId>> {
        let wanted: Vec<ValueId> = wanted.iter().map(|leaf| leaf.initial).collect();
        let builder = self.library.builder();
        builder.origin = builder.graph[loss].origin;
        match builder.backward(loss, &wanted) {
            Err(AutodiffError::Independent) => Ok(FxHashMap::default()),
            gradients => gradients.map_err(|error| PytorchError::Invalid(error.to_string())),
        }
    }

    fn pull_back(&mut self, outputs: &Outputs, of: &[String], inputs: &[String]) -> Result<Outputs> {
        let mut terms = Vec::new();
        for (name, value) in outputs.iter().filter(|(name, _)| of.contains(name)) {
            let ty = self.library.builder().ty(*value).clone();
            let gradient = self.add_input(&format!("{name}.grad"), ty, None)?;
            terms.push(ExprValue::Tensor(self.call_on_tensors("_inner_product", &[*value, gradient.initial])?));
        }
        let total = self.call_function("sum", vec![ExprValue::list(terms)?])?;
        let total = self.library.builder().tensor(&total)?;
        let wanted = self.inputs.iter().filter(|(input, _)| inputs.contains(&input.name));
        let (names, leaves): (Vec<String>, Vec<Leaf>) =
            wanted.map(|(input, leaf)| (format!("{}.grad", input.name), *leaf)).unzip();
        let gradients = self.gradients(total, &leaves)?;
        Ok(names
            .into_iter()
            .zip(leaves)
            .filter_map(|(name, leaf)| Some((name, *gradients.get(&leaf.initial)?)))
            .collect())
    }

    /// As in PyTorch, a param that the loss does not depend on is left alone, and gets no state.
    fn step(&mut self, loss: ValueId, groups: &[ParamGroup], clip: Option<f64>) -> Result<()> {
        let trained: Vec<Leaf> =
            groups.iter().flat_map(|group| &group.params).filter_map(|name| self.stored(name)).collect();
        let loss = self.call_on_tensors("_lone_element", &[loss])?;
        let mut gradients = self.gradients(loss, &trained)?;
        if gradients.is_empty() {
            return invalid("the loss depends on none of the optimizer's parameters that require a gradient");
        }
        self.library.builder().origin = self.files.without_line("optimizer");
        if let Some(limit) = clip {
            let reached: Vec<ValueId> =
                trained.iter().map(|leaf| leaf.initial).filter(|param| gradients.contains_key(param)).collect();
            let all = ExprValue::list(reached.iter().map(|param| ExprValue::Tensor(gradients[param])))?;
            let clipped = self.call_function("clip_by_global_norm", vec![all, ExprValue::Float(limit)])?;
            for (param, gradient) in reached.into_iter().zip(clipped.leaves()) {
                gradients.insert(param, self.library.builder().tensor(gradient)?);
            }
        }
        for (number, group) in groups.iter().enumerate() {
            let mut settings = Vec::new();
            for setting in group.rule.settings() {
                let input =
                    self.add_input(&format!("optimizer.{number}.{setting}"), TensorType::new(DType::F64, []), None)?;
                settings.push(ExprValue::Tensor(input.initial));
            }
            for name in &group.params {
                if let Some(param) = self.stored(name)
                    && let Some(&gradient) = gradients.get(&param.initial)
                {
                    self.update(name, param, gradient, group, &settings)?;
                }
            }
        }
        Ok(())
    }

    fn update(
        &mut self,
        name: &str,
        param: Leaf,
        gradient: ValueId,
        group: &ParamGroup,
        settings: &[ExprValue],
    ) -> Result<()> {
        let gradient = if group.maximize { self.call_on_tensors("Neg", &[gradient])? } else { gradient };
        let mut arguments = vec![ExprValue::Tensor(self.read(param.tensor)?), ExprValue::Tensor(gradient)];
        let mut written = vec![param];
        for kind in group.rule.state() {
            let ty = self.library.builder().ty(param.initial).clone();
            let state = self.add_stored(&format!("optimizer.{name}.{kind}"), StorageKind::State, ty, None)?;
            arguments.push(ExprValue::Tensor(state.initial));
            written.push(state);
        }
        arguments.extend_from_slice(settings);
        let results = self.call_function(group.rule.function(), arguments)?;
        for (leaf, result) in written.into_iter().zip(results.leaves()) {
            let value = self.library.builder().tensor(result)?;
            self.write(leaf.tensor, value)?;
        }
        Ok(())
    }
}
