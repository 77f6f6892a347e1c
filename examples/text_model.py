"""Sentence embeddings at any batch size and length: python examples/text_model.py"""

import torch
from torch.utils.benchmark import Timer
from transformers import AutoModel, AutoTokenizer

import blade_opt

NAME = "sentence-transformers/all-MiniLM-L6-v2"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModel.from_pretrained(NAME).to(device)


def encode(*texts):
    return tokenizer(list(texts), padding=True, return_tensors="pt").to(device)


samples = [encode("Good morning."), encode("The train is late again.", "Is it going to rain?")]
fast = blade_opt.optimize(
    model,
    samples,
    shapes={"input_ids": {"min": [1, 2], "max": [16, 128]}},  # the mask follows
    # On a CPU, auto would also try Inductor, which compiles for a minute or more.
    backend="auto" if device == "cuda" else "onnxruntime",
)

batch = encode("A cat sleeps on the sofa.", "The kitten is napping.", "Interest rates rose.")
states = fast(**batch).last_hidden_state
with torch.no_grad():
    print("Largest difference:", (states - model(**batch).last_hidden_state).abs().max().item())
vectors = torch.nn.functional.normalize((states * batch["attention_mask"][..., None]).sum(1))
print("Similarity to the first sentence:", (vectors[1:] @ vectors[0]).tolist())
print(blade_opt.report(fast))


@torch.no_grad()
def seconds(module):
    timer = Timer("f(**x)", globals={"f": module, "x": batch}, num_threads=torch.get_num_threads())
    return timer.blocked_autorange(min_run_time=1).median


print(f"Speed-up: {seconds(model) / seconds(fast):.1f}x")
