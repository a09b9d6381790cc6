//! The texts that make up a program, and places in them.

/// The standard library.
const LIBRARY: [&str; 10] = [
    include_str!("../library/constants.tg"),
    include_str!("../library/elementwise.tg"),
    include_str!("../library/reduce.tg"),
    include_str!("../library/contract.tg"),
    include_str!("../library/shape.tg"),
    include_str!("../library/index.tg"),
    include_str!("../library/random.tg"),
    include_str!("../library/layers.tg"),
    include_str!("../library/gradients.tg"),
    include_str!("../library/optimizers.tg"),
];

/// Which text something is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SourceId {
    /// The value of the `-D` of this number.
    Define(u32),
    Program,
    Library(u32),
    /// The one of [`crate::models::all`] that has this number.
    BuiltIn(u32),
}

/// A range of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TextSpan {
    pub file: SourceId,
    pub start: u32,
    pub end: u32,
}

impl TextSpan {
    pub fn new(file: SourceId, start: usize, end: usize) -> Self {
        Self { file, start: start as u32, end: end as u32 }
    }

    pub fn in_library(self) -> bool {
        matches!(self.file, SourceId::Library(_))
    }
}

/// A text without a byte-order mark, whose lines end in `\n`.
pub struct SourceText {
    pub name: String,
    pub text: String,
    line_starts: Vec<u32>,
}

impl SourceText {
    pub fn new(name: impl Into<String>, text: &str) -> Self {
        // A caller of the library may have read the file itself, and left its byte-order mark in.
        let text = tg_ir::encoding::decode(text.as_bytes()).text.replace("\r\n", "\n").replace('\r', "\n");
        let line_starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at as u32 + 1)).collect();
        Self { name: name.into(), text, line_starts }
    }

    /// The line that holds `offset`, counted from 1.
    pub fn line(&self, offset: u32) -> u32 {
        self.line_starts.partition_point(|&start| start <= offset) as u32
    }

    /// The parts of its line that come before `offset` and from it on.
    pub fn around(&self, offset: u32) -> (&str, &str) {
        let start = self.line_starts[self.line(offset) as usize - 1];
        let (before, after) = self.text.split_at(offset as usize);
        (&before[start as usize..], after.lines().next().unwrap_or(""))
    }
}

pub struct SourceMap {
    program: SourceText,
    defines: Vec<SourceText>,
    library: Vec<SourceText>,
    built_in: Vec<SourceText>,
}

impl SourceMap {
    pub fn new(name: &str, text: &str, defines: &[(String, String)]) -> Self {
        Self {
            program: SourceText::new(name, text),
            defines: defines.iter().map(|(name, value)| SourceText::new(format!("-D {name}"), value)).collect(),
            library: Vec::new(),
            built_in: crate::models::all()
                .map(|file| SourceText::new(format!("{}.tg", file.name), file.text))
                .collect(),
        }
        .with_library(&LIBRARY)
    }

    /// Adds texts to the standard library.
    pub fn with_library(mut self, texts: &[&str]) -> Self {
        self.library.extend(texts.iter().map(|text| SourceText::new("the standard library", text)));
        self
    }

    pub fn library_files(&self) -> impl Iterator<Item = SourceId> {
        (0..self.library.len() as u32).map(SourceId::Library)
    }

    /// `FILE:LINE`.
    pub fn locate(&self, span: TextSpan) -> String {
        let source = &self[span.file];
        format!("{}:{}", source.name, source.line(span.start))
    }
}

impl std::ops::Index<SourceId> for SourceMap {
    type Output = SourceText;

    fn index(&self, file: SourceId) -> &SourceText {
        match file {
            SourceId::Program => &self.program,
            SourceId::Define(number) => &self.defines[number as usize],
            SourceId::BuiltIn(number) => &self.built_in[number as usize],
            SourceId::Library(number) => &self.library[number as usize],
        }
    }
}
