"""`stoke export --adapter`, against the model that was trained."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from _stoke_command import main
from stoke_lightning import StokeCheckpointIO, export_adapter, full_weights
from stoke_lightning.callbacks import WeightEMA
from tests.support.models.adapted import Base, Tuned, logits, save_pretrained
from tests.support.runs.checkpoints import FIXTURES
from tests.support.training import assert_identical, make_trainer


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return Base(save_pretrained(tmp_path_factory.mktemp("base")), storage=None)


def with_config(name, settings, base):
    import peft

    torch.manual_seed(0)
    return peft.get_peft_model(base.load(), getattr(peft, name)(**settings)).train()


def with_trained_norms(base):
    model = base.adapted()
    model.base_model.model.model.norm.requires_grad_()
    return model


def with_a_frozen_half(base):
    model = base.adapted(seed=7)
    for name, param in model.named_parameters():
        param.requires_grad_("lora_B" in name)
    return model


def injected(base):
    from peft import LoraConfig

    model = base.load()
    model.add_adapter(LoraConfig(r=2, target_modules=["v_proj"]))
    return model.train()


def compiled(base):
    model = base.adapted()
    layers = model.base_model.model.model.layers
    layers[0].mlp = torch.compile(layers[0].mlp, backend="eager")
    return model


BUILDS = {
    "lora": Base.adapted,
    "modules_to_save": partial(with_config, "LoraConfig", {"modules_to_save": ["input_layernorm"]}),
    "biases": partial(with_config, "LoraConfig", {"target_modules": ["q_proj"], "bias": "all"}),
    "dora": partial(with_config, "LoraConfig", {"target_modules": ["down_proj"], "use_dora": True}),
    "ia3": partial(with_config, "IA3Config", {}),
    "trained norms": with_trained_norms,
    "frozen half": with_a_frozen_half,
    "injected": injected,
    "compiled": compiled,
}


def fit(strategy, build, path, trainable_only=False, ema=False):
    module, plugin = Tuned(build), StokeCheckpointIO("folder", trainable_only=trainable_only)
    module.on_train_end = lambda: trainer.save_checkpoint(path, weights_only=not ema)
    trainer = make_trainer(strategy, max_epochs=1, plugins=[plugin], callbacks=[WeightEMA(0.5)], limit_val_batches=0)
    trainer.fit(module)
    with full_weights(module, ema=ema), torch.compiler.set_stance("force_eager"):
        return logits(module.model)


def assert_loads(base, folder, expected):
    from peft import PeftModel

    assert not torch.allclose(logits(base.load()), expected, atol=1e-3)
    assert_identical(expected, logits(PeftModel.from_pretrained(base.load(), folder)))


@pytest.mark.parametrize("trainable_only", [False, True])
@pytest.mark.parametrize("name", BUILDS)
def test_the_folder_gives_the_trained_model(run, base, name, trainable_only, tmp_path):
    expected = run(fit, "stoke_fsdp", partial(BUILDS[name], base), tmp_path / "a.ckpt", trainable_only)[0]
    assert main(["export", str(tmp_path / "a.ckpt"), str(tmp_path / "out"), "--adapter"]) == 0
    assert_loads(base, tmp_path / "out", expected)


def test_the_file_is_the_one_that_peft_writes(base, tmp_path):
    model = base.adapted()
    fit("stoke_single", lambda: model, tmp_path / "a.ckpt")
    export_adapter(tmp_path / "a.ckpt", tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert_identical(*(load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "theirs")))


def test_the_average_of_one_of_two_adapters(base, tmp_path, capsys):
    from peft import LoraConfig

    model = base.adapted()
    model.add_adapter("second", LoraConfig(r=2, target_modules=["v_proj"]))
    model.set_adapter("second")
    expected = fit("stoke_single", lambda: model, tmp_path / "a.ckpt", trainable_only=True, ema=True)
    words = ["export", str(tmp_path / "a.ckpt"), str(tmp_path / "out"), "--ema", "--prefix=model", "--adapter"]
    assert main([*words, "second"]) == 0
    assert_loads(base, tmp_path / "out", expected)
    assert all("v_proj" in key for key in load_file(tmp_path / "out/adapter_model.safetensors"))
    assert main([*words, "third"]) == 2 and "['default', 'second'] under prefix='model'" in capsys.readouterr().err
    assert main(["inspect", words[1]]) == 0
    shown = capsys.readouterr().out
    assert "second of 'model'" in shown and "29 tensors of the frozen base" in shown


def test_mistakes_are_named_and_write_nothing(base, tmp_path):
    prompt = partial(with_config, "PromptTuningConfig", {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}, base)
    fit("stoke_single", prompt, tmp_path / "a.ckpt")
    for source, target, message in [
        (tmp_path / "a.ckpt", "out", "cannot be exported .*learned prompt.*save_pretrained"),
        (tmp_path / "a.ckpt", "a.ckpt", "is a file or a checkpoint"),
        (FIXTURES / "version2.ckpt", "out", "names no peft adapter"),
    ]:
        with pytest.raises(ValueError, match=message):
            export_adapter(source, tmp_path / target)
    assert [path.name for path in tmp_path.iterdir()] == ["a.ckpt"]
