import errno

import numpy as np
import pytest

from bitwright import OutputError
from bitwright.calibration import archive
from bitwright.calibration.activations import Calibrated, Sample, Statistics
from bitwright.support.scratch import DiskCache, open_scratch


def test_a_full_disk_is_not_blamed_on_the_file_that_is_loaded(tmp_path, monkeypatch):
    rows = np.ones((4, 3), np.float32)
    statistics = Statistics({"x": Sample(rows[0], rows[0], rows, np.array(4))}, {})
    archive.save(tmp_path / "saved", Calibrated(statistics, ()), "model")

    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(DiskCache, "__setitem__", fail)
    with pytest.raises(OutputError, match="is full"), open_scratch() as scratch:
        archive.load([tmp_path / "saved"], "model", scratch)
