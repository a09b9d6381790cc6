//! What the search chooses.

use crate::harness::{defined, example, file, kinds, most_sent, plan, source, spread, verify};
use tg::runtime::{Bytes, Plan};
use tg::{DeviceId, Model, ModelOptions, SearchOptions, Topology};

/// The shape of the first device's shard of a param, input or output.
fn shard(plan: &Plan, name: &str) -> Vec<u64> {
    let of_entries = plan.entries.iter().flat_map(|entry| entry.inputs.iter().chain(&entry.outputs));
    let port = plan.storage.iter().map(|stored| &stored.port).chain(of_entries).find(|port| port.name == name).unwrap();
    port.layout.shard(&port.ty.shape, &plan.mesh, 0).shape()
}

fn free(model: &Model, topology: &str) -> Plan {
    plan(model, topology, &SearchOptions::default()).outline().clone()
}

#[test]
fn a_large_batch_is_split_and_nothing_is_sent() {
    let plan = free(&example("mlp", "B=65536 D=512 LAYERS=4"), "dgx-h100");
    assert_eq!((shard(&plan, "x"), shard(&plan, "blocks.3.up")), (vec![8192, 512], vec![512, 2048]));
    assert_eq!(most_sent(&plan), 0);
}

#[test]
fn large_weights_are_split_by_columns_then_rows_with_one_reduction_a_block() {
    let plan = free(&example("mlp", "B=16 D=8192 LAYERS=4"), "dgx-h100");
    for block in 0..4 {
        assert_eq!(shard(&plan, &format!("blocks.{block}.up")), [8192, 4096]);
        assert_eq!(shard(&plan, &format!("blocks.{block}.down")), [4096, 8192]);
    }
    assert_eq!(kinds(&plan).iter().filter(|kind| kind.contains("reduce")).count(), 4);
}

#[test]
fn a_long_chain_of_like_layers_may_still_alternate() {
    let model = source(
        "struct Layer { w: f32[16384, 16384] } param layers: [Layer; 40];
         entry main(x: f32[8, 16384]) { let mut h = x; for layer in layers { h = relu(h @ layer.w); } output y = h; }",
    );
    let shards = [20, 21].map(|layer| shard(&free(&model, "dgx-h100:2"), &format!("layers.{layer}.w")));
    assert_ne!(shards[0], shards[1]);
}

#[test]
fn three_matmuls_of_one_gathered_value_pay_for_one_gather() {
    let program = |count: usize| {
        let outputs: String = (0..count).map(|at| format!("output y{at} = x @ w[{at}].m on [_, d];")).collect();
        source(&format!(
            "mesh {{ d: 8 }} struct W {{ m: f32[4096, 4096] on [_, d] }} param w: [W; 3];
             entry main(x: f32[1024, 4096] on [d, _]) {{ {outputs} }}"
        ))
    };
    let [one, three] = [1, 3].map(|count| free(&program(count), "dgx-h100"));
    assert_eq!(kinds(&three), ["all_gather"]);
    assert_eq!([most_sent(&one), most_sent(&three)], [7 * 128 * 4096 * 4; 2]);
}

#[test]
fn entries_agree_on_one_layout_for_a_param() {
    let model = source(
        "mesh { d: 4 } param w: f32[64, 48];
         entry rows(x: f32[8, 64] on [_, d]) { output y = x @ w; }
         entry tune(g: f32[64, 48] on [d, _]) { w = w - g; }",
    );
    let planned = plan(&model, "cpu:4", &spread());
    assert_eq!(shard(planned.outline(), "w"), [16, 48]);
    assert!(planned.outline().collectives.iter().all(|collective| collective.entry == 0));
    assert!(verify(&model, &planned) > 0);
}

#[test]
fn devices_stay_idle_when_that_is_faster_unless_told_otherwise() {
    let model = source("entry main(x: f32[1, 64], w: f32[64, 64]) { output y = softmax(tanh(x @ w) @ w, axis: 1); }");
    assert_eq!(free(&model, "dgx-h100").ranks.len(), 1);
    let devices = [0, 2, 5].map(DeviceId);
    let mut used = plan(&model, "dgx-h100", &SearchOptions { devices: Some(devices.into()), ..spread() })
        .outline()
        .mesh
        .devices
        .clone();
    used.sort();
    assert_eq!(used, devices);
}

