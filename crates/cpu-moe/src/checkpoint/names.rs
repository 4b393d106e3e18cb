//! Where in a checkpoint an expert's matrices are.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::files::{Module, Tensors};
use super::matrix::{Matrix, Part, Rows};
use crate::weights::Kept;

/// Gate, up and down under each expert's number.
const APART: [[&str; 3]; 2] = [["gate_proj", "up_proj", "down_proj"], ["w1", "w3", "w2"]];
/// The same, each stacked over the experts.
const STACKED: [&str; 3] = ["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"];
/// Gate and up as one matrix, and down, both stacked.
const JOINED: [[&str; 2]; 3] =
    [["gate_up_proj", "down_proj"], ["input_linear", "output_linear"], ["ffn_gate_up_exps", "ffn_down_exps"]];
/// Parts of a checkpoint whose layers are numbered apart from the language model's.
const ELSEWHERE: [&str; 4] = ["mtp", "visual", "vision", "audio"];

/// For each layer with experts, what their names start with.
pub(super) fn prefixes(tensors: &Tensors) -> Result<BTreeMap<usize, String>, String> {
    let prefix = |name: &str| {
        let words: Vec<_> = name.split('.').collect();
        let number = words.windows(2).find(|pair| ["layers", "blk"].contains(&pair[0]))?[1].parse().ok()?;
        let len = words.windows(2).position(|pair| {
            pair[0] == "experts" || pair[1] == "ffn_down_exps" || pair == ["block_sparse_moe", "output_linear"]
        })?;
        let is_ours = !words.iter().any(|word| ELSEWHERE.iter().any(|start| word.starts_with(start)));
        is_ours.then(|| (number, words[..=len].join(".") + "."))
    };
    let found: BTreeMap<_, _> = tensors.names_from("").filter_map(prefix).collect();
    if found.is_empty() {
        Err("it has no routed experts under any name that the layer knows".into())
    } else {
        Ok(found)
    }
}

/// The experts of one layer.
pub(super) fn count(tensors: &Tensors, prefix: &str) -> usize {
    let count = |name: &str| match name[prefix.len()..].split('.').next()? {
        word if JOINED.iter().any(|[_, down]| word.starts_with(down)) => tensors.get(name)?.sizes.first().copied(),
        word => word.parse::<usize>().ok()?.checked_add(1),
    };
    tensors.names_from(prefix).filter_map(count).max().unwrap_or(0)
}

/// One expert.
pub(super) struct Stored<'a> {
    pub(super) gate: Option<Part<'a>>,
    pub(super) up: Part<'a>,
    pub(super) down: Part<'a>,
}

/// What all the experts of a layer must share.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Outline {
    pub(super) hidden: usize,
    pub(super) intermediate: usize,
    pub(super) biases: bool,
}

impl<'a> Stored<'a> {
    pub(super) fn find(tensors: &'a Tensors, prefix: &str, index: usize, gptq_offset: u8) -> Result<Self, String> {
        let own = |word: &str| Module { tensors, name: format!("{prefix}{index}.{word}"), index: None, gptq_offset };
        let stacked = |word: &str| Module { tensors, name: format!("{prefix}{word}"), index: Some(index), gptq_offset };
        let whole = |module: &Module<'a>| Ok::<_, String>(Part::new(Arc::new(Matrix::read(module)?), Rows::All));

        let mut triples = APART.iter().map(|words| words.map(own)).chain([STACKED.map(stacked)]);
        if let Some([gate, up, down]) = triples.find(|[_, up, _]| up.exists()) {
            let gate = gate.exists().then(|| whole(&gate)).transpose()?;
            return Ok(Self { gate, up: whole(&up)?, down: whole(&down)? });
        }
        let pair = JOINED.iter().map(|words| words.map(stacked)).find(|[joined, _]| joined.exists());
        let [joined, down] = pair.ok_or_else(|| format!("it has no up matrix for expert {index} under {prefix}"))?;
        // gpt-oss, the one model with biases in this form, takes gate and up in turns.
        let rows = match joined.get(&["_bias"])? {
            Some(_) => [Rows::Even, Rows::Odd],
            None => [Rows::FirstHalf, Rows::SecondHalf],
        };
        let (mut joined, mut down) = (Matrix::read(&joined)?, Matrix::read(&down)?);
        // Some models store `[inputs][outputs]`. No sizes fit both ways.
        if (joined.rows, joined.len) == (down.len, 2 * down.rows) {
            (joined, down) = (joined.transposed()?, down.transposed()?);
        }
        let joined = Arc::new(joined);
        let [gate, up] = rows.map(|rows| Part::new(Arc::clone(&joined), rows));
        Ok(Self { gate: Some(gate), up, down: Part::new(Arc::new(down), Rows::All) })
    }

    pub(super) fn outline(&self) -> Result<Outline, String> {
        let ([intermediate, hidden], parts) = (self.up.sides(), [self.gate.as_ref(), Some(&self.up), Some(&self.down)]);
        let expected = [[intermediate, hidden], [intermediate, hidden], [hidden, intermediate]];
        for (part, expected) in parts.into_iter().zip(expected) {
            part.map_or(Ok(()), |part| part.check(expected))?;
        }
        Ok(Outline { hidden, intermediate, biases: parts.into_iter().flatten().any(Part::has_biases) })
    }

    /// How gate and up together, and how down, can keep their values.
    pub(super) fn kept(&self) -> [Option<Kept>; 2] {
        let agrees = |&kept: &Kept| self.gate.as_ref().is_none_or(|gate| gate.kept() == Some(kept));
        [self.up.kept().filter(agrees), self.down.kept()]
    }
}
