//! Chunking in time: an intermediate that does not fit is never whole.

use crate::harness::{plan, source, verify};
use tg::runtime::Bytes;
use tg::{Model, Planned, SearchOptions};

fn loss(dtype: &str, tokens: u64, width: u64, vocabulary: u64, mesh: &str, pin: &str) -> Model {
    // The sum along the tokens keeps them from being micro-batches.
    source(&format!(
        "{mesh}
        param w: {dtype}[{vocabulary}, {width}] {pin};
        entry main(x: {dtype}[{tokens}, {width}], labels: i32[{tokens}]) {{
            let loss = cross_entropy(cast(cumsum(x, axis: 0) / 16 @ transpose(w), f32), labels);
            output loss = loss;
            output gradients = grad(loss, [x, w]);
        }}"
    ))
}

fn arena(planned: &Planned) -> u64 {
    planned.outline().programs.iter().map(|program| program.arena.0).max().unwrap()
}

/// A plan that has at most this share of the memory of the fastest, thanks to chunks.
fn squeezed(model: &Model, topology: &str, share: f64) -> Planned {
    let free = plan(model, topology, &SearchOptions::default());
    let limit = (arena(&free) as f64 * share) as u64;
    let planned = plan(model, topology, &SearchOptions { memory_limit: Some(Bytes(limit)), ..Default::default() });
    assert!(arena(&planned) <= limit && planned.to_string().contains("chunks"), "{planned}");
    assert!(!free.to_string().contains("chunks"), "{free}");
    planned
}

#[test]
fn the_loss_of_llama_needs_two_gib_beside_the_weight_and_its_gradient() {
    for (dtype, size) in [("bf16", 2), ("f32", 4)] {
        let limit = 2 * 128_256 * 4096 * size + (2 << 30);
        let options = SearchOptions { memory_limit: Some(Bytes(limit)), ..Default::default() };
        assert!(arena(&plan(&loss(dtype, 8192, 4096, 128_256, "", ""), "dgx-h100:1", &options)) <= limit);
    }
}

#[test]
fn a_loss_in_chunks_is_right_alone_and_with_its_vocabulary_split() {
    for dtype in ["f32", "bf16"] {
        let alone = loss(dtype, 480, 8, 4096, "", "");
        verify(&alone, &squeezed(&alone, "cpu:1", 0.5));
        let split = loss(dtype, 480, 8, 8192, "mesh { v: 2 }", "on [v, _]");
        assert!(verify(&split, &squeezed(&split, "cpu:2", 0.5)) > 0);
    }
}

#[test]
fn a_large_gradient_is_made_in_chunks_of_its_own() {
    let model = loss("bf16", 1024, 320, 8192, "", "");
    let planned = squeezed(&model, "cpu:1", 0.55);
    assert!(planned.to_string().contains("again for large sums"), "{planned}");
    verify(&model, &planned);
}

#[test]
fn any_intermediate_that_is_reduced_can_be_chunked() {
    let model = source(
        "entry main(a: f32[1536, 8], b: f32[2048, 8]) {
            let nearness = softmax(cumsum(a, axis: 0) / 32 @ transpose(b), axis: 1);
            output nearest = argmax(nearness, axis: 1);
            output popularity = sum(nearness, axis: 0);
        }",
    );
    verify(&model, &squeezed(&model, "cpu:1", 0.4));
}
