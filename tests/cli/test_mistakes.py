import pytest
import yaml

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
CASES = {
    "no file": (None, "does not exist"),
    "tab": ("trainer:\n\tdevices: 1", "tab"),
    "twice": ("trainer:\n  devices: 1\n  devices: 2", "'devices' twice, at lines 2 and 3"),
    "key": ("trainer: {Max_epochs: 1}", "Did you mean 'trainer.max_epochs'"),
    "type": ("trainer: {max_epochs: many}", "trainer.max_epochs: 'many' is not valid: pass a value of type int"),
    "class": ("model: {class_path: models.Regresion}", "Did you mean 'Regression'"),
    "setting": ("model: {init_args: {widht: 1}}", "Did you mean 'width'"),
    "pair": ("trainer: {strategy: stoke_deepspeed, precision: 64-true}", "cannot run with"),
    "checkpoint": ("ckpt_path: run.yaml", "not a whole checkpoint"),
    "size": ("#" * 2**20 + "\n", "1 MiB"),
    "depth": ("[" * 60 + "]" * 60, "50 levels"),
    "included aliases": ("trainer: bomb.yaml", "100,000 values"),
}


@pytest.mark.parametrize(("text", "message"), CASES.values(), ids=CASES)
def test_a_mistake_gets_one_line(stoke, project, text, message):
    (project / "bomb.yaml").write_text(BOMB)
    if text is not None:
        (project / "more.yaml").write_text(text)
    done = stoke("fit -c run.yaml -c more.yaml")
    (line,) = [line for line in done.err.splitlines() if not line.startswith("Seed set")]
    assert done.status == 2 and message in line and len(line) < 400


def test_the_users_own_error_keeps_its_traceback(stoke):
    with pytest.raises(ValueError, match="a bug of the user's"):
        stoke("fit -c run.yaml --model.fault bug")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_as_people_save_them(stoke, project, capsys, encoding):
    text = 'model:\r\n  init_args: {lr: 1e-3, width: "3", note: café}\r\n'
    (project / "more.yaml").write_bytes(text.encode(encoding))
    with pytest.raises(SystemExit):
        stoke("fit -c run.yaml -c more.yaml --print_config")
    printed = yaml.safe_load(capsys.readouterr().out)["model"]["init_args"]
    assert printed == {"lr": 0.001, "width": 3, "note": "café", "fault": ""}
