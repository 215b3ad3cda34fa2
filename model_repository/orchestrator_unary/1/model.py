from draftline.serving.models.fronts import UnaryFront


class TritonPythonModel(UnaryFront):
    """The orchestrator, for callers that cannot use a decoupled model."""
