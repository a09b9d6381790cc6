//! `tg inspect --diff`: a unified diff of two listings that ignores the numbers of values.
//!
//! imara-diff finds the changes, by Myers's algorithm. Its own printer cannot show them: it prints one text for all lines
//! that compare equal, and takes unchanged lines from the old listing, whose numbers no longer hold.

use imara_diff::{Algorithm, Diff, Hunk, InternedInput};
use std::ops::Range;

/// The unchanged lines that are shown on each side of a change.
const CONTEXT: u32 = 2;

/// A line without the numbers of its values, such as `%12`, which all shift when one value is added or dropped.
fn without_value_numbers(line: &str) -> String {
    let mut kept = String::new();
    let mut is_in_number = false;
    for character in line.chars() {
        is_in_number = character == '%' || (is_in_number && character.is_ascii_digit());
        if !is_in_number {
            kept.push(character);
        }
    }
    kept
}

fn push_lines(text: &mut String, mark: char, lines: &[&str], range: Range<u32>) {
    for line in &lines[range.start as usize..range.end as usize] {
        *text += &format!("{mark}{line}\n");
    }
}

/// The hunks of the diff, which are none if nothing changed. Unchanged lines are shown as they are afterwards.
pub fn unified_hunks(before: &str, after: &str) -> String {
    let before: Vec<&str> = before.lines().collect();
    let after: Vec<&str> = after.lines().collect();
    let mut input = InternedInput::default();
    input.update_before(before.iter().copied().map(without_value_numbers));
    input.update_after(after.iter().copied().map(without_value_numbers));
    let changes: Vec<Hunk> = Diff::compute(Algorithm::Myers, &input).hunks().collect();

    let mut text = String::new();
    // Changes whose contexts would touch go under one header.
    for nearby in changes.chunk_by(|a, b| b.after.start - a.after.end <= 2 * CONTEXT) {
        let first = &nearby[0];
        let last = &nearby[nearby.len() - 1];
        let leading = CONTEXT.min(first.after.start);
        let trailing = CONTEXT.min(after.len() as u32 - last.after.end);
        let extent = |start: u32, end: u32| format!("{},{}", start - leading + 1, end - start + leading + trailing);
        let old_extent = extent(first.before.start, last.before.end);
        let new_extent = extent(first.after.start, last.after.end);
        text += &format!("@@ -{old_extent} +{new_extent} @@\n");

        let mut next_line = first.after.start - leading;
        for change in nearby {
            push_lines(&mut text, ' ', &after, next_line..change.after.start);
            push_lines(&mut text, '-', &before, change.before.clone());
            push_lines(&mut text, '+', &after, change.after.clone());
            next_line = change.after.end;
        }
        push_lines(&mut text, ' ', &after, next_line..next_line + trailing);
    }
    text
}
