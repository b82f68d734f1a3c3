"""Times transformers' greedy generation in one variant, for generation_speed.py.

It prints a line of JSON for each round. The text is decoded only after the clock has stopped.
"""

import argparse
import json
import time
from pathlib import Path

import torch
import transformers


class Clock:
    """A streamer that notes when it gets the prompt, and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], required=True)
    parser.add_argument("--cache", choices=["dynamic", "static", "compiled"], required=True)
    for count in ("--threads", "--tokens", "--rounds"):
        parser.add_argument(count, type=int, required=True)
    parser.add_argument("--prompt", required=True)
    arguments = parser.parse_args()

    torch.set_num_threads(arguments.threads)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=arguments.dtype
    )
    settings = model.generation_config
    settings.eos_token_id = None
    settings.max_new_tokens = arguments.tokens
    if arguments.cache != "dynamic":
        settings.cache_implementation = "static"
    if arguments.cache == "compiled":
        options = {"freezing": True, "cpp_wrapper": True}
        settings.compile_config = transformers.CompileConfig(mode=None, options=options)
        settings.compile_config._compile_all_devices = True  # It would otherwise skip the CPU.

    inputs = tokenizer(arguments.prompt, return_tensors="pt")
    for index in range(1 + arguments.rounds):
        clock = Clock()
        ids = model.generate(**inputs, streamer=clock)[0]
        start, first, *_, last = clock.times
        text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        if index > 0:  # The first round warms up, and compiles.
            print(json.dumps({"first": first - start, "rest": last - first, "text": text}))


if __name__ == "__main__":
    main()
