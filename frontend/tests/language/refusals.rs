//! Programs that are wrong, too large or mangled.

use crate::{compile, programs, read, workspace};
use tg_frontend::{SourceOptions, limits};

#[test]
fn errors_show_their_place_and_cause() {
    for (name, text) in programs("frontend/tests/errors") {
        let errors = compile(&text, "").unwrap_err();
        assert_eq!(compile(&format!("\u{feff}{}", text.replace('\n', "\r\n")), "").unwrap_err(), errors);
        insta::assert_snapshot!(name, errors);
    }
}

#[test]
fn wrong_options_are_refused() {
    let text = "const LAYERS = 2; const TIED = true; const T = f32; entry main(x: T[LAYERS]) { output y = x; }";
    let mut messages = ["LAYER=3", "LAYERS=3+", "LAYERS=-1", "TIED=2", "T=float32"]
        .map(|define| compile(text, define).unwrap_err())
        .to_vec();
    let options = SourceOptions { entries: vec!["mian".into()], ..SourceOptions::default() };
    messages.push(tg_frontend::compile("model.tg", text, &options).unwrap_err().render());
    messages.push(compile("", "").unwrap_err());
    insta::assert_snapshot!(messages.join("\n"));
}

#[test]
fn a_program_past_a_limit_is_refused_briefly() {
    let many = |piece: &str| piece.repeat(100_000);
    let constants: String = (0..10_000).map(|n| format!("const C{n} = C{};", n + 1)).collect();
    let deep_call = format!("fn f(x) {{ {}f(x){} }}", "for i in 0..1 { ".repeat(250), "; }".repeat(250));
    let deep_map = format!("fn f(x) {{ map(f, {}x{}) }}", "[".repeat(250), "]".repeat(250));
    let cases = [
        (" ".repeat(limits::SOURCE_BYTES), String::new(), "larger than the limit"),
        (String::new(), format!("{}x{};", many("("), many(")")), "brackets nest too deeply"),
        (String::new(), format!("{}x;", many("-")), "expressions nest too deeply"),
        (String::new(), format!("x{};", many("[:]")), "expressions nest too deeply"),
        (String::new(), format!("x{} = 1;", many(".a")), "expressions nest too deeply"),
        (String::new(), format!("{}{{}}", many("if false {} else ")), "expressions nest too deeply"),
        (String::new(), ";".repeat(limits::TOKENS), "too many tokens"),
        (String::new(), format!("{}) {}", "if true {".repeat(250), many("x ")), "found `)`"),
        (deep_call, "f(x);".into(), "expressions nest too deeply"),
        (deep_map, "f(x);".into(), "expressions nest too deeply"),
        (constants, String::new(), "calls nest too deeply"),
        ("fn f(x) { f(x) + f(x) }".into(), "f(x);".into(), "calls nest too deeply"),
        ("fn f(x) { f([x]) }".into(), "f(x);".into(), "structs nest too deeply"),
        ("fn f(x) { f([x, x]) }".into(), "f(x);".into(), "too many items"),
        ("param w: [f32[]; 9223372036854775807];".into(), String::new(), "too many items"),
        (String::new(), "for i in 0..9223372036854775807 { [i; 100]; }".into(), "too many steps"),
        (String::new(), format!("for i in 0..1000000 {{ x{}; }}", " + x".repeat(50)), "too many operations"),
        (String::new(), format!("x[{}];", "None, ".repeat(16)), "17 dimensions"),
        (String::new(), "pad(x, 9223372036854775807);".into(), "too many elements"),
        (String::new(), "reshape(x, [4294967296, 4294967296, -1]);".into(), "too many elements"),
        ("mesh { a: 4294967296, b: 4294967296 }".into(), String::new(), "too many devices"),
    ];
    for (items, body, cause) in cases {
        let errors = compile(&format!("{items} entry main(x: f32[2]) {{ {body} }}"), "").unwrap_err();
        assert!(errors.contains(cause) && errors.len() < 2000, "{cause}: {errors:.2000}");
    }
}

#[test]
fn long_programs_are_no_deeper_for_it() {
    let text =
        format!("entry main(x: f32[2]) {{ {} output y = x{}; }}", "let x = -x;".repeat(20_000), " + x".repeat(20_000));
    assert_eq!(compile(&text, "").unwrap().entries[0].graph.len(), 40_001);
}

#[test]
fn mangled_programs_never_panic() {
    let mut samples = programs("frontend/tests/errors");
    samples.extend(programs("tests/cases/values"));
    samples.extend(programs("examples").into_iter().filter(|example| example.0 == "moe"));
    let extremes = ["0", "-1", "9223372036854775807", "None", "[]", "[1]", "1.5", "true", "f32", "sum", "é", "\"\""];
    let mut random = fastrand::Rng::with_seed(3);
    let mut accepted = 0;
    for _ in 0..1500 {
        let text = &samples[random.usize(..samples.len())].1;
        let words: Vec<&str> = text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
        let [old, other] = [(); 2].map(|()| words[random.usize(..words.len())]);
        let new = if random.bool() { other } else { extremes[random.usize(..extremes.len())] };
        let at = old.as_ptr().addr() - text.as_ptr().addr();
        accepted += usize::from(compile(&format!("{}{new}{}", &text[..at], &text[at + old.len()..]), "").is_ok());
    }
    assert!((100..1400).contains(&accepted), "{accepted}");
}

/// Calls each builtin of the manual with arguments of every kind, fitting or not.
#[test]
fn builtins_refuse_in_the_terms_of_the_language() {
    let manual = read(workspace("docs/language.md"));
    let tables = manual.split_once("<!-- builtins -->").unwrap().1;
    let signatures: Vec<_> =
        tables.lines().filter_map(|row| row.strip_prefix("| `")?.split_once(")` |")?.0.split_once('(')).collect();
    let tensors =
        ["x", "x[0]", "x[0, 0]", "x[:, :0]", "x[None]", "x[0, 0, 0]", "n", "n[0]", "n[None, None]", "n > 0", "[x, x]"];
    let constants = "0 1 2 -1 9223372036854775807 0.5 true None [] [1] [1,0] [[1,0]] bf16 bool \"i...\" sum [n,1.5]";
    let values: Vec<&str> = tensors.into_iter().chain(constants.split(' ')).collect();
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..500 {
        let calls = (0..10).map(|_| {
            let (name, parameters) = signatures[random.usize(..signatures.len())];
            let arguments = parameters.split(", ").enumerate().filter_map(|(at, parameter)| {
                let choices = if at == 0 && random.bool() { 5 } else { values.len() };
                let value = values[random.usize(..choices)];
                match parameter.split_once(" = ") {
                    Some((label, _)) => random.bool().then(|| format!("{label}: {value}")),
                    None => Some(value.to_string()),
                }
            });
            format!("{name}({});\n", arguments.collect::<Vec<_>>().join(", "))
        });
        let text = format!("entry main(x: f32[2, 2, 2], n: i32[2]) {{\n{}}}", calls.collect::<String>());
        let errors = compile(&text, "").err().unwrap_or_default();
        assert!(!["cannot give", "standard library", "`_"].iter().any(|leak| errors.contains(leak)), "{errors}");
    }
}
