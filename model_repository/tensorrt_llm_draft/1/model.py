from draftline.serving.models.fronts import DraftFront


class TritonPythonModel(DraftFront):
    """The draft model behind TensorRT-LLM's token-level interface."""
