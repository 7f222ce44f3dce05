"""Budgets and streaming."""

import copy
import gc
import itertools
import json
import multiprocessing
import os
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import flyweight as fw
from support import EIGHT_BIT, loaded, lora_for, peak_growth_bytes, resident_bytes, same
from tiny_models import BUILDERS, flux, inputs, run


def chain(layers=24, width=128):
    return nn.Sequential(
        *[nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(layers)]
    )


def smallest_budget(model, **options):
    with pytest.raises(ValueError, match="too small") as refusal:
        fw.place(model, devices="cpu", ram=0, **options)
    return int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1])


def squeeze(model, spare=1.0):
    plan = fw.place(model, devices="cpu", ram=int(spare * smallest_budget(model)))
    assert any(block.streams for block in plan.blocks)
    return plan


def drop_from_cache(file):
    with file.open("rb") as handle:
        os.fsync(handle.fileno())
        os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture
def model(file):
    original = chain()
    fw.quantize(original, "fp8_e4m3")
    fw.save(original, file)
    return loaded(chain, file)


@pytest.fixture
def x():
    return torch.randn(20, 128)


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("format", [*EIGHT_BIT, "bf16", "f16", "f32"])
def test_streamed_output_equals_resident_output(name, format, file):
    original = BUILDERS[name]()
    fw.quantize(original, format)
    fw.save(original, file)
    drop_from_cache(file)
    model = loaded(BUILDERS[name], file)
    squeeze(model)
    assert all(torch.equal(run(model), run(original)) for _ in range(2))
    assert same(model.state_dict(), original.state_dict())


@pytest.mark.parametrize("tokens", [1, 20])
def test_torchs_own_products_give_the_same_bits_wherever_a_weight_lives(tokens, file):
    def build():
        return nn.Sequential(*[nn.Linear(75, 75) for _ in range(32)])

    save_file(build().state_dict(), file)  # 75 × 75 floats end at every place in a cache line
    model, x = loaded(build, file), torch.randn(tokens, 75)
    expected = [layer(x) for layer in model]
    assert {block.home for block in squeeze(model, 5).blocks} == {"host", "file"}
    assert all(torch.equal(layer(x), y) for layer, y in zip(model, expected, strict=True))


@pytest.mark.parametrize("cached", [False, True])
def test_streams_unaligned_files(cached, file, x):
    plain = chain()
    save_file(plain.state_dict(), file)
    raw = file.read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    file.write_bytes((end - 7).to_bytes(8, "little") + raw[8:end] + b" " + raw[end:])
    model = loaded(chain, file)
    squeeze(model)
    if not cached:
        drop_from_cache(file)
    assert torch.equal(model(x), plain(x))


def test_every_order_of_calls_gives_the_same_result(file, x):
    plain = chain(40)
    fw.save(plain, file)
    lora, saved = lora_for(plain, ["0.0", "5.0", "39.0"]), file.with_name("saved")
    calls = {
        "quantize": lambda m: fw.quantize(m, "int8"),
        "add": lambda m: fw.adapters(m).add(lora, name="a"),
        "merge": lambda m: fw.adapters(m).merge(),
        "place": lambda m: fw.place(m, devices="cpu", ram="500KB"),
    }
    resident = loaded(lambda: chain(40), file)
    calls["quantize"](resident)
    without = resident(x)
    calls["add"](resident)
    calls["merge"](resident)
    for order in itertools.permutations(calls):
        model = loaded(lambda: chain(40), file)
        for name in order:
            calls[name](model)
            model(x)
        assert torch.equal(model(x), resident(x)), order
        assert same(model.state_dict(), resident.state_dict()), order
        fw.save(model, saved)
        assert torch.equal(loaded(lambda: chain(40), saved)(x), resident(x)), order
        fw.adapters(model).remove("a")
        assert torch.equal(model(x), without), order


