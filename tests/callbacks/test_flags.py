"""GlobalFlags, ScopedTrainFlags, ScopedValidateFlags and DebugArgsPath."""

from collections import defaultdict
from contextlib import nullcontext

import pytest
import torch
from torch import backends

from stoke_lightning import StokeDeepSpeedStrategy
from stoke_lightning.callbacks.training.flags import DebugArgsPath, GlobalFlags, ScopedTrainFlags, ScopedValidateFlags
from tests.support.training import Model, make_trainer


def state():
    return backends.cudnn.benchmark, backends.cuda.flash_sdp_enabled(), backends.mkldnn.matmul.fp32_precision


class Looks(Model):
    def __init__(self, fails_in=None):
        super().__init__()
        self.seen, self.fails_in = defaultdict(set), fails_in

    def look(self, place):
        self.seen[place].add(state())
        if place == self.fails_in and self.global_step:
            raise ValueError("a bad sample")

    def on_before_optimizer_step(self, optimizer):
        self.look("train")

    def validation_step(self, batch):
        self.look("validate")

    def test_step(self, batch):
        self.look("test")


def scopes(strategy, order, fails_in=None):
    callbacks = [
        ScopedValidateFlags({"mkldnn.matmul.fp32_precision": "tf32"}),
        ScopedTrainFlags(
            {"mkldnn.matmul.fp32_precision": "ieee", "cuda.flash_sdp_enabled": False, "cudnn.benchmark": False}
        ),
        GlobalFlags({"cudnn.benchmark": True}),
    ]
    model, before = Looks(fails_in), state()
    trainer = make_trainer(strategy, callbacks=callbacks[::order], val_check_interval=4)
    with pytest.raises(ValueError, match="a bad sample") if fails_in else nullcontext():
        trainer.fit(model)
        assert state() == before
        trainer.validate(model, verbose=False)
        assert state() == before
        trainer.test(model, verbose=False)
    assert state() == before == (False, True, "none")
    return dict(model.seen)


@pytest.mark.parametrize(("strategy", "order"), [("auto", 1), ("stoke_fsdp", -1)])
def test_each_scope_has_its_own_flags_in_any_order(run, strategy, order):
    for seen in run(scopes, strategy, order):
        assert seen == {
            "train": {(False, False, "ieee")},
            "validate": {(True, True, "tf32")},
            "test": {(True, True, "none")},
        }


@pytest.mark.parametrize("place", ["train", "validate"])
def test_flags_are_restored_after_an_exception(place):
    assert scopes("stoke_single", 1, place)["train"] == {(False, False, "ieee")}


def test_a_flag_that_changes_others_is_undone_with_them():
    def precisions():
        owners = backends, backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv, backends.cudnn.conv
        return torch.get_float32_matmul_precision(), [owner.fp32_precision for owner in owners]

    try:
        for matmul in (None, "medium"):
            if matmul:
                torch.set_float32_matmul_precision(matmul)
            for flags in (
                {"cuda.matmul.allow_tf32": not matmul},
                {"fp32_precision": "tf32"},
                {"cuda.matmul.fp32_precision": "ieee"},
            ):
                before = precisions()
                make_trainer("stoke_single", max_steps=1, limit_val_batches=0, callbacks=[GlobalFlags(flags)]).fit(
                    Model()
                )
                assert precisions() == before
    finally:
        torch.set_float32_matmul_precision("highest")
        backends.cuda.matmul.fp32_precision = backends.mkldnn.matmul.fp32_precision = "none"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            {"cudnn.benchmrk": True},
            r"Did you mean 'cudnn\.benchmark'.* are: .*cuda\.matmul\.allow_tf32, .*mkldnn\.enabled",
        ),
        ({"cudnn.is_available": True}, "has no flag"),
        ({"quantized.supported_engines": "x86"}, "has no flag"),
        ({"cudnn.benchmark": "1e-3"}, r"cudnn\.benchmark='1e-3' is not valid: pass True or False"),
        ({"cudnn.fp32_precision": True}, "pass a string"),
        ({"cudnn.benchmark": True, "cudnn.fp32_precision": "tf16"}, r"cudnn\.fp32_precision='tf16' is not valid"),
        ({"cudnn.benchmark": True, "cudnn": {"Benchmark": False}}, "given twice"),
        ("flags.yaml", "a file as `path`"),
    ],
)
def test_bad_flags_are_refused_at_once(flags, message):
    with pytest.raises(ValueError, match=message):
        GlobalFlags(flags)
    assert not backends.cudnn.benchmark


YAML = "# für Tests\ncudnn.benchmark: true\ncuda:\n  matmul.fp32_precision: tf32\n"
JSON = '{\n\t"cudnn.benchmark": true,\n\t"cuda": {"matmul.fp32_precision": "tf32"}\n}\n'


@pytest.mark.parametrize(("name", "text"), [("flags.yml", YAML), ("FLAGS.JSON", JSON)])
def test_files_as_people_save_them(name, text, tmp_path):
    path, prefixed = tmp_path / name, text.replace("cudnn", "torch.backends.cuDNN").replace("tf32", "TF32")
    for spelling in (text, text.replace("\n", "\r\n"), text.replace("true", '"True "'), prefixed):
        for encoding in ("utf-8", "utf-8-sig", "utf-16"):
            path.write_bytes(spelling.encode(encoding))
            assert DebugArgsPath(str(path)).flags == {"cudnn.benchmark": True, "cuda.matmul.fp32_precision": "tf32"}
    assert ScopedTrainFlags({"cudnn.benchmark": False}, path=path).flags["cudnn.benchmark"] is False


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", YAML.encode("cp1252"), "Save it as UTF-8"),
        ("a.yaml", b"cudnn.benchmark=true", "must map flags to values"),
        ("a.yaml", b"cudnn:\n\tbenchmark: true", r"(?s)not valid YAML.*\\t.*line 2"),
        ("a.yaml", b"cudnn.benchmark: true\ncudnn.benchmark: false", "twice, at lines 1 and 2"),
        ("a.yaml", YAML.replace(": true", ":\xa0true").encode(), "no-break space"),
        ("a.yaml", b"cudnn.benchmark:", "pass True or False"),
        ("a.json", b'{"cudnn.benchmark": true,}', "not valid JSON.*line 1"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message) as error:
        DebugArgsPath(tmp_path / name)
    assert name in str(error.value)


def test_an_empty_file_gets_a_warning(tmp_path):
    (tmp_path / "a.yaml").touch()
    with pytest.warns(UserWarning, match="holds no flags"):
        DebugArgsPath(tmp_path / "a.yaml")


ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("name", "content", "limit"),
    [
        ("aliases.yaml", ALIASES, "100,000 values"),
        ("deep.yaml", "[" * 200, "50 levels"),
        ("deep.json", '{"a":' * 100_000, "50 levels"),
        ("long.json", "[" + "1," * 200_000 + "1]", "100,000 values"),
        ("large.json", " " * 2**20 + "{}", "1 MiB"),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_past_a_limit_is_refused(name, content, limit, tmp_path):
    (path := tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=f"{name} .*{limit}"):
        GlobalFlags(path=path)
    if name.endswith(".json"):
        with pytest.raises(ValueError, match=f"{name} .*{limit}"):
            StokeDeepSpeedStrategy(config=path)
