"""The drivers that files and data call for. Of those that fit a model, the first is taken."""

from bitwright.model.drivers.base import Driver
from bitwright.model.drivers.chat import Chat
from bitwright.model.drivers.decoding_loop import DecodingLoop
from bitwright.model.drivers.encoder_decoder import EncoderDecoder
from bitwright.model.drivers.stream import Stream
from bitwright.model.drivers.transducer import Transducer

DRIVERS: tuple[type[Driver], ...] = (
    EncoderDecoder,
    Transducer,
    Chat,
    Stream,
    DecodingLoop,
    Driver,
)
