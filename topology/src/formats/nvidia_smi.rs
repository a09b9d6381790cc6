//! Reads the matrix that `nvidia-smi topo -m` prints.
//!
//! Cells are told apart by what they say and not by their columns, since tabs rarely survive being pasted. What stands
//! above the header or below the last row is ignored.

use crate::Machine;
use crate::load_error::{ParseError, ParseResult};
use crate::matrix::{CommonAncestor, Connection, ConnectionMatrix};
use std::ops::Range;

const CONNECTION_CODES: [&str; 7] = ["X", "NV1", "PIX", "PXB", "PHB", "NODE", "SYS"];

const SAVE_AGAIN: &str = "save the whole output again, with `nvidia-smi topo -m > topology.txt`";

struct Word<'a> {
    text: &'a str,
    span: Range<usize>,
}

impl<'a> Word<'a> {
    /// The word in `token`, which is a slice of `file`, without the remains of colour codes.
    fn new(file: &'a str, token: &str) -> Self {
        // The header is underlined, and a paste often loses just the escape character of the codes for that.
        let unmarked = token.rsplit_once("[4m").map_or(token, |(_, rest)| rest);
        let start = unmarked.as_ptr().addr() - file.as_ptr().addr();
        let length = unmarked.find(['[', '^', '\\', char::REPLACEMENT_CHARACTER]).unwrap_or(unmarked.len());
        let span = start..start + length;
        Self { text: &file[span.clone()], span }
    }

    fn is(&self, text: &str) -> bool {
        self.text.eq_ignore_ascii_case(text)
    }

    /// Whether it is like `GPU3`.
    fn is_gpu_name(&self) -> bool {
        let Some((prefix, number)) = self.text.split_at_checked(3) else { return false };
        prefix.eq_ignore_ascii_case("GPU") && number.parse::<u32>().is_ok()
    }

    /// Whether it starts a title that follows the matrix's own: `CPU Affinity`, `NUMA Affinity` or `GPU NUMA ID`.
    fn is_affinity_title(&self) -> bool {
        self.is("CPU") || self.is("NUMA") || self.is("GPU")
    }

    /// Whether it belongs under such a title.
    fn is_affinity(&self) -> bool {
        self.text.starts_with(|c: char| c.is_ascii_digit()) || self.is("N/A")
    }

    /// Whether it is part of a table's border or of a Markdown fence.
    fn is_border(&self) -> bool {
        self.text.chars().all(|c| "-=+:`".contains(c))
    }

    fn connection(&self) -> Option<Connection> {
        let ancestor = match self.text.to_uppercase().as_str() {
            "X" => return Some(Connection::Itself),
            "PIX" => CommonAncestor::Switch,
            "PXB" => CommonAncestor::Switches,
            "PHB" => CommonAncestor::HostBridge,
            "NODE" => CommonAncestor::NumaNode,
            // Drivers before 2017 said SOC.
            "SYS" | "SOC" => CommonAncestor::System,
            code => {
                let count = code.strip_prefix("NV")?.parse().ok()?;
                return (1..=999).contains(&count).then_some(Connection::NvLinks(count));
            }
        };
        Some(Connection::Pcie(ancestor))
    }

    fn error(&self, message: impl ToString) -> ParseError {
        ParseError::new(self.span.clone(), message, SAVE_AGAIN)
    }
}

/// The words of each line that has any besides borders. No line of the result is empty.
fn tokenize(text: &str) -> Vec<Vec<Word<'_>>> {
    let mut lines = Vec::new();
    for line in text.lines() {
        let tokens = line.split(|c: char| c.is_whitespace() || "|,;\">".contains(c));
        let mut words: Vec<Word> = tokens.map(|token| Word::new(text, token)).collect();
        words.retain(|word| !word.text.is_empty());
        if !words.iter().all(Word::is_border) {
            lines.push(words);
        }
    }
    lines
}

fn line_span(line: &[Word]) -> Range<usize> {
    line[0].span.start..line[line.len() - 1].span.end
}

/// Whether `line` is a name followed by a connection.
fn is_row(line: &[Word]) -> bool {
    matches!(line, [name, first, ..] if name.connection().is_none() && first.connection().is_some())
}

/// The names of the matrix's columns, if `line` could be its header.
fn column_names<'a, 'b>(line: &'b [Word<'a>]) -> Option<&'b [Word<'a>]> {
    // A label or a prompt may stand before the first column.
    let line = &line[line.iter().position(Word::is_gpu_name)?..];
    let end = line.iter().position(Word::is_affinity_title).unwrap_or(line.len());
    let names = &line[..end];
    names.iter().all(|word| word.connection().is_none()).then_some(names)
}

/// Whether `text` is meant as such a matrix, however damaged, and not as a topology file.
pub(super) fn resembles_matrix(text: &str) -> bool {
    let lists_machines = text.lines().any(|line| line.trim_start_matches([' ', '\t', '[']).starts_with("machines"));
    !lists_machines && tokenize(text).iter().any(|line| line[0].is_gpu_name())
}

struct MatrixHeader<'a> {
    line_index: usize,
    /// The GPUs, and then the NICs.
    names: &'a [Word<'a>],
    gpu_count: usize,
}

