//! A table of the page.

use maud::{Markup, html};

pub fn table(class: &str, header: &[&str], rows: impl Iterator<Item = Vec<Markup>>) -> Markup {
    html! {
        div.scrolls {
            table class=(class) {
                thead { tr { @for name in header { th { (name) } } } }
                tbody { @for row in rows { tr { @for cell in row { td { (cell) } } } } }
            }
        }
    }
}

pub fn cells<const N: usize>(texts: [String; N]) -> Vec<Markup> {
    texts.iter().map(|text| html! { (text) }).collect()
}
