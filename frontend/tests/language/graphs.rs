//! What programs compile to: names, origins, pins and the nodes that later passes meet.

use crate::{compile, read, workspace};
use tg_frontend::{SourceOptions, apply_pin_flags};
use tg_ir::op::Op;
use tg_ir::text::print;

const PINNED: &str = "
const N = 2;
mesh { data: N, model: 2 * N }
struct Layer { w: f32[8, 8] on [?, model] from \"weight\", b: f32[8] }
param layers: [Layer; N] from \"net.h\";
state calls: i32[];
fn apply(x, layer) {
    x @ layer.w
        + layer.b
}
entry main(x: f32[4, 8] on [data, _]) {
    let h = relu(apply(x, layers[0]));
    output y = h + 1 on [(data, model), ?];
    output h = h;
}
entry count() { calls = calls + 1; }
";

#[test]
fn nodes_keep_the_names_lines_and_pins_of_the_source() {
    insta::assert_snapshot!(print(&compile(PINNED, "").unwrap()));
}

#[test]
fn builtins_lower_to_few_nodes() {
    let text = "
entry matmul(a: f32[5, 2, 3], b: f32[3, 4]) { output y = a @ b; }
entry convolve(x: f32[1, 2, 9], w: f32[4, 2, 3]) { output y = conv(x, w, stride: [2], pad: [1]); }
entry patch(x: f32[2, 9], new: f32[2, 3], at: i32[]) { output y = update(x, new, at, axis: 1); }
entry random(seed: i32[]) { output y = uniform(seed, [4, 6]); }
entry attend(q: bf16[1, 4, 5, 8], k: bf16[1, 2, 5, 8]) { output y = attention(q, k, k, causal: true); }
";
    insta::assert_snapshot!(print(&compile(text, "").unwrap()));
}

#[test]
fn pins_from_outside_join_those_of_the_source() {
    let pinned = |mesh: Option<&str>, pins: &[&str]| {
        let mut module = compile(PINNED, "").unwrap();
        let pins: Vec<String> = pins.iter().map(ToString::to_string).collect();
        apply_pin_flags(&mut module, mesh, &pins).map(|()| print(&module))
    };
    let pins = ["net.*.weight=[data,?]", "*.1.? = [model]", "x=[data,_]", "y=[?,_]", "h=[_,data]"];
    let text = pinned(Some("data=2, model=4"), &pins).unwrap();
    let mut lines: Vec<String> =
        text.lines().filter(|line| line.contains(" on ") || line.contains("pin")).map(Into::into).collect();
    let wrong_pins =
        ["net.h.0.wieght=[_,_]", "*=[_,_]", "x=[_,data]", "y=[_,_]", "*.weight=[model,?]", "x=[dta,_]", "x=data", "x"];
    lines.extend(wrong_pins.map(|pin| pinned(None, &[pin]).unwrap_err().to_string()));
    lines.extend(
        ["data=8", "data", "a=0", "a=1,a=1", "_=1"].map(|mesh| pinned(Some(mesh), &[]).unwrap_err().to_string()),
    );
    insta::assert_snapshot!(lines.join("\n"));
}

#[test]
fn a_mesh_from_outside_serves_a_source_without_one() {
    let mut module = compile("entry main(x: f32[4]) { output y = -x; }", "").unwrap();
    let pins = ["x=[d]".to_string()];
    assert!(apply_pin_flags(&mut module, None, &pins).unwrap_err().to_string().contains("no mesh"));
    apply_pin_flags(&mut module, Some("d=2"), &pins).unwrap();
    assert!(print(&module).contains("mesh {d: 2} at 1:1\n\nentry main {\n  input x: f32[4] on [d]"));
}

#[test]
fn defines_replace_constants_of_every_kind() {
    let text = "const N = 1; const M = 7 / N; const T = f32; const NAME = \"a\"; const ON = false; const L = [1];
        const RATE = 0.5; param w: T[M, L[-1]] from NAME; entry main() { if ON { output y = w * (RATE / 2); } }";
    let printed = print(&compile(text, "N=5 N=2 M=N*3 T=bf16 NAME=b.0 ON=true L=[4,5] RATE=3").unwrap());
    assert!(printed.contains("param @b.0: bf16[6, 5]") && printed.contains("constant 1.5 "), "{printed}");
}

#[test]
fn only_selected_entries_are_checked() {
    let options = SourceOptions { entries: vec!["good".into()], ..SourceOptions::default() };
    let module = tg_frontend::compile("model.tg", "entry bad() { nonsense; } entry good() { output y = 1; }", &options);
    assert_eq!(module.unwrap().entries.len(), 1);
}

#[test]
fn files_as_editors_save_them_read_like_clean_ones() {
    let clean = compile(PINNED, "");
    assert!(clean.is_ok());
    for (old, new) in [("\n", "\r\n"), ("\n", "\r"), (" ", "\t"), (" ", "\u{a0}"), ("\n", " // größe 層\n")] {
        assert_eq!(compile(&format!("\u{feff}{}", PINNED.replace(old, new)), ""), clean);
    }
}

#[test]
fn examples_compile_in_both_widths() {
    for name in ["mlp", "gpt2", "llama", "moe", "resnet"] {
        let text = read(workspace(&format!("examples/{name}.tg")));
        for dtype in ["f32", "bf16"] {
            let entry = &compile(&text, &format!("T={dtype}")).unwrap().entries[0];
            assert_eq!(entry.graph[entry.outputs[0].1].ty.dtype.to_string(), dtype, "{name}");
        }
    }
}

#[test]
fn only_training_widens_the_weights_of_the_examples() {
    for name in ["gpt2", "llama", "moe"] {
        for (entry, expected) in [("forward", "bf16"), ("train", "f32")] {
            let text = read(workspace(&format!("examples/{name}.tg")));
            let module = crate::compile_entries(&text, "T=bf16 LAYERS=1", &[entry]).unwrap();
            let read = module.entries[0].graph.nodes().filter(|(_, node)| matches!(node.op, Op::Read(_)));
            let mut types: Vec<_> = read.map(|(_, node)| node.ty.dtype.to_string()).filter(|ty| ty != "i32").collect();
            types.dedup();
            assert_eq!(types, [expected], "{entry} of {name}");
        }
    }
    let misspelt = compile("const A = is_selected(\"trian\"); entry train() { output a = A; }", "").unwrap_err();
    assert!(misspelt.contains("there is no entry \"trian\""), "{misspelt}");
}

/// The counts of parameters are the published ones.
#[test]
fn examples_read_as_many_weights_as_their_models_have() {
    let llama_70b = "LAYERS=80 D=8192 HEADS=64 KV_HEADS=8 FFN=28672 VOCAB=128256 TIED=false S=8192 B=64";
    let cases = [("gpt2", "", 81_912_576), ("llama", "", 134_515_008), ("llama", llama_70b, 70_553_706_496)];
    for (name, defines, expected) in cases.into_iter().chain([("resnet", "", 25_557_032)]) {
        let text = read(workspace(&format!("examples/{name}.tg")));
        let module = crate::compile_entries(&text, defines, &["forward"]).unwrap();
        let weights = module.entries[0].graph.nodes().filter_map(|(_, node)| match node.op {
            Op::Read(stored) if !module.storage[stored.index()].name.contains("running_") => Some(node.ty.elements()),
            _ => None,
        });
        assert_eq!(weights.sum::<u64>(), expected, "{name}");
    }
}
