"""Real MPI ranks, on this machine."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bitwright import InputError
from bitwright.boost import Regressor
from bitwright.boost.jobs.train import TrainingJob, train_table
from bitwright.support import cluster

MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
TRAIN = ["-m", "bitwright", "boost", "train"]

ESTIMATORS = """
import hashlib, json, sys
import numpy as np
from scipy import sparse
from bitwright import InputError
from bitwright.boost import Classifier, Ranker, Regressor
from bitwright.support.cluster import world

cuts = json.loads(sys.argv[1])
own = slice(*cuts[world().rank : world().rank + 2])
rng = np.random.default_rng(0)
x = rng.standard_normal((40_000, 5))
x[:, 4] = rng.integers(0, 30, len(x))
s = x[:, 0] * x[:, 1] + np.sin(x[:, 4])
x[rng.random(x.shape) < 0.05] = np.nan
grades, claims = np.digitize(s, [-1, 1]), rng.gamma(rng.poisson(np.exp(s - 2)), 3)
weights = rng.lognormal(0, 2, len(s))
thin = sparse.hstack([x, sparse.random_array((len(x), 40), density=0.02, rng=rng)], format="csr")[own]
far = (1e9 + np.where(np.arange(len(s)) % 9000, s, 1e6))[own]
x, grades, claims, weights = x[own], grades[own], claims[own], weights[own]
shared = dict(n_estimators=2, num_leaves=6, subsample_for_bin=5000, distributed=True)
shared["n_jobs"] = 1 + world().rank % 2
group = [20] * (len(x) // 20)
models = [
    Classifier(**shared, class_weight="balanced").fit(
        x, grades, categorical_feature=[4], eval_set=[(x, grades)]
    ),
    Regressor(**shared, objective="tweedie", subsample=0.1, subsample_freq=1, colsample_bytree=0.6,
              min_child_samples=200, adaptive_quant_bins=False).fit(x, claims, weights),
    Ranker(**shared).fit(x, grades, group=group, eval_set=[(x, grades)], eval_group=[group]),
    Regressor(**shared, max_bin=600, monotone_constraints={"Column_0": 1}).fit(thin, far, weights),
    Regressor(**shared, objective="quantile").fit(x, far, weights, eval_set=[(x, far)], eval_metric=[
        "l1", lambda y, guess: ("worst", np.abs(y - guess).max(), False)
    ]),
    Regressor(**shared, objective=lambda y, s: (s - y, np.ones_like(y))).fit(x, claims, None, x[:, 0] > 0),
    Regressor(**shared, objective=lambda y, s: (np.sign(s - y), np.full_like(y, 1e-4))).fit(x, claims),
]
texts = [each.booster_.model_to_string() + repr(each.evals_result_) for each in models]
everyone = world().allgather([hashlib.sha256(text.encode()).hexdigest() for text in texts])
if world().is_root:
    print(json.dumps(everyone), flush=True)
if world().rank == 2:
    raise KeyError("between two fits")
if world().size == 3:
    try:
        models[0].fit(x, grades)
    except InputError as error:
        print(error, file=sys.stderr)
"""

COLLECTIVES = """
import sys
import numpy as np
from bitwright import BitwrightError, BudgetError, InputError
from bitwright.support.cluster import world

cluster = world()
try:
    with cluster.guard(), cluster.guard():
        mine = np.array([[cluster.rank, 1]])
        results = [cluster.allreduce(mine, how).tolist() for how in ("sum", "max", "min")]
        assert results == [[[3, 3]], [[2, 1]], [[0, 1]]]
        assert cluster.allgather(cluster.share(4)) == [range(0, 1), range(1, 2), range(2, 4)]
        assert cluster.broadcast(f"from {cluster.rank}") == "from 0"
        if cluster.rank == 1:
            raise {"input": InputError, "budget": BudgetError, "bug": KeyError}[sys.argv[1]]("the cause")
        cluster.allreduce(mine)
        print("went on")
except BitwrightError as error:
    print(error, file=sys.stderr)
    sys.exit(1 if isinstance(error, BudgetError) else 2)
"""


MIXED_INPUTS = """
import numpy as np, pandas as pd
from bitwright import InputError
from bitwright.boost import Regressor
from bitwright.support.cluster import world

x = pd.DataFrame({"town": ["a", "b"]}) if world().is_root else np.zeros((2, 1))
try:
    Regressor(distributed=True).fit(x, [0, 1])
except InputError as error:
    print(error)
"""


def launch(ranks, *words):
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, stdin=subprocess.DEVNULL)


@pytest.fixture
def queries(tmp_path):
    rng = np.random.default_rng(0)
    query = np.repeat(np.arange(30), [700, *rng.integers(1, 20, 29)])  # the first leaves a rank with no rows
    data = pd.DataFrame(
        {"query": query, "a": rng.random(len(query)), "b": rng.choice(list("xyz"), len(query))}
    )
    data["grade"] = (data["a"] * 3 + (data["b"] == "x")).astype(int)
    data.to_csv(tmp_path / "data.csv", index=False)
    return tmp_path / "data.csv"


def test_uneven_shards_give_the_same_models_and_a_rank_that_exits_hangs_no_other():
    results = []
    for cuts in ([0, 40_000], [0, 1020, 40_000], [0, 0, 39_980, 40_000]):
        done = launch(len(cuts) - 1, "-c", ESTIMATORS, json.dumps(cuts))
        assert (done.returncode == 0) == (len(cuts) < 4), done.stderr
        results += json.JSONDecoder().raw_decode(done.stdout)[0]
    assert results == [results[0]] * 6
    assert (done.stderr.count("Rank 2 has exited"), done.stderr.count("KeyError")) == (2, 1), done.stderr


def test_the_command_keeps_queries_whole_and_writes_the_same_bytes(queries, tmp_path):
    settings = {"n_estimators": 3, "num_leaves": 5}
    train_table(TrainingJob(queries, "grade", tmp_path / "1.txt", settings, group="query"))
    options = ["--label", "grade", "--group", "query", "--n-estimators", 3, "--num-leaves", 5]
    done = launch(3, *TRAIN, queries, *options, "-o", tmp_path / "3.txt")
    assert done.stdout.count("over 3 ranks") == 1, done.stderr
    assert (tmp_path / "3.txt").read_bytes() == (tmp_path / "1.txt").read_bytes()


@pytest.mark.parametrize(("kind", "code"), [("input", 2), ("budget", 1), ("bug", 1)])
def test_an_error_on_one_rank_ends_all(kind, code):
    done = launch(3, "-c", COLLECTIVES, kind)
    assert (done.returncode, done.stdout, done.stderr.count("the cause")) == (code, "", 1), done.stderr


def test_a_bad_cell_in_the_last_ranks_rows_is_reported_once(queries, tmp_path):
    lines = queries.read_text().splitlines()
    queries.write_text("\n".join([*lines, "29,oops,x,1"]))
    done = launch(2, *TRAIN, queries, "--label", "grade", "-o", tmp_path / "m.txt")
    assert done.returncode == 2
    assert done.stderr.count(f"row {len(lines) + 1}, column 'a': 'oops'") == 1
    assert "Traceback" not in done.stderr


def test_a_frame_of_categories_on_only_some_ranks_is_refused():
    done = launch(2, "-c", MIXED_INPUTS)
    assert done.stdout.count("Rank 1 has no frame") == 2, done.stderr


def test_several_ranks_without_the_extra_are_refused():
    script = "import sys; sys.modules['mpi4py'] = None; from bitwright.cli import main; main()"
    done = launch(2, "-c", script, "boost", "train", "a.csv", "--label", "y", "-o", "m.txt")
    assert done.returncode != 0
    assert "bitwright[mpi]" in done.stderr


@pytest.mark.parametrize(
    ("variables", "refused"),
    [
        ("SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_STEP_ID=0", True),
        ("SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1", True),
        ("WORLD_SIZE=2 RANK=0", True),
        ("SLURM_NTASKS=4 SLURM_PROCID=0", False),  # a batch script
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0 SLURM_PTY_PORT=1", False),  # a shell
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 BITWRIGHT_ALONE=1", False),
    ],
)
def test_ranks_that_mpi_cannot_see_are_refused(variables, refused, monkeypatch):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    monkeypatch.setattr(cluster, "world", cluster.world.__wrapped__)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(InputError, match="ranks") if refused else nullcontext():
        assert Regressor(n_estimators=1, distributed=True).fit([[0], [1]], [1, 3]).predict([[0]]) == 2


def test_srun_without_pmi_is_refused():
    slurm = os.environ | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}
    command = [sys.executable, "-c", "from bitwright.support.cluster import world; world()"]
    done = subprocess.run(command, env=slurm, capture_output=True, text=True)
    assert "started 2 ranks, but the MPI library sees 1" in done.stderr


def test_a_killed_run_resumes_to_the_same_model_on_other_ranks(queries, tmp_path):
    output, checkpoint = tmp_path / "m.txt", tmp_path / "m.txt.checkpoint"
    options = [
        queries,
        "--label",
        "a",
        "--num-leaves",
        3,
        "--set",
        "subsample=0.5",
        "--set",
        "subsample_freq=2",
    ]
    endless = [*TRAIN, *options, "-o", output, "--n-estimators", 10**6, "--checkpoint-seconds", 0]
    with subprocess.Popen([sys.executable, *map(str, endless)], stderr=subprocess.DEVNULL) as process:
        deadline = time.monotonic() + 300
        while not checkpoint.exists() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.005)
        process.send_signal(signal.SIGKILL)
    rounds = len(json.loads(checkpoint.read_text())["history"])
    done = launch(2, *TRAIN, *options, "-o", output, "--n-estimators", rounds + 5)
    assert f"checkpoint at round {rounds}" in done.stdout, done.stderr
    settings = {"n_estimators": rounds + 5, "num_leaves": 3, "subsample": 0.5, "subsample_freq": 2}
    train_table(TrainingJob(queries, "a", tmp_path / "whole.txt", settings))
    assert output.read_bytes() == (tmp_path / "whole.txt").read_bytes()
    assert not checkpoint.exists()