impl<'a> MatrixHeader<'a> {
    fn find(lines: &'a [Vec<Word<'a>>]) -> ParseResult<Self> {
        let above_rows = lines.iter().take_while(|line| !(is_row(line) && line[0].is_gpu_name()));
        let candidates = above_rows.enumerate().filter_map(|(index, line)| Some((index, column_names(line)?)));
        // Of the lines that could be the header, a title or a damaged row names fewer columns.
        let best = candidates.max_by_key(|(_, names)| names.iter().filter(|name| name.is_gpu_name()).count());
        let Some((line_index, names)) = best else {
            let first_gpu_line = lines.iter().find(|line| line[0].is_gpu_name());
            let span = first_gpu_line.map_or(0..0, |line| line_span(line));
            return Err(ParseError::new(span, "the matrix has no header", SAVE_AGAIN));
        };
        let gpu_count = names.iter().take_while(|name| name.is_gpu_name()).count();
        Ok(Self { line_index, names, gpu_count })
    }

    fn check_names(&self) -> ParseResult<()> {
        if let Some(name) = self.names.get(Machine::MAX_DEVICES) {
            return Err(name.error("the matrix has too many columns"));
        }
        for (column, name) in self.names.iter().enumerate() {
            if self.names[..column].iter().any(|earlier| earlier.is(name.text)) {
                return Err(name.error(format!("the header names {} twice", name.text)));
            }
            if column > self.gpu_count && name.is_gpu_name() {
                return Err(name.error("the GPUs must come before the NICs"));
            }
        }
        Ok(())
    }

    /// Checks the connections of `row` against its place in the matrix, and against the rows above it.
    fn check_row(&self, row: &MatrixRow, above: &[MatrixRow]) -> ParseResult<()> {
        let index = above.len();
        let from = self.names[index].text;
        for (column, &connection) in row.connections.iter().enumerate() {
            let word = row.word(column);
            if (connection == Connection::Itself) != (column == index) {
                return Err(word.error(format!("X belongs only where {from} meets itself")));
            }
            if matches!(connection, Connection::NvLinks(_)) && index.max(column) >= self.gpu_count {
                return Err(word.error("only GPUs have NVLinks"));
            }
            if let Some(mirror) = above.get(column)
                && mirror.connections[index] != connection
            {
                let to = self.names[column].text;
                let there = word.text;
                let back = mirror.word(index).text;
                return Err(word.error(format!("{from} reaches {to} by {there}, but {to} reaches {from} by {back}")));
            }
        }
        Ok(())
    }
}

struct MatrixRow<'a> {
    /// The row's name, its connections, and then its affinities.
    line: &'a [Word<'a>],
    connections: Vec<Connection>,
}

impl<'a> MatrixRow<'a> {
    fn parse(line: &'a [Word<'a>], width: usize) -> ParseResult<Self> {
        let mut connections = Vec::new();
        for word in line[1..].iter().take_while(|word| !word.is_affinity()) {
            let Some(connection) = word.connection() else {
                return Err(ParseError::unknown(word.span.clone(), "connection", word.text, CONNECTION_CODES));
            };
            connections.push(connection);
        }
        if connections.len() != width {
            let name = line[0].text;
            let count = connections.len();
            let message = format!("the matrix is ragged: the row of {name} has {count} cells for {width} columns");
            return Err(ParseError::new(line_span(line), message, SAVE_AGAIN));
        }
        Ok(Self { line, connections })
    }

    fn word(&self, column: usize) -> &Word<'a> {
        &self.line[1 + column]
    }

    /// The first number of its CPU affinity, such as 8 of `8-15`.
    fn first_core(&self) -> Option<u32> {
        let affinity = self.line.get(1 + self.connections.len())?;
        affinity.text.split('-').next()?.parse().ok()
    }
}

/// The matrix in a text for which [`resembles_matrix`] holds.
pub(super) fn read(text: &str) -> ParseResult<ConnectionMatrix> {
    let lines = tokenize(text);
    let header = MatrixHeader::find(&lines)?;
    header.check_names()?;

    let mut below_header = lines[header.line_index + 1..].iter();
    let mut rows = Vec::new();
    for name in header.names {
        let line = match below_header.next() {
            Some(line) if line[0].is(name.text) => line,
            Some(line) if is_row(line) => {
                let message = format!("the row of {} should be here, not that of {}", name.text, line[0].text);
                return Err(line[0].error(message));
            }
            _ => return Err(name.error(format!("the matrix has no row for {}", name.text))),
        };
        let row = MatrixRow::parse(line, header.names.len())?;
        header.check_row(&row, &rows)?;
        rows.push(row);
    }
    if let Some(extra) = below_header.find(|line| is_row(line)) {
        let help =
            "a file holds the matrix of one machine; `tg topo show --toml` turns it into a file that can hold more";
        return Err(ParseError::new(line_span(extra), "this row has no column in the header", help));
    }
    Ok(ConnectionMatrix {
        nic_names: header.names[header.gpu_count..].iter().map(|name| name.text.to_lowercase()).collect(),
        first_cores: rows.iter().map(MatrixRow::first_core).collect(),
        connections: rows.into_iter().map(|row| row.connections).collect(),
    })
}
