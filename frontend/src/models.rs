//! The `.tg` files that are built in, which a program may import by name.

/// A file of `models/`.
pub struct BuiltInFile {
    /// That of a family is the `model_type` of its `config.json`.
    pub name: &'static str,
    pub text: &'static str,
}

macro_rules! files {
    ($($name:literal),*) => {
        [$(BuiltInFile { name: $name, text: include_str!(concat!("../models/", $name, ".tg")) }),*]
    };
}

/// What the families share.
pub const LIBRARIES: [BuiltInFile; 2] = files!("layers", "decoder");

pub const FAMILIES: [BuiltInFile; 10] = files!(
    "gpt2",
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "mixtral",
    "qwen3_moe",
    "gemma3_text",
    "gpt_oss",
    "deepseek_v3"
);

pub fn all() -> impl Iterator<Item = &'static BuiltInFile> + Clone {
    LIBRARIES.iter().chain(&FAMILIES)
}
