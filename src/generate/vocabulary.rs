//! What a Hugging Face folder says about text: its tokenizer, its chat template and the rules for its tokens.

use super::TokenRules;
use crate::Error;
use crate::files::read_text;
use crate::folder::read_settings;
use minijinja::value::Kwargs;
use minijinja::{Environment, ErrorKind};
use serde::Serialize;
use serde_json::ser::PrettyFormatter;
use serde_json::{Value, json};
use std::collections::BTreeMap;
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

    pub fn token_rules(&self) -> Result<TokenRules, Error> {
        let own_file = "generation_config.json";
        let file = if self.folder.join(own_file).exists() { own_file } else { "config.json" };
        TokenRules::read(&self.settings(file)?).map_err(|cause| self.fault(file, cause))
    }

    /// The text that asks for the answer to one message of the user.
    pub fn chat_prompt(&self, system: Option<&str>, message: &str) -> Result<String, Error> {
        let settings = self.settings("tokenizer_config.json")?;
        let (file, template) = self.chat_template(&settings)?;
        // A config that lists its added tokens is the newer form, which has no need of the map.
        let is_older = settings.get("added_tokens_decoder").is_none();
        let map = if is_older { self.settings("special_tokens_map.json")? } else { Value::Null };
        let mut context: BTreeMap<&str, minijinja::Value> = BTreeMap::new();
        for (name, token) in [&settings, &map].into_iter().filter_map(Value::as_object).flatten() {
            if let Some(text) = token.get("content").unwrap_or(token).as_str().filter(|_| name.ends_with("_token")) {
                context.insert(name, text.into());
            }
        }
        let turns = system.map(|text| ("system", text)).into_iter().chain([("user", message)]);
        let turns = turns.map(|(role, content)| minijinja::Value::from_iter([("role", role), ("content", content)]));
        context.extend([("messages", turns.collect()), ("add_generation_prompt", true.into())]);
        context.extend([("tools", ().into()), ("documents", ().into())]);

        // transformers adds a block that only marks the answers, for training.
        let marks = regex::Regex::new(r"(\{%[-+]?\s*)(end)?generation\b").expect("it is well formed");
        let template = marks.replace_all(&template, |found: &regex::Captures<'_>| {
            format!("{}{}", &found[1], if found.get(2).is_some() { "endwith" } else { "with" })
        });
        let rendered = template_environment().render_str(&template, context);
        rendered.map_err(|error| self.fault(file, format!("its chat template fails: {error}")))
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
    environment.add_filter("tojson", python_json);
    environment.add_function("strftime_now", |format: &str| {
        let mut text = String::new();
        write!(text, "{}", jiff::Zoned::now().strftime(format)).map(|()| text).map_err(minijinja::Error::from)
    });
    environment
}

/// JSON as Python's `json.dumps` spaces it, with nothing escaped for HTML.
fn python_json(value: minijinja::Value, settings: Kwargs) -> Result<String, minijinja::Error> {
    let refuse = |cause: String| minijinja::Error::new(ErrorKind::InvalidOperation, cause);
    if settings.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(refuse("tojson does not support ensure_ascii".into()));
    }
    let indent: Option<u8> = settings.get("indent")?;
    settings.assert_all_used()?;
    let spaces = vec![b' '; indent.unwrap_or(0).into()];
    let mut writer = serde_json::Serializer::with_formatter(Vec::new(), PrettyFormatter::with_indent(&spaces));
    value.serialize(&mut writer).map_err(|error| refuse(error.to_string()))?;
    let lines = String::from_utf8_lossy(&writer.into_inner()).into_owned();
    // A line break within a string is escaped, so these are all between items.
    Ok(if indent.is_some() { lines } else { lines.replace(",\n", ", ").replace('\n', "") })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn templates_write_json_as_python_does() {
        let template = "{{ {'z': ['<é>', 1], 'a': none} | tojson(ensure_ascii=false) }} {{ [1] | tojson(indent=2) }}";
        let expected = "{\"z\": [\"<é>\", 1], \"a\": null} [\n  1\n]";
        assert_eq!(template_environment().render_str(template, ()).unwrap(), expected);
    }
}
