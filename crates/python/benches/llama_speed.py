"""Times llama.cpp on a GGUF file as the candle example times itself: the same tokens, and the best of three rounds.

usage: llama_speed.py FILE THREADS
"""

import sys
import time

from llama_cpp import Llama

PREFILL, DECODE = 512, 128


def main(file: str, threads: int) -> None:
    tokens = [at * 7919 % 40000 for at in range(1, PREFILL + 1)]
    best = {"prefill": 0.0, "decode": 0.0}
    for flash in (False, True):
        model = Llama(file, n_ctx=1024, n_threads=threads, n_threads_batch=threads, flash_attn=flash, verbose=False)
        for name, steps in [("prefill", [tokens]), ("decode", [[token] for token in tokens[:DECODE]])] * 3:
            model.reset()
            start = time.perf_counter()
            for step in steps:
                model.eval(step)
            best[name] = max(best[name], sum(map(len, steps)) / (time.perf_counter() - start))
    for name, rate in best.items():
        print(f"{name}: {rate:.1f} tokens/s")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
