//! The built-in families against transformers, on the folders of `tests/cases/families` or of `TG_FAMILIES`.

use crate::folder::{Folder, numbers};
use crate::harness::{defined, file, json, plan, spread};
use serde_json::{Value, json};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use tg::runtime::{Note, Options, Role, Session, TensorFiles};
use tg::{Model, ModelOptions, SearchOptions, Topology};

/// Those of `make.py`.
const SIZES: &str = "B=3 S=12 LR=0.05";
const PROMPTS: [&str; 3] = ["t3 t14 t15 t9 t26", "t7", "t2 t30 t8 t8 t19 t40 t1 t22"];

fn cases(family: &str) -> Vec<PathBuf> {
    let all = std::env::var_os("TG_FAMILIES").map_or_else(|| file("tests/cases/families"), PathBuf::from);
    let folders = all.read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    let is_of_family = |path: &PathBuf| path.file_name().unwrap().to_str().unwrap().split('-').next() == Some(family);
    let cases: Vec<PathBuf> = folders.filter(is_of_family).collect();
    assert!(!cases.is_empty());
    cases
}

fn session(folder: &Path, entry: &str, devices: usize) -> Session {
    let model = Model::open(folder, &ModelOptions { entries: vec![entry.into()], ..defined(SIZES) }).unwrap();
    let compiled = plan(&model, &format!("cpu:{devices}"), &spread()).compile().unwrap();
    assert_eq!(compiled.ranks.len(), devices);
    let mut session = Session::load(compiled, &model.weights().unwrap(), &Options::default()).unwrap();
    let notes = session.take_notes();
    assert!(notes.iter().all(|note| matches!(note, Note::Converted { .. })), "{notes:?}");
    session
}

fn generate(folder: &Path, prompts: &[&str], flags: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tg"));
    command.arg("generate").arg(folder).args(prompts).args(flags.split_whitespace()).output().unwrap()
}

fn assert_close(found: &[f64], expected: &[f64], tolerance: f64, what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    for (found, expected) in found.iter().zip(expected) {
        assert!((found - expected).abs() <= tolerance, "{what}: {found} is not {expected}");
    }
}

fn check(family: &str) {
    for folder in cases(family) {
        let expected = TensorFiles::open([folder.with_extension("safetensors")]).unwrap();
        let values = |name| numbers(&expected.as_stored(Role::Inputs, name).unwrap());
        for devices in [1, 3] {
            let what = format!("{} on {devices}", folder.display());
            let logits = session(&folder, "forward", devices).call("forward", &expected).unwrap();
            assert_close(&numbers(&logits[0].1), &values("logits"), 2e-4, &format!("the logits of {what}"));

            let mut training = session(&folder, "train", devices);
            let losses: Vec<f64> =
                (0..5).map(|_| numbers(&training.call("train", &expected).unwrap()[0].1)[0]).collect();
            assert_close(&losses, &values("losses"), 2e-4, &format!("the losses of {what}"));

            let report = json(generate(&folder, &PROMPTS, &format!("-n 10 --json --spread -t cpu:{devices}")));
            let tokens: Vec<Vec<f64>> = serde_json::from_value(report["tokens"].clone()).unwrap();
            assert_eq!(tokens.concat(), values("tokens"), "the tokens of {what}");
        }
    }
}

macro_rules! families {
    ($($family:ident),*) => {
        $(#[test]
        fn $family() {
            check(stringify!($family));
        })*
    };
}

families!(gpt2, llama, mistral, qwen2, qwen3, mixtral, qwen3_moe, gemma3_text, gpt_oss, deepseek_v3);

