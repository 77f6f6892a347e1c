"""Requests per second of t5-small in a real Triton server: 16 clients at once, and one at a time.

    python -m benchmarks.triton_batching [--rounds 3] [--beams 1]

Prompts differ in length, and one request in eight is malformed. Every answer is compared with
transformers'. It needs what .ci/install-triton installs, and runs on the CPU.
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
from tritonclient.utils import InferenceServerException

import blade_opt
from tests.serving.server import serving

CLIENTS = 16
WORDS = (
    "the old man walked slowly along the river with his dog and watched the boats that "
    "carried wood to the market in the next town"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--beams", type=int, default=1)
    given = parser.parse_args()
    model, tokenizer = (
        k.from_pretrained("t5-small") for k in (AutoModelForSeq2SeqLM, AutoTokenizer)
    )
    texts = [
        f"translate English to German: {' '.join(WORDS.split()[: 9 + n])}." for n in range(CLIENTS)
    ]
    options = {"num_beams": given.beams, "max_new_tokens": 32}
    prompts = tokenizer(texts)["input_ids"]
    expected = [model.generate(torch.tensor([ids]), **options).tolist() for ids in prompts]
    for index in range(3, CLIENTS, 8):
        prompts[index], expected[index] = [-1], None
    samples = [tokenizer(each, padding=True, return_tensors="pt") for each in (texts, texts[:1])]
    fast = blade_opt.optimize_generation(
        model, [{**each, **options} for each in samples], backend="onnxruntime"
    )
    with tempfile.TemporaryDirectory() as folder:
        repository = Path(folder, "models")
        blade_opt.export_triton(fast, repository, "t5", generate=options)
        with serving(repository) as server:
            rates = {1: [], CLIENTS: []}
            for _ in range(given.rounds):  # in turns, so that drift hits both alike
                for clients, found in rates.items():
                    found.append(requests_per_second(server, prompts, expected, clients))
                    print(f"{clients} at once: {found[-1]:.2f} good requests/s", flush=True)
    alone, together = map(statistics.median, rates.values())
    print(f"Medians: {alone:.2f} and {together:.2f}, {together / alone:.1f}x. All answers right.")


def requests_per_second(server, prompts, expected, clients: int) -> float:
    """Each prompt twice, so that clients also arrive while a batch runs."""

    def send(ids):
        try:
            return server.infer("t5", {"input_ids": np.array([ids], np.int32)})[
                "output_ids"
            ].tolist()
        except InferenceServerException:
            return None

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(send, prompts * 2))
    seconds = time.perf_counter() - started
    assert answers == expected * 2, "the server's tokens differ from transformers'"
    return sum(each is not None for each in answers) / seconds


if __name__ == "__main__":
    main()
