"""The model of finetune.py with a LoRA adapter, on a plain or a 4-bit base. lora.yaml puts it in that one's place."""

import torch
from finetune import LanguageModel
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig


class AdaptedModel(LanguageModel):
    """Trains an adapter on each linear layer of the blocks.

    Args:
        name: A model on the Hugging Face Hub, or a folder that `save_pretrained` wrote.
        lr: The learning rate after the warm-up.
        warmup_steps: The optimizer steps over which it rises.
        rank: Of the adapters.
        dtype: Of the frozen base. The adapters are fp32.
        quantize: Hold the base's linear layers in 4 bits (QLoRA).
    """

    def __init__(
        self,
        name: str,
        lr: float = 1e-3,
        warmup_steps: int = 10,
        rank: int = 8,
        dtype: str = "bfloat16",
        quantize: bool = False,
    ):
        super().__init__(name, lr, warmup_steps)
        self.lora = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        self.loading = {"dtype": dtype}
        if quantize:
            self.loading["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=getattr(torch, dtype),
            )

    def configure_model(self):
        if self.model is None:
            base = AutoModelForCausalLM.from_pretrained(self.name, **self.loading)
            self.model = get_peft_model(base, self.lora).train()

    def on_fit_start(self):
        """An adapter needs no copy of the tokenizer and the config."""
