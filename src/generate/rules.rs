//! The settings of a folder that change which token comes next, even without sampling. They mean what they do in transformers.

use serde::Deserialize;
use serde_json::Value;
use std::collections::BTreeSet;

/// Those that are not supported, each with the number at which it does nothing.
const UNSUPPORTED: [(&str, Option<f64>); 12] = [
    ("bad_words_ids", None),
    ("encoder_no_repeat_ngram_size", Some(0.0)),
    ("encoder_repetition_penalty", Some(1.0)),
    ("exponential_decay_length_penalty", None),
    ("forced_bos_token_id", None),
    ("forced_eos_token_id", None),
    ("guidance_scale", Some(1.0)),
    ("num_beams", Some(1.0)),
    ("penalty_alpha", Some(0.0)),
    ("sequence_bias", None),
    ("stop_strings", None),
    ("watermarking_config", None),
];

#[derive(Debug, Default, Deserialize)]
pub struct TokenRules {
    repetition_penalty: Option<f64>,
    no_repeat_ngram_size: Option<usize>,
    suppress_tokens: Option<Vec<u32>>,
    begin_suppress_tokens: Option<Vec<u32>>,
    min_length: Option<usize>,
    min_new_tokens: Option<usize>,
    #[serde(skip)]
    pub end_tokens: Vec<u32>,
}

impl TokenRules {
    pub fn read(settings: &Value) -> Result<Self, String> {
        for (key, neutral) in UNSUPPORTED {
            let setting = &settings[key];
            if !setting.is_null() && (neutral.is_none() || setting.as_f64() != neutral) {
                return Err(format!("{key} is {setting}, which is not supported"));
            }
        }
        let mut rules = Self::deserialize(settings).map_err(|error| format!("a setting is wrong: {error}"))?;
        if rules.repetition_penalty.is_some_and(|penalty| penalty <= 0.0) {
            return Err("repetition_penalty must be positive".into());
        }
        let ends = &settings["eos_token_id"];
        for end in ends.as_array().map_or(std::slice::from_ref(ends), Vec::as_slice) {
            if !end.is_null() && !end.is_i64() {
                return Err(format!("eos_token_id is {ends}, but must be a number or a list of them"));
            }
            rules.end_tokens.extend(end.as_u64().and_then(|end| u32::try_from(end).ok()));
        }
        Ok(rules)
    }

    /// Changes the `scores` of the token after `prompt` and `new_tokens`.
    pub fn apply(&self, prompt: &[u32], new_tokens: &[u32], scores: &mut [f64]) {
        let text = [prompt, new_tokens].concat();
        if let Some(penalty) = self.repetition_penalty {
            for &token in BTreeSet::from_iter(&text) {
                if let Some(score) = scores.get_mut(token as usize) {
                    *score = if *score < 0.0 { *score * penalty } else { *score / penalty };
                }
            }
        }
        let mut banned: Vec<u32> = self.suppress_tokens.clone().unwrap_or_default();
        if let Some(size @ 1..) = self.no_repeat_ngram_size {
            let repeated = text.windows(size).filter(|ngram| text.ends_with(&ngram[..size - 1]));
            banned.extend(repeated.map(|ngram| ngram[size - 1]));
        }
        if new_tokens.is_empty() {
            banned.extend(self.begin_suppress_tokens.iter().flatten());
        }
        let least_length = self.min_new_tokens.map(|count| prompt.len().saturating_add(count)).or(self.min_length);
        if least_length.is_some_and(|least| text.len() < least) {
            banned.extend(&self.end_tokens);
        }
        for token in banned {
            if let Some(score) = scores.get_mut(token as usize) {
                *score = f64::NEG_INFINITY;
            }
        }
    }
}
