//! What the arrange pass does to kernels and weights, and what a CPU does with its caller's memory.

use crate::gpus::{check, on_virtual_gpu};
use crate::harness::{example_with, failure, plan, source, spread, stdout, tg, verify};
use tg::runtime::{Options, Plan, Random, Session};
use tg::{Model, Planned};
use tg_ir::kernel::NestKind::{self, Attention, Matmul, Pointwise, Reduction};
use tg_ir::plan::{CodeImage, InstructionKind, Kernel};

fn launches(plan: &Plan) -> Vec<&Kernel> {
    let actions = plan.programs[0].procedures[0].instructions.iter().map(|instruction| &instruction.kind);
    let kernel = |action: &InstructionKind| match action {
        InstructionKind::Launch { kernel, .. } => Some(&plan.kernels[kernel.index()]),
        _ => None,
    };
    actions.filter_map(kernel).collect()
}

fn forms(plan: &Plan) -> Vec<NestKind> {
    launches(plan).iter().map(|kernel| kernel.nest.kind()).collect()
}

fn in_panels(planned: &Planned) -> Vec<&str> {
    let plan = planned.outline();
    plan.programs[0].prepacked.keys().map(|id| plan.storage[id.index()].port.name.as_str()).collect()
}

/// `verify` compares the params too, as they are fetched from the panels.
#[test]
fn only_weights_that_are_just_multiplied_or_looked_up_are_in_panels() {
    for dtype in ["f32", "bf16"] {
        let model = source(&format!(
            "param plain: {dtype}[70, 380]; param tied: {dtype}[573, 70]; param batch: {dtype}[2, 70, 192];
            param summed: {dtype}[70, 192]; param written: {dtype}[70, 192]; param both_ways: {dtype}[192, 192];
            entry main(ids: i32[21], last: i32[1]) {{
                let x = take(tied, ids, axis: 0);
                output a = x @ plain;
                output b = x @ transpose(tied, [1, 0]);
                output c = reshape(x[:20], [2, 10, 70]) @ batch;
                output d = x @ summed + sum(summed, axis: 0);
                output e = x @ written @ both_ways @ transpose(both_ways, [1, 0]);
            }}
            entry step(x: {dtype}[1, 70]) {{ output y = x @ plain; written = written * 0.5; }}"
        ));
        let planned = plan(&model, "cpu:1", &Default::default());
        let mut names = in_panels(&planned);
        names.sort_unstable();
        assert_eq!(names, ["batch", "plain", "tied"]);
        verify(&model, &planned);
        verify(&model, &plan(&model, "cpu:3", &spread()));
    }
}

#[test]
fn a_stack_of_convolutions_is_right_with_its_channels_last() {
    let model = source(
        "param a: f32[48, 3, 3, 3]; param b: f32[32, 48, 3, 3]; param c: f32[48, 32, 1, 1]; param d: f32[48, 1, 3, 3];
        entry main(x: f32[2, 3, 15, 13]) {
            let h = relu(conv(x, a, pad: [1, 1]));
            let h = h + conv(relu(conv(h, b, pad: [1, 1])), c);
            output y = max_pool(conv(h, d, pad: [1, 1], stride: [2, 2], groups: 48), size: [2, 2], stride: [2, 2]);
        }",
    );
    let planned = plan(&model, "cpu:1", &spread());
    assert!(launches(planned.outline())[1].config.to_string().contains("rows in place"), "{}", planned.outline());
    verify(&model, &planned);
    verify(&model, &plan(&model, "cpu:4", &spread()));
}

#[test]
fn a_callers_inputs_are_not_written_and_its_outputs_outlive_other_calls() {
    let model = source(
        "state last: f32[128, 128];
        entry main(x: f32[128, 128]) {
            let y = tanh(x) + 1;
            output y = y; output twice = y; output same = x; output before = last; output z = y @ y;
            last = y;
        }",
    );
    let planned = plan(&model, "cpu:1", &spread());
    verify(&model, &planned);
    let mut session = Session::load(planned.compile().unwrap(), &Random::weights(1), &Options::default()).unwrap();
    let [mut first, mut second] = [1, 2].map(|seed| session.prepare("main", &Random::inputs(seed)).unwrap());
    let input = first.input_mut("x").unwrap().to_vec();
    session.run(&mut first).unwrap();
    let outputs = first.outputs().to_vec();
    session.run(&mut second).unwrap();
    assert!(first.input_mut("x").unwrap() == input && first.outputs() == outputs && outputs[2].1.bytes == input);
    assert!(second.outputs()[3].1 == outputs[0].1 && second.outputs()[0].1 != outputs[0].1);
}

