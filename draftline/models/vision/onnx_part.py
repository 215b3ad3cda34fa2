"""Runs a tower or a projector from an ONNX file."""

import logging

import torch

from draftline.errors import SetupError

_GPU_PROVIDERS = ("TensorrtExecutionProvider", "CUDAExecutionProvider")
_INPUT_TYPES = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16}


class OnnxPart:
    """The graph takes one float tensor; its first output is used."""

    def __init__(self, path: str, setting: str, device: torch.device) -> None:
        try:
            import onnxruntime
        except ImportError as error:
            raise SetupError(f"{setting} is an ONNX file: pip install 'draftline[onnx]'") from error
        usable = onnxruntime.get_available_providers() if device.type == "cuda" else []
        providers = [(name, {"device_id": device.index}) for name in _GPU_PROVIDERS if name in usable]
        try:
            self._session = onnxruntime.InferenceSession(path, providers=[*providers, "CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise SetupError(f"cannot load {setting} from {path}: {error}") from error
        if device.type == "cuda" and self._session.get_providers()[0] not in _GPU_PROVIDERS:
            logging.getLogger(__name__).warning(
                "%s runs on the CPU, which is slow: ONNX Runtime has no GPU provider. Install onnxruntime-gpu.",
                setting,
            )
        inputs = self._session.get_inputs()
        if len(inputs) != 1 or inputs[0].type not in _INPUT_TYPES:
            got = [f"{tensor.name}: {tensor.type}" for tensor in inputs]
            raise SetupError(f"{setting} must take one float32 or float16 tensor, got {got}")
        self._input = inputs[0]
        self._output_name = self._session.get_outputs()[0].name

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        values = tensor.to("cpu", _INPUT_TYPES[self._input.type])
        # Exporters fix the batch at the example's, usually 1, unless they are told otherwise.
        batches = values.split(1) if self._input.shape[0] == 1 else [values]
        outputs = [self._session.run([self._output_name], {self._input.name: batch.numpy()}) for batch in batches]
        return torch.cat([torch.from_numpy(output[0]) for output in outputs]).to(tensor.device, tensor.dtype)
