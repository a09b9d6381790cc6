use super::svg::to_svg;
use tg_topology::parse;

const MATRIX: &str = include_str!("../../../topology/tests/data/bridged-pairs.txt");
const FILE: &str = include_str!("../../../topology/tests/data/custom-wiring.toml");

#[test]
fn damaged_files_never_panic() {
    let mut random = fastrand::Rng::with_seed(4);
    let mut refused = 0;
    for (text, gpu) in [(MATRIX, Some("a100")), (FILE, None)].into_iter().cycle().take(4000) {
        let mut bytes = text.as_bytes().to_vec();
        let at = random.usize(..bytes.len());
        let end = bytes.len().min(at + random.usize(..12));
        let from = random.usize(..bytes.len() - 8);
        let patch = if random.bool() { bytes[from..from + random.usize(..8)].to_vec() } else { vec![random.u8(..)] };
        bytes.splice(at..end, patch);
        match parse("test", &bytes, gpu) {
            Ok(topology) => assert!(to_svg(&topology).ends_with("</svg>\n")),
            Err(error) => refused += usize::from(format!("{:?}", miette::Report::new(error)).contains("help")),
        }
    }
    assert!(refused > 2000);
}

#[test]
fn names_stay_text_in_pictures() {
    let file = format!("name = \"<script>&\"\n{}", FILE.replace("\"cpu\"", "\"<a b='c'>\""));
    let picture = to_svg(&parse("test", file.as_bytes(), None).unwrap());
    assert!(picture.contains("&lt;script&gt;&amp;") && picture.contains("&lt;a b='c'&gt;"));
    assert!(!picture.contains("<script") && !picture.contains("<a "));
}
