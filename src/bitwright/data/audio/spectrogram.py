"""Whisper's log-mel spectrogram (Radford et al. 2022), with NumPy alone."""

import numpy as np

from bitwright.records import Array

# Slaney's mel scale is linear up to a bend, and then has 27 mels for each factor of 6.4.
_BEND_HERTZ = 1000
_BEND_MELS = 15
_MELS_PER_LOG_HERTZ = 27 / np.log(6.4)
_TOP_HERTZ = 8000
_LEAST_POWER = 1e-10
_RANGE_DECADES = 8  # lower levels are raised to this far under the peak


def mel_filters(bands: int, fft_size: int, rate: int) -> Array:
    """Make [bands, fft_size // 2 + 1] triangular filters of equal area up to 8 kHz, on Slaney's scale."""
    top_mels = _BEND_MELS + _MELS_PER_LOG_HERTZ * np.log(_TOP_HERTZ / _BEND_HERTZ)
    mels = np.linspace(0, top_mels, bands + 2)
    below_bend = mels * 200 / 3
    above_bend = _BEND_HERTZ * np.exp((mels - _BEND_MELS) / _MELS_PER_LOG_HERTZ)
    edges = np.where(mels < _BEND_MELS, below_bend, above_bend)
    frequencies = np.linspace(0, rate // 2, fft_size // 2 + 1)
    triangles = [np.interp(frequencies, edges[band : band + 3], (0, 1, 0)) for band in range(bands)]
    heights = 2 / (edges[2:] - edges[:-2])
    return np.asarray(triangles * heights[:, None])


def log_mel(sound: Array, filters: Array, fft_size: int, hop: int, window: int) -> Array:
    """Compute Whisper's features of a waveform.

    Args:
        sound: [samples], at most `window` of them.
        filters: [bands, frequencies], from `mel_filters`.
        fft_size: The samples in a frame.
        hop: The samples from one frame to the next.
        window: The length that the sound is padded to with silence.

    Returns:
        [bands, window // hop], scaled to about -1 to 1.
    """
    filled = np.pad(sound, (0, window - len(sound)))
    centred = np.pad(filled, fft_size // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(centred, fft_size)[::hop][:-1]
    periodic_hann = np.hanning(fft_size + 1)[:-1]
    power = np.abs(np.fft.rfft(frames * periodic_hann)) ** 2
    levels = np.log10(np.maximum(filters @ power.T, _LEAST_POWER))
    levels = np.maximum(levels, levels.max() - _RANGE_DECADES)
    return np.asarray((levels + 4) / 4)