def test_an_empty_model_can_be_placed_before_it_is_loaded(model, file, x):
    with fw.empty():
        early = chain()
    squeeze(early, 1.5)
    fw.load(early, file)
    assert torch.equal(early(x), model(x))


@pytest.mark.parametrize("name", ["flux", "unet", "gpt2"])
def test_gradients_equal_resident_ones(name, file):
    original = BUILDERS[name]()
    fw.quantize(original, "int8")
    fw.save(original, file)
    resident, streamed = loaded(BUILDERS[name], file), loaded(BUILDERS[name], file)
    squeeze(streamed)
    for model in (resident, streamed, streamed, resident):
        model(**inputs(model))[0].square().sum().backward()
    gradients = [
        {n: p.grad for n, p in m.named_parameters() if p.grad is not None}
        for m in (resident, streamed)
    ]
    assert len(gradients[0]) > 5
    assert same(*gradients)


def test_the_order_in_which_layers_run_does_not_matter(model, x):
    def shuffled(net):
        y = x
        for index in torch.randint(24, (60,), generator=torch.Generator().manual_seed(0)).tolist():
            y = net[index](y) + net[0][0].weight[0]
        return y

    expected = shuffled(model)
    squeeze(model, 1.3)
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(y, expected) for y in pool.map(shuffled, [model] * 6))


def test_compiles_copies_and_pickles(model, x, compilations):
    expected = model(x)
    squeeze(model, 1.3)
    twin = copy.deepcopy(model)
    fw.adapters(twin).add(lora_for(twin, ["0.0"], rank=1), 0)
    with torch.inference_mode():
        for other in (
            model,
            torch.compile(model, fullgraph=True, backend=compilations),
            twin,
            pickle.loads(pickle.dumps(model)),
        ):
            assert torch.equal(other(x), expected)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """256 MiB of bf16."""
    file = tmp_path_factory.mktemp("large") / "model.safetensors"
    weight = torch.randn(TestBudgets.WIDTH, TestBudgets.WIDTH).div_(45).bfloat16()
    save_file({f"{i}.weight": weight.clone() for i in range(TestBudgets.LAYERS)}, file)
    return file


