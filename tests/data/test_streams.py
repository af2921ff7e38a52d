import numpy as np
import pytest
from data.samples import numbered, read, spec, takes

from bitwright import BitwrightWarning, InputError
from bitwright.data.split import open_data
from bitwright.metrics import choose_metric
from bitwright.metrics.choice import Goal
from bitwright.metrics.evidence import Evidence
from bitwright.model.running import run_in_order
from bitwright.records.data_options import DataOptions

X = numbered(400)
STREAM = takes(
    spec("x", "N", 4), spec("memory", 2, "N", 3), gives=[spec("y", "N", 4), spec("kept", 2, "N", 3)]
)


def model(leak):
    def run(inputs):
        kept = leak * inputs["memory"] + 1
        return {"y": np.repeat(kept[0, :, :1], 4, 1), "kept": kept}

    return run


def test_a_stream_is_split_in_order_and_its_error_builds_up():
    with open_data(X, STREAM, DataOptions(), 0) as split:
        assert split.state == (("kept", "memory"),)
        assert [batch.ids.tolist() for batch in split.held_out] == [[step] for step in range(300, 400)]
        batches, outputs = zip(*run_in_order(model(1.0), split.held_out, split.state), strict=True)
        metric = choose_metric(Goal("error"), Evidence(STREAM, batches[:4], outputs[:4], split.data_options))
        assert metric.outputs == ("y",)
        assert batches[7].inputs["memory"][0, 0, 0] == 7
        own, borrowed = metric.tally(model(0.995)), metric.tally(model(0.995))
        for (batch, found), fed, wanted in zip(
            run_in_order(model(0.995), split.held_out, split.state), batches, outputs, strict=True
        ):
            own.add(batch, metric.reference(fed, wanted), found)
            borrowed.add(fed, metric.reference(fed, wanted), model(0.995)(fed.inputs))
    assert borrowed.result().drop == pytest.approx(1, rel=0.05)  # 0.5% of values twice their spread
    assert own.result().drop > 10


def test_names_settle_states_of_one_shape_or_else_the_user_must():
    def lstm(*names):
        return takes(
            spec("x", "N", 4), spec("h0", "N", 3), spec("c0", "N", 3), gives=[spec(n, "N", 3) for n in names]
        )

    with open_data(X, lstm("y", "cn", "hn"), DataOptions(), 0) as split:
        assert split.state == (("hn", "h0"), ("cn", "c0"))
    with pytest.raises(InputError, match="--state"):
        read(X, lstm("y", "a", "b"))
    assert len(read(X, lstm("y", "a", "b"), state=["a=h0", "b=c0"])) == 400
    with pytest.raises(InputError, match="must name an output"):
        read(X, lstm("y", "a", "b"), state={"h0": "a"})
    with pytest.warns(BitwrightWarning, match="--state hn=h0 --state cn=c0"):
        read({"x": X, "h0": X[:, :3], "c0": X[:, :3]}, lstm("y", "cn", "hn"))


def test_files_are_steps_in_natural_order(tmp_path):
    for step in range(40):
        np.savez(tmp_path / f"step{step}.npz", x=X[step : step + 1])
    assert [batch.inputs["x"][0, 0] for batch in read(tmp_path, STREAM)] == list(range(40))
