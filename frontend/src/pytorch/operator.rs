//! Finds the `.tg` function of a node's operator.
//!
//! `aten.add.Tensor` is `aten_add_Tensor`, or else `aten_add`. One that gives a view of its first argument starts with `view_`
//! instead. The in-place form `add_` and the copying form `view_copy` have no functions of their own.

use super::origins::operator_name;
use super::schema::Node;
use crate::elaborate::library::BuiltinLibrary;
use crate::syntax::ast::{FunctionDecl, Name, Passing};

/// Operators that have the function of another.
const SYNONYMS: [(&str, &[&str]); 44] = [
    ("_adaptive_avg_pool", &["adaptive_avg_pool", "_adaptive_avg_pool"]),
    ("_adaptive_max_pool", &["adaptive_max_pool"]),
    ("_embedding_bag", &["embedding_bag", "_embedding_bag_forward_only"]),
    ("abs", &["absolute"]),
    ("add", &["__iadd__"]),
    ("alias", &["lift_fresh", "resolve_conj", "resolve_neg", "positive", "real", "conj"]),
    ("batch_norm", &["native_batch_norm", "_native_batch_norm_legit"]),
    ("bitwise_and", &["__and__", "__iand__"]),
    ("bitwise_or", &["__or__", "__ior__"]),
    ("bitwise_xor", &["__xor__", "__ixor__"]),
    ("cat", &["concat", "concatenate"]),
    ("cdist", &["_cdist_forward"]),
    ("clamp", &["clip", "clamp_min", "clamp_max"]),
    ("clone", &["lift_fresh_copy", "_to_copy"]),
    ("div", &["divide", "true_divide"]),
    ("expand", &["expand_as", "broadcast_to"]),
    ("full", &["full_like", "new_full"]),
    ("ge", &["greater_equal"]),
    ("grid_sampler", &["grid_sampler_"]),
    ("gt", &["greater"]),
    ("index", &["_unsafe_index"]),
    ("item", &["_local_scalar_dense"]),
    ("layer_norm", &["native_layer_norm"]),
    ("le", &["less_equal"]),
    ("log_softmax", &["_log_softmax"]),
    ("lt", &["less"]),
    ("max_pool", &["max_pool_with_indices"]),
    ("movedim", &["moveaxis"]),
    ("mul", &["multiply"]),
    ("ne", &["not_equal"]),
    ("neg", &["negative"]),
    ("nll_loss", &["nll_loss_nd"]),
    ("ones", &["ones_like", "new_ones"]),
    ("pdist", &["_pdist_forward"]),
    ("rand", &["rand_like"]),
    ("randn", &["randn_like"]),
    ("reshape", &["flatten", "ravel", "reshape_as"]),
    ("softmax", &["_softmax"]),
    ("split", &["split_with_sizes", "chunk", "unsafe_chunk", "unsafe_split", "tensor_split"]),
    ("sub", &["subtract"]),
    ("to", &["contiguous", "type_as"]),
    ("upsample_linear", &["upsample_bilinear", "upsample_trilinear"]),
    ("view", &["_unsafe_view", "view_as", "squeeze", "unsqueeze", "unflatten"]),
    (
        "zeros",
        &["zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"],
    ),
];

/// Arguments that say where or how a result is stored. Its element type is known from the program.
const STORAGE_ARGUMENTS: [&str; 14] = [
    "copy",
    "cudnn_enable",
    "cudnn_enabled",
    "device",
    "dtype",
    "half_to_float",
    "implicit",
    "layout",
    "memory_format",
    "non_blocking",
    "out_dtype",
    "pin_memory",
    "sparse",
    "sparse_grad",
];

/// What a function may ask for besides its operator's arguments. `call` says what they are.
pub const IMPLICIT_PARAMETERS: [&str; 6] = ["t", "extents", "all_extents", "spatial_rank", "seed", "own_offset"];

#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    NewTensors,
    /// Its results may share the memory of its first argument.
    View,
    /// It writes its result over its first argument.
    InPlace,
}

#[derive(Clone, Copy)]
pub struct Operator<'a> {
    pub function: &'a FunctionDecl<'a>,
    pub effect: Effect,
}

const SPATIAL_RANKS: [&str; 3] = ["1d", "2d", "3d"];

pub fn spatial_rank(node: &Node) -> Option<usize> {
    SPATIAL_RANKS.iter().position(|rank| node.target.contains(rank)).map(|position| position + 1)
}

/// `conv2d` and its like serve any number of spatial dimensions.
fn canonical(name: &str) -> String {
    let name = SPATIAL_RANKS.iter().fold(name.to_string(), |name, rank| name.replace(rank, ""));
    SYNONYMS.iter().find(|(_, others)| others.contains(&name.as_str())).map_or(name, |(own, _)| (*own).into())
}

impl<'a> Operator<'a> {
    /// The error says what is not supported.
    pub fn of(node: &Node, library: &BuiltinLibrary<'a>) -> Result<Self, String> {
        let target = operator_name(node);
        let operator = Self::find(target, library).ok_or(target)?;
        for input in &node.inputs {
            if input.name == "out" || operator.parameter(&input.name).is_none() && !operator.ignores(&input.name) {
                return Err(format!("{target} with `{}`", input.name));
            }
        }
        Ok(operator)
    }

    fn find(target: &str, library: &BuiltinLibrary<'a>) -> Option<Self> {
        let [namespace, name, overload] = target.split('.').collect::<Vec<_>>()[..] else { return None };
        let look_up = |prefix: &str, name: &str| {
            let own = library.function(&format!("{prefix}_{name}_{overload}"));
            let name = canonical(name);
            let shared = || library.function(&format!("{prefix}_{name}"));
            own.or_else(|| library.function(&format!("{prefix}_{name}_{overload}"))).or_else(shared)
        };
        if namespace != "aten" {
            return Some(Self { function: look_up(&format!("custom_{namespace}"), name)?, effect: Effect::NewTensors });
        }
        let stem = if name.ends_with("__") { name } else { name.strip_suffix('_').unwrap_or(name) };
        let is_in_place = stem != name || name.starts_with("__i");
        if let Some(function) = look_up("aten", stem) {
            return Some(Self { function, effect: if is_in_place { Effect::InPlace } else { Effect::NewTensors } });
        }
        if let Some(function) = look_up("view", stem) {
            // Dropout is a view only where it does nothing.
            let writes = is_in_place && stem.ends_with("dropout");
            return Some(Self { function, effect: if writes { Effect::InPlace } else { Effect::View } });
        }
        Some(Self { function: look_up("view", stem.strip_suffix("_copy")?)?, effect: Effect::NewTensors })
    }

    /// The function whose name is this one's with another prefix.
    pub fn companion(&self, prefix: &str, library: &BuiltinLibrary<'a>) -> Option<Self> {
        let (_, name) = self.function.name.text.split_once('_')?;
        Some(Self { function: library.function(&format!("{prefix}_{name}"))?, effect: Effect::NewTensors })
    }

    pub fn parameter(&self, argument: &str) -> Option<Name<'a>> {
        // These are keywords.
        let name = match argument {
            "from" => "least",
            "nan" => "not_a_number",
            other => other,
        };
        self.function.parameters.iter().map(|parameter| parameter.name).find(|parameter| parameter.text == name)
    }

    /// A function that ends in `others...` needs none of the arguments that it does not name.
    fn ignores(&self, argument: &str) -> bool {
        STORAGE_ARGUMENTS.contains(&argument)
            || self.function.parameters.iter().any(|parameter| matches!(parameter.passing, Passing::Rest))
    }
}
