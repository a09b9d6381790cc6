//! The text form: what is printed reads back as the same module, and a fault is refused with its line.

use tg_ir::ids::DeviceId;
use tg_ir::layout::{IndexSet, Layout, Mesh, MeshAxis, Placement, ShardRanges};
use tg_ir::op::Reduction;
use tg_ir::text::{dot, layout, parse, print};

const SAMPLES: [&str; 2] = [include_str!("ops.tgir"), include_str!("partitioned.tgir")];

#[test]
fn printed_text_is_what_was_read() {
    for text in SAMPLES {
        assert_eq!(print(&parse("sample", text).unwrap()), text);
        assert_eq!(parse("sample", &text.replace('\n', " // é\r\n\t")), parse("sample", text));
    }
}

fn random_placement(random: &mut fastrand::Rng, shape: &[u64], axis_size: usize) -> Placement {
    let dim = random.usize(..shape.len());
    let size = shape[dim];
    let periods: Vec<u64> = (1..=size.max(1)).filter(|&period| size.is_multiple_of(period)).collect();
    let period = periods[random.usize(..periods.len())];
    let ranges = match random.u8(..5) {
        0 => return Placement::Replicated,
        1 => return Placement::Partial(Reduction::Max),
        2 => ShardRanges::even(size, &[2, 3][random.usize(..2)..random.usize(1..3)], axis_size),
        3 => ShardRanges::even(period, &[], axis_size).map(|set| set.expand(size / period, 1)),
        _ => (0..axis_size)
            .map(|_| IndexSet::periodic(size, period, (0..period).filter(|_| random.bool()).map(|at| at..at + 1)))
            .collect(),
    };
    Placement::Split { dim, ranges }
}

#[test]
fn any_layout_reads_back() {
    let axes = [("a", 2), ("b", 3), ("c", 1)].map(|(name, size)| MeshAxis { name: name.into(), size });
    let mesh = Mesh { axes: axes.into(), devices: (0..6).map(DeviceId).collect() };
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let shape = [random.u64(..13), 24];
        let original = Layout(mesh.axes.iter().map(|axis| random_placement(&mut random, &shape, axis.size)).collect());
        let written = layout(&original, &shape, &mesh);
        let text =
            format!("tg-ir 1 mesh {{a: 2, b: 3, c: 1}} devices [0, 1, 2, 3, 4, 5] state @s: u8{shape:?} in {written}");
        assert_eq!(parse("layout", &text).unwrap().storage[0].layout, Some(original), "{written}");
    }
}

#[test]
fn faults_are_refused_with_their_line() {
    let edits = [
        ("tg-ir 1", "tg-ir 2"),
        ("tg-ir 1", "{"),
        ("[0, 2, 1, 3]", "[0, 2, 2, 3]"),
        ("data: 2", "model: 2"),
        ("data: 2", "data: 0"),
        (" devices [0, 2, 1, 3]", ""),
        ("file \"model.tg\"", ""),
        ("on [model, _]", "on [model]"),
        ("@w: f32[7, 8]", "@w: f32[7, 99999999999999999]"),
        ("read @w : f32[7, 8]", "read @w : f32[8, 7]"),
        ("read @w", "read @v"),
        ("\"ik,kj->ij\"", "\"ik,jk->ij\""),
        ("%x, %w", "%x, %y"),
        ("%both =", "%y ="),
        ("reshard %y", "shuffle %y"),
        ("[data, model]", "[data, data]"),
        ("[data, model]", "[data]"),
        ("over model", "over stage"),
        ("0..5, 3..8", "0..5"),
        ("3..8", "3..9"),
        ("data of 4", "data of 3"),
        ("output y = %flat", "write @w = %flat"),
        ("%flat\n}", "%flat"),
    ];
    let refusal = |(old, new): (&str, &str)| parse("edited", &SAMPLES[1].replacen(old, new, 1)).unwrap_err();
    insta::assert_snapshot!(edits.map(|edit| format!("{edit:?}\n    {}", refusal(edit))).join("\n"));
}

#[test]
fn mangled_text_is_refused_or_reads_back() {
    let mut random = fastrand::Rng::with_seed(2);
    let extremes = ["0", "-1", "18446744073709551615", "9223372036854775807", "\"\\u{d800}\"", "\"\\é\"", "é", ""];
    for round in 0..20_000 {
        let mut pieces: Vec<&str> = SAMPLES[round % 2].split_inclusive(|c: char| !c.is_alphanumeric()).collect();
        let [target, source] = [(); 2].map(|()| random.usize(..pieces.len()));
        let last = pieces[target].chars().last().unwrap();
        let extreme = format!("{}{last}", extremes[random.usize(..extremes.len())]);
        pieces[target] = if random.bool() { pieces[source] } else { &extreme };
        if let Ok(module) = parse("mangled", &pieces.concat()) {
            assert_eq!(parse("printed", &print(&module)), Ok(module));
        }
    }
}

#[test]
fn drawings_keep_names_as_text() {
    assert!(dot(&parse("sample", SAMPLES[0]).unwrap()).contains(r#"label="output \"a\\\"]; <b> &amp;amp; \\\\N\"""#));
    insta::assert_snapshot!(dot(&parse("sample", SAMPLES[1]).unwrap()));
}
