//! Rewrites tolerated JSON as plain JSON, line for line, and enforces the limits before any value is built.
//!
//! Only tokens are recognised here. The grammar is left to `serde_json`.

use std::borrow::Cow;

use super::{MAX_DEPTH, MAX_ITEMS, MAX_TOTAL_ITEMS, Quirk, QuirkKind, note};
use crate::Error;

/// Up to here every whole number is exact as a float.
const MAX_EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

pub(super) fn tidy(text: &str, quirks: &mut Vec<Quirk>) -> Result<String, Error> {
    let mut plain = String::with_capacity(text.len());
    let mut line = 1;
    // The commas seen in each open list or object.
    let mut open: Vec<usize> = Vec::new();
    let mut total_items = 0;
    // Where in `plain` the previous token stands, if it was a comma that followed a value.
    let mut comma = None;
    let mut previous = b'[';

    let mut rest = text;
    while let Some(&first) = rest.as_bytes().first() {
        let (token, after) = rest.split_at(token_length(rest));
        rest = after;
        let beyond = |what: String| Err(Error::malformed(Some(line), what));
        let newlines = token.bytes().filter(|&byte| byte == b'\n').count();
        if first.is_ascii_whitespace() {
            plain.push_str(token);
        } else if token.starts_with("//") || token.starts_with("/*") {
            note(quirks, QuirkKind::Comment, || line);
            plain.push(' ');
            plain.extend(std::iter::repeat_n('\n', newlines));
        } else {
            match first {
                b'[' | b'{' if open.len() == MAX_DEPTH => {
                    return beyond(format!("nested deeper than the limit of {MAX_DEPTH} levels"));
                }
                b'[' | b'{' => open.push(0),
                b']' | b'}' => {
                    open.pop();
                    if let Some((at, comma_line)) = comma {
                        note(quirks, QuirkKind::TrailingComma, || comma_line);
                        plain.replace_range(at..=at, " ");
                    }
                }
                b',' => match open.last_mut() {
                    Some(commas) if *commas + 1 == MAX_ITEMS => {
                        return beyond(format!("a list or object is longer than the limit of {MAX_ITEMS} items"));
                    }
                    Some(commas) => *commas += 1,
                    None => {}
                },
                _ => {}
            }
            total_items += usize::from(matches!(first, b'[' | b'{' | b','));
            if total_items > MAX_TOTAL_ITEMS {
                return beyond(format!("more than the limit of {MAX_TOTAL_ITEMS} items in all"));
            }
            comma = (first == b',' && !matches!(previous, b'[' | b'{' | b',')).then_some((plain.len(), line));
            previous = first;
            plain.push_str(&plain_token(token, |kind| note(quirks, kind, || line)));
        }
        line += newlines;
    }
    Ok(plain)
}

/// The length in bytes of the token that `text` starts with.
fn token_length(text: &str) -> usize {
    let bytes = text.as_bytes();
    let run = |belongs: fn(&u8) -> bool| bytes.iter().take_while(|byte| belongs(byte)).count();
    match bytes {
        [b'"', ..] => {
            let mut at = 1;
            while at < bytes.len() && bytes[at] != b'"' {
                at += if bytes[at] == b'\\' { 2 } else { 1 };
            }
            bytes.len().min(at + 1)
        }
        [b'/', b'/', ..] => text.find('\n').unwrap_or(text.len()),
        [b'/', b'*', ..] => text[2..].find("*/").map_or(text.len(), |end| end + 4),
        [first, ..] if first.is_ascii_whitespace() => run(u8::is_ascii_whitespace),
        // A word takes in every byte beyond ASCII, so that no token ends inside a character.
        _ => run(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte) || !byte.is_ascii()).max(1),
    }
}

fn plain_token(token: &str, mut note: impl FnMut(QuirkKind)) -> Cow<'_, str> {
    if matches!(token, "Infinity" | "-Infinity" | "NaN") {
        note(QuirkKind::NonFinite);
        return format!("\"{token}\"").into();
    }
    if token.starts_with(|first: char| first.is_ascii_digit() || first == '-')
        && token.contains(['.', 'e', 'E'])
        && let Ok(number) = serde_json::from_str::<f64>(token)
        && number.fract() == 0.0
        && number.abs() < MAX_EXACT
    {
        note(QuirkKind::WholeFloat);
        return (number as i64).to_string().into();
    }
    token.into()
}
