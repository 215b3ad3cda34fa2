from draftline.serving.models.fronts import TokenFront


class TritonPythonModel(TokenFront):
    """The target behind TensorRT-LLM's token-level interface."""