class TestBudgets:
    LAYERS, WIDTH, BUDGET = 32, 2048, 48 * 2**20

    def build(self):
        return nn.Sequential(
            *[nn.Linear(self.WIDTH, self.WIDTH, bias=False) for _ in range(self.LAYERS)]
        )

    @pytest.mark.filterwarnings("ignore::flyweight.AdapterWarning")
    @pytest.mark.parametrize("rebuilt", [False, True])
    def test_the_process_stays_within_its_budget(self, large, rebuilt):
        lora = lora_for(loaded(self.build, large), map(str, range(self.LAYERS)), size=0.01)

        def work():
            model = loaded(self.build, large)
            if rebuilt:
                fw.quantize(model, "int8")
            fw.place(model, devices="cpu", ram=self.BUDGET)
            fw.adapters(model).add(lora)
            if rebuilt:
                fw.adapters(model).merge()
            model(torch.randn(32, self.WIDTH))
            fw.save(model, large.with_name("saved"))

        work()  # so that code and threads are in memory already
        assert peak_growth_bytes(work) < self.BUDGET

    def test_a_pipelines_models_share_one_budget(self, large):
        parts = {name: loaded(self.build, large) for name in ("text_encoder", "transformer", "vae")}
        budget, x = 300 * 2**20, torch.randn(4, self.WIDTH)
        plan = fw.place(
            SimpleNamespace(components=parts), devices="cpu", ram=budget, reserve="20MiB"
        )
        assert plan.components_give_way
        assert not any(block.streams for block in plan.blocks)
        outputs = []
        assert (
            peak_growth_bytes(lambda: outputs.extend(part(x) for part in [*parts.values()] * 2))
            < budget
        )
        assert all(torch.equal(output, outputs[0]) for output in outputs)
        before = resident_bytes()
        fw.drain(parts["vae"])
        assert before - resident_bytes() > 250 * 2**20

    def test_with_no_budget_it_uses_what_is_available(self, model):
        (ram,) = fw.place(model, devices="cpu").memories
        assert 100e6 < ram.budget_bytes < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def test_weights_with_no_file_count_against_ram(self, model):
        in_memory = chain()
        fw.quantize(in_memory, "fp8_e4m3")
        assert (
            smallest_budget(model, reserve=0)
            < 24 * 128 * 128
            < smallest_budget(in_memory, reserve=0)
        )

    def test_a_change_that_does_not_fit_is_refused_and_changes_nothing(self, model, file, x):
        expected = model(x)
        squeeze(model)
        fw.save(chain(), wider := file.with_name("f32"))
        for change in (
            lambda: fw.adapters(model).add(lora_for(model, ["0.0"], rank=64)),
            lambda: fw.load(model, wider),
            lambda: fw.place(model, devices="cpu", ram="1K"),
        ):
            with pytest.raises(ValueError, match="smallest that works"):
                change()
            assert not fw.adapters(model)
            assert torch.equal(model(x), expected)

    def test_a_budget_for_each_of_no_gpus(self, model):
        plan = fw.place(model, devices="cpu", vram=[], ram="1GiB")
        assert str(plan) == str(fw.place(model, devices="cpu", ram="1GiB"))

    @pytest.mark.parametrize(
        ("arguments", "kind", "cause"),
        [
            ({"ram": "lots"}, ValueError, "not a size"),
            ({"ram": -1}, ValueError, "not a size"),
            ({"ram": [1]}, TypeError, "ram"),
            ({"vram": "6GiB"}, ValueError, "runs on the CPU"),
            ({"devices": "cuda:99"}, ValueError, "cuda:99"),
            ({"devices": ["cpu", "cpu"]}, ValueError, "twice"),
            ({"devices": []}, ValueError, "at least one"),
            ({"blocks": "typo"}, ValueError, "typo"),
            ({"pin": {"typo": "cpu"}}, ValueError, "typo"),
        ],
    )
    def test_wrong_arguments(self, model, arguments, kind, cause):
        with pytest.raises(kind, match=cause):
            fw.place(model, **{"devices": "cpu"} | arguments)


