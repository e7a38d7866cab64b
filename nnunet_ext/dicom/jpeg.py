"""A pydicom plugin that decodes JPEG through imagecodecs, which nnU-Net installs.

Of pydicom's own plugins for lossless JPEG, one is under the GPL, and GDCM can abort the process on a damaged file.
"""

import imagecodecs
from pydicom import uid
from pydicom.pixels.decoders.base import DecodeRunner, get_decoder

DECODER_DEPENDENCIES = dict.fromkeys((uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGExtended12Bit), ("imagecodecs",))


def is_available(syntax: str) -> bool:
    return syntax in DECODER_DEPENDENCIES


def decode(source: bytes, runner: DecodeRunner) -> bytes:
    if b"\xff\xd9" not in source[-16:]:  # libjpeg would make up the rest
        raise ValueError("the JPEG stream has no end marker")
    return bytes(imagecodecs.jpeg_decode(source).astype(f"<u{runner.bits_allocated // 8}").tobytes())


def register() -> None:
    for syntax in DECODER_DEPENDENCIES:
        get_decoder(syntax).add_plugin("nnunet_ext", (__name__, "decode"))
