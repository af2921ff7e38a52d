"""Every driver. Of those that fit a model, the first is taken."""

from bitwright.model.drivers.base import Driver
from bitwright.model.drivers.chat import Chat
from bitwright.model.drivers.decoding_loop import DecodingLoop
from bitwright.model.drivers.encoder_decoder import EncoderDecoder
from bitwright.model.drivers.stream import Stream
from bitwright.model.drivers.transducer import Transducer
from bitwright.model.drivers.voice import Voice

DRIVERS: tuple[type[Driver], ...] = (
    EncoderDecoder,
    Transducer,
    Voice,
    Chat,
    Stream,
    DecodingLoop,
    Driver,
)