#[test]
fn tiles_that_a_mask_hides_change_nothing() {
    // Whole tiles are hidden at the start, in the middle and at the end, and the first rows see no key at all.
    let model = source(
        "entry main(q: f32[1, 2, 150, 16], k: f32[1, 2, 700, 16], v: f32[1, 2, 700, 16]) {
            let (row, key) = (reshape(iota(150), [150, 1]), iota(700));
            let keep = (row >= 70) & (key >= 130) & ((key < 200) | (key > 470)) & (key < 4 * row);
            
            output masked = attention(q, k, v, mask: keep);
            output biased = softmax(einsum(\"bhqd,bhkd->bhqk\", q, k) + where(keep, 0.0, -1e30) * 3) @ v;
            output replaced = softmax(where(keep, einsum(\"bhqd,bhkd->bhqk\", q, v), -3.4e38)) @ k;
        }",
    );
    let planned = plan(&model, "cpu:1", &spread());
    assert_eq!(forms(planned.outline()).iter().filter(|&&form| form == Attention).count(), 3);
    verify(&model, &planned);
}

fn on_gpu(model: &Model, preset: &str) -> Plan {
    let plan = plan(model, &format!("{preset}:1"), &spread()).compile().unwrap();
    check(model, &plan, Random::weights(1), Options::default());
    plan
}

#[test]
fn long_sums_with_few_results_are_split() {
    let total = source("entry main(x: f32[512, 1024]) { output y = sqrt(sum(x * x)); }");
    let topology = tg::Topology::preset("cpu:1").unwrap().map_devices(|device| {
        if let tg_topology::Processor::Cpu { threads, .. } = &mut device.processor {
            *threads = 4;
        }
    });
    let planned = total.plan(&topology, &spread()).unwrap();
    assert_eq!(forms(planned.outline()), [Reduction, Reduction]);
    verify(&total, &planned);

    on_virtual_gpu(80, || {
        let decoding = |offset: i32| {
            format!(
                "entry main(q: bf16[1, 4, 1, 64], k: bf16[1, 2, 1024, 64], v: bf16[1, 2, 1024, 64], shift: i32[]) {{
                    output y = attention(q, k, v, causal: true, offset: {offset} + shift);
                }}"
            )
        };
        let cases = [
            ("entry main(x: f32[3, 65536]) { output y = max(x, axis: 1) + 1; }".into(), Reduction),
            ("entry main(a: bf16[17, 1024], b: bf16[1024, 24]) { output y = relu(a @ b); }".into(), Matmul),
            // Some parts see no key, and then none does.
            (decoding(600), Attention),
            (decoding(-20), Attention),
        ];
        for (program, form) in cases {
            assert!(forms(&on_gpu(&source(&program), "dgx-a100")).ends_with(&[form, Reduction]), "{program}");
        }
    });
}

#[test]
fn independent_launches_of_one_kernel_are_joined_and_others_are_not() {
    on_virtual_gpu(90, || {
        let copies = |body: &str| {
            let ports = "x: bf16[72, 64], a: bf16[64, 64], b: bf16[64, 64]";
            let plan = on_gpu(&source(&format!("entry main({ports}) {{ {body} }}")), "dgx-h100");
            launches(&plan).iter().map(|kernel| kernel.nest.copies).collect::<Vec<_>>()
        };
        assert_eq!(copies("output k = tanh(x @ a); output v = tanh(x @ b);"), [2]);
        assert_eq!(copies("output y = tanh(tanh(x @ a) @ b);"), [1, 1]);
    });
}

#[test]
fn a_convolution_runs_on_tensor_cores() {
    on_virtual_gpu(80, || {
        let model = source(
            "param a: bf16[32, 3, 1, 1]; param b: bf16[24, 32, 3, 3];
            entry main(x: bf16[2, 3, 13, 13]) { output y = conv(relu(conv(x, a)), b, pad: [1, 1]); }",
        );
        let plan = on_gpu(&model, "dgx-a100");
        assert_eq!(forms(&plan), [Matmul, Pointwise, Matmul]);
        assert!(launches(&plan)[2].config.to_string().starts_with("pipelined matmul, tensor cores"), "{plan}");
    });
}

#[test]
fn a_layer_of_llama_is_at_most_ten_kernels() {
    for preset in ["dgx-a100:1", "dgx-h100:1"] {
        let [two, three] = [2, 3].map(|layers| {
            let sizes = format!("B=1 S=4096 LAYERS={layers} D=4096 HEADS=32 KV_HEADS=8 FFN=14336 T=bf16");
            launches(plan(&example_with("llama", &sizes, &["forward"]), preset, &spread()).outline()).len()
        });
        assert!((1..=10).contains(&(three - two)), "{} on {preset}", three - two);
    }
}

#[test]
fn code_for_another_cpu_is_made_and_refused() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("m.tg"), "entry main(x: f32[40, 40]) { output y = tanh(x @ x); }").unwrap();
    for (set, architecture, feature) in
        [("avx2", "x86_64", "fma"), ("avx512", "x86_64", "avx512f"), ("neon", "aarch64", "neon")]
    {
        stdout(tg(folder.path(), &format!("compile m.tg --cpu {set} -o m.tgp")));
        let plan = tg::runtime::read_plan(&folder.path().join("m.tgp")).unwrap();
        let CodeImage::Cpu { architecture: named, features, .. } = &plan.code[0].image else { panic!("not for a CPU") };
        assert!(named == architecture && features.iter().any(|own| own == feature), "{named} {features:?}");
        assert_eq!(features.iter().any(|own| own == "avx512f"), set == "avx512");
        if architecture != std::env::consts::ARCH {
            assert!(failure(tg(folder.path(), "run m.tgp --random"), 1).contains(architecture));
        }
    }
}

#[test]
fn joined_products_are_read_in_the_order_that_they_are_written_in() {
    let model = source(
        "param w: f32[32, 48];
         entry main(a: f32[2, 48, 4], b: f32[2, 48, 4], c: f32[2, 4, 3]) {
             output y = einsum(\"bcs,nc->bsn\", concat([a @ c, b @ c], axis: 2), w);
         }",
    );
    verify(&model, &plan(&model, "cpu:1", &Default::default()));
}
