"""Turns the user's files and iterables into batches that a model can run.

`sources` tells what kind of data it was given and calls that kind's reader, in `arrays`, `text`, `images` or
`audio`. Each reader returns a `SampleSet`. `split` divides that into a part to calibrate on and a part that
is held out, and `stress` derives inputs that the user's samples lack.
"""
