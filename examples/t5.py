"""Translating with t5-small, greedily and with beams: python examples/t5.py"""

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import blade_opt

NAME = "google-t5/t5-small"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSeq2SeqLM.from_pretrained(NAME).to(device)


def encode(*texts):
    prompts = [f"translate English to German: {text}" for text in texts]
    return tokenizer(prompts, padding=True, return_tensors="pt").to(device)


# The sample sets the most beams and the longest output; `shapes` widens batch and prompt length.
sample = {**encode("The house is wonderful."), "num_beams": 4, "max_new_tokens": 48}
fast = blade_opt.optimize_generation(model, sample, shapes={"input_ids": {"max": [8, 128]}})

batch = encode("Where is the station?", "We walked along the river and watched the sun go down.")
for beams in (1, 4):
    tokens = fast.generate(**batch, num_beams=beams, max_new_tokens=48)
    same = torch.equal(tokens, model.generate(**batch, num_beams=beams, max_new_tokens=48))
    print(f"{beams} beams, the same tokens as transformers: {same}")
    print(*tokenizer.batch_decode(tokens, skip_special_tokens=True), sep="\n")
print("Calls that ran in transformers:", blade_opt.report(fast).to_dict()["fallback_calls"])
