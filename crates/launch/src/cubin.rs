//! What a cubin says of a kernel's parameters. The driver reads one argument for each, however many it is given.

/// The format of an attribute that has a length and so many bytes. The others have two bytes.
const SIZED: u8 = 4;
/// `EIATTR_KPARAM_INFO`, and the form for a kernel whose parameters take over 4 KiB.
const PARAMETER: u8 = 0x17;
const LARGE_PARAMETER: u8 = 0x45;

fn number(bytes: &[u8], at: usize, len: usize) -> Option<usize> {
    let field = bytes.get(at..at.checked_add(len)?)?;
    Some(field.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte)))
}

/// The contents of a section of a 64-bit, little-endian ELF file.
fn section<'a>(elf: &'a [u8], name: &str) -> Option<&'a [u8]> {
    elf.starts_with(b"\x7fELF\x02\x01").then_some(())?;
    let (table, stride, count) = (number(elf, 0x28, 8)?, number(elf, 0x3a, 2)?, number(elf, 0x3c, 2)?);
    let header = |index: usize| elf.get(table.checked_add(index * stride)?..);
    let contents = |header: &[u8]| elf.get(number(header, 0x18, 8)?..)?.get(..number(header, 0x20, 8)?);
    let names = contents(header(number(elf, 0x3e, 2)?)?)?;
    let name_of = |header: &[u8]| names.get(number(header, 0, 4)?..)?.split(|&byte| byte == 0).next();
    contents((0..count).filter_map(header).find(|header| name_of(header) == Some(name.as_bytes()))?)
}

/// The size in bytes of each of a kernel's parameters, in order. `None` if the cubin does not tell.
pub fn parameter_bytes(cubin: &[u8], symbol: &str) -> Option<Vec<usize>> {
    let (mut attributes, mut parameters) = (section(cubin, &format!(".nv.info.{symbol}"))?, Vec::new());
    while let &[format, kind, ..] = attributes {
        let len = if format == SIZED { number(attributes, 2, 2)? } else { 0 };
        let (value, rest) = attributes.get(4..)?.split_at_checked(len)?;
        // After an index come the ordinal, the offset, and a word that holds the size.
        match kind {
            PARAMETER => parameters.push((number(value, 4, 2)?, number(value, 8, 4)? >> 18)),
            LARGE_PARAMETER => parameters.push((number(value, 4, 2)?, number(value, 8, 2)?)),
            _ => {}
        }
        attributes = rest;
    }
    parameters.sort_unstable();
    parameters.into_iter().enumerate().map(|(index, (ordinal, bytes))| (index == ordinal).then_some(bytes)).collect()
}
