"""`orch run`, on real processes."""

import json
import os
import signal

import keras
import psutil
import pytest

import orchestrator as orch
from tests.support.commands import ORCH, Shell, events_of, eventually

pytestmark = pytest.mark.slow

SCRIPT = """
import hashlib, os, sys, time
os.environ["KERAS_BACKEND"] = "jax"
import keras, numpy as np, tensorflow as tf

words = list(set("a b c d e f g".split()))  # in an order that depends on the hash seed
x = np.random.normal(size=(200, 4)).astype("float32") + words.index("a")
data = tf.data.Dataset.from_tensor_slices((x, x.sum(1))).shuffle(200)
data = data.map(lambda x, y: (x + tf.random.normal([4]), y), num_parallel_calls=4).batch(16)
layers = [keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)]
model = keras.Sequential([*layers, keras.layers.Dense(1)])
pace = keras.callbacks.LambdaCallback(
    on_train_batch_end=lambda batch, logs: time.sleep(0.3 * os.path.exists("slow"))
)
for epochs, callbacks in (2, []), (40, [pace]):
    model.compile("adam", "mse")
    history = model.fit(data, epochs=epochs, verbose=0, shuffle=False, callbacks=callbacks)
digest = hashlib.sha256(b"".join(w.tobytes() for w in model.get_weights())).hexdigest()
print(sys.argv, digest, history.history)
"""
RUN = ("run", "--output", "runs/one", "--workers", 2, "train.py", "--workers", "mine")


@pytest.fixture
def shell(tmp_path, horovod):
    with Shell(tmp_path) as shell:
        yield shell
        eventually(lambda: not shell.processes())


def advanced(fit, workers):
    """Wait until it trains on that many workers, and return their process ids."""

    def pids_after(step):
        """Just after a fault, the group is still the old one, but the dead actor is gone."""
        status = fit.status()
        pids = [actor["pid"] for actor in status["actors"] if actor["role"] == "worker"]
        is_whole = status["state"] == "running" and status["workers"] == len(pids) == workers
        return is_whole and status["step"] > step and pids

    eventually(lambda: pids_after(-1))
    step = fit.status()["step"]
    return eventually(lambda: pids_after(step + 2))


def test_a_script_with_no_seed_ends_on_the_same_bits_through_every_fault(shell):
    (shell.folder / "train.py").write_text(SCRIPT)
    alone = shell.orch("run", "train.py", "--workers", "mine")
    assert alone.stdout.startswith("['train.py', '--workers', 'mine'] ")
    assert "KERAS_BACKEND is 'jax'" in alone.stderr

    (shell.folder / "slow").touch()
    with shell.start(ORCH, *RUN) as script:
        eventually((shell.folder / "runs/one/fit-2/run.json").exists)
        fit = orch.get_run(shell.folder / "runs/one/fit-2")
        os.kill(advanced(fit, 2)[0], signal.SIGKILL)
        eventually(lambda: events_of(fit, "fault"))
        for pid in advanced(fit, 2):
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: len(events_of(fit, "fault")) == 3)
        shell.orch("scale", "runs/one", "--workers", 3)
        advanced(fit, 3)
        eventually(lambda: events_of(fit, "checkpoint"))  # without one, the fit would begin anew
        script.kill()
    with shell.start(ORCH, *RUN) as script:
        advanced(fit, 2)
        (driver,) = (each for each in fit.status()["actors"] if each["role"] == "driver")
        os.kill(driver["pid"], signal.SIGKILL)
        eventually(lambda: len(events_of(fit, "fault")) == 4)
        advanced(fit, 2)
        script.send_signal(signal.SIGINT)
        _, errors = script.communicate()
    assert script.returncode == 3, errors
    assert "finished before" in errors and "orch resume runs/one" in errors
    assert fit.status()["state"] == "paused"

    (shell.folder / "slow").unlink()
    assert shell.orch("resume", "runs/one/fit-2").stdout == alone.stdout
    status = shell.json("status", "runs/one")
    assert status["reproducible"] and status["weights_sha256"] in alone.stdout
    assert [step["step"] for step in status["fits"]] == [26, 520]
    assert len(events_of(orch.get_run(shell.folder / "runs/one/fit-1"), "attempt")) == 1
    assert sum(each["id"].endswith("-fit-2") for each in shell.json("list")) == 2
    shell.orch("export", "runs/one", "-o", "last.keras")
    assert int(keras.saving.load_model(shell.folder / "last.keras").optimizer.iterations) == 520


def test_a_scripts_error_and_exit_status_are_its_own(shell):
    (shell.folder / "broken.py").write_text("def divide():\n    return 1 / 0\n\ndivide()\n")
    lines = shell.orch("run", "broken.py", exits=1).stderr.splitlines()
    assert lines[-1] == "ZeroDivisionError: division by zero"
    assert [line.split('"')[1] for line in lines if line.startswith("  File")] == [
        str(shell.folder / "broken.py")
    ] * 2

    (shell.folder / "leaves.py").write_text("import sys\nprint(__name__)\nsys.exit(7)\n")
    assert shell.orch("run", "leaves.py", exits=7).stdout == "__main__\n"

    (shell.folder / "idle.py").write_text("print('hello')\n")
    folder = shell.orch("run", "--detach", "idle.py").stdout.strip()
    assert json.loads(shell.orch("wait", folder, "--json").stdout)["fits"] == []
    logs = shell.orch("logs", folder).stdout
    assert "hello" in logs and "never called a Keras 3 model's fit" in logs


def test_a_script_that_fails_after_its_fit_is_fixed_and_resumed(shell):
    fit = "import keras\nm = keras.Sequential([keras.layers.Dense(1)])\nm.compile('sgd', 'mse')\n"
    fit += "x = keras.ops.ones((8, 1))\nhistory = m.fit(x, x, verbose=0).history\n"
    (shell.folder / "plot.py").write_text(fit + "print(history['los'])\n")
    failed = shell.orch("run", "--output", "out", "plot.py", exits=1)
    assert failed.stderr.endswith("go on with: orch resume out\n")
    (shell.folder / "plot.py").write_text(fit + "print(len(history['loss']))\n")
    resumed = shell.orch("resume", "out")
    assert resumed.stdout == "1\n" and "finished before" in resumed.stderr


FORKING = """
import time
import keras, numpy as np

class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.05)
        return np.ones((4, 1), "float32"), np.ones(4, "float32")

model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(Batches(workers=2, use_multiprocessing=True), verbose=0)
"""


def test_sigterm_to_a_script_and_its_inputs_processes_pauses_at_a_checkpoint(shell):
    (shell.folder / "forks.py").write_text(FORKING)
    with shell.start(ORCH, "run", "--output", "out", "forks.py") as script:
        eventually((shell.folder / "out/fit-1/run.json").exists)
        fit = orch.get_run(shell.folder / "out/fit-1")
        advanced(fit, 1)
        parent = psutil.Process(script.pid)
        forked = [each for each in parent.children() if each.cmdline() == parent.cmdline()]
        assert len(forked) == 2
        for process in *forked, parent:
            process.terminate()
        _, errors = script.communicate(timeout=120)
    assert script.returncode == 3, errors
    assert fit.status()["step"] > 2