#[test]
fn a_fused_projection_is_split_by_heads() {
    let plan = free(&example("gpt2", "S=16 D=8192 HEADS=64 LAYERS=2 T=bf16"), "dgx-h100");
    assert_eq!(shard(&plan, "transformer.h.1.attn.c_attn.weight"), [8192, 3 * 1024]);
    assert!(!kinds(&plan).iter().any(|kind| kind == "permute" || kind == "all_to_all"), "{:?}", kinds(&plan));
}

#[test]
fn devices_with_equal_extents_share_a_program() {
    let model = source(
        "mesh { d: 64 } entry main(x: f32[1000, 64] on [d, _]) { output y = x + uniform(1, [1000, 64]) on [d, _]; }",
    );
    assert_eq!(free(&model, "dgx-h100:64").programs.len(), 2);
}

#[test]
fn under_a_memory_limit_weights_are_stored_split_and_gathered_in_time() {
    let model = example("mlp", "B=16384 D=1024 LAYERS=48");
    let replicated = SearchOptions { strategy: "dp=8,zero=0".parse().unwrap(), ..Default::default() };
    let roomy = plan(&model, "dgx-h100", &replicated).outline().clone();
    let limit = Bytes(roomy.programs[0].arena.0 / 4);
    let tight = plan(&model, "dgx-h100", &SearchOptions { memory_limit: Some(limit), ..Default::default() });
    assert_eq!(most_sent(&roomy), 0);
    assert!(tight.outline().programs.iter().all(|program| program.arena <= limit));
    assert!(shard(tight.outline(), "blocks.7.up").iter().product::<u64>() < 1024 * 4096);
}

#[test]
fn a_model_that_cannot_fit_is_refused_with_its_largest_tensors() {
    let model =
        source("mesh { d: 2 }\nparam w: f32[4096, 4096] on [_, _];\nentry main(x: f32[8, 4096]) { output y = x @ w; }");
    let options = SearchOptions { memory_limit: Some(Bytes(40 << 20)), ..Default::default() };
    let message = model.plan(&Topology::preset("dgx-h100:2").unwrap(), &options).unwrap_err().to_string();
    assert!(message.contains("64.0 MiB  param \"w\": f32[4096, 4096] at test.tg:2, pinned"), "{message}");
}

#[test]
fn the_automatic_plan_is_never_predicted_slower_than_a_pinned_one() {
    let strategies: [(&str, &[&str]); 4] = [
        ("d=8", &["x=[d,_]", "*.up=[_,_]", "*.down=[_,_]"]),
        ("d=8", &["x=[_,_]", "*.up=[_,d]", "*.down=[d,_]"]),
        ("d=8", &["x=[d,_]", "*.up=[d,_]", "*.down=[d,_]"]),
        ("a=2,b=4", &["x=[a,_]", "*.up=[_,b]", "*.down=[b,_]"]),
    ];
    for sizes in ["B=8 D=256", "B=64 D=4096", "B=1024 D=2048 T=bf16", "B=4096 D=8192 T=bf16", "B=32768 D=512"] {
        let automatic = free(&example("mlp", sizes), "dgx-a100").entries[0].predicted;
        for (mesh, pins) in strategies {
            let options = ModelOptions {
                mesh: Some(mesh.into()),
                pins: pins.iter().map(ToString::to_string).collect(),
                ..defined(sizes)
            };
            let pinned =
                free(&Model::open(file("examples/mlp.tg"), &options).unwrap(), "dgx-a100").entries[0].predicted;
            assert!(automatic.0 <= pinned.0 * (1.0 + 1e-9), "{sizes}: {automatic} against {pinned} for {pins:?}");
        }
    }
}

