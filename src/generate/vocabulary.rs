//! What a Hugging Face folder says about text: its tokenizer, its chat template and the tokens that end an answer.

use crate::Error;
use crate::files::read_text;
use crate::folder::read_settings;
use minijinja::{Environment, ErrorKind};
use serde_json::{Value, json};
use std::fmt::{Display, Write};
use std::path::{Path, PathBuf};
use tokenizers::Tokenizer;

/// A template is a program from a download, so its steps are bounded.
const MAX_TEMPLATE_STEPS: u64 = 10_000_000;

pub struct Vocabulary {
    folder: PathBuf,
    pub tokenizer: Tokenizer,
}

impl Vocabulary {
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let path = folder.join("tokenizer.json");
        let refuse = |cause: tokenizers::Error| Error::Folder { path: path.clone(), cause: cause.to_string() };
        let mut tokenizer: Tokenizer = read_text(&path, "a tokenizer")?.parse().map_err(refuse)?;
        // A file may ask for both, and transformers turns them off too.
        tokenizer.with_padding(None).with_truncation(None).map_err(refuse)?;
        Ok(Self { folder: folder.into(), tokenizer })
    }

    pub fn fault(&self, file: &str, cause: impl Display) -> Error {
        Error::Folder { path: self.folder.join(file), cause: cause.to_string() }
    }

    /// A file that need not be there.
    fn settings(&self, name: &str) -> Result<Value, Error> {
        let path = self.folder.join(name);
        if path.exists() { read_settings(&path) } else { Ok(json!({})) }
    }

    /// A chat template writes the special tokens itself.
    pub fn encode(&self, text: &str, adds_special_tokens: bool) -> Result<Vec<u32>, Error> {
        let encoding = self.tokenizer.encode(text, adds_special_tokens);
        Ok(encoding.map_err(|error| self.fault("tokenizer.json", error))?.get_ids().into())
    }

    pub fn end_tokens(&self) -> Result<Vec<u32>, Error> {
        let mut ends = self.settings("generation_config.json")?["eos_token_id"].clone();
        if ends.is_null() {
            ends = self.settings("config.json")?["eos_token_id"].clone();
        }
        let ends = ends.as_array().map_or(std::slice::from_ref(&ends), Vec::as_slice);
        Ok(ends.iter().filter_map(|end| u32::try_from(end.as_u64()?).ok()).collect())
    }

    /// The text that asks for the answer to one message of the user.
    pub fn chat_prompt(&self, system: Option<&str>, message: &str) -> Result<String, Error> {
        let settings = self.settings("tokenizer_config.json")?;
        let (file, template) = self.chat_template(&settings)?;
        let mut context = serde_json::Map::new();
        for (name, token) in settings.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token")) {
            context.insert(name.clone(), token.get("content").unwrap_or(token).clone());
        }
        context.retain(|_, token| token.is_string());
        let turns = system.map(|text| ("system", text)).into_iter().chain([("user", message)]);
        context.insert(
            "messages".into(),
            turns.map(|(role, content)| json!({ "role": role, "content": content })).collect(),
        );
        context.insert("add_generation_prompt".into(), true.into());
        for absent in ["tools", "documents"] {
            context.insert(absent.into(), Value::Null);
        }
        template_environment()
            .render_str(&template, context)
            .map_err(|error| self.fault(file, format!("its chat template fails: {error}")))
    }

    /// The template, and the file that it is in.
    fn chat_template(&self, settings: &Value) -> Result<(&'static str, String), Error> {
        let own_file = "chat_template.jinja";
        if self.folder.join(own_file).exists() {
            return Ok((own_file, read_text(&self.folder.join(own_file), "a chat template")?));
        }
        let file = "tokenizer_config.json";
        let template = &settings["chat_template"];
        let named = template.as_array().and_then(|all| all.iter().find(|each| each["name"] == "default"));
        let text = named.map_or(template, |named| &named["template"]).as_str();
        Ok((
            file,
            text.ok_or_else(|| self.fault(file, format!("it has no chat_template, and there is no {own_file}")))?
                .into(),
        ))
    }
}

/// Jinja as transformers sets it up.
fn template_environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_fuel(Some(MAX_TEMPLATE_STEPS));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| {
        Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    environment.add_function("strftime_now", |format: &str| {
        let mut text = String::new();
        write!(text, "{}", jiff::Zoned::now().strftime(format)).map(|()| text).map_err(minijinja::Error::from)
    });
    environment
}
