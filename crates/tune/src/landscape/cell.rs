//! The text of a CSV file and of its cells, as spreadsheets write them.

/// Decodes UTF-8 or UTF-16, with or without a byte-order mark, and ends every line with a line feed alone.
pub(super) fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=0xff, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0xff, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

/// A heading or a status in lower case, with underscores between its words.
pub(super) fn keyword(cell: &str) -> String {
    cell.trim().to_lowercase().replace([' ', '-'], "_")
}

/// Whether the cell stands for no value.
pub(super) fn is_blank(cell: &str) -> bool {
    ["", "-", "na", "n/a", "#n/a", "nan", "null", "none"].iter().any(|blank| cell.eq_ignore_ascii_case(blank))
}

/// Whether the cell is a number whose comma can only be a decimal mark. That of `1,234` could also group thousands.
pub(super) fn proves_decimal_comma(cell: &str) -> bool {
    let digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    cell.split_once(',').is_some_and(|(whole, fraction)| {
        digits(whole) && digits(fraction) && (fraction.len() != 3 || whole.len() > 3 || whole == "0")
    })
}

/// Reads numbers, with the decimal mark that a file uses.
#[derive(Clone, Copy)]
pub(super) struct Numbers {
    pub decimal_comma: bool,
}

impl Numbers {
    /// A finite number that is not negative.
    pub fn real(self, cell: &str) -> Option<f64> {
        let number: f64 = match self.decimal_comma {
            true if cell.contains('.') => return None,
            true => cell.replace(',', ".").parse().ok()?,
            false => cell.parse().ok()?,
        };
        (number.is_finite() && number >= 0.0).then_some(number)
    }

    pub fn whole(self, cell: &str) -> Option<u32> {
        self.real(cell)
            .filter(|number| number.fract() == 0.0 && *number <= f64::from(u32::MAX))
            .map(|number| number as u32)
    }

    /// A parameter's value: a whole number, or a switch.
    pub fn parameter(self, cell: &str) -> Option<u32> {
        self.whole(cell).or_else(|| cell.to_ascii_lowercase().parse::<bool>().ok().map(u32::from))
    }
}
