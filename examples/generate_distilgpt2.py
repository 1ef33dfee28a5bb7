"""Generate text with DistilGPT2, with no profiling code: docs/guide.md records it with `kprof run`."""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"

parser = argparse.ArgumentParser()
parser.add_argument("--cache", action="store_true", help="keep keys and values between tokens")
options = parser.parse_args()

tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
prompt = tokenizer("A profile says where the time went, and a comparison says what changed. " * 4, return_tensors="pt")
tokens = model.generate(**prompt, max_new_tokens=12, min_new_tokens=12, do_sample=False, use_cache=options.cache)
print(tokenizer.decode(tokens[0, -12:]))