#[test]
fn the_balance_loss_of_the_whole_batch_holds_under_micro_batches() {
    let cases = [
        ("mixtral-shards", 1, "micro_batch=1"),
        ("qwen3_moe-fused", 3, "pp=3,micro_batch=1,recompute=full"),
        ("qwen3_moe-fused", 2, "pp=2,interleave=2,micro_batch=1"),
        ("gpt_oss", 4, "cp=2,ep=2,pp=2,micro_batch=1"),
    ];
    for (case, devices, strategy) in cases {
        let folder = file(&format!("tests/cases/families/{case}"));
        let expected = TensorFiles::open([folder.with_extension("safetensors")]).unwrap();
        let model = Model::open(&folder, &ModelOptions { entries: vec!["train".into()], ..defined(SIZES) }).unwrap();
        let options = SearchOptions { strategy: strategy.parse().unwrap(), ..Default::default() };
        let planned = plan(&model, &format!("cpu:{devices}"), &options);
        assert!(planned.strategy().to_string().contains("micro_batch=1,schedule=gpipe"), "{planned}");
        let mut training =
            Session::load(planned.compile().unwrap(), &model.weights().unwrap(), &Options::default()).unwrap();
        let losses: Vec<f64> = (0..5).map(|_| numbers(&training.call("train", &expected).unwrap()[0].1)[0]).collect();
        assert_close(&losses, &numbers(&expected.as_stored(Role::Inputs, "losses").unwrap()), 2e-4, strategy);

        let options = SearchOptions { strategy: format!("{strategy},schedule=1f1b").parse().unwrap(), ..options };
        let topology = Topology::preset(&format!("cpu:{devices}")).unwrap();
        assert!(model.plan(&topology, &options).err().unwrap().to_string().contains("gpipe does"));
    }
}

