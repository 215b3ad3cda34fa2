from draftline.serving.models.worker import WorkerModel


class TritonPythonModel(WorkerModel):
    """The drafter's weights and KV cache."""

    role = "draft"
