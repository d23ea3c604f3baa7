"""Loss and peak memory of full, LoRA and QLoRA tuning, under `stoke_fsdp` and in one plain process.

The models are those of examples/language_model. Each figure comes from fresh processes. It needs Linux.
"""

import argparse
import re
import sys
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from running import MIB, describe_machine, on_fresh_ranks, print_row, train

sys.path.append(str(Path(__file__).parents[1] / "examples/language_model"))

from finetune import LanguageModel
from lora import AdaptedModel

METHODS = {
    "full": lambda name: LanguageModel(name, warmup_steps=2),
    "lora": lambda name: AdaptedModel(name, warmup_steps=2),
    "qlora": lambda name: AdaptedModel(name, warmup_steps=2, quantize=True),
}
ROWS, TOKENS = 2, 128


def peak_mib():
    """Of resident memory, since the last call."""
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / MIB
    Path("/proc/self/clear_refs").write_text("5")
    return peak


def make_model(args, method):
    """Its `parts` are the ranks' batches of each step. They are seen once, so each loss is on new text."""
    torch.manual_seed(0)
    model = METHODS[method](args.name)
    tokens = torch.tensor(model.tokenizer(args.text.read_text(), verbose=False)["input_ids"])
    rows = tokens[: len(tokens) // TOKENS * TOKENS].view(-1, TOKENS)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    steps = rows[order[: (args.steps + 1) * args.ranks * ROWS]].view(args.steps + 1, args.ranks, ROWS, TOKENS)
    *model.parts, model.held_out = ([{"input_ids": ids, "labels": ids} for ids in step] for step in steps)
    model.batches = lambda _: [step[dist.get_rank()] for step in model.parts]
    model.on_fit_start = lambda: None  # which would save the tokenizer
    return model


class Notes(L.Callback):
    def __init__(self):
        self.result = {"losses": [], "peaks": [peak_mib()]}

    def on_train_start(self, trainer, model):
        self.result["peaks"].append(peak_mib())
        with torch.no_grad():
            self.result["losses"].append(sum(float(model.loss_and_tokens(part)[0]) for part in model.held_out))

    on_train_end = on_train_start


def sharded(args, method):
    notes = Notes()
    train(lambda: make_model(args, method), args.steps, "cpu", strategy="stoke_fsdp", callbacks=[notes])
    return notes.result


def plain(args, method):
    notes, model = Notes(), make_model(args, method)
    model.configure_model()
    made = model.configure_optimizers()
    notes.on_train_start(None, model)
    for step in model.parts:
        for part in step:
            (model.loss_and_tokens(part)[0] / len(step)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        made["optimizer"].step()
        made["optimizer"].zero_grad()
        made["lr_scheduler"]["scheduler"].step()
    notes.on_train_end(None, model)
    return notes.result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help=f"of at least {ROWS * TOKENS} tokens for each rank and step")
    parser.add_argument("--name", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=[*METHODS])
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args(namespace=argparse.Namespace(accelerator="cpu"))
    print(describe_machine(), end="\n\n")
    peaks = (f"Peak {when}, MiB" for when in ("after imports", "while loading", "while training"))
    print_row("Tuning", "Run", "Held-out loss, before", "After", *peaks, header=True)
    for method in args.methods:
        for label, size, function in (("one process", 1, plain), ("stoke_fsdp", args.ranks, sharded)):
            results = on_fresh_ranks(size, function, args, method)
            losses = (f"{loss / args.ranks:.4f}" for loss in results[0]["losses"])
            peaks = (f"{max(each):.0f}" for each in zip(*(result["peaks"] for result in results), strict=True))
            print_row(method, label, *losses, *peaks)


if __name__ == "__main__":
    main()
