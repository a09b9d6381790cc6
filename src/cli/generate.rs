//! `tg generate`.

use super::flags::SearchFlags;
use super::output::{answer, print, remark};
use super::{CommandResult, parsers, usage};
use crate::generate::{ENTRIES, Generation, Sampling, Vocabulary, constants};
use crate::{Error, Model, ModelOptions};
use clap::Args;
use serde_json::json;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Instant;
use tg_runtime::Session;

#[derive(Args)]
pub struct GenerateCommand {
    /// A Hugging Face folder with config.json, tokenizer.json and safetensors weights
    folder: PathBuf,
    /// The texts to continue, all in one batch
    #[arg(required = true, value_name = "PROMPT")]
    prompts: Vec<String>,
    /// The most tokens to add to each
    #[arg(short = 'n', long, value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..))]
    tokens: u32,
    /// Take each prompt as a user's message, in the model's chat template
    #[arg(long)]
    chat: bool,
    /// A system message before it
    #[arg(long, value_name = "TEXT", requires = "chat")]
    system: Option<String>,
    /// End a text at this token too, besides the model's own; may be repeated
    #[arg(long, value_name = "TOKEN")]
    stop: Vec<String>,
    /// Sample, with the scores divided by this [default: take the likeliest token]
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,
    /// Sample only among the K likeliest tokens
    #[arg(long, value_name = "K", requires = "temperature", value_parser = clap::value_parser!(u32).range(1..))]
    top_k: Option<u32>,
    /// Sample only among the fewest likeliest tokens whose probabilities add up to P
    #[arg(long, value_name = "P", requires = "temperature")]
    top_p: Option<f64>,
    /// The seed of the sampling
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Use this .tg file in the place of the built-in family
    #[arg(long, value_name = "FILE")]
    family: Option<PathBuf>,
    /// Set a constant of the family, such as T=bf16
    #[arg(short = 'D', value_name = "NAME=VALUE", value_parser = parsers::definition)]
    defines: Vec<(String, String)>,
    /// Print one JSON object at the end
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    search: SearchFlags,
}

impl GenerateCommand {
    pub fn run(mut self) -> CommandResult {
        let sampling = self.sampling()?;
        let vocabulary = Vocabulary::open(&self.folder)?;
        let prompts = self.encoded_prompts(&vocabulary)?;
        let mut rules = vocabulary.token_rules()?;
        rules.end_tokens.extend(self.stop_tokens(&vocabulary)?);
        let mut session = self.load(&prompts)?;

        let mut generation = Generation::new(&mut session, &prompts, sampling, self.seed, &rules);
        let mut printer = TextPrinter {
            vocabulary: &vocabulary,
            prompts: &prompts,
            shows_prompt: !self.chat,
            printed: String::new(),
        };
        let start = Instant::now();
        generation.prefill()?;
        let prefill = start.elapsed();
        for count in 1.. {
            if !self.json {
                printer.stream(0, &generation.tokens[0], false)?;
            }
            if count == self.tokens || generation.is_finished() {
                break;
            }
            generation.decode()?;
        }
        let decoding = start.elapsed() - prefill;

        let tokens = generation.tokens;
        let decoded = tokens.iter().map(Vec::len).sum::<usize>() - prompts.len();
        let rate = if decoded > 0 {
            decoded as f64 / decoding.as_secs_f64()
        } else {
            prompts.len() as f64 / prefill.as_secs_f64()
        };
        if self.json {
            let texts: Vec<String> =
                (0..prompts.len()).map(|row| printer.continuation(row, &tokens[row])).collect::<Result<_, _>>()?;
            let report =
                json!({ "texts": texts, "tokens": tokens, "tokens_per_s": rate, "prefill_s": prefill.as_secs_f64() });
            return answer(true, || report, String::new);
        }
        for (row, tokens) in tokens.iter().enumerate() {
            printer.stream(row, tokens, true)?;
        }
        let prompt_tokens: usize = prompts.iter().map(Vec::len).sum();
        remark(format_args!(
            "on {}: {prompt_tokens} tokens of prompt in {prefill:.1?}, then {rate:.1} tokens per second",
            session.hardware()
        ));
        Ok(())
    }

    fn sampling(&self) -> CommandResult<Sampling> {
        let temperature = self.temperature.unwrap_or(0.0);
        let top_p = self.top_p.unwrap_or(1.0);
        if !(0.0..f64::INFINITY).contains(&temperature) {
            return usage(format!("--temperature is {temperature}, but must be finite and at least 0"));
        }
        if !(0.0..=1.0).contains(&top_p) {
            return usage(format!("--top-p is {top_p}, but must be from 0 to 1"));
        }
        Ok(Sampling { temperature, top_k: self.top_k.map(|count| count as usize), top_p })
    }

