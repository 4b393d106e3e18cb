//! The `tiletune` command.

fn main() {}
