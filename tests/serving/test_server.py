"""Exported models in a real Triton server, through the real client."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from importlib import metadata

import numpy as np
import pytest
import torch

import blade_opt
from tests.generation.support import prompts, trained
from tests.serving.models import Classifier, Counting, tokens
from tests.support import assert_close, optimize

pytest.importorskip("tritonclient", reason="run .ci/install-triton")
from tritonclient.utils import InferenceServerException

from tests.serving.server import PROTOCOLS, serving

KEPT = "kept-forward.v1"
# Triton then starts a batch only when it is full, whatever the order and pace of the requests.
UNTIL_FULL = {"queue_delay_ms": 100_000}
TEXTS = [
    "translate English to German: Good morning.",
    "translate English to French: The house is small, but the garden behind it is large.",
    "translate English to German: Thank you very much for your help.",
    "translate English to Romanian: Where is the station?",
]


def generate(model, ids, **options):
    return model.generate(torch.tensor(ids), **options).tolist()


def ask(server, name, ids, protocol="grpc", **options):
    inputs = {"input_ids": np.array(ids, np.int32)}
    inputs |= {key: np.array(value, np.int32) for key, value in options.items()}
    answer = server.infer(name, inputs, protocol)["output_ids"]
    assert answer.dtype == np.int64
    return answer.tolist()


def test_a_real_server(tmp_path, subtests):
    """One test, so that the models are built and the server is started only once."""
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    assert metadata.version("nvidia-pytriton")
    repository, exact = tmp_path / "models", {"backend": "onnxruntime", "on_miss": "raise"}
    classifier, counting, bart = Classifier(), Counting(), trained("bart")
    t5, tokenizer = (k.from_pretrained("t5-small") for k in (AutoModelForSeq2SeqLM, AutoTokenizer))

    fast = optimize(classifier, [tokens(1, 2), tokens(8, 12)], **exact)
    blade_opt.export_triton(fast, repository, "classifier", batching=True, **UNTIL_FULL)
    fast = optimize(counting, [({'a "b"\n': torch.randn(rows, 8)}, 0) for rows in (2, 6)])
    blade_opt.export_triton(fast, repository, KEPT, module="tests.serving.models:Counting")
    sample = {**prompts(16, 20), "max_length": 24}
    fast = blade_opt.optimize_generation(bart, sample, **exact)
    blade_opt.export_triton(fast, repository, "bart", **UNTIL_FULL)
    options = {"num_beams": 2, "max_new_tokens": 24}
    sample = {**tokenizer(TEXTS, padding=True, return_tensors="pt"), **options}
    fast = blade_opt.optimize_generation(t5, sample, cache_limit=0, **exact)
    blade_opt.export_triton(fast, repository, "t5", generate=options, queue_delay_ms=100)
    del fast

    with serving(repository) as server:
        for check, *given in (
            (check_classifier, classifier),
            (check_kept_forward, counting),
            (check_t5, t5, tokenizer(TEXTS)["input_ids"], options),
            (check_sixteen_clients, bart),
            (check_bart_options, bart),
        ):
            with subtests.test(check.__name__), torch.no_grad():
                check(server, *given)


def check_classifier(server, model):
    """`on_miss` is raise, so each answer came from the engines."""
    calls = [tokens(rows, 5 + index % 2) for index, rows in enumerate([1, 2, 1, 1, 2, 1])]
    calls[2]["input_ids"][0, 0] = 50

    def send(index):
        try:
            return server.infer("classifier", calls[index], list(PROTOCOLS)[index % 2])
        except InferenceServerException as error:
            return error.message()

    with ThreadPoolExecutor(len(calls)) as pool:
        answers = list(pool.map(send, range(len(calls))))
    assert "input_ids must hold indices from 0 to 49" in answers[2]
    for call, answer in zip(calls[:2] + calls[3:], answers[:2] + answers[3:]):
        expected = model(**call)
        expected["label"] = expected["label"][:, None]
        assert_close({name: torch.tensor(answer[name]) for name in expected}, expected)
    assert server.executions("classifier") == 1
    with pytest.raises(InferenceServerException, match="outside the prepared ranges"):
        server.infer("classifier", tokens(8, 99))


def check_kept_forward(server, model):
    x = torch.randn(5, 8)
    for least in (0, 99):  # the second leaves no rows
        answer = server.infer(KEPT, {'batch.a "b"\n': x, "least": [least]})
        rows, total, highest = model({'a "b"\n': x}, least)
        expected = [rows, total[None], torch.tensor([highest], dtype=torch.float64)]
        assert_close([torch.tensor(answer[f"output_{i}"]) for i in range(3)], expected, 1e-4)


def check_t5(server, model, sentences, options):
    def send(index):
        return ask(server, "t5", [sentences[index]], list(PROTOCOLS)[index % 2])

    with ThreadPoolExecutor(len(sentences)) as pool:
        answers = list(pool.map(send, range(len(sentences))))
    assert answers == [generate(model, [ids], **options) for ids in sentences]
    assert len({len(tokens) for [tokens] in answers}) > 1
    assert ask(server, "t5", sentences[:1], num_beams=[[1]], max_length=[[4]]) == generate(
        model, sentences[:1], max_length=4
    )


def check_bart_options(server, model):
    ids, mask = (each.tolist() for each in prompts(16, 9).values())
    for protocol in PROTOCOLS:
        answer = ask(server, "bart", ids, protocol, attention_mask=mask, max_new_tokens=[[15]] * 16)
        assert answer == generate(model, ids, attention_mask=torch.tensor(mask), max_new_tokens=15)


def check_sixteen_clients(server, model):
    malformed = {
        3: ({"ids": [[5, 9999]]}, "outside the vocabulary"),
        6: ({"ids": [[5, 6]], "attention_mask": [[1]]}, "must have the shape of input_ids"),
        9: ({"ids": [[5, 6]], "num_beams": [[10**6]]}, "above the prepared limit"),
        12: ({"ids": [[5] * 99]}, "positions"),
        13: ({"ids": [[]]}, "empty"),
    }
    sentences = [prompts(1, 2 + index, seed=index)["input_ids"].tolist() for index in range(16)]

    def send(index):
        changed, message = malformed.get(index, ({}, None))
        ids = changed.get("ids", sentences[index])
        # Triton batches only requests that name the same inputs.
        given = {"ids": ids, "attention_mask": [[1] * len(ids[0])], "num_beams": [[1]], **changed}
        with pytest.raises(InferenceServerException, match=message) if message else nullcontext():
            return ask(server, "bart", protocol=list(PROTOCOLS)[index % 2], **given)

    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(send, range(16)))
    assert answers == [None if i in malformed else generate(model, sentences[i]) for i in range(16)]
    assert server.executions("bart") == 1
