from draftline.serving.models.postprocessing import PostprocessingModel


class TritonPythonModel(PostprocessingModel):
    """Ids to text."""