#[test]
fn a_pin_gives_each_device_the_positions_that_the_language_promises() {
    let model = source("mesh { a: 2, b: 4 } entry main(x: f32[13, 6] on [(b, a), _]) { output y = x * 2 on [?, a]; }");
    // Thirteen cut by b is 4, 3, 3, 3, and a cuts each of those. Ranks count b fastest.
    let rows = [0..2, 4..6, 7..9, 10..12, 2..4, 6..7, 9..10, 12..13];
    for seed in 0..12 {
        let planned = plan(&model, "cpu:8", &SearchOptions { scramble: Some(seed), ..spread() });
        let (mesh, entry) = (&planned.outline().mesh, &planned.outline().entries[0]);
        for (rank, rows) in rows.iter().enumerate() {
            let [x, y] =
                [&entry.inputs[0], &entry.outputs[0]].map(|port| port.layout.shard(&port.ty.shape, mesh, rank).0);
            assert_eq!(
                [&x[0], &x[1], &y[1]].map(|set| set.as_interval().unwrap()),
                [rows.clone(), 0..6, rank as u64 / 4 * 3..rank as u64 / 4 * 3 + 3]
            );
        }
    }
}

#[test]
fn a_matmul_too_large_for_one_axis_is_split_along_two() {
    let model = source("entry main(a: f32[32768, 32768], b: f32[32768, 32768]) { output y = a @ b; }");
    // Any split along one axis leaves some 4 GiB matrix whole.
    let planned =
        plan(&model, "dgx-h100:16", &SearchOptions { memory_limit: Some(Bytes(5 << 29)), ..Default::default() });
    assert!(
        planned.outline().mesh.axes.len() > 1
            && planned.outline().programs.iter().all(|program| program.arena.0 <= 5 << 29)
    );
}

#[test]
fn experts_are_split_and_tokens_travel_by_all_to_all() {
    let plan = free(&example("moe", "B=64 S=512 D=2048 FFN=8192 EXPERTS=64"), "dgx-h100");
    assert_eq!((shard(&plan, "blocks.1.mixture.up"), shard(&plan, "ids")), (vec![8, 2048, 8192], vec![8, 512]));
    // There are two for each layer, which may go in chunks.
    assert!(kinds(&plan).len() >= 4 && kinds(&plan).iter().all(|kind| kind == "all_to_all"), "{:?}", kinds(&plan));
}

#[test]
fn the_entry_that_is_called_most_decides_the_layout() {
    let model = source(
        "mesh { d: 8 } param w: f32[8192, 8192];
         entry rows(x: f32[4096, 8192] on [_, d]) { output y = x @ w on [_, d]; }
         entry tune(g: f32[8192, 8192] on [d, _]) { w = w - g; }
         entry fix(g: f32[8192, 8192] on [_, d]) { w = w + g; }",
    );
    for (entry, expected) in [("tune", [1024, 8192]), ("fix", [8192, 1024])] {
        let planned =
            plan(&model, "dgx-h100", &SearchOptions { calls: vec![(entry.into(), 100)], ..Default::default() });
        assert_eq!(shard(planned.outline(), "w"), expected);
    }
}

#[test]
fn unlike_devices_share_by_whatever_binds_and_within_their_memory() {
    let share = |devices: &str, program: &str| {
        let text = format!("version = 1\n[[machines]]\ndevices = [{devices}]\n");
        let topology = tg_topology::parse("pair.toml", text.as_bytes(), None).unwrap();
        let plan = source(program).plan(&topology, &Default::default()).unwrap().outline().clone();
        let flops =
            |device| plan.flops(0, plan.mesh.devices.iter().position(|&own| own == DeviceId(device)).unwrap()).0;
        flops(0) / (flops(0) + flops(1))
    };
    // Their datasheets give 82.6 and 35.6 TFLOP/s, 1008 and 936 GB/s, and 24 GiB each.
    let pair = r#"{ kind = "rtx4090" }, { kind = "rtx3090" }"#;
    let product = |rows: u32, columns: u32| {
        format!("param w: f32[8192, {columns}]; entry main(x: f32[{rows}, 8192]) {{ output y = x @ w; }}")
    };
    assert!((share(pair, &product(16384, 16384)) - 82.6 / (82.6 + 35.6)).abs() < 0.02);
    assert!((share(pair, &product(1, 262144)) - 1008.0 / (1008.0 + 936.0)).abs() < 0.01);
    // Of 36 GiB of weights the faster card can hold less than two thirds.
    assert!((0.55..0.63).contains(&share(pair, &product(256, 36 * 32768))));
    assert!((share(r#"{ kind = "a10", weight = 3 }, { kind = "a10" }"#, &product(16384, 16384)) - 0.75).abs() < 0.01);
}
