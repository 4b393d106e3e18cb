"""Measures what each way of running a real model's experts does to its predictions. `cargo xtask accuracy` runs it.

Everything but the experts is computed in f32 from the bf16 weights. So are the experts of the reference.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from contestants import CONTESTANTS, Weights, exact
from granite import Granite
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

LENGTH = 512
#: The tokens on which a layer's own error is measured.
PROBE = 128


def passages(folder: Path, text: str, count: int) -> torch.Tensor:
    """`count` runs of tokens, evenly spread over the text."""
    tokens = torch.tensor(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids)
    if not 1 <= count <= len(tokens) // LENGTH:
        raise SystemExit(f"the text has {len(tokens) // LENGTH} passages of {LENGTH} tokens, not {count}")
    return tokens.unfold(0, LENGTH, len(tokens) // count)[:count]


def compete(model: Granite, tokens: torch.Tensor, names: list[str]) -> None:
    reference, layers = model.embed(tokens), model.config["num_hidden_layers"]
    states, errors = dict.fromkeys(names, reference), dict.fromkeys(names, 0.0)
    for layer in range(layers):
        print(f"layer {layer + 1} of {layers}", file=sys.stderr)
        weights = Weights(model.experts(layer), model.config["num_experts_per_tok"])
        reference = model.attend(layer, reference)
        routed = model.route(layer, reference)
        wanted = exact(weights.parts)(*routed)
        reference = model.add(reference, wanted)
        # A sequence's first token has outputs so large that they would be the whole mean.
        probe, wanted = [part[1 : PROBE + 1] for part in routed], wanted[1 : PROBE + 1]
        for name in names:
            experts, state = CONTESTANTS[name](weights), model.attend(layer, states[name])
            states[name] = model.add(state, experts(*model.route(layer, state)))
            errors[name] += float((experts(*probe) - wanted).abs().mean() / wanted.abs().mean()) / layers

    divergences, surprises = torch.zeros(len(names) + 1, len(tokens), LENGTH - 1), torch.zeros(len(names) + 1)
    for at, passage in enumerate(tokens):
        for row, state in enumerate([reference, *states.values()]):
            got = model.log_probabilities(state[at, :-1])
            wanted = got if row == 0 else wanted
            divergences[row, at] = (wanted.exp() * (wanted - got)).sum(-1)
            surprises[row] -= got.gather(1, passage[1:, None]).mean() / len(tokens)

    print("| Experts | KL divergence | Standard error | Perplexity | Layer error |\n|---|---|---|---|---|")
    rows = zip(["bf16 weights", *names], divergences.flatten(1), surprises.exp(), [0.0, *errors.values()])
    for name, each, perplexity, error in rows:
        spread = each.std() / len(each) ** 0.5
        print(f"| {name} | {each.mean():.5f} | {spread:.5f} | {perplexity:.3f} | {error:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="cargo xtask accuracy", description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a hub id or a folder")
    parser.add_argument("--text", type=Path, help="a text file [default: Python's language reference]")
    parser.add_argument("--passages", type=int, default=8, help=f"runs of {LENGTH} tokens [default: 8]")
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS), metavar="NAME")
    arguments = parser.parse_args()
    folder = Path(arguments.model if Path(arguments.model).is_dir() else snapshot_download(arguments.model))
    text = arguments.text.read_text() if arguments.text else "\n".join(topics.values())
    with torch.inference_mode():
        compete(Granite(folder), passages(folder, text, arguments.passages), list(dict.fromkeys(arguments.only)))


if __name__ == "__main__":
    main()
