from draftline.serving.models.worker import WorkerModel


class TritonPythonModel(WorkerModel):
    """The target's weights and KV cache."""

    role = "target"
