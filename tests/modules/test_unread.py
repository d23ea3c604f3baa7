"""Weights that stay in their file until each rank reads its shard, and the one copy that a machine has afterwards."""

import copy
import json
import pickle
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from stoke_lightning import StokeCheckpointIO, load_safetensors
from stoke_lightning.modules import unread
from stoke_lightning.modules.staging import Staging
from stoke_lightning.modules.unread import Stored, is_unread
from tests.support.models.matrices import Model, Net, batches, train_plainly
from tests.support.oracle import snapshot
from tests.support.ranks import rank
from tests.support.snippets import snippets
from tests.support.training import SHARDED_WEIGHTS, assert_identical, assert_matches, make_trainer


def save(net, folder):
    """As transformers does: in several files, and a tied weight under one name."""
    state = {key: value for key, value in net.state_dict().items() if key != "head.weight"}
    files = {key: f"model-{index % 2}.safetensors" for index, key in enumerate(state)}
    folder.mkdir(exist_ok=True)
    for file in set(files.values()):
        save_file({key: value for key, value in state.items() if files[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(Net(), tmp_path_factory.mktemp("model"))


def on_meta(path=None, dtype=torch.float32):
    with torch.device("meta"):
        net = Net(seed=1).to(dtype)
        if path is not None:
            load_safetensors(net, path)
    return net


@contextmanager
def counting():
    """The elements of large weights that this rank reads, besides a digest's few, and those that it stages."""
    counts, read, empty = {"read": 0, "staged": 0}, Stored.read, Staging.empty

    def counted_read(stored, start, stop):
        counts["read"] += stop - start if stop - start > 64 else 0
        return read(stored, start, stop)

    def counted_empty(staging, like):
        counts["staged"] += like.numel() if like.nbytes >= 2**16 else 0
        return empty(staging, like)

    with patch.object(Stored, "read", counted_read), patch.object(Staging, "empty", counted_empty):
        yield counts


def fit(strategy, path, precision=None, dtype=torch.float32, model=Model, ckpt_path=None, **arguments):
    with counting() as counts:
        module = model(on_meta(path, dtype))
        make_trainer(strategy, precision, **{"max_epochs": 1} | arguments).fit(module, ckpt_path=ckpt_path)
    assert module.net.head.weight is module.net.embedding.weight
    assert all(type(param) is nn.Parameter and not vars(param) for param in module.parameters())
    return snapshot(module.net), counts


def assert_each_read_its_shards(counts, dtype=torch.float32):
    large = sum(param.numel() for param in Net().to(dtype).parameters() if param.nbytes >= 2**16)
    assert [its["staged"] for its in counts] == [0] * len(counts)
    assert sum(its["read"] for its in counts) == large
    assert max(its["read"] for its in counts) < 1.01 * large / len(counts)


@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS)
def test_each_rank_reads_only_its_shards_of_safetensors(run, strategy, folder):
    states, counts = zip(*run(fit, strategy, folder), strict=True)
    assert_matches(train_plainly(Net()), states)
    assert_each_read_its_shards(counts)


@pytest.mark.parametrize("strategy", ["auto", "ddp", "stoke_oss_sddp"])
def test_other_strategies_read_them_whole(run, strategy, folder):
    assert_matches(train_plainly(Net()), [state for state, _ in run(fit, strategy, folder)])


@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS)
@pytest.mark.all_variants_only
def test_masters_have_the_files_values_as_the_modules_type_rounds_them(run, strategy, folder):
    for dtype in (torch.float32, torch.bfloat16):
        states, counts = zip(*run(fit, strategy, folder, "stoke_apex_o2", dtype, max_epochs=0), strict=True)
        expected = snapshot(Net().to(dtype).float())
        assert_identical(expected, *({key: value.float() for key, value in its.items()} for its in states))
        assert_each_read_its_shards(counts, dtype)


def save_after_an_epoch(path, format):
    trainer = make_trainer("stoke_single", max_epochs=1, plugins=[StokeCheckpointIO(format)])
    trainer.fit(Model(Net()))
    trainer.save_checkpoint(path)


@pytest.mark.parametrize(("format", "dtype"), [("file", torch.float32), ("folder", torch.bfloat16)])
def test_each_rank_reads_only_its_shards_of_a_checkpoint(run, format, dtype, tmp_path):
    save_after_an_epoch(path := tmp_path / "a.ckpt", format)
    states, counts = zip(*run(fit, "stoke_fsdp", None, None, dtype, ckpt_path=path, max_epochs=2), strict=True)
    assert_matches(train_plainly(Net(), epochs=2), states)
    assert_each_read_its_shards(counts, dtype)


def fit_partly_frozen(strategy, path, precision, dtype):
    with counting() as counts:
        net = Net().to(dtype) if path is None else on_meta(path, dtype)
        net.blocks[0].requires_grad_(False)
        make_trainer(strategy, precision, max_epochs=1).fit(Model(net))
    return snapshot(net), counts


@pytest.mark.parametrize(("precision", "dtype"), [("stoke_deepspeed_bf16", torch.float32), (None, torch.bfloat16)])
def test_frozen_weights_train_and_end_as_in_a_module_that_is_in_memory(run, folder, precision, dtype):
    states, counts = zip(*run(fit_partly_frozen, "stoke_fsdp", folder, precision, dtype), strict=True)
    assert_identical(run(fit_partly_frozen, "stoke_fsdp", None, precision, dtype)[0][0], *states)
    assert sum(its["read"] for its in counts) == sum(
        p.numel() for p in Net().to(dtype).parameters() if p.nbytes >= 2**16
    )


def fit_an_adapter(strategy, folder, path, resumes):
    (net := on_meta(folder)).blocks[:2].requires_grad_(False)
    trainer = make_trainer(strategy, max_epochs=1 + resumes, plugins=[StokeCheckpointIO(trainable_only=True)])
    with patch.object(unread, "_whole", side_effect=AssertionError("a weight was read into memory")):
        trainer.fit(Model(net), ckpt_path=path if resumes else None)
    trainer.save_checkpoint(path)
    return snapshot(net)


def test_a_checkpoint_of_what_trains_leaves_the_base_in_its_file(run, folder, tmp_path):
    (net := Net()).blocks[:2].requires_grad_(False)
    for resumes in (False, True):
        states = run(fit_an_adapter, "stoke_fsdp", folder, tmp_path / "a.ckpt", resumes)
    assert_matches(train_plainly(net, epochs=2), states)
    assert "net.blocks.0.up.weight" not in torch.load(tmp_path / "a.ckpt", weights_only=True)["state_dict"]


def refuse_damage(strategy, path):
    with pytest.raises(ValueError, match=r"net.blocks.1.up.weight.*checksum"):
        make_trainer(strategy).test(Model(on_meta()), ckpt_path=path, verbose=False)


def test_damage_in_one_ranks_shard_stops_all(run, tmp_path):
    save_after_an_epoch(path := tmp_path / "a.ckpt", "folder")
    model = Model(Net(seed=1))
    make_trainer("stoke_single").test(model, ckpt_path=path, verbose=False)
    last_row = model.net.blocks[1].up.weight[-1].detach().numpy().tobytes()
    [file] = path.glob("*/*.distcp")
    file.write_bytes(file.read_bytes().replace(last_row, bytes(len(last_row))))
    run(refuse_damage, "stoke_fsdp", path)


class EditsOnOneRank(Model):
    def configure_optimizers(self):
        if rank() == 0:
            self.net.blocks[0].up.weight.data.mul_(0.5)
        return super().configure_optimizers()


def fit_apart(strategy, folders):
    return fit(strategy, folders[rank()], model=EditsOnOneRank)[0]


def test_where_ranks_differ_they_start_from_rank_0s_weights(run, folder, tmp_path):
    net, other = Net(), Net()
    net.blocks[0].up.weight.data.mul_(0.5)
    other.blocks[1].up.weight.data.neg_()
    assert_matches(train_plainly(net), run(fit_apart, "stoke_fsdp", [folder, save(other, tmp_path)]))


def file_behind(tensor):
    for extent, _, _, _, inode, *_ in map(str.split, Path("/proc/self/maps").read_text().splitlines()):
        start, stop = (int(edge, 16) for edge in extent.split("-"))
        if start <= tensor.data_ptr() < stop:
            return int(inode)


def fit_edit_and_test(strategy, folder, staging_dir):
    model, settings = Model(on_meta(folder)), {"staging_dir": staging_dir}
    trainer = make_trainer(strategy, settings=settings, max_epochs=1)
    trainer.fit(model)
    trainer.save_checkpoint(path := staging_dir.parent / "a.ckpt")
    weight = model.net.blocks[0].up.weight
    inode, before = file_behind(weight), weight.detach().clone()
    weight.data.mul_(2)
    trainer.strategy.barrier()
    assert torch.equal(weight, 2 * before)
    edited = make_trainer(strategy, settings=settings).test(model, verbose=False)
    with counting() as counts:
        loaded = make_trainer(strategy, settings=settings).test(model, ckpt_path=path, verbose=False)
    return inode, edited[0]["loss"], loaded[0]["loss"], counts


def test_after_the_run_ranks_share_one_file_and_keep_their_own_writes(run, folder, tmp_path):
    (staging_dir := tmp_path / "staging").mkdir()
    inodes, edited, loaded, counts = zip(*run(fit_edit_and_test, "stoke_fsdp", folder, staging_dir), strict=True)
    assert inodes[0] == inodes[1] != 0
    assert not list(staging_dir.iterdir())
    assert_each_read_its_shards(counts)
    train_plainly(net := Net())
    for losses in (loaded, edited):
        assert losses == pytest.approx([sum(net(words).item() for words in batches()) / len(batches())] * 2, rel=1e-5)
        net.blocks[0].up.weight.data.mul_(2)


@pytest.mark.parametrize(
    "use",
    [
        *(copy.deepcopy, nn.Parameter, torch.Tensor.detach, torch.Tensor.double, torch.Tensor.cpu),
        lambda weight: pickle.loads(pickle.dumps(weight)),
        lambda weight: torch.from_numpy(weight.detach().numpy()),
        lambda weight: torch.stack([weight, weight])[1],
        lambda weight: torch.Tensor._make_subclass(nn.Parameter, weight.data),
        lambda weight: torch.zeros(weight.shape).copy_(weight),
    ],
)
def test_any_use_sees_the_values(folder, use):
    weight = on_meta(folder).blocks[0].up.weight
    assert is_unread(weight) and isinstance(weight, nn.Parameter)
    assert torch.equal(use(weight).float(), Net().blocks[0].up.weight)


def test_an_unread_weight_shares_its_memory_with_its_state_dict(folder):
    net = on_meta(folder)
    state = net.state_dict()
    assert is_unread(net.embedding.weight)
    state["head.weight"].zero_()
    assert not net.embedding.weight.any()


def test_what_the_file_lacks_is_an_error_or_initialised(folder):
    with torch.device("meta"):
        net = Net()
        net.extra = nn.Linear(200, 200)
    with pytest.raises(ValueError, match=r"module has: extra.weight, extra.bias.*file has: none.*strict=False"):
        load_safetensors(net, folder)
    assert all(param.is_meta for param in net.parameters())
    load_safetensors(net, folder, strict=False)
    assert 0 < net.extra.weight.abs().max() <= 200**-0.5
    del net.extra
    assert_identical(snapshot(Net()), snapshot(net))


def test_wrong_files_are_named(folder, tmp_path):
    with pytest.raises(ValueError, match=r"does not fit this Model.*Pass the submodule"):
        load_safetensors(Model(on_meta()), folder, strict=False)
    with pytest.raises(RuntimeError, match=r"size mismatch for embedding\.weight"):
        load_safetensors(Net(width=5), folder)
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors does not exist"):
        load_safetensors(Net(), tmp_path)
    (cut := tmp_path / "cut.safetensors").write_bytes((folder / "model-0.safetensors").read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"cut\.safetensors is not a whole"):
        load_safetensors(Net(), cut)


class Pretrained(Model):
    """With the manual's `configure_model`, or with `from_pretrained` there."""

    def __init__(self, folder, by_the_manual):
        super().__init__(None, lambda _: torch.optim.SGD(self.parameters(), lr=0.1))
        self.folder, self.by_the_manual, self.model = folder, by_the_manual, None

    def configure_model(self):
        import transformers

        if self.by_the_manual:
            classes = {name: getattr(transformers, name) for name in ("AutoConfig", "AutoModelForCausalLM")}
            exec(snippets("docs/sharding.md")[1], names := {"torch": torch, **classes})
            names["configure_model"](self)
        else:
            self.model = transformers.AutoModelForCausalLM.from_pretrained(self.folder).train()

    def training_step(self, words):
        return self.model(words, labels=words).loss


def fit_pretrained(strategy, folder, by_the_manual):
    with counting() as counts:
        make_trainer(strategy, max_epochs=1).fit(model := Pretrained(folder, by_the_manual))
    return snapshot(model.model), counts


@pytest.mark.parametrize("by_the_manual", [True, False])
def test_a_hugging_face_folder_in_bf16_is_neither_staged_nor_read_whole(run, by_the_manual, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 192, "intermediate_size": 191, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=201, tie_word_embeddings=True, **sizes))
    copy.deepcopy(model).bfloat16().save_pretrained(tmp_path, max_shard_size="200KB")
    for param in model.parameters():
        param.data = param.data.bfloat16().float()
    forward = model.forward
    model.forward = lambda words: forward(words, labels=words).loss
    states, counts = zip(*run(fit_pretrained, "stoke_fsdp", tmp_path, by_the_manual), strict=True)
    large = sum(param.numel() for param in model.parameters() if param.ndim == 2)
    assert counts == ({"read": large // 2, "staged": 0},) * 2
    assert_matches(train_plainly(model, lambda net: torch.optim.SGD(net.parameters(), lr=0.1)), states)
