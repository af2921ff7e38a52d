"""Chat models, from a checkpoint to a folder that onnxruntime-genai loads. transformers is the oracle."""

import json
import os
import pickle
import runpy
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from guides.pages import ROOT, examples, run
from models import chats
from models.tiny import edit
from report.test_types import check as check_types

import bitwright
from bitwright import BitwrightWarning, InputError
from bitwright.backends import REFERENCE
from bitwright.data.chat.template import ChatTemplate
from bitwright.data.sources.chats import open_chats
from bitwright.graph.analysis.signature import signature_of
from bitwright.graph.load import parse
from bitwright.model.writing.replies import Replier, side_by_side
from bitwright.records import DataOptions
from bitwright.report import types
from bitwright.sources.chat import builder
from bitwright.sources.chat.check import check_fused_graph
from bitwright.sources.chat_use import FUSED_ARCHITECTURES

BUDGET = 3
CHANGES = {
    "Llama": {"tie_word_embeddings": True},
    "Mistral": {"sliding_window": 16},
    "Gemma2": {"sliding_window": 16, "query_pre_attn_scalar": 32},
    "Gemma3": {
        "sliding_window": 16,
        "query_pre_attn_scalar": 32,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "Phi": {"num_key_value_heads": 4},
    "Phi3": {"original_max_position_embeddings": 96, "sliding_window": 16},
}


def replier_of(graph):
    return Replier(REFERENCE.open(graph), signature_of(parse(graph), graph))


def quantize(*arguments, **options):
    """Tiny models are no faster for being quantized, and are warned of that."""
    with warnings.catch_warnings(action="ignore", category=BitwrightWarning):
        return bitwright.quantize(*arguments, effort="quick", **options)


@pytest.fixture(autouse=True)
def builder_in_this_process(monkeypatch):
    """It spares each test the import of torch. The `llama` fixture is made before this, in the real way."""

    def run_builder(command, **_):
        module, *arguments = command[command.index("-m") + 1 :]
        monkeypatch.setattr(sys, "argv", [module, *arguments])
        runpy.run_module(module, run_name="__main__")
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(builder, "subprocess", SimpleNamespace(run=run_builder))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """The folder, the PyTorch model, and the result with its folder."""
    import torch
    import transformers

    torch.manual_seed(0)
    home = tmp_path_factory.mktemp("chat")
    model = chats.save_model(transformers, home / "llama", tie_word_embeddings=True)
    data = chats.save_chats(home / "chats.jsonl", chats.some_chats())
    result = quantize(home / "llama", data, BUDGET, tune_for="vnni")  # the same plan on every processor
    result.save(home / "out")
    return home, model, result


def greedy(torch, model, prompt, most):
    written = model.generate(torch.tensor([prompt]), max_new_tokens=most, do_sample=False)
    return written[0, len(prompt) :].tolist()


@pytest.mark.parametrize("architecture", FUSED_ARCHITECTURES)
def test_the_fused_graph_writes_as_transformers_does(architecture, torch, transformers, tmp_path):
    family = architecture.removesuffix("ForCausalLM")
    model = chats.save_model(transformers, tmp_path / "model", family, **CHANGES.get(family, {}))
    graph = builder.build(tmp_path / "model", tmp_path).path
    assert "GroupQueryAttention" in {node.op_type for node in parse(graph).graph.node}

    rng = np.random.default_rng(0)
    prompts = [rng.integers(6, 120, length).tolist() for length in (40, 5, 21)]
    replier = replier_of(graph)
    context = side_by_side([replier.read(np.array([prompt])) for prompt in prompts])
    replies = replier.write(context, [chats.END], most=12)
    assert [reply.tolist() for reply in replies] == [greedy(torch, model, prompt, 12) for prompt in prompts]
    check_fused_graph(graph, tmp_path / "model", family, model.config.to_dict())

    edit(tmp_path / "model/config.json", rms_norm_eps=0.1, layer_norm_eps=0.1)
    with pytest.raises(builder.BuildError, match="off transformers"):
        check_fused_graph(graph, tmp_path / "model", family, model.config.to_dict())


def test_gemma_3_is_built_from_a_config_in_the_older_spelling(transformers, tmp_path):
    folder = tmp_path / "model"
    config = chats.save_model(transformers, folder, "Gemma3", **CHANGES["Gemma3"]).config.to_dict()
    edit(folder / "config.json", rope_parameters=None, rope_theta=5e5, rope_local_base_freq=100)
    check_fused_graph(builder.build(folder, tmp_path).path, folder, "Gemma3", config)


def test_phi_3_changes_its_rotary_scale_where_transformers_does(transformers, tmp_path):
    folder = tmp_path / "model"
    scales = {"type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    changes = {"original_max_position_embeddings": 32, "rope_scaling": scales}
    config = chats.save_model(transformers, folder, "Phi3", **changes).config.to_dict()
    check_fused_graph(builder.build(folder, tmp_path).path, folder, "Phi3", config)


def test_a_result_keeps_its_budget_in_onnxruntime_genai(torch, transformers, llama):
    import onnxruntime_genai as genai

    home, model, result = llama
    tokenizer = transformers.AutoTokenizer.from_pretrained(home / "out")
    loaded = genai.Model(str(home / "out"))
    divergences = []
    for chat in chats.some_chats(80)[64:]:
        tokens = tokenizer(tokenizer.apply_chat_template(chat, tokenize=False))["input_ids"]
        with torch.no_grad():
            expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        generator = genai.Generator(loaded, genai.GeneratorParams(loaded))
        generator.append_tokens(np.int32(tokens[:8]))
        for place in range(8, len(tokens)):
            found = torch.tensor(generator.get_logits().ravel()).log_softmax(-1)
            divergences.append(float(expected[place - 1].exp() @ (expected[place - 1] - found)))
            generator.append_tokens(np.int32(tokens[place : place + 1]))

    drop = 100 * np.expm1(np.mean(divergences))
    assert drop < BUDGET
    assert drop == pytest.approx(result.report["accuracy"]["drop"], rel=0.3)
    assert result.report["size"]["smaller"] > 3.3


def test_the_guide_holds_a_chat_of_two_turns(torch, llama, tmp_path):
    (tmp_path / "smollm").symlink_to(llama[0] / "out")
    (code,) = [code for language, code in examples(ROOT / "docs/guides/chat.md") if language == "python"]
    code = code.replace("+ 64", "+ 8").replace("What is the capital of France?", "w1 w2")
    code = code.replace("Which river runs through that city?", "w3")
    first, second = run([sys.executable, "-c", code], tmp_path).splitlines()

    template = ChatTemplate(llama[0] / "out")
    replier = replier_of(llama[0] / "out/onnx/model.onnx")
    chat = []
    for question, printed in (("w1 w2", first), ("w3", second)):
        chat.append({"role": "user", "content": question})
        prompt, _ = template.prompt_and_reply(chat)
        (reply,) = replier.write(replier.read(np.array([prompt])), [chats.END], most=8)
        assert printed == template.decode(reply.tolist())
        chat.append({"role": "assistant", "content": printed})


def test_the_report_covers_long_contexts_and_shows_none_of_the_users_chats(torch, llama):
    home, _, result = llama
    report = result.report
    seen = set()
    check_types(report, types.Report, seen)
    assert seen >= {types.Replies, types.TokenRates}
    assert report["metric"]["name"] == "chat"
    lengths = {inputs["name"]: inputs["lengths"] for inputs in report["coverage"]["inputs"]}
    assert lengths["long inputs"][1] == chats.SIZES["max_position_embeddings"]
    assert 0 <= report["accuracy"]["details"]["replies_changed"] <= 1
    assert min(report["speed"]["tokens_per_second"].values()) > 0
    assert "Tokens a second" in str(result)
    page = (home / "out/onnx/model.onnx.report.html").read_text("utf-8")
    assert len(report["replies"]) == 3
    assert all(pair["prompt"] in page for pair in report["replies"])
    assert not any(chat[0]["content"] in page for chat in chats.some_chats())


def test_a_tied_embedding_is_stored_once_and_only_the_last_logits_are_made(torch, llama):
    home, _, result = llama
    assert [layer["op"] for layer in result.report["layers"] if 126 in layer["shape"]] == ["MatMul"]
    graph = home / "out/onnx/model.onnx"
    replier = replier_of(graph)
    assert replier.session(replier.prompt_feeds(np.arange(9)[None]))["logits"].shape == (1, 1, 126)


def test_the_only_integer_kernel_is_the_one_that_writes_fastest(torch, llama):
    layers = [layer for layer in llama[2].report["layers"] if layer["op"] == "MatMul"]
    assert {layer["kernel"] for layer in layers} - {"float"} == {"nbits"}
    assert any(layer["bits"] == 6 for layer in layers)
    assert all([width["bits"] for width in layer["by_width"]] == [8, 6, 4] for layer in layers[1:])
    assert not any("cannot run on an integer kernel" in layer["reason"] for layer in layers)


def test_the_norms_compute_no_statistics_that_nothing_reads(torch, llama):
    norms = [node for node in llama[2].model.graph.node if node.op_type.startswith("Skip")]
    assert norms
    assert not any(name for node in norms for name in node.output[1:3])


def test_a_plan_replays_and_a_pickled_result_saves_the_same_folder(torch, llama, tmp_path):
    home, _, result = llama
    replayed = quantize(home / "llama", chats.some_chats(), plan=result.plan)
    pickle.loads(pickle.dumps(replayed)).save(tmp_path / "out")
    assert replayed.plan.layers == result.plan.layers
    for name in ("genai_config.json", "generation_config.json", "tokenizer_config.json", "onnx/model.onnx"):
        assert (tmp_path / "out" / name).read_bytes() == (home / "out" / name).read_bytes()


def test_plain_text_makes_a_chat_folder_too(torch, llama, tmp_path):
    home, _, _ = llama
    words = np.random.default_rng(0).choice(chats.WORDS, 4000)
    (tmp_path / "text.txt").write_text(" ".join(words))
    result = quantize(home / "llama", tmp_path / "text.txt", BUDGET)
    result.save(tmp_path / "out")
    assert result.report["metric"]["name"] == "chat"
    assert (tmp_path / "out/genai_config.json").exists()


def test_another_architecture_gets_the_plain_graph_and_writes_replies_to_prompts(
    torch, transformers, tmp_path
):
    model = chats.save_model(transformers, tmp_path / "olmo", "Olmo2")
    prompts = [{"prompt": chat[0]["content"]} for chat in chats.some_chats(48)]
    result = quantize(tmp_path / "olmo", prompts, BUDGET)
    graph = result.save(tmp_path / "out")
    assert any("no fused graph for Olmo2ForCausalLM" in warning for warning in result.report["warnings"])
    assert not (tmp_path / "out/genai_config.json").exists()
    assert "GroupQueryAttention" not in {node.op_type for node in onnx.load(graph).graph.node}
    assert result.report["accuracy"]["details"]["tokens"] > 5 * result.report["accuracy"]["samples"]

    template = ChatTemplate(tmp_path / "olmo")
    for pair in result.report["replies"]:
        prompt, _ = template.prompt_and_reply([{"role": "user", "content": pair["prompt"]}])
        assert pair["in_float"] == template.decode(greedy(torch, model, prompt, 48))


def test_a_chat_is_tokenized_as_transformers_does_it(transformers, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(chats.save_tokenizer(tmp_path))
    chat = [*chats.some_chats(2)[0], *chats.some_chats(2)[1]]
    prompt, reply = ChatTemplate(tmp_path).prompt_and_reply(chat)
    assert prompt == tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
    assert prompt + reply == tokenizer.apply_chat_template(chat)["input_ids"]


def test_a_rows_tools_reach_the_template(transformers, tmp_path):
    chats.save_tokenizer(
        tmp_path, "{% for tool in tools or [] %}{{ tool.name }} {% endfor %}" + chats.TEMPLATE
    )
    (chat,) = chats.some_chats(1, with_replies=False)
    (row,) = open_chats([{"messages": chat, "tools": '[{"name": "w7"}]'}], DataOptions())
    template = ChatTemplate(tmp_path)
    without_tools, _ = template.prompt_and_reply(chat)
    prompt, _ = template.prompt_and_reply(row.chat, row.place, row.tools)
    assert prompt == [len(chats.SPECIAL) + 7, *without_tools]
    with pytest.raises(InputError, match="item 1 has tools that are not a list"):
        list(open_chats([{"messages": chat, "tools": "7"}], DataOptions()))


def test_a_template_cannot_leave_the_sandbox(transformers, tmp_path):
    marker = tmp_path / "made"
    escape = f"{{{{ cycler.__init__.__globals__.os.mkdir({str(marker)!r}) }}}}"
    chats.save_tokenizer(tmp_path, escape)
    with pytest.raises(InputError, match="chat template fails on row 1"):
        ChatTemplate(tmp_path).prompt_and_reply(chats.some_chats(1)[0], "row 1")
    assert not marker.exists()


def test_the_builder_sees_no_pickle_and_no_request_for_a_kernel(torch, llama, tmp_path):
    folder = shutil.copytree(llama[0] / "llama", tmp_path / "model")
    (folder / "adapter_model.bin").write_bytes(b"not a pickle")
    edit(
        folder / "config.json", _attn_implementation="nobody/kernel", transformers_weights="adapter_model.bin"
    )
    assert builder.build(folder, tmp_path).path.exists()
    given = json.loads((tmp_path / "checkpoint/config.json").read_text())
    assert given.keys().isdisjoint({"_attn_implementation", "transformers_weights"})
    assert not (tmp_path / "checkpoint/adapter_model.bin").exists()


@pytest.mark.parametrize(
    ("template", "rows", "message"),
    [
        (None, chats.some_chats(), "no chat template"),
        (
            chats.TEMPLATE,
            [*chats.some_chats(8), [{"role": "narrator", "content": "w1"}]],
            "row 9 .* 'narrator'",
        ),
    ],
)
def test_bad_input_is_refused_before_the_export(template, rows, message, transformers, llama, tmp_path):
    folder = shutil.copytree(llama[0] / "llama", tmp_path / "model")
    chats.save_tokenizer(folder, template)
    (folder / "model.safetensors").write_bytes(b"these weights are never read")
    with pytest.raises(InputError, match=message):
        bitwright.quantize(folder, chats.save_chats(tmp_path / "chats.jsonl", rows))


@pytest.mark.heavy
def test_a_web_result_holds_a_chat_of_two_turns_in_chromium(torch, llama, tmp_path):
    """Needs npm and Chromium. BITWRIGHT_NODE_PROJECT may name a folder that has transformers.js already."""
    chromium = runpy.run_path(str(ROOT / "benchmarks/chromium.py"))
    project = chromium["install"](Path(os.environ.get("BITWRIGHT_NODE_PROJECT") or tmp_path / "node"))
    graph = quantize(llama[0] / "llama", chats.some_chats(), BUDGET, target="web").save(tmp_path / "web")
    template = ChatTemplate(tmp_path / "web")
    replier = replier_of(graph)

    chat = []
    for question in ("w1 w2", "w3"):
        chat.append({"role": "user", "content": question})
        prompt, _ = template.prompt_and_reply(chat)
        (expected,) = replier.write(replier.read(np.array([prompt])), [chats.END], most=4)
        page = chromium["in_chromium"](project, tmp_path / "web", "text-generation", chat, max_new_tokens=4)
        chat = page["result"][0]["generated_text"]
        assert chat[-1]["content"].replace(" ", "") == template.decode(expected.tolist())
