//! `tg tune` on a virtual GPU. Every time there is the same, so the tests write their own into the profile.

use crate::harness::{failure, json, stdout, tg, tg_on};
use serde_json::Value;
use tg_virtual_gpus::{VirtualGpus, call_counts};

const MODEL: &str = "param w: bf16[64, 72];
    entry main(x: bf16[40, 64]) { let h = x @ w; output h = h; output y = softmax(h, axis: 1); }";

#[test]
fn the_fastest_candidate_is_compiled_and_priced() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, log) = (folder.path(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(folder.join("m.tg"), MODEL).unwrap();
    let machine = VirtualGpus { call_log: Some(log.path().into()), ..VirtualGpus::new(1) };
    let mut profile = json(tg_on(&machine, folder, "tune m.tg -t dgx-a100:1 -o tuned.json --json"));
    assert_eq!(profile, serde_json::from_slice::<Value>(&std::fs::read(folder.join("tuned.json")).unwrap()).unwrap());
    let count = profile["tuned"][0]["candidates"].as_array().unwrap().len();
    assert!(count > 2 && profile["tuned"][0]["cublas_s"].is_f64() && profile["tuned"][1]["cublas_s"].is_null());

    let mut compile = |winner: &str| {
        for tuned in profile["tuned"].as_array_mut().unwrap() {
            tuned["candidates"].as_array_mut().unwrap().iter_mut().for_each(|own| own["time_s"] = 3.into());
        }
        profile["tuned"][0]["cublas_s"] = 3.into();
        *profile["tuned"][0].pointer_mut(winner).unwrap() = 1.into();
        std::fs::write(folder.join("tuned.json"), profile.to_string()).unwrap();
        let summary = json(tg(folder, "compile m.tg -t dgx-a100:1 --profile tuned.json -o m.tgp --json"));
        assert!((summary["entries"][0]["time_s"].as_f64().unwrap() - 4.0).abs() < 0.01, "{summary}");
        stdout(tg_on(&machine, folder, "run m.tgp --random -o y.npz"));
        let kernel = tg::runtime::read_plan(&folder.join("m.tgp")).unwrap().kernels.remove(0);
        (
            serde_json::to_value(kernel.config).unwrap() == profile["tuned"][0]["candidates"][count - 1]["config"],
            kernel.library.is_some(),
        )
    };
    let library_calls = || call_counts(log.path()).unwrap()["cublasGemmStridedBatchedEx"];
    let before = library_calls();
    assert_eq!((compile(&format!("/candidates/{}/time_s", count - 1)), library_calls()), ((true, false), before));
    assert_eq!((compile("/cublas_s"), library_calls()), ((false, true), before + 1));

    assert!(failure(tg(folder, "plan m.tg -t dgx-h100:1 --profile tuned.json"), 1).contains("sm_80"));
    assert!(failure(tg_on(&machine, folder, "tune m.tg -t dgx-h100:1 -o x.json"), 1).contains("sm_90"));
    assert!(failure(tg_on(&machine, folder, "tune m.tg -o x.json"), 1).contains("must name GPUs"));
}

#[test]
fn tf32_is_used_only_on_request() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("m.tg"), MODEL.replace("bf16", "f32")).unwrap();
    for flag in ["", "--tf32"] {
        let listing = stdout(tg(folder.path(), &format!("inspect m.tg -t dgx-a100:1 --after allocate {flag}")));
        assert_eq!(listing.contains("in tf32"), !flag.is_empty(), "{listing}");
        stdout(tg_on(&VirtualGpus::new(1), folder.path(), &format!("verify m.tg -t dgx-a100:1 {flag}")));
    }
}
