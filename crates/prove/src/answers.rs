//! Whether two servers compute the same model.
//!
//! Greedy text soon parts ways between two right kernels. So the comparison is of the log-probabilities of the same
//! tokens: those of prompts, and generated ones up to where the sides first choose differently.

use crate::Agreement;
use crate::client::Token;
use crate::loads::{Burst, Served, together};

/// The limit is this part of how much the prompts' log-probabilities differ among themselves. Two unrelated models
/// differ by 1.4 times that.
const TOLERANCE: f64 = 0.25;
/// Requests, and the length of their prompts. A prompt's log-probabilities take its length times the vocabulary.
const PROBES: [(u32, u32); 4] = [(1, 8), (1, 64), (1, 256), (16, 8)];
const NEW_TOKENS: u32 = 8;

/// One request's prompt tokens but the first, and its new ones.
pub type Answer = [Vec<Token>; 2];

pub fn ask(served: &Served) -> Result<Vec<Answer>, String> {
    let mut answers = Vec::new();
    for (requests, length) in PROBES {
        let prompt_tokens = length.min(served.context - NEW_TOKENS);
        let burst = Burst { name: String::new(), requests, prompt_tokens, new_tokens: NEW_TOKENS };
        answers.extend(together(served, &burst, 1 << 17, |_, name, prompt| {
            let tokens = served.client.log_probabilities(name, prompt, NEW_TOKENS)?;
            Ok([tokens[1..prompt.len()].to_vec(), tokens[prompt.len()..].to_vec()])
        })?);
    }
    Ok(answers)
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len().max(1) as f64
}

pub fn compare(before: &[Answer], after: &[Answer]) -> Agreement {
    /// Stands for the difference from a value that is no number.
    const FAR: f64 = 1e4;
    let difference =
        |(before, after): (&Token, &Token)| before.1.map(|own| after.1.map_or(FAR, |other| (other - own).abs()));
    let (mut prefill, mut decode) = (Vec::new(), Vec::new());
    for ([prompt, new], [own_prompt, own_new]) in before.iter().zip(after) {
        prefill.extend(prompt.iter().zip(own_prompt).filter_map(difference));
        // Where right kernels first differ, two tokens were about as likely, so that place still counts.
        let alike = new.iter().zip(own_new).take_while(|(before, after)| before.0 == after.0).count();
        decode.extend(new.iter().zip(own_new).take(alike + 1).skip(1).filter_map(difference));
    }
    let own: Vec<f64> = before.iter().flat_map(|[prompt, _]| prompt).filter_map(|token| token.1).collect();
    let centre = mean(&own);
    let variety = mean(&own.iter().map(|value| (value - centre).abs()).collect::<Vec<_>>());
    let tokens = prefill.len() + decode.len();
    Agreement { prefill: mean(&prefill), decode: mean(&decode), limit: TOLERANCE * variety, tokens }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(prompt: [f64; 4], new: [(u32, f64); 4]) -> [Answer; 1] {
        let token = |(id, value): (u32, f64)| (id.into(), Some(value).filter(|value| value.is_finite()));
        [[prompt.map(|value| token((0, value))).into(), new.map(token).into()]]
    }

    #[test]
    fn tokens_after_the_sides_part_ways_do_not_count() {
        let before = answer([-10.0, -14.0, -10.0, -14.0], [(1, -1.0), (2, -1.0), (3, -1.0), (4, -1.0)]);
        let after = answer([-10.5, -14.0, -10.0, -14.5], [(1, -1.0), (2, -1.0), (9, -1.5), (8, -7.0)]);
        let Agreement { prefill, decode, limit, tokens } = compare(&before, &after);
        assert_eq!((prefill, decode, limit, tokens), (0.25, 0.25, 0.5, 6));
    }

    #[test]
    fn a_value_that_is_no_number_is_far_off() {
        let side = |last| answer([-10.0, -14.0, -10.0, last], [(1, -1.0); 4]);
        let agreement = compare(&side(-14.0), &side(f64::NAN));
        assert!(agreement.prefill > agreement.limit);
    }
}
