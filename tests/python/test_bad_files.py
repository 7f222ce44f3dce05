"""Files that are odd but load, and files that are refused."""

import json
import os
import pickle
import re
import struct
import subprocess
import sys
import zipfile

import pytest
import torch
from safetensors.torch import save
from torch import nn

import flyweight as fw
from packed import FP8, assert_holds, marker, tree, write, write_gguf
from support import loaded, lora_for

ONE_FLOAT = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
CONTROL_CODES = "\x1b]0;title\x07\x1b[2J\x9b31m\r\x08\x7f"


def raw_file(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def one_layer():
    return nn.ModuleDict({"a": nn.Linear(64, 8, bias=False)})


def has_control_codes(text):
    return re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", text) is not None


@pytest.fixture
def refusal(file, command):
    """Checks that Python and the command line both refuse a path, name it and write nothing."""

    def check(cause, path=file):
        with pytest.raises((ValueError, FileNotFoundError), match=cause) as raised:
            fw.load(one_layer(), path)
        result = command("convert", path, "--to", "int8", "-o", out := file.with_name("out"))
        assert (result.returncode, out.exists()) == (1, False)
        assert re.search(cause, result.stderr)
        assert all(str(path) in text for text in (str(raised.value), result.stderr))

    return check


class TestOddities:
    def test_trailing_bytes_null_metadata_and_spaces_around_the_header(self, file):
        header = json.dumps({"__metadata__": None, "weight": ONE_FLOAT}).encode()
        file.write_bytes(raw_file(b" " + header + b"  ", struct.pack("<f", 2.5) + b"left over"))
        assert loaded(lambda: nn.RMSNorm(1), file).weight.item() == 2.5

    def test_scalar_and_empty_tensors(self, file):
        tensors = {
            "gain": torch.tensor(2.0),
            "a.weight": torch.ones(0, 4),
            "b.weight": torch.ones(4, 0),
        }
        tensors = {name: tensor.half() for name, tensor in tensors.items()}
        assert_holds(loaded(lambda: tree(tensors), write(file, tensors)), tensors)

    def test_a_scale_behind_an_odd_number_of_bytes(self, file):
        header = {
            "weight": {"dtype": "I8", "shape": [1, 3], "data_offsets": [0, 3]},
            "weight_scale": ONE_FLOAT | {"data_offsets": [3, 7]},
        }
        file.write_bytes(raw_file(header, struct.pack("<3bf", 1, -128, 3, 0.5)))
        assert loaded(lambda: nn.Linear(3, 1, bias=False), file).weight.tolist() == [
            [0.5, -64, 1.5]
        ]

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
    def test_an_index_saved_on_windows(self, encoding, tmp_path):
        tensors = one_layer().state_dict()
        write(tmp_path / "a: 猫.SAFETENSORS", tensors)
        index = {"weight_map": {"a.weight": "a: 猫.SAFETENSORS"}}
        text = json.dumps(index, indent=1, ensure_ascii=False).replace("\n", "\r\n")
        text = "\ufeff" + text if "16" in encoding else text
        (tmp_path / "X.SAFETENSORS.INDEX.JSON").write_bytes(text.encode(encoding))
        assert_holds(loaded(one_layer, tmp_path), tensors)

    def test_converting_between_odd_paths(self, tmp_path, command):
        source = write(tmp_path / "C: модель 猫.SFT", one_layer().state_dict())
        (tmp_path / "blob").symlink_to(source)
        output = tmp_path / "out put: ü.SAFETENSORS"
        assert command("convert", tmp_path / "blob", "--to", "f32", "-o", output).returncode == 0
        assert_holds(loaded(one_layer, output), loaded(one_layer, source).state_dict())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty.*download"),
        (b"\x10\0\0", "truncated"),
        (save({"a": torch.ones(9)})[:20], "truncated in its header.*Download it again"),
        (save({"a": torch.ones(9)})[:-1], "truncated.*Download it again"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"<!DOCTYPE html>\n<html><title>Sign in</title>", "web page.*login"),
        (b"\xef\xbb\xbf\r\n<HTML><body>403", "web page"),
        (b'{"error": "Repository not found"}', "error message"),
        (b"Entry not found", "error message"),
        ("拒绝访问。".encode() * 40, "error message"),
        (bytes(4096), "starts with zeros.*download"),
        (raw_file([1]), "malformed"),
        (raw_file({"__metadata__": {"a": 1}}), "malformed"),
        (raw_file({"a": ONE_FLOAT | {"dtype": "F24"}}, bytes(4)), "unknown type F24"),
        (raw_file({"a": ONE_FLOAT | {"shape": [2**62, 4]}}, bytes(4)), "does not match"),
        (raw_file({"a": ONE_FLOAT | {"shape": [1] * 17}}, bytes(4)), "the limit is 16"),
        (raw_file({"a": ONE_FLOAT, "b": ONE_FLOAT}, bytes(8)), "damaged"),
        (raw_file({"a": ONE_FLOAT | {"shape": [2**50, 0], "data_offsets": [0, 0]}}), "impossible"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_checkpoint(content, cause, file, refusal):
    file.write_bytes(content)
    refusal(cause)


@pytest.mark.parametrize("kind", ["zip", "legacy", "bare"])
def test_nothing_is_unpickled(kind, file, refusal):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(file.with_name("sprung")),)

    path = file.with_name("model.ckpt")
    if kind == "bare":
        path.write_bytes(pickle.dumps(Trap()))
    else:
        torch.save({"a.weight": Trap()}, path, _use_new_zipfile_serialization=kind == "zip")
    assert zipfile.is_zipfile(path) == (kind == "zip")
    refusal("pickle.*safetensors", path)
    refusal(r"only pickles \(model.ckpt\)", path.parent)
    with pytest.raises(ValueError, match="pickle"):
        fw.adapters(one_layer()).add(path)
    assert not file.with_name("sprung").exists()


@pytest.mark.parametrize(
    "shard", ["../model.safetensors", "{file}", "sub/x", "..", ".", "", "..\\x", "x\0y"]
)
def test_a_shard_name_cannot_leave_its_folder(shard, file, refusal):
    write(file, one_layer().state_dict())
    (folder := file.with_name("shards")).mkdir()
    index = {"weight_map": {"a.weight": shard.format(file=file)}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    refusal("not a file beside it", folder)


def test_a_missing_shard(tmp_path, refusal):
    index = {"weight_map": {"a.weight": "model-00002-of-00003.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    refusal("shard is missing.*Download it", tmp_path)


def test_a_pipe_is_refused_without_waiting_for_a_writer(file):
    os.mkfifo(file)
    with pytest.raises((ValueError, OSError), match=file.name):
        fw.load(one_layer(), file)


def bytes_of(*shape):
    return torch.ones(shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        (
            "NF4",
            {
                "weight": bytes_of(256, 1),
                "weight.absmax": torch.ones(8),
                "weight.quant_state.bitsandbytes__nf4": bytes_of(70),
            },
        ),
        (
            "nvfp4",
            {
                "weight": bytes_of(8, 32),
                "weight_scale": torch.ones(128, 4).to(FP8),
                "weight_scale_2": torch.ones(()),
            },
        ),
        ("mxfp8", {"weight": torch.ones(8, 64).to(FP8), "weight_scale": bytes_of(128, 4)}),
        ("mxfp8", {"weight": torch.ones(8, 64).to(FP8), "comfy_quant": marker(format="mxfp8")}),
        ("SVDQuant", {"qweight": bytes_of(8, 32), "wscales": torch.ones(1, 8)}),
        ("convrot_w4a4", {"weight": bytes_of(8, 32), "comfy_quant": marker(format="convrot_w4a4")}),
    ],
)
def test_quantizations_that_are_not_read(name, parts, file, refusal):
    write(file, {f"a.{leaf}": tensor for leaf, tensor in parts.items()})
    refusal(f"{name}.*Use an FP8, INT8, GGUF or 16-bit file")


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"weight": (8,), "on_input": (3,)}, "on_input"),
        ({"lokr_w1_a": (2**20, 0), "lokr_w1_b": (0, 2**20), "lokr_w2": (2, 2)}, "impossible"),
        ({"lora_A": (2**20, 0), "lora_B": (0, 2**20), "lora_mid.weight": (1, 1)}, "impossible"),
        ({"diff": (8, 64), "patch_rows": (2,)}, "impossible"),
    ],
)
def test_an_adapters_absurd_layer_is_skipped_with_the_reason(parts, cause, file):
    write(file, {f"a.{leaf}": torch.full(shape, 1e30) for leaf, shape in parts.items()})
    with pytest.raises(ValueError, match=cause):
        fw.adapters(one_layer()).add(file)


