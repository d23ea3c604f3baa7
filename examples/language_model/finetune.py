"""A causal language model from Hugging Face, and a text file to train it on. finetune.yaml puts the two together."""

import codecs
import re
from pathlib import Path

import lightning as L
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from stoke_lightning import group_optimizer_params

IGNORED = -100  # the label that transformers leaves out of the loss


class LanguageModel(L.LightningModule):
    """Predicts the next token.

    Args:
        name: A model on the Hugging Face Hub, or a folder that `save_pretrained` wrote.
        lr: The learning rate after the warm-up.
        warmup_steps: The optimizer steps over which it rises.
    """

    def __init__(self, name: str, lr: float = 1e-4, warmup_steps: int = 10):
        super().__init__()
        self.name, self.lr, self.warmup_steps = name, lr, warmup_steps
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = None

    def configure_model(self):
        # Loaded here and not in __init__, the model need not fit in a rank's memory under stoke_fsdp.
        if self.model is None:
            self.model = AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32).train()

    def on_fit_start(self):
        # All that `from_pretrained` needs but the weights, which `stoke export` adds.
        if self.trainer.is_global_zero:
            for part in (self.tokenizer, self.model.config):
                part.save_pretrained(Path(self.trainer.default_root_dir, "model"))

    def loss_and_tokens(self, batch):
        """The mean loss, and the number of tokens that it is the mean of. A row's first token is not predicted."""
        return self.model(**batch, use_cache=False).loss, int((batch["labels"][:, 1:] != IGNORED).sum())

    def training_step(self, batch):
        loss, tokens = self.loss_and_tokens(batch)
        # With the weight, every token counts the same, whichever rank and batch it falls in.
        return {"loss": loss, "loss_weight": tokens}

    def validation_step(self, batch):
        loss, tokens = self.loss_and_tokens(batch)
        self.log("held_out_loss", loss, batch_size=tokens, sync_dist=True, prog_bar=True)

    def configure_optimizers(self):
        vectors = [name for name, param in self.named_parameters() if param.dim() < 2]
        optimizer = torch.optim.AdamW(group_optimizer_params(self, vectors, 0.1), self.lr)
        warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / (self.warmup_steps + 1), 1))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": warmup, "interval": "step"}}


class TextFile(L.LightningDataModule):
    """Each paragraph is a sample, or several if it is long. The last tenth of the samples is held out.

    A file that cannot be used ends the command with a message and no traceback.

    Args:
        path: Plain text, with blank lines between paragraphs.
        batch_size: Of one rank.
        max_tokens: The length of the longest sample.
    """

    def __init__(self, path: str, batch_size: int = 4, max_tokens: int = 256):
        super().__init__()
        if max_tokens < 2:
            raise SystemExit(f"max_tokens={max_tokens} leaves no token to predict. Pass 2 or more.")
        self.path, self.batch_size, self.max_tokens = path, batch_size, max_tokens
        self.paragraphs = read_paragraphs(Path(path).expanduser())

    def setup(self, stage):
        tokenizer, samples = self.trainer.lightning_module.tokenizer, []
        for ids in tokenizer(self.paragraphs, verbose=False)["input_ids"]:
            ids = torch.tensor([*ids, tokenizer.eos_token_id])
            # Each piece starts with the last token of the one before, so that this cut costs no prediction.
            samples += [ids[start : start + self.max_tokens] for start in range(0, len(ids) - 1, self.max_tokens - 1)]
        if len(samples) < 2:
            raise SystemExit(f"{self.path} is too short: it needs a paragraph to train on, and one to hold out.")
        cut = len(samples) * 9 // 10
        self.train_set, self.held_out_set = samples[:cut], samples[cut:]

    def train_dataloader(self):
        return DataLoader(self.train_set, self.batch_size, shuffle=True, collate_fn=pad)

    def val_dataloader(self):
        return DataLoader(self.held_out_set, self.batch_size, collate_fn=pad)


def pad(samples):
    labels = pad_sequence(samples, batch_first=True, padding_value=IGNORED)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels != IGNORED, "labels": labels}


def read_paragraphs(path):
    if not path.is_file():
        raise SystemExit(f"There is no text file at {path.absolute()}. Name yours with --data.path.")
    raw = path.read_bytes()
    try:
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not Unicode text, from byte {error.start} on. Save it as UTF-8.") from None
    text = "\n".join(line.rstrip() for line in text.splitlines()).strip("\n")
    if not text:
        raise SystemExit(f"{path} has no text in it.")
    return re.split(r"\n{2,}", text)
