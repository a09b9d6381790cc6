//! Reads the matrix that `nvidia-smi topo -m` prints.
//!
//! Cells are told apart by what they say and not by their columns, since tabs rarely survive being pasted. What stands
//! above the header or below the last row is passed over.

use super::error::Mistake;
use super::matrix::{Cell, Matrix};
use std::ops::Range;
use tg_runtime::probe::Ancestor;
use tg_topology::Machine;

const CODES: [&str; 7] = ["X", "NV1", "PIX", "PXB", "PHB", "NODE", "SYS"];

const REDO: &str = "save the whole output again, with `nvidia-smi topo -m > topology.txt`";

#[derive(Clone)]
struct Word<'a> {
    text: &'a str,
    span: Range<usize>,
}

/// The words of each line that has any.
fn lines(text: &str) -> Vec<Vec<Word<'_>>> {
    let word = |piece: &'_ str| {
        let start = piece.as_ptr().addr() - text.as_ptr().addr();
        // The header is underlined, and a paste often loses just the escape character of the codes for that.
        let unmarked = piece.rsplit_once("[4m").map_or(piece, |(_, rest)| rest);
        let start = start + piece.len() - unmarked.len();
        let span =
            start..start + unmarked.find(['[', '^', '\\', char::REPLACEMENT_CHARACTER]).unwrap_or(unmarked.len());
        Word { text: &text[span.clone()], span }
    };
    let separates = |c: char| c.is_whitespace() || "|,;\">".contains(c);
    let words = |line: &str| line.split(separates).map(word).filter(|word| !word.text.is_empty()).collect::<Vec<_>>();
    let is_rule = |words: &[Word]| words.iter().all(|word| word.text.chars().all(|c| "-=+:`".contains(c)));
    text.lines().map(words).filter(|words| !is_rule(words)).collect()
}

fn is_gpu(word: &Word) -> bool {
    let number = word.text.get(..3).filter(|start| start.eq_ignore_ascii_case("GPU")).map(|_| &word.text[3..]);
    number.is_some_and(|number| number.parse::<u32>().is_ok())
}

fn cell(word: &Word) -> Option<Cell> {
    Some(match word.text.to_uppercase().as_str() {
        "X" => Cell::Itself,
        "PIX" => Cell::Pcie(Ancestor::Switch),
        "PXB" => Cell::Pcie(Ancestor::Switches),
        "PHB" => Cell::Pcie(Ancestor::HostBridge),
        "NODE" => Cell::Pcie(Ancestor::Node),
        // Drivers before 2017 said SOC.
        "SYS" | "SOC" => Cell::Pcie(Ancestor::System),
        code => Cell::NvLinks(code.strip_prefix("NV")?.parse().ok().filter(|count| (1..=999).contains(count))?),
    })
}

fn is_row(line: &[Word]) -> bool {
    line.get(1).is_some_and(|word| cell(word).is_some()) && cell(&line[0]).is_none()
}

/// The names of the matrix's columns, if `line` is its header.
fn columns<'a, 'b>(line: &'b [Word<'a>]) -> Option<&'b [Word<'a>]> {
    let is_affinity = |word: &Word| ["CPU", "NUMA", "GPU"].iter().any(|title| word.text.eq_ignore_ascii_case(title));
    // A label or a prompt may stand before the first column.
    let line = &line[line.iter().position(is_gpu)?..];
    let names = &line[..line.iter().position(is_affinity).unwrap_or(line.len())];
    names.iter().all(|word| cell(word).is_none()).then_some(names)
}

/// Whether `text` is meant as such a matrix, however damaged, and not as a topology file.
pub(super) fn resembles(text: &str) -> bool {
    let lists_machines = text.lines().any(|line| line.trim_start_matches([' ', '\t', '[']).starts_with("machines"));
    !lists_machines && lines(text).iter().any(|line| is_gpu(&line[0]))
}

fn whole(line: &[Word]) -> Range<usize> {
    line[0].span.start..line[line.len() - 1].span.end
}