class TestControlCodes:
    def test_in_errors(self, file, command):
        name, weight = CONTROL_CODES, torch.ones(8, 64)
        index = file.with_name("index.json")
        index.write_text(json.dumps({"weight_map": {"a.weight": name}}))
        paths = [
            index,
            write(file.with_name("1"), {"a.weight": weight, name: weight}),
            write(file.with_name("2"), {f"{name}.weight_scale": weight}),
            write(file.with_name("3"), {"a.weight": weight, "a.comfy_quant": marker(format=name)}),
            write_gguf(file.with_name("4"), {name: weight}),
        ]
        for path in paths:
            with pytest.raises((ValueError, OSError)) as raised:
                fw.load(one_layer(), path)
            result = command("convert", path, "--to", "int8", "-o", file)
            assert not has_control_codes(str(raised.value) + result.stdout + result.stderr)

    def test_in_reports(self, file, command):
        model = one_layer()
        odd = {f"{CONTROL_CODES}.weight": torch.randn(8, 64)}
        base = write(file, model.state_dict() | odd, {CONTROL_CODES: CONTROL_CODES})
        lora = lora_for(model, ["a"]) | {f"{CONTROL_CODES}.lora_A.weight": torch.ones(1, 1)}
        adapter = write(file.with_name("lora"), lora, {"ss_output_name": CONTROL_CODES})
        out = file.with_name("out")
        for arguments in (
            ["convert", base, "--to", "int8", "-o", out],
            ["merge", base, "--lora", adapter, "-o", out],
            ["inspect", base],
            ["inspect", base, "--json"],
            ["inspect", adapter, "--against", base],
            ["inspect", adapter, "--json"],
            ["plan", base, "--device", "cpu"],
        ):
            result = command(*arguments)
            assert result.returncode == 0, result.stderr
            assert not has_control_codes(result.stdout + result.stderr), arguments
        assert not has_control_codes(str(fw.load(model, base, strict=False)))
        with pytest.warns(fw.AdapterWarning) as warnings:
            report = fw.adapters(model).add(adapter)
        assert not has_control_codes(str(report) + str(warnings[0].message))


