"""bitwright beside ONNX Runtime's quantizer and NNCF, on five real models.

Every quantizer gets the same unlabelled samples, and is scored on others in stock ONNX Runtime. `smaller`,
`faster`, `lighter` and `loads` are the float model's bytes, latency, peak memory and load time over the
result's. `all_3bit` is one recipe for all layers, and `search_3bit` is the search at that file's size.
"""

import json
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from common import (
    CommandError,
    Results,
    Usage,
    add_only,
    make_parser,
    parse,
    print_table,
    quantize,
    run_peer,
    usage_cells,
)
from peers import PEERS
from suite.references import REFERENCES, build_reference
from suite.runtime import Arrays, cold_start, median_latencies, stored_bytes
from suite.scores import Accuracy, cached_array

import bitwright

FLAGS = {"default": [], "quick": ["--effort=quick"], "speed": ["--prefer=speed"], "size": ["--prefer=size"]}
QUANTIZERS = {
    "minilm": ["default", "quick", "speed", "size", "ort_dynamic", "ort_4bit", "all_3bit", "search_3bit"],
    "distilbert": ["default", "quick", "ort_dynamic", "ort_4bit"],
    "resnet50": ["default", "quick", "nncf"],
    "vit": ["default", "quick", "ort_dynamic"],
    "smollm": ["default", "quick", "ort_dynamic"],
}
RATIOS = ("smaller", "faster", "lighter", "loads")
HEADER = ("case", "quantizer", "expected drop %", "labelled drop %", "agreement", *RATIOS, "seconds", "GiB")


class Comparison:
    """The quantizers' results for one reference model, which lies in the folder `source`."""

    def __init__(self, case: str, source: Path, results: Results) -> None:
        self.case = case
        self.reference = REFERENCES[case]
        self.source = source
        self.float_model = source / "model.onnx"
        self.results = results

    def rows(self, quantizers: Sequence[str]) -> list[list[str]]:
        """Run and score the quantizers, and give a row of the table for each."""
        usages = {}
        for quantizer in quantizers:
            try:
                usages[quantizer] = self._usage(quantizer)
            except CommandError as error:
                print(error, file=sys.stderr)

        names = [self._name(quantizer) for quantizer in usages]
        costs_name = self._name(f"costs.{'+'.join(usages)}")
        ratios = self.results.keep(costs_name, lambda _: self._cost_ratios(list(usages)), needs=names)

        rows = []
        for quantizer in quantizers:
            row = [self.case, f"`{quantizer}`"]
            if quantizer in usages:
                row += self._accuracy_cells(quantizer)
                row += [f"{ratios[quantizer][name]:.2f}" for name in RATIOS]
                row += usage_cells(usages[quantizer])
            else:
                row.append("failed")
            rows.append(row)
        return rows

    def reported_speed_row(self) -> list[str]:
        """Give the speed-ups in the default result's own report: measured, estimated, and by rewrites."""
        path = Path(f"{self._model('default')}.report.json")
        if not path.exists():
            return [self.case]
        report = json.loads(path.read_text("utf-8"))
        speed = report["speed"]
        chosen = next(plan for plan in report["front"] if plan["chosen"])
        row = [self.case, f"{speed['faster']:.2f}", f"{chosen['estimated_faster']:.2f}"]
        if speed["rewritten_seconds"] is not None:
            row.append(f"{speed['float_seconds'] / speed['rewritten_seconds']:.2f}")
        return row

    def _name(self, quantizer: str) -> str:
        return f"{self.case}/{quantizer}"

    def _model(self, quantizer: str) -> Path:
        return self.results.root / self._name(quantizer) / "model.onnx"

    def _usage(self, quantizer: str) -> Usage:
        return self.results.keep(self._name(quantizer), partial(self._quantize, quantizer))

    def _quantize(self, quantizer: str, folder: Path) -> Usage:
        samples = self.source / "calib.npz"
        out = self._model(quantizer)
        if quantizer in PEERS:
            return run_peer(quantizer, self.float_model, out, samples)
        if quantizer == "all_3bit":
            three_bit_plan(self.float_model).save(folder / "plan.json")
            flags = ["--plan", folder / "plan.json", "--max-drop=100"]
        elif quantizer == "search_3bit":
            self._usage("all_3bit")
            flags = [f"--max-size={stored_bytes(self._model('all_3bit'))}", "--prefer=speed"]
        else:
            flags = FLAGS[quantizer]
        return quantize(self.float_model, samples, out, *flags)

    def _test_set(self) -> tuple[Arrays, np.ndarray]:
        inputs = dict(np.load(self.source / "test.npz"))
        labels = inputs.pop("label")
        return inputs, labels

    def _accuracy_cells(self, quantizer: str) -> list[str]:
        name = self._name(quantizer)
        accuracy = self.results.keep(f"{name}.accuracy", lambda _: self._accuracy(quantizer), needs=[name])
        return [f"{accuracy['expected']:.2f}", f"{accuracy['labelled']:.2f}", f"{accuracy['agreement']:.4f}"]

    def _accuracy(self, quantizer: str) -> Accuracy:
        scorer = self.reference.scorer
        inputs, labels = self._test_set()
        predict_in_float = partial(scorer.predict, self.float_model, inputs)
        float_predictions = cached_array(self.source / "float_outputs.npy", predict_in_float)
        predictions = scorer.predict(self._model(quantizer), inputs)
        return scorer.compare(predictions, float_predictions, labels)

    def _cost_ratios(self, quantizers: Sequence[str]) -> dict[str, dict[str, float]]:
        """Measure all the models in one go, since times from different moments do not compare."""
        inputs, _ = self._test_set()
        batch = {name: array[: self.reference.timed_samples] for name, array in inputs.items()}
        models = [self._model(quantizer) for quantizer in quantizers]
        float_latency, *latencies = median_latencies([self.float_model, *models], batch)
        float_start = cold_start(self.float_model, batch)
        ratios = {}
        for quantizer, model, latency in zip(quantizers, models, latencies, strict=True):
            start = cold_start(model, batch)
            ratios[quantizer] = {
                "smaller": stored_bytes(self.float_model) / stored_bytes(model),
                "faster": float_latency / latency,
                "lighter": float_start["peak_bytes"] / start["peak_bytes"],
                "loads": float_start["load_seconds"] / start["load_seconds"],
            }
        return ratios


def three_bit_plan(model: Path) -> bitwright.Plan:
    """Give every layer 3 bits. A table that is only looked up has no integer kernel."""
    recipes = {}
    for layer in bitwright.inspect(model)["layers"]:
        recipes[layer["name"]] = "3bit-float" if layer["op"] == "Gather" else "3bit-static"
    return bitwright.Plan(recipes)


def main() -> None:
    parser = make_parser(__doc__, REFERENCES)
    add_only(parser, sorted(set().union(*QUANTIZERS.values())))
    options = parse(parser, "models")
    rows = []
    speed_rows = []
    for case in options.cases:
        quantizers = [name for name in QUANTIZERS[case] if name in options.only]
        if not quantizers:
            continue
        comparison = Comparison(case, build_reference(case, options.data, options.work), options.results)
        rows += comparison.rows(quantizers)
        if "default" in quantizers:
            speed_rows.append(comparison.reported_speed_row())
    print_table(HEADER, rows)
    if speed_rows:
        print_table(("case", "faster", "estimated", "by exact rewrites alone"), speed_rows)


if __name__ == "__main__":
    main()
