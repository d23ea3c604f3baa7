"""A tiny Llama with a peft adapter, on a plain or a 4-bit base, and a plain loop for it."""

from dataclasses import dataclass, field

import lightning as L
import torch
from torch.utils.data import DataLoader

from tests.support.oracle import between
from tests.support.ranks import rank, world_size

STEPS = 4
TEXTS = torch.randint(51, (STEPS, 6, 9), generator=torch.Generator().manual_seed(2))


def save_pretrained(folder, seed=0):
    """With a tied weight, and with biases in attention."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 67, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=51, tie_word_embeddings=True, attention_bias=True, **sizes))
    for name, param in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(param, std=0.02)
    model.save_pretrained(folder)
    return folder


@dataclass
class Base:
    folder: object
    storage: str | None = "uint8"  # None for a base that is not quantized
    kind: str = "nf4"
    double: bool = False
    compute: str = "float32"
    dtype: str = "float32"
    lora: dict = field(default_factory=dict)

    def load(self):
        from transformers import AutoModelForCausalLM, BitsAndBytesConfig

        config = self.storage and BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_storage=self.storage,
            bnb_4bit_quant_type=self.kind,
            bnb_4bit_use_double_quant=self.double,
            bnb_4bit_compute_dtype=self.compute,
        )
        return AutoModelForCausalLM.from_pretrained(self.folder, dtype=self.dtype, quantization_config=config)

    def adapted(self, seed=0):
        from peft import LoraConfig, get_peft_model

        model = self.load()
        torch.manual_seed(seed)
        config = LoraConfig(**{"r": 3, "target_modules": ["q_proj", "down_proj"], **self.lora})
        return get_peft_model(model, config).train()


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


class Tuned(L.LightningModule):
    """`build` makes the model, at once or in `configure_model`."""

    def __init__(self, build, late=False):
        super().__init__()
        self.build, self.model = build, None if late else build()

    def configure_model(self):
        if self.model is None:
            self.model = self.build()

    def training_step(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def validation_step(self, tokens):
        self.log("val_loss", self.training_step(tokens), sync_dist=True)

    def train_dataloader(self):
        return DataLoader(TEXTS[:, rank() :: world_size()], batch_size=None)

    def val_dataloader(self):
        return DataLoader(TEXTS[:1, rank() :: world_size()], batch_size=None)

    def configure_optimizers(self):
        return make_optimizer(self)


def as_bits(state):
    """With each 4-bit weight as bytes, which compare exactly whatever they would be as floats."""
    return {
        key: (value.detach().view(torch.uint8) if f"{key}.absmax" in state else value.detach()).clone()
        for key, value in state.items()
    }


def plain_loop(model, parts=1, autocast=None, steps=STEPS):
    """The reference of an epoch of `Tuned`. `parts` splits each batch, as ranks do."""
    start, optimizer = as_bits(model.state_dict()), make_optimizer(model)
    for tokens in TEXTS[:steps]:
        optimizer.zero_grad()
        for part in range(parts):
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                loss = model(tokens[part::parts], labels=tokens[part::parts]).loss
            (loss / parts).backward()
        optimizer.step()
    return between(start, as_bits(model.state_dict()))


def logits(model):
    """In training mode, since on some CPUs bitsandbytes repacks its weights for evaluation."""
    with torch.no_grad():
        return model.train()(TEXTS[0]).logits
