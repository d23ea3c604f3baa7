"""A small language model for the `stoke` command."""

from tests.support.models.decoders import Case
from tests.support.runs.mesh import Grid, LanguageModel


class Model(LanguageModel):
    def __init__(self, net: str = "plain", branches: bool = False, pretrained: str = ""):
        super().__init__(Case(net, "AdamW", steps=12), Grid())
        self.branches = branches
        if pretrained:
            from transformers import AutoModelForCausalLM

            self.net = AutoModelForCausalLM.from_pretrained(pretrained).train()

    def training_step(self, batch):
        output = super().training_step(batch)
        self.log("loss", output["loss"].item())
        return None if self.branches and output["loss"] > 100 else output
