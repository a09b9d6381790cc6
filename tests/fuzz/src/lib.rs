//! What must hold of each reader, whatever its bytes: it refuses them, or gives something that the next pass can take.
//! `scripts/fuzz` runs these under libFuzzer.

use sha2::{Digest, Sha256};
use tg::{Model, SearchOptions, Topology};
use tg_ir::module::Module;
use tg_ir::plan::{FORMAT_VERSION, Plan};

/// Only modules of this many values are planned, which keeps the fuzzer quick.
const MAX_PLANNED_VALUES: usize = 12;
const HEADER_BYTES: usize = 52;

fn check(module: &Module) {
    module.verify().expect("what is read is valid");
    let printed = tg_ir::text::print(module);
    tg_ir::text::parse("printed", &printed).unwrap_or_else(|error| panic!("{error}\n{printed}"));
}

fn check_and_plan(module: &Module) {
    check(module);
    let simplified = tg_passes::simplify::simplify(module);
    simplified.verify().expect("simplifying keeps it valid");
    if simplified.entries.iter().map(|entry| entry.graph.len()).sum::<usize>() <= MAX_PLANNED_VALUES {
        let topology = Topology::preset("dgx-a100:2").unwrap();
        let options = SearchOptions { spread: true, ..Default::default() };
        if let Ok(found) = tg_passes::search::partition(&simplified, &topology, &options, &mut |_| {}) {
            found.best.plan.verify().expect("the plan is valid");
        }
    }
}

fn without_whitespace(text: &str) -> String {
    text.replace(|c: char| c.is_whitespace() || c == '\u{feff}', "")
}

pub fn source(bytes: &[u8]) {
    let Ok(text) = str::from_utf8(bytes) else { return };
    let compiled = tg_frontend::compile("a.tg", text, &Default::default());
    if let Ok(formatted) = tg_frontend::format("a.tg", text) {
        assert_eq!(tg_frontend::format("a.tg", &formatted).unwrap(), formatted);
        assert_eq!(without_whitespace(text), without_whitespace(&formatted));
    }
    match compiled {
        Ok(module) => check_and_plan(&module),
        Err(diagnostics) => assert!(!diagnostics.render().is_empty()),
    }
}

/// Text IR and locks, which share a tokenizer.
pub fn text(bytes: &[u8]) {
    let Ok(text) = str::from_utf8(bytes) else { return };
    if let Ok(lock) = tg_ir::text::lock::parse("a.lock", text) {
        tg_ir::text::lock::parse("printed", &tg_ir::text::lock::print(&lock)).unwrap();
    }
    if let Some(module) = tg_ir::text::parse("a.ir", text).ok().filter(|module| module.verify().is_ok()) {
        if module.mesh.is_some() { check(&module) } else { check_and_plan(&module) }
    }
}

pub fn topology(bytes: &[u8]) {
    for topology in [None, Some("a100")].map(|gpu| tg_topology::parse("a.toml", bytes, gpu)).into_iter().flatten() {
        let again = tg_topology::parse("a.toml", tg_topology::to_toml(&topology).as_bytes(), None).unwrap();
        assert_eq!(again.device_count(), topology.device_count());
        if topology.device_count() <= 4 {
            let model =
                Model::parse("a.tg", "entry main(x: f32[64, 64]) { output y = x @ x; }", &Default::default()).unwrap();
            match model.plan(&topology, &SearchOptions { spread: true, ..Default::default() }) {
                Ok(planned) => assert!(planned.outline().entries[0].predicted.0.is_finite(), "{planned}"),
                Err(error) => assert!(!matches!(error, tg::Error::Internal { .. }), "{error}"),
            }
        }
    }
}

pub fn onnx(bytes: &[u8]) {
    let external = |_: &std::path::Path, _, _| Err("there is no such file".into());
    match tg_frontend::onnx::import("a.onnx", bytes.to_vec().into(), &Default::default(), &external) {
        Ok(imported) => check_and_plan(&imported.module),
        Err(error) => assert!(!error.to_string().is_empty()),
    }
}

/// The body of a plan's file, of any version. It gets a true header, since the checksum would otherwise refuse every change.
pub fn plan(body: &[u8]) {
    let length = (body.len() as u64).to_le_bytes();
    let checksum = Sha256::digest(body);
    for version in 1..=FORMAT_VERSION {
        let file = [&b"\x89TGP\r\n\x1a\n"[..], &version.to_le_bytes(), &length, &checksum, body].concat();
        match Plan::from_bytes(&file) {
            Ok(plan) => assert!(!plan.to_string().is_empty()),
            Err(error) => assert!(!error.to_string().contains("checksum")),
        }
    }
}

/// The bodies of some small plans with no code: for both targets, with exchanges, prepacked weights, attention and a pipeline. The last
/// is of version 1.
pub fn plans() -> Vec<Vec<u8>> {
    let layers = "param a: bf16[64, 96]; param b: bf16[96, 64];";
    let forward = "entry main(x: bf16[1, 2, 64, 64]) { output y = softmax(attention(x, x, x, causal: true) @ a) @ b; }";
    let train =
        "entry main(x: bf16[8, 64]) { let g = grad(sum(tanh(x @ a) @ b), [a, b]); a = a - g[0]; b = b - g[1]; }";
    let cases = [
        (forward, "cpu:1", ""),
        (forward, "cpu:3", ""),
        (forward, "dgx-h100:2", ""),
        (train, "dgx-a100:4", "dp=2,pp=2,micro_batch=2"),
    ];
    let mut bodies = Vec::new();
    for (entry, preset, strategy) in cases {
        let model = Model::parse("a.tg", &[layers, entry].concat(), &Default::default()).unwrap();
        let options = SearchOptions { spread: true, strategy: strategy.parse().unwrap(), ..Default::default() };
        let planned = model.plan(&Topology::preset(preset).unwrap(), &options).unwrap();
        bodies.push(planned.outline().to_bytes().split_off(HEADER_BYTES));
    }
    bodies.push(include_bytes!("../../compat/x86_64.tgp")[HEADER_BYTES..].to_vec());
    bodies
}

#[cfg(test)]
mod tests {
    /// The other readers have such tests beside them.
    #[test]
    fn mangled_plans_are_refused_or_sound() {
        let mut random = fastrand::Rng::with_seed(0);
        for body in super::plans().iter().cycle().take(20_000) {
            let mut body = body.clone();
            let at = random.usize(..body.len());
            match random.u8(..3) {
                0 => body[at] = random.u8(..8),
                1 => body[at] ^= 1 << random.u8(..8),
                _ => drop(body.splice(at..at, vec![0xff; random.usize(1..10)])),
            }
            super::plan(&body);
        }
    }
}