/// The matrix in a text that [`resembles`] one.
pub(super) fn read(text: &str) -> Result<Matrix, Mistake> {
    let lines = lines(text);
    let first_row = lines.iter().position(|line| is_row(line) && is_gpu(&line[0])).unwrap_or(lines.len());
    // Of the lines above that could be the header, a title or a damaged row names fewer columns.
    let above = lines[..first_row].iter().enumerate().filter_map(|(number, line)| Some((number, columns(line)?)));
    let Some((header, names)) = above.max_by_key(|(_, names)| names.iter().filter(|name| is_gpu(name)).count()) else {
        let place = lines.iter().find(|line| is_gpu(&line[0])).map_or(0..0, |line| whole(line));
        return Err(Mistake::new(place, "the matrix has no header", REDO));
    };
    let gpus = names.iter().take_while(|name| is_gpu(name)).count();
    check_names(names, gpus)?;

    let mut rows: Vec<&[Word]> = Vec::new();
    let mut cells: Vec<Vec<Cell>> = Vec::new();
    for (number, name) in names.iter().enumerate() {
        let line = match lines.get(header + 1 + number) {
            Some(line) if line[0].text.eq_ignore_ascii_case(name.text) => line,
            Some(line) if is_row(line) => {
                let message = format!("the row of {} should be here, not that of {}", name.text, line[0].text);
                return Err(Mistake::new(line[0].span.clone(), message, REDO));
            }
            _ => return Err(Mistake::new(name.span.clone(), format!("the matrix has no row for {}", name.text), REDO)),
        };
        let row = row(line, names.len())?;
        for (column, (&own, word)) in row.iter().zip(&line[1..]).enumerate() {
            let (from, to) = (name.text, names[column].text);
            let message = match own {
                _ if (own == Cell::Itself) != (column == number) => format!("X belongs only where {from} meets itself"),
                Cell::NvLinks(_) if number.max(column) >= gpus => "only GPUs have NVLinks".into(),
                _ if column < number && cells[column][number] != own => {
                    format!(
                        "{from} reaches {to} by {}, but {to} reaches {from} by {}",
                        word.text,
                        rows[column][number + 1].text
                    )
                }
                _ => continue,
            };
            return Err(Mistake::new(word.span.clone(), message, REDO));
        }
        rows.push(line);
        cells.push(row);
    }
    if let Some(extra) = lines[header + 1 + names.len()..].iter().find(|line| is_row(line)) {
        let help =
            "a file holds the matrix of one machine; `tg topo show --toml` turns it into a file that can hold more";
        return Err(Mistake::new(whole(extra), "this row has no column in the header", help));
    }
    let first_core = |row: &&[Word]| row.get(names.len() + 1)?.text.split('-').next()?.parse().ok();
    Ok(Matrix {
        nics: names[gpus..].iter().map(|name| name.text.to_lowercase()).collect(),
        first_cores: rows.iter().map(first_core).collect(),
        cells,
    })
}

fn check_names(names: &[Word], gpus: usize) -> Result<(), Mistake> {
    if let Some(name) = names.get(Machine::MAX_DEVICES) {
        return Err(Mistake::new(name.span.clone(), "the matrix has too many columns", REDO));
    }
    for (number, name) in names.iter().enumerate() {
        if names[..number].iter().any(|earlier| earlier.text.eq_ignore_ascii_case(name.text)) {
            return Err(Mistake::new(name.span.clone(), format!("the header names {} twice", name.text), REDO));
        }
        if number > gpus && is_gpu(name) {
            return Err(Mistake::new(name.span.clone(), "the GPUs must come before the NICs", REDO));
        }
    }
    Ok(())
}

/// The cells of a row of a matrix with `width` columns. The affinities that follow them start with a digit or say N/A.
fn row(line: &[Word], width: usize) -> Result<Vec<Cell>, Mistake> {
    let is_affinity =
        |word: &&Word| word.text.starts_with(|c: char| c.is_ascii_digit()) || word.text.eq_ignore_ascii_case("N/A");
    let read =
        |word: &Word| cell(word).ok_or_else(|| Mistake::unknown(word.span.clone(), "connection", word.text, CODES));
    let cells = line[1..].iter().take_while(|word| !is_affinity(word)).map(read).collect::<Result<Vec<_>, _>>()?;
    if cells.len() == width {
        return Ok(cells);
    }
    let message =
        format!("the matrix is ragged: the row of {} has {} cells for {width} columns", line[0].text, cells.len());
    Err(Mistake::new(whole(line), message, REDO))
}