/// A copy of a fixture, with these changes to its config.
fn copy_of(case: &str, changes: Value) -> Folder {
    let folder = Folder::with_model("");
    for entry in file(&format!("tests/cases/families/{case}")).read_dir().unwrap() {
        let path = entry.unwrap().path();
        folder.write(path.file_name().unwrap().to_str().unwrap(), std::fs::read(&path).unwrap());
    }
    let mut config: Value = serde_json::from_slice(&folder.read("config.json")).unwrap();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    folder.write("config.json", config.to_string());
    folder
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    let cases = [
        ("qwen3", json!({ "model_type": "mamba" }), "\"mamba\" is unknown"),
        ("qwen3", json!({ "rope_scaling": { "type": "mrope" } }), "the rope_type \"mrope\""),
        ("qwen3", json!({ "hidden_act": "mish" }), "\"mish\" is not supported"),
        ("qwen3", json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor"),
        (
            "qwen3",
            json!({ "layer_types": ["full_attention", "linear_attention"] }),
            "\"linear_attention\" in layer_types",
        ),
        ("qwen3", json!({ "quantization_config": { "quant_method": "awq" } }), "quantization_config"),
        ("gemma3_text-old", json!({ "use_bidirectional_attention": true }), "use_bidirectional_attention"),
        ("deepseek_v3", json!({ "scoring_func": "softmax" }), "scoring_func"),
        ("gpt2", json!({ "n_layer": "2" }), "n_layer is \"2\" in config.json"),
        ("llama-old-bf16", json!({ "is_causal": false }), "is_causal"),
        ("llama-old-bf16", json!({ "layer_types": ["linear_attention"] }), "\"linear_attention\" in layer_types"),
        ("mixtral-shards", json!({ "num_experts_per_tok": 9 }), "num_experts_per_tok is 9"),
        ("deepseek_v3", json!({ "n_group": 7 }), "n_group is 7"),
        ("gpt2", json!({ "add_cross_attention": true }), "add_cross_attention"),
    ];
    for (case, changes, cause) in cases {
        copy_of(case, changes).refuse("check .", 1, cause);
    }
}

#[test]
fn what_is_missing_is_named_but_does_not_stop_planning() {
    let folder = copy_of("mixtral-shards", json!({ "num_local_experts": 4 }));
    folder.refuse("generate . t1", 1, "block_sparse_moe.experts.3.w1.weight");
    let shard = folder.contents().into_keys().find(|name| name.to_str().unwrap().contains("00002-of")).unwrap();
    std::fs::remove_file(folder.path().join(&shard)).unwrap();
    folder.refuse("generate . t1", 1, shard.file_name().unwrap().to_str().unwrap());
    for model in [".", "config.json"] {
        folder.succeed(&format!("plan {model} --entry forward -D S=8"));
    }
}

#[test]
fn settings_that_transformers_reads_as_nothing_change_nothing() {
    let cases = [
        ("mistral", json!({ "rope_scaling": {}, "attention_dropout": null, "is_causal": null })),
        ("deepseek_v3", json!({ "attention_bias": null })),
        ("gemma3_text-old", json!({ "original_max_position_embeddings": 3 })),
        // Its weights are f32.
        ("mistral", json!({ "dtype": "bfloat16" })),
        // The checkpoint has a head of its own.
        ("gpt2", json!({ "tie_word_embeddings": true })),
        ("qwen3", json!({ "tie_word_embeddings": true })),
    ];
    for (case, changes) in cases {
        let expected = TensorFiles::open([file(&format!("tests/cases/families/{case}.safetensors"))]).unwrap();
        let logits = session(copy_of(case, changes).path(), "forward", 1).call("forward", &expected).unwrap();
        assert_close(
            &numbers(&logits[0].1),
            &numbers(&expected.as_stored(Role::Inputs, "logits").unwrap()),
            2e-4,
            case,
        );
    }
}

#[test]
fn a_prompt_that_the_cache_cannot_hold_is_refused() {
    let folder = copy_of("gpt2", json!({}));
    folder.refuse("generate . t1 -n 30", 1, "the model has 20 positions");
    folder.refuse("generate . t1 -n 9 -D CONTEXT=8", 2, "need a cache of 9");
    folder.refuse("check . -D S=9 -D CONTEXT=8", 1, "longer than the cache");
}

#[test]
fn a_text_streams_and_ends_at_a_stop_token() {
    let folder = copy_of("qwen3", json!({}));
    let whole = json(generate(folder.path(), &PROMPTS[..1], "-n 10 --json"));
    let words: Vec<&str> = whole["texts"][0].as_str().unwrap().split_whitespace().collect();
    let until = words.iter().position(|word| *word != words[0]).unwrap();
    let expected = format!("{} {}\n", PROMPTS[0], words[..=until].join(" "));
    let printed = |flags: &str| String::from_utf8(generate(folder.path(), &PROMPTS[..1], flags).stdout).unwrap();
    assert_eq!(printed(&format!("--stop {}", words[until])), expected);
    folder.write("generation_config.json", json!({ "eos_token_id": [whole["tokens"][0][until]] }).to_string());
    assert_eq!(printed(""), expected);
}

#[test]
fn the_rules_of_a_generation_config_give_the_tokens_of_transformers() {
    let folder = copy_of("qwen3", json!({}));
    let cases = [
        (json!({ "repetition_penalty": 1.8 }), json!([7, 36, 26, 19, 11, 36, 39, 26])),
        (json!({ "no_repeat_ngram_size": 1 }), json!([7, 36, 25, 34, 27, 13, 11, 19])),
        (json!({ "no_repeat_ngram_size": 2 }), json!([26, 9, 7, 9, 36, 26, 7, 36])),
        (json!({ "suppress_tokens": [26], "begin_suppress_tokens": [26] }), json!([9, 7, 9, 7, 7, 7, 9, 7])),
        (json!({ "eos_token_id": 26, "min_new_tokens": 3 }), json!([9, 7, 9, 26])),
    ];
    for (settings, expected) in cases {
        folder.write("generation_config.json", settings.to_string());
        assert_eq!(json(generate(folder.path(), &PROMPTS[..1], "-n 8 --json"))["tokens"][0], expected, "{settings}");
    }
    folder.write("generation_config.json", json!({ "num_beams": 4 }).to_string());
    folder.refuse("generate . t1", 1, "num_beams is 4");
}

#[test]
fn a_chat_is_its_template_filled_in() {
    let folder = copy_of("qwen3", json!({}));
    let template = "{{ bos_token }}{% for turn in messages %} {{ turn.content.strip() }}{% endfor %}\
                    {% if add_generation_prompt %}{%- generation %} {{ sep_token }}{% endgeneration %}{% endif %}";
    folder.write(
        "tokenizer_config.json",
        json!({ "bos_token": { "content": "t3" }, "chat_template": template }).to_string(),
    );
    folder.write("special_tokens_map.json", json!({ "sep_token": "t26" }).to_string());
    let tokens = |prompt, flags| json(generate(folder.path(), &[prompt], flags))["tokens"].clone();
    assert_eq!(tokens("t15 t9", "--json --chat --system t14"), tokens(PROMPTS[0], "--json"));
}

#[test]
fn a_printed_family_can_be_edited() {
    let folder = copy_of("mistral", json!({}));
    folder.write("mine.tg", folder.succeed("families mistral") + "fn finish(h) { 0 * h }");
    assert!(folder.succeed("generate . t7 -n 2 --family mine.tg").contains("t7 t0 t0"));
    folder.write("wrong.tg", "import \"lama\";");
    folder.refuse("check wrong.tg", 1, "llama");
}
