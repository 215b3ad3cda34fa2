from draftline.serving.models.vision import ProjectorModel


class TritonPythonModel(ProjectorModel):
    """The tower's features to rows of the language model's width."""