class TestFailures:
    @pytest.mark.filterwarnings("ignore:.*fork")
    def test_a_forked_process_is_told_to_place_again(self, model, x):
        expected = model(x)
        squeeze(model, 1.3)
        model(x)

        def in_child():
            torch.set_num_threads(1)
            with pytest.raises(RuntimeError, match="forked"):
                model(x)
            squeeze(model, 1.3)
            assert torch.equal(model(x), expected)

        child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
        child.start()
        child.join(120)
        assert child.exitcode == 0

    def test_load_state_dict_cannot_slip_past_the_budget(self, model):
        squeeze(model)
        with pytest.raises(ValueError, match="too small"):
            model.load_state_dict(chain().state_dict())

    def test_a_model_that_leaves_its_pipeline_takes_its_pins_along(self, model, file):
        parts = {"text_encoder": model, "transformer": loaded(chain, file)}
        fw.place(SimpleNamespace(components=parts), devices="cpu", pin={"text_encoder.0.": "cpu"})
        alone = copy.deepcopy(parts["transformer"])
        assert fw.adapters(alone).add(lora_for(alone, ["0.0"])).parameters == ["0.0.weight"]

    @pytest.mark.parametrize("placed", [False, True])
    def test_training_works_after_a_pass_in_inference_mode(self, model, x, placed):
        if placed:
            fw.place(model, devices=["cpu:0", "cpu:1"], ram=2 * smallest_budget(model))
        with torch.inference_mode():
            expected = model(x)
        output = model(x.requires_grad_())
        output.square().sum().backward()
        assert torch.equal(output, expected)
        assert x.grad.abs().sum() > 0

    def test_an_interrupt_in_mid_pass_leaves_a_model_that_runs(self, model, x):
        expected = model(x)
        squeeze(model, 1.3)

        def interrupt(*_):
            raise KeyboardInterrupt

        with model[9].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            model(x)
        assert torch.equal(model(x), expected)

    @pytest.mark.parametrize("placed", [False, True])
    @pytest.mark.parametrize("keeps_size", [False, True])
    def test_a_file_cut_or_overwritten_in_place_is_an_error_that_names_it(
        self, model, file, x, placed, keeps_size
    ):
        if placed:
            squeeze(model, 1.3)
        model(x)
        file.write_bytes(bytes(file.stat().st_size if keeps_size else 100))
        with pytest.raises(RuntimeError, match=re.escape(str(file))):
            model(x)

    def test_saving_over_the_file_is_safe(self, model, file, x):
        expected = model(x)
        squeeze(model)
        fw.save(model, file)
        assert torch.equal(loaded(chain, file)(x), expected)
        fw.save(chain(), file)
        assert torch.equal(model(x), expected)

    def test_fifty_cycles_leave_memory_threads_and_files_flat(self, file):
        fw.save(original := chain(12, 512), file)
        lora, x = lora_for(original, ["0.0", "7.0"]), torch.randn(20, 512)

        def after(cycles):
            for _ in range(cycles):
                model = loaded(lambda: chain(12, 512), file)
                fw.place(model, devices="cpu", ram="8MiB")
                fw.adapters(model).add(lora)
                model(x)
            del model
            return resident_bytes(), *(
                len(list(Path(f"/proc/self/{kind}").iterdir())) for kind in ("task", "fd")
            )

        gc.collect()
        gc.disable()  # a model must be freed as soon as it is dropped
        try:
            (memory, *counts), (later_memory, *later_counts) = after(3), after(50)
        finally:
            gc.enable()
        assert later_counts == counts
        assert later_memory - memory < 10e6


class TestPlanCommand:
    def test_agrees_with_python(self, model, file, command):
        plan = squeeze(model, 1.5)
        printed = command("plan", file, "--ram", plan.memories[0].budget_bytes, "--json").stdout
        assert json.loads(printed)["blocks"] == [asdict(block) for block in plan.blocks]

    def test_plans_a_pipeline_for_gpus_that_are_not_here(self, command, tmp_path):
        flux(num_layers=11).save_pretrained(tmp_path / "transformer")
        BUILDERS["clip"]().save_pretrained(tmp_path / "text_encoder")
        (tmp_path / "model_index.json").write_text("{}")
        arguments = [
            "plan",
            tmp_path,
            "--device",
            "cuda",
            "--device",
            "cuda:1",
            "--vram",
            "1M",
            "--vram",
            "2 MB",
            "--ram",
            "1gb",
            "--quantize",
            "int8",
        ]
        blocks = json.loads(command(*arguments, "--json").stdout)["blocks"]
        split = [b for b in blocks if b["splits"] and b["component"] == "transformer"]
        expected = [f"transformer_blocks.{i}" for i in range(11)] + [
            f"single_transformer_blocks.{i}" for i in range(2)
        ]
        assert [b["name"] for b in split] == [f"transformer.{name}" for name in expected]
        assert [device for device, _ in itertools.groupby(b["device"] for b in split)] == [
            "cuda:0",
            "cuda:1",
        ]
        assert "is streamed in each pass" in command(*arguments).stdout

    @pytest.mark.parametrize(
        ("arguments", "status", "cause"),
        [
            (["--ram", "1K"], 1, "smallest that works"),
            (["--ram", "big"], 2, "not a size"),
            (["--device", "cuda"], 2, "--vram"),
            (["--device", "gpu7"], 2, "not a device"),
        ],
    )
    def test_failures(self, model, file, command, arguments, status, cause):
        result = command("plan", file, *arguments)
        assert (result.returncode, cause in result.stderr) == (status, True)
