"""Whole diffusers pipelines, used as the docs describe, beside plain diffusers and PEFT."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import diffusers
import peft
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import flyweight as fw
import originals
import tiny_models
from support import error, loaded, lora_for

SCHEDULE = [(1.0, 0.5), (0.4, 0.0), (-0.5, 1.5)]  # the two strengths at each step
TOLERANCE = 2e-3


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


class Flux:
    part = "transformer"
    original = staticmethod(originals.flux)
    convert = staticmethod(lambda tensors, _: originals.convert_flux(tensors))

    @staticmethod
    def pipeline(denoiser):
        vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2, shift_factor=0.1)
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        return diffusers.FluxPipeline(scheduler, vae.eval(), None, None, None, None, denoiser)

    @staticmethod
    def arguments():
        return {
            "prompt_embeds": noise(1, 7, 48),
            "pooled_prompt_embeds": noise(1, 24),
            "height": 16,
            "width": 16,
        }


class Wan:
    part = "transformer"
    original = staticmethod(originals.wan)

    @staticmethod
    def convert(tensors, _):
        return originals.converters.convert_wan_transformer_to_diffusers(tensors)

    @staticmethod
    def pipeline(denoiser):
        return diffusers.WanPipeline(
            tokenizer=None,
            text_encoder=None,
            vae=tiny_models.wan_vae(),
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
            transformer=denoiser,
        )

    @staticmethod
    def arguments():
        # With an image embedder, all but the last 512 tokens are taken for the picture's.
        return {
            "prompt_embeds": noise(1, 515, 32),
            "negative_prompt_embeds": noise(1, 515, 32).flip(2),
            "height": 32,
            "width": 32,
            "num_frames": 5,
        }


class Sdxl:
    part = "unet"
    original = staticmethod(originals.sdxl_unet)

    @staticmethod
    def convert(tensors, config):
        prefixed = {f"model.diffusion_model.{name}": tensor for name, tensor in tensors.items()}
        return originals.converters.convert_ldm_unet_checkpoint(prefixed, config)

    @staticmethod
    def pipeline(denoiser):
        vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2)
        scheduler = diffusers.EulerDiscreteScheduler()
        return diffusers.StableDiffusionXLPipeline(
            vae.eval(), None, None, None, None, denoiser, scheduler, add_watermarker=False
        )

    @staticmethod
    def arguments():
        return {
            "prompt_embeds": noise(1, 11, 32),
            "negative_prompt_embeds": -noise(1, 11, 32),
            "pooled_prompt_embeds": noise(1, 32),
            "negative_pooled_prompt_embeds": -noise(1, 32),
            "height": 8,
            "width": 8,
        }


def scaled_fp8(tensors):
    """A file's tensors in ComfyUI's legacy scaled layout, and the values that they stand for."""
    stored, values = {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)}, {}
    for name, tensor in tensors.items():
        stored[name] = values[name] = tensor
        if name.endswith(".weight") and tensor.dim() >= 2:
            scale = tensor.abs().max() / 448
            stored[name] = (tensor / scale).to(torch.float8_e4m3fn)
            stored[name.removesuffix("weight") + "scale_weight"] = scale
            values[name] = stored[name].float() * scale
    return stored, values


def draw(kind, pipe, set_strengths=None):
    def before_step(step):
        if set_strengths and step < len(SCHEDULE):
            set_strengths(pipe, SCHEDULE[step])
        return {}

    before_step(0)
    pipe.set_progress_bar_config(disable=True)
    return pipe(
        **kind.arguments(),
        num_inference_steps=len(SCHEDULE),
        generator=torch.Generator().manual_seed(0),
        output_type="pt",
        callback_on_step_end=lambda _, step, *__: before_step(step + 1),
    )[0]


def set_ours(pipe, strengths):
    fw.adapters(pipe).set_strength(dict(zip(["style", "detail"], strengths, strict=True)))


def set_pefts(pipe, strengths):
    pipe.set_adapters(["style", "detail"], list(strengths))


def squeeze(target):
    """Places it in little more than the smallest budget."""
    with pytest.raises(ValueError, match="too small") as refusal:
        fw.place(target, devices="cpu", ram=0)
    smallest = int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1])
    plan = fw.place(target, devices="cpu", ram=smallest + 10_000)
    assert any(block.streams and block.home == "file" for block in plan.blocks)


@dataclass
class Case:
    """Files for one architecture, and what diffusers and PEFT draw from their values."""

    kind: type
    build: object
    folder: Path
    plain: nn.Module
    bare: torch.Tensor = None
    scheduled: torch.Tensor = None
    last: torch.Tensor = None

    def around(self, denoiser):
        torch.manual_seed(1)  # the same VAE each time
        return self.kind.pipeline(denoiser.eval())

    def pipeline(self):
        pipe = self.around(loaded(self.build, self.folder / "fp8.safetensors"))
        for name in ("style", "detail"):
            fw.adapters(pipe).add(self.folder / f"{name}.safetensors", strict=True)
        return pipe


def make_case(kind, folder):
    torch.manual_seed(0)
    build, original, _ = kind.original()
    stored, values = scaled_fp8(original)
    save_file(stored, folder / "fp8.safetensors")
    plain = build().eval()
    plain.load_state_dict(kind.convert(values, plain.config))
    case = Case(kind, build, folder, plain)
    pipe = case.around(copy.deepcopy(plain))
    case.bare = draw(kind, pipe)
    for name, rank, endings in [
        ("style", 4, ("to_q", "to_v", "to_out.0")),
        ("detail", 2, ("to_v", "net.2", "proj_out", "conv2")),
    ]:
        layers = [n for n, _ in plain.named_modules() if n.endswith(endings)]
        lora = {f"{kind.part}.{k}": v for k, v in lora_for(plain, layers, rank, 0.2).items()}
        save_file(lora, folder / f"{name}.safetensors")
        pipe.load_lora_weights(lora, adapter_name=name)
    case.scheduled = draw(kind, pipe, set_pefts)
    case.last = draw(kind, pipe)
    assert min(error(case.scheduled, other) for other in (case.bare, case.last)) > 10 * TOLERANCE
    return case


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    return make_case(Flux, tmp_path_factory.mktemp("flux"))


@pytest.fixture(scope="module", params=[Flux, Wan, Sdxl])
def case(request, flux, tmp_path_factory):
    kind = request.param
    return flux if kind is Flux else make_case(kind, tmp_path_factory.mktemp(kind.__name__))


def test_strengths_change_by_step_in_memory_and_within_a_budget(case):
    pipe = case.pipeline()
    resident = draw(case.kind, pipe, set_ours)
    assert error(resident, case.scheduled) < TOLERANCE
    squeeze(pipe)
    assert torch.equal(draw(case.kind, pipe, set_ours), resident)
    fw.adapters(pipe).clear()
    assert error(draw(case.kind, pipe), case.bare) < TOLERANCE


def test_a_streaming_denoiser_compiles_once_for_all_strengths(case, compilations):
    pipe = case.pipeline()
    squeeze(pipe)
    denoiser = getattr(pipe, case.kind.part)
    denoiser.compile_repeated_blocks(fullgraph=True, backend=compilations)
    set_ours(pipe, SCHEDULE[-1])
    assert error(draw(case.kind, pipe), case.last) < TOLERANCE
    graphs = len(compilations)
    assert error(draw(case.kind, pipe, set_ours), case.scheduled) < TOLERANCE
    assert len(compilations) == graphs > 0


def test_a_pipeline_takes_a_denoiser_that_is_compiled_whole(flux, compilations):
    pipe = flux.pipeline()
    pipe.transformer = torch.compile(pipe.transformer, fullgraph=True, backend=compilations)
    squeeze(pipe)
    assert error(draw(Flux, pipe, set_ours), flux.scheduled) < TOLERANCE
    assert len(compilations) == 1


def test_a_deep_copy_has_its_own_adapters_and_outlives_the_original(case):
    pipe = case.pipeline()
    squeeze(pipe)
    twin = copy.deepcopy(pipe)
    fw.adapters(pipe).clear()
    del pipe
    assert error(draw(case.kind, twin, set_ours), case.scheduled) < TOLERANCE


def test_a_merged_denoiser_reloads_in_fp8_and_in_plain_diffusers(case, file, tmp_path):
    pipe = case.pipeline()
    denoiser = getattr(pipe, case.kind.part)
    set_ours(pipe, SCHEDULE[-1])
    fw.adapters(pipe).merge()
    squeeze(pipe)
    merged = draw(case.kind, pipe)
    assert error(merged, case.last) < error(case.bare, case.last) / 2

    fw.save(denoiser, file)
    assert file.stat().st_size < 1.1 * (case.folder / "fp8.safetensors").stat().st_size
    assert torch.equal(draw(case.kind, case.around(loaded(case.build, file))), merged)
    pipe.save_pretrained(tmp_path / "pipeline")
    plain = type(denoiser).from_pretrained(tmp_path / "pipeline" / case.kind.part)
    assert error(draw(case.kind, case.around(plain)), merged) < TOLERANCE


def test_two_threads_draw_with_one_streaming_denoiser(case):
    pipe = case.pipeline()
    set_ours(pipe, SCHEDULE[-1])
    squeeze(pipe)
    # A scheduler has state, so each thread needs a pipeline of its own.
    pipes = [case.around(getattr(pipe, case.kind.part)) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda own: draw(case.kind, own), pipes)
    assert torch.equal(first, second)
    assert error(first, case.last) < TOLERANCE


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_lora_trains_without_guidance_as_on_plain_weights_and_reloads(
    flux, checkpointing, tmp_path
):
    def train(model):
        torch.manual_seed(2)
        model.requires_grad_(False)
        model.add_adapter(peft.LoraConfig(r=4, lora_alpha=4, target_modules=["to_v", "proj_out"]))
        if checkpointing:
            model.enable_gradient_checkpointing()
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.02)
        losses = []
        for _ in range(5):
            optimizer.zero_grad()
            loss = model(**batch)[0].square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    def unguided():
        model = tiny_models.flux(guidance_embeds=False)
        model.load_state_dict(flux.plain.state_dict(), strict=False)
        return model

    reference = unguided()
    batch = tiny_models.inputs(reference)
    model = loaded(flux.build, flux.folder / "fp8.safetensors")
    squeeze(model)
    with fw.bypass_guidance(model):
        losses = train(model)
    assert losses == pytest.approx(train(reference), rel=1e-2)
    assert losses[-1] < 0.9 * losses[0]

    diffusers.FluxPipeline.save_lora_weights(tmp_path, peft.get_peft_model_state_dict(model))
    fresh = loaded(flux.build, flux.folder / "fp8.safetensors")
    fw.adapters(fresh).add(tmp_path / "pytorch_lora_weights.safetensors", strict=True)
    with fw.bypass_guidance(fresh):
        assert error(tiny_models.run(fresh), tiny_models.run(reference)) < 1e-2
