"""Rewrites a tiny checkpoint in each published format. A writer gives a module's tensors, and the weight they mean."""

import re
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file

from draftline.textfiles import read_json
from tests.support.tiny_vision import write_json

LEFT_PLAIN = r"embed_tokens|head|in_proj_[ab]|\.fc\.|[._]gate\.|conv1d"


def fp8(weight, block=None, scale_name="weight_scale", scale_shape=lambda *shape: shape):
    rows, columns = (size or whole for size, whole in zip(block or (None, None), weight.shape, strict=True))
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
    scales = (largest / 448 * (1 + torch.rand(largest.shape))).half().float()
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    tensors = {
        "weight": codes,
        scale_name: scales.reshape(scale_shape(*scales.shape)),
        "input_scale": torch.tensor(3.0),
    }
    return tensors, codes.float() * spread


def _int4(weight, group, is_symmetric=False):
    """All as [inputs or groups, outputs]."""
    groups = weight.T.unflatten(0, (-1, group or weight.shape[1]))
    scales = (groups.abs().amax(1) / 7).half()
    zeros = torch.full(scales.shape, 8) if is_symmetric else torch.randint(5, 11, scales.shape)
    if not is_symmetric:
        zeros[0, 1:3] = torch.tensor([0, 15])
    codes = ((groups / scales[:, None]).round() + zeros[:, None]).clamp(0, 15)
    return codes.flatten(0, 1), scales, zeros, ((codes - zeros[:, None]) * scales[:, None]).flatten(0, 1).T


def _words(nibbles, order=range(8)):
    return sum(nibbles[:, place::8].int() << 4 * at for at, place in enumerate(order))


def awq(weight, group=32):
    codes, scales, zeros, meant = _int4(weight, group)
    order = 0, 2, 4, 6, 1, 3, 5, 7
    return {"qweight": _words(codes, order), "qzeros": _words(zeros, order), "scales": scales}, meant


def gptq(weight, group=32, is_symmetric=False, offset=1):
    codes, scales, zeros, meant = _int4(weight, group, is_symmetric)
    groups = torch.arange(len(codes)).int() // (group or len(codes))
    return {"qweight": _words(codes.T).T, "qzeros": _words(zeros - offset), "scales": scales, "g_idx": groups}, meant


def _modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": False}
PUBLISHED = {
    "fp8 blocks": (
        partial(fp8, block=(128, 128), scale_name="weight_scale_inv"),
        {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    ),
    "fp8 small blocks": (
        partial(fp8, block=(16, 32), scale_name="weight_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [16, 32]},
    ),
    "fp8 tensors": (partial(fp8, scale_shape=lambda *_: ()), {"quant_method": "fp8", "activation_scheme": "static"}),
    "modelopt tensors": (partial(fp8, scale_shape=lambda *_: ()), _modelopt("FP8")),
    "modelopt channels": (
        partial(fp8, block=(1, None), scale_shape=lambda rows, _: (rows,)),
        _modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
    ),
    "modelopt blocks": (
        partial(fp8, block=(128, 128), scale_shape=lambda rows, columns: (rows, 1, columns, 1)),
        _modelopt("FP8_PB_WO"),
    ),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}),
    "gptq": (gptq, _GPTQ),
    "gptq channels": (partial(gptq, group=None, is_symmetric=True), _GPTQ | {"group_size": -1, "sym": True}),
    "gptq v2": (partial(gptq, group=64, offset=0), _GPTQ | {"group_size": 64, "checkpoint_format": "gptq_v2"}),
}


def quantise_folder(folder, form, left_plain=LEFT_PLAIN):
    """Returns a folder with the same weights in float32."""
    torch.manual_seed(0)
    (write, table), twin = PUBLISHED[form], shutil.copytree(folder, folder.with_name(f"{folder.name}-plain"))
    stored, plain = {}, load_file(folder / "model.safetensors")
    for name, tensor in plain.items():
        if tensor.ndim == 1 or re.search(left_plain, name):
            stored[name] = tensor
        elif tensor.ndim == 2:
            own, plain[name] = write(tensor)
            stored |= {name.removesuffix("weight") + role: part for role, part in own.items()}
        else:
            own, meant = zip(*map(write, tensor), strict=True)
            stored[name], stored[f"{name}_scale_inv"] = (
                torch.stack([one[role] for one in own]) for role in ("weight", "weight_scale_inv")
            )
            plain[name] = torch.stack(meant)
    for tensors, place in ((stored, folder), (plain, twin)):
        tensors = {name: part.contiguous() for name, part in tensors.items()}
        save_file(tensors, place / "model.safetensors", {"format": "pt"})
    write_json(folder / "config.json", read_json(folder / "config.json") | {"quantization_config": table})
    return twin