    fn encoded_prompts(&self, vocabulary: &Vocabulary) -> CommandResult<Vec<Vec<u32>>> {
        let mut prompts = Vec::new();
        for (number, prompt) in (1..).zip(&self.prompts) {
            let text = if self.chat { &vocabulary.chat_prompt(self.system.as_deref(), prompt)? } else { prompt };
            let tokens = vocabulary.encode(text, !self.chat)?;
            if tokens.is_empty() {
                return usage(format!("prompt {number} has no tokens"));
            }
            prompts.push(tokens);
        }
        Ok(prompts)
    }

    fn stop_tokens(&self, vocabulary: &Vocabulary) -> CommandResult<Vec<u32>> {
        let mut ends = Vec::new();
        for stop in &self.stop {
            match vocabulary.encode(stop, false)?[..] {
                [token] => ends.push(token),
                ref tokens => return usage(format!("--stop {stop:?} is {} tokens, but must be one", tokens.len())),
            }
        }
        Ok(ends)
    }

    fn load(&mut self, prompts: &[Vec<u32>]) -> CommandResult<Session> {
        let mut defines = Vec::new();
        for (name, needed) in constants(prompts, self.tokens as usize) {
            match self.defines.iter().rfind(|(given, _)| given == name) {
                None => defines.push((name.to_string(), needed.to_string())),
                Some((_, given)) if name == "CONTEXT" && given.parse().is_ok_and(|given: usize| given >= needed) => {}
                Some((_, given)) if name == "CONTEXT" => {
                    return usage(format!(
                        "the longest prompt and its new tokens need a cache of {needed}, but CONTEXT is {given}"
                    ));
                }
                Some(_) => return usage(format!("-D {name}: the prompts decide it")),
            }
        }
        defines.extend(self.defines.iter().cloned());
        let folder = self.family.as_ref().map(|_| self.folder.clone());
        let options = ModelOptions { defines, entries: ENTRIES.map(Into::into).into(), folder, ..Default::default() };
        let model = Model::open(self.family.as_ref().unwrap_or(&self.folder), &options)?;
        let weights = model.weights().ok_or_else(|| Error::Folder {
            path: self.folder.clone(),
            cause: "it has no safetensors weights".into(),
        })?;
        self.search.expect_calls("decode", self.tokens.into());
        let plan = self.search.plan(&model)?.compile()?;
        let mut session = Session::load(plan, &weights, &Default::default())?;
        session.take_notes().iter().for_each(remark);
        Ok(session)
    }
}

/// Prints one text after another, each as far as it is known.
struct TextPrinter<'a> {
    vocabulary: &'a Vocabulary,
    prompts: &'a [Vec<u32>],
    shows_prompt: bool,
    /// Of the present text.
    printed: String,
}

impl TextPrinter<'_> {
    fn decode(&self, tokens: &[u32]) -> Result<String, Error> {
        self.vocabulary.tokenizer.decode(tokens, true).map_err(|error| self.vocabulary.fault("tokenizer.json", error))
    }

    /// How a token is spelt may depend on those before it, so it is decoded with them.
    fn continuation(&self, row: usize, tokens: &[u32]) -> Result<String, Error> {
        let whole = self.decode(&[&self.prompts[row], tokens].concat())?;
        match whole.strip_prefix(&self.decode(&self.prompts[row])?) {
            Some(rest) => Ok(rest.into()),
            None => self.decode(tokens),
        }
    }

    fn stream(&mut self, row: usize, tokens: &[u32], is_complete: bool) -> CommandResult {
        let prompt = if self.shows_prompt { self.decode(&self.prompts[row])? } else { String::new() };
        let text = prompt + &self.continuation(row, tokens)?;
        // The last token may be only part of a character.
        let known = if is_complete { &text } else { text.trim_end_matches(char::REPLACEMENT_CHARACTER) };
        let shared = known.chars().zip(self.printed.chars()).take_while(|(new, old)| new == old).count();
        let mut fresh: String = known.chars().skip(shared).collect();
        if std::io::stdout().is_terminal() {
            fresh.retain(|character| !character.is_control() || character == '\n' || character == '\t');
        }
        self.printed = if is_complete { String::new() } else { known.into() };
        print(&if is_complete { fresh + "\n" } else { fresh })
    }
}
