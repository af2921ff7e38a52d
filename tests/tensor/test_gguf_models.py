"""A GGUF model keeps its metadata through `pack` and `unpack`, as the gguf package reads it."""

import contextlib

import gguf
import numpy as np
import pytest

from bitwright import pack, unpack

Kind = gguf.GGMLQuantizationType
WEIGHTS = np.random.default_rng(0).standard_normal((3, 32)).astype(np.float16)
MATRICES = ("token_embd.weight", "blk.0.attn_q.weight")
FLOATS = ("blk.0.ffn_gate_inp.weight", "position_embd.weight", "blk.0.ssm_a", "blk.0.ffn_up_exps.bias")


def write_model(path, alignment):
    with contextlib.closing(gguf.GGUFWriter(path, "llama")) as writer:
        if alignment:
            writer.add_custom_alignment(alignment)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
        writer.add_token_list([b"a", "é".encode(), b"\xff", b""])
        writer.add_token_scores([0.5, -1.0, 2.0, 0.0])
        writer.add_uint64("llama.context_length", 2**40)
        writer.add_bool("tokenizer.ggml.add_bos_token", True)
        writer.add_array("nested", [[1, 2], [3]])
        for name in (*MATRICES, *FLOATS):
            writer.add_tensor(name, WEIGHTS)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def metadata(reader):
    fields = (field for field in reader.fields.values() if not field.name.startswith("GGUF."))
    return {field.name: b"".join(part.tobytes() for part in field.parts) for field in fields}


@pytest.mark.parametrize("alignment", [None, 8, 256])
@pytest.mark.parametrize("scheme", ["Q8_0", "Q4_0"])
def test_a_packed_model_keeps_its_metadata_and_the_floats_that_it_needs(scheme, alignment, tmp_path):
    write_model(tmp_path / "model.gguf", alignment)
    pack(tmp_path / "model.gguf", tmp_path / "packed.gguf", scheme)
    unpack(tmp_path / "packed.gguf", tmp_path / "back.gguf", "float16")
    model, packed, back = (gguf.GGUFReader(tmp_path / f"{name}.gguf") for name in ("model", "packed", "back"))

    before = metadata(model)
    after = metadata(packed)
    changed = {key for key in before | after if before.get(key) != after.get(key)}
    assert changed == {"general.file_type", "general.quantization_version"}
    assert packed.fields["general.file_type"].contents() == gguf.LlamaFileType[f"MOSTLY_{scheme}"]
    assert packed.fields["general.quantization_version"].contents() == gguf.GGML_QUANT_VERSION
    assert before.items() <= metadata(back).items()

    assert [tensor.name for tensor in packed.tensors] == [*MATRICES, *FLOATS]
    for tensor in packed.tensors:
        kind = Kind[scheme] if tensor.name in MATRICES else Kind.F16
        assert tensor.tensor_type == kind
        assert tensor.data.tobytes() == gguf.quantize(WEIGHTS.astype(np.float32), kind).tobytes()
