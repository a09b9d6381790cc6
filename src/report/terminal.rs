//! The house style of tables in the terminal, which comfy-table lays out. Cells are escaped here, so no name can move the
//! cursor.

pub use comfy_table::CellAlignment::{Left, Right};

use comfy_table::{CellAlignment, ColumnConstraint, presets};
use std::fmt;
use tg_ir::spelling::printable;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// The spaces between two columns.
const GUTTER: u16 = 2;

/// A table with no borders.
pub struct ReportTable {
    /// The title and the alignment of each. If no column has a title, the rows stand alone.
    columns: Vec<(&'static str, CellAlignment)>,
    rows: Vec<Vec<String>>,
    /// A line that counts the rows that were left out.
    footer: Option<String>,
}

impl ReportTable {
    pub fn new(columns: &[(&'static str, CellAlignment)]) -> Self {
        Self { columns: columns.into(), rows: Vec::new(), footer: None }
    }

    pub fn row(&mut self, cells: &[&dyn fmt::Display]) {
        self.rows.push(cells.iter().map(|cell| printable(&cell.to_string())).collect());
    }

    pub fn row_count(&self) -> usize {
        self.rows.len()
    }

    /// Takes at most `max_lines` below the titles. `where_listed` says where the rows that are left out can be found.
    pub fn truncated(mut self, max_lines: usize, where_listed: &str) -> Self {
        if self.rows.len() > max_lines {
            let omitted = self.rows.drain(max_lines - 1..).count();
            self.footer = Some(format!("and {omitted} more, which {where_listed}"));
        }
        self
    }
}

/// A blank line comes before the titles. A table with no rows is left out, and so is an empty column. Lines are indented
/// by the width asked for.
impl fmt::Display for ReportTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.rows.is_empty() {
            return Ok(());
        }
        let mut table = comfy_table::Table::new();
        table.load_style(presets::NOTHING);
        if self.columns.iter().any(|(title, _)| !title.is_empty()) {
            writeln!(f)?;
            table.set_header(self.columns.iter().map(|(title, _)| title));
        }
        table.add_rows(&self.rows);
        for (column, &(title, alignment)) in table.column_iter_mut().zip(&self.columns) {
            column.set_padding((0, GUTTER)).set_cell_alignment(alignment);
            if title.is_empty() && self.rows.iter().all(|row| row[column.index].width() == 0) {
                column.set_constraint(ColumnConstraint::Hidden);
            }
        }
        let indent = " ".repeat(f.width().unwrap_or(0));
        for line in table.lines().chain(self.footer.clone()) {
            writeln!(f, "{indent}{}", line.trim_end())?;
        }
        Ok(())
    }
}

/// `line`, cut short with an ellipsis if it takes more than `columns` of a terminal.
pub fn clipped(line: &str, columns: usize) -> String {
    if line.width() <= columns {
        return line.into();
    }
    let mut kept = String::new();
    // The ellipsis takes one column.
    let mut used = 1;
    for character in line.chars() {
        used += character.width().unwrap_or(0);
        if used > columns {
            break;
        }
        kept.push(character);
    }
    kept + "…"
}
