use super::{TopoCommand, TopoError};
use clap::Parser;
use serde_json::{Value, json};
use tg_ir::ids::DeviceId;
use tg_topology::{load, parse};

fn run(line: &str) -> Result<String, TopoError> {
    #[derive(Parser)]
    struct Line {
        #[command(subcommand)]
        command: TopoCommand,
    }
    let mut out = Vec::new();
    Line::try_parse_from(line.split(' ')).unwrap().command.run_to(&mut out)?;
    Ok(String::from_utf8(out).unwrap())
}

fn run_json(line: &str) -> Value {
    serde_json::from_str(&run(line).unwrap()).unwrap()
}

#[test]
fn commands_print_the_promised_json() {
    let shown = run_json("topo show -t dgx-h100:9 --json");
    assert_eq!(shown["devices"].as_array().unwrap().len(), 9);
    assert_eq!(shown["bandwidth"][0], json!([0.0, 450e9, 450e9, 450e9, 450e9, 450e9, 450e9, 450e9, 50e9]));

    let timed = run_json("topo time -t dgx-a100 all_reduce 134217728 --json");
    assert_eq!(timed["algorithm"], "ring");
    // nccl-tests measured 1169 µs.
    assert!((1.0e-3..1.3e-3).contains(&timed["time_s"].as_f64().unwrap()));
    for size in ["128M", "128MiB", "0.125g"] {
        assert_eq!(run_json(&format!("topo time -t dgx-a100 all_reduce {size} --json")), timed);
    }
    assert!(run("topo time -t dgx-a100 all_gather 1M").unwrap().contains("published cuBLAS and NCCL figures"));
    assert_eq!(run_json("topo list --json")["presets"][0]["name"], "cpu");
}

#[test]
fn a_detected_processor_is_the_cpu_preset() {
    let detected = parse("test", run("topo detect --cpu 3").unwrap().as_bytes(), None).unwrap();
    assert_eq!(detected.device(DeviceId(2)), load("cpu:3", None).unwrap().device(DeviceId(2)));
    assert!(run("topo detect --cpu 0").is_err());
}
