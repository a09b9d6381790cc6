//! `tg fmt`, `tg doctor`, completions, `--version` and the examples in `--help`.

use crate::harness::{failure, file, json, shell, stdout, tg, tg_on};
use std::fs;
use tg_virtual_gpus::VirtualGpus;

#[test]
fn fmt_sets_spaces_and_keeps_lines_and_comments() {
    let untidy = "\n\n/* größe */const N=4 ;   // rows\n\n\n\nstruct S{a:f32[N,2*N]on[_,?]}\nfn f(x,y ?,rest ...)->f32[N]{\n\n\
        \t\t// halve\nlet(a,b)=(- x,x[ : ,1 : -1,... ]- -1. );\n  for i in 0 .. .5{g (a,\nb:!b) ;}\nx*2\n+ y . z[0]\n}";
    let tidy = "/* größe */ const N = 4;   // rows

struct S { a: f32[N, 2 * N] on [_, ?] }
fn f(x, y?, rest...) -> f32[N] {
    // halve
    let (a, b) = (-x, x[:, 1:-1, ...] - -1.);
    for i in 0.. .5 { g(a,
        b: !b); }
    x * 2
        + y.z[0]
}
";
    let folder = tempfile::tempdir().unwrap();
    let (at, windows) = (folder.path(), |text: &str| text.replace('\n', "\r\n"));
    let files = [
        ("a.tg", "fn {".into(), "fn {".into()),
        ("b.tg", untidy.into(), tidy.into()),
        ("c.tg", windows(untidy), windows(tidy)),
    ];
    files.iter().for_each(|(name, text, _): &(&str, String, String)| fs::write(at.join(name), text).unwrap());
    let checked = tg(at, "fmt --check b.tg c.tg");
    assert_eq!((checked.status.code(), checked.stdout), (Some(1), b"b.tg\nc.tg\n".into()));
    assert_eq!(stdout(shell(at, "cat b.tg | tg fmt -")), tidy);
    assert!(failure(tg(at, "fmt a.tg b.tg c.tg"), 1).contains("a.tg:1"));
    files.iter().for_each(|(name, _, text)| assert_eq!(&fs::read_to_string(at.join(name)).unwrap(), text));
}

#[test]
fn the_projects_own_programs_are_formatted() {
    stdout(shell(
        &file("."),
        "tg fmt --check examples/*.tg frontend/library/*.tg frontend/src/onnx/operators/*.tg >&2",
    ));
}

#[test]
fn doctor_says_what_is_there_and_what_is_not() {
    let found = json(tg_on(&VirtualGpus::new(2), &file("."), "doctor --json"));
    assert!(["cpu", "driver", "nccl", "mpi", "ptxas"].iter().all(|name| found[name]["found"] == true), "{found:#}");
    let detail = |name: &str| found[name]["detail"].as_str().unwrap();
    assert!(detail("driver").contains("GPU 1") && detail("mpi").starts_with("Open MPI v"), "{found:#}");
    let lacking = VirtualGpus { driver_version: 0, nccl: false, ..VirtualGpus::new(1) };
    let text = stdout(tg_on(&lacking, &file("."), "doctor"));
    assert!(text.contains("driver  missing  libcuda.so.1") && text.contains("nccl    missing"), "{text}");
    assert!(
        text.starts_with(&stdout(tg(&file("."), "--version"))) && text.contains("LLVM 22.") && text.contains("plan 2")
    );
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = r#"eval "$(tg completions bash)"; COMP_WORDS=(tg compile --stra); COMP_CWORD=2; _tg tg --stra compile; echo $COMPREPLY"#;
    assert_eq!(stdout(shell(&file("."), &format!("bash -c '{script}'"))), "--strategy\n");
}

/// Those that name files which are not in the repository must at least be well spelt.
#[test]
fn every_command_has_examples_that_work() {
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(file("examples"), folder.path().join("examples")).unwrap();
    let mut commands = vec![String::new()];
    while let Some(command) = commands.pop() {
        let help = stdout(tg(folder.path(), &format!("{command} --help")));
        let section = |title| {
            help.split("\n\n").filter(move |part| part.starts_with(title)).flat_map(|part| part.lines().skip(1))
        };
        let names = section("Commands:").filter_map(|line| line.split_whitespace().next());
        commands.extend(names.filter(|&name| name != "help").map(|name| format!("{command} {name}")));
        assert!(section("Example").count() > 0, "tg{command} has no example");
        for example in section("Example").filter(|example| !example.contains("bench") && !example.contains("tune")) {
            let output = shell(folder.path(), example);
            let text = String::from_utf8(output.stdout).unwrap();
            assert!(
                output.status.success() || text.contains("No such file") && !example.contains("examples/"),
                "{example}: {text}"
            );
        }
    }
}
