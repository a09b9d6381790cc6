//! "It fits" is judged against what CUDA reports, less what the context and NCCL take.

use crate::folder::Folder;
use crate::harness::{failure, json};

const GIB: f64 = (1 << 30) as f64;

#[test]
fn each_gpu_has_the_total_that_cuda_reports() {
    let totals =
        [("l4", 22.0), ("a10", 22.0), ("l40s", 44.4), ("a100", 79.1), ("h100", 79.1), ("h200", 139.8), ("b200", 178.3)];
    for (kind, total) in totals {
        let folder = Folder::with_model("const N = 1; state s: u8[N]; entry main() { s = s + 1; }");
        folder.write(
            "gpu.toml",
            format!("version = 1\n[[machines]]\nwiring = \"pcie\"\ndevices = [{{ kind = \"{kind}\" }}]\n"),
        );
        let plan = |gib: f64| format!("plan model.tg -t gpu.toml -D N={}", (gib * GIB) as u64);
        // The context takes 0.56 GiB.
        folder.succeed(&plan(total - 0.6));
        folder.refuse(&plan(total - 0.5), 1, "does not fit");
    }
}

#[test]
fn nccl_takes_more_for_each_communicator_and_peer() {
    let limit = |to: &str| {
        let folder = Folder::with_model(&format!(
            "mesh {{ a: 8 }}
            entry main(ballast: u8[100000000000] on [_], x: f32[4096, 4096] on [a, _]) {{ output y = x on [{to}]; }}"
        ));
        let message = failure(folder.tg("plan model.tg -t dgx-h100 --collective library"), 1);
        let words: Vec<&str> = message.split_whitespace().collect();
        let gib = words.windows(3).find(|words| words[..2] == ["limit", "is"]).expect(&message)[2];
        gib.parse::<f64>().unwrap()
    };
    let alone = limit("a, _");
    let taken = |limit: f64| (alone - limit) * GIB / 1e9;
    let gather = taken(limit("_, _"));
    let all_to_all = taken(limit("_, a"));
    assert!((0.5..0.7).contains(&gather), "{gather} GB");
    assert!((3.2..3.4).contains(&all_to_all), "{all_to_all} GB");
}

#[test]
fn a_plan_gives_up_direct_exchanges_if_their_buffers_do_not_fit() {
    let folder = Folder::with_model(
        "const N = 1; mesh { a: 8 }
        entry main(ballast: u8[N] on [_], x: f32[65] on [a]) { output y = x on [_]; }",
    );
    let algorithm = |gib: f64| {
        let report = json(folder.tg(&format!("plan model.tg -t dgx-h100 -D N={} --json", (gib * GIB) as u64)));
        report["entries"][0]["collectives"][0]["algorithm"].clone()
    };
    assert_eq!([algorithm(70.0), algorithm(77.5)], ["direct", "library"]);
}
