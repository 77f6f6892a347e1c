import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from typer.testing import CliRunner

from blade_opt import BladeError
from blade_opt.cli import app
from tests.generation.support import VOCABULARY, trained, untrained


def generate(*args):
    fixed = ["--backend", "onnxruntime", "--device", "cpu"]
    result = CliRunner().invoke(app, ["generate", *map(str, args), *fixed], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout.splitlines()


def test_prints_the_text(tmp_path):
    words = ["<s>", "<pad>", "</s>", *"abcdefghijklmnopqrstuvwxyz"][:VOCABULARY]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<s>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")
    model, texts = trained("bart"), ["a b c d", "q e"]
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path)
    outputs = [model.generate(tokenizer(t, return_tensors="pt").input_ids)[0] for t in texts]
    expected = tokenizer.batch_decode(outputs, skip_special_tokens=True)
    assert generate(tmp_path, *texts, "--batch-size", 1) == expected
    assert all(expected)


def test_benchmark_of_random_tokens(tmp_path):
    untrained("bart").save_pretrained(tmp_path)
    lengths = ["--input-seq-len", 2, "--output-seq-len", 5]
    setup, titles, theirs, ours, verdict = generate(tmp_path, "--benchmark", *lengths)
    assert "batch 1, 2 tokens in, 5 out, beams 1, cache on, percentile 50" in setup
    assert all(word in titles for word in ("encoder", "decoder step", "generation", "tokens/s"))
    for line, name in ((theirs, "transformers"), (ours, "blade_opt")):
        label, encoder, step, whole, rate = line.split()
        assert label == name
        assert float(encoder) + 5 * float(step) == pytest.approx(float(whole), abs=0.01)
        assert float(rate) * float(whole) == pytest.approx(5000, rel=0.01)
    assert verdict.endswith("the same tokens")


@pytest.mark.parametrize(
    ("args", "message"),
    [([], "empty"), ([" "], "empty"), (["--input-seq-len", 4], "together"), (["a"], "Cannot load")],
)
def test_bad_arguments(tmp_path, args, message):
    with pytest.raises(BladeError, match=message):
        generate(tmp_path, *args)
