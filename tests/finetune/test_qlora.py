"""LoRA on a 4-bit base of bitsandbytes, against one plain process."""

from functools import partial

import pytest
import torch
from torch import nn

from stoke_lightning import StokeCheckpointIO, export_adapter, full_weights, weight_norm
from tests.support.models.adapted import TEXTS, Base, Tuned, as_bits, logits, plain_loop, save_pretrained
from tests.support.oracle import FP32, Recipe, train
from tests.support.ranks import rank
from tests.support.runs import own_loop
from tests.support.training import (
    SHARDED_WEIGHTS,
    STRATEGIES,
    Model,
    assert_identical,
    assert_matches,
    held_of,
    make_trainer,
)

MAIN = ["stoke_ddp", "stoke_oss_sddp", "stoke_fsdp"]
FORMATS = {
    "uint8": {},
    "bfloat16-fp4-double": {"storage": "bfloat16", "kind": "fp4", "double": True},
    "float32-double": {"storage": "float32", "double": True},
    "float16": {"storage": "float16"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_pretrained(tmp_path_factory.mktemp("base"))


def packed(module):
    return [param for param in module.parameters() if hasattr(param, "quant_state")]


class Watched(Tuned):
    def on_train_end(self):
        self.share = sum(held_of(p).nbytes for p in packed(self)) / sum(p.nbytes for p in packed(self))


def fit(strategy, build, precision=None, late=False, save=None, resume=None, io=None, **arguments):
    module = Watched(build, late)
    trainer = make_trainer(strategy, precision, max_epochs=1, plugins=[StokeCheckpointIO(**io or {})], **arguments)
    if save:
        module.on_train_batch_end = lambda *_: trainer.global_step == 2 and trainer.save_checkpoint(save)
    trainer.fit(module, ckpt_path=resume)
    assert {type(param).__module__ for param in packed(module)} == {"bitsandbytes.nn.modules"}
    return as_bits(module.model.state_dict()), module.share, float(trainer.callback_metrics["val_loss"])


def states(results):
    return [state for state, *_ in results]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_training_and_validation_match_one_process(run, folder, strategy, name):
    base = Base(folder, **FORMATS[name])
    reference = plain_loop(model := base.adapted())
    if base.storage != "uint8":
        assert any(param.isnan().any() for param in packed(model))
    results = run(fit, strategy, base.adapted)
    assert_matches(reference, states(results))
    for _, share, loss in results:
        assert share == pytest.approx(0.5 if strategy in SHARDED_WEIGHTS else 1, abs=0.01)
        assert loss == pytest.approx(model(TEXTS[0], labels=TEXTS[0]).loss.item(), rel=FP32)


@pytest.mark.parametrize(
    "settings",
    [{}, {"activation_checkpointing": True}, {"cpu_offload": True}, {"gather_weights": True}, {"units": "LlamaMLP"}],
    ids=str,
)
def test_three_ranks_and_a_model_that_is_built_late(ranks, folder, settings):
    base = Base(folder, "bfloat16")
    results = ranks(3)(fit, "stoke_fsdp", base.adapted, late=True, settings=settings)
    assert_matches(plain_loop(base.adapted()), states(results))


@pytest.mark.parametrize("strategy", MAIN)
def test_dora_which_dequantizes_the_weight(run, folder, strategy):
    base = Base(folder, lora={"use_dora": True})
    assert_matches(plain_loop(base.adapted()), states(run(fit, strategy, base.adapted)))


@pytest.mark.parametrize("name", ["uint8", "bfloat16-fp4-double", "float32-double"])
@pytest.mark.parametrize("strategy", MAIN)
def test_autocast_with_a_bias_that_bitsandbytes_casts(run, folder, strategy, name):
    base = Base(folder, **FORMATS[name], compute="bfloat16")
    reference = plain_loop(base.adapted(), parts=2, autocast=torch.bfloat16)
    assert_matches(reference, states(run(fit, strategy, base.adapted, "stoke_bf16")))


@pytest.mark.parametrize("compute", ["float32", "bfloat16"])
@pytest.mark.parametrize("strategy", MAIN)
def test_a_base_in_bf16_keeps_its_types_and_resumes_exactly(run, folder, strategy, compute, tmp_path):
    base, path = Base(folder, "bfloat16", compute=compute, dtype="bfloat16"), tmp_path / "a.ckpt"
    reference = plain_loop(base.adapted(), parts=2)
    ends = states(run(fit, strategy, base.adapted, save=path, io={"trainable_only": True}))
    assert_matches(reference, ends)
    assert [value.dtype for value in ends[0].values()] == [value.dtype for value in reference.end.values()]
    assert_identical(*ends, *states(run(fit, strategy, base.adapted, resume=path)))


@pytest.mark.parametrize("precision", ["stoke_deepspeed_bf16", "stoke_apex_o2", "bf16-true"])
@pytest.mark.parametrize("strategy", MAIN)
def test_half_precision_weights_leave_the_codes_alone(run, folder, strategy, precision, tmp_path):
    """The storage type holds the same bytes, so it must not change a bit of the result."""
    ends = []
    for storage in ("uint8", "bfloat16", "float32"):
        base = Base(folder, storage, compute="bfloat16")
        start = as_bits(base.adapted().state_dict())
        ends.append(states(run(fit, strategy, base.adapted, precision, save=tmp_path / "a.ckpt"))[0])
        saved = as_bits(torch.load(tmp_path / "a.ckpt")["state_dict"])
        for key in (key for key in start if f"{key}.absmax" in start):
            assert_identical(start[key], ends[-1][key], saved[f"model.{key}"])
    assert_identical(*({key: value.view(-1) for key, value in end.items()} for end in ends))
    assert all(value.any() and value.isfinite().all() for key, value in ends[0].items() if "lora_B" in key)


@pytest.mark.parametrize("trainable_only", [False, True])
@pytest.mark.parametrize("name", ["uint8", "bfloat16-fp4-double", "float32-double"])
@pytest.mark.parametrize(
    ("first", "second", "kind"),
    [
        ("stoke_fsdp", "stoke_oss_sddp", "file"),
        ("stoke_fsdp", "stoke_ddp", "folder"),
        ("stoke_oss_sddp", "stoke_fsdp", "folder"),
        ("stoke_ddp", "stoke_fsdp", "file"),
    ],
)
def test_save_resume_and_export(run, folder, first, second, kind, name, trainable_only, tmp_path):
    from peft import PeftModel

    base, path = Base(folder, **FORMATS[name]), tmp_path / "a.ckpt"
    io = {"format": kind, "trainable_only": trainable_only}
    run(fit, first, base.adapted, save=path, io=io)
    # A whole checkpoint brings its own base, with its own scales.
    other = base if trainable_only else Base(save_pretrained(tmp_path / "other", seed=1), **FORMATS[name])
    resumed = run(fit, second, partial(other.adapted, seed=5), resume=path, io=io)
    assert_matches(plain_loop(base.adapted()), states(resumed))

    export_adapter(path, tmp_path / "adapter")
    loaded = Tuned.load_from_checkpoint(path, build=partial(other.adapted, seed=5)) if kind == "file" else None
    exported = PeftModel.from_pretrained(base.load(), tmp_path / "adapter")
    assert_matches(plain_loop(base.adapted(), steps=2), [as_bits(exported.state_dict())])
    if loaded is not None:
        assert_identical(logits(loaded.model), logits(exported))
        assert any("absmax" in key for key in torch.load(path)["state_dict"]) != trainable_only


@pytest.mark.parametrize("trainable_only", [False, True])
def test_the_storage_type_may_change_at_a_resume(run, folder, trainable_only, tmp_path):
    path, later = tmp_path / "a.ckpt", Base(folder, "float32")
    run(fit, "stoke_fsdp", Base(folder, "bfloat16").adapted, save=path, io={"trainable_only": trainable_only})
    assert_matches(plain_loop(later.adapted()), states(run(fit, "stoke_fsdp", later.adapted, resume=path)))


@pytest.mark.parametrize(
    ("settings", "trainable_only", "message"),
    [
        ({"kind": "fp4"}, True, r"another base: '.*q_proj.base_layer.weight' has other values"),
        ({"storage": None}, True, r"another base: '.*q_proj.base_layer.weight' is quantized only in that base"),
        ({"storage": None}, False, "Unexpected key.*absmax"),
    ],
)
def test_another_quantization_is_named(folder, settings, trainable_only, message, tmp_path):
    fit("stoke_single", Base(folder).adapted, save=tmp_path / "a.ckpt", io={"trainable_only": trainable_only})
    with pytest.raises((ValueError, RuntimeError), match=message):
        fit("stoke_single", Base(folder, **settings).adapted, resume=tmp_path / "a.ckpt")


def test_a_checkpoint_without_scales_is_not_copied_into_the_codes(folder, tmp_path):
    fit("stoke_single", Base(folder).adapted, save=tmp_path / "a.ckpt")
    saved = torch.load(tmp_path / "a.ckpt")
    saved["state_dict"] = {key: value for key, value in saved["state_dict"].items() if ".weight." not in key}
    torch.save(saved, tmp_path / "a.ckpt")
    with pytest.raises(RuntimeError, match="is a 4-bit weight, and the checkpoint has no scales"):
        fit("stoke_single", Base(folder).adapted, resume=tmp_path / "a.ckpt")


class Inspected(Tuned):
    def on_train_end(self):
        self.norm = weight_norm(self)
        with full_weights(self):
            self.seen = as_bits(self.model.state_dict()), logits(self.model)


def inspect(strategy, build):
    make_trainer(strategy, max_epochs=1).fit(module := Inspected(build))
    return *module.seen, module.norm, as_bits(module.model.state_dict())


@pytest.mark.parametrize("strategy", MAIN)
def test_full_weights_and_the_weight_norm(run, folder, strategy):
    base = Base(folder, "bfloat16", double=True)
    reference = plain_loop(model := base.adapted())
    norm = torch.cat([p.flatten() for p in model.parameters() if not hasattr(p, "quant_state")]).norm()
    for within, scores, its_norm, after in run(inspect, strategy, base.adapted):
        assert_matches(reference, [within, after])
        torch.testing.assert_close((scores, its_norm), (logits(model), norm.detach()))


class ByHand(Model):
    """Its 4-bit layer is quantized by the run. Its codes fill no whole number of fp32 words."""

    def __init__(self, seed):
        from bitsandbytes.nn import Linear4bit

        super().__init__(seed=seed)
        self.net.hidden[2] = Linear4bit(17, 14, bias=False, compute_dtype=torch.float32, quant_type="nf4")
        self.net.hidden.append(nn.Linear(14, 13))


def fit_by_hand(strategy, save=None, resume=None, **io):
    module = ByHand(seed=rank())
    trainer = make_trainer(strategy, plugins=[StokeCheckpointIO(**io)])
    module.on_train_epoch_end = lambda: save and trainer.current_epoch == 0 and trainer.save_checkpoint(save)
    trainer.fit(module, ckpt_path=resume)
    return as_bits(module.net.state_dict())


@pytest.mark.parametrize("trainable_only", [False, True])
@pytest.mark.parametrize("strategy", [*MAIN, "stoke_horovod", "stoke_fairscale_fsdp", "stoke_deepspeed_zero3"])
def test_ranks_that_start_apart_take_the_codes_and_scales_of_rank_0(run, strategy, trainable_only, tmp_path):
    reference = train(Recipe(), net=ByHand(seed=0).net.to("cpu"))
    ends = run(fit_by_hand, strategy, save=tmp_path / "a.ckpt", trainable_only=trainable_only)
    assert_matches(reference, ends)
    assert_identical(ends[0], *run(fit_by_hand, strategy, resume=tmp_path / "a.ckpt"))


def in_a_loop_of_ones_own(path):
    with own_loop.make("fsdp", net=ByHand(seed=0).net) as first:
        saved = first.save(str(path), "a")
    with own_loop.make("fsdp", net=ByHand(seed=1).net) as second:
        second.load(*saved)
    return as_bits(second.model_access.state_dict())


def test_a_load_into_sharded_codes(ranks, tmp_path):
    assert_identical(ByHand(seed=0).net.to("cpu").state_dict(), *ranks(2)(in_a_loop_of_ones_own, tmp_path))


def int8(model):
    from bitsandbytes.nn import Linear8bitLt

    model.net.hidden[2] = Linear8bitLt(17, 13, has_fp16_weights=False)


def of_torchao(model):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model.net.features, Int8WeightOnlyConfig())


def with_a_trained_bias(model):
    from bitsandbytes.nn import Linear4bit

    model.net.features = Linear4bit(7, 13, compute_dtype=torch.bfloat16)


def with_trained_codes(model):
    from bitsandbytes.nn import Linear4bit

    model.extra = Linear4bit(8, 8, quant_storage=torch.float32).to("cpu").requires_grad_()


def on_the_meta_device(model):
    from bitsandbytes.nn import Linear4bit

    model.extra = Linear4bit(8, 8, device="meta")


def repacked(model):
    from bitsandbytes.functional import _convert_weight_packed_for_cpu
    from bitsandbytes.nn import Linear4bit

    model.extra = Linear4bit(64, 64).to("cpu")
    model.extra.weight.data = _convert_weight_packed_for_cpu(model.extra.weight.data, model.extra.quant_state)[0]


@pytest.mark.parametrize(
    ("strategy", "change", "message"),
    [
        ("stoke_single", int8, "'net.hidden.2.weight' is a Int8Params"),
        ("stoke_single", of_torchao, "'net.features.weight' is a .*Tensor, which a Stoke strategy can neither"),
        ("stoke_single", with_a_trained_bias, "'net.features' would cast its trained bias"),
        ("stoke_single", with_trained_codes, "4-bit weight, and cannot be trained"),
        ("stoke_single", on_the_meta_device, "4-bit weight, and is on the meta device"),
        ("stoke_single", repacked, "'extra.weight' is a 4-bit weight, which an evaluation .* repacked"),
        ("stoke_dp", lambda _: None, "4-bit weight, which 'stoke_dp' cannot place"),
        ("stoke_pipe", lambda _: None, "4-bit weight, which 'stoke_pipe' cannot place"),
    ],
)
def test_what_cannot_work_is_refused_before_training(strategy, change, message):
    change(model := ByHand(seed=0))
    trainer = make_trainer(strategy, devices=1 if strategy == "stoke_single" else 2)
    with pytest.raises(ValueError, match=message):
        trainer.fit(model)
    assert trainer.global_step == 0
