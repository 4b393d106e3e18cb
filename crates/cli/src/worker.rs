//! The process that holds a GPU for `tiletune`, which starts it. It alone needs the driver, and it alone crashes.

fn main() -> std::io::Result<()> {
    tiletune::serve()
}
