"""The README's commands, with a tiny model in a folder in place of the pretrained one."""

import random
from types import SimpleNamespace

import pytest
import torch

from tests.support.examples import as_a_clone, commands, execute
from tests.support.oracle import FP32, between, snapshot
from tests.support.training import assert_matches

WORDS = ["<end>", "You", "may", "copy", "and", "share", "this", "work", "as", "it", "is"]


def tiny_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")


def tiny_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 30, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), tie_word_embeddings=True, eos_token_id=0, **sizes))


def mean_over_tokens(model, paragraphs):
    rows = [torch.tensor([[*map(WORDS.index, words), 0]]) for words in paragraphs]
    total = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    return total / sum(row.numel() - 1 for row in rows)


def test_fit_stop_resume_export_and_generate(ranks, tmp_path):
    from transformers import AutoModelForCausalLM

    start, draw = tiny_model(), random.Random(0)
    for part in (start, tiny_tokenizer()):
        part.save_pretrained(tmp_path / "tiny")
    paragraphs = [WORDS[1 : draw.randint(3, 11)] for _ in range(63)]  # 56 to train on
    (as_a_clone(tmp_path) / "my.txt").write_text("\n\n".join(map(" ".join, paragraphs)))
    *with_a_trainer, export, generate = commands("A language model")
    tiny = ("--model.name=tiny", "--model.lr=0.02")

    before, stopped, resumed, after = (ranks(2)(execute, tmp_path, *words, *tiny)[0] for words in with_a_trainer)
    assert (stopped["strategy"], stopped["steps"], stopped["resumed"]) == ("stoke_fsdp", 10, False)
    assert (resumed["strategy"], resumed["steps"], resumed["resumed"]) == ("stoke_oss_sddp", 20, True)
    ranks(1)(execute, tmp_path, *export)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "runs/language_model/model")
    for seen, model in ((before, start), (after, exported)):
        assert seen["held_out_loss"] == pytest.approx(mean_over_tokens(model, paragraphs[56:]), rel=FP32)
    assert after["held_out_loss"] < before["held_out_loss"] / 2
    assert execute(tmp_path, *generate)[0].startswith("You may copy and")

    # A window in one batch weights its tokens evenly by itself. Ranks and accumulation need `loss_weight` for that.
    whole = ("--data.batch_size=8", "--trainer.accumulate_grad_batches=1", "--trainer.default_root_dir=whole")
    alone = ("--trainer.strategy=stoke_single", "--trainer.devices=1")
    ranks(1)(execute, tmp_path, *with_a_trainer[2], *tiny, *whole, *alone)
    saved = torch.load(tmp_path / "whole/checkpoints/checkpoint_20.ckpt")["state_dict"]
    straight = {key.removeprefix("model."): value for key, value in saved.items()}
    assert_matches(between(snapshot(start), straight), [snapshot(exported)])


def samples(path, **settings):
    from examples.language_model.finetune import TextFile

    data = TextFile(str(path), **settings)
    data.trainer = SimpleNamespace(lightning_module=SimpleNamespace(tokenizer=tiny_tokenizer()))
    data.setup("fit")
    return [ids.tolist() for ids in (*data.train_set, *data.held_out_set)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_as_people_save_it(newline, encoding, tmp_path):
    text = "\n \nYou may\ncopy  \n\t\n\n\nshare\n\n"
    (tmp_path / "my.txt").write_bytes(text.replace("\n", newline).encode(encoding))
    assert samples(tmp_path / "my.txt") == [[1, 2, 3, 0], [5, 0]]


def test_a_long_paragraph_is_cut_so_that_each_token_is_predicted_once(tmp_path):
    (tmp_path / "my.txt").write_text("You may copy and share this")
    assert samples(tmp_path / "my.txt", max_tokens=4) == [[1, 2, 3, 4], [4, 5, 6, 0]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no text file at .*my.txt.*--data.path"),
        (b"", "my.txt has no text"),
        (b"\xef\xbb\xbf\r\n \r\n", "my.txt has no text"),
        ("café au lait".encode("cp1252"), "from byte 3 on. Save it as UTF-8"),
        (b"You may", "my.txt is too short"),
    ],
)
def test_a_file_that_cannot_be_used_is_named(content, message, tmp_path):
    if content is not None:
        (tmp_path / "my.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        samples(tmp_path / "my.txt")
