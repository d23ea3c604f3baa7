"""Small language models, their data, and a plain loop for them. It uses neither Lightning nor the package."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.oracle import between, snapshot

WORDS, WIDTH, HEAD = 23, 32, 4
# No mesh divides it.
LENGTH = 11
GLOBAL_BATCH = 4
PLAN = {"blocks.*.qkv": "column:3", "blocks.*.out": "row", "blocks.*.up": "column", "blocks.*.down": "row"}


class Block(nn.Module):
    """A fused projection, biases, a norm inside attention, and rotary tables as an argument."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.second, self.of_heads = (
            nn.LayerNorm(WIDTH),
            nn.LayerNorm(WIDTH),
            nn.LayerNorm(HEAD, bias=False),
        )
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def heads(self, tensor):
        return tensor.unflatten(-1, (-1, HEAD)).transpose(1, 2)

    def forward(self, hidden, angles, mask):
        query, key, value = map(self.heads, self.qkv(self.first(hidden)).chunk(3, -1))
        query, key = (
            (each * angles.cos() + each.flip(-1) * angles.sin()).to(value.dtype) for each in (self.of_heads(query), key)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, mask)
        hidden = hidden + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        return hidden + self.down(F.gelu(self.up(self.second(hidden))))


class Decoder(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.blocks = nn.ModuleList(block() for _ in range(2))
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.2)

    def forward(self, input_ids, attention_mask):
        places = torch.arange(input_ids.shape[1], device=input_ids.device)
        mask = (places[:, None] >= places) & attention_mask.bool()[:, None, None]
        hidden, angles = self.embedding(input_ids), places[:, None] / torch.arange(1, HEAD + 1, device=places.device)
        for block in self.blocks:
            hidden = block(hidden, angles.to(hidden.dtype), mask)
        return self.head(hidden)


class TorchsOwn(nn.Module):
    """With the sequence first."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 48, dropout=0.0, activation="gelu")
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, input_ids, attention_mask):
        future = torch.ones(input_ids.shape[1], input_ids.shape[1], dtype=torch.bool, device=input_ids.device).triu(1)
        return self.head(self.encoder(self.embedding(input_ids.T), future, attention_mask == 0)).transpose(0, 1)


def of_transformers(kind, **settings):
    import transformers

    sizes = {"vocab_size": WORDS, "hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": HEAD}
    tokens = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None, "tie_word_embeddings": True}
    config = getattr(transformers, f"{kind}Config")(**sizes | heads | tokens | {"initializer_range": 0.2} | settings)
    return getattr(transformers, f"{kind}ForCausalLM")(config)


def with_lora():
    import peft

    config = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(of_transformers("Llama"), config)


def recomputing(use_reentrant):
    net = of_transformers("Llama", use_cache=False)
    net.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    return net


NETS = {
    "plain": Decoder,
    "torch": TorchsOwn,
    "llama": partial(of_transformers, "Llama"),
    "qwen3": partial(of_transformers, "Qwen3"),
    "phi3": partial(of_transformers, "Phi3"),
    "few keys": partial(of_transformers, "Llama", num_key_value_heads=2),
    "packed": partial(of_transformers, "Llama", use_cache=False),
    "lora": with_lora,
    "recomputing": partial(recomputing, False),
    "reentrant": partial(recomputing, True),
}
PLANS = {"plain": PLAN, "torch": {"linear1": "column", "linear2": "row"}}


def samples(count, packed=False):
    """Padded to different lengths, or two sequences in each row."""
    generator, places = torch.Generator().manual_seed(1), torch.arange(LENGTH)
    made = []
    for number in range(count):
        edge = LENGTH - number % 5
        extra = {"position_ids": places % (edge - 3)} if packed else {"attention_mask": (places < edge).long()}
        made.append({"input_ids": torch.randint(WORDS, (LENGTH,), generator=generator), **extra})
    return made


def token_losses(net, batch):
    """Each token's loss, with 0 for padding, and how many count."""
    output = net(**batch)
    logits, counts = getattr(output, "logits", output), batch.get("attention_mask", batch["input_ids"] >= 0)[:, 1:]
    losses = F.cross_entropy(logits[:, :-1].float().transpose(1, 2), batch["input_ids"][:, 1:], reduction="none")
    return losses * counts, counts.sum()


def mean_loss(net, batch):
    losses, count = token_losses(net, batch)
    return losses.sum() / count


def _call_cast(net, dtype, **batch):
    return torch.func.functional_call(net, {name: param.to(dtype) for name, param in net.named_parameters()}, (), batch)


@dataclass(frozen=True)
class Case:
    net: str = "plain"
    optimizer: str = "SGD"
    steps: int = 3
    accumulate: int = 1
    clip: float | None = None

    def make_net(self):
        torch.manual_seed(0)
        return NETS[self.net]()

    def make_optimizer(self, net):
        settings = {"SGD": {"lr": 0.05, "momentum": 0.9}, "AdamW": {"lr": 0.01, "eps": 1e-3}}
        params = [param for param in net.parameters() if param.requires_grad]
        return getattr(torch.optim, self.optimizer)(params, **settings.get(self.optimizer, {}))

    def data(self):
        return samples(self.steps * self.accumulate * GLOBAL_BATCH, packed=self.net == "packed")

    def reference(self, loss_of=mean_loss, before_step=None, after_step=None, parts=1, autocast=None, masters=None):
        """The last three are as in `oracle.train`, but that a batch is never split."""
        net = self.make_net()
        optimizer, start = self.make_optimizer(net), snapshot(net)
        result = between(start, {}, partial(self.reference, loss_of, before_step, after_step))
        for batch in torch.utils.data.DataLoader(self.data(), GLOBAL_BATCH * self.accumulate):
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                loss = loss_of(partial(_call_cast, net, masters) if masters else net, batch)
            loss.backward()
            if before_step:
                before_step(net)
            if self.clip:
                nn.utils.clip_grad_norm_(net.parameters(), self.clip)
            optimizer.step()
            optimizer.zero_grad()
            if after_step:
                after_step(net)
        result.end, result.optimizer = snapshot(net), optimizer.state_dict()
        return result
