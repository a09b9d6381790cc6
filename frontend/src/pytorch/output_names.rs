//! Names a program's outputs after the structure that its module returns: `logits`, `hidden.0`, or else `output`.

use super::schema::GraphModule;
use serde::Deserialize;
use serde_json::Value;

const UNNAMED: &str = "output";

/// A node of PyTorch's pytree. A leaf has no type, and the context of a mapping is its keys, as JSON.
#[derive(Deserialize)]
struct TreeSpec {
    #[serde(rename = "type")]
    kind: Option<String>,
    context: Value,
    children_spec: Vec<TreeSpec>,
}

impl TreeSpec {
    fn collect(&self, path: Option<String>, names: &mut Vec<String>) {
        if self.kind.is_none() {
            return names.push(path.unwrap_or_else(|| UNNAMED.into()));
        }
        let keys: Vec<String> =
            self.context.as_str().and_then(|keys| serde_json::from_str(keys).ok()).unwrap_or_default();
        for (position, child) in self.children_spec.iter().enumerate() {
            let name = match (&path, keys.get(position)) {
                (None, Some(key)) => key.clone(),
                (Some(path), Some(key)) => format!("{path}.{key}"),
                (_, None) => format!("{}.{position}", path.as_deref().unwrap_or(UNNAMED)),
            };
            child.collect(Some(name), names);
        }
    }
}

/// One for each leaf of the result.
pub fn of(module: &GraphModule) -> Vec<String> {
    let signature = module.module_call_graph.first().and_then(|call| call.signature.as_ref());
    let mut names = Vec::new();
    if let Some((_, tree)) = signature.and_then(|own| serde_json::from_str::<(u32, TreeSpec)>(&own.out_spec).ok()) {
        tree.collect(None, &mut names);
    }
    names
}
