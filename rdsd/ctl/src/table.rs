//! Aligned columns. Control characters in cells are escaped here, so no caller can forget to.

use std::fmt;

use rds_text::terminal::escape_controls;
use unicode_width::UnicodeWidthStr;

/// Makes a row from values of any printable types.
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}
pub(crate) use row;

#[derive(Debug)]
pub struct Table {
    /// A `>` at the start of a heading aligns that column to the right.
    headings: &'static [&'static str],
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(headings: &'static [&'static str], rows: impl Iterator<Item = Vec<String>>) -> Self {
        let heading = headings.iter().map(|text| text.trim_start_matches('>').into()).collect();
        let rows = rows.map(|row| row.iter().map(|cell| escape_controls(cell).into()).collect());
        Self { headings, rows: std::iter::once(heading).chain(rows).collect() }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.len() == 1
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let widest =
            |column: usize| self.rows.iter().map(|row: &Vec<String>| row[column].width()).max();
        let widths: Vec<usize> = (0..self.headings.len()).filter_map(widest).collect();
        for row in &self.rows {
            let mut line = String::new();
            for ((cell, width), heading) in row.iter().zip(&widths).zip(self.headings) {
                let padding = " ".repeat(width - cell.width());
                let (first, second) =
                    if heading.starts_with('>') { (&padding, cell) } else { (cell, &padding) };
                line.extend(["  ", first, second]);
            }
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_whatever_the_text() {
        let rows = [row!["名前", 5, ""], row!["a\nb", 1234, "x"]];
        let table = Table::new(&["NAME", ">N", "NOTE"], rows.into_iter());
        assert_eq!(table.to_string(), "  NAME     N  NOTE\n  名前     5\n  a\\nb  1234  x\n");
    }
}