def test_the_limits_hold_under_a_cap_on_memory_and_time(tmp_path):
    def gguf(tensors, pairs, rest=b""):
        return b"GGUF" + struct.pack("<IQQ", 3, tensors, pairs) + rest

    def empties(count, name=b"%d"):
        entry = b'"' + name + b'":{"dtype":"F32","shape":[0],"data_offsets":[0,0]}'
        return raw_file(b"{" + b",".join(entry % i for i in range(count)) + b"}")

    array = struct.pack("<Q1sI", 1, b"k", 9)
    cases = [
        (struct.pack("<Q", 100_000_001) + b"{", "limit is 100000000"),
        (struct.pack("<Q", 2**64 - 1) + b"{", "limit is 100000000"),
        (empties(200_001), "200001 tensors, and the limit is 200000"),
        (empties(100_000, b"double_blocks.%d.weight"), "is missing 1"),
        (raw_file(b"[" * 1_000_000), "more than 64 deep"),
        (raw_file(b"[" + b"0," * 4_000_000 + b"0]"), "limit is 4000000 values"),
        (
            raw_file(
                {"__metadata__": {"_quantization_metadata": "[" * 65}, "a": ONE_FLOAT}, bytes(4)
            ),
            "64 deep",
        ),
        (
            save({"a.weight": torch.ones(1), "a.comfy_quant": bytes_of(70_000)}),
            "limit for a marker",
        ),
        (gguf(2**60, 0), "tensors, and the limit is 200000"),
        (gguf(0, 2**60), "metadata entries, and the limit is 200000"),
        (gguf(0, 1, struct.pack("<Q", 2**62)), "limit of 100000000"),
        (gguf(0, 1, array + struct.pack("<IQ", 8, 2**62)), "limit of 100000000"),
        (gguf(0, 1, array + struct.pack("<IQ", 9, 1) * 100_000), "more than 8 deep"),
    ]
    paths = [tmp_path / str(number) for number in range(len(cases))]
    for path, (content, _) in zip(paths, cases, strict=True):
        path.write_bytes(content)
        os.truncate(path, 200_000_000)  # sparse, and so never the reason for a refusal
    script = """
import resource, sys, torch, flyweight as fw
status = dict(line.split(":") for line in open("/proc/self/status"))
cap = int(status["VmData"].split()[0]) * 1024 + 2**29
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for path in sys.argv[1:]:
    try:
        fw.load(torch.nn.RMSNorm(1), path)
    except ValueError as error:
        print(error)
"""
    result = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for line, (_, cause) in zip(result.stdout.splitlines(), cases, strict=True):
        assert cause in line
