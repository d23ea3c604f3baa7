"""Language models from transformers, in a LightningModule that knows nothing of the strategy."""

import copy

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

from stoke_lightning import StokeCheckpointIO, export_safetensors, full_weights
from stoke_lightning.callbacks import WeightEMA
from stoke_lightning.modules.staging import is_staged
from tests.support.callbacks.weight_ema import averaged
from tests.support.oracle import Reference, snapshot
from tests.support.ranks import rank, world_size
from tests.support.training import SHARDED_WEIGHTS, STRATEGIES, assert_identical, assert_matches, make_trainer

STEPS, PROMPT = 3, torch.tensor([[3, 1, 4]])
GREEDY = {"do_sample": False, "pad_token_id": 0, "eos_token_id": None}


def gpt2(width=24):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(vocab_size=51, n_positions=16, n_embd=width, n_layer=3, n_head=2, **no_dropout))


def wide_gpt2():
    return gpt2(width=128)


def llama():
    """Its rotary frequencies are a buffer that no checkpoint holds."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 130, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=51, tie_word_embeddings=True, **sizes))


def lora():
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(gpt2(), LoraConfig(r=3, target_modules=["c_attn"], fan_in_fan_out=True))
    model.gradient_checkpointing_enable()
    return model


def reentrant_lora():
    model = lora()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.enable_input_require_grads()
    return model


def texts():
    return torch.randint(51, (STEPS, 6, 9), generator=torch.Generator().manual_seed(2))


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def plain_loop(build):
    model = build().train()
    reference, optimizer = Reference(snapshot(model), {}, {}, [], [], [], []), make_optimizer(model)
    for tokens in texts():
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        reference.weights.append(snapshot(model))
    reference.end = snapshot(model)
    return reference, model.eval()


class Language(L.LightningModule):
    def __init__(self, model=None):
        super().__init__()
        self.model = model

    def training_step(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def train_dataloader(self):
        return DataLoader(texts()[:, rank() :: world_size()], batch_size=None)

    def configure_optimizers(self):
        return make_optimizer(self.model)

    def on_train_end(self):
        names = {param: name for name, param in self.named_parameters()}
        self.with_state = {names[param] for param in self.trainer.optimizers[0].state}
        self.units = {unit.name: len(unit.slots) for unit in getattr(self.trainer.strategy.engine, "units", ())}


def fit(strategy, build, precision=None, settings=None):
    module = Language(build())
    make_trainer(strategy, precision, settings=settings, max_epochs=1).fit(module)
    return snapshot(module.model), module.units, module.with_state


@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_it_is_sharded_by_its_blocks_with_the_tie_in_one_unit(run, strategy, precision):
    states, units, _ = zip(*run(fit, strategy, gpt2, precision), strict=True)
    assert_matches(plain_loop(gpt2)[0], states, precision)
    blocks = {"": 4, **{f"model.transformer.h.{index}": 12 for index in range(3)}}
    assert units[0] == (blocks if strategy in SHARDED_WEIGHTS else {})


@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS)
def test_units_by_class_name(run, strategy):
    states, units, _ = zip(*run(fit, strategy, llama, settings={"units": ["LlamaMLP"]}), strict=True)
    assert_matches(plain_loop(llama)[0], states)
    assert list(units[0]) == ["", "model.model.layers.0.mlp", "model.model.layers.1.mlp"]


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("build", [lora, reentrant_lora])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_lora_on_a_frozen_base_with_gradient_checkpointing(run, strategy, build):
    states, _, with_state = zip(*run(fit, strategy, build), strict=True)
    assert_matches(plain_loop(build)[0], states)
    assert len(set().union(*with_state)) == 6
    assert all("lora_" in name for name in set().union(*with_state))


class Exports(Language):
    def on_train_end(self):
        for ema in (False, True):
            with full_weights(self, ema=ema):
                if self.trainer.is_global_zero:
                    self.model.save_pretrained(self.folder / str(ema))
                    self.text = self.model.eval().generate(PROMPT, max_new_tokens=6, **GREEDY)


def export(strategy, precision, folder):
    module = Exports(gpt2())
    module.folder, module.text = folder, None
    make_trainer(strategy, precision, max_epochs=1, callbacks=[WeightEMA(0.5)]).fit(module)
    return module.text, snapshot(module.model)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_save_pretrained_and_generate_on_one_rank(run, strategy, tmp_path):
    from transformers import GPT2LMHeadModel

    text, final = run(export, strategy, "stoke_apex_o2", tmp_path)[0]
    master, average = (GPT2LMHeadModel.from_pretrained(tmp_path / str(ema)) for ema in (False, True))
    assert master.lm_head.weight is master.transformer.wte.weight
    assert_identical(final, snapshot(master))
    assert_matches(averaged(plain_loop(gpt2)[0], [0, 0.5, 0.5]), [snapshot(average)], "stoke_apex_o2")
    assert torch.equal(text, average.generate(PROMPT, max_new_tokens=6, **GREEDY))


class Generates(Language):
    def validation_step(self, batch):
        self.text = self.model.generate(PROMPT, max_new_tokens=2 + 5 * rank(), **GREEDY)
        self.log("length", float(self.text.numel()), sync_dist=True)

    def val_dataloader(self):
        return DataLoader([0, 1])


def generate(strategy, settings):
    module, trainer = Generates(gpt2()), make_trainer(strategy, settings=settings, max_epochs=1)
    trainer.fit(module)
    during = module.text
    trainer.validate(module, verbose=False)
    assert torch.equal(during, module.text)
    return during


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [*((s, {}) for s in STRATEGIES), *((s, {"gather_weights": False}) for s in SHARDED_WEIGHTS)],
)
def test_generating_texts_of_different_lengths_in_validation(run, strategy, settings):
    model = plain_loop(gpt2)[1]
    for index, text in enumerate(run(generate, strategy, settings)):
        assert torch.equal(text, model.generate(PROMPT, max_new_tokens=2 + 5 * index, **GREEDY))


class BuiltLate(Generates):
    """Notes whether every large weight lay in a file whenever the module was whole, and that it never runs whole."""

    def __init__(self, build):
        super().__init__()
        self.build, self.on_disk = build, []

    def configure_model(self):
        self.model = self.model or self.build()

    def note(self):
        large = [param for param in self.parameters() if param.nbytes >= 2**16]
        self.on_disk.append(bool(large) and all(map(is_staged, large)))

    def configure_optimizers(self):
        self.note()
        return super().configure_optimizers()

    def on_validation_epoch_end(self):
        assert not any(unit.placed for unit in getattr(self.trainer.strategy.engine, "units", ())[1:])


def fit_built_late(strategy, build, folder):
    module = BuiltLate(build)
    settings = {"staging_dir": folder} if strategy in SHARDED_WEIGHTS else {}
    make_trainer(strategy, settings=settings, max_epochs=1).fit(module)
    module.note()
    assert_identical(snapshot(module.model), snapshot(copy.deepcopy(module.model)))
    return snapshot(module.model), module.on_disk


class Pretrained:
    def __init__(self, folder):
        self.folder = folder

    def __call__(self):
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(self.folder).train()


@pytest.mark.parametrize("pretrained", [False, True])
@pytest.mark.parametrize("strategy", ["stoke_ddp", *SHARDED_WEIGHTS])
def test_a_model_built_in_configure_model_gets_the_same_weights_and_stays_out_of_memory(
    run, strategy, pretrained, tmp_path
):
    wide_gpt2().save_pretrained(tmp_path / "model")
    build = Pretrained(tmp_path / "model") if pretrained else wide_gpt2
    states, on_disk = zip(*run(fit_built_late, strategy, build, tmp_path), strict=True)
    assert_matches(plain_loop(wide_gpt2)[0], states)
    assert on_disk[0] == [strategy in SHARDED_WEIGHTS] * 2
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def from_meta(strategy, path):
    module = BuiltLate(None)
    with torch.device("meta"):
        module.model = llama()
    trainer = make_trainer(strategy, max_epochs=1, limit_val_batches=0)
    trainer.fit(module, ckpt_path=path)
    assert module.model.lm_head.weight is module.model.model.embed_tokens.weight
    return snapshot(module.model), module.on_disk


def save_before_training(path):
    trainer = make_trainer("stoke_single", max_epochs=0)
    trainer.fit(Language(llama()))
    trainer.save_checkpoint(path)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_model_on_the_meta_device_takes_its_weights_from_a_checkpoint(run, strategy, tmp_path):
    save_before_training(tmp_path / "a.ckpt")
    states, on_disk = zip(*run(from_meta, strategy, tmp_path / "a.ckpt"), strict=True)
    assert_matches(plain_loop(llama)[0], states)
    assert on_disk[0] == [strategy in SHARDED_WEIGHTS]


def test_without_a_checkpoint_it_is_initialised_as_transformers_does(run):
    states = [state for state, _ in run(from_meta, "stoke_fsdp", None)]
    assert_identical(*states)
    expected = plain_loop(llama)[0].end
    for key, value in states[0].items():
        assert float(value.norm()) == pytest.approx(float(expected[key].norm()), rel=0.1)


class ShardsItself(Language):
    def configure_model(self):
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        self.model = fully_shard(gpt2(), mesh=DeviceMesh.from_group(torch.distributed.group.WORLD, "cpu"))


def refuse(strategy):
    with pytest.raises(ValueError, match=r"'model.transformer.wte.weight' is sharded already.*`units`"):
        make_trainer(strategy).fit(ShardsItself())


@pytest.mark.parametrize("strategy", ["stoke_ddp", *SHARDED_WEIGHTS])
def test_a_module_that_shards_itself_is_refused(run, strategy):
    run(refuse, strategy)


def fit_and_save(strategy, format, path):
    trainer = make_trainer(strategy, max_epochs=1, callbacks=[WeightEMA(0.5)], plugins=[StokeCheckpointIO(format)])
    trainer.fit(Language(wide_gpt2()))
    trainer.save_checkpoint(path)


@pytest.mark.parametrize("format", ["file", "folder"])
def test_from_pretrained_loads_an_exported_checkpoint(run, format, tmp_path):
    run(fit_and_save, "stoke_fsdp", format, tmp_path / "a.ckpt")
    reference, model = plain_loop(wide_gpt2)
    for ema, expected in ((False, reference), (True, averaged(reference, [0, 0.5, 0.5]))):
        model.config.save_pretrained(folder := tmp_path / f"ema={ema}")
        export_safetensors(tmp_path / "a.ckpt", folder / "model.safetensors", prefix="model.", ema=ema)
        loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        assert loaded.lm_head.weight is loaded.transformer.wte.weight
        assert_matches(expected, [snapshot(loaded)])


class ExportsAlone(Language):
    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            self.model.save_pretrained(self.folder)
            self.text = self.model.eval().generate(PROMPT, max_new_tokens=6, **GREEDY)


def export_alone(strategy, folder):
    module = ExportsAlone(gpt2())
    module.folder, module.text = folder, None
    make_trainer(strategy, max_epochs=1).fit(module)
    return module.text


@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS)
def test_one_rank_alone_saves_and_generates(run, strategy, tmp_path):
    reference, model = plain_loop(gpt2)
    assert torch.equal(run(export_alone, strategy, tmp_path)[0], model.generate(PROMPT, max_new_tokens=6, **GREEDY))
    assert_matches(reference, [snapshot(type(model).from_pretrained(tmp_path))])
